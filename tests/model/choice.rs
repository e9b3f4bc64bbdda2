//! The random choice of the next step.

use fastrand::Rng;

use crate::evidence::Claim;
use crate::operation::{File, Maker, Operation, Plan, Step};
use crate::setup::{PORTS, Pool, SLOTS};
use crate::workload::Workload;
use crate::world::World;

/// A step of at most `limit` operations.
pub fn next_step(random: &mut Rng, world: &World, last: Option<&Step>, limit: usize) -> Step {
    if let Some(sequel) = last.and_then(|last| sequel(random, world, last)) {
        return sequel;
    }
    let (setup, slot) = (world.setup, random.usize(..SLOTS));
    let is_live = world.is_live(slot);
    let alone = |operation| Step::Run(vec![operation]);
    let count = match random.u8(..100) {
        0..2 => return Step::Reboot((setup.tears && random.bool()).then(|| random.u64(..))),
        2..6 if setup.flushes => return Step::Flush,
        6..12 if setup.tears && is_live => return alone(Operation::Tear(slot, File::Record)),
        12..15 if setup.tears && is_live => return alone(Operation::Tear(slot, File::Claim)),
        15..19 if setup.wipes => return Step::WipeClaims,
        19..22 if setup.publish_on => return Step::Renumber,
        22..25 if is_live => return alone(Operation::Replace(slot)),
        25..31 if setup.other_pid_namespace => {
            return Step::FromOtherPidNamespace(match random.u8(..6) {
                0..3 if is_live => Operation::Replace(slot),
                3 if is_live => Operation::Check(slot),
                4 if is_live => Operation::Del(slot),
                0..5 => maker_with_full_pool(world)
                    .map_or(Operation::Gc, |maker| Operation::Start(slot, plan(random, world, maker))),
                _ => Operation::Gc,
            });
        }
        31..38 if may_pass_on(world) => return Step::WipeClaimsOfTheDead,
        31..45 if setup.reference_plugins && !is_live && claims_are_complete(world) => {
            return alone(Operation::Start(slot, plan(random, world, Maker::Reference)));
        }
        // Ports are not probed until a pass has followed the change, so one should come soon.
        45..60 if world.host.renumbered => return alone(Operation::Gc),
        75.. => random.usize(2..=4).min(limit),
        _ => 1,
    };
    let mut order: Vec<usize> = (0..SLOTS).collect();
    random.shuffle(&mut order);
    let mut operations = Vec::new();
    for &slot in &order[..count] {
        operations.push(match operation(random, world, slot) {
            // A node has one daemon.
            Operation::Daemon if operations.contains(&Operation::Daemon) => Operation::Gc,
            operation => operation,
        });
    }
    Step::Run(operations)
}

/// Leads more often than chance would to a hint or a dead record whose address another sandbox uses.
fn sequel(random: &mut Rng, world: &World, last: &Step) -> Option<Step> {
    let (setup, slot) = (world.setup, random.usize(..SLOTS));
    let operation = match (last, last.operations()) {
        (Step::WipeClaimsOfTheDead, _) => {
            let vacant =
                (0..SLOTS).map(|offset| (slot + offset) % SLOTS).find(|slot| !world.is_live(*slot))?;
            Operation::Start(vacant, plan(random, world, Maker::Reference))
        }
        _ if random.bool() => return None,
        (_, [Operation::Lose(_)]) if may_pass_on(world) => return Some(Step::WipeClaimsOfTheDead),
        // The gc unit runs at boot.
        (Step::Reboot(_), _) => Operation::Gc,
        (_, [Operation::Gc]) if setup.reference_plugins && world.live().count() == 0 => {
            Operation::Start(slot, plan(random, world, Maker::Reference))
        }
        (_, [only]) if only.is_by_reference() && setup.wipes => return Some(Step::WipeClaims),
        _ => return None,
    };
    Some(Step::Run(vec![operation]))
}

/// An ADD into a pool that the living fill looks for something to free, and has to find nothing.
fn maker_with_full_pool(world: &World) -> Option<Maker> {
    let is_full = |pool: Pool| world.live().filter(|one| one.plan.pool() == pool).count() == pool.size();
    let pools = [(Maker::Macvlan, Pool::Macvlan), (Maker::Allocnet, Pool::Bridge)];
    pools.into_iter().find_map(|(maker, pool)| is_full(pool).then_some(maker))
}

/// The reference host-local knows nothing but the claims, and would hand out a live address that has none.
fn claims_are_complete(world: &World) -> bool {
    world.live().all(|one| one.plan.pool() != Pool::Bridge || one.evidence.claim != Claim::Wiped)
}

/// Whether the reference host-local could give a dead container's address to another, but for its claim.
fn may_pass_on(world: &World) -> bool {
    let has_dead = world.slots.iter().flatten().any(|one| !one.is_live() && one.keeps_addresses);
    world.setup.reference_plugins && world.setup.wipes && has_dead && claims_are_complete(world)
}

fn operation(random: &mut Rng, world: &World, slot: usize) -> Operation {
    let workload = world.slots[slot].as_ref();
    match (random.u8(..100), workload, workload.is_some_and(Workload::is_live)) {
        (0..9, ..) => Operation::Gc,
        (9..14, ..) => Operation::Daemon,
        (14..28, Some(_), _) => Operation::Del(slot),
        (28..75, Some(_), false) => Operation::Add(slot),
        // The reference macvlan refuses a sandbox that has its interface already.
        (28..46, Some(live), true) if live.plan.maker != Maker::Macvlan => Operation::Add(slot),
        (28..68, _, true) => Operation::Check(slot),
        (68..78, Some(live), true) if live.has_task() => Operation::Stop(slot),
        (_, Some(live), true) if live.evidence.out_of_sight => Operation::Del(slot),
        (_, _, true) => Operation::Lose(slot),
        _ => {
            let is_macvlan = world.setup.macvlan && random.u8(..4) == 0;
            let maker = if is_macvlan { Maker::Macvlan } else { Maker::Allocnet };
            Operation::Start(slot, plan(random, world, maker))
        }
    }
}

fn plan(random: &mut Rng, world: &World, maker: Maker) -> Plan {
    let port = (random.u8(..5) > 0).then(|| PORTS[random.usize(..world.setup.ports)]);
    Plan {
        number: random.u32(..100_000_000),
        maker,
        is_alloc: random.u8(..5) > 0,
        has_task: random.u8(..3) > 0,
        port: port.filter(|port| match maker {
            Maker::Allocnet => true,
            // The reference portmap asks nobody whose port it is.
            Maker::Reference => world.claimants(*port).is_empty() && world.queues[port].is_clear(),
            Maker::Macvlan => false,
        }),
    }
}
