//! Asking Nomad about allocs, with a growing wait after each failure.

mod membership;

use super::board::Board;
use crate::agents::{Alloc, Error, Nomad, Result};
use crate::plan::daemon::alloc_status;
use crate::plan::daemon::pacing::Backoff;
use crate::plan::verdict::NomadSays;
use membership::Doubt;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this many failures in a row, the fault is taken to be Nomad's and not the allocs'.
const STREAK: u32 = 3;
/// How long a failure is remembered after its wait. This is longer than any wait, so a failure is
/// forgotten only once its alloc is no longer asked about.
const MEMORY: Duration = Duration::from_secs(3600);

/// A failure, which stands in for the answer until the wait is over.
struct Failure {
    error: Error,
    backoff: Backoff,
}

pub struct Inquirer {
    board: Arc<Board>,
    nomad: Nomad,
    outage: Option<Failure>,
    by_alloc: HashMap<String, Failure>,
    streak: u32,
    /// By region.
    doubts: HashMap<Option<String>, Doubt>,
    /// This node's ID. Learning it from an alloc needs no `agent:read`, and works behind a load balancer.
    pub node_id: Option<String>,
}

impl Inquirer {
    pub fn new(board: &Arc<Board>, nomad: Nomad) -> Self {
        Self {
            board: board.clone(),
            nomad,
            outage: None,
            by_alloc: HashMap::new(),
            streak: 0,
            doubts: HashMap::new(),
            node_id: None,
        }
    }

    /// The caller applies the grace period: an `Over` from here is never settled.
    pub fn ask(&mut self, id: &str, region: Option<&str>) -> NomadSays {
        match self.alloc(id, region) {
            Ok(Some(alloc)) => alloc.says(),
            Ok(None) => alloc_status::of_missing(self.doubt_about_404(id, region)),
            Err(error) => NomadSays::NoAnswer { why: error.to_string() },
        }
    }

    fn alloc(&mut self, id: &str, region: Option<&str>) -> Result<Option<Alloc>> {
        let found = self.request(id, |nomad| nomad.alloc(id, region))?;
        if let Some(alloc) = found.as_ref().filter(|alloc| !alloc.node_id.is_empty()) {
            self.node_id = Some(alloc.node_id.clone());
        }
        Ok(found)
    }

    pub fn list(&mut self, node_id: &str) -> Result<Vec<Alloc>> {
        self.request(node_id, |nomad| nomad.node_allocs(node_id))
    }

    fn request<T>(&mut self, subject: &str, send: impl FnOnce(&Nomad) -> Result<T>) -> Result<T> {
        let mut failures = self.outage.iter().chain(self.by_alloc.get(subject));
        if let Some(failure) = failures.find(|failure| Instant::now() < failure.backoff.until) {
            return Err(failure.error.clone());
        }
        self.board.state().metrics.nomad_requests += 1;
        let (answer, now) = (send(&self.nomad), Instant::now());
        let earlier = self.by_alloc.remove(subject);
        let Err(error) = &answer else {
            (self.outage, self.streak) = (None, 0);
            return answer;
        };
        self.board.count_error("nomad", error);
        let failure = |earlier: Option<Failure>| Failure {
            error: error.clone(),
            backoff: Backoff::after(
                earlier.map(|earlier| earlier.backoff),
                self.board.retry_wait(),
                now,
                fastrand::f64(),
            ),
        };
        self.streak = if matches!(error, Error::Hidden) { 0 } else { self.streak.saturating_add(1) };
        if matches!(error, Error::Unreachable { .. } | Error::Setup(_)) || self.streak >= STREAK {
            self.outage = Some(failure(self.outage.take()));
        }
        self.by_alloc.retain(|_, failure| now < failure.backoff.until + MEMORY);
        self.by_alloc.insert(subject.into(), failure(earlier));
        answer
    }
}
