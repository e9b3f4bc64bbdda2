//! A node and its model, moved on together one step at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;

use crate::calls::Calls;
use crate::evidence::Claim;
use crate::fixtures::*;
use crate::host::Host;
use crate::operation::{Operation, Plan, Step};
use crate::queue::Queue;
use crate::setup::{PORTS, Pool, SLOTS, Setup};
use crate::workload::Workload;

pub struct World {
    pub setup: Setup,
    pub slots: Vec<Option<Workload>>,
    pub queues: BTreeMap<u16, Queue>,
    /// The addresses that were handed out, and have not come back by a DEL.
    pub handed_out: BTreeSet<(Pool, IpAddr)>,
    /// The claims whose records were torn in this boot, and which no record will explain in the next.
    claims_of_torn: BTreeSet<String>,
    /// What a node with no attachment has.
    baseline: BTreeSet<String>,
    pub host: Host,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let host = Host::boot();
        let node = &host.node;
        let networks = [
            setup.reference_plugins.then(|| setup.reference_network()),
            setup.macvlan.then(|| setup.network(Pool::Macvlan)),
            Some(setup.network(Pool::Bridge)),
        ];
        for network in networks.iter().flatten() {
            let first = node.workload(network, "first", [tcp(80, 80)]);
            node.del(network, &first).ok();
            node.unlink(&first);
        }
        if setup.reference_plugins {
            host.install_drop_in();
        }
        node.gc();
        let baseline = node.inventory();
        Self {
            setup,
            slots: (0..SLOTS).map(|_| None).collect(),
            queues: PORTS.map(|port| (port, Queue::default())).into(),
            handed_out: BTreeSet::new(),
            claims_of_torn: BTreeSet::new(),
            baseline,
            host,
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Workload> {
        self.slots.iter().flatten().filter(|workload| workload.is_live())
    }

    pub fn is_live(&self, slot: usize) -> bool {
        self.slots[slot].as_ref().is_some_and(Workload::is_live)
    }

    fn live_mut(&mut self) -> impl Iterator<Item = &mut Workload> {
        self.slots.iter_mut().flatten().filter(|workload| workload.is_live())
    }

    /// The numbers of the live containers that map the port.
    pub fn claimants(&self, port: u16) -> Vec<u32> {
        self.live().filter(|one| one.plan.port == Some(port)).map(|one| one.plan.number).collect()
    }

    /// Takes the step and checks the invariants. Returns the outcomes that the tally counts.
    pub fn step(&mut self, step: &Step) -> Vec<&'static str> {
        let mut outcomes = Vec::new();
        match step {
            Step::Run(_) | Step::FromOtherPidNamespace(_) => outcomes = self.run(step),
            Step::Flush => {
                self.host.flush();
                self.live_mut().for_each(|one| one.evidence.lacks_rules = one.evidence.only_by_claim);
            }
            Step::WipeClaims => {
                self.host.wipe_claims();
                self.slots.iter_mut().flatten().for_each(|one| one.evidence.claim = Claim::Wiped);
            }
            Step::WipeClaimsOfTheDead => {
                let needed = self.live().flat_map(Workload::claim_paths).collect();
                self.host.wipe_claims_except(Pool::Bridge, &needed);
                let in_pool = self.slots.iter_mut().flatten().filter(|one| one.plan.pool() == Pool::Bridge);
                in_pool.filter(|one| !one.is_live()).for_each(|one| one.evidence.claim = Claim::Wiped);
            }
            Step::Renumber => self.host.renumber(),
            Step::Reboot(tearing) => self.reboot(*tearing),
        }
        let torn = self.slots.iter().flatten().filter(|one| one.is_live() && one.evidence.record_torn);
        self.claims_of_torn.extend(torn.flat_map(Workload::claim_paths));
        self.check_invariants(step.is_full_pass());
        outcomes
    }

    fn run(&mut self, step: &Step) -> Vec<&'static str> {
        let (operations, rivals) = (step.operations(), self.rivals(step.operations()));
        let from_other_pid_namespace = matches!(step, Step::FromOtherPidNamespace(_));
        for workload in self.live_mut() {
            workload.evidence.out_of_sight |= from_other_pid_namespace && workload.evidence.awaits_import;
        }
        self.release_addresses(operations, &rivals);
        let returning = operations.iter().filter(|operation| matches!(operation, Operation::Add(_)));
        let returning = returning.filter_map(|operation| self.slots[operation.slot()?].as_ref());
        let hints = returning.filter(|one| one.freed_after_reboot).map(|one| match one.keeps_addresses {
            true => "of all these, with a hint that holds",
            false => "of all these, with a hint that may be outdated",
        });
        let hints: Vec<_> = hints.collect();

        let take = |operation: &Operation| {
            let workload = operation.slot().and_then(|slot| self.slots[slot].take());
            (*operation, workload.as_ref().map(|one| one.plan), Mutex::new(workload))
        };
        let jobs: Vec<_> = operations.iter().map(take).collect();
        let calls = Calls { world: self, rivals: &rivals, from_other_pid_namespace };
        let run = |(operation, _, workload): &(Operation, _, Mutex<_>)| {
            calls.run(*operation, &mut workload.lock().unwrap())
        };
        let refusals = if let [only] = &jobs[..] { vec![run(only)] } else { at_once(&jobs, run) };

        let mut done = Vec::new();
        for ((operation, former, workload), refusal) in jobs.into_iter().zip(&refusals) {
            let workload = workload.into_inner().unwrap();
            let plan = workload.as_ref().map(|one| one.plan);
            match (operation, plan.or(former)) {
                // The slot's former container stays in its queue until something frees it.
                (Operation::Start(..), _) if plan.is_none() => {}
                (_, Some(subject)) if plan.is_none() => done.push((Operation::Del(0), subject)),
                (_, Some(subject)) if refusal.is_none() => done.push((operation, subject)),
                _ => {}
            }
            if let Some(slot) = operation.slot() {
                self.slots[slot] = workload;
            }
        }
        let has_pass = operations.iter().any(|operation| operation.is_pass());
        // A namespace that goes meanwhile may have a dead sandbox's inode, which leaves the pass in doubt.
        let unlinks =
            operations.iter().any(|one| one.ends_a_sandbox()) || refusals.iter().any(Option::is_some);
        self.move_queues(&done, &rivals, has_pass && !from_other_pid_namespace && !unlinks);
        let rebuilds = |(operation, plan): &(Operation, Plan)| {
            plan.pool() == Pool::Bridge
                && (operation.is_add() && !operation.is_by_reference()
                    || matches!(operation, Operation::Check(_)))
        };
        self.host.flushed &= !has_pass && !done.iter().any(rebuilds);
        if step.is_full_pass() {
            self.host.renumbered = false;
            self.live_mut().for_each(|one| one.evidence.passed_over());
            self.slots.iter_mut().flatten().for_each(|one| one.freed_after_reboot = one.from_earlier_boot);
            self.queues.values_mut().for_each(|queue| queue.littered = false);
        }
        refusals.into_iter().flatten().chain(hints).collect()
    }

    fn reboot(&mut self, tearing: Option<u64>) {
        let mut unexplained = Vec::from_iter(std::mem::take(&mut self.claims_of_torn));
        for workload in self.slots.iter_mut().flatten() {
            workload.evidence.only_by_claim |= workload.evidence.record_torn;
            if workload.keeps_addresses && workload.evidence.may_orphan_claim() {
                unexplained.extend(workload.claim_paths());
            }
            workload.power_off();
            workload.from_earlier_boot = true;
        }
        self.host.reboot();
        if let Some(seed) = tearing {
            let whole = self.host.tear_files(seed);
            for workload in self.slots.iter_mut().flatten() {
                if !whole.contains(&workload.record_path()) {
                    workload.evidence.only_by_claim = true;
                }
                if !workload.claim_paths().iter().all(|path| whole.contains(path)) {
                    workload.evidence.claim = Claim::Torn;
                }
            }
            unexplained.push("/var/lib/cni/networks/*/*".to_owned());
        }
        self.host.date_before_boot(&unexplained.join(" "));
        self.queues.values_mut().for_each(|queue| *queue = Queue::default());
    }

    /// What the model and the node hold, to explain a failure.
    pub fn describe(&self) -> String {
        let mut text = self.host.describe();
        for (slot, workload) in self.slots.iter().enumerate() {
            let Some(one @ Workload { addresses, evidence, .. }) = workload else { continue };
            let (id, live, task) = (one.id(), one.is_live(), one.has_task());
            text += &format!("slot {slot}: {id} {addresses:?}, live: {live}, task: {task}, {evidence:?}\n");
        }
        text + &format!("{:?}\n", self.queues)
    }

    /// Every sandbox goes with no DEL, and one gc must leave no more than there was at the start.
    pub fn finish(&mut self) {
        let node = &self.host.node;
        for mut workload in self.slots.drain(..).flatten().filter(Workload::is_live) {
            if workload.evidence.out_of_sight {
                let network = self.setup.network(workload.plan.pool());
                workload.del(node, &network);
            } else {
                workload.lose(node);
            }
        }
        node.gc();
        let inventory = node.inventory();
        let left: Vec<_> = inventory.difference(&self.baseline).collect();
        assert!(left.is_empty(), "the final gc left {left:#?}");
    }
}
