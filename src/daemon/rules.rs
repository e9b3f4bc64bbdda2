//! Repairing the rules as soon as another tool has changed them.

use super::board::Board;
use super::log::Line;
use crate::cni::Role;
use crate::kernel::nft::Watch;
use crate::model::EventKind;
use crate::ops::Node;
use crate::ops::attachment::converge::repair;
use crate::plan::daemon::pacing::{Damper, REPAIR_SPACING};
use crate::rules::guard;
use crate::rules::layout::TABLE_NAME;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The tables to watch: allocnet's own, iptables' and firewalld's.
const TABLES: [&str; 4] = [TABLE_NAME, guard::TABLE_NAME, "filter", "firewalld"];
/// The wait before a repair, since a firewall's reload is often several transactions.
const SETTLE: Duration = Duration::from_millis(100);
/// Between two comparisons, for the sake of hosts whose firewall changes all the time.
const PAUSE: Duration = Duration::from_millis(800);
/// A firewall that is still starting may fail the first try. After the last try, the passes take over.
const TRIES: usize = 3;

pub struct Repairer {
    board: Arc<Board>,
    watch: Watch,
    damper: Damper,
}

impl Repairer {
    /// Call this before the first pass, so that no change falls between that pass and the watch.
    pub fn new(board: &Arc<Board>) -> anyhow::Result<Self> {
        let own = nix::sys::prctl::get_name()?.to_string_lossy().into_owned();
        let names = Role::DROP_INS.iter().map(|(name, _)| *name).chain(["allocnet", &own]);
        let watch = Watch::open(&TABLES, names.map(String::from).collect())?;
        Ok(Self { board: board.clone(), watch, damper: Damper::new(Instant::now()) })
    }

    pub fn run(mut self) -> anyhow::Error {
        loop {
            if let Err(error) = self.watch.wait() {
                return error.into();
            }
            for _ in 0..TRIES {
                self.hold_back();
                self.watch.skip_waiting();
                let good = self.repair();
                sleep(PAUSE);
                if good {
                    break;
                }
            }
        }
    }

    fn hold_back(&self) {
        let wait = self.damper.wait(Instant::now());
        if !wait.is_zero() {
            self.board.state().metrics.repairs_delayed += 1;
            let seconds = REPAIR_SPACING.as_secs();
            let message = format!(
                "another tool keeps undoing allocnet's rules, so they are repaired only every {seconds} s; \
                 find it with `nft monitor`"
            );
            Line::warning("damped", message).write();
        }
        sleep(wait.max(SETTLE));
    }

    fn repair(&mut self) -> bool {
        let mut repairs = Vec::new();
        let outcome = Node::open().and_then(|node| {
            let outcome = repair::rules(&node);
            repairs.extend(node.take_events().into_iter().filter(|event| event.kind == EventKind::Repaired));
            outcome
        });
        self.board.state().metrics.repairs_on_events += repairs.len() as u64;
        repairs.iter().for_each(|event| Line::info("repaired", &event.reason).write());
        if !repairs.is_empty() || outcome.is_err() {
            self.damper.count_repair(Instant::now());
        }
        outcome.inspect_err(|error| Line::error("repair_failed", error.to_string()).write()).is_ok()
    }
}
