//! The node's files for each LAN pool. They are synced: a note lets an alloc have its address back
//! after a power cut, so the note must outlive a power cut, and must not come back once it was erased.

use crate::model::Key;
use crate::store::{Result, Store, files};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// One pool's folder. Its name is a valid pool name.
#[derive(Clone, Debug)]
pub struct LanFolder(PathBuf);

impl Store {
    pub fn lan_pool_names(&self) -> Result<Vec<String>> {
        files::names(&self.root.join("lan"))
    }

    pub fn lan_folder(&self, name: &str) -> LanFolder {
        LanFolder(self.root.join("lan").join(name))
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

impl LanFolder {
    pub fn definition_path(&self) -> PathBuf {
        self.0.join("definition.json")
    }

    pub fn note_path(&self, key: &Key) -> PathBuf {
        self.0.join(format!("{key}.json"))
    }

    /// The attachments that have a note.
    pub fn keys(&self) -> Result<Vec<Key>> {
        Ok(files::names(&self.0)?.iter().filter_map(|name| Key::parse(name.strip_suffix(".json")?)).collect())
    }

    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        files::read(path)
    }

    /// Only one thread at a time may write or erase `path`.
    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = path.with_extension("tmp");
        let write = || -> io::Result<()> {
            let is_first = !self.definition_path().exists();
            let mut file = files::create(&draft, OpenOptions::new().write(true).truncate(true))?;
            file.write_all(bytes)?;
            file.sync_all()?;
            fs::rename(&draft, path)?;
            // The pool's folder, `lan` and the state folder may all be new.
            self.0.ancestors().take(if is_first { 4 } else { 1 }).try_for_each(sync)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(files::failed("write", path))
    }

    /// Removes the file, and the draft that a kill may have left. Once this returns, no power cut
    /// brings the file back.
    pub fn erase(&self, path: &Path) -> Result<()> {
        files::remove(&path.with_extension("tmp"))?;
        files::remove(path)?;
        files::optional(sync(&self.0)).map(drop).map_err(files::failed("sync", &self.0))
    }

    pub fn remove(&self) -> Result<()> {
        files::optional(fs::remove_dir_all(&self.0)).map(drop).map_err(files::failed("remove", &self.0))
    }
}
