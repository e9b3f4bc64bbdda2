//! The cheapest way to find stale flows. Conntrack has no index by address or port, so every
//! request walks the kernel's whole table.

use super::flows::Flows;
use crate::model::{Family, Protocol, Socket};
use std::collections::BTreeSet;
use std::net::IpAddr;

/// Costs, in the time that a walk spends on one entry. A deletion skips the empty buckets.
const DELETION_OVERHEAD: usize = 600;
/// A listing locks each of the 262,144 buckets that most hosts have, even the empty ones.
const LISTING_OVERHEAD: usize = 36_000;
/// Sending an entry to user space, on top of visiting it.
const TRANSFER: usize = 4;

/// What the kernel compares in one direction of a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuple {
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    pub protocol: Option<Protocol>,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

impl Tuple {
    fn common(self, other: Self) -> Self {
        fn same<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<T> {
            if a == b { a } else { None }
        }
        Self {
            source: same(self.source, other.source),
            destination: same(self.destination, other.destination),
            protocol: same(self.protocol, other.protocol),
            source_port: same(self.source_port, other.source_port),
            destination_port: same(self.destination_port, other.destination_port),
        }
    }

    /// Leaves out what the kernel gets wrong. Many kernels invert the comparison of IPv6 addresses,
    /// all ignore SCTP's ports, and a port is refused without its protocol.
    fn reliable(self) -> Self {
        let port = |port: Option<u16>| port.filter(|_| self.protocol == Some(Protocol::Udp));
        Self {
            source: self.source.filter(IpAddr::is_ipv4),
            destination: self.destination.filter(IpAddr::is_ipv4),
            protocol: self.protocol,
            source_port: port(self.source_port),
            destination_port: port(self.destination_port),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub original: Tuple,
    pub reply: Tuple,
    /// Only flows whose destination was changed by NAT.
    pub dnatted: bool,
}

impl Filter {
    fn common(self, other: Self) -> Self {
        Self {
            original: self.original.common(other.original),
            reply: self.reply.common(other.reply),
            dnatted: self.dnatted && other.dnatted,
        }
    }

    fn reliable(self) -> Self {
        Self { original: self.original.reliable(), reply: self.reply.reliable(), ..self }
    }

    fn from(address: IpAddr) -> Self {
        Self { original: Tuple { source: Some(address), ..Tuple::default() }, ..Self::default() }
    }

    fn to(socket: &Socket) -> Self {
        let original = Tuple {
            destination: Some(socket.host_ip).filter(|address| !address.is_unspecified()),
            protocol: Some(socket.protocol),
            destination_port: Some(socket.host_port),
            ..Tuple::default()
        };
        Self { original, ..Self::default() }
    }
}

/// The search in one address family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Search {
    /// Filters that together match the stale flows and no others. Absent if no filters are so exact,
    /// or if a deletion for each would cost more than the listing.
    pub deletions: Option<Vec<Filter>>,
    /// One filter that every stale flow passes.
    pub listing: Filter,
}

/// Nothing if no flow of the family can be stale. `entries` is the size of the table, and `local`
/// has the host's addresses.
pub fn plan(flows: &Flows, family: Family, local: &BTreeSet<IpAddr>, entries: usize) -> Option<Search> {
    let candidates = || candidates(flows, family, local);
    let listing = candidates().map(|(filter, _)| filter).reduce(Filter::common)?.reliable();
    let per_entry = if listing == Filter::default() { 1 + TRANSFER } else { 1 };
    let affordable = (LISTING_OVERHEAD + entries * per_entry) / (DELETION_OVERHEAD + entries);
    let deletion = |(position, (filter, only_stale)): (usize, (Filter, bool))| {
        Some(filter).filter(|_| position < affordable && only_stale && filter == filter.reliable())
    };
    Some(Search { deletions: candidates().enumerate().map(deletion).collect(), listing })
}

/// Filters that cover the stale flows, each with whether all that it matches is stale.
fn candidates<'a>(
    flows: &'a Flows,
    family: Family,
    local: &'a BTreeSet<IpAddr>,
) -> impl Iterator<Item = (Filter, bool)> {
    let within = move |address: &IpAddr| Family::of(*address) == family;
    let of = flows.of.iter().copied().filter(within).flat_map(|address| {
        let started = Filter::from(address);
        [(started, true), (Filter { reply: started.original, ..Filter::default() }, true)]
    });
    let mapped = flows.mapped.iter().filter(move |(socket, _)| within(&socket.host_ip));
    let mapped = mapped.flat_map(move |(socket, target)| {
        let exact = Some(&socket.host_ip).filter(|address| !address.is_unspecified());
        let addresses = exact.into_iter().chain(local.iter().filter(move |_| exact.is_none()));
        addresses
            .copied()
            .filter(within)
            .map(|host_ip| (Filter::to(&Socket { host_ip, ..*socket }), target.is_new))
    });
    let unmapped = flows
        .unmapped
        .iter()
        .filter(move |(socket, former)| within(&socket.host_ip) && !flows.of.contains(&former.ip()));
    let unmapped = unmapped.map(|(socket, former)| {
        let reply = Tuple {
            source: Some(former.ip()),
            protocol: Some(socket.protocol),
            source_port: Some(former.port()),
            ..Tuple::default()
        };
        (Filter { reply, dnatted: true, ..Filter::to(socket) }, true)
    });
    let unmasqueraded = flows.unmasqueraded.keys().copied().filter(within);
    of.chain(mapped).chain(unmapped).chain(unmasqueraded.map(|address| (Filter::from(address), false)))
}

#[cfg(test)]
mod tests {
    use super::super::flows::{Flow, Target};
    use super::*;
    use std::net::SocketAddr;

    fn passes(filter: &Filter, flow: &Flow) -> bool {
        let matches = |tuple: &Tuple, from: SocketAddr, to: SocketAddr| {
            tuple.source.is_none_or(|address| address == from.ip())
                && tuple.destination.is_none_or(|address| address == to.ip())
                && tuple.protocol.is_none_or(|protocol| protocol as u8 == flow.protocol)
                && (flow.protocol == Protocol::Sctp as u8
                    || (tuple.source_port.is_none_or(|port| port == from.port())
                        && tuple.destination_port.is_none_or(|port| port == to.port())))
        };
        (!filter.dnatted || flow.destination != flow.reply_source)
            && matches(&filter.original, flow.source, flow.destination)
            && matches(&filter.reply, flow.reply_source, flow.reply_destination)
    }

    #[test]
    fn the_filters_agree_with_the_verdict_on_each_flow() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut deleted = 0;
        let local: BTreeSet<IpAddr> = [[10, 0, 0, 0].into(), [10, 0, 0, 1].into()].into();
        for _ in 0..3000 {
            let end = |random: &mut fastrand::Rng, hosts| {
                SocketAddr::from(([10, 0, 0, random.u8(hosts)], random.u16(1..3)))
            };
            let mut flows = Flows::default();
            for _ in 0..random.usize(1..3) {
                let (host, target) = (end(&mut random, 0..2), end(&mut random, 2..4));
                let socket = Socket {
                    protocol: Protocol::ALL[random.usize(..3)],
                    host_ip: if random.bool() { host.ip() } else { Family::V4.unspecified() },
                    host_port: host.port(),
                };
                match random.u8(..3) {
                    0 => flows.of.extend([target.ip()]),
                    1 => flows.mapped.extend([(socket, Target { address: target, is_new: random.bool() })]),
                    _ => flows.unmapped.extend([(socket, target)]),
                }
            }
            let search = plan(&flows, Family::V4, &local, 10);
            for _ in 0..30 {
                let [source, destination, reply_source] = [(); 3].map(|()| end(&mut random, 0..5));
                let protocol = Protocol::ALL[random.usize(..3)] as u8;
                let flow = Flow {
                    protocol,
                    source,
                    destination,
                    reply_source,
                    reply_destination: source,
                    is_answered: true,
                };
                if flows.mapped.values().any(|target| target.is_new && target.address == reply_source) {
                    continue;
                }
                let is_stale = flows.include(&flow, &local);
                let is_listed = search.as_ref().is_some_and(|search| passes(&search.listing, &flow));
                assert!(is_listed || !is_stale, "{flows:?} {flow:?}");
                if let Some(filters) = search.as_ref().and_then(|search| search.deletions.as_ref()) {
                    assert_eq!(
                        filters.iter().any(|filter| passes(filter, &flow)),
                        is_stale,
                        "{flows:?} {flow:?}"
                    );
                    deleted += usize::from(is_stale);
                }
            }
        }
        assert!(deleted > 1000, "{deleted}");
    }
}
