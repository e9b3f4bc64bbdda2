//! The work that needs Nomad's word on allocs that still run: the roll call, which compares them with
//! Nomad's list for this node, and the sweep of Consul's services.

use super::board::{Allocs, Board};
use super::inquirer::Inquirer;
use super::log::Line;
use super::passes::GRACE_SLACK;
use super::services::Sweeper;
use crate::agents::{self, Consul, Nomad};
use crate::plan::verdict::NomadSays;
use serde_json::json;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The list of the node's allocs is Nomad's only large answer, so it is read once in this many intervals.
const ROLL_CALL_INTERVALS: u32 = 30;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

pub struct Review {
    board: Arc<Board>,
    inquirer: Inquirer,
    sweeper: Option<Sweeper>,
    interval: Duration,
    next_roll_call: Instant,
    /// The allocs that Nomad has called active at or since the last roll call.
    active: HashSet<String>,
    /// What is wrong with each running alloc that Nomad did not call active.
    findings: BTreeMap<String, Line>,
}

impl Review {
    pub fn new(board: &Arc<Board>, nomad: Nomad, consul: Option<Consul>) -> Self {
        Self {
            board: board.clone(),
            inquirer: Inquirer::new(board, nomad),
            sweeper: consul.map(|consul| Sweeper::new(board, consul)),
            interval: board.settings.interval.max(SHORTEST_INTERVAL),
            next_roll_call: Instant::now(),
            active: HashSet::new(),
            findings: BTreeMap::new(),
        }
    }

    pub fn run(mut self) -> ! {
        // A system job starts on every node at once, so a random delay spreads the requests.
        sleep(self.interval.mul_f64(fastrand::f64()));
        loop {
            self.round();
            let deadlines = self.deadlines().map(|deadline| deadline + GRACE_SLACK);
            let next = deadlines.fold(Instant::now() + self.interval, Instant::min);
            sleep(next.saturating_duration_since(Instant::now()));
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.sweeper.iter().flat_map(Sweeper::deadlines)
    }

    pub fn round(&mut self) {
        let Some(running) = self.board.state().running.clone() else { return };
        let services = self.sweeper.as_mut().map(Sweeper::list).unwrap_or_default();
        let is_due = Instant::now() >= self.next_roll_call;
        if is_due {
            self.roll_call(&running, services.iter().map(|service| service.alloc.as_str()));
            let period = (self.interval * ROLL_CALL_INTERVALS).mul_f64(0.8 + 0.4 * fastrand::f64());
            self.next_roll_call = Instant::now() + period;
        }
        // An alloc may just have stopped since the last pass, so findings wait for the next round.
        if !is_due || self.board.settings.once {
            self.findings.retain(|id, _| running.contains_key(id));
            self.board.state().metrics.disowned =
                self.findings.values().filter(|line| line.event == "disowned").count();
            self.board.post("roll call", self.findings.values().cloned().collect());
        }
        if let Some(sweeper) = &mut self.sweeper {
            sweeper.sweep(&services, &mut self.active, &mut self.inquirer);
        }
    }

    /// Finds the running allocs that Nomad hides or holds to be over. It frees nothing.
    fn roll_call<'a>(&mut self, running: &'a Allocs, with_services: impl Iterator<Item = &'a str>) {
        let attached = running.iter().map(|(id, region)| (id.as_str(), region.as_deref()));
        let listed = self.list_active(attached.clone().chain(with_services.map(|id| (id, None))));
        let failure = listed
            .as_ref()
            .err()
            .map(|why| Line::warning("api_error", format!("cannot list this node's allocs: {why}")));
        self.board.post("list", Vec::from_iter(failure));
        self.active = listed.unwrap_or_default();
        self.findings.clear();
        for (id, region) in attached.filter(|(id, _)| !self.active.contains(*id)) {
            let disowned = |says: String| {
                let message =
                    format!("a process runs in its sandbox, though Nomad says {says}; it is left alone");
                Line::warning("disowned", message).with(json!({ "id": id }))
            };
            let finding = match self.inquirer.ask(id, region) {
                NomadSays::Over { status, .. } => disowned(status),
                NomadSays::Inconclusive { status, why } => disowned(format!("{status} (but {why})")),
                NomadSays::NoAnswer { why } => Line::warning("api_error", why),
                _ => continue,
            };
            self.findings.insert(id.into(), finding);
        }
    }

    /// `local` are allocs of this node, any of which can tell the node's ID. With none, Nomad is not asked.
    fn list_active<'a>(
        &mut self,
        local: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    ) -> agents::Result<HashSet<String>> {
        for (id, region) in local {
            if self.inquirer.node_id.is_none() {
                self.inquirer.ask(id, region);
            }
            if let Some(node_id) = self.inquirer.node_id.clone() {
                let allocs = self.inquirer.list(&node_id)?.into_iter();
                let active = allocs.filter(|alloc| matches!(alloc.says(), NomadSays::Active { .. }));
                return Ok(active.map(|alloc| alloc.id).collect());
            }
        }
        Ok(HashSet::new())
    }
}
