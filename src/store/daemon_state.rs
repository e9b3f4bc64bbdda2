//! Whether the daemon runs, and what it last noted. It holds `flock` on a file for all its life.

use super::{Result, Store, files};
use serde::{Deserialize, Serialize};
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

const LOCK: &str = "daemon.lock";
const NOTE: &str = "daemon";
/// [`is_running`] holds the lock for an instant, and so does a daemon that is just ending.
const CLAIM_TRIES: u32 = 20;
const CLAIM_PAUSE: Duration = Duration::from_millis(50);

/// Saved after each pass, and left behind when the daemon ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// The end of the last pass, in milliseconds since 1970.
    pub time: u64,
    /// The end of the last pass without errors.
    pub last_good_pass: Option<u64>,
    pub boot: String,
    pub pid: u32,
    pub version: String,
    pub interval_seconds: f64,
    /// Since the daemon's start.
    pub passes: u64,
    pub freed: u64,
    /// Some of what needs the operator now, a line each. Outside text: escape it before printing.
    pub problems: Vec<String>,
}

pub fn is_running(store: &Store) -> bool {
    let lock = File::open(store.root().join(LOCK));
    lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub fn last_note(store: &Store) -> Result<Option<Note>> {
    store.note(NOTE)
}

/// The right to be the node's daemon, until it is dropped.
#[derive(Debug)]
pub struct Instance {
    store: Store,
    _lock: File,
}

impl Instance {
    /// Nothing if another daemon runs.
    pub fn claim(store: &Store) -> Result<Option<Self>> {
        let path = store.root().join(LOCK);
        let claim = || -> io::Result<Option<Self>> {
            fs::create_dir_all(store.root())?;
            let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(&path)?;
            for _ in 0..CLAIM_TRIES {
                match lock.try_lock() {
                    Ok(()) => return Ok(Some(Self { store: store.clone(), _lock: lock })),
                    Err(TryLockError::WouldBlock) => std::thread::sleep(CLAIM_PAUSE),
                    Err(TryLockError::Error(error)) => return Err(error),
                }
            }
            Ok(None)
        };
        claim().map_err(files::failed("lock", &path))
    }

    pub fn save(&self, note: &Note) -> Result<()> {
        self.store.save_note(NOTE, note)
    }
}
