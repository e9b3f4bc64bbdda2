//! A rule's steps as the kernel's expressions, in the forms that nft itself would write, so that
//! `nft list ruleset` prints them and loads them again.

use super::sets::interface;
use crate::kernel::netlink::{attribute, c_string, octets};
use crate::model::Family;
use crate::rules::elements::Set;
use crate::rules::layout::{Side, Step};
use ipnetwork::IpNetwork;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Lookup, Meta,
    MetaKey, Operator, Payload, Register, Verdict, VerdictAttribute,
};
use nix::libc;

const LINK_HEADER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const CT_STATE: u32 = 0;
const CT_STATUS: u32 = 2;
const STATE_INVALID: u32 = 1;
const STATUS_DNAT: u32 = 1 << 5;

/// A comment in libnftnl's user data: type 0, length, and the text with its NUL.
pub fn comment(text: &str) -> Vec<u8> {
    let text: Vec<u8> = text.bytes().take(200).chain([0]).collect();
    [&[0, text.len() as u8][..], &text].concat()
}

pub fn read_comment(mut data: &[u8]) -> String {
    while let [kind, length, rest @ ..] = data {
        let Some((value, rest)) = rest.split_at_checked(usize::from(*length)) else { break };
        if *kind == 0 {
            return c_string(value);
        }
        data = rest;
    }
    String::new()
}

/// The number of the 4-byte register `word`. Words at a multiple of four have older names.
fn word(word: u32) -> u32 {
    if word.is_multiple_of(4) { 1 + word / 4 } else { 8 + word }
}

fn register(index: u32) -> Register {
    Register::Other(word(index))
}

/// An expression that the packet crate has no type for, with attributes that are all numbers.
fn other(name: &str, numbers: &[(u16, u32)]) -> Expressions {
    let attributes = numbers.iter().map(|(kind, number)| attribute(*kind, number.to_be_bytes())).collect();
    Expressions::Other { expression_type: name.into(), attributes }
}

fn meta(key: MetaKey, into: u32) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register(into))])
}

fn payload(base: u32, offset: u32, length: u32, into: u32) -> Expressions {
    let place = [Payload::Base(base), Payload::Offset(offset), Payload::Len(length)];
    Expressions::Payload([Payload::DestinationRegister(register(into))].into_iter().chain(place).collect())
}

fn address(family: Family, side: Side) -> Expressions {
    let (source, length) = family.pick((12, 4), (8, 16));
    payload(NETWORK_HEADER, if side == Side::Source { source } else { source + length }, length, 0)
}

fn compare(operator: Operator, value: impl Into<Vec<u8>>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(register(0)),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

fn mask(bytes: Vec<u8>) -> Expressions {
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

fn lookup(set: Set, extra: Option<Lookup>) -> Expressions {
    let common = [Lookup::Set(set.name().into()), Lookup::SourceRegister(register(0))];
    Expressions::Lookup(common.into_iter().chain(extra).collect())
}

fn conntrack_bit(key: u32, bit: u32) -> Vec<Expressions> {
    vec![
        other("ct", &[(1, word(0)), (2, key)]),
        mask(bit.to_ne_bytes().into()),
        compare(Operator::NotEqual, [0; 4]),
    ]
}

fn verdict(code: Verdict, chain: Option<&str>) -> Vec<Expressions> {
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

fn dnat(map: Set, family: Family) -> Vec<Expressions> {
    let address_words = family.pick(1, 4);
    let exact = matches!(map, Set::ExactPorts(_));
    let next = if exact { address_words } else { 0 };
    let nat = [(1, 1), (2, protocol_family(family).into()), (3, word(0)), (5, word(address_words))];
    let rest = [
        meta(MetaKey::L4Proto, next),
        payload(TRANSPORT_HEADER, 2, 2, next + 1),
        lookup(map, Some(Lookup::DestinationRegister(register(0)))),
        other("nat", &nat),
    ];
    exact.then(|| address(family, Side::Destination)).into_iter().chain(rest).collect()
}

pub fn expressions(steps: &[Step]) -> Vec<ListAttribute<ExpressionAttribute>> {
    let mut family = Family::V4;
    let named =
        |key: MetaKey, operator: Operator, name: &str| vec![meta(key, 0), compare(operator, interface(name))];
    let encode = |step: &Step| match step {
        Step::Is(wanted) => {
            family = *wanted;
            vec![meta(MetaKey::Nfproto, 0), compare(Operator::Equal, [protocol_family(family)])]
        }
        Step::Within(side, network) => prefix(*side, *network, Operator::Equal),
        Step::Outside(side, network) => prefix(*side, *network, Operator::NotEqual),
        Step::AddressIn(side, set) => vec![address(family, *side), lookup(*set, None)],
        // The result "address type" (3) of the destination (2).
        Step::ToLocalAddress => vec![
            other("fib", &[(1, word(0)), (2, 3), (3, 2)]),
            compare(Operator::Equal, u32::from(libc::RTN_LOCAL).to_ne_bytes()),
        ],
        Step::Dnatted => conntrack_bit(CT_STATUS, STATUS_DNAT),
        Step::Invalid => conntrack_bit(CT_STATE, STATE_INVALID),
        Step::ComesFrom(name) => named(MetaKey::Iifname, Operator::Equal, name),
        Step::ComesFromOneOf(set) => vec![meta(MetaKey::Iifname, 0), lookup(*set, None)],
        Step::GoesTo(name) => named(MetaKey::Oifname, Operator::Equal, name),
        Step::GoesElsewhereThan(name) => named(MetaKey::Oifname, Operator::NotEqual, name),
        Step::MacNotIn(set) => {
            vec![
                meta(MetaKey::Iifname, 0),
                payload(LINK_HEADER, 6, 6, 4),
                lookup(*set, Some(Lookup::Flags(1))),
            ]
        }
        Step::DnatBy(map) => dnat(*map, family),
        Step::Masquerade => vec![other("masq", &[])],
        Step::Jump(chain) => verdict(Verdict::Jump, Some(chain)),
        Step::Return => verdict(Verdict::Return, None),
        Step::Drop => verdict(Verdict::Other(libc::NF_DROP as u32), None),
    };
    steps.iter().flat_map(encode).map(Into::into).collect()
}
