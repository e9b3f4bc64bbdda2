//! A pool's own nftables table. The accepts are in [`crate::rules::forwarding`], where other firewalls drop.

use super::state::State;
use crate::cluster::record::{Definition, Transport};
use crate::model::{Family, Protocol};
use crate::rules::layout::{Chain, Hook, POOL_TABLE_PREFIX, Rule, Side, Step, WholeTable};
use std::net::IpAddr;

pub const STAMP_CHAIN: &str = "stamp";
const MEMBERS: &str = "members";

/// Earlier releases prune what they do not know in `inet allocnet`, so nothing goes there.
pub fn table_name(definition: &Definition) -> String {
    format!("{POOL_TABLE_PREFIX}{}", definition.name)
}

/// `uplink` is the underlay's interface, and `host_addresses` are the host's own addresses in the pool.
/// Every packet meets the filter rules, so rules and steps are ordered to let a member's packet out soonest.
pub fn table(state: &State, uplink: &str, host_addresses: &[IpAddr]) -> WholeTable {
    use Side::{Destination, Source};
    use Step::*;
    let (membership, definition) = (&state.membership, &state.membership.definition);
    let family = Family::of(membership.address());
    let mut rules = Vec::new();
    let mut add = |chain, comment: &str, steps| rules.push(Rule { chain, comment: comment.into(), steps });
    let mut exits = vec![uplink.to_owned()];
    if definition.transport != Transport::Direct {
        exits.push(definition.tunnel_name());
        // In `forward`, this stops a local container whose packets would be masqueraded as a member's.
        for chain in ["input", "forward"] {
            let to_port = [Carries(Protocol::Udp), ToPort(definition.port), Is(family)];
            let steps = [&to_port[..], &[SourceNotIn(MEMBERS), HasVni(definition.vni), Drop]].concat();
            add(chain, "the tunnel is for members", steps);
        }
    }
    // Of the pool's addresses, only the node's own blocks may send to other nodes.
    for block in membership.blocks().into_iter().flat_map(|block| definition.subnets_of(block)) {
        add(
            "forward",
            "a block of this node",
            vec![Is(Family::of(block.ip())), Within(Source, block), Return],
        );
    }
    for subnet in definition.subnets() {
        for exit in &exits {
            let within = [Is(Family::of(subnet.ip())), Within(Source, subnet), Within(Destination, subnet)];
            let steps = [&[GoesTo(exit.clone())], &within[..], &[Drop]].concat();
            add("forward", "a block that was released", steps);
            // Other nodes accept only sources in the pool, and have no route back to a local network.
            for own in host_addresses.iter().filter(|own| subnet.contains(**own)) {
                let from_outside =
                    [Is(Family::of(*own)), Outside(Source, subnet), Within(Destination, subnet)];
                let steps = [&from_outside[..], &[GoesTo(exit.clone()), SnatTo(*own)]].concat();
                add("postrouting", "from outside the pool", steps);
            }
        }
    }
    let peers = state.peers().map(|(_, peer)| peer.address);
    WholeTable {
        name: table_name(definition),
        chains: vec![
            Chain { name: STAMP_CHAIN, base: None },
            Chain { name: "input", base: Some(("filter", Hook::Input, 0)) },
            Chain { name: "forward", base: Some(("filter", Hook::Forward, 0)) },
            // Before any masquerade, which would choose the underlay's address.
            Chain { name: "postrouting", base: Some(("nat", Hook::Postrouting, 99)) },
        ],
        set: (MEMBERS, family),
        elements: peers.filter(|address| Family::of(*address) == family).collect(),
        rules,
    }
}
