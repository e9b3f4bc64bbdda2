//! Who has a right to which address and port, by the guarantees. Nothing here touches the node.

use crate::operation::{Maker, Operation, Plan};
use crate::queue::Activity;
use crate::setup::Pool;
use crate::workload::Workload;
use crate::world::World;

/// A container that is live, or on its way in, as a step begins.
pub struct Rival {
    pub plan: Plan,
    pub was_live: bool,
    /// It is attached throughout the step.
    pub steady: bool,
    pub activity: Activity,
    /// It is certain to hold its port.
    pub holds: bool,
    /// It returns to a claim that no record may explain. Its new sandbox keeps that claim until it has
    /// its lease, which may be of another address.
    pub may_take_two: bool,
    /// It moves to a second sandbox before allocnet has taken it over, so it is freed and attached anew.
    pub may_lose_its_place: bool,
}

impl World {
    pub fn rivals(&self, operations: &[Operation]) -> Vec<Rival> {
        let rival = |(slot, workload): (usize, &Option<Workload>)| {
            let operation = operations.iter().find(|operation| operation.slot() == Some(slot));
            let newcomer = |plan| Rival {
                plan,
                was_live: false,
                steady: false,
                activity: Activity::Uncertain,
                holds: false,
                may_take_two: false,
                may_lose_its_place: false,
            };
            let live = match (operation, workload) {
                (Some(Operation::Start(_, plan)), _) => return Some(newcomer(*plan)),
                (_, Some(live)) if live.is_live() => live,
                (Some(Operation::Add(_)), Some(dead)) => {
                    return Some(Rival {
                        may_take_two: dead.evidence.may_orphan_claim(),
                        ..newcomer(dead.plan)
                    });
                }
                _ => return None,
            };
            let (plan, evidence) = (live.plan, live.evidence);
            let is_first = |port| self.queues[&port].front(&self.claimants(port)) == [plan.number];
            let holds = plan.port.is_some_and(is_first);
            let steady = match operation {
                None | Some(Operation::Check(_) | Operation::Tear(..)) => true,
                Some(Operation::Add(_)) => holds && live.has_task(),
                _ => false,
            };
            let activity = match live.has_task() {
                true if steady => Activity::Running,
                false if steady && !evidence.out_of_sight => Activity::Idle,
                _ => Activity::Uncertain,
            };
            let may_lose_its_place =
                matches!(operation, Some(Operation::Replace(_))) && evidence.only_by_claim;
            Some(Rival { was_live: true, steady, activity, holds, may_lose_its_place, ..newcomer(plan) })
        };
        self.slots.iter().enumerate().filter_map(rival).collect()
    }

    /// Notes whose addresses the operations may free. Only a lease of an earlier boot leaves a hint.
    pub fn release_addresses(&mut self, operations: &[Operation], rivals: &[Rival]) {
        let subject = |operation: &Operation| match operation {
            Operation::Start(_, plan) => Some(*plan),
            _ => Some(self.slots[operation.slot()?].as_ref()?.plan),
        };
        let adding: Vec<Plan> = operations.iter().filter(|one| one.is_add()).filter_map(subject).collect();
        let runs_dry = |pool: Pool| {
            let taken = self.handed_out.iter().filter(|(of, _)| *of == pool);
            let (v4, v6): (Vec<&(Pool, _)>, Vec<_>) = taken.partition(|(_, address)| address.is_ipv4());
            let arriving = rivals.iter().filter(|rival| !rival.was_live && rival.plan.pool() == pool).count();
            // Hints can fill the IPv6 range alone, though it has one address more.
            v4.len() + arriving > pool.size() || v6.len() + arriving > pool.size() + 1
        };
        let has_pass = operations.iter().any(|operation| operation.is_pass());
        for (slot, workload) in self.slots.iter_mut().enumerate() {
            let Some(workload) = workload else { continue };
            let (plan, operation) = (workload.plan, operations.iter().find(|one| one.slot() == Some(slot)));
            let needs_it = |other: &Plan| {
                other.shares_port_with(&plan)
                    || *other != plan && other.pool() == plan.pool() && runs_dry(plan.pool())
            };
            let may_be_freed = has_pass || adding.iter().any(needs_it);
            let is_dead = !workload.is_live() || matches!(operation, Some(Operation::Lose(_)));
            // Whoever frees a lease may take its address just before the owner returns.
            let has_hint = workload.from_earlier_boot && operation.is_none();
            workload.keeps_addresses &= !(is_dead && may_be_freed && !has_hint);
        }
        for operation in operations {
            if let Operation::Del(slot) = operation
                && let Some(live) = self.slots[*slot].as_ref().filter(|one| one.is_live())
                // The reference host-local takes an address that a hint keeps, and the hint outlasts the DEL.
                && live.plan.maker != Maker::Reference
            {
                self.handed_out.retain(|(_, address)| !live.addresses.contains(address));
            }
        }
    }

    /// `done` has the operations that took effect. A refused ADD counts as the DEL that followed it.
    pub fn move_queues(&mut self, done: &[(Operation, Plan)], rivals: &[Rival], frees_the_dead: bool) {
        for (port, queue) in &mut self.queues {
            let here = || done.iter().filter(|(_, plan)| plan.port == Some(*port));
            let live = rivals.iter().filter(|rival| rival.was_live && rival.plan.port == Some(*port));
            let is_done = |rival: &Rival| here().any(|(_, plan)| *plan == rival.plan);
            for rival in rivals.iter().filter(|rival| rival.may_lose_its_place && is_done(rival)) {
                queue.forget(rival.plan.number);
            }
            queue.admit(
                &Vec::from_iter(here().filter(|(one, _)| one.is_add()).map(|(_, plan)| plan.number)),
                &Vec::from_iter(live.map(|rival| (rival.plan.number, rival.activity))),
            );
            if frees_the_dead {
                queue.free_the_dead();
            }
            for (operation, plan) in here() {
                match operation {
                    Operation::Del(_) => queue.forget(plan.number),
                    Operation::Lose(_) => {
                        queue.died(plan.number);
                        queue.littered |= plan.maker == Maker::Reference;
                    }
                    _ => {}
                }
            }
        }
    }
}
