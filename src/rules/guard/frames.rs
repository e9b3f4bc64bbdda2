//! The bridge table: what a workload may put into a frame.
//!
//! A test of a field that a packet lacks never matches. So every path ends in a refusal, and a
//! frame passes only by a rule that has read its fields.

use super::REFUSE;
use super::members::{ND_TARGET, macs, nd_macs, nd_targets, ports, ports_of, sources};
use super::values::Chain;
use super::values::Field::{self, *};
use super::values::Step::{self, *};
use crate::model::{Family, Policies, Policy};
use ipnetwork::IpNetwork;
use nix::libc::{self, IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_IGMP, IPPROTO_RAW, IPPROTO_UDP};

/// Before br_netfilter, so that conntrack never sees a forged packet.
const PRIORITY: i32 = libc::NF_BR_PRI_NAT_DST_BRIDGED;

const DESTINATION_MAC: Field = LinkHeader(0, 6);
/// The type as it is on the wire, where a VLAN tag comes first.
const OUTER_TYPE: Field = LinkHeader(12, 2);
/// IEEE 802.1 keeps the sixteen addresses from this one on for bridges' own protocols.
const BRIDGE_GROUPS: [u8; 6] = [0x01, 0x80, 0xc2, 0, 0, 0];

const ARP_TYPES: Field = NetworkHeader(0, 4);
const ARP_LENGTHS: Field = NetworkHeader(4, 2);
const ARP_SENDER_MAC: Field = NetworkHeader(8, 6);
const ARP_SENDER: Field = NetworkHeader(14, 4);
/// The 16 bits that hold a fragment's offset and flags.
const IPV4_FRAGMENT_OFFSET: Field = NetworkHeader(6, 2);
const IPV6_FRAGMENT_OFFSET: Field = FragmentHeader(2, 2);
const FRAGMENT_NEXT_HEADER: Field = FragmentHeader(0, 1);
const IPV6_PAYLOAD_LENGTH: Field = NetworkHeader(4, 2);
const IPV6_NEXT_HEADER: Field = NetworkHeader(6, 1);

const DHCP_SERVER_PORT: u16 = 67;
const DHCP_CLIENT_PORT: u16 = 68;
const DHCPV6_CLIENT_PORT: u16 = 546;

// From `netinet/ip_icmp.h`, `netinet/igmp.h` and `netinet/icmp6.h`.
const ICMP_REDIRECT: u8 = 5;
const ICMP_ROUTERADVERT: u8 = 9;
const IGMP_MEMBERSHIP_QUERY: u8 = 0x11;
const MLD_LISTENER_QUERY: u8 = 130;
pub const MLD_LISTENER_REPORT: u8 = 131;
pub const MLD_LISTENER_REDUCTION: u8 = 132;
pub const ND_ROUTER_SOLICIT: u8 = 133;
const ND_ROUTER_ADVERT: u8 = 134;
const ND_NEIGHBOR_SOLICIT: u8 = 135;
pub const ND_NEIGHBOR_ADVERT: u8 = 136;
const ND_REDIRECT: u8 = 137;
pub const MLDV2_LISTENER_REPORT: u8 = 143;
/// The option of RFC 7527, which Linux sends in duplicate address detection.
const ND_OPT_NONCE: u8 = 14;
const ND_OPTION_LENGTH: u16 = 8;

fn refuse() -> Step {
    Step::goto(REFUSE)
}

fn carries(ether_type: i32) -> Step {
    Step::short(EtherType, ether_type as u16)
}

fn is(family: Family) -> Step {
    carries(family.pick(libc::ETH_P_IP, libc::ETH_P_IPV6))
}

fn is_unspecified(field: Field, family: Family) -> Step {
    Is(field, vec![0; family.pick(4, 16)])
}

fn message(family: Family, protocol: i32, kind: u8, then: Step) -> [Step; 4] {
    [is(family), Step::transport(protocol), Step::byte(Field::MESSAGE_TYPE, kind), then]
}

fn icmpv6(kind: u8, then: Step) -> [Step; 4] {
    message(Family::V6, IPPROTO_ICMPV6, kind, then)
}

fn to_udp_port(family: Family, port: u16, then: Step) -> [Step; 4] {
    [is(family), Step::transport(IPPROTO_UDP), Step::short(Field::DESTINATION_PORT, port), then]
}

fn has_own_source(family: Family) -> Step {
    In(vec![InputName, Field::SOURCE_MAC, Field::source(family)], sources(family))
}

/// A field that holds an address, and what a rule must test before it reads the field.
struct AddressField {
    family: Family,
    field: Field,
    given: Option<Step>,
}

impl AddressField {
    fn source(family: Family) -> Self {
        Self { family, field: Field::source(family), given: Some(is(family)) }
    }

    /// Ends a chain that has let the leased addresses return: the addresses of `guardAllow` return too,
    /// and any other is refused. `cidrs` picks the allowed CIDRs from a network's policy.
    fn finish(self, mut chain: Chain, policies: &Policies, cidrs: fn(&Policy) -> Vec<IpNetwork>) -> Chain {
        for (network, policy) in policies.active().filter(|(_, policy)| policy.spec.guards_addresses()) {
            for cidr in cidrs(policy).into_iter().filter(|cidr| Family::of(cidr.ip()) == self.family) {
                let steps = [In(vec![InputName], ports_of(network)), Within(self.field, cidr), Return];
                chain.add(format!("guardAllow {cidr}"), [self.given.as_slice(), &steps].concat());
            }
        }
        chain.add("not its own address", [refuse()]);
        chain
    }
}

fn routable(policy: &Policy) -> Vec<IpNetwork> {
    policy.spec.allowed_sources().into()
}

fn claimable(policy: &Policy) -> Vec<IpNetwork> {
    policy.claimable().collect()
}

pub fn chains(policies: &Policies) -> Vec<Chain> {
    let mut chains = vec![entry(policies), tagged(), refusal(policies), ipv4(), ipv6(), unaddressed_ipv6()];
    for family in Family::BOTH {
        let mut source = Chain::new(family.pick("source4", "source6"));
        source.add("its own address", [is(family), has_own_source(family), Return]);
        chains.push(AddressField::source(family).finish(source, policies, routable));
    }
    chains.extend(arp(policies));
    chains.extend(neighbour_discovery(policies));
    chains
}

fn entry(policies: &Policies) -> Chain {
    let mut chain = Chain::on_hook("prerouting", libc::NF_BR_PRE_ROUTING, PRIORITY);
    for tag in [libc::ETH_P_8021Q, libc::ETH_P_8021AD] {
        chain.add("a VLAN tag", [Step::short(OUTER_TYPE, tag as u16), Step::goto("tagged")]);
    }
    for family in Family::BOTH {
        let steps = [is(family), Step::transport(libc::IPPROTO_TCP), has_own_source(family), Accept];
        chain.add("honest TCP takes one lookup", steps);
    }
    chain.add("not guarded", [NotIn(vec![InputName], ports()), Accept]);
    // The egress rules know a workload by its MAC, so this holds without `addressGuard` too.
    chain.add("not its own MAC", [NotIn(vec![InputName, Field::SOURCE_MAC], macs()), refuse()]);
    let groups = Masked(DESTINATION_MAC, vec![0xff, 0xff, 0xff, 0xff, 0xff, 0xf0], BRIDGE_GROUPS.into());
    chain.add("a workload is no bridge", [groups, refuse()]);
    for (network, _) in policies.active().filter(|(_, policy)| !policy.spec.guards_addresses()) {
        chain.add("addressGuard is off", [In(vec![InputName], ports_of(network)), Accept]);
    }
    chain.add("IPv4", [is(Family::V4), Step::goto("check_ipv4")]);
    chain.add("IPv6", [is(Family::V6), Step::goto("check_ipv6")]);
    chain.add("ARP", [carries(libc::ETH_P_ARP), Step::goto("check_arp")]);
    chain.add("no other protocol can be checked", [refuse()]);
    chain
}

/// A tag hides a packet from br_netfilter, and the receiver strips a tag for VLAN 0 unasked.
fn tagged() -> Chain {
    let mut chain = Chain::new("tagged");
    chain.add("not guarded", [NotIn(vec![InputName], ports()), Accept]);
    chain.add("a tagged frame cannot be checked", [refuse()]);
    chain
}

fn refusal(policies: &Policies) -> Chain {
    let mut chain = Chain::new(REFUSE);
    chain.add("count for the attachment", [In(vec![InputName], ports())]);
    for (network, _) in policies.active() {
        chain.add(network, [In(vec![InputName], ports_of(network)), Count]);
    }
    chain.add("drop the frame", [Drop]);
    chain
}

/// Lets a packet pass if the kernel could parse it as far as its transport protocol.
fn end_of_ip(mut chain: Chain) -> Chain {
    chain.add("well-formed", [IsNot(Transport, vec![IPPROTO_RAW as u8]), Accept]);
    chain.add("malformed", [refuse()]);
    chain
}

fn ipv4() -> Chain {
    const V4: Family = Family::V4;
    let mut chain = Chain::new("check_ipv4");
    let [version, request @ ..] = to_udp_port(V4, DHCP_SERVER_PORT, Accept);
    chain.add("a DHCP client", [&[version, is_unspecified(Field::source(V4), V4)][..], &request].concat());
    chain.add("the source", [Step::jump("source4")]);
    // A later fragment has data where the rules below expect ports. The first fragment decides.
    chain.add("a later fragment", [is(V4), AnyBit(IPV4_FRAGMENT_OFFSET, vec![0x1f, 0xff]), Accept]);
    chain.add("a DHCP server", to_udp_port(V4, DHCP_CLIENT_PORT, refuse()));
    chain.add("a redirect", message(V4, IPPROTO_ICMP, ICMP_REDIRECT, refuse()));
    chain.add("a router", message(V4, IPPROTO_ICMP, ICMP_ROUTERADVERT, refuse()));
    chain.add("a multicast router", message(V4, IPPROTO_IGMP, IGMP_MEMBERSHIP_QUERY, refuse()));
    end_of_ip(chain)
}

fn ipv6() -> Chain {
    const V6: Family = Family::V6;
    let mut chain = Chain::new("check_ipv6");
    chain.add("no address yet", [is(V6), is_unspecified(Field::source(V6), V6), Step::goto("unaddressed6")]);
    chain.add("the source", [Step::jump("source6")]);
    chain.add("a later fragment", [is(V6), AnyBit(IPV6_FRAGMENT_OFFSET, vec![0xff, 0xf8]), Accept]);
    // Further headers could push the transport header into the next fragment, which passes unread.
    for header in
        [libc::IPPROTO_HOPOPTS, libc::IPPROTO_ROUTING, libc::IPPROTO_FRAGMENT, libc::IPPROTO_DSTOPTS]
    {
        let follows = Step::byte(FRAGMENT_NEXT_HEADER, header as u8);
        chain.add("headers in a fragment", [is(V6), follows, refuse()]);
    }
    chain.add("a DHCP server", to_udp_port(V6, DHCPV6_CLIENT_PORT, refuse()));
    chain.add("a redirect", icmpv6(ND_REDIRECT, refuse()));
    chain.add("a router", icmpv6(ND_ROUTER_ADVERT, refuse()));
    chain.add("a multicast router", icmpv6(MLD_LISTENER_QUERY, refuse()));
    for kind in [ND_ROUTER_SOLICIT, ND_NEIGHBOR_SOLICIT, ND_NEIGHBOR_ADVERT] {
        chain.add("neighbour discovery", icmpv6(kind, Step::goto("discovery")));
    }
    end_of_ip(chain)
}

/// What an interface sends while its addresses are still tentative.
fn unaddressed_ipv6() -> Chain {
    let mut chain = Chain::new("unaddressed6");
    for kind in [MLD_LISTENER_REPORT, MLD_LISTENER_REDUCTION, MLDV2_LISTENER_REPORT] {
        chain.add("a multicast listener", icmpv6(kind, Accept));
    }
    // A probe for a neighbour's address would make the neighbour give that address up.
    chain.add("duplicate address detection", icmpv6(ND_NEIGHBOR_SOLICIT, Step::jump("nd_target")));
    for kind in [ND_ROUTER_SOLICIT, ND_NEIGHBOR_SOLICIT] {
        chain.add("neighbour discovery", icmpv6(kind, Step::goto("discovery")));
    }
    chain.add("no source", [refuse()]);
    chain
}

fn arp(policies: &Policies) -> [Chain; 2] {
    let is_arp = || carries(libc::ETH_P_ARP);
    let mut check = Chain::new("check_arp");
    check.add("the sender's address", [Step::jump("arp_sender")]);
    let types = [libc::ARPHRD_ETHER.to_be_bytes(), (libc::ETH_P_IP as u16).to_be_bytes()].concat();
    let own_mac = In(vec![InputName, ARP_SENDER_MAC], macs());
    check.add(
        "IPv4 over Ethernet, with its own MAC",
        [is_arp(), Is(ARP_TYPES, types), Is(ARP_LENGTHS, vec![6, 4]), own_mac, Accept],
    );
    check.add("any other ARP", [refuse()]);

    let mut sender = Chain::new("arp_sender");
    let own = In(vec![InputName, Field::SOURCE_MAC, ARP_SENDER], sources(Family::V4));
    sender.add("its own address", [is_arp(), own, Return]);
    sender.add("a probe", [is_arp(), is_unspecified(ARP_SENDER, Family::V4), Return]);
    let field = AddressField { family: Family::V4, field: ARP_SENDER, given: Some(is_arp()) };
    [check, field.finish(sender, policies, claimable)]
}

/// Rules that read a target or an option name no protocol. If they did, newer releases of nft would
/// print the field by name, and could not load the rule again beside its set.
fn neighbour_discovery(policies: &Policies) -> [Chain; 5] {
    const V6: Family = Family::V6;
    let mut discovery = Chain::new("discovery");
    let is_wrapped = IsNot(IPV6_NEXT_HEADER, vec![IPPROTO_ICMPV6 as u8]);
    discovery.add("extension headers would move the options", [is(V6), is_wrapped, refuse()]);
    discovery.add("the sender's address", [Step::jump("nd_sender")]);
    discovery.add("an advertisement", icmpv6(ND_NEIGHBOR_ADVERT, Step::jump("nd_target")));
    discovery.add("a router solicitation", icmpv6(ND_ROUTER_SOLICIT, Step::goto("rs_options")));
    discovery.add("a neighbour message", [Step::goto("nd_options")]);

    let mut sender = Chain::new("nd_sender");
    sender.add("its own address", [is(V6), has_own_source(V6), Return]);
    sender.add("no address yet", [is(V6), is_unspecified(Field::source(V6), V6), Return]);

    let (mut target, field) = (Chain::new("nd_target"), TransportHeader(ND_TARGET.0, ND_TARGET.1));
    target.add("its own address", [In(vec![InputName, field], nd_targets()), Return]);
    [
        discovery,
        AddressField::source(V6).finish(sender, policies, claimable),
        AddressField { family: V6, field, given: None }.finish(target, policies, claimable),
        options("rs_options", 8),
        options("nd_options", 24),
    ]
}

/// A rule cannot walk a list of options, so a message may have one option at most, as Linux's do.
/// `start` is the length of the message without options.
fn options(name: &str, start: u16) -> Chain {
    let (mut chain, option) = (Chain::new(name), u32::from(start));
    chain.add("no option", [is(Family::V6), Step::short(IPV6_PAYLOAD_LENGTH, start), Accept]);
    let with_one = (start + ND_OPTION_LENGTH).to_be_bytes().into();
    chain.add("several options", [is(Family::V6), IsNot(IPV6_PAYLOAD_LENGTH, with_one), refuse()]);
    chain.add("its own MAC", [In(vec![InputName, TransportHeader(option + 2, 6)], nd_macs()), Accept]);
    chain.add("a nonce", [Step::byte(TransportHeader(option, 1), ND_OPT_NONCE), Accept]);
    chain.add("not its own MAC", [refuse()]);
    chain
}
