//! A node and its model, moved on together one step at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::fixtures::*;
use crate::operation::{ADDRESSES, Operation, SLOTS};
use crate::workload::{Plan, Workload, age_claims};

pub struct World {
    pub slots: Vec<Option<Workload>>,
    /// Who last answered on each host port.
    pub holders: BTreeMap<u16, String>,
    /// Ports that a dead container may hold until the next pass.
    pub haunted: BTreeSet<u16>,
    /// Those of them whose dead claimant has a torn record, so that `leases` cannot show its claim.
    pub obscured: BTreeSet<u16>,
    /// The ruleset was flushed, and nothing has had to notice yet.
    pub flushed: bool,
    outside: Option<Server>,
    baseline: BTreeSet<String>,
    network: Network,
    pub node: Node,
}

/// A container that is live, or on its way in, as a step begins.
struct Rival {
    plan: Plan,
    /// It is attached throughout the step, and the node knows all about it.
    steady: bool,
}

/// Prints what explains a wrong refusal.
const STATE: &str =
    "cd /var/lib; tail -n 25 allocnet/events.jsonl; grep -r '' cni/networks; ls -lR allocnet/[ahi]*";

impl World {
    pub fn new(role: Role, dual_stack: bool) -> Self {
        let last = ADDRESSES + 1;
        let ranges = [
            json!([{"subnet": SUBNET_V4, "rangeEnd": format!("172.26.64.{last}")}]),
            json!([{"subnet": SUBNET_V6, "rangeEnd": format!("fd00:a110:c8::{:x}", last + 1)}]),
        ];
        let (subnets, ranges) = match dual_stack {
            true => (&[SUBNET_V4, SUBNET_V6][..], &ranges[..]),
            false => (&[SUBNET_V4][..], &ranges[..1]),
        };
        let (node, network) = nomad_node(role);
        let network = network.subnets(subnets).with_ipam(json!({"ranges": ranges}));
        let first = node.workload(&network, "first", [tcp(80, 80)]);
        node.del(&network, &first).ok();
        node.unlink(&first);
        node.gc();
        Self {
            slots: (0..SLOTS).map(|_| None).collect(),
            holders: BTreeMap::new(),
            haunted: BTreeSet::new(),
            obscured: BTreeSet::new(),
            flushed: false,
            outside: Some(node.outside().serve(80, "outside")),
            baseline: node.inventory(),
            network,
            node,
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Workload> {
        let workloads = self.slots.iter().flatten();
        workloads.filter(|workload| workload.is_live())
    }

    /// Runs the operations at once and checks the invariants. Returns what happened, for a tally.
    pub fn step(&mut self, step: &[Operation]) -> Vec<&'static str> {
        let mut happened: Vec<_> = step.iter().map(|operation| operation.name()).collect();
        match *step {
            [Operation::Reboot(tearing)] => self.reboot(tearing),
            [Operation::Flush] => {
                self.node.run(command("nft").arg("flush ruleset")).ok();
                self.flushed = true;
            }
            _ => happened.extend(self.run_together(step)),
        }
        for workload in self.slots.iter_mut().flatten() {
            workload.stripped |= workload.torn && self.flushed;
        }
        self.check_invariants(matches!(step, [only] if only.is_pass()));
        happened
    }

    fn run_together(&mut self, step: &[Operation]) -> Vec<&'static str> {
        let rivals = self.rivals(step);
        let frees = |operation: &&Operation| operation.is_add() || operation.is_pass();
        let contested = step.iter().filter(frees).count() > 1;
        let loses = |operation: &Operation| matches!(operation, Operation::Lose(_));
        if step.iter().any(|operation| operation.is_pass()) && !step.iter().any(loses) {
            self.haunted.clear();
            self.obscured.clear();
        }
        let mut jobs = Vec::new();
        for &operation in step {
            let mut workload = operation.slot().and_then(|slot| self.slots[slot].take());
            if let Some(workload) = &mut workload {
                // A dead lease may be freed or taken just before its owner returns.
                workload.keeps_addresses &= workload.is_live() || !contested;
                if loses(&operation) {
                    self.haunted.extend(workload.plan.port);
                    self.obscured.extend(workload.plan.port.filter(|_| workload.torn));
                }
                if loses(&operation) || matches!(operation, Operation::Del(_)) {
                    self.holders.retain(|_, holder| holder != workload.id());
                }
            }
            jobs.push((operation, Mutex::new(workload)));
        }
        let refusals = at_once(&jobs, |(operation, workload)| {
            self.run(*operation, &mut workload.lock().unwrap(), &rivals)
        });
        for (operation, workload) in jobs {
            let workload = workload.into_inner().unwrap();
            let checks = matches!(operation, Operation::Check(_));
            let rebuilds = checks || operation.is_add() && workload.is_some();
            self.flushed &= !(rebuilds || operation.is_pass());
            if let Some(slot) = operation.slot() {
                self.slots[slot] = workload;
            }
        }
        let together = step.iter().filter(|_| step.len() > 1);
        let together = together.map(|_| "of all these, concurrent");
        refusals.into_iter().flatten().chain(together).collect()
    }

    fn rivals(&self, step: &[Operation]) -> Vec<Rival> {
        let rival = |(slot, workload): (usize, &Option<Workload>)| {
            let operation = step.iter().find(|operation| operation.slot() == Some(slot));
            let (plan, steady) = match (operation, workload) {
                (Some(Operation::Start(_, plan)), _) => (*plan, false),
                (Some(Operation::Add(_)), Some(workload)) => (workload.plan, false),
                (_, Some(workload)) if workload.is_live() => {
                    (workload.plan, operation.is_none() && !workload.torn)
                }
                _ => return None,
            };
            Some(Rival { plan, steady })
        };
        self.slots.iter().enumerate().filter_map(rival).collect()
    }

    /// Returns the kind of refusal, if there was one.
    fn run(
        &self,
        operation: Operation,
        slot: &mut Option<Workload>,
        rivals: &[Rival],
    ) -> Option<&'static str> {
        let (node, network) = (&self.node, &self.network);
        match (operation, slot.as_mut()) {
            (Operation::Start(_, plan), _) => {
                *slot = Some(Workload::new(plan));
                return self.add(slot, rivals);
            }
            (Operation::Add(_), _) => return self.add(slot, rivals),
            (Operation::Check(_), Some(workload)) => node.check(network, &workload.sandbox).ok(),
            (Operation::Del(_), _) => slot.take().unwrap().del(node, network),
            (Operation::Lose(_), Some(workload)) => workload.lose(node),
            (Operation::Tear(_, file), Some(workload)) => workload.tear(node, file),
            (Operation::Gc, _) => drop(node.gc()),
            (Operation::Daemon, _) => node.allocnet(&["daemon", "--once"]).ok(),
            _ => unreachable!("{operation:?} does not fit its slot"),
        }
        None
    }

    /// ADD is refused when the model says that it must be, and only when it may be.
    fn add(&self, slot: &mut Option<Workload>, rivals: &[Rival]) -> Option<&'static str> {
        let workload = slot.as_mut().unwrap();
        let (plan, was_live, was_torn) = (workload.plan, workload.is_live(), workload.torn);
        let others = || rivals.iter().filter(|rival| rival.plan != plan);
        let mut clashing = others().filter(|rival| rival.plan.clashes_with(&plan));
        let outcome = workload.add(&self.node, &self.network);
        if outcome.status.success() {
            let robbed = clashing.find(|rival| rival.steady && !was_live);
            let robbed = robbed.map(|rival| rival.plan);
            assert_eq!(robbed, None, "{plan:?} was given a port that is taken");
            return None;
        }
        let refusal = match outcome.json()["code"].as_u64() {
            Some(100) if !was_live && others().count() >= ADDRESSES => "refused: pool full",
            Some(101) if (!was_live || was_torn) && clashing.count() > 0 => "refused: port taken",
            _ => panic!("ADD of {plan:?} had no reason to fail: {outcome:#?}\n{}", self.node.sh(STATE)),
        };
        slot.take().unwrap().del(&self.node, &self.network);
        Some(refusal)
    }

    fn reboot(&mut self, tearing: Option<u64>) {
        for workload in self.slots.iter_mut().flatten() {
            if workload.is_live() && workload.is_damaged() {
                age_claims(&self.node, &workload.addresses);
            }
            workload.stop();
            workload.from_earlier_boot = true;
            workload.keeps_addresses &= tearing.is_none();
        }
        self.outside = None;
        self.node.reboot();
        self.outside = Some(self.node.outside().serve(80, "outside"));
        if let Some(seed) = tearing {
            let mut random = fastrand::Rng::with_seed(seed);
            let files = self.node.sh("find /var/lib -type f | sort");
            for path in files.lines().filter(|_| random.u8(..3) == 0) {
                self.node.write(path, "");
            }
            age_claims(&self.node, &self.node.claims());
        }
        self.holders.clear();
        self.haunted.clear();
        self.obscured.clear();
        self.flushed = false;
    }

    /// Every sandbox goes with no DEL, and one gc must leave no more than there was at the start.
    pub fn finish(mut self) {
        let workloads = self.slots.iter_mut().flatten();
        for workload in workloads.filter(|workload| workload.is_live()) {
            workload.lose(&self.node);
        }
        self.node.gc();
        let inventory = self.node.inventory();
        let left: Vec<_> = inventory.difference(&self.baseline).collect();
        assert!(left.is_empty(), "the final gc left {left:#?}");
    }
}
