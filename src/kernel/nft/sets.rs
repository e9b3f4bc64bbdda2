//! The binary layout of sets and their elements. Each part of a key fills whole 4-byte registers.

use super::HEADER;
use super::bytes::{comment, host_order_key, interface, read_comment};
use super::uapi::*;
use crate::kernel::netlink::{Attributes, array, c_string, ip, octets};
use crate::model::{Family, Protocol, Socket};
use crate::rules::elements::{Element, Item, Set, Slot};
use crate::rules::layout::TABLE_NAME;
use netlink_packet_netfilter::nftables::{
    DataAttribute, ListAttribute, SetAttribute, SetElementAttribute, SetElementList, SetElementMessage,
    SetFlags, SetMessage,
};
use nix::libc;
use std::net::SocketAddr;

/// One of nft's data types: its number, by which nft prints the set, and its length.
type Part = (u32, u32);
// The names and numbers are from nft's `datatype.h`.
const TYPE_IPADDR: Part = (7, 4);
const TYPE_IP6ADDR: Part = (8, 16);
pub const TYPE_ETHERADDR: Part = (9, 8);
const TYPE_INET_PROTOCOL: Part = (12, 4);
const TYPE_INET_SERVICE: Part = (13, 4);
pub const TYPE_IFNAME: Part = (41, 16);
/// The width of each part's number in the type of a concatenation.
const TYPE_BITS: u32 = 6;

pub fn address(family: Family) -> Part {
    family.pick(TYPE_IPADDR, TYPE_IP6ADDR)
}

pub fn concatenation(parts: &[Part]) -> Part {
    parts.iter().fold((0, 0), |(kinds, total), (kind, length)| (kinds << TYPE_BITS | kind, total + length))
}

pub fn declaration(set: Set, id: u32) -> SetMessage {
    let (key, data) = match set {
        Set::ExactPorts(family) => (
            vec![address(family), TYPE_INET_PROTOCOL, TYPE_INET_SERVICE],
            Some([address(family), TYPE_INET_SERVICE]),
        ),
        Set::WildcardPorts(family) => {
            (vec![TYPE_INET_PROTOCOL, TYPE_INET_SERVICE], Some([address(family), TYPE_INET_SERVICE]))
        }
        Set::Masquerade(family) | Set::Snat(family) | Set::MasqAll(family) => (vec![address(family)], None),
        Set::Mapped(family) => (vec![address(family), TYPE_INET_SERVICE], None),
        Set::Localnet | Set::Pinned => (vec![TYPE_IFNAME], None),
        Set::Macs => (vec![TYPE_IFNAME, TYPE_ETHERADDR], None),
    };
    let (kind, length) = concatenation(&key);
    let mut attributes = vec![
        SetAttribute::Table(TABLE_NAME.into()),
        SetAttribute::Name(set.name().into()),
        SetAttribute::Id(id),
        SetAttribute::KeyType(kind),
        SetAttribute::KeyLen(length),
    ];
    if let Some((kind, length)) = data.map(|parts| concatenation(&parts)) {
        attributes.extend([
            SetAttribute::Flags(SetFlags::Map),
            SetAttribute::DataType(kind),
            SetAttribute::DataLen(length),
        ]);
    }
    if key == [TYPE_IFNAME] {
        attributes.push(SetAttribute::UserData(host_order_key()));
    }
    SetMessage { attributes }
}

fn port(port: u16) -> Vec<u8> {
    [port.to_be_bytes(), [0; 2]].concat()
}

pub type Entry = ListAttribute<SetElementAttribute>;

fn key(slot: &Slot) -> SetElementAttribute {
    let bytes = match &slot.item {
        Item::Port(socket) => {
            let host = if socket.host_ip.is_unspecified() { Vec::new() } else { octets(socket.host_ip) };
            [host, vec![socket.protocol as u8, 0, 0, 0], port(socket.host_port)].concat()
        }
        Item::Address(address) => octets(*address),
        Item::AddressAndPort(address, number) => [octets(*address), port(*number)].concat(),
        Item::Interface(name) => interface(name),
        Item::InterfaceAndMac(name, mac) => [&interface(name)[..], mac, &[0; 2]].concat(),
    };
    SetElementAttribute::Key(DataAttribute::Value(bytes))
}

pub fn key_only(slot: &Slot) -> Entry {
    ListAttribute::Element(vec![key(slot)])
}

pub fn whole(element: &Element) -> Entry {
    let data = element.target.map(|target| [octets(target.ip()), port(target.port())].concat());
    let mut attributes = vec![key(&element.slot), SetElementAttribute::UserData(comment(&element.comment))];
    attributes.extend(data.map(|bytes| SetElementAttribute::Data(DataAttribute::Value(bytes))));
    ListAttribute::Element(attributes)
}

pub fn elements(set: Set, entries: Vec<Entry>) -> SetElementMessage {
    message(TABLE_NAME, set.name(), entries)
}

/// A request for these entries of a set. Without entries, it is for all elements of the set.
pub fn message(table: &str, set: &str, entries: Vec<Entry>) -> SetElementMessage {
    let mut attributes = vec![SetElementList::Table(table.into()), SetElementList::Set(set.into())];
    if !entries.is_empty() {
        attributes.push(SetElementList::Elements(entries));
    }
    SetElementMessage { attributes }
}

/// The elements in one reply.
pub fn read(set: Set, payload: &[u8]) -> Vec<Element> {
    let entries = Attributes::after(HEADER, payload)
        .nested(NFTA_SET_ELEM_LIST_ELEMENTS)
        .all()
        .map(|(_, entry)| Attributes(entry));
    let element = |entry: Attributes| {
        let target = entry.nested(NFTA_SET_ELEM_DATA).bytes(NFTA_DATA_VALUE).and_then(|data| {
            let (host, port) = data.split_last_chunk::<4>()?;
            Some(SocketAddr::new(ip(host)?, u16::from_be_bytes(array(port, 0)?)))
        });
        let slot =
            Slot { set, item: read_item(set, entry.nested(NFTA_SET_ELEM_KEY).bytes(NFTA_DATA_VALUE)?)? };
        Some(Element {
            slot,
            target,
            comment: entry.bytes(NFTA_SET_ELEM_USERDATA).map(read_comment).unwrap_or_default(),
        })
    };
    entries.filter_map(element).collect()
}

fn read_item(set: Set, key: &[u8]) -> Option<Item> {
    Some(match set {
        Set::ExactPorts(family) | Set::WildcardPorts(family) => {
            let (host, [protocol, _, _, _, high, low, _, _]) = key.split_last_chunk::<8>()?;
            Item::Port(Socket {
                protocol: Protocol::from_number(*protocol)?,
                host_ip: ip(host).unwrap_or(family.unspecified()),
                host_port: u16::from_be_bytes([*high, *low]),
            })
        }
        Set::Masquerade(_) | Set::Snat(_) | Set::MasqAll(_) => Item::Address(ip(key)?),
        Set::Mapped(_) => {
            let (address, [high, low, _, _]) = key.split_last_chunk::<4>()?;
            Item::AddressAndPort(ip(address)?, u16::from_be_bytes([*high, *low]))
        }
        Set::Localnet | Set::Pinned => Item::Interface(c_string(key)),
        Set::Macs => Item::InterfaceAndMac(c_string(key), array(key, libc::IFNAMSIZ)?),
    })
}
