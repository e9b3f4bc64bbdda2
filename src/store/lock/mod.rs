//! Locks with bounded waits. The kernel drops each when its holder dies.
//!
//! The order is: import, attachment, pool, addresses, host. A named lock and then forwarding are
//! taken with at most an attachment's. A second attachment's lock is only waited for briefly. The one
//! named lock that comes before all others is the lock on an attachment's LAN addresses.

mod holders;
mod wait;

pub use holders::Holder;
pub use wait::{PATIENCE, renew_patience};

use super::{Error, Result, Store, files};
use crate::model::{Key, listed};
use fs2::FileExt;
use sha2::{Digest, Sha256};
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Names the attachment whose lock is held by the allocnet that runs this process as its IPAM plugin.
pub const LENT_LOCK: &str = "ALLOCNET_LENT_LOCK";

/// An open file with a lock on it, which lasts until this is dropped.
#[derive(Debug)]
pub(super) struct Held {
    /// Absent where the caller has lent its lock, or where the file is missing and cannot be made,
    /// so that nobody holds it.
    _file: Option<File>,
}

/// The right to change one attachment and its record.
#[derive(Debug)]
pub struct AttachmentLock {
    key: Key,
    _held: Held,
}

impl AttachmentLock {
    pub fn key(&self) -> &Key {
        &self.key
    }
}

/// The right to change one network's claims. The reference host-local takes the same lock.
#[derive(Debug)]
pub struct PoolLock {
    _held: Held,
}

impl PoolLock {
    pub(super) fn new(held: Held) -> Self {
        Self { _held: held }
    }
}

/// The right to change port ownership, the nftables tables and the bridges' addresses.
#[derive(Debug)]
pub struct HostLock {
    _held: Held,
}

/// The lock on a [`Scope`], or on the folder of plugins.
#[derive(Debug)]
pub struct ScopeLock {
    _held: Held,
}

impl ScopeLock {
    pub(super) fn new(held: Held) -> Self {
        Self { _held: held }
    }
}

/// Host-wide jobs that one process does at a time. Each number is a byte of the lock file.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Choosing an address, across the networks that may share a bridge.
    Addresses = 0,
    Import = 1,
    Forwarding = 2,
    Collection = 3,
}

impl Scope {
    fn describe(self) -> &'static str {
        match self {
            Self::Addresses => "the address index",
            Self::Import => "the import of existing attachments",
            Self::Forwarding => "the forwarding rules",
            Self::Collection => "gc",
        }
    }
}

/// Every attachment's byte lies at or beyond this offset.
const FIRST_ATTACHMENT_BYTE: i64 = 1 << 56;

fn attachment_byte(key: &Key) -> i64 {
    let [a, b, c, d, e, f, g, ..] = key.digest("lock");
    FIRST_ATTACHMENT_BYTE + i64::from_be_bytes([0, a, b, c, d, e, f, g])
}

fn named_byte(name: &str) -> i64 {
    let [a, b, c, d, e, f, ..]: [u8; 32] = Sha256::digest(name).into();
    i64::from_be_bytes([0, 1, a, b, c, d, e, f])
}

fn busy(what: String, path: &Path, offset: Option<i64>) -> Error {
    let holders = holders::find(path, offset);
    let holder = if holders.is_empty() { "another process".into() } else { listed(holders) };
    Error::Busy { what, holder, seconds: PATIENCE.as_secs() }
}

fn is_unwritable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Takes `flock` on a file or folder, which works on a read-only disk too.
pub(super) fn whole(path: &Path, create: impl FnOnce() -> io::Result<File>) -> Result<Held> {
    let file = match files::optional(File::open(path)).transpose().unwrap_or_else(create) {
        Err(error) if is_unwritable(&error) => return Ok(Held { _file: None }),
        opened => opened.map_err(files::failed("open", path))?,
    };
    let take = |file: &File, wait: bool| if wait { file.lock_exclusive() } else { file.try_lock_exclusive() };
    let lock = wait::acquire(file, PATIENCE, take).map_err(files::failed("lock", path))?;
    lock.ok_or_else(|| busy(path.display().to_string(), path, None))
}

impl Store {
    fn lock_path(&self) -> PathBuf {
        self.root.join("lock")
    }

    pub fn lock(&self, scope: Scope) -> Result<ScopeLock> {
        let held = self.await_byte(scope as i64, scope.describe())?;
        // A node's first call, and `install`, take this lock and may never take the host lock.
        if let Scope::Import = scope {
            self.close_to_users();
        }
        Ok(ScopeLock::new(held))
    }

    /// A lock of its own for each `name`, which says in a message what the lock is on.
    pub fn lock_named(&self, name: &str) -> Result<ScopeLock> {
        self.await_byte(named_byte(name), name).map(ScopeLock::new)
    }

    /// Nothing if another process holds that lock.
    pub fn try_lock_named(&self, name: &str) -> Result<Option<ScopeLock>> {
        Ok(self.lock_byte(named_byte(name), Duration::ZERO)?.map(ScopeLock::new))
    }

    pub fn lock_attachment(&self, key: &Key) -> Result<AttachmentLock> {
        let name = key.to_string();
        let is_lent =
            std::env::var(LENT_LOCK).is_ok_and(|lent| lent == name) && self.is_attachment_locked(key);
        let held = if is_lent { Held { _file: None } } else { self.await_byte(attachment_byte(key), &name)? };
        Ok(AttachmentLock { key: key.clone(), _held: held })
    }

    /// Nothing if a call is at work on the attachment.
    pub fn try_lock_attachment(&self, key: &Key) -> Result<Option<AttachmentLock>> {
        self.lock_attachment_within(key, Duration::ZERO)
    }

    pub fn lock_attachment_within(&self, key: &Key, patience: Duration) -> Result<Option<AttachmentLock>> {
        let held = self.lock_byte(attachment_byte(key), patience)?;
        Ok(held.map(|held| AttachmentLock { key: key.clone(), _held: held }))
    }

    fn await_byte(&self, offset: i64, what: &str) -> Result<Held> {
        self.lock_byte(offset, PATIENCE)?.ok_or_else(|| busy(what.into(), &self.lock_path(), Some(offset)))
    }

    fn lock_byte(&self, offset: i64, patience: Duration) -> Result<Option<Held>> {
        let path = self.lock_path();
        let taken = match files::create(&path, OpenOptions::new().write(true)) {
            Ok(file) => wait::acquire(file, patience, move |file, wait| wait::take_byte(file, offset, wait)),
            // DEL must go on here, but not while a process with a writable view is at work.
            Err(error) if is_unwritable(&error) => match files::optional(File::open(&path)) {
                Ok(Some(file)) => wait::acquire(file, patience, move |file, wait| {
                    wait::take_byte_read_only(file, offset, wait)
                }),
                missing => missing.map(|_| Some(Held { _file: None })),
            },
            Err(error) => return Err(files::failed("open", &path)(error)),
        };
        taken.map_err(files::failed("lock", &path))
    }

    /// This is `flock` on the state folder, as in every release.
    pub fn lock_host(&self) -> Result<HostLock> {
        self.close_to_users();
        let create = || std::fs::create_dir_all(&self.root).inspect(|()| self.close_to_users());
        whole(&self.root, || create().and_then(|()| File::open(&self.root)))
            .map(|held| HostLock { _held: held })
    }

    /// Whoever can read the state folder can lock it. A shared folder such as /tmp is left as it is.
    fn close_to_users(&self) {
        const READ_BY_OTHERS: u32 = 0o044;
        const STICKY: u32 = 0o1000;
        let mode = self.root.metadata().map_or(0, |folder| folder.permissions().mode());
        if mode & READ_BY_OTHERS != 0 && mode & STICKY == 0 {
            drop(std::fs::set_permissions(&self.root, Permissions::from_mode(mode & !READ_BY_OTHERS)));
        }
    }

    /// Whether somebody holds the lock, without taking it.
    pub fn is_attachment_locked(&self, key: &Key) -> bool {
        self.is_range_locked(attachment_byte(key), 1)
    }

    pub fn is_any_attachment_locked(&self) -> bool {
        self.is_range_locked(FIRST_ATTACHMENT_BYTE, 0)
    }

    fn is_range_locked(&self, offset: i64, length: i64) -> bool {
        File::open(self.lock_path()).is_ok_and(|file| wait::is_locked(&file, offset, length))
    }

    /// Who holds allocnet's own locks, or `flock` on one of the `others`, with the file of each.
    pub fn lock_holders(&self, others: impl IntoIterator<Item = PathBuf>) -> Vec<(PathBuf, Holder)> {
        let is_flocked = |path: &PathBuf| File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
        let locked = others.into_iter().chain([self.root.clone()]).filter(is_flocked);
        let locked = locked.chain(self.is_range_locked(0, 0).then(|| self.lock_path()));
        let holders =
            |path: PathBuf| holders::find(&path, None).into_iter().map(move |holder| (path.clone(), holder));
        locked.flat_map(holders).collect()
    }
}
