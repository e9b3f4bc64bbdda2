//! A LAN pool's definition and its claims. Nothing here does I/O.

use super::Unreadable;
use super::reserved::check_unreserved;
use crate::model::{Family, Key, Range, RangeSet, listed};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    /// At most one of each family, IPv4 first. An attachment gets an address of each.
    pub subnets: Vec<Subnet>,
    pub sticky: bool,
    /// Milliseconds since 1970.
    pub created: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    pub range: Range,
    /// The operator named the gateway. Otherwise it is the subnet's first address, as for host-local.
    pub has_gateway: bool,
}

impl Subnet {
    pub fn new(
        subnet: IpNetwork,
        bounds: Option<(IpAddr, IpAddr)>,
        gateway: Option<IpAddr>,
    ) -> Result<Self, String> {
        let (start, end) = bounds.unzip();
        let range = Range::new(subnet, start, end, gateway).map_err(|(key, problem)| match (key, bounds) {
            ("rangeStart" | "rangeEnd", Some((start, end))) => {
                format!("the range {start}-{end} must lie within {subnet}, lowest address first; correct --range")
            }
            _ => problem,
        })?;
        check_unreserved(subnet)?;
        let whole = Range::new(subnet, None, None, None).map_err(|(_, problem)| problem)?;
        if let Some(edge) = [range.start, range.end].into_iter().find(|bound| !whole.contains(*bound)) {
            return Err(format!("no host of {subnet} can have {edge}; leave it out of --range"));
        }
        let is_link_local = matches!(range.gateway, IpAddr::V6(v6) if v6.is_unicast_link_local());
        if !whole.contains(range.gateway) && !is_link_local {
            return Err(format!("the gateway {} is no host of {subnet}; correct --gateway", range.gateway));
        }
        let subnet = Self { range, has_gateway: gateway.is_some() };
        match subnet.set().capacity() {
            0 => Err(format!("the range has only the gateway {}; widen --range", range.gateway)),
            _ => Ok(subnet),
        }
    }

    pub fn set(&self) -> RangeSet {
        RangeSet(vec![self.range])
    }

    pub fn family(&self) -> Family {
        Family::of(self.range.start)
    }
}

impl Definition {
    pub fn check(&self) -> Result<(), String> {
        let families: Vec<Family> = self.subnets.iter().map(Subnet::family).collect();
        if !matches!(families[..], [_] | [Family::V4, Family::V6]) {
            return Err("a LAN pool has one IPv4 subnet, one IPv6 subnet, or one of each".into());
        }
        self.subnets.iter().try_for_each(|Subnet { range, .. }| {
            Subnet::new(range.subnet, Some((range.start, range.end)), Some(range.gateway)).map(drop)
        })
    }

    pub fn describe_ranges(&self) -> String {
        listed(self.subnets.iter().map(Subnet::set))
    }
}

/// What a sticky address belongs to. It is from Nomad's API, never from a call's arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub namespace: String,
    pub job: String,
    pub group: String,
    /// The alloc's index. For a system job, whose index is always 0, the node's ID.
    pub place: String,
    pub interface: String,
}

impl Name {
    pub fn is_of_job(&self, other: &Self) -> bool {
        (&self.namespace, &self.job) == (&other.namespace, &other.job)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}.{}[{}]", self.namespace, self.job, self.group, self.place)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    /// The node's ID in Nomad.
    pub node: String,
    pub node_name: String,
    pub attachment: Key,
}

impl Holder {
    pub fn is(&self, node: &str, attachment: &Key) -> bool {
        self.node == node && self.attachment == *attachment
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// Higher than the replaced claim's generation, and at least the time in milliseconds since 1970.
    /// It tells a later claim from an earlier one that a restore of the servers brought back.
    pub generation: u64,
    /// `None` for a container that Nomad does not know.
    pub name: Option<Name>,
    /// `None` while a sticky address is only kept for its name.
    pub holder: Option<Holder>,
}

impl Claim {
    pub fn is_held_by(&self, node: &str, attachment: &Key) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.is(node, attachment))
    }

    /// Of two different claims on one address, exactly one outranks the other.
    pub fn outranks(&self, other: &Self) -> bool {
        (self.generation, &self.holder) > (other.generation, &other.holder)
    }
}

/// Whose it is, such as "held by alloc 1f0e… (default/dns.main[0]) on node one (77ab…)".
impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.holder, &self.name) {
            (Some(Holder { node, node_name, attachment }), Some(name)) => {
                write!(f, "held by alloc {} ({name}) on node {node_name} ({node})", attachment.id())
            }
            (Some(Holder { node, node_name, attachment }), None) => {
                write!(f, "held by container {} on node {node_name} ({node})", attachment.id())
            }
            (None, Some(name)) => write!(f, "kept for {name}"),
            (None, None) => f.write_str("kept for nobody"),
        }
    }
}

/// A claim as Nomad has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// The modify index, which a change must name.
    pub index: u64,
    pub claim: Result<Claim, Unreadable>,
}

pub type Claims = BTreeMap<IpAddr, Stored>;

/// The claims that an attachment has won, as its node remembers them.
pub type Note = BTreeMap<IpAddr, Claim>;

/// A compare-and-set on one address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub address: IpAddr,
    /// Zero stands for the absence of a claim.
    pub index: u64,
    /// `None` deletes the claim.
    pub claim: Option<Claim>,
}
