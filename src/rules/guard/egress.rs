//! The inet table: which connections a workload may open.
//!
//! The rules run after DNAT, on the input and forward hooks. A connection to a mapped port has two
//! destinations, the one that was dialled and the workload behind it, and a rule matches either.

use super::REFUSE;
use super::frames::{
    MLD_LISTENER_REDUCTION, MLD_LISTENER_REPORT, MLDV2_LISTENER_REPORT, ND_NEIGHBOR_ADVERT, ND_ROUTER_SOLICIT,
};
use super::members::{itself, senders, workloads};
use super::values::Chain;
use super::values::Field::{self, *};
use super::values::Step::{self, *};
use crate::model::{EgressProtocol, EgressRule, Family, Policies, Policy, Protocol, Target, link_scopes};
use ipnetwork::IpNetwork;
use nix::libc;
use std::ops::RangeInclusive;

/// Before the host's firewall, whose drop would make a denied connection time out.
const PRIORITY: i32 = libc::NF_IP_PRI_FILTER - 10;

const IPV6_HOP_LIMIT: Field = NetworkHeader(7, 1);
const TCP_FLAGS: Field = TransportHeader(13, 1);
// From `netinet/tcp.h`.
const TH_SYN: u8 = 0x02;
const TH_ACK: u8 = 0x10;

/// Tests that must all hold.
type Tests = Vec<Step>;

fn is_ethernet() -> Step {
    Is(InputType, libc::ARPHRD_ETHER.to_ne_bytes().into())
}

fn comes_from(network: &str, then: Step) -> [Step; 3] {
    [is_ethernet(), In(vec![InputName, Field::SOURCE_MAC], senders(network)), then]
}

pub fn chains(policies: &Policies) -> Vec<Chain> {
    let networks: Vec<_> = policies.active().filter(|(_, policy)| policy.spec.limits_egress()).collect();
    let mut chains = Vec::new();
    for (name, hook) in [("input", libc::NF_INET_LOCAL_IN), ("forward", libc::NF_INET_FORWARD)] {
        let mut entry = Chain::on_hook(name, hook, PRIORITY);
        entry.add("replies, and connections that were let through", [Established, Accept]);
        for (network, _) in &networks {
            entry.add(network, comes_from(network, Goto(format!("egress_{network}"))));
        }
        chains.push(entry);
    }
    chains.extend([exemptions(), refusal(networks.iter().map(|(network, _)| *network))]);
    chains.extend(networks.iter().map(|(network, policy)| list(network, policy)));
    chains
}

/// What passes whatever the `egress` list says.
fn exemptions() -> Chain {
    let mut chain = Chain::new("exempt");
    let icmpv6 = |kinds: Step, scope: Step| {
        [IsFamily(Family::V6), scope, Step::transport(libc::IPPROTO_ICMPV6), kinds, Accept]
    };
    let between = |first: u8, last: u8| Between(Field::MESSAGE_TYPE, vec![first], vec![last]);
    // A packet that has been routed no longer has the highest hop limit.
    let is_unrouted = Step::byte(IPV6_HOP_LIMIT, u8::MAX);
    chain.add("neighbour discovery", icmpv6(between(ND_ROUTER_SOLICIT, ND_NEIGHBOR_ADVERT), is_unrouted));
    // A bridge that snoops passes multicast, and so neighbour solicitations, only to ports that have reported.
    for groups in link_scopes().filter(|scope| scope.ip().is_multicast()) {
        let family = Family::of(groups.ip());
        let to_group = Within(Field::destination(family), groups);
        if family == Family::V4 {
            chain.add("IGMP", [IsFamily(family), to_group, Step::transport(libc::IPPROTO_IGMP), Accept]);
        } else {
            chain.add("MLD", icmpv6(between(MLD_LISTENER_REPORT, MLD_LISTENER_REDUCTION), to_group.clone()));
            chain.add("MLDv2", icmpv6(Step::byte(Field::MESSAGE_TYPE, MLDV2_LISTENER_REPORT), to_group));
        }
    }
    for family in Family::BOTH {
        let own = In(vec![Field::SOURCE_MAC, Field::destination(family)], itself(family));
        chain.add("its own mapped port", [Dnatted, IsFamily(family), is_ethernet(), own, Accept]);
    }
    chain
}

fn refusal<'a>(networks: impl Iterator<Item = &'a str>) -> Chain {
    let mut chain = Chain::new(REFUSE);
    for network in networks {
        chain.add(network, comes_from(network, Count));
    }
    let tcp = Step::transport(libc::IPPROTO_TCP);
    let opens = [tcp.clone(), Masked(TCP_FLAGS, vec![TH_SYN | TH_ACK], vec![TH_SYN])];
    for family in Family::BOTH {
        let steps = [&[Dnatted, IsFamily(family)], &opens[..], &[ResetAsDialled(family)]].concat();
        chain.add("a TCP connection to a mapped port", steps);
    }
    chain.add("a TCP connection", [&opens[..], &[Reset]].concat());
    // This may be a reply on a connection that conntrack has forgotten. A reset would end that
    // connection, whereas the caller's next packet revives it.
    chain.add("a stray TCP segment", [tcp, Drop]);
    chain.add("any other connection", [Prohibit]);
    chain
}

/// The chain with a network's `egress` list.
fn list(network: &str, policy: &Policy) -> Chain {
    let mut chain = Chain::new(format!("egress_{network}"));
    chain.add("what always passes", [Step::jump("exempt")]);
    for (position, rule) in policy.spec.egress().iter().enumerate() {
        let comment = format!("egress[{position}]: {rule}");
        let end = [Count, if rule.allow { Accept } else { Step::goto(REFUSE) }];
        let reached =
            reached(rule.target, network, policy).into_iter().map(|to| (to, Field::DESTINATION_PORT));
        for (destination, port) in reached.chain(dialled(rule).map(|to| (to, DialledPort))) {
            for service in services(rule, port) {
                chain.add(&comment, [&destination[..], &service, &end].concat());
            }
        }
    }
    chain
}

fn within(cidr: IpNetwork, field: fn(Family) -> Field) -> Tests {
    let family = Family::of(cidr.ip());
    vec![IsFamily(family), Within(field(family), cidr)]
}

/// The ways in which the destination that a packet has now can be `target`.
fn reached(target: Target, network: &str, policy: &Policy) -> Vec<Tests> {
    let no_interface = || 0u32.to_ne_bytes().into();
    match target {
        Target::Cidr(cidr) => vec![within(cidr, Field::destination)],
        // A VLAN's gateway is a port of the bridge, so packets for the host pass the forward hook first.
        Target::Host => vec![vec![Is(OutputIndex, no_interface())], vec![ToLocalAddress]],
        Target::Any => vec![Tests::new()],
        Target::Network => {
            let leased = Family::BOTH.map(|family| {
                vec![IsFamily(family), In(vec![Field::destination(family)], workloads(family, network))]
            });
            let ranges = link_scopes().chain(policy.cluster_subnets.iter().copied());
            let ways = ranges.map(|cidr| within(cidr, Field::destination)).chain([vec![ToBroadcastAddress]]);
            // The host has addresses in these ranges too.
            let beyond_the_host =
                ways.map(|tests| [vec![IsNot(OutputIndex, no_interface())], tests].concat());
            leased.into_iter().chain(beyond_the_host).collect()
        }
    }
}

/// How the destination that was dialled before DNAT can be the rule's target.
fn dialled(rule: &EgressRule) -> Option<Tests> {
    match rule.target {
        Target::Cidr(cidr) => Some([vec![Dnatted], within(cidr, DialledAddress)].concat()),
        Target::Host => Some(vec![Dnatted]),
        Target::Any if rule.ports.is_some() => Some(vec![Dnatted]),
        Target::Any | Target::Network => None,
    }
}

/// The ways in which a packet can have the rule's protocol, and one of its ports in the field `port`.
fn services(rule: &EgressRule, port: Field) -> Vec<Tests> {
    let protocols = match (rule.protocol, &rule.ports) {
        (None, None) => return vec![Tests::new()],
        (None, Some(_)) => Protocol::ALL.map(|protocol| protocol as i32).into(),
        (Some(EgressProtocol::Transport(protocol)), _) => vec![protocol as i32],
        (Some(EgressProtocol::Icmp), _) => match rule.target {
            Target::Cidr(cidr) => vec![Family::of(cidr.ip()).pick(libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6)],
            _ => vec![libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6],
        },
    };
    let in_range = |range: &RangeInclusive<u16>| match (*range.start(), *range.end()) {
        (low, high) if low == high => Step::short(port, low),
        (low, high) => Between(port, low.to_be_bytes().into(), high.to_be_bytes().into()),
    };
    let with_ports = |protocol: Step| match &rule.ports {
        Some(ports) => ports.0.iter().map(|range| vec![protocol.clone(), in_range(range)]).collect(),
        None => vec![vec![protocol]],
    };
    protocols.into_iter().map(Step::transport).flat_map(with_ports).collect()
}
