//! Asking Nomad without pestering it.

use super::board::Board;
use crate::agents::{Alloc, Error, Nomad, Result};
use crate::plan::pacing::Backoff;
use crate::plan::services::nomad_says;
use crate::plan::verdict::NomadSays;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After this many failures in a row, the fault is taken to be Nomad's and not the allocs'.
const STREAK: u32 = 3;
/// Longer than any wait, so that only the failures of allocs which are no longer asked about go.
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
    /// Learnt from an alloc, which needs no `agent:read` and is right behind a load balancer too.
    pub node_id: Option<String>,
}

impl Inquirer {
    pub fn new(board: &Arc<Board>, nomad: Nomad) -> Self {
        Self { board: board.clone(), nomad, outage: None, by_alloc: HashMap::new(), streak: 0, node_id: None }
    }

    /// `Over` is never settled here.
    pub fn ask(&mut self, id: &str, region: Option<&str>) -> NomadSays {
        match self.request(id, |nomad| nomad.alloc(id, region)) {
            Ok(Some(Alloc { node_id, status, .. })) => {
                self.node_id = Some(node_id).filter(|id| !id.is_empty());
                nomad_says(Some(&status))
            }
            Ok(None) => nomad_says(None),
            Err(error) => NomadSays::NoAnswer { why: error.to_string() },
        }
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
