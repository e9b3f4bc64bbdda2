//! A rule's steps as the kernel's expressions, in the forms that nft itself would write, so that
//! `nft list ruleset` prints them and loads them again.

use super::bytes::interface;
use super::uapi::*;
use crate::kernel::netlink::{attribute, octets};
use crate::model::Family;
use crate::rules::elements::Set;
use crate::rules::layout::{Side, Step};
use ipnetwork::IpNetwork;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Lookup, Meta,
    MetaKey, Operator, Payload, Register, Verdict, VerdictAttribute,
};
use nix::libc;
use std::net::IpAddr;

/// The offset and the length of the source address in each header. In IP the destination follows it.
const IPV4_SOURCE: (u32, u32) = (12, 4);
const IPV6_SOURCE: (u32, u32) = (8, 16);
const ETHERNET_SOURCE: (u32, u32) = (6, 6);
/// The same for the destination port of TCP, UDP and SCTP.
pub const DESTINATION_PORT: (u32, u32) = (2, 2);
/// The same for the network identifier of VXLAN, counted from the UDP header.
const VXLAN_ID: (u32, u32) = (12, 3);

/// The kernel's number for the 4-byte register at `index`. Every fourth one starts a 16-byte
/// register, and nft uses the number of that register.
pub fn word(index: u32) -> u32 {
    if index.is_multiple_of(4) {
        libc::NFT_REG_1 as u32 + index / 4
    } else {
        libc::NFT_REG32_00 as u32 + index
    }
}

fn register(index: u32) -> Register {
    Register::Other(word(index))
}

/// An expression that the packet crate has no type for, with attributes that are all numbers.
pub fn other(name: &str, numbers: &[(u16, u32)]) -> Expressions {
    let attributes = numbers.iter().map(|(kind, number)| attribute(*kind, number.to_be_bytes())).collect();
    Expressions::Other { expression_type: name.into(), attributes }
}

/// As [`other`], with one more attribute that is a single byte.
pub fn with_byte(name: &str, numbers: &[(u16, u32)], (kind, byte): (u16, u8)) -> Expressions {
    let numbers = numbers.iter().map(|(kind, number)| attribute(*kind, number.to_be_bytes()));
    let attributes = numbers.chain([attribute(kind, [byte])]).collect();
    Expressions::Other { expression_type: name.into(), attributes }
}

pub fn meta(key: MetaKey, into: u32) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register(into))])
}

pub fn payload(base: i32, (offset, length): (u32, u32), into: u32) -> Expressions {
    let place = [Payload::Base(base as u32), Payload::Offset(offset), Payload::Len(length)];
    Expressions::Payload([Payload::DestinationRegister(register(into))].into_iter().chain(place).collect())
}

fn address(family: Family, side: Side) -> Expressions {
    let (source, length) = family.pick(IPV4_SOURCE, IPV6_SOURCE);
    let offset = if side == Side::Source { source } else { source + length };
    payload(libc::NFT_PAYLOAD_NETWORK_HEADER, (offset, length), 0)
}

pub fn compare(operator: Operator, value: impl Into<Vec<u8>>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(register(0)),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

pub fn mask(bytes: Vec<u8>) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(register(0)),
        Bitwise::DestinationRegister(register(0)),
        Bitwise::Length(bytes.len() as u32),
        Bitwise::Xor(DataAttribute::Value(vec![0; bytes.len()])),
        Bitwise::Mask(DataAttribute::Value(bytes)),
    ])
}

fn prefix(side: Side, network: IpNetwork, operator: Operator) -> Vec<Expressions> {
    let load = address(Family::of(network.ip()), side);
    vec![load, mask(octets(network.mask())), compare(operator, octets(network.network()))]
}

pub fn lookup(set: &str, extra: Option<Lookup>) -> Expressions {
    let common = [Lookup::Set(set.into()), Lookup::SourceRegister(register(0))];
    Expressions::Lookup(common.into_iter().chain(extra).collect())
}

pub fn conntrack_bit(key: i32, bit: u32) -> Vec<Expressions> {
    vec![
        other("ct", &[(NFTA_CT_DREG, word(0)), (NFTA_CT_KEY, key as u32)]),
        mask(bit.to_ne_bytes().into()),
        compare(Operator::NotEqual, [0; 4]),
    ]
}

/// Loads a part of the connection's first packet, as it was before any NAT.
pub fn original(key: i32, into: u32) -> Expressions {
    let numbers = [(NFTA_CT_DREG, word(into)), (NFTA_CT_KEY, key as u32)];
    with_byte("ct", &numbers, (NFTA_CT_DIRECTION, IP_CT_DIR_ORIGINAL))
}

/// Tests what the routing table holds the destination to be, such as `RTN_LOCAL`.
pub fn address_type_is(kind: u8) -> Vec<Expressions> {
    let numbers = [
        (NFTA_FIB_DREG, word(0)),
        (NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE),
        (NFTA_FIB_FLAGS, NFTA_FIB_F_DADDR),
    ];
    vec![other("fib", &numbers), compare(Operator::Equal, u32::from(kind).to_ne_bytes())]
}

/// The address that the packet now goes to, joined with the port that it first came to.
fn target_and_host_port(family: Family) -> [Expressions; 2] {
    [address(family, Side::Destination), original(libc::NFT_CT_PROTO_DST, family.pick(1, 4))]
}

pub fn verdict(code: Verdict, chain: Option<&str>) -> Vec<Expressions> {
    let chain = chain.map(|chain| VerdictAttribute::Chain(chain.into()));
    let data = DataAttribute::Verdict([VerdictAttribute::Code(code)].into_iter().chain(chain).collect());
    vec![Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(data),
    ])]
}

fn protocol_family(family: Family) -> u8 {
    family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
}

pub fn is_family(family: Family) -> Vec<Expressions> {
    vec![meta(MetaKey::Nfproto, 0), compare(Operator::Equal, [protocol_family(family)])]
}

fn dnat(map: Set, family: Family) -> Vec<Expressions> {
    let address_words = family.pick(1, 4);
    let exact = matches!(map, Set::ExactPorts(_));
    let next = if exact { address_words } else { 0 };
    let nat = [
        (NFTA_NAT_TYPE, libc::NFT_NAT_DNAT as u32),
        (NFTA_NAT_FAMILY, protocol_family(family).into()),
        (NFTA_NAT_REG_ADDR_MIN, word(0)),
        (NFTA_NAT_REG_PROTO_MIN, word(address_words)),
    ];
    let rest = [
        meta(MetaKey::L4Proto, next),
        payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT, next + 1),
        lookup(map.name(), Some(Lookup::DestinationRegister(register(0)))),
        other("nat", &nat),
    ];
    exact.then(|| address(family, Side::Destination)).into_iter().chain(rest).collect()
}

fn snat(source: IpAddr) -> Vec<Expressions> {
    let load = vec![
        Immediate::DestinationRegister(register(0)),
        Immediate::Data(DataAttribute::Value(octets(source))),
    ];
    let nat = [
        (NFTA_NAT_TYPE, libc::NFT_NAT_SNAT as u32),
        (NFTA_NAT_FAMILY, protocol_family(Family::of(source)).into()),
        (NFTA_NAT_REG_ADDR_MIN, word(0)),
    ];
    vec![Expressions::Immediate(load), other("nat", &nat)]
}

pub fn expressions(steps: &[Step]) -> Vec<ListAttribute<ExpressionAttribute>> {
    let mut family = Family::V4;
    let named =
        |key: MetaKey, operator: Operator, name: &str| vec![meta(key, 0), compare(operator, interface(name))];
    let absent_from = |set: &str| lookup(set, Some(Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32)));
    let encode = |step: &Step| match step {
        Step::Is(wanted) => {
            family = *wanted;
            is_family(family)
        }
        Step::Within(side, network) => prefix(*side, *network, Operator::Equal),
        Step::Outside(side, network) => prefix(*side, *network, Operator::NotEqual),
        Step::AddressIn(side, set) => vec![address(family, *side), lookup(set.name(), None)],
        Step::Carries(protocol) => {
            vec![meta(MetaKey::L4Proto, 0), compare(Operator::Equal, [*protocol as u8])]
        }
        Step::ToPort(port) => vec![
            payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT, 0),
            compare(Operator::Equal, port.to_be_bytes()),
        ],
        Step::TargetAndHostPortIn(set) => {
            target_and_host_port(family).into_iter().chain([lookup(set.name(), None)]).collect()
        }
        Step::ToLocalAddress => address_type_is(libc::RTN_LOCAL),
        Step::Dnatted => conntrack_bit(libc::NFT_CT_STATUS, IPS_DST_NAT),
        Step::Invalid => conntrack_bit(libc::NFT_CT_STATE, NF_CT_STATE_INVALID_BIT),
        Step::ComesFrom(name) => named(MetaKey::Iifname, Operator::Equal, name),
        Step::ComesFromOneOf(set) => vec![meta(MetaKey::Iifname, 0), lookup(set.name(), None)],
        Step::GoesTo(name) => named(MetaKey::Oifname, Operator::Equal, name),
        Step::GoesElsewhereThan(name) => named(MetaKey::Oifname, Operator::NotEqual, name),
        Step::MacNotIn(set) => vec![
            meta(MetaKey::Iifname, 0),
            payload(libc::NFT_PAYLOAD_LL_HEADER, ETHERNET_SOURCE, (libc::IFNAMSIZ / 4) as u32),
            absent_from(set.name()),
        ],
        Step::SourceNotIn(set) => vec![address(family, Side::Source), absent_from(set)],
        Step::HasVni(vni) => vec![
            payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, VXLAN_ID, 0),
            compare(Operator::Equal, &vni.to_be_bytes()[1..]),
        ],
        Step::SnatTo(source) => snat(*source),
        Step::DnatBy(map) => dnat(*map, family),
        Step::Masquerade => vec![other("masq", &[])],
        Step::Jump(chain) => verdict(Verdict::Jump, Some(chain)),
        Step::Return => verdict(Verdict::Return, None),
        Step::Drop => verdict(Verdict::Other(libc::NF_DROP as u32), None),
    };
    steps.iter().flat_map(encode).map(Into::into).collect()
}
