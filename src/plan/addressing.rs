//! Gateways and routes that follow from a lease and the bridge's settings.

use crate::model::{Assigned, Family, LinkSpec, Route, from_number, to_number};
use ipnetwork::IpNetwork;
use nix::libc::RT_SCOPE_LINK;
use std::net::IpAddr;

/// Gives each address a gateway where the bridge is one, and adds the default routes asked for.
pub fn complete(spec: &LinkSpec, addresses: &mut [Assigned], routes: &mut Vec<Route>) {
    for assigned in addresses {
        let family = Family::of(assigned.ip());
        if spec.is_gateway && assigned.gateway.is_none() {
            let first = to_number(assigned.address.network()).saturating_add(1);
            assigned.gateway = Some(from_number(family, first));
        }
        let is_default = |route: &Route| {
            route.dst.prefix() == 0 && Family::of(route.dst.ip()) == family && route.gw.is_some()
        };
        if spec.is_default_gateway && !routes.iter().any(is_default) {
            let everything = IpNetwork::new(family.unspecified(), 0);
            routes.extend(everything.map(|dst| Route::new(dst, assigned.gateway)));
        }
    }
}

/// A route's own gateway, or else the first gateway of the route's family among `addresses`.
pub fn next_hop(route: &Route, addresses: &[Assigned]) -> Option<IpAddr> {
    let mut gateways = addresses.iter().filter_map(|assigned| assigned.gateway);
    // The kernel refuses a gateway on a route of link or host scope.
    let direct = route.scope.is_some_and(|scope| scope >= RT_SCOPE_LINK);
    route.gw.or_else(|| gateways.find(|gateway| !direct && gateway.is_ipv4() == route.dst.is_ipv4()))
}

/// Whether `existing`, an address of the bridge, stands in the way of the gateway `wanted`.
pub fn displaces(wanted: IpNetwork, existing: IpNetwork) -> bool {
    wanted != existing
        && wanted.is_ipv4() == existing.is_ipv4()
        && (wanted.is_ipv4() || wanted.contains(existing.ip()) || existing.contains(wanted.ip()))
}

/// The first address of each family, which port mappings lead to.
pub fn targets(addresses: &[IpNetwork]) -> Vec<IpNetwork> {
    let first = |family: Family| addresses.iter().find(|address| Family::of(address.ip()) == family);
    Family::BOTH.into_iter().filter_map(first).copied().collect()
}
