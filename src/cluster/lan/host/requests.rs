//! What the plugin asks of the daemon for a LAN pool.

use crate::cluster::host::socket;
use crate::cluster::lan::plan::offer::{Candidate, InUse, Refusal};
use crate::cluster::lan::record::Change;
use crate::model::Key;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// The reply is an [`Offer`].
    Offer { attachment: Key, requested: Vec<IpAddr>, in_use: InUse },
    /// Try the changes in turn. The reply is the position of the change that won, if any did.
    Claim(Vec<Change>),
    /// Bring the node's notes and claims in line now, and reply when done.
    Settle,
}

impl Request {
    pub fn on_socket(&self, pool: &str) -> socket::Request {
        socket::Request::Lan { pool: pool.into(), request: serde_json::json!(self) }
    }
}

pub type Offer = Result<Vec<Vec<Candidate>>, Refusal>;
