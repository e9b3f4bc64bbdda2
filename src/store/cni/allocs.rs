//! The allocs in libcni's cache: all that Nomad has attached, in any boot, and not detached since.

use super::libcni::{self, Entry};
use crate::model::{Assigned, Key, Labels};
use crate::plan::stranded::{Loss, Task, is_docker_sandbox};
use crate::store::{Result, files};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

/// An alloc with its entries, one for each network that gave it an address.
#[derive(Debug)]
pub struct Cached {
    pub id: String,
    pub entries: Vec<Entry>,
}

fn path(key: &Key) -> PathBuf {
    Path::new(libcni::FOLDER).join(libcni::file_name(key))
}

/// The allocs in those files whose name is `wanted`. go-cni caches a network for `lo` too, which is left out.
pub fn list(wanted: impl Fn(&str) -> bool) -> Result<Vec<Cached>> {
    let mut allocs: BTreeMap<String, Vec<Entry>> = BTreeMap::new();
    let entries = libcni::entries(0, |name| !name.ends_with("-lo") && wanted(name))?;
    for entry in entries.into_iter().filter(|entry| entry.key.is_nomad_alloc() && !entry.addresses.is_empty())
    {
        allocs.entry(entry.key.id().into()).or_default().push(entry);
    }
    Ok(allocs.into_iter().map(|(id, entries)| Cached { id, entries }).collect())
}

/// The addresses of the attachment's last ADD. Nothing if it has had no ADD, which takes only one
/// system call to find out.
pub fn former_addresses(key: &Key) -> Option<Vec<IpAddr>> {
    let file = path(key).exists().then(|| libcni::file_name(key))?;
    Some(list(|name| name == file).unwrap_or_default().iter().flat_map(Cached::addresses).collect())
}

/// The attachment's file as it is now.
pub fn read(key: &Key) -> Result<Option<Vec<u8>>> {
    files::read(&path(key))
}

impl Cached {
    pub fn labels(&self) -> Labels {
        self.entries.first().map(|entry| entry.labels.clone()).unwrap_or_default()
    }

    /// The sandbox of its last ADD, if that was a pause container's.
    pub fn docker_sandbox(&self) -> Option<&Path> {
        self.entries.first()?.netns.as_deref().filter(|path| is_docker_sandbox(path))
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.entries.iter().flat_map(|entry| &entry.addresses).map(Assigned::ip)
    }

    pub fn has_address_in(&self, task: &Task) -> bool {
        self.addresses().any(|address| task.addresses.contains(&address))
    }

    /// How the alloc lost its network, given that it has. `boot_time` is in milliseconds since 1970.
    pub fn loss(&self, boot_time: u64) -> Loss {
        let is_old =
            |entry: &Entry| files::modified(&path(&entry.key)).is_ok_and(|time| time < Some(boot_time));
        match self.docker_sandbox() {
            None => Loss::Detached,
            Some(_) if self.entries.iter().all(is_old) => Loss::Reboot,
            Some(_) => Loss::PauseRestarted,
        }
    }
}
