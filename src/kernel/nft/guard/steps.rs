//! The guard's rules as the kernel's expressions, in the forms that nft itself would write.

use crate::kernel::netlink::octets;
use crate::kernel::nft::encode::{
    DESTINATION_PORT, address_type_is, compare, conntrack_bit, is_family, lookup, mask, meta, original,
    other, payload, verdict, with_byte, word,
};
use crate::kernel::nft::uapi::*;
use crate::model::Family;
use crate::rules::guard::values::{Field, Set, Step};
use netlink_packet_netfilter::nftables::{
    ExpressionAttribute, Expressions, ListAttribute, Lookup, MetaKey, Operator, Verdict,
};
use nix::libc;

/// Loads `field` into the 4-byte registers from `into` on.
fn load(field: Field, into: u32) -> Expressions {
    match field {
        Field::InputName => meta(MetaKey::Iifname, into),
        Field::InputType => meta(MetaKey::Iftype, into),
        Field::OutputIndex => meta(MetaKey::Oif, into),
        Field::EtherType => meta(MetaKey::EtherTypeProtocol, into),
        Field::Transport => meta(MetaKey::L4Proto, into),
        Field::LinkHeader(offset, length) => payload(libc::NFT_PAYLOAD_LL_HEADER, (offset, length), into),
        Field::NetworkHeader(offset, length) => {
            payload(libc::NFT_PAYLOAD_NETWORK_HEADER, (offset, length), into)
        }
        Field::TransportHeader(offset, length) => {
            payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, (offset, length), into)
        }
        Field::FragmentHeader(offset, length) => {
            let numbers =
                [(NFTA_EXTHDR_DREG, word(into)), (NFTA_EXTHDR_OFFSET, offset), (NFTA_EXTHDR_LEN, length)];
            with_byte("exthdr", &numbers, (NFTA_EXTHDR_TYPE, libc::IPPROTO_FRAGMENT as u8))
        }
        Field::DialledAddress(family) => {
            original(family.pick(libc::NFT_CT_DST_IP, libc::NFT_CT_DST_IP6), into)
        }
        Field::DialledPort => original(libc::NFT_CT_PROTO_DST, into),
    }
}

/// Loads each field into the registers of its part of the set's key, and looks the key up.
fn find(fields: &[Field], set: &Set, flags: Option<Lookup>) -> Vec<Expressions> {
    let (mut expressions, mut next) = (Vec::new(), 0);
    for (field, part) in fields.iter().zip(&set.key) {
        expressions.push(load(*field, next));
        next += super::sets::data_type(*part).1 / 4;
    }
    expressions.push(lookup(&set.name, flags));
    expressions
}

/// Whether rules may change a packet's bytes. Newer kernels forbid that in a user namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewriting {
    Allowed,
    Forbidden,
}

/// Puts the dialled address and port back into a TCP packet, and corrects its checksums.
fn undo_dnat(family: Family) -> Vec<Expressions> {
    // Offsets in a header, and for the fields that are overwritten their lengths too.
    const IPV4_DESTINATION: (u32, u32) = (16, 4);
    const IPV6_DESTINATION: (u32, u32) = (24, 16);
    const IPV4_CHECKSUM: u32 = 10;
    const TCP_CHECKSUM: u32 = 16;
    let store = |base: i32, (offset, length): (u32, u32), checksum: Option<u32>, flags: u32| {
        let kind = checksum.map_or(libc::NFT_PAYLOAD_CSUM_NONE, |_| libc::NFT_PAYLOAD_CSUM_INET);
        let numbers = [
            (NFTA_PAYLOAD_SREG, word(0)),
            (NFTA_PAYLOAD_BASE, base as u32),
            (NFTA_PAYLOAD_OFFSET, offset),
            (NFTA_PAYLOAD_LEN, length),
            (NFTA_PAYLOAD_CSUM_TYPE, kind as u32),
            (NFTA_PAYLOAD_CSUM_OFFSET, checksum.unwrap_or(0)),
            (NFTA_PAYLOAD_CSUM_FLAGS, flags),
        ];
        other("payload", &numbers)
    };
    let (address, checksum) = family.pick((IPV4_DESTINATION, Some(IPV4_CHECKSUM)), (IPV6_DESTINATION, None));
    vec![
        load(Field::DialledAddress(family), 0),
        store(libc::NFT_PAYLOAD_NETWORK_HEADER, address, checksum, NFT_PAYLOAD_L4CSUM_PSEUDOHDR),
        load(Field::DialledPort, 0),
        store(libc::NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT, Some(TCP_CHECKSUM), 0),
    ]
}

fn encode(step: &Step, rewriting: Rewriting) -> Vec<Expressions> {
    let masked = |field: &Field, bits: &[u8], operator: Operator, value: &[u8]| {
        vec![load(*field, 0), mask(bits.into()), compare(operator, value)]
    };
    match step {
        Step::IsFamily(family) => is_family(*family),
        Step::Is(field, value) => vec![load(*field, 0), compare(Operator::Equal, value.clone())],
        Step::IsNot(field, value) => vec![load(*field, 0), compare(Operator::NotEqual, value.clone())],
        Step::Between(field, low, high) => vec![
            load(*field, 0),
            compare(Operator::GreatherThanEqual, low.clone()),
            compare(Operator::LessThanEqual, high.clone()),
        ],
        Step::Masked(field, bits, value) => masked(field, bits, Operator::Equal, value),
        Step::AnyBit(field, bits) => masked(field, bits, Operator::NotEqual, &vec![0; bits.len()]),
        Step::Within(field, cidr) => {
            masked(field, &octets(cidr.mask()), Operator::Equal, &octets(cidr.network()))
        }
        Step::In(fields, set) => find(fields, set, None),
        Step::NotIn(fields, set) => find(fields, set, Some(Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32))),
        Step::Established => {
            conntrack_bit(libc::NFT_CT_STATE, NF_CT_STATE_ESTABLISHED_BIT | NF_CT_STATE_RELATED_BIT)
        }
        Step::Dnatted => conntrack_bit(libc::NFT_CT_STATUS, IPS_DST_NAT),
        Step::ToBroadcastAddress => address_type_is(libc::RTN_BROADCAST),
        Step::ToLocalAddress => address_type_is(libc::RTN_LOCAL),
        Step::Count => vec![other("counter", &[])],
        Step::Accept => verdict(Verdict::Other(libc::NF_ACCEPT as u32), None),
        Step::Drop => verdict(Verdict::Other(libc::NF_DROP as u32), None),
        Step::Return => verdict(Verdict::Return, None),
        Step::Jump(chain) => verdict(Verdict::Jump, Some(chain)),
        Step::Goto(chain) => verdict(Verdict::Goto, Some(chain)),
        Step::Reset => vec![other("reject", &[(NFTA_REJECT_TYPE, libc::NFT_REJECT_TCP_RST as u32)])],
        Step::ResetAsDialled(family) => match rewriting {
            Rewriting::Allowed => {
                undo_dnat(*family).into_iter().chain(encode(&Step::Reset, rewriting)).collect()
            }
            // An ICMP error does pass through NAT, but TCP may act on it only after a second.
            Rewriting::Forbidden => encode(&Step::Prohibit, rewriting),
        },
        Step::Prohibit => vec![with_byte(
            "reject",
            &[(NFTA_REJECT_TYPE, libc::NFT_REJECT_ICMPX_UNREACH as u32)],
            (NFTA_REJECT_ICMP_CODE, libc::NFT_REJECT_ICMPX_ADMIN_PROHIBITED as u8),
        )],
    }
}

pub fn expressions(steps: &[Step], rewriting: Rewriting) -> Vec<ListAttribute<ExpressionAttribute>> {
    steps.iter().flat_map(|step| encode(step, rewriting)).map(Into::into).collect()
}
