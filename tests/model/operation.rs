//! What can happen to a node, and the random choice of it.

use fastrand::Rng;

use crate::workload::{Plan, Workload};

/// Few slots, addresses and ports, so that the workloads compete for them.
pub const SLOTS: usize = 7;
pub const ADDRESSES: usize = 5;
/// The first two share a file of the port index.
pub const PORTS: [u16; 4] = [8080, 8336, 8081, 8082];

/// The numbers are slots.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    /// ADD of a new container. The slot's former one, which is dead, never gets its DEL.
    Start(usize, Plan),
    /// ADD again: in the same sandbox, or in a new one if that is lost.
    Add(usize),
    Check(usize),
    Del(usize),
    /// The sandbox goes with its tasks, and no DEL comes.
    Lose(usize),
    Gc,
    Daemon,
    Flush,
    Tear(usize, File),
    /// With a seed, the power cut tears some files.
    Reboot(Option<u64>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum File {
    Record,
    Claim,
}

impl Operation {
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Start(slot, _)
            | Self::Add(slot)
            | Self::Check(slot)
            | Self::Del(slot)
            | Self::Lose(slot)
            | Self::Tear(slot, _) => Some(slot),
            Self::Gc | Self::Daemon | Self::Flush | Self::Reboot(_) => None,
        }
    }

    pub fn is_add(self) -> bool {
        matches!(self, Self::Start(..) | Self::Add(_))
    }

    pub fn is_pass(self) -> bool {
        matches!(self, Self::Gc | Self::Daemon)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Start(..) => "first ADD",
            Self::Add(_) => "repeated ADD",
            Self::Check(_) => "CHECK",
            Self::Del(_) => "DEL",
            Self::Lose(_) => "lost namespace",
            Self::Gc => "gc",
            Self::Daemon => "daemon pass",
            Self::Flush => "flush",
            Self::Tear(..) => "torn file",
            Self::Reboot(_) => "reboot",
        }
    }
}

/// Operations that run at the same time. As with a runtime, no two are on one container.
pub fn next_step(random: &mut Rng, slots: &[Option<Workload>]) -> Vec<Operation> {
    let slot = random.usize(..SLOTS);
    let is_live = slots[slot].as_ref().is_some_and(Workload::is_live);
    let count = match random.u8(..100) {
        0..2 => return vec![Operation::Reboot(random.bool().then(|| random.u64(..)))],
        2..6 => return vec![Operation::Flush],
        6..10 if is_live => return vec![Operation::Tear(slot, File::Record)],
        10..14 if is_live => return vec![Operation::Tear(slot, File::Claim)],
        75.. => random.usize(2..=4),
        _ => 1,
    };
    let mut order: Vec<usize> = (0..SLOTS).collect();
    random.shuffle(&mut order);
    let mut step = Vec::new();
    for &slot in &order[..count] {
        step.push(match choose(random, slot, slots[slot].as_ref()) {
            // A node has one daemon.
            Operation::Daemon if step.contains(&Operation::Daemon) => Operation::Gc,
            operation => operation,
        });
    }
    step
}

fn choose(random: &mut Rng, slot: usize, workload: Option<&Workload>) -> Operation {
    match (random.u8(..100), workload.map(Workload::is_live)) {
        (0..9, _) => Operation::Gc,
        (9..14, _) => Operation::Daemon,
        (14..30, Some(_)) => Operation::Del(slot),
        (30..50, Some(_)) | (50..75, Some(false)) => Operation::Add(slot),
        (50..75, Some(true)) => Operation::Check(slot),
        (_, Some(true)) => Operation::Lose(slot),
        _ => {
            let plan = Plan {
                number: random.u32(..),
                is_alloc: random.u8(..4) > 0,
                has_task: random.bool(),
                port: PORTS.get(random.usize(..=PORTS.len())).copied(),
            };
            Operation::Start(slot, plan)
        }
    }
}
