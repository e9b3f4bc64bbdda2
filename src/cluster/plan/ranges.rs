//! A node's blocks as the ordinary ranges, routes and MTU of a network.

use super::state::Membership;
use crate::model::{Family, Ipam, Mtu, Range, RangeSet, Route, Spec, listed};
use ipnetwork::IpNetwork;
use std::net::IpAddr;

fn range(block: IpNetwork) -> Option<Range> {
    Range::new(block, None, None, None).ok()
}

/// A block's gateway, as the bridge holds it.
pub fn gateway(block: IpNetwork) -> Option<IpNetwork> {
    IpNetwork::new(range(block)?.gateway, block.prefix()).ok()
}

/// One set for each family.
fn sets(membership: &Membership) -> Vec<RangeSet> {
    let blocks = membership.blocks().into_iter().flat_map(|block| membership.definition.subnets_of(block));
    let (v4, v6) = blocks.filter_map(range).partition(|range| range.subnet.is_ipv4());
    [v4, v6].into_iter().filter(|ranges: &Vec<Range>| !ranges.is_empty()).map(RangeSet).collect()
}

/// Completes a `spec` that names the pool. Fails for a requested address that is not the node's to give.
pub fn complete(spec: &mut Spec, membership: &Membership, mtu: u32) -> Result<(), String> {
    let definition = &membership.definition;
    if let Some(link) = &mut spec.link {
        link.cluster_subnets = definition.subnets().collect();
        link.no_masquerade.extend(definition.subnets());
        if !matches!(link.mtu, Mtu::Bytes(_)) {
            link.mtu = Mtu::Bytes(mtu);
        }
    }
    let has_default_routes = spec.link.as_ref().is_some_and(|link| link.is_default_gateway);
    let Some(Ipam::Pool(pool)) = &mut spec.ipam else { return Ok(()) };
    pool.sets = sets(membership);
    // The routes may have been written for the ranges that the pool replaces.
    pool.routes.retain(|route| route.dst.is_ipv4() || definition.ipv6_subnet.is_some());
    pool.routes
        .iter_mut()
        .for_each(|route| route.gw = route.gw.filter(|gw| definition.overlaps((*gw).into())));
    for subnet in definition.subnets().filter(|_| !has_default_routes) {
        let covers = |route: &Route| route.dst.contains(subnet.ip()) && route.dst.prefix() <= subnet.prefix();
        if !pool.routes.iter().any(covers) {
            pool.routes.push(Route::new(subnet, None));
        }
    }
    for (position, address) in pool.requested.iter().enumerate() {
        if pool.sets.iter().all(|set| set.assign(*address).is_none()) {
            let ranges = listed(&pool.sets);
            return Err(format!("the requested address {address} is none of this node's ({ranges})"));
        }
        let is_rival = |other: &&IpAddr| *other != address && Family::of(**other) == Family::of(*address);
        if let Some(other) = pool.requested[..position].iter().find(is_rival) {
            return Err(format!(
                "{other} and {address} are requested, and the pool gives one of each family"
            ));
        }
    }
    Ok(())
}
