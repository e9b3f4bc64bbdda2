//! Attachment records, and the hints that outlive them. Writers hold the attachment's lock.

use super::{Result, Store, files};
use crate::model::{Assigned, FORMAT, Key, Record, Sections};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::fs::OpenOptions;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub enum Stored {
    Missing,
    /// Empty or cut short, as a power cut leaves a file.
    Torn,
    /// Written by a later release, in the format of this number.
    Newer(u64),
    Record(Box<Record>),
}

impl Stored {
    pub fn record(self) -> Option<Record> {
        match self {
            Self::Record(record) => Some(*record),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Deserialize)]
struct BootOnly {
    boot: String,
}

/// The part of a record that a hint needs, so that a rename turns one into the other.
#[derive(Serialize, Deserialize)]
struct Hint {
    lease: HintedLease,
}

#[derive(Serialize, Deserialize)]
struct HintedLease {
    addresses: Vec<Assigned>,
}

/// What is known of a hint without reading it.
pub struct HintFile {
    pub key: Key,
    /// When it was made, in milliseconds since 1970.
    pub since: u64,
    pub is_empty: bool,
}

const RECORDS: &str = "attachments";
const HINTS: &str = "hints";
/// Copies of the records that the kernel cannot give back whole: it knows no waiter for a port, and no
/// rule after a flush. The copies are in memory, since they mean nothing after a reboot.
const SPARES: &str = "/run/allocnet/spares";

/// Notes of the records whose ports were withdrawn while the state's disk took no writes.
const WITHDRAWN: &str = "/run/allocnet/withdrawn";

/// Tells a record's file from any that replaces it.
fn identity(path: &Path) -> Option<Vec<u8>> {
    let file = path.metadata().ok()?;
    Some(format!("{} {} {}.{}", file.dev(), file.ino(), file.mtime(), file.mtime_nsec()).into())
}

/// Records of this size have hundreds of mappings, and take milliseconds to parse.
const LARGE_RECORD: usize = 16 << 10;

thread_local! {
    /// The last large record, with the hash of its file. A call reads its own record several times.
    static LAST_LARGE: RefCell<Option<(u64, Record)>> = const { RefCell::new(None) };
}

fn parse_record(bytes: &[u8]) -> serde_json::Result<Record> {
    if bytes.len() < LARGE_RECORD {
        return serde_json::from_slice(bytes);
    }
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes);
    LAST_LARGE.with_borrow_mut(|last| match last.take().filter(|(known, _)| *known == hash) {
        Some(known) => Ok(last.insert(known).1.clone()),
        None => serde_json::from_slice(bytes).inspect(|record: &Record| *last = Some((hash, record.clone()))),
    })
}

fn read_record(path: &Path, key: &Key) -> Result<Stored> {
    let Some(bytes) = files::read(path)? else { return Ok(Stored::Missing) };
    Ok(match parse_record(&bytes) {
        Ok(record) if record.format == FORMAT && record.key == *key => Stored::Record(record.into()),
        _ => match serde_json::from_slice(&bytes) {
            Ok(Header { format }) if format > FORMAT => Stored::Newer(format),
            _ => Stored::Torn,
        },
    })
}

impl Store {
    fn path_in(&self, folder: &str, key: &Key) -> PathBuf {
        self.root.join(format!("{folder}/{key}.json"))
    }

    fn keys_in(&self, folder: &str, suffix: &str) -> Result<Vec<Key>> {
        let names = files::names(&self.root.join(folder))?;
        Ok(names.iter().filter_map(|name| Key::parse(name.strip_suffix(suffix)?)).collect())
    }

    pub fn keys(&self) -> Result<Vec<Key>> {
        self.keys_in(RECORDS, ".json")
    }

    fn read(&self, key: &Key) -> Result<Stored> {
        let path = self.path_in(RECORDS, key);
        let mut stored = read_record(&path, key)?;
        if let Stored::Record(record) = &mut stored
            && record.ports.is_some()
            && files::read(&self.path_in(WITHDRAWN, key))?.is_some_and(|noted| Some(noted) == identity(&path))
        {
            record.ports = None;
        }
        Ok(stored)
    }

    /// A torn record's spare stands in for it, unless the record was written again after the spare.
    pub fn load(&self, key: &Key) -> Result<Stored> {
        let (path, spare) = (self.path_in(RECORDS, key), self.path_in(SPARES, key));
        let is_up_to_date = || {
            // Each save makes a new file, and tearing one does not.
            let written = path.metadata().and_then(|record| record.created());
            written.and_then(|written| Ok(spare.metadata()?.modified()? >= written)).unwrap_or(false)
        };
        Ok(match self.read(key)? {
            Stored::Torn if is_up_to_date() => read_record(&spare, key)?
                .record()
                .map_or(Stored::Torn, |record| Stored::Record(record.into())),
            stored => stored,
        })
    }

    /// The boot that a record names, at less cost than [`Self::load`]. Nothing if its file is missing or torn.
    pub fn boot_of(&self, key: &Key) -> Result<Option<String>> {
        Ok(files::read_json(&self.path_in(RECORDS, key))?.map(|BootOnly { boot }| boot))
    }

    /// Every readable record.
    pub fn records(&self) -> Result<Vec<Record>> {
        self.keys()?.iter().filter_map(|key| self.load(key).map(Stored::record).transpose()).collect()
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let (path, spare) = (self.path_in(RECORDS, &record.key), self.path_in(SPARES, &record.key));
        let bytes =
            serde_json::to_vec(record).map_err(|error| files::failed("encode", &path)(error.into()))?;
        files::replace(&path, &path.with_extension("tmp"), &bytes, None)?;
        // Without its spare, a torn record is rebuilt from the kernel, so a failure is no matter.
        let file = files::create(&spare, OpenOptions::new().write(true).truncate(true));
        drop(file.and_then(|mut file| file.write_all(&bytes)));
        Ok(())
    }

    /// Saves the record without its ports. If the disk refuses, a note in memory hides them for as
    /// long as the record's file stays the same, so that no repair publishes them again.
    pub fn save_without_ports(&self, record: &Record) -> Result<()> {
        self.save(&record.without(Sections::PORTS)).or_else(|error| {
            let file = identity(&self.path_in(RECORDS, &record.key)).ok_or(error)?;
            let note = self.path_in(WITHDRAWN, &record.key);
            files::replace(&note, &note.with_extension("tmp"), &file, None)
        })
    }

    /// Removes what is kept in memory about the record.
    fn remove_spare(&self, key: &Key) {
        drop(files::remove(&self.path_in(SPARES, key)));
        drop(files::remove(&self.path_in(WITHDRAWN, key)));
    }

    /// Writes nothing if the file already says the same, which also succeeds on a full disk.
    pub fn save_if_changed(&self, record: &Record) -> Result<()> {
        match self.read(&record.key)? {
            Stored::Record(stored) if *stored == *record => Ok(()),
            _ => self.save(record),
        }
    }

    pub fn remove(&self, key: &Key) -> Result<()> {
        self.remove_drafts(key)?;
        files::remove(&self.path_in(RECORDS, key)).inspect(|()| self.remove_spare(key))
    }

    /// The attachments for which a killed call left a half-written file, or a spare without a record.
    pub fn drafts(&self) -> Result<Vec<Key>> {
        let mut orphans = self.keys_in(SPARES, ".json").unwrap_or_default();
        orphans.retain(|key| self.is_missing(key));
        Ok([self.keys_in(RECORDS, ".tmp")?, self.keys_in(HINTS, ".tmp")?, orphans].concat())
    }

    fn is_missing(&self, key: &Key) -> bool {
        matches!(self.path_in(RECORDS, key).try_exists(), Ok(false))
    }

    pub fn remove_drafts(&self, key: &Key) -> Result<()> {
        if self.is_missing(key) {
            self.remove_spare(key);
        }
        [RECORDS, HINTS]
            .iter()
            .try_for_each(|folder| files::remove(&self.path_in(folder, key).with_extension("tmp")))
    }

    /// Removes the record and keeps its addresses as a hint.
    pub fn retire(&self, record: &Record) -> Result<()> {
        let key = &record.key;
        let (from, to) = (self.path_in(RECORDS, key), self.path_in(HINTS, key));
        let has_spare = self.path_in(SPARES, key).exists();
        if files::in_folder(&to, || std::fs::rename(&from, &to)).is_err() {
            // A hint is a courtesy. The record must go, on a full disk too.
            return files::remove(&from).inspect(|()| self.remove_spare(key));
        }
        self.remove_spare(key);
        // The spare may have stood in for a torn file, which is no hint.
        if has_spare {
            drop(record.addresses().iter().try_for_each(|address| self.add_hint(key, address.ip())));
        }
        Ok(())
    }

    pub fn hint(&self, key: &Key) -> Result<Vec<IpAddr>> {
        let hint: Option<Hint> = files::read_json(&self.path_in(HINTS, key))?;
        Ok(hint.iter().flat_map(|hint| &hint.lease.addresses).map(Assigned::ip).collect())
    }

    pub fn add_hint(&self, key: &Key, address: IpAddr) -> Result<()> {
        let mut addresses = self.hint(key)?;
        if addresses.contains(&address) {
            return Ok(());
        }
        addresses.push(address);
        let addresses =
            addresses.into_iter().map(|ip| Assigned { address: ip.into(), gateway: None }).collect();
        files::write_json(&self.path_in(HINTS, key), &Hint { lease: HintedLease { addresses } })
    }

    /// An empty hint keeps no address, and says only that `key` was here. An existing hint stays as it is.
    pub fn leave_empty_hint(&self, key: &Key) -> Result<()> {
        files::append(&self.path_in(HINTS, key), b"").map(drop)
    }

    pub fn has_empty_hint(&self, key: &Key) -> bool {
        self.path_in(HINTS, key).metadata().is_ok_and(|file| file.len() == 0)
    }

    pub fn remove_hint(&self, key: &Key) -> Result<()> {
        files::remove(&self.path_in(HINTS, key))
    }

    pub fn hints(&self) -> Result<Vec<HintFile>> {
        let describe = |key: Key| {
            let file = self.path_in(HINTS, &key).metadata().ok()?;
            // A rename keeps the modification time and sets the change time.
            let since = u64::try_from(file.ctime()).ok()?.saturating_mul(1000);
            Some(HintFile { key, since, is_empty: file.len() == 0 })
        };
        Ok(self.keys_in(HINTS, ".json")?.into_iter().filter_map(describe).collect())
    }
}
