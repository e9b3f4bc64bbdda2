//! Deregistering the Consul services of dead allocs.

use super::board::Board;
use super::inquirer::Inquirer;
use super::log::Line;
use crate::agents::{self, Consul};
use crate::model::{Event, EventKind};
use crate::ops::liveness::presence::Search;
use crate::ops::{self, Node};
use crate::plan::daemon::grace::Grace;
use crate::plan::daemon::pacing::Backoff;
use crate::plan::daemon::services::{Presence, Service, Standing, judge};
use crate::plan::verdict::NomadSays;
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A service that comes back is left alone this many times as long as one that Consul refused to remove.
const RETURN_PATIENCE: u32 = 30;
/// How long an attempt is remembered after its wait.
const MEMORY: Duration = Duration::from_secs(3600);

/// The last try at deregistering a service.
struct Attempt {
    refusal: Option<agents::Error>,
    backoff: Backoff,
}

pub struct Sweeper {
    board: Arc<Board>,
    consul: Consul,
    outage: Option<Backoff>,
    grace: Grace<String>,
    attempts: HashMap<String, Attempt>,
}

impl Sweeper {
    pub fn new(board: &Arc<Board>, consul: Consul) -> Self {
        let grace = Grace::new(board.settings.grace);
        Self { board: board.clone(), consul, outage: None, grace, attempts: HashMap::new() }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.grace.deadlines()
    }

    /// The list is empty while Consul gives no answer.
    pub fn list(&mut self) -> Vec<Service> {
        if self.outage.is_some_and(|outage| Instant::now() < outage.until) {
            return Vec::new();
        }
        let listing =
            self.consul.alloc_services().inspect_err(|error| self.board.count_error("consul", error));
        let failure = listing.as_ref().err();
        self.outage = failure
            .map(|_| Backoff::after(self.outage, self.board.retry_wait(), Instant::now(), fastrand::f64()));
        let failure = failure.map(|error| Line::warning("api_error", error.to_string()));
        let listing = listing.unwrap_or_default();
        let omission = listing.omission.map(|omission| Line::info("skipped", omission));
        self.board.post("consul", failure.into_iter().chain(omission).collect());
        listing.services
    }

    /// An alloc that is in `active` and has a process costs Nomad no request.
    pub fn sweep(&mut self, services: &[Service], active: &mut HashSet<String>, inquirer: &mut Inquirer) {
        let lines = self.judge_all(services, active, inquirer);
        let lines = lines.unwrap_or_else(|error| vec![Line::error("sweep_failed", error.to_string())]);
        self.grace.end_round();
        self.attempts.retain(|_, attempt| Instant::now() < attempt.backoff.until + MEMORY);
        let count = |event: &str| lines.iter().filter(|line| line.event == event).count();
        let metrics = (count("doubtful_service"), count("returned_service"));
        let mut state = self.board.state();
        (state.metrics.doubtful_services, state.metrics.returned_services) = metrics;
        drop(state);
        self.board.post("services", lines);
    }

    fn judge_all(
        &mut self,
        services: &[Service],
        active: &mut HashSet<String>,
        inquirer: &mut Inquirer,
    ) -> ops::Result<Vec<Line>> {
        if services.is_empty() {
            return Ok(Vec::new());
        }
        let node = Node::open()?;
        let records = node.current_records()?;
        let (search, asked) = (Search::new(&node, &records), Instant::now());
        let mut answers = HashMap::new();
        for alloc in services.iter().map(|service| &service.alloc).collect::<BTreeSet<_>>() {
            if active.contains(alloc) && matches!(search.presence(alloc), Presence::Found(_)) {
                continue;
            }
            let record = records.iter().find(|record| record.key.id() == alloc);
            match inquirer.ask(alloc, record.and_then(|record| record.labels.region.as_deref())) {
                NomadSays::Active { .. } => drop(active.insert(alloc.clone())),
                answer => {
                    active.remove(alloc);
                    answers.insert(alloc, answer);
                }
            }
        }

        // Nomad may have been slow, so processes are sought anew.
        let (search, mut lines) = (Search::new(&node, &records), Vec::new());
        for service in services {
            let Some(answer) = answers.get(&service.alloc) else { continue };
            let line = match judge(service, answer, &search.presence(&service.alloc)) {
                Standing::Live => None,
                Standing::Doubtful(why) => Some(Line::warning("doubtful_service", why)),
                Standing::Stale(why) => {
                    let lasted = self.grace.has_lasted(service.id.clone(), &why, asked, Instant::now());
                    self.deal_with_stale(&node, service, why, lasted)
                }
            };
            lines.extend(line.map(|line| line.with(fields(service))));
        }
        Ok(lines)
    }

    /// Deregisters a stale service if the time has come. Returns the line to post if the service stays.
    fn deal_with_stale(&mut self, node: &Node, service: &Service, why: String, lasted: bool) -> Option<Line> {
        let earlier = self.attempts.get(&service.id);
        let waits = !lasted || earlier.is_some_and(|attempt| Instant::now() < attempt.backoff.until);
        if waits || self.outage.is_some() || self.board.is_stopping() {
            return Some(earlier.map_or_else(
                || Line::info("waiting", format!("{why}, but the grace period runs")),
                Attempt::line,
            ));
        }
        if self.board.settings.dry_run {
            return Some(Line::info("would_deregister", why));
        }
        let refusal = self.consul.deregister(&service.id).err();
        let wait = self.board.retry_wait() * if refusal.is_some() { 1 } else { RETURN_PATIENCE };
        let backoff =
            Backoff::after(earlier.map(|attempt| attempt.backoff), wait, Instant::now(), fastrand::f64());
        let attempt = Attempt { refusal, backoff };
        let line = attempt.refusal.is_some().then(|| attempt.line());
        match &attempt.refusal {
            Some(error) => {
                self.board.count_error("consul", error);
                self.outage = matches!(error, agents::Error::Unreachable { .. }).then_some(backoff);
            }
            None => {
                self.board.state().metrics.deregistrations += 1;
                let reason = format!("deregistered the Consul service {}: {why}", service.id);
                node.log(Event { id: service.alloc.clone(), ..Event::new(EventKind::Repaired, reason) });
                Line::info("deregistered", why).with(fields(service)).write();
            }
        }
        self.attempts.insert(service.id.clone(), attempt);
        line
    }
}

impl Attempt {
    /// Why the service is still there.
    fn line(&self) -> Line {
        match &self.refusal {
            Some(error) => Line::warning("api_error", format!("cannot deregister it: {error}")),
            None => Line::warning(
                "returned_service",
                "it was deregistered and is back, so Nomad still tracks it; restart the Nomad agent on this node",
            ),
        }
    }
}

fn fields(service: &Service) -> Value {
    json!({ "service": service.id, "id": service.alloc })
}
