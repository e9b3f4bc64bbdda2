//! The node's file for each cluster pool. Unlike the rest of the state it is synced: a block that
//! the node gave up must not come back after a power cut, and the pool's routes must outlive a power cut.

pub mod lan;

use super::{Result, Store, files, lock};
use std::any::Any;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

/// One pool's folder. Its name is a valid pool name.
#[derive(Clone, Debug)]
pub struct PoolFolder(PathBuf);

/// The right to hand out a pool's addresses, or to give up its blocks.
pub struct BlocksLock {
    _held: Box<dyn Any>,
}

impl Store {
    pub fn pool_names(&self) -> Result<Vec<String>> {
        files::names(&self.root.join("pools"))
    }

    pub fn pool_folder(&self, name: &str) -> PoolFolder {
        PoolFolder(self.root.join("pools").join(name))
    }

    pub fn daemon_socket(&self) -> PathBuf {
        self.root.join("daemon.sock")
    }
}

impl PoolFolder {
    pub fn state_path(&self) -> PathBuf {
        self.0.join("state.jsonl")
    }

    /// The first `count` lines, and no more of the file. Empty if there is no file.
    pub fn read_lines(&self, count: usize) -> Result<Vec<Vec<u8>>> {
        let path = self.state_path();
        let read = File::open(&path).and_then(|file| BufReader::new(file).split(b'\n').take(count).collect());
        Ok(files::optional(read).map_err(files::failed("read", &path))?.unwrap_or_default())
    }

    /// The caller holds [`Self::lock_state`].
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let (path, draft) = (self.state_path(), self.0.join("state.tmp"));
        let write = || -> io::Result<()> {
            let mut file = files::create(&draft, OpenOptions::new().write(true).truncate(true))?;
            file.write_all(bytes)?;
            file.sync_all()?;
            let is_first = !path.exists();
            fs::rename(&draft, &path)?;
            // The pool's folder, `pools` and the state folder may all be new.
            let mut folders = self.0.ancestors().take(if is_first { 4 } else { 1 });
            folders.try_for_each(|folder| File::open(folder)?.sync_all())
        };
        write().map_err(files::failed("write", &path))
    }

    /// Guards the file, and what the kernel holds for the pool.
    pub fn lock_state(&self) -> Result<impl Sized + use<>> {
        let path = self.0.join("lock");
        lock::whole(&path, || files::create(&path, OpenOptions::new().write(true)))
    }

    /// Keeps the node from giving up its blocks during an ADD. Nothing if the node is in no such pool.
    pub fn share_blocks(&self) -> Result<Option<BlocksLock>> {
        match File::open(self.blocks_lock_path()) {
            Ok(file) if file.try_lock_shared().is_ok() => Ok(Some(BlocksLock { _held: Box::new(file) })),
            // The exclusive lock serves too, and the wait for it has a limit.
            _ => self.state_path().exists().then(|| self.lock_blocks()).transpose(),
        }
    }

    /// Waits out every ADD in the pool, and keeps new ones waiting. It is taken before every other lock.
    pub fn lock_blocks(&self) -> Result<BlocksLock> {
        let path = self.blocks_lock_path();
        let held = lock::whole(&path, || files::create(&path, OpenOptions::new().write(true)))?;
        Ok(BlocksLock { _held: Box::new(held) })
    }

    fn blocks_lock_path(&self) -> PathBuf {
        self.0.join("blocks.lock")
    }

    /// The scope, usually a bridge, in which the node hands out the pool's addresses.
    pub fn scope(&self) -> Result<Option<String>> {
        files::read_json(&self.0.join("scope.json"))
    }

    /// The caller holds [`Self::lock_blocks`].
    pub fn set_scope(&self, scope: &str) -> Result<()> {
        files::write_json(&self.0.join("scope.json"), &scope)
    }
}
