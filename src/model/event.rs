//! One line of the event log: a decision and its reason.

use super::{Key, Record, Socket};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Attached,
    Recovered,
    Adopted,
    Freed,
    Refused,
    Repaired,
    Warned,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Milliseconds since 1970. The log fills in this and `boot`.
    pub time: u64,
    pub boot: String,
    pub kind: EventKind,
    #[serde(default)]
    pub network: String,
    #[serde(default)]
    pub id: String,
    #[serde(default)]
    pub ifname: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Socket>,
    pub reason: String,
}

impl Event {
    /// An event about the node as a whole.
    pub fn new(kind: EventKind, reason: impl Into<String>) -> Self {
        Self {
            time: 0,
            boot: String::new(),
            kind,
            network: String::new(),
            id: String::new(),
            ifname: String::new(),
            job: None,
            addresses: Vec::new(),
            ports: Vec::new(),
            reason: reason.into(),
        }
    }

    pub fn for_key(kind: EventKind, key: &Key, reason: impl Into<String>) -> Self {
        let (network, id, ifname) = (key.network().into(), key.id().into(), key.ifname().into());
        Self { network, id, ifname, ..Self::new(kind, reason) }
    }

    pub fn for_record(kind: EventKind, record: &Record, reason: impl Into<String>) -> Self {
        Self {
            job: record.labels.job.clone(),
            addresses: record.addresses().iter().map(|address| address.ip()).collect(),
            ports: record.bindings().iter().map(|binding| binding.socket).collect(),
            ..Self::for_key(kind, &record.key, reason)
        }
    }
}
