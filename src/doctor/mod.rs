//! `allocnet doctor`'s checks. Each is independent, and none changes anything.
//!
//! No lock is taken, so a call in progress can look like a fault. A finding counts only if no call
//! touched its attachment meanwhile, and a second look shows it too. So that a call cannot hide a
//! lasting fault, a look that met a call is taken again.

mod bridge_mode;
mod docker;
mod guard;
mod leases;
mod locks;
mod network;
mod nomad;
pub mod overruled;
mod pools;
mod setup;

use crate::agents;
use crate::kernel::procfs::processes;
use crate::kernel::{self, Address, Device};
use crate::model::{Protocol, Record, Socket};
use crate::ops::liveness::survey::{self, Entry, without_nomad};
use crate::ops::{self, Node};
use crate::plan::doctor::leases::Lease;
use crate::plan::doctor::{Finding, Severity};
use crate::plan::ports::Claimants;
use crate::plan::verdict::{Facts, State};
use crate::store;
use std::cell::{Cell, OnceCell};
use std::collections::HashSet;
use std::time::Duration;

const LOCAL_PAUSE: Duration = Duration::from_millis(100);
/// A Nomad client batches its reports to the servers.
const AGENT_PAUSE: Duration = Duration::from_secs(1);
/// On a busy node every look meets some call, but seldom a call for the same attachment.
const MAX_RETAKES: usize = 2;

/// What can change a check's findings. It decides how long doctor waits before its second look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Basis {
    /// No call changes the findings, or one call more or less makes no difference.
    Steady,
    Calls,
    /// What Nomad has booked, which no call changes.
    Agents,
    AgentsAndCalls,
}

impl Basis {
    fn asks_agents(self) -> bool {
        matches!(self, Self::Agents | Self::AgentsAndCalls)
    }
}

type Check = (&'static str, Basis, fn(&Look) -> Checked<Vec<Finding>>);

/// The names are promised to users.
const CHECKS: [Check; 39] = [
    ("kernel", Basis::Steady, setup::kernel),
    ("settings", Basis::Steady, setup::settings),
    ("state-disk", Basis::Steady, setup::state_disk),
    ("stuck-locks", Basis::Calls, locks::stuck_holders),
    ("drop-in-links", Basis::Steady, setup::drop_in_links),
    ("boot-gc", Basis::Steady, setup::boot_gc),
    ("stale-leases", Basis::Calls, leases::stale),
    ("torn-leases", Basis::Calls, leases::torn),
    ("unknown-leases", Basis::Calls, leases::unknown),
    ("duplicate-addresses", Basis::Calls, leases::duplicates),
    ("pool-full", Basis::Steady, leases::full_pools),
    ("bridge-full", Basis::Steady, leases::full_bridges),
    ("waiting-ports", Basis::Calls, leases::waiting_ports),
    ("port-listeners", Basis::Calls, leases::port_listeners),
    ("broken-attachments", Basis::Calls, network::broken_attachments),
    ("missing-rules", Basis::Calls, network::missing_rules),
    ("guard-rules", Basis::Calls, guard::outdated_rules),
    ("guard-drops", Basis::Steady, guard::dropped_frames),
    ("dead-rules", Basis::Calls, network::dead_rules),
    ("foreign-drop", Basis::Calls, network::foreign_drops),
    ("overruled-rules", Basis::Calls, overruled::check),
    ("forwarding", Basis::Calls, network::forwarding),
    ("route-overlap", Basis::Steady, network::route_overlaps),
    ("mtu", Basis::Steady, network::large_mtus),
    ("stranded-tasks", Basis::Calls, docker::stranded_tasks),
    ("pause-containers", Basis::Calls, docker::pause_containers),
    ("live-restore", Basis::Steady, docker::live_restore),
    ("alloc-without-lease", Basis::AgentsAndCalls, nomad::allocs_without_lease),
    ("disowned-sandboxes", Basis::AgentsAndCalls, nomad::disowned_sandboxes),
    ("port-addresses", Basis::AgentsAndCalls, nomad::port_addresses),
    ("host-networks", Basis::Agents, nomad::host_networks),
    ("reserved-ports-held", Basis::Agents, nomad::reserved_ports_held),
    ("ports-held-twice", Basis::Agents, nomad::ports_held_twice),
    ("reserved-overlap", Basis::Agents, nomad::reserved_overlap),
    ("dynamic-range-listeners", Basis::Agents, nomad::dynamic_range_listeners),
    ("ports-published-twice", Basis::AgentsAndCalls, bridge_mode::ports_published_twice),
    ("nomad-plugins", Basis::Agents, bridge_mode::plugins),
    ("nomad-iptables", Basis::Agents, bridge_mode::iptables),
    ("stale-services", Basis::AgentsAndCalls, nomad::stale_services),
];

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Ask neither Nomad nor Consul.
    pub local: bool,
    /// This node's ID in Nomad, if the agent that is asked runs on another node.
    pub node_id: Option<String>,
}

#[derive(Debug)]
pub struct Outcome {
    pub check: &'static str,
    pub findings: Vec<Finding>,
    /// Why the check does not apply here.
    pub skipped: Option<String>,
    /// Advice from a check that found no fault.
    pub note: Option<&'static str>,
}

impl Outcome {
    pub fn severity(&self) -> Option<Severity> {
        self.findings.iter().map(|finding| finding.severity).max()
    }
}

pub fn examine(options: &Options) -> Vec<Outcome> {
    let checks = [&CHECKS, pools::checks(), pools::lan::checks()].concat();
    let mut outcomes = run_between_calls(options, &checks);
    let mut doubted: Vec<_> = checks.into_iter().zip(&mut outcomes).collect();
    doubted.retain(|((_, basis, _), outcome)| {
        outcome.findings.iter().any(|found| *basis != Basis::Steady || found.subject == UNCHECKED)
    });
    if doubted.is_empty() {
        return outcomes;
    }
    let asks_agents = doubted.iter().any(|((_, basis, _), _)| basis.asks_agents());
    std::thread::sleep(if asks_agents { AGENT_PAUSE } else { LOCAL_PAUSE });
    let (checks, first): (Vec<Check>, Vec<&mut Outcome>) = doubted.into_iter().unzip();
    for (outcome, second) in first.into_iter().zip(run_between_calls(options, &checks)) {
        let earlier: HashSet<String> = outcome.findings.drain(..).map(|found| found.subject).collect();
        let is_known = |found: &Finding| earlier.contains(&found.subject) || earlier.contains(UNCHECKED);
        *outcome = second;
        outcome.findings.retain(|found| is_known(found) || found.subject == UNCHECKED);
    }
    outcomes
}

/// The checks' outcomes in the first look that meets no call, or else in the last.
fn run_between_calls(options: &Options, checks: &[Check]) -> Vec<Outcome> {
    let mut retakes = 0..MAX_RETAKES;
    loop {
        let look = Look::new(options);
        let outcomes = checks.iter().map(|check| look.run(*check)).collect();
        if !look.met_a_call() || retakes.next().is_none() {
            return outcomes;
        }
        std::thread::sleep(LOCAL_PAUSE);
    }
}

/// The subject of the finding that a check itself failed.
const UNCHECKED: &str = "unchecked";

/// Why a check has no list of findings.
#[derive(Clone, Debug)]
enum Halt {
    /// All is well, and there is advice to give.
    Noted(&'static str),
    Skipped(String),
    Failed(String),
}

type Checked<T> = Result<T, Halt>;

impl From<ops::Error> for Halt {
    fn from(error: ops::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<kernel::Error> for Halt {
    fn from(error: kernel::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<store::Error> for Halt {
    fn from(error: store::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// allocnet works without Nomad, Consul and Docker.
impl From<agents::Error> for Halt {
    fn from(error: agents::Error) -> Self {
        Self::Skipped(error.to_string())
    }
}

/// An observation that is made when a check first needs it.
type Lazy<T> = OnceCell<Checked<T>>;

fn once<T>(cell: &Lazy<T>, observe: impl FnOnce() -> Checked<T>) -> Checked<&T> {
    cell.get_or_init(observe).as_ref().map_err(Halt::clone)
}

/// One look at the node, shared by the checks.
struct Look<'a> {
    options: &'a Options,
    node: ops::Result<Node>,
    survey: Lazy<survey::Survey>,
    devices: Lazy<Vec<Device>>,
    addresses: Lazy<Vec<Address>>,
    listeners: Lazy<Vec<(Socket, u32)>>,
    cluster: Lazy<nomad::Cluster>,
    attached_allocs: Lazy<Vec<docker::AttachedAlloc>>,
    pools: Lazy<Vec<pools::Pool>>,
    was_disturbed: Cell<bool>,
}

impl<'a> Look<'a> {
    fn new(options: &'a Options) -> Self {
        Self {
            options,
            node: Node::open(),
            survey: Lazy::new(),
            devices: Lazy::new(),
            addresses: Lazy::new(),
            listeners: Lazy::new(),
            cluster: Lazy::new(),
            attached_allocs: Lazy::new(),
            pools: Lazy::new(),
            was_disturbed: Cell::new(false),
        }
    }

    fn run(&self, (check, basis, run): Check) -> Outcome {
        let result = match basis.asks_agents() && self.options.local {
            true => Err(Halt::Skipped("--local was given".into())),
            false => run(self),
        };
        let mut outcome = Outcome { check, findings: Vec::new(), skipped: None, note: None };
        match result {
            Ok(findings) if matches!(basis, Basis::Steady | Basis::Agents) => outcome.findings = findings,
            Ok(findings) => outcome.findings = self.without_disturbed(findings),
            Err(Halt::Noted(note)) => outcome.note = Some(note),
            Err(Halt::Skipped(why)) => outcome.skipped = Some(why),
            Err(Halt::Failed(why)) => outcome.findings.push(unchecked(&why)),
        }
        outcome
    }

    /// Whether no call has been at work on the record since it was read. If so, what the checks saw of
    /// the attachment was not a half-done state.
    fn is_undisturbed(&self, record: &Record) -> bool {
        let undisturbed = self.node.as_ref().is_ok_and(|node| {
            !node.store.is_attachment_locked(&record.key)
                && node.store.load(&record.key).is_ok_and(|now| now.record().as_ref() == Some(record))
        });
        self.was_disturbed.update(|was| was || !undisturbed);
        undisturbed
    }

    fn without_disturbed(&self, mut findings: Vec<Finding>) -> Vec<Finding> {
        let subjects: HashSet<&str> = findings.iter().map(|found| found.subject.as_str()).collect();
        let named =
            self.surveyed().filter_map(Entry::record).filter(|record| subjects.contains(record.key.id()));
        let disturbed: HashSet<&str> =
            named.filter(|record| !self.is_undisturbed(record)).map(|record| record.key.id()).collect();
        findings.retain(|found| !disturbed.contains(found.subject.as_str()));
        findings
    }

    /// Whether a call has kept some attachment from being judged.
    fn met_a_call(&self) -> bool {
        self.was_disturbed.get() || self.surveyed().any(|entry| entry.facts == Facts::InProgress)
    }

    /// The entries, if some check has needed them.
    fn surveyed(&self) -> impl Iterator<Item = &Entry> {
        self.survey.get().into_iter().flatten().flat_map(|survey| &survey.entries)
    }

    /// If the node cannot be opened, the check `kernel` reports why, and the others are skipped.
    fn node(&self) -> Checked<&Node> {
        self.node.as_ref().map_err(|error| Halt::Skipped(error.to_string()))
    }

    fn survey(&self) -> Checked<&survey::Survey> {
        once(&self.survey, || Ok(survey::survey(self.node()?, &[], without_nomad)?))
    }

    fn entries(&self) -> Checked<&[Entry]> {
        Ok(&self.survey()?.entries)
    }

    fn leases(&self) -> Checked<Vec<Lease<'_>>> {
        fn lease(entry: &Entry) -> Lease<'_> {
            let (network, id, _) = entry.names();
            let addresses = entry.addresses().iter().map(|address| address.ip()).collect();
            Lease {
                network,
                id,
                addresses,
                record: entry.record(),
                facts: &entry.facts,
                verdict: &entry.verdict,
            }
        }
        Ok(self.entries()?.iter().map(lease).collect())
    }

    /// The live records of this host that no call is at work on.
    fn living(&self) -> Checked<Vec<&Record>> {
        let node = self.node()?;
        let live = self.entries()?.iter().filter(|entry| entry.verdict.state == State::Live);
        let records = live.filter(|entry| entry.facts != Facts::InProgress).filter_map(Entry::record);
        Ok(records.filter(|record| node.is_current(record)).collect())
    }

    fn claimants(&self) -> Checked<Claimants<'_>> {
        let (node, records) = (self.node()?, self.entries()?.iter().filter_map(Entry::record));
        Ok(Claimants::of(records.filter(|record| node.is_current(record))))
    }

    fn devices(&self) -> Checked<&Vec<Device>> {
        once(&self.devices, || Ok(self.node()?.net.devices(None)?))
    }

    fn addresses(&self) -> Checked<&Vec<Address>> {
        once(&self.addresses, || Ok(self.node()?.net.addresses(None)?))
    }

    /// The host's listening sockets, each with its inode.
    fn listeners(&self) -> Checked<&Vec<(Socket, u32)>> {
        once(&self.listeners, || {
            let listeners = kernel::listeners::listeners(Protocol::ALL)?;
            Ok(listeners.iter().map(|listener| (listener.socket, listener.inode)).collect())
        })
    }
}

fn unchecked(why: &str) -> Finding {
    Finding::problem(
        UNCHECKED,
        format!("the check failed: {why}"),
        "remove the cause, and run `allocnet doctor` again",
    )
}

fn socket_owner(inode: u32) -> String {
    processes::socket_owner(inode).map_or("a process out of sight".into(), |process| process.to_string())
}
