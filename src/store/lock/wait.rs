//! Taking a lock within a bounded time.

use super::Held;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

/// How long one operation waits in vain, for all its locks together.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Once [`PATIENCE`] is used up, an operation still waits this long for each lock, so that it can clean up.
const LAST_CHANCE: Duration = Duration::from_millis(200);
/// Most locks are held for less time than a thread takes to start.
const QUICK_TRIES: usize = 50;
const MAX_WAITING_THREADS: usize = 16;

thread_local! {
    static WAITED_IN_VAIN: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Marks the start of an operation on this thread.
pub fn renew_patience() {
    WAITED_IN_VAIN.set(Duration::ZERO);
}

/// `take(file, wait)` locks the file. Only a lock that stays taken costs a thread, which sleeps in the
/// kernel so that it wakes at once, and drops a lock that comes too late.
pub fn acquire(
    file: File,
    patience: Duration,
    take: impl Fn(&File, bool) -> io::Result<()> + Send + 'static,
) -> io::Result<Option<Held>> {
    for _ in 0..QUICK_TRIES {
        match take(&file, false) {
            Ok(()) => return Ok(Some(Held { _file: Some(file) })),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Err(_) if patience.is_zero() => return Ok(None),
            Err(_) => std::thread::yield_now(),
        }
    }
    // A waiting thread cannot be cancelled, and a stuck holder must not cost the daemon a thread
    // for each try.
    static WAITING: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());
    let waiting = || WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    waiting().retain(|thread| !thread.is_finished());
    if waiting().len() >= MAX_WAITING_THREADS {
        return Ok(None);
    }
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        let mut taken = take(&file, true);
        while taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            taken = take(&file, true);
        }
        drop(sender.send(taken.map(|()| Held { _file: Some(file) })));
    })?;
    waiting().push(thread);
    let patience = patience.min(PATIENCE.saturating_sub(WAITED_IN_VAIN.get()).max(LAST_CHANCE));
    let taken = receiver.recv_timeout(patience);
    taken.inspect_err(|_| WAITED_IN_VAIN.set(WAITED_IN_VAIN.get() + patience)).ok().transpose()
}

/// `length` bytes from `offset`. A length of zero reaches to the end of the file.
fn range(kind: i32, offset: i64, length: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: length, l_pid: 0 }
}

/// Whether another open file has a lock on some byte of the range.
pub fn is_locked(file: &File, offset: i64, length: i64) -> bool {
    let mut asked = range(libc::F_WRLCK, offset, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut asked)).is_ok() && i32::from(asked.l_type) != libc::F_UNLCK
}

fn set_byte(file: &File, kind: i32, offset: i64, wait: bool) -> io::Result<()> {
    let byte = range(kind, offset, 1);
    match fcntl(file, if wait { FcntlArg::F_OFD_SETLKW(&byte) } else { FcntlArg::F_OFD_SETLK(&byte) }) {
        Err(Errno::EACCES) => Err(ErrorKind::WouldBlock.into()),
        other => other.map(drop).map_err(io::Error::from),
    }
}

pub fn take_byte(file: &File, offset: i64, wait: bool) -> io::Result<()> {
    set_byte(file, libc::F_WRLCK, offset, wait)
}

/// A file that is open for reading takes only a read lock. That keeps writers out, and stepping
/// back from any other reader makes it exclusive.
pub fn take_byte_read_only(file: &File, offset: i64, wait: bool) -> io::Result<()> {
    loop {
        set_byte(file, libc::F_RDLCK, offset, wait)?;
        if !is_locked(file, offset, 1) {
            return Ok(());
        }
        set_byte(file, libc::F_UNLCK, offset, false)?;
        if !wait {
            return Err(ErrorKind::WouldBlock.into());
        }
        std::thread::sleep(Duration::from_millis(fastrand::u64(1..20)));
    }
}
