//! Where the leases differ from what Nomad believes.

use super::leases::Lease;
use super::{Finding, docker};
use crate::model::{PortList, Record, listed};
use crate::plan::stranded::has_pause_container;
use crate::plan::verdict::{Facts, NomadSays, SandboxFacts};
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

pub const DEFAULT_HOST_NETWORK: &str = "default";

/// This node as Nomad's scheduler sees it.
#[derive(Clone, Debug)]
pub struct Client {
    /// Nomad's version.
    pub version: String,
    /// The CNI plugins that the client found at its start, by name.
    pub plugin_versions: BTreeMap<String, String>,
    /// Reserved on every address.
    pub reserved: PortList,
    pub dynamic: RangeInclusive<u16>,
    pub host_networks: BTreeMap<String, HostNetwork>,
    /// The allocs that have not ended, and so hold their ports.
    pub allocs: Vec<Alloc>,
}

#[derive(Clone, Debug, Default)]
pub struct HostNetwork {
    pub cidr: Option<IpNetwork>,
    /// As the client found them at its start.
    pub addresses: BTreeSet<IpAddr>,
    pub reserved: PortList,
}

#[derive(Clone, Debug)]
pub struct Alloc {
    pub id: String,
    pub job: String,
    /// The alloc runs, and Nomad wants it to keep running.
    pub is_running: bool,
    /// `host`, `bridge`, `none` or `cni/NAME`.
    pub mode: String,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub label: String,
    pub address: IpAddr,
    pub number: u16,
    pub host_network: String,
    /// The job set `ignore_collision`.
    pub is_shared: bool,
}

impl Alloc {
    pub fn describe(&self) -> String {
        format!("alloc {} (job {:?})", self.id, self.job)
    }

    pub fn replace(&self) -> String {
        format!("run `nomad alloc stop {}`, so that Nomad places a new one", self.id)
    }
}

/// `networks` are those that have leases here. Other networks may use plugins that keep no leases.
pub fn without_lease(client: &Client, leases: &[Lease], networks: &BTreeSet<&str>) -> Vec<Finding> {
    let is_in_use = |lease: &&Lease| match lease.facts {
        Facts::Claim(claim) => claim.held || claim.blind.is_some(),
        _ => !lease.verdict.is_dead(),
    };
    let leased: HashSet<&str> = leases.iter().filter(is_in_use).map(|lease| lease.id).collect();
    let needs_lease = |alloc: &&Alloc| {
        alloc.mode == "bridge" || alloc.mode.strip_prefix("cni/").is_some_and(|name| networks.contains(name))
    };
    let cut_off = client.allocs.iter().filter(|alloc| alloc.is_running && !leased.contains(&*alloc.id));
    cut_off
        .filter(needs_lease)
        .map(|alloc| {
            let cause = format!(
                "{} runs in mode {} without a live lease, so it has no network",
                alloc.describe(),
                alloc.mode
            );
            Finding::problem(&alloc.id, cause, alloc.replace())
        })
        .collect()
}

/// Ports that are published elsewhere than Nomad assigned them.
pub fn misplaced_ports(client: &Client, living: &[&Record]) -> Vec<Finding> {
    let has_host_networks = client.host_networks.keys().any(|name| name != DEFAULT_HOST_NETWORK);
    let mut findings = Vec::new();
    for alloc in &client.allocs {
        let own = living.iter().filter(|record| record.key.id() == alloc.id);
        let sockets: Vec<_> =
            own.flat_map(|record| record.bindings()).map(|binding| binding.socket).collect();
        for port in &alloc.ports {
            let same_number = sockets.iter().filter(|socket| socket.host_port == port.number);
            let published: BTreeSet<IpAddr> = same_number.map(|socket| socket.host_ip).collect();
            let is_assigned = |address: &IpAddr| {
                alloc.ports.iter().any(|own| (own.number, own.address) == (port.number, *address))
            };
            let covers = |address: &IpAddr| {
                *address == port.address
                    || (address.is_unspecified() && address.is_ipv4() == port.address.is_ipv4())
            };
            let is_reachable = published.iter().any(covers);
            // Until a client has a host_network, Nomad itself asks for every address.
            let is_as_asked = !has_host_networks || published.iter().all(is_assigned);
            if published.is_empty() || (is_reachable && is_as_asked) {
                continue;
            }
            let cause = format!(
                "Nomad assigned port {} ({:?}) of {} to {}, but it is published on {}",
                port.number,
                port.label,
                alloc.describe(),
                port.address,
                listed(published.iter().map(name_address))
            );
            let remedy = format!("make publishOn agree with Nomad if it is set, and {}", alloc.replace());
            findings.push(Finding::problem(&alloc.id, cause, remedy));
        }
    }
    findings
}

fn name_address(address: &IpAddr) -> String {
    match address {
        _ if !address.is_unspecified() => address.to_string(),
        IpAddr::V4(_) => "every IPv4 address".into(),
        IpAddr::V6(_) => "every IPv6 address".into(),
    }
}

/// Assigned addresses that are not, or no longer, in the port's `host_network`. `local` are the
/// host's addresses now.
pub fn outside_host_network(client: &Client, local: &BTreeSet<IpAddr>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for alloc in &client.allocs {
        for Port { label, address, number, host_network: name, .. } in &alloc.ports {
            let fault = match client.host_networks.get(name) {
                None => format!("the client has no host_network {name:?}"),
                Some(HostNetwork { cidr: Some(cidr), .. }) if !cidr.contains(*address) => {
                    format!("its host_network {name:?} is {cidr}")
                }
                Some(HostNetwork { addresses, .. }) if !addresses.contains(address) => {
                    format!("its host_network {name:?} has [{}]", listed(addresses))
                }
                Some(_) if !local.contains(address) => "this host no longer has that address".into(),
                Some(_) => continue,
            };
            let cause =
                format!("port {number} ({label:?}) of {} is on {address}, but {fault}", alloc.describe());
            let remedy =
                format!("if the host's addresses changed, restart the Nomad client; {}", alloc.replace());
            findings.push(Finding::problem(&alloc.id, cause, remedy));
        }
    }
    findings
}

pub fn disowned(record: &Record, sandbox: &SandboxFacts, nomad: &NomadSays) -> Option<Finding> {
    let (id, name) = (record.key.id(), record.describe());
    let status = match nomad {
        NomadSays::Over { status, .. } => status,
        NomadSays::Inconclusive { status, why } => {
            let cause = format!("Nomad says {status} for {name}, but {why}, so its lease is kept");
            let remedy = format!("wait for the task; if it never ends, run `allocnet release --force {id}`");
            return Some(Finding::warning(id, cause, remedy));
        }
        NomadSays::NoAnswer { why } => {
            let cause = format!("nothing says whether {name} should run: {why}");
            let remedy = "see `nomad alloc status ID`, with a token that reads every namespace's jobs";
            return Some(Finding::warning(id, cause, remedy));
        }
        NomadSays::Active { .. } | NomadSays::NotAsked => return None,
    };
    let release = format!("`allocnet release --force {id}`");
    let (what, remedy) = match &sandbox.process {
        Some(process) if has_pause_container(record) => (
            format!("{process} runs in its sandbox"),
            format!("unless it is about to end, run {}", docker::remove_containers(id)),
        ),
        None if has_pause_container(record) => (
            "its pause container keeps its address and ports".into(),
            format!("run {}", docker::remove_containers(id)),
        ),
        Some(process) => (
            format!("{process} runs in its sandbox"),
            format!("unless it is about to end, run `kill {}` and then {release}", process.pid),
        ),
        None => (
            "its empty sandbox keeps its address and ports".into(),
            format!("run {release}; `allocnet daemon` frees these by itself"),
        ),
    };
    Some(Finding::problem(id, format!("Nomad says {status} for {name}, but {what}"), remedy))
}

pub fn stale_service(id: &str, why: &str) -> Finding {
    // A job names its services, so the ID goes into a command only if a shell leaves it alone.
    let is_one_word = id.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    let remedy = format!(
        "if nothing serves it, run `consul services deregister -id {}`; if it returns, restart the Nomad client",
        if is_one_word { id } else { "ID" }
    );
    Finding::problem(id, format!("Consul still has the service {id:?}, though {why}"), remedy)
}
