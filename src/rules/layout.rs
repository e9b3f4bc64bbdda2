//! The chains and rules of allocnet's nftables tables. A rule's chain and comment identify it.
//! Fixed rules never change; shared ones exist once for each subnet or bridge, in any order.

use super::elements::Set;
pub use super::elements::Table;
use crate::model::{Family, IngressPolicy, Protocol, Record, Socket, subnet_of};
use ipnetwork::IpNetwork;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const TABLE_NAME: &str = "allocnet";
/// Each cluster pool has a table, named with this prefix and the pool's name.
pub const POOL_TABLE_PREFIX: &str = "allocnet_pool_";
/// Raise this with any change to the chains, sets or fixed rules: it makes the next call rebuild.
const LAYOUT: u32 = 3;
/// The chains for what leaves a subnet with `ipMasq`: one masquerades, and the other drops invalid
/// packets. Each starts with the exemptions of `noMasquerade`.
const LEAVING: &str = "leaving";
const LEAVING_INVALID: &str = "leaving_invalid";
/// The chain that masquerades a translated connection, unless another program translated it.
const MAPPED: &str = "mapped";
/// The nat chains that run after iptables', for the ports that Docker has published too.
const LATE_PREROUTING: &str = "late_prerouting";
const LATE_OUTPUT: &str = "late_output";
/// How the comment of a rule in the chain `guard` starts. That chain has no part in `addressGuard`.
const LOOPBACK_GUARD: &str = "guard loopback services from ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub name: &'static str,
    /// Type, hook and priority.
    pub base: Option<(&'static str, Hook, i32)>,
}

impl Table {
    pub const BOTH: [Self; 2] = [Self::Inet, Self::Bridge];

    pub fn chains(self) -> &'static [Chain] {
        match self {
            Self::Inet => &[
                Chain { name: "stamp", base: None },
                Chain { name: "published", base: None },
                Chain { name: "isolation", base: None },
                Chain { name: LEAVING, base: None },
                Chain { name: LEAVING_INVALID, base: None },
                Chain { name: MAPPED, base: None },
                // Before conntrack, so that replies which NAT turns back to 127.0.0.1 still pass.
                Chain { name: "guard", base: Some(("filter", Hook::Prerouting, -300)) },
                // Before iptables' -100, so that a dead rule there cannot shadow a mapping.
                Chain { name: "prerouting", base: Some(("nat", Hook::Prerouting, -101)) },
                Chain { name: "output", base: Some(("nat", Hook::Output, -101)) },
                Chain { name: LATE_PREROUTING, base: Some(("nat", Hook::Prerouting, -99)) },
                Chain { name: LATE_OUTPUT, base: Some(("nat", Hook::Output, -99)) },
                Chain { name: "forward", base: Some(("filter", Hook::Forward, 0)) },
                // After iptables' 100, so that the operator's own SNAT rules win.
                Chain { name: "postrouting", base: Some(("nat", Hook::Postrouting, 101)) },
            ],
            Self::Bridge => &[
                Chain { name: "stamp", base: None },
                Chain { name: "prerouting", base: Some(("filter", Hook::Prerouting, -300)) },
            ],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

/// One statement of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Is(Family),
    Within(Side, IpNetwork),
    Outside(Side, IpNetwork),
    AddressIn(Side, Set),
    Carries(Protocol),
    ToPort(u16),
    /// The pair of the translated destination address and the original port is in the set.
    TargetAndHostPortIn(Set),
    ToLocalAddress,
    Dnatted,
    Invalid,
    ComesFrom(String),
    ComesFromOneOf(Set),
    GoesTo(String),
    GoesElsewhereThan(String),
    /// The pair of input interface and source MAC is not in the set.
    MacNotIn(Set),
    /// The source address is not in the set of this name, which belongs to a [`WholeTable`].
    SourceNotIn(&'static str),
    /// A VXLAN packet has this network identifier.
    HasVni(u32),
    DnatBy(Set),
    SnatTo(IpAddr),
    Masquerade,
    Jump(&'static str),
    Return,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub chain: &'static str,
    pub comment: String,
    pub steps: Vec<Step>,
}

/// A table beside allocnet's own, with one set of addresses. It is only ever replaced as a whole.
#[derive(Clone, Debug)]
pub struct WholeTable {
    pub name: String,
    pub chains: Vec<Chain>,
    pub set: (&'static str, Family),
    pub elements: BTreeSet<IpAddr>,
    pub rules: Vec<Rule>,
}

impl Rule {
    /// Whether the rule must go to the top of its chain, ahead of the fixed rule that it exempts from.
    pub fn is_exemption(&self) -> bool {
        [LEAVING, LEAVING_INVALID, "prerouting", "output"].contains(&self.chain)
            && self.steps.last() == Some(&Step::Return)
    }
}

fn rule(chain: &'static str, comment: impl Into<String>, steps: impl Into<Vec<Step>>) -> Rule {
    Rule { chain, comment: comment.into(), steps: steps.into() }
}

fn network(address: impl Into<IpAddr>, prefix: u8) -> IpNetwork {
    let address = address.into();
    IpNetwork::new(address, prefix).unwrap_or(address.into())
}

fn loopback_v4() -> IpNetwork {
    network(Ipv4Addr::new(127, 0, 0, 0), 8)
}

/// The rules that drop packets to or from 127/8, which `route_localnet` would let in by an interface.
fn guards(from: &Step, name: &str) -> [Rule; 2] {
    [(Side::Destination, "to"), (Side::Source, "as")].map(|(side, word)| {
        let steps = [from.clone(), Step::Is(Family::V4), Step::Within(side, loopback_v4()), Step::Drop];
        rule("guard", format!("{LOOPBACK_GUARD}{name} ({word} 127/8)"), steps)
    })
}

/// The interface that a shared guard rule with this comment protects.
pub fn guarded_interface(comment: &str) -> Option<&str> {
    comment.strip_prefix(LOOPBACK_GUARD)?.split(' ').next()
}

/// The rules that every table of this boot has. The first is the stamp, whose comment names the
/// layout and the boot.
pub fn fixed(table: Table, boot: &str) -> Vec<Rule> {
    use Side::{Destination, Source};
    use Step::*;
    let mut rules = vec![rule("stamp", format!("layout {LAYOUT}, boot {boot}"), [Return])];
    if table == Table::Bridge {
        let steps = [ComesFromOneOf(Set::Pinned), MacNotIn(Set::Macs), Drop];
        rules.push(rule("prerouting", "macspoofchk", steps));
        return rules;
    }
    let (v4, v6) = (Is(Family::V4), Is(Family::V6));
    let loopback_v6 = network(Ipv6Addr::LOCALHOST, 128);
    rules.extend(guards(&ComesFromOneOf(Set::Localnet), "@localnet"));
    rules.extend([
        rule(
            "prerouting",
            "127/8 is the host's alone",
            [v4.clone(), Within(Destination, loopback_v4()), Return],
        ),
        rule("prerouting", "mapped ports", [ToLocalAddress, Jump("published")]),
        rule("output", "::1 cannot leave the host", [v6, Within(Destination, loopback_v6), Return]),
        rule("output", "mapped ports", [ToLocalAddress, Jump("published")]),
        rule(
            "postrouting",
            "mapped ports on 127/8",
            [v4, Within(Source, loopback_v4()), AddressIn(Destination, Set::Snat(Family::V4)), Masquerade],
        ),
        rule(LEAVING, "ipMasq", [Masquerade]),
        rule(LEAVING_INVALID, "no leak", [Drop]),
    ]);
    for family in Family::BOTH {
        for map in [Set::ExactPorts(family), Set::WildcardPorts(family)] {
            rules.push(rule("published", map.name(), [Is(family), DnatBy(map)]));
        }
        let all = Set::MasqAll(family);
        rules.push(rule(
            "postrouting",
            all.name(),
            [Dnatted, Is(family), AddressIn(Destination, all), Jump(MAPPED)],
        ));
        // nft cannot load a saved rule that reads the original port without naming a protocol.
        for protocol in Protocol::ALL {
            let set = Set::Mapped(family);
            let steps = [Carries(protocol), Is(family), TargetAndHostPortIn(set), Masquerade];
            rules.push(rule(MAPPED, format!("{} {}", set.name(), protocol.name()), steps));
        }
    }
    rules
}

/// The rules for what leaves a subnet with `ipMasq`, unless it goes to an `exempt` network.
fn masquerading(subnet: IpNetwork, exempt: &[IpNetwork]) -> Vec<Rule> {
    use Side::{Destination, Source};
    use Step::*;
    let family = Family::of(subnet.ip());
    let multicast = family.pick(
        network(Ipv4Addr::new(224, 0, 0, 0), 4),
        network(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0), 8),
    );
    let leaving = [
        Is(family),
        Within(Source, subnet),
        Outside(Destination, subnet),
        Outside(Destination, multicast),
        AddressIn(Source, Set::Masquerade(family)),
    ];
    let mut rules = vec![
        rule("postrouting", format!("masquerade {subnet}"), [&leaving[..], &[Jump(LEAVING)]].concat()),
        // NAT skips what conntrack calls invalid, which would leave with its private source.
        rule(
            "forward",
            format!("no leak from {subnet}"),
            [&[Invalid], &leaving[..], &[Jump(LEAVING_INVALID)]].concat(),
        ),
    ];
    for peer in exempt.iter().filter(|peer| Family::of(peer.ip()) == family) {
        let steps = [Is(family), Within(Source, subnet), Within(Destination, *peer), Return];
        rules.push(rule(LEAVING, format!("noMasquerade {subnet} to {peer}"), steps.clone()));
        rules.push(rule(LEAVING_INVALID, format!("no drop {subnet} to {peer}"), steps));
    }
    rules
}

/// The rules that let Docker's DNAT have the first say on a port. The mapping gets what is left, and
/// so all the traffic once Docker's rule is gone.
fn behind_docker(socket: &Socket) -> Vec<Rule> {
    use Step::*;
    let (family, Socket { protocol, host_port, .. }) = (Family::of(socket.host_ip), *socket);
    let port = [Is(family), Carries(protocol), ToPort(host_port)];
    let comment = format!("Docker first: {} {} {host_port}", family.pick("ip", "ip6"), protocol.name());
    let loopback = family.pick(loopback_v4(), network(Ipv6Addr::LOCALHOST, 128));
    let mut rules = Vec::new();
    for (early, late) in [("prerouting", LATE_PREROUTING), ("output", LATE_OUTPUT)] {
        let maps_loopback = (late, family) == (LATE_OUTPUT, Family::V4);
        let elsewhere = (!maps_loopback).then_some(Outside(Side::Destination, loopback));
        let steps = port.iter().cloned().chain(elsewhere).chain([ToLocalAddress, Jump("published")]);
        rules.push(rule(early, format!("{comment}, skipped in {early}"), [&port[..], &[Return]].concat()));
        rules.push(rule(late, format!("{comment}, mapped in {late}"), Vec::from_iter(steps)));
    }
    rules
}

/// The rules of the inet table that `record` shares with others of its subnet or bridge.
pub fn shared(record: &Record) -> Vec<Rule> {
    use Side::{Destination, Source};
    use Step::*;
    let mut rules = Vec::new();
    let mut guard = |name: &str| rules.extend(guards(&ComesFrom(name.into()), name));
    // Guarded even without mappings: route_localnet outlives the attachment that turned it on.
    let gateway = record.active_link().filter(|link| !link.gateways().is_empty());
    let gateway = gateway.map(|link| link.spec.gateway_interface());
    let localnet = record.active_ports().and_then(|ports| ports.localnet.as_ref());
    let localnet = localnet.filter(|localnet| !localnet.private).map(|localnet| &localnet.interface);
    gateway.iter().chain(localnet.filter(|name| gateway.as_ref() != Some(name))).for_each(|name| guard(name));

    for link in record.active_link().iter().filter(|link| link.spec.ip_masq) {
        for assigned in &link.addresses {
            rules.extend(masquerading(subnet_of(assigned.address), &link.spec.no_masquerade));
        }
    }
    for target in
        record.active_ports().iter().filter(|ports| ports.spec.snat).flat_map(|ports| &ports.targets)
    {
        let (subnet, family) = (subnet_of(*target), Family::of(target.ip()));
        // A neighbour's reply would otherwise cross the bridge directly and miss the reverse NAT.
        let steps = [
            Dnatted,
            Is(family),
            Within(Source, subnet),
            Within(Destination, subnet),
            AddressIn(Destination, Set::Snat(family)),
            Jump(MAPPED),
        ];
        rules.push(rule("postrouting", format!("hairpin {subnet}"), steps));
    }
    rules.extend(record.active_ports().iter().flat_map(|ports| &ports.behind_docker).flat_map(behind_docker));
    if let Some(forwarding) = &record.forwarding
        && let Some(bridge) =
            forwarding.bridge.as_ref().filter(|_| forwarding.spec.ingress != IngressPolicy::Open)
    {
        let leaving = [ComesFrom(bridge.clone()), GoesElsewhereThan(bridge.clone()), Jump("isolation")];
        rules.push(rule("forward", format!("ingressPolicy from {bridge}"), leaving));
        rules.push(rule("isolation", format!("ingressPolicy to {bridge}"), [GoesTo(bridge.clone()), Drop]));
        if forwarding.spec.ingress == IngressPolicy::Isolated {
            let steps = [ComesFrom(bridge.clone()), GoesTo(bridge.clone()), Drop];
            rules.push(rule("forward", format!("ingressPolicy within {bridge}"), steps));
        }
    }
    rules
}
