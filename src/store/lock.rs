//! Locks with bounded waits. The kernel drops each when its holder dies.
//!
//! The order is: import, attachment, pool, addresses, host; forwarding is taken with at most an
//! attachment's. A second attachment's lock is only tried for a moment.

use super::{Error, Result, Store, files};
use crate::model::Key;
use fs2::FileExt;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(30);

const MAX_WAITING: usize = 16;

/// Held until dropped.
#[derive(Debug)]
pub struct Lock {
    _file: Option<File>,
}

#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    Attachment(&'a Key),
    /// Choosing an address, across the networks that may share a bridge.
    Addresses,
    Import,
    Forwarding,
    Collection,
}

impl Scope<'_> {
    fn byte(self) -> libc::flock {
        let offset = match self {
            Self::Addresses => 0,
            Self::Import => 1,
            Self::Forwarding => 2,
            Self::Collection => 3,
            Self::Attachment(key) => {
                let [a, b, c, d, e, f, g, ..] = key.digest("lock");
                i64::from_be_bytes([1, a, b, c, d, e, f, g])
            }
        };
        libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: offset,
            l_len: 1,
            l_pid: 0,
        }
    }

    fn describe(self) -> String {
        match self {
            Self::Attachment(key) => key.to_string(),
            Self::Addresses => "the address index".into(),
            Self::Import => "the import of existing attachments".into(),
            Self::Forwarding => "the forwarding rules".into(),
            Self::Collection => "gc".into(),
        }
    }
}

/// `take(file, wait)` locks the file. Only a contended lock costs a thread, which sleeps in the
/// kernel so that it wakes at once, and drops a lock that comes too late.
fn acquire(
    file: File,
    patience: Duration,
    take: impl Fn(&File, bool) -> io::Result<()> + Send + 'static,
) -> io::Result<Option<Lock>> {
    match take(&file, false) {
        Ok(()) => return Ok(Some(Lock { _file: Some(file) })),
        Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
        Err(_) if patience.is_zero() => return Ok(None),
        Err(_) => {}
    }
    // A thread cannot be called back, so a stuck holder must not cost the daemon one for each try.
    static WAITING: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());
    let waiting = || WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    waiting().retain(|thread| !thread.is_finished());
    if waiting().len() >= MAX_WAITING {
        return Ok(None);
    }
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        let mut taken = take(&file, true);
        while taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            taken = take(&file, true);
        }
        drop(sender.send(taken.map(|()| Lock { _file: Some(file) })));
    })?;
    waiting().push(thread);
    receiver.recv_timeout(patience).ok().transpose()
}

fn busy(what: String) -> Error {
    Error::Busy { what, seconds: PATIENCE.as_secs() }
}

/// Whether nothing can be written there, so that no ADD can run either.
fn is_unwritable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Takes `flock` on a file or folder, which works on a read-only disk too.
pub(super) fn whole(path: &Path, create: impl FnOnce() -> io::Result<File>) -> Result<Lock> {
    let file = match files::optional(File::open(path)).transpose().unwrap_or_else(create) {
        Err(error) if is_unwritable(&error) => return Ok(Lock { _file: None }),
        opened => opened.map_err(files::failed("open", path))?,
    };
    let take = |file: &File, wait: bool| if wait { file.lock_exclusive() } else { file.try_lock_exclusive() };
    let lock = acquire(file, PATIENCE, take).map_err(files::failed("lock", path))?;
    lock.ok_or_else(|| busy(path.display().to_string()))
}

impl Store {
    fn lock_path(&self) -> PathBuf {
        self.root.join("lock")
    }

    pub fn lock(&self, scope: Scope) -> Result<Lock> {
        self.lock_within(scope, PATIENCE)?.ok_or_else(|| busy(scope.describe()))
    }

    pub fn lock_within(&self, scope: Scope, patience: Duration) -> Result<Option<Lock>> {
        let path = self.lock_path();
        let file = match files::create(&path, OpenOptions::new().write(true)) {
            // DEL must go on here, and ADD fails at its first write.
            Err(error) if is_unwritable(&error) => return Ok(Some(Lock { _file: None })),
            opened => opened.map_err(files::failed("open", &path))?,
        };
        let byte = scope.byte();
        let take = move |file: &File, wait: bool| match fcntl(
            file,
            if wait { FcntlArg::F_OFD_SETLKW(&byte) } else { FcntlArg::F_OFD_SETLK(&byte) },
        ) {
            Err(Errno::EACCES) => Err(ErrorKind::WouldBlock.into()),
            other => other.map(drop).map_err(io::Error::from),
        };
        acquire(file, patience, take).map_err(files::failed("lock", &path))
    }

    /// The host-wide lock over port ownership, the nftables tables and the bridges' addresses.
    pub fn lock_host(&self) -> Result<Lock> {
        whole(&self.root, || {
            std::fs::create_dir_all(&self.root)?;
            File::open(&self.root)
        })
    }

    /// Whether somebody holds the lock, without taking it.
    pub fn is_locked(&self, scope: Scope) -> bool {
        self.is_range_locked(scope.byte())
    }

    pub fn is_any_attachment_locked(&self) -> bool {
        // A length of zero reaches to the end, and every attachment's byte lies beyond the last scope's.
        let last = Scope::Collection.byte();
        self.is_range_locked(libc::flock { l_start: last.l_start + 1, l_len: 0, ..last })
    }

    fn is_range_locked(&self, mut byte: libc::flock) -> bool {
        let asked = File::open(self.lock_path())
            .is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut byte)).is_ok());
        asked && i32::from(byte.l_type) != libc::F_UNLCK
    }
}
