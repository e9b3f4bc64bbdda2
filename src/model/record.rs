//! The attachment record: all that teardown and repair need. Its JSON is a stored format, so
//! fields may only be added, with a default.

use super::{
    Assigned, Binding, Dns, ForwardSpec, IngressPolicy, Key, LinkSpec, Mac, PoolSpec, PortSpec, Route, Socket,
};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub key: Key,
    pub boot: String,
    /// Milliseconds since 1970.
    pub created: u64,
    pub host: HostId,
    /// Absent when the runtime named no real namespace, as IPAM callers may.
    pub sandbox: Option<SandboxId>,
    #[serde(default)]
    pub labels: Labels,
    /// Read this and `recovered` through [`Record::origin`].
    #[serde(default)]
    pub from_reference: bool,
    #[serde(default)]
    pub recovered: bool,
    pub lease: Option<Lease>,
    pub link: Option<Link>,
    pub ports: Option<Ports>,
    pub forwarding: Option<Forwarding>,
}

/// How an attachment came by its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// allocnet's ADD wrote it.
    Own,
    /// The reference plugins made the attachment and are still in charge of all of it.
    Imported,
    /// The reference plugins made the attachment, and allocnet is in charge of some of it by now.
    TakenOver,
    /// The record was lost and rebuilt from the kernel. It is incomplete until the next ADD or CHECK.
    Rebuilt,
}

impl Origin {
    /// Whether rules of the reference plugins may remain.
    pub fn is_from_reference(self) -> bool {
        matches!(self, Self::Imported | Self::TakenOver)
    }
}

/// The namespaces of the process that wrote a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostId {
    pub net_cookie: u64,
    pub net_inode: u64,
    pub pid_inode: u64,
    pub mount_inode: u64,
}

/// A network namespace. Its inode number is reused after its death; its cookie is not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxId {
    pub path: PathBuf,
    pub cookie: u64,
    pub inode: u64,
    /// Device and inode of the path's folder, which tell a removed path from a hidden one.
    pub folder: Option<(u64, u64)>,
}

/// What Nomad says about the alloc. Outside text: escape it before printing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Labels {
    pub namespace: Option<String>,
    pub job: Option<String>,
    pub group: Option<String>,
    pub region: Option<String>,
}

/// Addresses from allocnet's own IPAM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub addresses: Vec<Assigned>,
    pub data_dir: PathBuf,
    /// Empty if the record was rebuilt while its veth was on no bridge.
    pub scope: String,
    /// Each claim file's modification time in milliseconds. A claim with the same owner and
    /// another time was written by the reference plugin for a later attachment.
    pub stamps: BTreeMap<IpAddr, u64>,
    /// The reference plugin is still in charge: allocnet only respects this section.
    #[serde(default)]
    pub passive: bool,
}

impl Lease {
    /// Nothing if `claimed` is empty. Each address comes with the modification time of its claim.
    pub fn new(
        data_dir: &Path,
        scope: &str,
        claimed: impl IntoIterator<Item = (Assigned, u64)>,
    ) -> Option<Self> {
        let claimed = claimed.into_iter().map(|(assigned, stamp)| (assigned, (assigned.ip(), stamp)));
        let (addresses, stamps): (Vec<Assigned>, _) = claimed.unzip();
        let (data_dir, scope) = (data_dir.into(), scope.into());
        (!addresses.is_empty()).then_some(Self { addresses, data_dir, scope, stamps, passive: false })
    }

    /// Whether `spec` could have given this lease.
    pub fn fits(&self, spec: &PoolSpec) -> bool {
        let mut pairs = spec.sets.iter().zip(&self.addresses);
        (&self.scope, self.addresses.len()) == (&spec.scope, spec.sets.len())
            && pairs.all(|(set, assigned)| set.assign(assigned.ip()) == Some(*assigned))
    }

    /// Makes an imported or rebuilt lease allocnet's own, with the prefixes and gateways that only
    /// the config knows.
    pub fn take_over(&mut self, spec: &PoolSpec) {
        self.passive = false;
        if self.scope.is_empty() {
            self.scope.clone_from(&spec.scope);
        }
        for assigned in self.addresses.iter_mut().filter(|assigned| assigned.gateway.is_none()) {
            *assigned = spec.sets.iter().find_map(|set| set.assign(assigned.ip())).unwrap_or(*assigned);
        }
        self.addresses.sort_by_key(|assigned| spec.sets.iter().position(|set| set.contains(assigned.ip())));
    }
}

/// A foreign IPAM plugin, and what it takes to call it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delegate {
    pub plugin: String,
    pub search_path: String,
    pub args: String,
    pub config: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub spec: LinkSpec,
    pub veth: String,
    /// Set where the veth has a name of the reference plugin's, which is too short to trust alone.
    pub veth_index: Option<u32>,
    pub mac: Mac,
    pub addresses: Vec<Assigned>,
    pub routes: Vec<Route>,
    pub dns: Dns,
    pub delegate: Option<Delegate>,
    /// See [`Lease::passive`].
    pub passive: bool,
}

impl Link {
    pub fn gateways(&self) -> Vec<IpNetwork> {
        let addresses = self.addresses.iter().filter(|_| self.spec.is_gateway);
        addresses.filter_map(Assigned::gateway_address).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ports {
    pub spec: PortSpec,
    /// The sandbox's first address of each family.
    pub targets: Vec<IpNetwork>,
    pub bindings: Vec<Binding>,
    /// The last bindings of ports for which `publishOn` matches no address now. They keep their place in line.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dormant: Vec<Binding>,
    /// The sockets that Docker had published first. Their mappings get only what Docker's rules leave.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub behind_docker: BTreeSet<Socket>,
    pub localnet: Option<Localnet>,
    /// See [`Lease::passive`].
    pub passive: bool,
}

/// The host interface that has `route_localnet` on for the sake of mappings on 127.0.0.1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Localnet {
    pub interface: String,
    /// It serves this attachment alone, as ptp's veth does.
    pub private: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forwarding {
    pub spec: ForwardSpec,
    pub addresses: Vec<IpNetwork>,
    pub bridge: Option<String>,
}

/// A choice among a record's sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sections {
    pub lease: bool,
    pub link: bool,
    pub ports: bool,
    pub forwarding: bool,
}

impl Sections {
    pub const NONE: Self = Self { lease: false, link: false, ports: false, forwarding: false };
    pub const ALL: Self = Self { lease: true, link: true, ports: true, forwarding: true };
    pub const PORTS: Self = Self { ports: true, ..Self::NONE };

    pub fn minus(self, other: Self) -> Self {
        Self {
            lease: self.lease && !other.lease,
            link: self.link && !other.link,
            ports: self.ports && !other.ports,
            forwarding: self.forwarding && !other.forwarding,
        }
    }
}

impl Record {
    pub fn origin(&self) -> Origin {
        match (self.recovered, self.from_reference) {
            (true, _) => Origin::Rebuilt,
            (false, false) => Origin::Own,
            _ if self.is_own_attachment() || self.active_ports().is_some() || self.forwarding.is_some() => {
                Origin::TakenOver
            }
            _ => Origin::Imported,
        }
    }

    pub fn sections(&self) -> Sections {
        Sections {
            lease: self.lease.is_some(),
            link: self.link.is_some(),
            ports: self.ports.is_some(),
            forwarding: self.forwarding.is_some(),
        }
    }

    pub fn without(&self, sections: Sections) -> Self {
        let mut rest = self.clone();
        rest.lease.take_if(|_| sections.lease);
        rest.link.take_if(|_| sections.link);
        rest.ports.take_if(|_| sections.ports);
        rest.forwarding.take_if(|_| sections.forwarding);
        rest
    }

    /// The addresses that this attachment owns, and the scope in which they are unique.
    pub fn owned(&self) -> Option<(&str, &[Assigned])> {
        match (&self.lease, &self.link) {
            (Some(lease), _) => Some((&lease.scope, &lease.addresses)),
            (None, Some(link)) => Some((&link.spec.bridge, &link.addresses)),
            (None, None) => None,
        }
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        self.owned().is_some_and(|(_, owned)| owned.iter().any(|assigned| assigned.ip() == address))
    }

    /// An address that `pool` requests and this attachment does not have.
    pub fn unmet_request(&self, pool: &PoolSpec) -> Option<IpAddr> {
        pool.requested.iter().copied().find(|address| !self.owns(*address))
    }

    /// The sandbox's addresses, as far as any section knows them.
    pub fn addresses(&self) -> Vec<IpNetwork> {
        match (self.owned(), &self.forwarding, &self.ports) {
            (Some((_, owned)), ..) => owned.iter().map(|assigned| assigned.address).collect(),
            (None, Some(forwarding), _) => forwarding.addresses.clone(),
            (None, None, Some(ports)) => ports.targets.clone(),
            (None, None, None) => Vec::new(),
        }
    }

    pub fn bindings(&self) -> &[Binding] {
        self.ports.as_ref().map_or(&[], |ports| &ports.bindings)
    }

    /// The lease, unless the reference plugin is still in charge of it.
    pub fn active_lease(&self) -> Option<&Lease> {
        self.lease.as_ref().filter(|lease| !lease.passive)
    }

    /// The link, unless the reference plugin is still in charge of it.
    pub fn active_link(&self) -> Option<&Link> {
        self.link.as_ref().filter(|link| !link.passive)
    }

    /// Whether the veth can be put back where it was. A rebuilt record knows no VLAN, and only a gateway
    /// on the bridge itself shows that the link had no VLAN.
    pub fn knows_its_bridge(&self) -> bool {
        self.active_link().is_some_and(|link| self.origin() != Origin::Rebuilt || link.spec.is_gateway)
    }

    /// Whether allocnet itself gave the addresses or made the interface.
    pub fn is_own_attachment(&self) -> bool {
        self.active_link().is_some() || self.active_lease().is_some()
    }

    /// Whether the reference plugins may have rules for the attachment.
    pub fn may_have_leftovers(&self) -> bool {
        self.origin().is_from_reference() || self.active_link().is_none()
    }

    pub fn active_ports(&self) -> Option<&Ports> {
        self.ports.as_ref().filter(|ports| !ports.passive)
    }

    /// Whether the bridge port is cut off from its neighbours.
    pub fn is_isolated(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.spec.port_isolation)
            || self.forwarding.as_ref().is_some_and(|f| f.spec.ingress == IngressPolicy::Isolated)
    }

    /// How a message names this attachment.
    pub fn describe(&self) -> String {
        let (id, network) = (self.key.id(), self.key.network());
        match &self.labels.job {
            Some(job) => format!("{id} (job {job:?}, network {network})"),
            None => format!("{id} (network {network})"),
        }
    }
}
