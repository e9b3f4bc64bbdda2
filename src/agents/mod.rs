//! Clients of the Nomad, Consul and Docker HTTP APIs, set up by their own CLIs' environment variables.
//!
//! Every request has a time limit and a size limit. No proxy is used and no redirect followed.
//! Token and certificate files are read for each request, so they may rotate. No message holds
//! a secret.

mod client;
mod consul;
mod docker;
mod environment;
mod nodes;
mod nomad;
pub mod placements;
mod tls;
mod transport;
mod variables;

pub use consul::Consul;
pub use docker::Docker;
pub use nodes::NodeStub;
pub use nomad::{Alloc, Nomad};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An environment variable is wrong, or the file that it names.
    #[error("{0}")]
    Setup(String),
    #[error("no answer from {agent}: {why}")]
    Unreachable { agent: String, why: String },
    /// `body` is the start of what the server said.
    #[error("{agent} answered {status} {body:?}{}", remedy(*status))]
    Refused { agent: String, status: u16, body: String },
    #[error(
        "Nomad hides the alloc from this token; its ACL policy needs \
         namespace \"*\" {{ capabilities = [\"read-job\"] }}"
    )]
    Hidden,
    #[error("cannot use the answer of {agent}: {why}")]
    Garbled { agent: String, why: String },
}

fn remedy(status: u16) -> &'static str {
    match status {
        300..=399 => "; redirects are not followed, so give the agent's own address",
        401 | 403 => "; check the token and its ACL policy",
        _ => "",
    }
}

impl Error {
    /// Each value of [`Error::kind`].
    pub const KINDS: [&str; 6] = ["setup", "unreachable", "denied", "status", "hidden", "garbled"];

    /// A fixed word, fit for a metric label.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Setup(_) => "setup",
            Self::Unreachable { .. } => "unreachable",
            Self::Refused { status: 401 | 403, .. } => "denied",
            Self::Refused { .. } => "status",
            Self::Hidden => "hidden",
            Self::Garbled { .. } => "garbled",
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
