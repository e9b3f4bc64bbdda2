//! What a node knows of a pool. It is all on disk, so traffic needs neither the daemon nor Nomad.

use crate::cluster::record::{Block, Claim, Definition, Endpoint, Route};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

/// The latest route of every block that the node has heard of.
pub type View = BTreeMap<Block, Route>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underlay {
    pub interface: String,
    pub endpoint: Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub claim: Claim,
    /// The last boot in which this host had the claim's address. A clone of the disk runs in another boot.
    pub boot: String,
}

/// The node's own part, which is all that ADD reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub definition: Definition,
    /// False after `pool leave`. The view is kept, since it remembers what was released.
    pub joined: bool,
    /// The node's ID in Nomad.
    pub node: String,
    pub underlay: Underlay,
    pub held: BTreeMap<Block, Held>,
    /// A number that changes with every save.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub membership: Membership,
    pub view: View,
}

impl Membership {
    pub fn address(&self) -> IpAddr {
        self.underlay.endpoint.address
    }

    /// The blocks that a host with the underlay's address may hand out, oldest claim first.
    pub fn blocks(&self) -> Vec<Block> {
        let mut held: Vec<_> =
            self.held.iter().filter(|(_, held)| held.claim.endpoint.address == self.address()).collect();
        held.sort_by_key(|(_, held)| held.claim.generation);
        held.into_iter().map(|(block, _)| *block).collect()
    }

    /// Notes that the host has `underlay` in `boot`.
    pub fn settle_on(&mut self, mut underlay: Underlay, boot: &str) {
        let endpoint = &mut underlay.endpoint;
        let is_needed = endpoint.address.is_ipv4() && self.definition.ipv6_subnet.is_some();
        // An interface that has only just come up may not have its link-local address yet.
        let known = self.underlay.endpoint.link_local.filter(|_| endpoint.address == self.address());
        endpoint.link_local = endpoint.link_local.or(known).filter(|_| is_needed);
        for held in self.held.values_mut().filter(|held| held.claim.endpoint.address == endpoint.address) {
            boot.clone_into(&mut held.boot);
        }
        self.underlay = underlay;
    }
}

impl State {
    pub fn new(definition: Definition, node: String, underlay: Underlay) -> Self {
        let membership =
            Membership { definition, joined: true, node, underlay, held: BTreeMap::new(), revision: 0 };
        Self { membership, view: View::new() }
    }

    /// The only way into the view: a route is replaced by a later one, and never removed.
    pub fn learn(&mut self, block: Block, route: Route) {
        if self.membership.definition.has(block) {
            let known = self.view.entry(block).or_insert(route);
            *known = route.max(*known);
        }
    }

    /// The blocks of other nodes.
    pub fn peers(&self) -> impl Iterator<Item = (Block, Endpoint)> {
        let live = self.view.iter().filter_map(|(block, route)| Some((*block, route.endpoint?)));
        live.filter(|(_, endpoint)| endpoint.address != self.membership.address())
    }

    pub fn claimed_blocks(&self) -> usize {
        self.view.values().filter(|route| route.endpoint.is_some()).count()
    }

    /// Gives up the node's blocks. Only a host that has the underlay's address may release them.
    pub fn leave(&mut self, has_underlay: bool) {
        let own = if has_underlay { self.membership.blocks() } else { Vec::new() };
        for (block, held) in std::mem::take(&mut self.membership.held) {
            if own.contains(&block) {
                self.learn(block, held.claim.route().released());
            }
        }
        self.membership.joined = false;
    }
}
