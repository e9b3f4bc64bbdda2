//! The guard's sets, and the elements that one attachment has in them.

use super::values::{Element, Part, Set, Value, comment};
use crate::model::{Family, Link, Mac, Policies, Policy, Record, Target};
use crate::rules::layout::Table;
use std::collections::HashSet;
use std::net::IpAddr;

/// The offset and length of the target address in a neighbour solicitation or advertisement.
pub const ND_TARGET: (u32, u32) = (8, 16);
/// The same for the MAC in the first option of those messages.
const ND_OPTION_MAC: (u32, u32) = (26, 6);

fn set(table: Table, name: impl Into<String>, key: &[Part]) -> Set {
    Set { table, name: name.into(), key: key.into(), counts: false }
}

fn digit(family: Family) -> u8 {
    family.pick(4, 6)
}

/// The host veths of all guarded attachments, each with the count of its dropped frames.
pub fn ports() -> Set {
    Set { counts: true, ..set(Table::Bridge, "ports", &[Part::Interface]) }
}

pub fn ports_of(network: &str) -> Set {
    set(Table::Bridge, format!("ports_{network}"), &[Part::Interface])
}

/// Each host veth with its sandbox's MAC.
pub fn macs() -> Set {
    set(Table::Bridge, "macs", &[Part::Interface, Part::Mac])
}

/// Each host veth with its sandbox's MAC and each of its addresses.
pub fn sources(family: Family) -> Set {
    set(
        Table::Bridge,
        format!("sources{}", digit(family)),
        &[Part::Interface, Part::Mac, Part::Address(family)],
    )
}

/// As [`macs`], in the type that nft demands for a MAC in neighbour discovery.
pub fn nd_macs() -> Set {
    set(Table::Bridge, "nd_macs", &[Part::Interface, Part::Unnamed(ND_OPTION_MAC.0, ND_OPTION_MAC.1)])
}

/// Each host veth with each IPv6 address that its sandbox may advertise.
pub fn nd_targets() -> Set {
    set(Table::Bridge, "nd_targets", &[Part::Interface, Part::Unnamed(ND_TARGET.0, ND_TARGET.1)])
}

/// A network's sandboxes as the inet table sees them: by their bridge and MAC. Unlike an address,
/// the MAC also covers what a workload routes or sends from its link-local address.
pub fn senders(network: &str) -> Set {
    set(Table::Inet, format!("senders_{network}"), &[Part::Interface, Part::Mac])
}

/// Each sandbox's MAC with each of its addresses.
pub fn itself(family: Family) -> Set {
    set(Table::Inet, format!("itself{}", digit(family)), &[Part::Mac, Part::Address(family)])
}

/// The addresses that the target `network` stands for on this node.
pub fn workloads(family: Family, network: &str) -> Set {
    set(Table::Inet, format!("workloads{}_{network}", digit(family)), &[Part::Address(family)])
}

/// The sets of `table` when it serves `networks`.
pub fn sets(table: Table, networks: &[&str]) -> Vec<Set> {
    let mut sets = vec![ports(), macs(), nd_macs(), nd_targets()];
    sets.extend(Family::BOTH.into_iter().flat_map(|family| [sources(family), itself(family)]));
    for network in networks {
        sets.extend([ports_of(network), senders(network)]);
        sets.extend(Family::BOTH.map(|family| workloads(family, network)));
    }
    sets.retain(|set| set.table == table);
    sets
}

/// The host veths whose `elements` in the bridge table are all that their network's policy needs now.
/// Any other veth that stayed in [`ports`] would have all its frames dropped.
pub fn served<'a>(policies: &Policies, elements: &'a [Element]) -> HashSet<&'a str> {
    let owners = |set: Set| elements.iter().filter(move |element| element.set == set).map(Element::owner);
    let with_addresses: HashSet<&str> = owners(nd_macs()).collect();
    let mut served = HashSet::new();
    for (network, policy) in policies.active() {
        let is_whole = |veth: &&str| !policy.spec.guards_addresses() || with_addresses.contains(veth);
        served.extend(owners(ports_of(network)).filter(is_whole));
    }
    served
}

/// An attachment that a policy applies to.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub record: &'a Record,
    pub link: &'a Link,
    pub policy: &'a Policy,
}

impl<'a> Member<'a> {
    /// An attachment with `vlanTrunk` is no member: ADD refuses a trunk on a guarded network, and an
    /// attachment from before the guard would lose its tagged traffic. Nor is an attachment whose
    /// rebuilt record lacks the MAC.
    pub fn of(record: &'a Record, policies: &'a Policies) -> Option<Self> {
        let policy = policies.networks.get(record.key.network()).filter(|policy| policy.spec.is_on())?;
        let link = record.link.as_ref()?;
        (link.spec.vlan_trunk.is_empty() && link.mac != Mac::default()).then_some(Self {
            record,
            link,
            policy,
        })
    }

    pub fn needs_bridge_netfilter(self) -> bool {
        self.policy.spec.denies_across_bridge(self.link)
    }

    pub fn elements(self) -> Vec<Element> {
        let Self { record, link, policy: Policy { spec, .. } } = self;
        let (network, comment) =
            (record.key.network(), comment(&format!("{} {}", link.veth, record.key.id())));
        let mut elements = Vec::new();
        let mut add = |set: Set, key: &[Value]| elements.push(Element::new(set, key, &comment));
        let (veth, mac) = (Value::Interface(&link.veth), Value::Mac(link.mac.0));
        let leased: Vec<IpAddr> = record.addresses().iter().map(|address| address.ip()).collect();

        add(ports(), &[veth]);
        add(ports_of(network), &[veth]);
        add(macs(), &[veth, mac]);
        if spec.guards_addresses() {
            add(nd_macs(), &[veth, mac]);
            for address in leased.iter().copied().chain([link.mac.link_local().into()]) {
                add(sources(Family::of(address)), &[veth, mac, Value::Address(address)]);
                if address.is_ipv6() {
                    add(nd_targets(), &[veth, Value::Address(address)]);
                }
            }
        }
        if spec.limits_egress() {
            add(senders(network), &[Value::Interface(&link.spec.bridge), mac]);
            if link.spec.vlan.is_some() {
                add(senders(network), &[Value::Interface(&link.spec.gateway_interface()), mac]);
            }
            for address in leased {
                add(itself(Family::of(address)), &[mac, Value::Address(address)]);
                if spec.egress().iter().any(|rule| rule.target == Target::Network) {
                    add(workloads(Family::of(address), network), &[Value::Address(address)]);
                }
            }
        }
        elements
    }
}
