//! The crash sweep: the executable is killed, or gets ENOSPC or EIO, at each system call that
//! changes something. Each fault is followed by ADD, by DEL and by gc alone, in a trial each, and
//! the node must end up working or clean. A bystander must answer after every step.
//!
//! The dual-stack sweeps give each fault one of the three sequels, unless `CRASH_ALL` is set.
//! `CRASH_POINTS` keeps only the points whose line in strace's output holds that text.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../kernel/fixtures.rs"]
mod fixtures;

mod stage;
mod strace;
mod trial;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use fixtures::{Role, at_once};
use stage::{Scene, Stage};
use strace::{Fault, Point};
use trial::{SEQUELS, Sequel};

/// Trials mostly wait for the kernel, so several nodes share each sweep.
const NODES: usize = 6;
/// A call that was repeated, such as an interrupted dump, shifts the count that aims a fault.
const AIMS: usize = 12;

/// A stage serves one trial after another, for as long as they end well.
fn attempt(
    stage: &mut Option<Stage>,
    build: impl Fn() -> Stage,
    (point, fault, sequel): (&Point, Fault, Sequel),
) -> Result<(), String> {
    let aim = || {
        let mut aimed = point.clone();
        for _ in 0..AIMS {
            let mut used = stage.take().unwrap_or_else(&build);
            if used.trial(&aimed, fault, sequel) {
                return *stage = Some(used);
            }
            // The run that found the point may have been the unusual one.
            aimed = build().find_points().into_iter().find(|found| found.is_same_as(point)).unwrap_or(aimed);
        }
        panic!("the fault never struck");
    };
    catch_unwind(AssertUnwindSafe(aim)).map_err(|panic| {
        let why = panic.downcast_ref::<String>().map(String::as_str);
        let why = why.or(panic.downcast_ref().copied()).unwrap_or_default();
        let Point { process, line, .. } = point;
        format!("{fault:?} in process {process} at {line}, then {sequel:?}: {why}")
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Breadth {
    /// IPv4, with every sequel after every fault.
    EverySequel,
    /// Both families, which is slower. The faults of a point take the sequels in turn.
    DualStack,
}

fn sweep(scene: Scene, breadth: Breadth, role: Role) {
    let dual_stack = breadth == Breadth::DualStack;
    let (started, build) = (Instant::now(), || Stage::new(scene, role, dual_stack));
    let mut points = build().find_points();
    let wanted = std::env::var("CRASH_POINTS").unwrap_or_default();
    points.retain(|point| point.line.contains(&wanted));
    assert!(!points.is_empty(), "strace saw no call to interrupt");

    let mut trials = Vec::new();
    let one_sequel = dual_stack && std::env::var_os("CRASH_ALL").is_none();
    for (place, point) in points.iter().enumerate() {
        for (turn, &fault) in (place..).zip(point.faults()) {
            let mut sequels = SEQUELS.map(|sequel| (point, fault, sequel));
            sequels.rotate_left(turn % SEQUELS.len());
            trials.extend(&sequels[..if one_sequel { 1 } else { SEQUELS.len() }]);
        }
    }
    let (count, queue) = (trials.len(), Mutex::new(trials.into_iter()));
    let next = || queue.lock().unwrap().next();
    let failures = at_once(&[(); NODES], |()| {
        let mut stage = None;
        let trials = std::iter::from_fn(next);
        let failed = trials.filter_map(|trial| attempt(&mut stage, build, trial).err());
        failed.collect::<Vec<_>>()
    })
    .concat();
    println!(
        "{scene:?}, {breadth:?}, {role:?}: {} points, {count} trials, {} failed, in {:.0?}",
        points.len(),
        failures.len(),
        started.elapsed()
    );
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

macro_rules! sweeps {
    ($($name:ident: $scene:ident $breadth:ident),+ $(,)?) => {$(
        mod $name {
            use super::*;

            #[test]
            fn native() {
                sweep(Scene::$scene, Breadth::$breadth, Role::Native);
            }

            #[test]
            fn drop_in() {
                sweep(Scene::$scene, Breadth::$breadth, Role::DropIn);
            }
        }
    )+};
}

sweeps! {
    add_beside_a_neighbour: Add EverySequel,
    add_on_a_new_network: FirstAdd DualStack,
    add_after_a_lost_sandbox: ReturningAdd DualStack,
    del_beside_a_neighbour: Del EverySequel,
    del_of_both_families: Del DualStack,
    gc_of_a_lost_sandbox: Gc EverySequel,
    gc_after_a_reboot: GcAfterReboot DualStack,
}
