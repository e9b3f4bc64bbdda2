//! The routes, addresses and tunnel that a node's view calls for.

use super::state::State;
use crate::cluster::record::{Definition, Endpoint, Transport, digest};
use crate::model::{Family, Mac};
use ipnetwork::IpNetwork;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

/// The interface that has the underlay's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    /// The subnets of its neighbours. None if it has no link layer, as with WireGuard.
    pub on_link: Vec<IpNetwork>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Unreachable,
    Direct(IpAddr),
    Tunnel(IpAddr),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    pub routes: BTreeMap<IpNetwork, Hop>,
    /// The MAC of each next hop in the tunnel.
    pub neighbours: BTreeMap<IpAddr, Mac>,
    /// The underlay address behind each of those MACs.
    pub remotes: BTreeMap<[u8; 6], IpAddr>,
    /// The host's own addresses in the pool: the first address of its oldest block, in each family. With
    /// these as the source, replies come back the way that the host's packets went.
    pub addresses: Vec<IpAddr>,
}

/// The largest packet that crosses the pool. With `auto`, a node that needs the tunnel may join at any time.
pub fn mtu(definition: &Definition, underlay: IpAddr, uplink_mtu: u32) -> u32 {
    // The outer IP header, and 30 bytes for UDP, VXLAN and the inner Ethernet header.
    let overhead =
        if definition.transport == Transport::Direct { 0 } else { Family::of(underlay).pick(50, 70) };
    uplink_mtu.min(65535).saturating_sub(overhead)
}

/// The MAC of a node's tunnel. Every node can compute its peers' MACs, so none is published.
pub fn tunnel_mac(definition: &Definition, underlay: IpAddr) -> Mac {
    Mac::from_digest(digest(&format!("{} {} {underlay}", definition.vni, definition.port)))
}

/// The next hop for a peer. No tunnel has this address: a permanent neighbour entry maps it to the MAC.
fn tunnel_gateway(family: Family, underlay: IpAddr, Mac([a, b, c, d, e, f]): Mac) -> IpAddr {
    match (family, underlay) {
        (Family::V4, IpAddr::V4(_)) => underlay,
        _ => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e, f]).into(),
    }
}

/// Both ends choose alike, so that a strict reverse-path filter passes the replies.
pub fn hop(state: &State, uplink: &Uplink, peer: Endpoint, family: Family) -> Hop {
    let (definition, own) = (&state.membership.definition, state.membership.underlay.endpoint);
    if peer.address.is_ipv4() != own.address.is_ipv4() {
        return Hop::Unreachable;
    }
    let next_hop = match (family, peer.address) {
        (Family::V6, IpAddr::V4(_)) => own.link_local.and(peer.link_local).map(IpAddr::from),
        _ => Some(peer.address),
    };
    let is_neighbour = uplink.on_link.iter().any(|subnet| subnet.contains(peer.address));
    match (definition.transport, next_hop) {
        (Transport::Direct, next_hop) => next_hop.map_or(Hop::Unreachable, Hop::Direct),
        (Transport::Auto, Some(next_hop)) if is_neighbour => Hop::Direct(next_hop),
        _ => Hop::Tunnel(tunnel_gateway(family, peer.address, tunnel_mac(definition, peer.address))),
    }
}

pub fn paths(state: &State, uplink: &Uplink) -> Paths {
    let definition = &state.membership.definition;
    let own = state.membership.blocks().first().map(|block| definition.subnets_of(*block));
    let mut paths = Paths {
        routes: definition.subnets().map(|subnet| (subnet, Hop::Unreachable)).collect(),
        addresses: own.into_iter().flatten().map(|subnet| subnet.ip()).collect(),
        ..Paths::default()
    };
    for (block, peer) in state.peers() {
        for subnet in definition.subnets_of(block) {
            let hop = hop(state, uplink, peer, Family::of(subnet.ip()));
            if let Hop::Tunnel(gateway) = hop {
                let mac = tunnel_mac(definition, peer.address);
                paths.neighbours.insert(gateway, mac);
                paths.remotes.insert(mac.0, peer.address);
            }
            if hop != Hop::Unreachable {
                paths.routes.insert(subnet, hop);
            }
        }
    }
    paths
}

fn block_subnets(definition: &Definition, address: IpAddr) -> impl Iterator<Item = IpNetwork> {
    definition.block_of(address).into_iter().flat_map(|block| definition.subnets_of(block))
}

/// Whether a host address is the gateway of one of the pool's blocks.
pub fn is_gateway(definition: &Definition, address: IpNetwork) -> bool {
    block_subnets(definition, address.ip()).any(|subnet| super::ranges::gateway(subnet) == Some(address))
}

/// Whether a host address is one of [`Paths::addresses`], of any block.
pub fn is_host_address(definition: &Definition, address: IpNetwork) -> bool {
    block_subnets(definition, address.ip()).any(|subnet| address == subnet.ip().into())
}

/// Whether a host address shows that the pool overlaps another network.
pub fn is_foreign(definition: &Definition, address: IpNetwork) -> bool {
    definition.overlaps(address) && !is_gateway(definition, address) && !is_host_address(definition, address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::plan::state::Underlay;
    use crate::cluster::record::Route;

    fn endpoint(address: &str, link_local: Option<&str>) -> Endpoint {
        Endpoint {
            address: address.parse().unwrap(),
            link_local: link_local.map(|text| text.parse().unwrap()),
        }
    }

    /// `D`irect, `T`unnel or `-` for each peer's IPv4 and IPv6 subnet.
    fn hops(transport: Transport, on_link: &[&str]) -> String {
        let definition =
            Definition { transport, ..Definition::example("10.42.0.0/16", Some("fd42::/64"), 24) };
        let own = Underlay { interface: "eth0".into(), endpoint: endpoint("192.0.2.1", Some("fe80::1")) };
        let mut state = State::new(definition.clone(), "node".into(), own.clone());
        let peers = [
            Some(endpoint("192.0.2.2", Some("fe80::2"))),
            Some(endpoint("192.0.2.3", None)),
            Some(endpoint("198.51.100.4", Some("fe80::4"))),
            Some(endpoint("2001:db8::5", None)),
            Some(own.endpoint),
            None,
        ];
        let blocks = (0..).map(|number| definition.block(number));
        blocks
            .clone()
            .zip(peers)
            .for_each(|(block, endpoint)| state.learn(block, Route { generation: 1, endpoint }));
        let on_link = on_link.iter().map(|subnet| subnet.parse().unwrap()).collect();
        let paths = paths(&state, &Uplink { name: "eth0".into(), index: 2, mtu: 1500, on_link });
        assert!(definition.subnets().all(|subnet| paths.routes[&subnet] == Hop::Unreachable));
        let letter = |subnet| match paths.routes.get(&subnet) {
            Some(Hop::Direct(_)) => 'D',
            Some(Hop::Tunnel(gateway)) if paths.remotes.contains_key(&paths.neighbours[gateway].0) => 'T',
            _ => '-',
        };
        let words = blocks.take(peers.len()).map(|block| definition.subnets_of(block).map(letter).collect());
        words.collect::<Vec<String>>().join(" ")
    }

    #[test]
    fn the_transport_and_the_link_choose_each_hop() {
        assert_eq!(hops(Transport::Auto, &["192.0.2.0/24"]), "DD DT TT -- -- --");
        assert_eq!(hops(Transport::Auto, &[]), "TT TT TT -- -- --");
        assert_eq!(hops(Transport::Direct, &["192.0.2.0/24"]), "DD D- DD -- -- --");
        assert_eq!(hops(Transport::Vxlan, &["192.0.2.0/24"]), "TT TT TT -- -- --");
    }

    #[test]
    fn only_another_network_is_foreign() {
        let definition = Definition::example("10.42.0.0/16", None, 24);
        for (address, expected) in [
            ("10.42.3.1/24", false),
            ("10.42.3.0/32", false),
            ("10.43.0.1/16", false),
            ("10.42.3.7/24", true),
            ("10.0.0.5/8", true),
        ] {
            assert_eq!(is_foreign(&definition, address.parse().unwrap()), expected, "{address}");
        }
    }
}
