//! The kernel and the programs that front it: namespaces, netlink, sysctls, conntrack, nftables
//! and iptables. All unsafe code lives here.

pub mod conntrack;
pub mod heap;
pub mod listeners;
mod net;
mod netlink;
pub mod nft;
pub mod notices;
pub mod nss;
pub mod procfs;
pub mod programs;
pub mod sysctl;

pub use net::addresses::Address;
pub use net::echo;
pub use net::filtering::{ALL_BRIDGE_GROUPS, require_bridge_netfilter};
pub use net::links::{Device, Veth};
pub use net::namespace::{Net, Sandbox, VISITOR};
pub use net::overlay::{Neighbour, PoolRoute};
pub use net::probe;

use nix::errno::Errno;
use std::io;

/// A step that failed, such as "create the bridge nomad", and the system's reason.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {source}{}", remedy(source))]
pub struct Error {
    step: String,
    source: io::Error,
}

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EPERM | Errno::EACCES) => "; allocnet needs root",
        Some(Errno::EOPNOTSUPP | Errno::EAFNOSUPPORT | Errno::EPROTONOSUPPORT) => {
            "; this kernel lacks the feature, or its module is not loaded"
        }
        _ => "",
    }
}

impl Error {
    pub fn is(&self, errno: Errno) -> bool {
        self.source.raw_os_error() == Some(errno as i32)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Turns a system error into an [`Error`] that names the failed step.
pub trait Step<T> {
    fn step(self, describe: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, describe: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error { step: describe(), source: source.into() })
    }
}

/// The running kernel's release, such as `6.1.0-28-amd64`.
pub fn release() -> Result<String> {
    let system = nix::sys::utsname::uname().step(|| "read the kernel's version".into())?;
    Ok(system.release().to_string_lossy().into())
}

/// Turns the errors in `expected` into `None`.
fn unless<T>(expected: &[Errno], result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if expected.iter().any(|errno| error.raw_os_error() == Some(*errno as i32)) => Ok(None),
        other => other.map(Some),
    }
}
