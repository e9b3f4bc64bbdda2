//! What other firewalls must let through, and what they must stop letting through.
//!
//! Each address is opened by itself. That takes a run of `iptables` or `firewall-cmd` in ADD and
//! DEL, so a subnet in which only sandboxes live is opened once, behind its bridge.

use super::Opening;
use crate::model::{ForwardSpec, Key, Origin, Range, RangeSet, Record, is_own_veth, subnet_of};
use ipnetwork::IpNetwork;
use std::collections::BTreeSet;
use std::net::IpAddr;

/// One address that an attachment wants forwarded.
#[derive(Clone, Debug)]
pub struct Need {
    pub key: Key,
    pub address: IpNetwork,
    pub spec: ForwardSpec,
    /// The narrowest opening that serves it.
    pub own: Opening,
    /// The opening of its whole subnet, if its bridge routes that subnet.
    pub shared: Option<Opening>,
}

impl Need {
    pub fn of(record: &Record) -> Vec<Self> {
        let Some(section) = &record.forwarding else { return Vec::new() };
        // In a VLAN, routed and bridged packets arrive on different interfaces.
        let link = record.link.as_ref().filter(|link| {
            record.lease.is_some() && (link.spec.is_gateway || link.passive) && !link.spec.uses_vlans()
        });
        let need = |address: &IpNetwork| {
            let mut cluster_subnets = record.link.iter().flat_map(|link| &link.spec.cluster_subnets);
            let cluster_subnet = cluster_subnets.find(|subnet| subnet.contains(address.ip())).copied();
            let shared = link.and_then(|link| Opening::behind(&link.spec.bridge, subnet_of(*address)));
            Self {
                key: record.key.clone(),
                address: *address,
                spec: section.spec.clone(),
                own: Opening { cluster_subnet, ..Opening::of_address(address.ip()) },
                shared: shared.map(|shared| Opening { cluster_subnet, ..shared }),
            }
        };
        section.addresses.iter().map(need).collect()
    }

    pub fn is_met(&self, has: impl Fn(&Opening) -> bool) -> bool {
        self.shared.as_ref().is_some_and(&has) || has(&self.own)
    }
}

/// Whether the pool may hand out every address of the subnet.
pub fn spans(sets: &[RangeSet], subnet: IpNetwork) -> bool {
    let Ok(whole) = Range::new(subnet, None, None, None) else { return false };
    let mut ranges = sets.iter().flat_map(|set| &set.0);
    ranges.any(|range| range.subnet == subnet && range.start <= whole.start && range.end >= whole.end)
}

/// Whether allocnet or the reference plugin gives its veths such a name.
pub fn is_sandbox_port(name: &str) -> bool {
    let is_random = |digits: &str| digits.len() == 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_own_veth(name) || name.strip_prefix("veth").is_some_and(is_random)
}

/// What all of a host's attachments ask of other firewalls.
#[derive(Debug, Default)]
pub struct Demand {
    pub needs: Vec<Need>,
    /// The shared openings behind which only sandboxes live.
    pub exclusive: BTreeSet<Opening>,
    leased: BTreeSet<IpAddr>,
    forwarded: BTreeSet<IpAddr>,
    /// The addresses of rebuilt records, which do not say whether they are forwarded.
    doubtful: BTreeSet<IpAddr>,
    /// No record was unreadable.
    pub all_known: bool,
}

fn any_in(addresses: &BTreeSet<IpAddr>, network: IpNetwork) -> bool {
    addresses.range(network.network()..).next().is_some_and(|first| network.contains(*first))
}

impl Demand {
    /// `all_known` says that no record was unreadable.
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record>, all_known: bool) -> Self {
        let mut demand = Self { all_known, ..Self::default() };
        for record in records {
            let addresses = || record.addresses().into_iter().map(|address| address.ip());
            demand.leased.extend(addresses());
            if record.origin() == Origin::Rebuilt {
                demand.doubtful.extend(addresses());
            }
            demand.needs.extend(Need::of(record));
        }
        demand.forwarded = demand.needs.iter().map(|need| need.address.ip()).collect();
        demand
    }

    /// The opening that `need` should have.
    pub fn opening(&self, need: &Need) -> Opening {
        let shared = need.shared.as_ref().filter(|shared| self.exclusive.contains(shared));
        shared.unwrap_or(&need.own).clone()
    }

    pub fn is_leased(&self, network: IpNetwork) -> bool {
        any_in(&self.leased, network) || any_in(&self.forwarded, network)
    }

    /// Whether an opening of `network` that no need asks for may go: either other openings serve
    /// the attachments in it, or it has none and the caller found it `unused`.
    pub fn may_close(&self, network: IpNetwork, unused: &BTreeSet<IpNetwork>) -> bool {
        match self.is_leased(network) {
            true => self.all_known && any_in(&self.forwarded, network) && !any_in(&self.doubtful, network),
            false => unused.contains(&network),
        }
    }
}
