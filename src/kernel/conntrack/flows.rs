//! Which tracked flows are stale.

use crate::model::{Family, Protocol, Socket};
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

/// The flows to forget.
#[derive(Clone, Debug, Default)]
pub struct Flows {
    /// Flows that one of these addresses started or answers.
    pub of: BTreeSet<IpAddr>,
    /// Flows to one of these host sockets that do not lead to the socket's target.
    pub mapped: BTreeMap<Socket, Target>,
    /// Flows to one of these host sockets that still lead to the socket's former target.
    pub unmapped: BTreeSet<(Socket, SocketAddr)>,
    /// Flows that one of these addresses started towards the outside of its subnet, without NAT.
    pub unmasqueraded: BTreeMap<IpAddr, IpNetwork>,
}

/// Where a mapping leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: SocketAddr,
    /// Nothing was mapped to this sandbox before, so there is no session with it to spare.
    pub is_new: bool,
}

/// One entry of the kernel's table. A protocol without ports has port 0.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The destination after NAT.
    pub reply_source: SocketAddr,
    /// The source after NAT.
    pub reply_destination: SocketAddr,
    pub is_answered: bool,
}

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.of.is_empty()
            && self.mapped.is_empty()
            && self.unmapped.is_empty()
            && self.unmasqueraded.is_empty()
    }

    /// Adds the flows of a later change.
    pub fn extend(&mut self, later: Self) {
        for (socket, _) in &later.unmapped {
            if !later.mapped.contains_key(socket) {
                self.mapped.remove(socket);
            }
        }
        self.of.extend(later.of);
        self.mapped.extend(later.mapped);
        self.unmapped.extend(later.unmapped);
        self.unmasqueraded.extend(later.unmasqueraded);
    }

    /// Whether `flow` is one of the flows to forget.
    ///
    /// A mapping on every address covers the addresses in `local`, so that flows to the same port
    /// of other hosts are spared.
    pub(super) fn include(&self, flow: &Flow, local: &BTreeSet<IpAddr>) -> bool {
        self.of.contains(&flow.source.ip())
            || self.of.contains(&flow.reply_source.ip())
            || self.is_misdirected(flow, local)
            || self.leaks(flow)
    }

    fn is_misdirected(&self, flow: &Flow, local: &BTreeSet<IpAddr>) -> bool {
        let Some(protocol) = Protocol::from_number(flow.protocol) else { return false };
        let exact = Socket { protocol, host_ip: flow.destination.ip(), host_port: flow.destination.port() };
        let wildcard = Socket { host_ip: Family::of(exact.host_ip).unspecified(), ..exact };
        let on_every_address = || self.mapped.get(&wildcard).filter(|_| local.contains(&exact.host_ip));
        match self.mapped.get(&exact).or_else(on_every_address) {
            Some(target) => flow.reply_source != target.address,
            // It was sent to the sandbox's own address, and no mapping had a part in it.
            None if flow.reply_source == flow.destination => false,
            None => {
                [exact, wildcard].iter().any(|socket| self.unmapped.contains(&(*socket, flow.reply_source)))
            }
        }
    }

    /// Whether `flow` leaves its subnet without masquerading. An answered flow, such as one to the
    /// host itself, works as it is and is spared.
    fn leaks(&self, flow: &Flow) -> bool {
        let leaves = |subnet: &IpNetwork| !subnet.contains(flow.reply_source.ip());
        !flow.is_answered
            && flow.reply_destination.ip() == flow.source.ip()
            && self.unmasqueraded.get(&flow.source.ip()).is_some_and(leaves)
    }
}
