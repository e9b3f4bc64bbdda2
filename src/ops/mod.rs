//! The operations that every role and command is a thin entry to. Nothing here prints.
//!
//! A record is written before the kernel is touched and removed last. Whatever frees something
//! goes through `teardown`, and whatever frees without a DEL goes through `free` first.

pub mod attachment;
pub mod call;
pub mod commands;
pub mod host;
pub mod liveness;
mod node;

pub use node::Node;

use crate::{cni, guard, kernel, store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Input(#[from] cni::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error("CNI_NETNS is the plugin's own network namespace; set CNI_NETNS_OVERRIDE=1 if that is meant")]
    OwnNamespace,
    #[error("{0}")]
    NoAddress(String),
    #[error("{0}")]
    PortRefused(String),
    #[error("{0}")]
    TaskRunning(String),
    /// Somebody else's interface, address or record.
    #[error("{0}")]
    InTheWay(String),
    #[error("the bridge {0} is full: Linux allows 1023 ports; stop a workload or use a second bridge")]
    BridgeFull(String),
    #[error("{0}")]
    SandboxWrong(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    TryAgain(String),
    /// A foreign IPAM plugin's own error.
    #[error("{message}")]
    Delegate { code: u32, message: String },
    /// The steps that failed, of an operation that tried them all.
    #[error("{}", .0.join("; "))]
    Steps(Vec<String>),
    /// As `Steps`, where a lock was not to be had, so that trying again may help.
    #[error("{}", .0.join("; "))]
    Busy(Vec<String>),
}

impl From<guard::Error> for Error {
    fn from(error: guard::Error) -> Self {
        match error {
            guard::Error::Store(error) => error.into(),
            guard::Error::Kernel(error) => error.into(),
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Gathers the errors of steps that must not stop each other.
#[derive(Debug, Default)]
pub struct Failures {
    pub messages: Vec<String>,
    met_a_lock: bool,
}

impl Failures {
    pub fn note<T>(&mut self, result: std::result::Result<T, impl Into<Error>>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        self.met_a_lock |= matches!(error, Error::Store(store::Error::Busy { .. }) | Error::Busy(_));
        self.messages.push(error.to_string());
        None
    }

    pub fn finish(self) -> Result<()> {
        match self.messages {
            messages if messages.is_empty() => Ok(()),
            messages if self.met_a_lock => Err(Error::Busy(messages)),
            messages => Err(Error::Steps(messages)),
        }
    }
}
