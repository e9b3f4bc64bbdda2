//! What a call asks for, whichever role it came in by.

use super::{
    Delegate, Dns, GuardSpec, Mac, Mapping, OnPortInUse, PortList, PublishOn, RangeSet, Route, Sections,
};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// A drop-in role fills in only its own parts; the native role all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub loopback: bool,
    pub ipam: Option<Ipam>,
    pub link: Option<LinkSpec>,
    /// The keys that hold for the whole network. Absent where the call cannot know them.
    pub guard: Option<GuardSpec>,
    pub ports: Option<PortSpec>,
    pub forwarding: Option<ForwardSpec>,
}

impl Spec {
    pub fn sections(&self) -> Sections {
        Sections {
            lease: self.ipam.is_some() || self.link.is_some(),
            link: self.link.is_some(),
            ports: self.ports.is_some(),
            forwarding: self.forwarding.is_some(),
        }
    }

    pub fn pool(&self) -> Option<&PoolSpec> {
        match &self.ipam {
            Some(Ipam::Pool(pool)) => Some(pool),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ipam {
    Pool(PoolSpec),
    Delegate(Delegate),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolSpec {
    pub sets: Vec<RangeSet>,
    /// The cluster pool of which the node's blocks become the `sets`.
    pub cluster_pool: Option<String>,
    /// A bridge key that the config sets, and that is refused if the cluster pool is a LAN pool.
    pub unfit_for_lan: Option<&'static str>,
    pub requested: Vec<IpAddr>,
    pub routes: Vec<Route>,
    pub resolv_conf: Option<PathBuf>,
    pub data_dir: PathBuf,
    /// Where an address must be unique: the bridge, or without one the network.
    pub scope: String,
    /// Where allocnet puts the pool's gateways, if it does.
    pub gateway_interface: Option<String>,
}

impl PoolSpec {
    /// The scope of a network without a bridge. No interface name holds ':', so it is no bridge's.
    pub fn scope_of_network(network: &str) -> String {
        format!("network:{network}")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mtu {
    #[default]
    Kernel,
    /// The MTU of the default route.
    Auto,
    Bytes(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkSpec {
    pub bridge: String,
    pub is_gateway: bool,
    pub is_default_gateway: bool,
    pub force_address: bool,
    pub ip_masq: bool,
    /// Destinations that `ip_masq` leaves alone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub no_masquerade: Vec<IpNetwork>,
    /// The whole subnets of the cluster pool that the link's addresses are from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cluster_subnets: Vec<IpNetwork>,
    pub mtu: Mtu,
    pub hairpin: bool,
    pub promiscuous: bool,
    pub vlan: Option<u16>,
    pub vlan_trunk: Vec<RangeInclusive<u16>>,
    pub preserve_default_vlan: bool,
    pub mac_spoof_check: bool,
    pub enable_dad: bool,
    pub port_isolation: bool,
    pub leave_down: bool,
    pub mac: Option<Mac>,
    pub dns: Option<Dns>,
}

impl LinkSpec {
    pub fn uses_vlans(&self) -> bool {
        self.vlan.is_some() || !self.vlan_trunk.is_empty()
    }

    /// The host interface that holds the gateway addresses.
    pub fn gateway_interface(&self) -> String {
        match self.vlan {
            Some(vlan) => format!("{}.{vlan}", self.bridge),
            None => self.bridge.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortSpec {
    pub mappings: Vec<Mapping>,
    pub snat: bool,
    pub masq_all: bool,
    pub publish_on: Vec<PublishOn>,
    pub reserved: PortList,
    pub on_port_in_use: OnPortInUse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IngressPolicy {
    #[default]
    Open,
    SameBridge,
    Isolated,
}

/// Which firewall a config asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FirewallBackend {
    /// The default, for records of releases that stored no back end.
    #[default]
    Iptables,
    /// firewalld if it runs.
    Auto,
    Firewalld,
}

impl FirewallBackend {
    fn is_iptables(&self) -> bool {
        *self == Self::Iptables
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForwardSpec {
    pub admin_chain: String,
    pub firewalld_zone: String,
    pub ingress: IngressPolicy,
    /// Write the iptables rules even where no filter table is in use yet.
    pub always: bool,
    #[serde(default, skip_serializing_if = "FirewallBackend::is_iptables")]
    pub backend: FirewallBackend,
}
