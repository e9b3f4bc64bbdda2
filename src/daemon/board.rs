//! What the daemon's threads share.

use super::log::Line;
use super::metrics::Metrics;
use crate::agents;
use crate::cni::DaemonSettings;
use std::collections::{BTreeMap, HashSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The note for `allocnet status` lists no more than this.
const MAX_PROBLEMS: usize = 20;
/// A pass may wait this long for locks and programs and still be healthy.
const SLOW_PASS: Duration = Duration::from_secs(60);

/// Allocs by ID, each with its region if that is known.
pub type Allocs = BTreeMap<String, Option<String>>;

#[derive(Debug, Default)]
pub struct State {
    pub metrics: Metrics,
    pub last_good_pass: Option<Instant>,
    /// The allocs whose sandbox had a process in the last pass. Nothing before the first pass.
    pub running: Option<Allocs>,
    standing: BTreeMap<String, Vec<Line>>,
    stopping: bool,
}

#[derive(Debug)]
pub struct Board {
    pub settings: DaemonSettings,
    state: Mutex<State>,
    stopped: Condvar,
}

impl Board {
    pub fn new(settings: DaemonSettings) -> Self {
        Self { settings, state: Mutex::default(), stopped: Condvar::new() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stop(&self) {
        self.state().stopping = true;
        self.stopped.notify_all();
    }

    pub fn is_stopping(&self) -> bool {
        self.state().stopping
    }

    /// False if the daemon is told to stop first.
    pub fn sleep_until(&self, time: Instant) -> bool {
        let length = time.saturating_duration_since(Instant::now());
        let woken = self.stopped.wait_timeout_while(self.state(), length, |state| !state.stopping);
        !woken.unwrap_or_else(PoisonError::into_inner).0.stopping
    }

    /// Replaces the lines that `source` has posted about the node, and logs only the new ones, so that a
    /// lasting condition is logged once.
    pub fn post(&self, source: &str, lines: Vec<Line>) {
        let known = self.state().standing.insert(source.into(), lines.clone());
        let mut known: HashSet<Line> = known.into_iter().flatten().collect();
        lines.iter().filter(|line| known.insert((*line).clone())).for_each(Line::write);
    }

    pub fn problems(&self) -> Vec<String> {
        let (state, mut seen) = (self.state(), HashSet::new());
        let problems = state.standing.values().flatten().filter_map(Line::problem);
        problems.filter(|problem| seen.insert(problem.clone())).take(MAX_PROBLEMS).collect()
    }

    /// Nomad and Consul have no part in this: a restart of the daemon would not cure them.
    pub fn is_healthy(&self) -> bool {
        self.state()
            .last_good_pass
            .is_some_and(|time| time.elapsed() < self.settings.interval * 3 + SLOW_PASS)
    }

    pub fn count_error(&self, api: &'static str, error: &agents::Error) {
        *self.state().metrics.api_errors.entry((api, error.kind())).or_default() += 1;
    }

    /// The first wait after a failed request.
    pub fn retry_wait(&self) -> Duration {
        self.settings.interval.clamp(Duration::from_millis(250), Duration::from_secs(30))
    }
}
