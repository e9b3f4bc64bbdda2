//! Faults of leases, and of the addresses and ports that they hold.

use super::{Finding, is_nearly_full};
use crate::model::{Record, Socket, listed};
use crate::plan::ports::{Claim, Claimants};
use crate::plan::verdict::{Facts, State, Verdict};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub const RUN_GC: &str = "run `allocnet gc`";
pub const REPLACE: &str = "for a Nomad alloc, `nomad alloc stop ID` starts a new one";

/// A record, an unreadable record or a bare claim, with its verdict.
#[derive(Clone, Debug)]
pub struct Lease<'a> {
    pub network: &'a str,
    /// Empty for a torn claim.
    pub id: &'a str,
    pub addresses: Vec<IpAddr>,
    pub record: Option<&'a Record>,
    pub facts: &'a Facts,
    pub verdict: &'a Verdict,
}

impl Lease<'_> {
    fn is_torn(&self) -> bool {
        self.id.is_empty() || matches!(self.facts, Facts::Torn { .. })
    }

    /// The argument that names this lease to `allocnet release`.
    fn handle(&self) -> String {
        if self.id.is_empty() { listed(&self.addresses) } else { self.id.into() }
    }

    fn finding(&self, state: &str, remedy: impl Into<String>) -> Finding {
        let owner = match self.record {
            Some(record) => record.describe(),
            None if self.id.is_empty() => format!("an unnamed owner (network {})", self.network),
            None => format!("{} (network {})", self.id, self.network),
        };
        let on = if self.addresses.is_empty() {
            String::new()
        } else {
            format!(" on {}", listed(&self.addresses))
        };
        let cause = format!("the lease of {owner}{on} {state}: {}", self.verdict.reason);
        Finding::problem(self.handle(), cause, remedy)
    }

    fn release_by_hand(&self) -> String {
        format!(
            "if its workload is gone, run `allocnet release {} --network {}`",
            self.handle(),
            self.network
        )
    }
}

pub fn stale(leases: &[Lease]) -> Vec<Finding> {
    let dead = leases.iter().filter(|lease| lease.verdict.is_dead() && !lease.is_torn());
    dead.map(|lease| lease.finding("is dead", RUN_GC)).collect()
}

pub fn torn(leases: &[Lease]) -> Vec<Finding> {
    let finding = |lease: &Lease| {
        let remedy = match (lease.verdict.state, lease.facts) {
            (State::Dead, _) => RUN_GC.into(),
            (_, Facts::Torn { .. }) => {
                format!("{RUN_GC}, which rebuilds a live one's record; {}", lease.release_by_hand())
            }
            (State::Live, _) => format!("once the workload that has the address has ended, {RUN_GC}"),
            (State::Unknown, _) => lease.release_by_hand(),
        };
        lease.finding("is torn", remedy).only_a_warning_if(lease.verdict.state == State::Live)
    };
    leases.iter().filter(|lease| lease.is_torn()).map(finding).collect()
}

pub fn unknown(leases: &[Lease]) -> Vec<Finding> {
    let finding = |lease: &Lease| {
        let is_fresh = lease.verdict.cause == "fresh_claim";
        let remedy = match lease.facts {
            Facts::NewerFormat(_) => "install the newer allocnet that wrote it".into(),
            Facts::Unreadable(_) => "make the record's file readable".into(),
            _ if is_fresh => format!("wait a minute and {RUN_GC}; {}", lease.release_by_hand()),
            _ => lease.release_by_hand(),
        };
        lease.finding("cannot be judged, so gc leaves it", remedy).only_a_warning_if(is_fresh)
    };
    let doubtful = leases.iter().filter(|lease| lease.verdict.state == State::Unknown && !lease.is_torn());
    doubtful.map(finding).collect()
}

/// Each item is a bridge or network, an address that must be unique there, and the address's holder.
pub fn duplicates(holders: impl IntoIterator<Item = (String, IpAddr, String)>) -> Vec<Finding> {
    let mut by_address: BTreeMap<(String, IpAddr), BTreeSet<String>> = BTreeMap::new();
    for (scope, address, holder) in holders {
        by_address.entry((scope, address)).or_default().insert(holder);
    }
    let shared = by_address.into_iter().filter(|(_, holders)| holders.len() > 1);
    shared
        .map(|((scope, address), holders)| {
            let cause =
                format!("{} sandboxes on {scope} have {address}: {}", holders.len(), listed(&holders));
            Finding::problem(address, cause, format!("replace all but one of these workloads; {REPLACE}"))
        })
        .collect()
}

/// `dead` of the `used` addresses have only a dead lease.
pub fn full_pool(network: &str, ranges: &str, used: usize, dead: usize, capacity: u128) -> Option<Finding> {
    let remedy = match is_nearly_full(used.saturating_sub(dead) as u128, capacity) {
        true => {
            "widen the network's subnet (for Nomad's bridge, bridge_network_subnet), or move workloads away"
        }
        false => "run `allocnet gc`, which frees the addresses of dead leases",
    };
    let cause = format!("network {network} uses {used} of its {capacity} addresses ({ranges})");
    is_nearly_full(used as u128, capacity).then(|| Finding::problem(network, cause, remedy))
}

pub fn full_bridge(bridge: &str, used: usize, capacity: usize) -> Option<Finding> {
    let cause = format!("the bridge {bridge} has {used} of the {capacity} ports that Linux allows");
    let remedy = "move workloads away, or give some a network with a bridge of its own";
    is_nearly_full(used as u128, capacity as u128).then(|| Finding::problem(bridge, cause, remedy))
}

/// `claimants` are those of all current records, of which `living` are not dead.
pub fn waiting(living: &[&Record], claimants: &Claimants) -> Vec<Finding> {
    let mut findings = Vec::new();
    for record in living {
        let mut by_holder: BTreeMap<_, (&Record, BTreeSet<u16>)> = BTreeMap::new();
        for binding in record.bindings() {
            if let Some(Claim { record: holder, binding: held }) =
                claimants.ahead_of(Claim { record, binding })
                && (holder.key.id() != record.key.id() || held.socket != binding.socket)
            {
                let (_, ports) = by_holder.entry(&holder.key).or_insert((holder, BTreeSet::new()));
                ports.insert(binding.socket.host_port);
            }
        }
        findings.extend(by_holder.into_values().map(|(holder, ports)| {
            let (waiter, id) = (record.describe(), holder.key.id());
            let cause = format!("{waiter} waits for port {} behind {}", listed(ports), holder.describe());
            let remedy = format!(
                "a redeploy ends this by itself; if it lasts, stop the one that should not run \
                 (`nomad alloc stop {id}`), or run `allocnet release --force {id}`"
            );
            Finding::problem(record.key.id(), cause, remedy)
        }));
    }
    findings
}

/// `listeners` are the host's sockets, each with its inode, from which `owner` names the process.
pub fn shadowed_listeners(
    living: &[&Record],
    listeners: &[(Socket, u32)],
    owner: impl Fn(u32) -> String,
) -> Vec<Finding> {
    let ports: BTreeSet<u16> = listeners.iter().map(|(socket, _)| socket.host_port).collect();
    let mut findings = BTreeMap::new();
    for record in living {
        for mapped in record.bindings().iter().map(|binding| binding.socket) {
            let port = mapped.host_port;
            let mut listening = listeners.iter().take_while(|_| ports.contains(&port));
            let Some((socket, inode)) = listening.find(|(socket, _)| socket.overlaps(&mapped)) else {
                continue;
            };
            findings.entry((port, &record.key)).or_insert_with(|| {
                let outcome = match record.ports.iter().any(|ports| ports.behind_docker.contains(&mapped)) {
                    true => "Docker keeps the traffic from",
                    false => "loses its traffic to",
                };
                let cause = format!(
                    "{} listens on {socket}, and {outcome} the mapping of {}",
                    owner(*inode),
                    record.describe()
                );
                let remedy = format!(
                    "add {port} to the Nomad client's reserved_ports and move the job, or move the listener"
                );
                Finding::problem(port, cause, remedy)
            });
        }
    }
    findings.into_values().collect()
}
