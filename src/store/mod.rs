//! Everything on disk: allocnet's state folder, host-local's claims and libcni's cache.
//!
//! ```text
//! attachments/NETWORK:ID:IFNAME.json   records, the source of truth
//! hints/NETWORK:ID:IFNAME.json         addresses kept for an alloc that may return
//! networks/NETWORK.json                each network's latest pool and gateways
//! index/addresses/SCOPE/ADDRESS        a link that names the address's owner
//! index/ports/NN                       who may claim the ports whose remainder by 64 is NN
//! index/imported/NETWORK               the boot in which the indexes were last filled
//! notes/NAME.json                      small facts, such as the last gc
//! pools/NAME/                          a cluster pool: the node's blocks and its view of the others
//! lan/NAME/                            a LAN pool: its definition, and a note of each attachment's claims
//! events.jsonl, events.1.jsonl         the event log
//! lock                                 one byte of it for each lock
//! daemon.lock, daemon.sock             the running daemon's lock and socket
//! ```
//!
//! Only `pools` and `lan` are synced: a power cut kills every sandbox, and every reader tolerates a torn file.
//! Reading never creates anything.

pub mod cni;
pub mod daemon_state;
mod digest;
mod disk;
mod events;
mod files;
mod guard;
mod index;
mod lock;
mod networks;
pub mod placement;
pub mod pools;
mod records;
mod settings;

pub use disk::probe_disk;
pub use events::tail::Tail;
pub use files::{millis, now};
pub use lock::{
    AttachmentLock, Holder, HostLock, LENT_LOCK, PATIENCE, PoolLock, Scope, ScopeLock, renew_patience,
};
pub use networks::Network;
pub use records::{HintFile, Stored};
pub use settings::{load_settings, read_limited, settings_path};

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}{}", path.display(), remedy(source))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error(
        "waited {seconds} s for the lock on {what}, which {holder} holds; end that process if it is stuck, and try again"
    )]
    Busy { what: String, holder: String, seconds: u64 },
    #[error("{}: {source}", path.display())]
    Settings { path: PathBuf, source: crate::cni::Error },
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; free some space there",
        io::ErrorKind::ReadOnlyFilesystem => "; mount it read-write",
        io::ErrorKind::PermissionDenied => "; allocnet needs root",
        io::ErrorKind::IsADirectory | io::ErrorKind::InvalidData => "; move it away, then run `allocnet gc`",
        _ if error.raw_os_error() == Some(nix::libc::EIO) => "; check the disk",
        _ => "",
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub fn from_environment() -> Self {
        let moved = std::env::var_os("ALLOCNET_STATE_DIR").filter(|folder| !folder.is_empty());
        Self { root: moved.map_or("/var/lib/allocnet".into(), PathBuf::from) }
    }

    #[cfg(any(fuzzing, test))]
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }

    /// Fails as a write of a record would.
    pub fn check_writable(&self) -> Result<()> {
        let _host = self.lock_host()?;
        let probe = self.root.join("probe");
        let written = files::append(&probe, b"probe");
        files::remove(&probe).and(written).map(drop)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }
}
