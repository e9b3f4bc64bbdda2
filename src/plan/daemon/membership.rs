//! Whether a node that Nomad knows is this host.
//!
//! Every other cluster and region answers 404 for this host's allocs, just as the right one does
//! for a purged alloc. So a 404 counts only from a Nomad that this host is known to be a client of.

use std::net::IpAddr;

/// One address of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub address: IpAddr,
    /// In Linux's notation. Nomad has none for an interface such as a tunnel.
    pub mac: Option<String>,
}

/// A host, as it sees itself or as its Nomad client has reported it.
#[derive(Clone, Debug)]
pub struct Fingerprint {
    pub hostname: String,
    pub interfaces: Vec<Interface>,
}

/// `is_ready` says that the node's client sends heartbeats. A cluster that this host has left lists
/// the node as down for another day, and knows none of its new allocs.
pub fn is_this_host(node: &Fingerprint, is_ready: bool, host: &Fingerprint) -> bool {
    // Two clouds' networks can each have an ip-10-0-0-5 at 10.0.0.5, so the MAC is compared too.
    let is_ours = |theirs: &Interface| {
        let is_same = |own: &Interface| {
            own.address == theirs.address && (theirs.mac.is_none() || theirs.mac == own.mac)
        };
        !theirs.address.is_loopback() && host.interfaces.iter().any(is_same)
    };
    is_ready && node.hostname == host.hostname && node.interfaces.iter().any(is_ours)
}
