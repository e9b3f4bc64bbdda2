//! Keeping a claim's place in line while the host addresses that `publishOn` stands for change.

use super::ports::Claimants;
use crate::model::{Binding, Key, Ports, Protocol, Record, Socket};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

fn port(socket: &Socket) -> (Protocol, u16) {
    (socket.protocol, socket.host_port)
}

/// The bindings that `former` has for `sockets`. If the attachment `follows` the host's addresses, a socket
/// on a new address gets the place that its port had on the old one. Sockets without a place are left out.
pub fn kept(former: &Ports, sockets: &BTreeMap<Socket, SocketAddr>, follows: bool) -> Vec<Binding> {
    let exact: HashMap<Socket, &Binding> =
        former.bindings.iter().map(|binding| (binding.socket, binding)).collect();
    let mut by_port: HashMap<_, &Binding> = HashMap::new();
    for binding in former.bindings.iter().chain(&former.dormant).filter(|_| follows) {
        let best = by_port.entry(port(&binding.socket)).or_insert(binding);
        *best = if binding.rank < best.rank { binding } else { best };
    }
    let place = |(socket, target): (&Socket, &SocketAddr)| {
        let known = exact.get(socket).or_else(|| by_port.get(&port(socket)))?;
        Some(Binding { socket: *socket, target: *target, ..**known })
    };
    sockets.iter().filter_map(place).collect()
}

/// One of the former bindings for each port of `section` that has no binding now.
pub fn dormant(former: &Ports, section: &Ports) -> Vec<Binding> {
    if section.spec.publish_on.is_empty() {
        return Vec::new();
    }
    let mappings = section.spec.mappings.iter();
    let mut unbound: HashSet<_> = mappings.map(|mapping| (mapping.protocol, mapping.host_port)).collect();
    for binding in &section.bindings {
        unbound.remove(&port(&binding.socket));
    }
    let bindings = former.bindings.iter().chain(&former.dormant);
    bindings.filter(|binding| unbound.remove(&port(&binding.socket))).copied().collect()
}

/// Puts the `moved` bindings behind the residents: rivals that are on the new address without sharing
/// this `publishOn`. A place in line on the old address does not count against them.
pub fn yield_to_residents<'a>(
    moved: impl Iterator<Item = &'a mut Binding>,
    key: &Key,
    section: &Ports,
    rivals: &[Record],
) {
    let is_resident = |rival: &&Record| {
        rival.ports.as_ref().is_some_and(|ports| ports.spec.publish_on != section.spec.publish_on)
    };
    let residents = Claimants::of(rivals.iter().filter(is_resident));
    for binding in moved {
        // A rival on every address was in the same line on the old address too.
        let ranks = residents
            .rivals(key, &binding.socket)
            .filter(|rival| !rival.binding.socket.host_ip.is_unspecified());
        binding.rank = ranks.map(|rival| rival.binding.rank.saturating_add(1)).fold(binding.rank, i64::max);
    }
}
