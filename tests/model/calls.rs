//! Running one operation, and judging whether an ADD had the right to end as it did.

use crate::fixtures::*;
use crate::operation::{Operation, Plan};
use crate::rights::Rival;
use crate::workload::Workload;
use crate::world::World;

/// What the operations of one step share.
pub struct Calls<'a> {
    pub world: &'a World,
    pub rivals: &'a [Rival],
    pub from_other_pid_namespace: bool,
}

impl Calls<'_> {
    /// Returns the kind of refusal, if there was one.
    pub fn run(&self, operation: Operation, slot: &mut Option<Workload>) -> Option<&'static str> {
        let node = &self.world.host.node;
        match (operation, slot.as_mut()) {
            (Operation::Start(_, plan), _) => {
                *slot = Some(Workload::new(plan));
                return if operation.is_by_reference() {
                    self.add_by_reference(slot)
                } else {
                    self.add(slot)
                };
            }
            (Operation::Add(_), _) => return self.add(slot),
            (Operation::Replace(_), _) => return self.replace(slot),
            (Operation::Check(_), Some(workload)) => {
                node.stay(|| node.check(&self.network(workload), &workload.sandbox)).ok();
                workload.evidence.checked();
            }
            (Operation::Del(_), _) => self.del(slot),
            (Operation::Stop(_), Some(workload)) => workload.stop_task(),
            (Operation::Lose(_), Some(workload)) => workload.lose(node),
            (Operation::Tear(_, file), Some(workload)) => workload.tear(node, file),
            (Operation::Gc, _) if self.from_other_pid_namespace => {
                node.run(command(self.world.host.wrappers().join("allocnet")).arg("gc")).ok();
            }
            (Operation::Gc, _) => drop(node.gc()),
            (Operation::Daemon, _) => node.allocnet(&["daemon", "--once"]).ok(),
            _ => unreachable!("{operation:?} does not fit its slot"),
        }
        None
    }

    fn network(&self, workload: &Workload) -> Network {
        let mut network = self.world.setup.network(workload.plan.pool());
        network.plugin_folders.extend(self.from_other_pid_namespace.then(|| self.world.host.wrappers()));
        network
    }

    fn del(&self, slot: &mut Option<Workload>) {
        let workload = slot.take().unwrap();
        let network = self.network(&workload);
        workload.del(&self.world.host.node, &network);
    }

    /// ADD is refused when the model says that it must be, and only when it may be.
    fn add(&self, slot: &mut Option<Workload>) -> Option<&'static str> {
        let workload = slot.as_mut().unwrap();
        let (plan, was_live) = (workload.plan, workload.is_live());
        let outcome = workload.add(&self.world.host.node, &self.network(workload));
        if outcome.status.success() {
            let robbed = self.clashing(plan).find(|rival| rival.steady && !was_live).map(|rival| rival.plan);
            assert_eq!(robbed, None, "{plan:?} was given a port that is taken");
            return None;
        }
        let refusal = self.reason_to_refuse(plan, was_live, &outcome);
        self.del(slot);
        Some(refusal)
    }

    /// A task that runs, or may run, keeps its sandbox. `Workload::replace` asserts that.
    fn replace(&self, slot: &mut Option<Workload>) -> Option<&'static str> {
        let workload = slot.as_mut().unwrap();
        let may_run = workload.has_task() || self.from_other_pid_namespace || workload.evidence.out_of_sight;
        let outcome = workload.replace(&self.world.host.node, &self.network(workload));
        if outcome.status.success() {
            return None;
        }
        if may_run && outcome.stdout.contains("old network namespace") {
            return Some("refused: a task may run");
        }
        let refusal = self.reason_to_refuse(workload.plan, true, &outcome);
        self.del(slot);
        Some(refusal)
    }

    /// The reference host-local frees nothing, so the dead can fill its pool.
    fn add_by_reference(&self, slot: &mut Option<Workload>) -> Option<&'static str> {
        let (node, network) = (&self.world.host.node, self.world.setup.reference_network());
        let workload = slot.as_mut().unwrap();
        let outcome = workload.add(node, &network);
        if outcome.status.success() {
            // The reference does not announce an address that another sandbox has just given up.
            node.sh("ip neighbour flush dev nomad");
            (workload.evidence.only_by_claim, workload.evidence.awaits_import) = (true, true);
            return None;
        }
        assert_has(&outcome.stdout, &["no IP addresses available"]);
        // A refused first ADD leaves the reference's bridge without a MAC once the veth is gone. Its next ADD
        // would fail to fix the MAC, which would follow the ports ever after, with or without allocnet.
        if node.sh("ip -4 address show nomad").trim().is_empty() {
            node.sh("ip link set nomad address 02:00:00:00:00:01");
        }
        // Nothing proves the veth this attachment's, so DEL leaves it, and it may outlast the namespace's name.
        node.inside(&workload.sandbox).sh("ip link delete eth0");
        self.del(slot);
        Some("refused by the reference plugins: pool full")
    }

    fn clashing(&self, plan: Plan) -> impl Iterator<Item = &Rival> {
        self.rivals.iter().filter(move |rival| rival.plan.clashes_with(&plan))
    }

    fn reason_to_refuse(&self, plan: Plan, was_live: bool, outcome: &Outcome) -> &'static str {
        let in_pool = |rival: &&Rival| rival.plan != plan && rival.plan.pool() == plan.pool();
        let taken = self.rivals.iter().filter(in_pool).map(|rival| 1 + usize::from(rival.may_take_two));
        let is_full = taken.sum::<usize>() >= plan.pool().size();
        let holds = self.rivals.iter().any(|rival| rival.plan == plan && rival.holds);
        match outcome.json()["code"].as_u64() {
            Some(100) if is_full && !was_live => "refused: pool full",
            Some(101) if !holds && self.clashing(plan).count() > 0 => "refused: port taken",
            _ => panic!("ADD of {plan:?} had no reason to fail: {outcome:#?}"),
        }
    }
}
