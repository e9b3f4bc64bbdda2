//! The passes, and when they are made.

mod snapshot;
mod watchlist;

use super::board::{self, Allocs, Board};
use super::inquirer::Inquirer;
use super::log::Line;
use crate::agents::Nomad;
use crate::guard;
use crate::model::{EventKind, Key, Record};
use crate::ops::commands::collect::{Options, Report, collect};
use crate::ops::commands::usage::usage;
use crate::ops::liveness::survey::Entry;
use crate::ops::{self, Node};
use crate::plan::daemon::grace::Grace;
use crate::plan::verdict::{Facts, NomadSays, SandboxFacts, State};
use crate::store::daemon_state::{Instance, Note};
use crate::store::{self, Store, Tail};
use serde_json::{Value, json};
use snapshot::Snapshot;
use std::process::ExitCode;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};
use watchlist::Watchlist;

/// How often the watched PIDs are polled.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The shortest pause before a pass that is brought forward.
const MIN_PAUSE: Duration = Duration::from_secs(2);
/// Nomad learns of an alloc's end a little after its last process has exited. For this long after
/// the exit, Nomad is asked again after each [`MIN_PAUSE`].
const NOMAD_LAG: Duration = Duration::from_secs(20);
/// Hints expire with time alone, so even an unchanged node gets a full pass after this many short ones.
const MAX_SHORT_PASSES: u32 = 9;
/// Added to each deadline, so that the grace periods that began in one pass also end in one pass.
pub const GRACE_SLACK: Duration = Duration::from_millis(250);

/// An attachment's key, its sandbox's cookie, and when its record was made. A new ADD under the same
/// key is a new incarnation, whose grace period starts over.
type Incarnation = (Key, Option<u64>, u64);

pub struct Passes {
    board: Arc<Board>,
    inquirer: Inquirer,
    /// Absent in a dry run.
    instance: Option<Instance>,
    store: Store,
    events: Tail,
    grace: Grace<Incarnation>,
    watchlist: Watchlist,
    /// The last pass found an alloc with no process that Nomad holds to be active.
    nomad_lags: bool,
    /// Until this time, Nomad is asked about such an alloc after each [`MIN_PAUSE`].
    retry_until: Instant,
    /// The node before the last full pass, if that pass had nothing to do or to report.
    snapshot: Option<Snapshot>,
    short_passes_left: u32,
}

impl Passes {
    pub fn new(board: &Arc<Board>, nomad: Nomad, instance: Option<Instance>) -> Self {
        let store = Store::from_environment();
        Self {
            board: board.clone(),
            inquirer: Inquirer::new(board, nomad),
            instance,
            events: store.tail(),
            store,
            grace: Grace::new(board.settings.grace),
            watchlist: Watchlist::default(),
            nomad_lags: false,
            retry_until: Instant::now(),
            snapshot: None,
            short_passes_left: 0,
        }
    }

    /// Makes passes until the daemon is told to stop.
    pub fn run(mut self) -> ExitCode {
        let interval = self.board.settings.interval;
        loop {
            if !self.short_pass() {
                self.pass();
            }
            let ended = Instant::now();
            let retries = self.nomad_lags && ended < self.retry_until;
            let pause = if retries { MIN_PAUSE.min(interval) } else { interval };
            let deadlines = self.deadlines().map(|deadline| deadline + GRACE_SLACK);
            let mut next = deadlines.fold(ended + pause, Instant::min);
            loop {
                let wake =
                    if self.watchlist.is_empty() { next } else { next.min(Instant::now() + POLL_INTERVAL) };
                if !self.board.sleep_until(wake) {
                    return ExitCode::SUCCESS;
                }
                if wake == next {
                    break;
                }
                if self.watchlist.del_is_overdue(&self.store) {
                    next = next.min(ended + MIN_PAUSE);
                }
            }
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.grace.deadlines()
    }

    /// Counts a pass without making it, if nothing has changed since a full pass that had nothing to
    /// do. Returns false if a full pass is needed.
    fn short_pass(&mut self) -> bool {
        let Some(snapshot) = self.snapshot.take().filter(|_| self.short_passes_left > 0) else {
            return false;
        };
        let is_unchanged =
            |node: &Node| self.watchlist.every_lease_has_its_process() && snapshot.is_current(node);
        let Some(node) = Node::open().ok().filter(is_unchanged) else { return false };
        self.snapshot = Some(snapshot);
        self.short_passes_left -= 1;
        self.read_guard_counters(&node);
        self.count_pass(true).metrics.short_passes += 1;
        self.save_note(node.boot);
        true
    }

    /// A full pass. Returns whether every step went well.
    pub fn pass(&mut self) -> bool {
        let started = Instant::now();
        self.nomad_lags = false;
        let outcome = Node::open().and_then(|node| self.collect(&node).map(|report| (node.boot, report)));
        self.grace.end_round();
        let (boot, report) = outcome.unwrap_or_else(|error| {
            (String::new(), Report { errors: vec![error.to_string()], ..Report::default() })
        });
        self.watchlist = Watchlist::of(&report.kept);
        self.log(&report);
        self.count(&report, started.elapsed());
        self.save_note(boot);
        report.errors.is_empty()
    }

    fn collect(&mut self, node: &Node) -> ops::Result<Report> {
        let options = Options { dry_run: self.board.settings.dry_run, ..Options::default() };
        // Without a snapshot, the next pass is a full one too.
        let snapshot = if self.board.settings.once { None } else { Snapshot::take(node).ok() };
        let mut report = collect(node, &options, |record| self.ask(record))?;
        match usage(node, &report.kept, &report.devices) {
            Ok(networks) => self.board.state().metrics.networks = networks,
            Err(error) => report.errors.push(error.to_string()),
        }
        self.read_guard_counters(node);
        let Report { freed, repaired, warnings, errors, .. } = &report;
        let is_quiet = freed.is_empty() && repaired.is_empty() && warnings.is_empty() && errors.is_empty();
        (self.snapshot, self.short_passes_left) = (snapshot.filter(|_| is_quiet), MAX_SHORT_PASSES);
        Ok(report)
    }

    /// The last figures stay if the tables cannot be read, which a full pass reports.
    fn read_guard_counters(&self, node: &Node) {
        if let Ok(counters) = guard::counters(node) {
            self.board.state().metrics.guarded = counters;
        }
    }

    fn ask(&mut self, record: &Record) -> NomadSays {
        if self.board.is_stopping() {
            return NomadSays::NotAsked;
        }
        let asked = Instant::now();
        if self.watchlist.contains(&record.key) {
            self.retry_until = asked + NOMAD_LAG;
        }
        let mut answer = self.inquirer.ask(record.key.id(), record.labels.region.as_deref());
        self.nomad_lags |= matches!(answer, NomadSays::Active { .. });
        if let NomadSays::Over { status, settled } = &mut answer {
            let incarnation =
                (record.key.clone(), record.sandbox.as_ref().map(|sandbox| sandbox.cookie), record.created);
            *settled = self.grace.has_lasted(incarnation, status, asked, Instant::now());
        }
        answer
    }

    fn log(&self, report: &Report) {
        let dry_run = self.board.settings.dry_run;
        let (freed, repaired) = if dry_run { ("would_free", "would_repair") } else { ("freed", "repaired") };
        let done =
            report.freed.iter().map(|entry| Line::info(freed, &entry.verdict.reason).with(fields(entry)));
        let done = done.chain(report.repaired.iter().map(|what| Line::info(repaired, what)));
        let mut standing: Vec<Line> =
            report.errors.iter().map(|error| Line::error("pass_failed", error)).collect();
        standing.extend(report.warnings.iter().map(|warning| Line::warning("warned", warning)));
        for entry in report.kept.iter().filter(|entry| entry.verdict.state == State::Unknown) {
            let line = match entry.verdict.cause {
                "grace_period" | "fresh_claim" => Line::info("waiting", &entry.verdict.reason),
                _ => Line::warning("unknown", &entry.verdict.reason),
            };
            standing.push(line.with(fields(entry)));
        }
        if dry_run {
            standing.extend(done);
        } else {
            done.for_each(|line| line.write());
        }
        self.board.post("pass", standing);
    }

    /// What short and full passes count alike.
    fn count_pass(&mut self, is_good: bool) -> MutexGuard<'_, board::State> {
        let mut refusals = 0;
        self.events.read(|event| refusals += u64::from(event.kind == EventKind::Refused));
        let mut state = self.board.state();
        if is_good {
            (state.last_good_pass, state.metrics.last_good_pass) = (Some(Instant::now()), Some(store::now()));
        }
        state.metrics.passes += 1;
        state.metrics.failed_passes += u64::from(!is_good);
        state.metrics.refusals += refusals;
        state
    }

    fn count(&mut self, report: &Report, duration: Duration) {
        let dry_run = self.board.settings.dry_run;
        let mut state = self.count_pass(report.errors.is_empty());
        state.running = Some(running_allocs(&report.kept));
        let metrics = &mut state.metrics;
        metrics.pass_duration = duration;
        if !dry_run {
            metrics.repairs_in_passes += report.repaired.len() as u64;
            report.freed.iter().for_each(|entry| *metrics.frees.entry(entry.verdict.cause).or_default() += 1);
        }
    }

    fn save_note(&self, boot: String) {
        let Some(instance) = &self.instance else { return };
        let (problems, state) = (self.board.problems(), self.board.state());
        let note = Note {
            time: store::now(),
            last_good_pass: state.metrics.last_good_pass,
            boot,
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            interval_seconds: self.board.settings.interval.as_secs_f64(),
            passes: state.metrics.passes,
            freed: state.metrics.frees.values().sum(),
            problems,
        };
        drop(state);
        let failure = instance.save(&note).err().map(|error| Line::warning("warned", error.to_string()));
        self.board.post("note", Vec::from_iter(failure));
    }
}

fn fields(entry: &Entry) -> Value {
    let (network, id, ifname) = entry.names();
    json!({
        "cause": entry.verdict.cause,
        "network": network,
        "id": id,
        "ifname": ifname,
        "job": entry.record().and_then(|record| record.labels.job.as_ref()),
        "addresses": entry.addresses(),
    })
}

fn running_allocs(entries: &[Entry]) -> Allocs {
    let runs = |entry: &&Entry| {
        matches!(entry.facts, Facts::Sandbox(SandboxFacts { process: Some(_), nomad_alloc: true, .. }))
    };
    let records = entries.iter().filter(runs).filter_map(Entry::record);
    records.map(|record| (record.key.id().to_owned(), record.labels.region.clone())).collect()
}
