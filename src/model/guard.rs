//! What a network's workloads may send: the keys `addressGuard`, `guardAllow` and `egress`.
//! These types are stored, so fields may only be added, with a default.

use super::{Link, PortList, Protocol, Record, subnet_of};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// Where a connection goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Cidr(IpNetwork),
    /// Any of this node's own addresses.
    Host,
    /// The other workloads of the same network or cluster pool.
    Network,
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EgressProtocol {
    Transport(Protocol),
    /// ICMP in IPv4, and ICMPv6 in IPv6.
    Icmp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EgressRule {
    pub allow: bool,
    pub target: Target,
    pub protocol: Option<EgressProtocol>,
    /// Without a protocol, these are ports of TCP, UDP and SCTP alike.
    pub ports: Option<PortList>,
}

impl EgressRule {
    /// Whether this rule matches every connection that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        let target = match (self.target, other.target) {
            (Target::Any, _) => true,
            (Target::Cidr(wide), Target::Cidr(narrow)) => encloses(wide, narrow),
            (own, theirs) => own == theirs,
        };
        let ports = match (&self.ports, &other.ports) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(own), Some(theirs)) => PortList::merged(own.0.iter().chain(&theirs.0).cloned()) == *own,
        };
        target && ports && (self.protocol.is_none() || self.protocol == other.protocol)
    }
}

impl fmt::Display for EgressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.allow { "allow " } else { "deny " })?;
        match self.target {
            Target::Cidr(cidr) => write!(f, "{cidr}")?,
            Target::Host => f.write_str("host")?,
            Target::Network => f.write_str("network")?,
            Target::Any => f.write_str("any")?,
        }
        match self.protocol {
            Some(EgressProtocol::Transport(protocol)) => write!(f, " {}", protocol.name())?,
            Some(EgressProtocol::Icmp) => f.write_str(" icmp")?,
            None => {}
        }
        self.ports.iter().try_for_each(|ports| write!(f, " ports {ports}"))
    }
}

/// Whether every address of `narrow` lies in `wide`.
pub fn encloses(wide: IpNetwork, narrow: IpNetwork) -> bool {
    wide.prefix() <= narrow.prefix() && wide.contains(narrow.ip())
}

/// `addressGuard`, `guardAllow` and `egress`, as a network's config or the settings file has them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct GuardKeys {
    pub address_guard: Option<bool>,
    pub allow: Option<Vec<IpNetwork>>,
    pub egress: Option<Vec<EgressRule>>,
}

/// A network's keys from both files. They are kept apart because gc reads only the settings file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct GuardSpec {
    /// From the network's config.
    pub configured: GuardKeys,
    /// From the settings file. Each key there replaces the configured one.
    pub overrides: GuardKeys,
}

impl GuardSpec {
    pub fn guards_addresses(&self) -> bool {
        self.overrides.address_guard.or(self.configured.address_guard).unwrap_or(false)
    }

    pub fn allowed_sources(&self) -> &[IpNetwork] {
        self.overrides.allow.as_deref().or(self.configured.allow.as_deref()).unwrap_or_default()
    }

    pub fn egress(&self) -> &[EgressRule] {
        self.overrides.egress.as_deref().or(self.configured.egress.as_deref()).unwrap_or_default()
    }

    /// Whether any connection is denied. A list that only allows needs no rules.
    pub fn limits_egress(&self) -> bool {
        self.egress().iter().any(|rule| !rule.allow)
    }

    pub fn is_on(&self) -> bool {
        self.guards_addresses() || self.limits_egress()
    }

    /// Whether no key is set to anything but its default, so that there is nothing to remember.
    pub fn is_blank(&self) -> bool {
        let is_default = |keys: &GuardKeys| {
            keys.address_guard != Some(true)
                && keys.allow.as_ref().is_none_or(Vec::is_empty)
                && keys.egress.as_ref().is_none_or(Vec::is_empty)
        };
        is_default(&self.configured) && is_default(&self.overrides)
    }

    /// Whether a connection of `link` that crosses the bridge without being routed may be denied.
    /// Only br_netfilter shows such a connection to the egress rules.
    pub fn denies_across_bridge(&self, link: &Link) -> bool {
        let is_on_link = |cidr: IpNetwork| {
            let overlaps = |other: IpNetwork| encloses(cidr, other) || encloses(other, cidr);
            // Behind a gateway elsewhere, every destination is reached across the bridge.
            !link.spec.is_gateway
                || link.addresses.iter().any(|assigned| overlaps(subnet_of(assigned.address)))
                || link_scopes().any(overlaps)
        };
        self.egress().iter().filter(|rule| !rule.allow).any(|rule| match rule.target {
            Target::Cidr(cidr) => is_on_link(cidr),
            Target::Host => false,
            Target::Network | Target::Any => true,
        })
    }
}

/// The multicast and link-local ranges, by which a workload reaches neighbours at other addresses
/// than those that they leased.
pub fn link_scopes() -> impl Iterator<Item = IpNetwork> {
    ["224.0.0.0/4", "ff00::/8", "fe80::/10"].into_iter().filter_map(|cidr| cidr.parse().ok())
}

/// One network's keys, and the address ranges that its rules depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub spec: GuardSpec,
    /// The subnets that the network has had in this boot, if it has `guardAllow`.
    pub subnets: BTreeSet<IpNetwork>,
    /// The subnets of its cluster pool.
    pub cluster_subnets: BTreeSet<IpNetwork>,
}

impl Policy {
    /// The CIDRs of `guardAllow` that a workload may also name as its own in ARP and neighbour
    /// discovery. A CIDR such as 0.0.0.0/0 is meant for routing, and must not let the workload claim
    /// its neighbours' addresses.
    pub fn claimable(&self) -> impl Iterator<Item = IpNetwork> {
        let is_wider = |cidr: IpNetwork| {
            cidr.prefix() == 0 || self.subnets.iter().any(|subnet| cidr != *subnet && encloses(cidr, *subnet))
        };
        self.spec.allowed_sources().iter().copied().filter(move |cidr| !is_wider(*cidr))
    }
}

/// All that is in force on a node in one boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policies {
    pub boot: String,
    pub networks: BTreeMap<String, Policy>,
    /// The bridges on which allocnet turned br_netfilter on, and so may turn it off again.
    pub bridges: BTreeSet<String>,
}

impl Policies {
    /// Takes in the ranges of one attachment. Returns whether any was new.
    pub fn learn(&mut self, record: &Record) -> bool {
        let Some((policy, link)) = self.networks.get_mut(record.key.network()).zip(record.link.as_ref())
        else {
            return false;
        };
        let known = policy.subnets.len() + policy.cluster_subnets.len();
        if !policy.spec.allowed_sources().is_empty() {
            policy.subnets.extend(link.addresses.iter().map(|assigned| subnet_of(assigned.address)));
        }
        policy.cluster_subnets.extend(&link.spec.cluster_subnets);
        policy.subnets.len() + policy.cluster_subnets.len() > known
    }

    /// The networks that need rules.
    pub fn active(&self) -> impl Iterator<Item = (&str, &Policy)> {
        let networks = self.networks.iter().map(|(name, policy)| (name.as_str(), policy));
        networks.filter(|(_, policy)| policy.spec.is_on())
    }
}
