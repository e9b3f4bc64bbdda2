//! The set and map elements that belong to one attachment. Each names its owner in its comment.

use crate::model::{Binding, Family, Key, Mac, Protocol, Record, Sections, Socket};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

/// nft refuses to load a saved ruleset that has a longer comment.
pub(super) const MAX_COMMENT: usize = 128;

/// One of allocnet's nftables tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Table {
    Inet,
    /// Exists only where `macspoofchk` is used.
    Bridge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Set {
    /// Host address, protocol and port, to the sandbox's address and port.
    ExactPorts(Family),
    /// Protocol and port on any host address, to the sandbox's address and port.
    WildcardPorts(Family),
    /// Sandbox addresses with `ipMasq`.
    Masquerade(Family),
    /// Targets of mappings with `snat`.
    Snat(Family),
    /// Targets of mappings with `masqAll`.
    MasqAll(Family),
    /// The targets in `Snat` and `MasqAll`, each with its host ports. They tell a mapping from another
    /// program's DNAT.
    Mapped(Family),
    /// Host veths of single attachments that have `route_localnet` on.
    Localnet,
    /// Host veths with `macspoofchk`.
    Pinned,
    /// The veths in `Pinned`, each with its sandbox's MAC.
    Macs,
}

impl Set {
    pub fn of(table: Table) -> Vec<Self> {
        let per_family = [
            Self::ExactPorts,
            Self::WildcardPorts,
            Self::Masquerade,
            Self::Snat,
            Self::MasqAll,
            Self::Mapped,
        ];
        match table {
            Table::Inet => {
                per_family.iter().flat_map(|set| Family::BOTH.map(set)).chain([Self::Localnet]).collect()
            }
            Table::Bridge => vec![Self::Pinned, Self::Macs],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ExactPorts(family) => family.pick("ports4", "ports6"),
            Self::WildcardPorts(family) => family.pick("any_ports4", "any_ports6"),
            Self::Masquerade(family) => family.pick("masquerade4", "masquerade6"),
            Self::Snat(family) => family.pick("snat4", "snat6"),
            Self::MasqAll(family) => family.pick("masq_all4", "masq_all6"),
            Self::Mapped(family) => family.pick("mapped4", "mapped6"),
            Self::Localnet => "localnet",
            Self::Pinned => "pinned",
            Self::Macs => "macs",
        }
    }

    pub fn table(self) -> Table {
        if matches!(self, Self::Pinned | Self::Macs) { Table::Bridge } else { Table::Inet }
    }

    /// Whether one of `sections` puts elements in this set.
    pub fn belongs_to(self, sections: Sections) -> bool {
        match self {
            Self::Masquerade(_) | Self::Pinned | Self::Macs => sections.link,
            _ => sections.ports,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    Port(Socket),
    Address(IpAddr),
    AddressAndPort(IpAddr, u16),
    Interface(String),
    InterfaceAndMac(String, [u8; 6]),
}

/// A place in a set, which at most one attachment can fill.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub set: Set,
    pub item: Item,
}

impl Slot {
    pub fn of_port(socket: Socket) -> Self {
        let map = if socket.host_ip.is_unspecified() { Set::WildcardPorts } else { Set::ExactPorts };
        Self { set: map(Family::of(socket.host_ip)), item: Item::Port(socket) }
    }

    /// For a mapping, the slot of the same port on every address. A mapping on a single address
    /// overrides that slot.
    pub fn on_every_address(&self) -> Option<Self> {
        let Item::Port(socket) = self.item else { return None };
        Some(Self::of_port(Socket { host_ip: Family::of(socket.host_ip).unspecified(), ..socket }))
    }

    /// The host socket, if this is a mapping whose flows outlive a change of its holder.
    pub fn sticky_socket(&self) -> Option<Socket> {
        match self.item {
            Item::Port(socket) if socket.protocol != Protocol::Tcp => Some(socket),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    pub slot: Slot,
    pub target: Option<SocketAddr>,
    pub comment: String,
}

impl Element {
    /// The [`Key::veth`] of the attachment that it belongs to.
    pub fn owner(&self) -> &str {
        self.comment.split(' ').next().unwrap_or_default()
    }

    /// The sandbox address that it serves.
    pub fn address(&self) -> Option<IpAddr> {
        match self.slot.item {
            Item::Address(address) | Item::AddressAndPort(address, _) => Some(address),
            _ => self.target.map(|target| target.ip()),
        }
    }
}

fn comment(key: &Key) -> String {
    format!("{} {}", key.veth(), key.id()).chars().take(MAX_COMMENT).collect()
}

/// The elements of `record`, with those of its bindings for which `holds` is true.
pub fn of(record: &Record, holds: impl Fn(&Binding) -> bool) -> Vec<Element> {
    let comment = comment(&record.key);
    let mut elements = Vec::new();
    let mut add = |slot: Slot, target: Option<SocketAddr>| {
        elements.push(Element { slot, target, comment: comment.clone() });
    };
    let address =
        |set: fn(Family) -> Set, ip: IpAddr| Slot { set: set(Family::of(ip)), item: Item::Address(ip) };
    if let Some(link) = record.active_link() {
        for assigned in link.addresses.iter().filter(|_| link.spec.ip_masq) {
            add(address(Set::Masquerade, assigned.ip()), None);
        }
        if link.spec.mac_spoof_check {
            let Mac(mac) = link.mac;
            add(Slot { set: Set::Pinned, item: Item::Interface(link.veth.clone()) }, None);
            add(Slot { set: Set::Macs, item: Item::InterfaceAndMac(link.veth.clone(), mac) }, None);
        }
    }
    if let Some(ports) = record.active_ports() {
        for binding in ports.bindings.iter().filter(|binding| holds(binding)) {
            add(Slot::of_port(binding.socket), Some(binding.target));
        }
        for target in ports.targets.iter().filter(|_| ports.spec.snat) {
            add(address(if ports.spec.masq_all { Set::MasqAll } else { Set::Snat }, target.ip()), None);
        }
        let mapped = ports.bindings.iter().filter(|_| ports.spec.snat);
        let mapped = mapped.map(|binding| (binding.target.ip(), binding.socket.host_port));
        for (target, port) in mapped.collect::<BTreeSet<_>>() {
            add(
                Slot { set: Set::Mapped(Family::of(target)), item: Item::AddressAndPort(target, port) },
                None,
            );
        }
        if let Some(localnet) = ports.localnet.as_ref().filter(|localnet| localnet.private) {
            add(Slot { set: Set::Localnet, item: Item::Interface(localnet.interface.clone()) }, None);
        }
    }
    elements
}
