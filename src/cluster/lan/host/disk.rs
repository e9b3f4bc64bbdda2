//! A LAN pool's definition and notes on the node's disk.

use crate::cluster::lan::record::{Definition, Note};
use crate::cluster::record::{self, Items, Unreadable};
use crate::cluster::{Error, Result};
use crate::model::Key;
use crate::store::pools::lan::LanFolder;
use crate::store::{self, ScopeLock, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::path::Path;

/// Each file has the form of a variable in Nomad, with its format and its digest.
pub struct Disk(LanFolder);

fn lock_name(key: &Key) -> String {
    format!("the LAN addresses of {key}")
}

/// Guards an attachment's notes. ADD and DEL hold it throughout, and take it before every other lock.
pub fn lock(store: &Store, key: &Key) -> store::Result<ScopeLock> {
    store.lock_named(&lock_name(key))
}

pub fn try_lock(store: &Store, key: &Key) -> store::Result<Option<ScopeLock>> {
    store.try_lock_named(&lock_name(key))
}

impl Disk {
    pub fn of(store: &Store, pool: &str) -> Self {
        Self(store.lan_folder(pool))
    }

    /// A damaged file counts as missing. The daemon writes it again from the record.
    fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        let items = self.0.read(path)?.and_then(|bytes| serde_json::from_slice::<Items>(&bytes).ok());
        match items.map(|items| record::decode(&items)) {
            Some(Err(Unreadable::Newer)) => Err(Error::Refused(format!(
                "{} was written by a newer release; upgrade allocnet",
                path.display()
            ))),
            decoded => Ok(decoded.and_then(std::result::Result::ok)),
        }
    }

    fn write(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        Ok(self.0.write(path, &serde_json::to_vec(&record::encode(value)).unwrap_or_default())?)
    }

    /// Nothing unless the node's daemon has found this to be a LAN pool.
    pub fn definition(&self) -> Result<Option<Definition>> {
        Ok(self
            .read::<Definition>(&self.0.definition_path())?
            .filter(|definition| definition.check().is_ok()))
    }

    /// Only for the daemon.
    pub fn save_definition(&self, definition: &Definition) -> Result<()> {
        self.write(&self.0.definition_path(), definition)
    }

    pub fn has_note(&self, key: &Key) -> bool {
        !matches!(self.0.note_path(key).try_exists(), Ok(false))
    }

    pub fn note(&self, key: &Key) -> Result<Note> {
        Ok(self.read(&self.0.note_path(key))?.unwrap_or_default())
    }

    /// An unreadable note is returned as empty, so that it does not stop the work on the others.
    pub fn notes(&self) -> Result<BTreeMap<Key, Note>> {
        Ok(self.0.keys()?.into_iter().map(|key| (key.clone(), self.note(&key).unwrap_or_default())).collect())
    }

    /// An empty note is erased.
    pub fn save_note(&self, _lock: &ScopeLock, key: &Key, note: &Note) -> Result<()> {
        let path = self.0.note_path(key);
        if note.is_empty() { Ok(self.0.erase(&path)?) } else { self.write(&path, note) }
    }

    pub fn remove(&self) -> Result<()> {
        Ok(self.0.remove()?)
    }
}
