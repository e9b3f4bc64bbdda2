//! Address claims in host-local's own format and under its lock, so that both can share a pool.

use crate::model::{Key, Record, check_id, check_network};
use crate::store::{PoolLock, Result, files, lock};
use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

/// Where host-local keeps its claims by default, and where Nomad's bridge mode tells it to.
pub const USUAL_DATA_DIRS: [&str; 2] = ["/var/lib/cni/networks", "/var/run/cni"];
/// More of a claim than this says nothing about its owner.
const MAX_CLAIM: usize = 1024;
const DRAFT: &str = ".allocnet-draft";
/// The nanoseconds in the modification time of a sealed folder. See [`Pool::is_sealed`].
const SEAL: u32 = 110_110_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub address: IpAddr,
    /// Absent in an empty or torn file.
    pub id: Option<String>,
    /// Absent in an empty or torn file, and in host-local's oldest format.
    pub ifname: Option<String>,
    /// Milliseconds since 1970.
    pub modified: u64,
}

impl Claim {
    pub fn belongs_to(&self, key: &Key) -> bool {
        self.id.as_deref() == Some(key.id()) && self.ifname.as_ref().is_none_or(|name| name == key.ifname())
    }

    /// Whether the claim is `key`'s, or a torn remnant of `key`'s claim.
    pub fn may_belong_to(&self, key: &Key) -> bool {
        let text = [&self.id, &self.ifname]
            .into_iter()
            .flatten()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join("\r\n");
        contents(key).starts_with(&text)
    }

    /// Whether the claim is the very file that was written for `record`, and not a later claim for its ID.
    pub fn was_written_for(&self, record: &Record) -> bool {
        let stamp = record.lease.as_ref().and_then(|lease| lease.stamps.get(&self.address));
        self.may_belong_to(&record.key) && stamp == Some(&self.modified)
    }

    /// A claim in the oldest format names no interface. The runtimes of that time always used eth0.
    pub fn key(&self, network: &str) -> Option<Key> {
        Key::new(network, self.id.as_ref()?, self.ifname.as_deref().unwrap_or("eth0")).ok()
    }
}

fn contents(key: &Key) -> String {
    format!("{}\r\n{}", key.id(), key.ifname())
}

/// One network's folder of claims.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pool {
    pub data_dir: PathBuf,
    pub network: String,
}

impl Pool {
    pub fn new(data_dir: &Path, network: &str) -> Self {
        Self { data_dir: data_dir.into(), network: network.into() }
    }

    /// The same pool by a path without links, so that /var/run and /run compare equal.
    pub fn resolved(self) -> Self {
        Self { data_dir: self.data_dir.canonicalize().unwrap_or(self.data_dir), ..self }
    }

    pub fn all_in(data_dir: &Path) -> Result<Vec<Self>> {
        let names = files::names(data_dir)?.into_iter().filter(|name| check_network(name).is_ok());
        Ok(names.map(|name| Self::new(data_dir, &name)).collect())
    }

    pub fn folder(&self) -> PathBuf {
        self.data_dir.join(&self.network)
    }

    fn path(&self, name: impl ToString) -> PathBuf {
        self.folder().join(name.to_string())
    }

    pub fn lock_path(&self) -> PathBuf {
        self.path("lock")
    }

    pub fn lock(&self) -> Result<PoolLock> {
        let path = self.lock_path();
        lock::whole(&path, || files::create(&path, OpenOptions::new().append(true))).map(PoolLock::new)
    }

    pub fn claim(&self, address: IpAddr) -> Result<Option<Claim>> {
        let path = self.path(address);
        let read = |file: File| {
            let mut bytes = Vec::with_capacity(MAX_CLAIM);
            (&file).take(MAX_CLAIM as u64).read_to_end(&mut bytes)?;
            // The time comes second, so that a claim written in between looks new and not old.
            Ok((bytes, files::millis(file.metadata()?.modified()?)))
        };
        let found =
            files::optional(File::open(&path).and_then(read)).map_err(files::failed("read", &path))?;
        let Some((bytes, modified)) = found else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        let mut words = text.trim_matches(['\0', '\u{feff}']).split_whitespace().map(String::from);
        let id = words.next().filter(|id| check_id(id).is_ok());
        let ifname = words.next().filter(|_| id.is_some());
        Ok(Some(Claim { address, id, ifname, modified }))
    }

    /// Whether the claim is still the file that was written with `stamp`, without reading it.
    pub fn has_stamp(&self, address: IpAddr, stamp: Option<&u64>) -> Result<bool> {
        Ok(stamp.is_some() && files::modified(&self.path(address))?.as_ref() == stamp)
    }

    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(files::names(&self.folder())?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    pub fn claims(&self) -> Result<Vec<Claim>> {
        self.claims_except(|_| Ok(false))
    }

    pub fn claims_except(&self, skip: impl Fn(IpAddr) -> Result<bool>) -> Result<Vec<Claim>> {
        let claim = |address: IpAddr| if skip(address)? { Ok(None) } else { self.claim(address) };
        self.addresses()?.into_iter().filter_map(|address| claim(address).transpose()).collect()
    }

    /// Whether only allocnet has added or removed a file since [`Self::seal`]. Whoever else does
    /// makes the kernel overwrite the folder's modification time.
    pub fn is_sealed(&self) -> bool {
        self.folder().metadata().is_ok_and(|folder| folder.mtime_nsec() == i64::from(SEAL))
    }

    /// Notes that the index covers the pool. A failure only costs the next call an import.
    pub fn seal(&self, _: &PoolLock) {
        let time = UNIX_EPOCH + Duration::new(files::now() / 1000, SEAL);
        drop(File::open(self.folder()).and_then(|folder| folder.set_modified(time)));
    }

    fn keeping_seal(&self, lock: &PoolLock, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let was_sealed = self.is_sealed();
        change()?;
        if was_sealed {
            self.seal(lock);
        }
        Ok(())
    }

    pub fn write(&self, lock: &PoolLock, address: IpAddr, key: &Key, stamp: u64) -> Result<()> {
        let (path, draft) = (self.path(address), self.path(DRAFT));
        self.keeping_seal(lock, || files::replace(&path, &draft, contents(key).as_bytes(), Some(stamp)))
    }

    /// Ends the lock. Freeing a file's blocks can wait for the disk, so the file stays open until then.
    pub fn remove(&self, lock: PoolLock, address: IpAddr) -> Result<()> {
        let _open = File::open(self.path(address));
        self.keeping_seal(&lock, || files::remove(&self.path(address))).inspect(|()| drop(lock))
    }

    /// Removes what a killed [`Self::write`] left.
    pub fn remove_draft(&self) -> Result<()> {
        match files::modified(&self.path(DRAFT))? {
            Some(_) => self.lock().and_then(|_lock| files::remove(&self.path(DRAFT))),
            None => Ok(()),
        }
    }

    /// The address that range set number `set` handed out last.
    pub fn cursor(&self, set: usize) -> Result<Option<IpAddr>> {
        let bytes = files::read(&self.path(format!("last_reserved_ip.{set}")))?;
        Ok(bytes.and_then(|bytes| String::from_utf8_lossy(&bytes).trim().parse().ok()))
    }

    /// Written in place: a torn cursor only restarts the round.
    pub fn set_cursor(&self, lock: &PoolLock, set: usize, address: IpAddr) -> Result<()> {
        let (path, text) = (self.path(format!("last_reserved_ip.{set}")), address.to_string());
        let write =
            |mut file: File| file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64));
        let open = || files::create(&path, OpenOptions::new().write(true));
        match files::optional(OpenOptions::new().write(true).open(&path)).transpose() {
            Some(file) => file.and_then(write).map_err(files::failed("write", &path)),
            None => self.keeping_seal(lock, || open().and_then(write).map_err(files::failed("write", &path))),
        }
    }
}
