//! Why Nomad's placements on this node fail. Nomad books ports by address, whatever the protocol,
//! and one clash among the allocs that it has makes it reject every plan for the node.

use super::nomad::{Alloc, Client, Port};
use super::{Finding, is_nearly_full};
use crate::model::{PortList, Socket, listed};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

const REJECTED: &str = "so placements here fail with \"reserved port collision\" or max-plan-attempts";
const NODE_LIST: &str = "the client's reserved_ports";
/// Naming a listener's process means a search of /proc.
const NAMED_LISTENERS: usize = 5;

fn list_of(ports: impl IntoIterator<Item = u16>) -> PortList {
    PortList::merged(ports.into_iter().map(|port| port..=port))
}

fn each(list: &PortList) -> impl Iterator<Item = u16> {
    list.0.iter().cloned().flatten()
}

impl Client {
    /// The lists of reserved ports that apply to `address`, each with its name.
    fn lists_on(&self, address: IpAddr) -> Vec<(String, &PortList)> {
        let networks = self.host_networks.iter().filter(|(_, network)| network.addresses.contains(&address));
        let lists = networks.map(|(name, network)| {
            (format!("the reserved_ports of host_network {name:?}"), &network.reserved)
        });
        [(NODE_LIST.into(), &self.reserved)].into_iter().chain(lists).collect()
    }

    fn addresses(&self) -> BTreeSet<IpAddr> {
        self.host_networks.values().flat_map(|network| network.addresses.iter().copied()).collect()
    }

    fn ports(&self) -> impl Iterator<Item = (&Alloc, &Port)> {
        self.allocs.iter().flat_map(|alloc| alloc.ports.iter().map(move |port| (alloc, port)))
    }
}

pub fn reserved_and_held(client: &Client) -> Vec<Finding> {
    let finding = |(alloc, port): (&Alloc, &Port)| {
        let Port { number, address, .. } = port;
        let (list, _) = client.lists_on(*address).into_iter().find(|(_, list)| list.contains(*number))?;
        let cause =
            format!("{} holds port {number} on {address}, which is in {list}, {REJECTED}", alloc.describe());
        let remedy = format!(
            "run `nomad alloc stop {}`, or take {number} off the list and restart the client",
            alloc.id
        );
        Some(Finding::problem(&alloc.id, cause, remedy))
    };
    client.ports().filter(|(_, port)| !port.is_shared).filter_map(finding).collect()
}

pub fn held_twice(client: &Client) -> Vec<Finding> {
    let mut holders: BTreeMap<(IpAddr, u16), BTreeMap<&str, &Alloc>> = BTreeMap::new();
    for (alloc, port) in client.ports().filter(|(_, port)| !port.is_shared) {
        holders.entry((port.address, port.number)).or_default().insert(&alloc.id, alloc);
    }
    let finding = |((address, number), allocs): ((IpAddr, u16), BTreeMap<&str, &Alloc>)| {
        let names = listed(allocs.values().map(|alloc| alloc.describe()));
        let cause = format!("{names} each hold port {number} on {address}, {REJECTED}");
        Finding::problem(number, cause, "stop all but one of them with `nomad alloc stop ID`")
    };
    holders.into_iter().filter(|(_, allocs)| allocs.len() > 1).map(finding).collect()
}

/// Lists that overlap each other or the dynamic range. A port in `listened_on` is rightly reserved.
pub fn overlapping_lists(client: &Client, listened_on: &BTreeSet<u16>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for address in client.addresses() {
        let lists = client.lists_on(address);
        for (at, (name, list)) in lists.iter().enumerate() {
            for (other_name, other) in lists.iter().skip(at + 1) {
                let both = list_of(each(list).filter(|port| other.contains(*port)));
                let cause = format!(
                    "{name} and {other_name} both hold {both}; servers before Nomad 1.3.2 take that for a \
                     collision, and place nothing here"
                );
                let finding =
                    Finding::warning(&both, cause, "keep each port in one list, and restart the client");
                findings.extend((!both.0.is_empty()).then_some(finding));
            }
        }
        let merged = PortList::merged(lists.iter().flat_map(|(_, list)| list.0.clone()));
        findings.extend(narrowed_range(client, &merged, listened_on));
    }
    // Most addresses have the same lists.
    let mut seen = BTreeSet::new();
    findings.retain(|finding| seen.insert(finding.cause.clone()));
    findings
}

fn narrowed_range(client: &Client, reserved: &PortList, listened_on: &BTreeSet<u16>) -> Option<Finding> {
    let taken: Vec<u16> = each(reserved).filter(|port| client.dynamic.contains(port)).collect();
    if taken.iter().all(|port| listened_on.contains(port)) {
        return None;
    }
    let (range, size) = (PortList(vec![client.dynamic.clone()]), client.dynamic.len());
    let (left, is_tight) =
        (size.saturating_sub(taken.len()), is_nearly_full(taken.len() as u128, size as u128));
    let taken = list_of(taken);
    let cause = format!(
        "the reserved ports {taken} are in the dynamic range {range}, and leave {left} of its {size}"
    );
    let remedy = "reserved_ports lists what Nomad must not use; shorten it, or move min_dynamic_port and \
                  max_dynamic_port, and restart the client";
    Some(Finding::problem(taken, cause, remedy).only_a_warning_if(!is_tight))
}

/// `listeners` are the host's sockets, each with its inode, from which `owner` names the process.
pub fn dynamic_listeners(
    client: &Client,
    listeners: &[(Socket, u32)],
    owner: impl Fn(u32) -> String,
) -> Option<Finding> {
    // An alloc on the host's network listens on its own ports.
    let assigned: BTreeSet<u16> = client.ports().map(|(_, port)| port.number).collect();
    let is_exposed = |Socket { host_ip, host_port, .. }: &Socket| {
        client.dynamic.contains(host_port)
            && !assigned.contains(host_port)
            && !client.lists_on(*host_ip).iter().any(|(_, list)| list.contains(*host_port))
    };
    let exposed = listeners.iter().filter(|(socket, _)| is_exposed(socket));
    let exposed: BTreeMap<u16, u32> = exposed.map(|(socket, inode)| (socket.host_port, *inode)).collect();
    if exposed.is_empty() {
        return None;
    }
    let named =
        exposed.iter().take(NAMED_LISTENERS).map(|(port, inode)| format!("{} on {port}", owner(*inode)));
    let cause = format!(
        "Nomad may give an alloc the dynamic ports {}, on which host processes listen: {}",
        list_of(exposed.keys().copied()),
        listed(named)
    );
    let all = list_of(each(&client.reserved).chain(exposed.into_keys()));
    let remedy = format!("put `reserved_ports = \"{all}\"` in the client's `reserved` block, and restart it");
    Some(Finding::problem("reserved_ports", cause, remedy))
}
