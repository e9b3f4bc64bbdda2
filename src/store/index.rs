//! Indexes from an address or a port to attachments, which keep a call's cost flat. They are
//! written before the record and may name too much, so readers check against the record.

use super::{Result, Scope, Store, files};
use crate::model::Key;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

/// The link's text for an address that a namespace holds and no record explains.
const NOBODY: &str = "unknown";

/// The number of files in the port index: few enough for a call with a thousand ports, and enough for
/// a thousand attachments.
const SHARDS: u16 = 64;

fn by_shard(ports: &BTreeSet<u16>) -> BTreeMap<u16, Vec<u16>> {
    let mut shards: BTreeMap<u16, Vec<u16>> = BTreeMap::new();
    for port in ports {
        shards.entry(port % SHARDS).or_default().push(*port);
    }
    shards
}

/// Each line starts with its line end, so that a write cut short cannot spoil the next.
fn line(port: u16, key: &Key) -> String {
    format!("\n{port} {key}")
}

impl Store {
    fn scope_folder(&self, scope: &str) -> PathBuf {
        self.root.join("index/addresses").join(scope)
    }

    /// `Some(None)` is an address in use by nobody known.
    pub fn address_owner(&self, scope: &str, address: IpAddr) -> Result<Option<Option<Key>>> {
        let path = self.scope_folder(scope).join(address.to_string());
        match files::optional(std::fs::read_link(&path)) {
            Ok(text) => Ok(text.map(|text| Key::parse(&text.to_string_lossy()))),
            // A power cut can leave something that is no link.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(Some(None)),
            Err(error) => Err(files::failed("read", &path)(error)),
        }
    }

    /// The caller holds the lock on the addresses.
    pub fn set_address_owner(&self, scope: &str, address: IpAddr, owner: Option<&Key>) -> Result<()> {
        match self.address_owner(scope, address)? {
            Some(present) if present.as_ref() == owner => return Ok(()),
            Some(_) => self.clear_address(scope, address)?,
            None => {}
        }
        let path = self.scope_folder(scope).join(address.to_string());
        let text = owner.map_or(NOBODY.into(), Key::to_string);
        files::in_folder(&path, || std::os::unix::fs::symlink(&text, &path))
            .map_err(files::failed("write", &path))
    }

    /// The caller holds the lock on the addresses.
    pub fn clear_address(&self, scope: &str, address: IpAddr) -> Result<()> {
        files::remove(&self.scope_folder(scope).join(address.to_string()))
    }

    pub fn scopes(&self) -> Result<Vec<String>> {
        files::names(&self.root.join("index/addresses"))
    }

    pub fn indexed_addresses(&self, scope: &str) -> Result<Vec<IpAddr>> {
        Ok(files::names(&self.scope_folder(scope))?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    fn shard_path(&self, shard: u16) -> PathBuf {
        self.root.join(format!("index/ports/{shard:02x}"))
    }

    fn read_shard(&self, shard: u16) -> Result<BTreeSet<(u16, Key)>> {
        let bytes = files::read(&self.shard_path(shard))?.unwrap_or_default();
        let entry = |line: &str| {
            let (port, key) = line.split_once(' ')?;
            Some((port.parse().ok()?, Key::parse(key)?))
        };
        Ok(String::from_utf8_lossy(&bytes).lines().filter_map(entry).collect())
    }

    pub fn indexed_ports(&self) -> Result<BTreeSet<(u16, Key)>> {
        let shards = files::names(&self.root.join("index/ports"))?;
        let shards = shards.iter().filter_map(|name| u16::from_str_radix(name, 16).ok());
        Ok(shards
            .map(|shard| self.read_shard(shard))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect())
    }

    /// Every attachment that may claim one of `ports`, with those ports.
    pub fn port_claimants(&self, ports: &BTreeSet<u16>) -> Result<BTreeMap<Key, BTreeSet<u16>>> {
        let mut claimants: BTreeMap<Key, BTreeSet<u16>> = BTreeMap::new();
        for shard in by_shard(ports).into_keys() {
            for (port, key) in self.read_shard(shard)?.into_iter().filter(|(port, _)| ports.contains(port)) {
                claimants.entry(key).or_default().insert(port);
            }
        }
        Ok(claimants)
    }

    /// The caller holds the host lock.
    pub fn index_ports(&self, key: &Key, ports: &BTreeSet<u16>) -> Result<()> {
        for (shard, ports) in by_shard(ports) {
            let present = self.read_shard(shard)?;
            let missing = ports.into_iter().filter(|port| !present.contains(&(*port, key.clone())));
            let lines: String = missing.map(|port| line(port, key)).collect();
            if !lines.is_empty() {
                files::append(&self.shard_path(shard), lines.as_bytes())?;
            }
        }
        Ok(())
    }

    /// The caller holds the host lock.
    pub fn unindex_ports(&self, key: &Key, ports: &BTreeSet<u16>) -> Result<()> {
        by_shard(ports).into_keys().try_for_each(|shard| {
            self.edit_shard(shard, |entries| {
                entries.retain(|(port, owner)| owner != key || !ports.contains(port))
            })
        })
    }

    /// Makes the index hold `wanted`, and else only what `keep` accepts. The caller holds the host lock.
    pub fn reindex_ports(&self, wanted: &BTreeSet<(u16, Key)>, keep: impl Fn(&Key) -> bool) -> Result<()> {
        (0..SHARDS).try_for_each(|shard| {
            self.edit_shard(shard, |entries| {
                entries.retain(|(_, key)| keep(key));
                entries.extend(wanted.iter().filter(|(port, _)| port % SHARDS == shard).cloned());
            })
        })
    }

    fn edit_shard(&self, shard: u16, edit: impl FnOnce(&mut BTreeSet<(u16, Key)>)) -> Result<()> {
        let (path, before) = (self.shard_path(shard), self.read_shard(shard)?);
        let mut entries = before.clone();
        edit(&mut entries);
        if entries.is_empty() {
            return files::remove(&path);
        }
        if entries == before {
            return Ok(());
        }
        let lines: String = entries.iter().map(|(port, key)| line(*port, key)).collect();
        files::replace(&path, &path.with_file_name("draft"), lines.as_bytes(), None)
    }

    /// Removes what killed calls left of the files that attachments share, each under its writers' lock.
    pub fn remove_shared_drafts(&self) -> Result<()> {
        let networks =
            files::names(&self.root.join("networks"))?.into_iter().filter(|name| name.ends_with(".tmp"));
        let networks = networks.map(|name| (format!("networks/{name}"), Some(Scope::Addresses)));
        let others = [
            ("index/ports/draft".into(), None),
            ("index/imported/.draft".into(), Some(Scope::Import)),
            ("notes/gateways.tmp".into(), None),
            ("notes/guard.tmp".into(), None),
            ("notes/firewalld.tmp".into(), Some(Scope::Forwarding)),
        ];
        for (path, scope) in networks.chain(others).map(|(name, scope)| (self.root.join(name), scope)) {
            if files::modified(&path)?.is_some() {
                let _scope = scope.map(|scope| self.lock(scope)).transpose()?;
                let _host = scope.is_none().then(|| self.lock_host()).transpose()?;
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    fn import_path(&self, network: &str) -> PathBuf {
        self.root.join("index/imported").join(network)
    }

    /// What the network's last import noted.
    pub fn import_stamp(&self, network: &str) -> Result<Option<String>> {
        Ok(files::read(&self.import_path(network))?.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// The caller holds the import lock.
    pub fn set_import_stamp(&self, network: &str, stamp: &str) -> Result<()> {
        let path = self.import_path(network);
        files::replace(&path, &path.with_file_name(".draft"), stamp.as_bytes(), None)
    }
}
