//! What `allocnet doctor` makes of a pool.

use super::state::State;
use crate::cluster::record::{Block, Definition};
use crate::plan::doctor::{Finding, is_nearly_full};
use ipnetwork::IpNetwork;
use std::net::IpAddr;

/// Which echo requests a peer answered.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub block: Block,
    pub underlay: IpAddr,
    pub is_tunnelled: bool,
    pub underlay_answers: bool,
    /// The peer answered at its address in the pool.
    pub pool_answers: bool,
    /// The peer answered a packet of the pool's MTU at that address.
    pub full_size_answers: bool,
}

fn peer(definition: &Definition, probe: &Probe) -> String {
    format!(
        "the node at {} (block {} of pool {})",
        probe.underlay,
        definition.describe(probe.block),
        definition.name
    )
}

fn is_tunnel_blocked(probe: &Probe) -> bool {
    probe.is_tunnelled && probe.underlay_answers && !probe.pool_answers
}

pub fn unreachable(definition: &Definition, probe: &Probe) -> Option<Finding> {
    let (name, peer) = (&definition.name, peer(definition, probe));
    let (cause, remedy) = match probe.underlay_answers {
        true => (
            format!("{peer} answers ping there, but not at its address in the pool"),
            "run `allocnet doctor` there; a network that routes or checks source addresses needs a pool with \
             --transport vxlan"
                .into(),
        ),
        false => (
            format!("{peer} does not answer ping"),
            format!("bring it back or, if it is gone for good, run `allocnet pool release {name} BLOCK`"),
        ),
    };
    (!probe.pool_answers && !is_tunnel_blocked(probe))
        .then(|| Finding::problem(probe.underlay, cause, remedy))
}

pub fn blocked_port(definition: &Definition, probe: &Probe) -> Option<Finding> {
    let cause = format!("{} answers ping there, but not through the tunnel", peer(definition, probe));
    let remedy = format!(
        "allow UDP port {} between the nodes, in both hosts' firewalls and on the way, and see that its daemon runs",
        definition.port
    );
    is_tunnel_blocked(probe).then(|| Finding::problem(probe.underlay, cause, remedy))
}

pub fn lost_at_full_size(definition: &Definition, probe: &Probe, mtu: u32) -> Option<Finding> {
    let cause = format!("{} answers small packets, but none of {mtu} bytes", peer(definition, probe));
    let remedy = "give every node's underlay interface the MTU that the network between them carries";
    (probe.pool_answers && !probe.full_size_answers).then(|| Finding::problem(probe.underlay, cause, remedy))
}

pub fn large_mtu(definition: &Definition, network: &str, mtu: u32, limit: u32) -> Option<Finding> {
    let cause =
        format!("network {network} has an MTU of {mtu}, and pool {} carries {limit}", definition.name);
    let remedy = "remove the network's mtu key, so that it follows the pool, and replace its workloads";
    (mtu > limit).then(|| Finding::problem(network, cause, remedy))
}

pub fn overlap(definition: &Definition, network: IpNetwork, device: &str) -> Finding {
    let cause = format!(
        "pool {} overlaps {network} on {device}, so addresses in both reach only one side",
        definition.name
    );
    Finding::problem(
        network,
        cause,
        "give that network another subnet, or create the pool anew with an unused one",
    )
}

pub fn absent_owner(definition: &Definition, block: Block, node: &str) -> Finding {
    let (name, block) = (&definition.name, definition.describe(block));
    let cause = format!("block {block} of pool {name} belongs to the node {node}, which Nomad does not know");
    let remedy = format!("if that node is off for good, run `allocnet pool release {name} {block}`");
    Finding::warning(block, cause, remedy)
}

pub fn nearly_full(state: &State) -> Option<Finding> {
    let Definition { name, .. } = &state.membership.definition;
    let (claimed, count) = (state.claimed_blocks() as u128, state.membership.definition.block_count().into());
    let cause = format!("{claimed} of the {count} blocks of pool {name} are claimed");
    let remedy = format!("release the blocks of nodes that are gone; `allocnet pool show {name}` lists them");
    is_nearly_full(claimed, count)
        .then(|| Finding::problem(name, cause, remedy).only_a_warning_if(claimed < count))
}
