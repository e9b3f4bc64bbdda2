//! What the guard's tables are made of: chains of rules over packet fields, sets and elements.

use crate::model::Family;
use crate::rules::elements::MAX_COMMENT;
use crate::rules::layout::Table;
use ipnetwork::IpNetwork;
use std::net::IpAddr;

/// Something about a packet that a rule can test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    InputName,
    /// The hardware type of the input interface.
    InputType,
    /// Zero for a packet that is delivered to the host.
    OutputIndex,
    /// The type of the frame's payload, behind any VLAN tag.
    EtherType,
    /// The protocol behind any IPv6 extension headers. A malformed packet has none, and fails every test of it.
    Transport,
    /// Bytes of a header, by offset and length. A packet that is too short fails every test of them.
    LinkHeader(u32, u32),
    NetworkHeader(u32, u32),
    TransportHeader(u32, u32),
    /// Bytes of IPv6's fragment header.
    FragmentHeader(u32, u32),
    /// The destination that the workload gave, before any DNAT.
    DialledAddress(Family),
    DialledPort,
}

impl Field {
    pub const SOURCE_MAC: Self = Self::LinkHeader(6, 6);
    pub const DESTINATION_PORT: Self = Self::TransportHeader(2, 2);
    /// The first byte of ICMP, ICMPv6 and IGMP.
    pub const MESSAGE_TYPE: Self = Self::TransportHeader(0, 1);

    pub fn source(family: Family) -> Self {
        family.pick(Self::NetworkHeader(12, 4), Self::NetworkHeader(8, 16))
    }

    pub fn destination(family: Family) -> Self {
        family.pick(Self::NetworkHeader(16, 4), Self::NetworkHeader(24, 16))
    }
}

/// One statement of a rule. Values are bytes in the order in which the kernel holds the field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Only in the inet table.
    IsFamily(Family),
    Is(Field, Vec<u8>),
    IsNot(Field, Vec<u8>),
    Between(Field, Vec<u8>, Vec<u8>),
    /// A field, a mask and a value: the field's bits under the mask have the value.
    Masked(Field, Vec<u8>, Vec<u8>),
    AnyBit(Field, Vec<u8>),
    Within(Field, IpNetwork),
    /// The fields, one after the other, are a key of the set.
    In(Vec<Field>, Set),
    NotIn(Vec<Field>, Set),
    /// Conntrack has seen an answer, or the packet is an error about such a connection.
    Established,
    Dnatted,
    ToBroadcastAddress,
    ToLocalAddress,
    Count,
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// Drops the packet and answers with a TCP reset.
    Reset,
    /// As `Reset`, from the address and port that were dialled. Under br_netfilter the kernel sends
    /// a reset past NAT, and the workload would ignore a reset from the translated destination.
    ResetAsDialled(Family),
    /// Drops the packet and answers with ICMP's "administratively prohibited".
    Prohibit,
}

impl Step {
    pub fn byte(field: Field, value: u8) -> Self {
        Self::Is(field, vec![value])
    }

    /// A 16-bit field in network byte order.
    pub fn short(field: Field, value: u16) -> Self {
        Self::Is(field, value.to_be_bytes().into())
    }

    pub fn transport(protocol: i32) -> Self {
        Self::byte(Field::Transport, protocol as u8)
    }

    pub fn jump(chain: &str) -> Self {
        Self::Jump(chain.into())
    }

    pub fn goto(chain: &str) -> Self {
        Self::Goto(chain.into())
    }
}

pub fn comment(text: &str) -> String {
    text.chars().take(MAX_COMMENT).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub comment: String,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: String,
    /// The hook's number and the priority, if packets enter the table here.
    pub hook: Option<(i32, i32)>,
    pub rules: Vec<Rule>,
}

impl Chain {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), hook: None, rules: Vec::new() }
    }

    pub fn on_hook(name: &str, hook: i32, priority: i32) -> Self {
        Self { hook: Some((hook, priority)), ..Self::new(name) }
    }

    pub fn add(&mut self, why: impl AsRef<str>, steps: impl Into<Vec<Step>>) {
        self.rules.push(Rule { comment: comment(why.as_ref()), steps: steps.into() });
    }
}

/// The type of one part of a set's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Interface,
    Mac,
    Address(Family),
    /// Bytes of the transport header, by offset and length, for which nft has no name.
    Unnamed(u32, u32),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set {
    pub table: Table,
    pub name: String,
    pub key: Vec<Part>,
    /// Each element counts the packets that a [`Step::In`] finds it for.
    pub counts: bool,
}

/// One part of an element's key.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Interface(&'a str),
    Mac([u8; 6]),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub set: Set,
    pub key: Vec<u8>,
    /// The attachment's host veth, a space, and its ID.
    pub comment: String,
}

impl Element {
    /// Each part of the key fills whole 4-byte registers.
    pub fn new(set: Set, parts: &[Value], comment: &str) -> Self {
        let mut key = Vec::new();
        for part in parts {
            match part {
                Value::Interface(name) => key.extend(name.bytes().chain([0; 16]).take(16)),
                Value::Mac(mac) => key.extend(mac.iter().chain(&[0; 2])),
                Value::Address(IpAddr::V4(address)) => key.extend(address.octets()),
                Value::Address(IpAddr::V6(address)) => key.extend(address.octets()),
            }
        }
        Self { set, key, comment: comment.into() }
    }

    /// The host veth of the attachment that it belongs to.
    pub fn owner(&self) -> &str {
        self.comment.split(' ').next().unwrap_or_default()
    }
}
