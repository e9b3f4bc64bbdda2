//! One pass of `allocnet gc` or of the daemon: free the dead, repair the living, report the rest.

use super::import;
use super::observe::Observer;
use super::repair::{self, Interfaces};
use super::survey::{self, Entry, Subject};
use super::{Failures, Node, Result, forwarding, free, leftovers, tidy};
use crate::kernel::Device;
use crate::model::{EventKind, Record};
use crate::plan::verdict::{Facts, NomadSays, State};
use crate::store::{self, Scope, Stored};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

pub const LAST_GC_NOTE: &str = "last-gc";

/// When the last pass ended, and what it did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastGc {
    /// Milliseconds since 1970.
    pub time: u64,
    pub boot: String,
    pub freed: usize,
    pub errors: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Change nothing, and report what would be done.
    pub dry_run: bool,
    /// Folders of claims beyond the usual ones.
    pub data_dirs: Vec<PathBuf>,
}

#[derive(Debug, Default)]
pub struct Report {
    pub freed: Vec<Entry>,
    /// Every other lease.
    pub kept: Vec<Entry>,
    /// The host's interfaces as the pass began.
    pub devices: Vec<Device>,
    pub repaired: Vec<String>,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
}

/// `ask` gives Nomad's word on one alloc. It is called after the leases were read, with no lock
/// held, and only for allocs whose sandbox exists and has no process.
pub fn collect(node: &Node, options: &Options, mut ask: impl FnMut(&Record) -> NomadSays) -> Result<Report> {
    let (mut report, mut failures) = (Report::default(), Failures::default());
    let Options { dry_run, data_dirs } = options;
    if !dry_run {
        failures.note(free_earlier_boots(node, &mut report.freed));
    }
    let mut survey = survey::survey(node, data_dirs, &mut ask)?;
    if !dry_run && failures.note(import::if_due(node, &survey, data_dirs)) == Some(true) {
        survey = survey::survey(node, data_dirs, &mut ask)?;
    }
    report.devices = survey.devices;
    failures.0.extend(survey.errors);
    let observer = Observer::new(node);
    for entry in survey.entries {
        let freed = entry.verdict.is_dead()
            && (*dry_run || failures.note(free::if_still_dead(node, &observer, &entry)) == Some(true));
        if freed { &mut report.freed } else { &mut report.kept }.push(entry);
    }

    if let Some(host) = failures.note(Interfaces::read(node, &report.devices)) {
        let living =
            report.kept.iter().filter(|entry| entry.verdict.state != State::Dead).filter_map(Entry::record);
        for record in living.filter(|record| node.is_current(record)) {
            let faults = failures.note(repair::faults(node, &host, record)).unwrap_or_default();
            if *dry_run {
                report.repaired.extend(faults.iter().map(|fault| format!("{}: {fault}", record.key.id())));
            } else if !faults.is_empty() {
                failures.note(repair::attachment(node, record));
            }
        }
    }
    if *dry_run {
        report.repaired.extend(failures.note(repair::rule_faults(node)).into_iter().flatten());
        report.repaired.extend(failures.note(leftovers::sweep(node, true)).into_iter().flatten());
    } else {
        let records: Vec<&Record> = report.kept.iter().filter_map(Entry::record).collect();
        let all_known = !report.kept.iter().any(|entry| matches!(entry.subject, Subject::Unreadable(_)));
        failures.note(repair::rules_of(node, &records, all_known));
        failures.note(leftovers::sweep(node, false));
        failures.note(forwarding::prune(node, &records));
        failures
            .note(node.pools(data_dirs.iter().cloned()).and_then(|pools| tidy::tidy(node, &pools, &records)));
        let last = LastGc {
            time: store::now(),
            boot: node.boot.clone(),
            freed: report.freed.len(),
            errors: failures.0.len(),
        };
        // Only `status` reads the note, so a full disk need not fail the pass for it.
        drop(node.store.lock(Scope::Collection).and_then(|_lock| node.store.save_note(LAST_GC_NOTE, &last)));
    }

    for event in node.take_events() {
        let line = if event.id.is_empty() { event.reason } else { format!("{}: {}", event.id, event.reason) };
        match event.kind {
            EventKind::Repaired | EventKind::Recovered => report.repaired.push(line),
            EventKind::Warned => report.warnings.push(line),
            _ => {}
        }
    }
    report.errors = failures.0;
    Ok(report)
}

/// A boot's first pass may find thousands of records that are dead at a glance. Freeing those
/// first spares every later step from reading them and their claims again. What fails here is
/// tried again, and reported, by the rest of the pass.
fn free_earlier_boots(node: &Node, freed: &mut Vec<Entry>) -> Result<()> {
    if node.store.note::<LastGc>(LAST_GC_NOTE)?.is_some_and(|last| last.boot == node.boot) {
        return Ok(());
    }
    let observer = Observer::new(node);
    for key in node.store.keys()? {
        if let Ok(Stored::Record(record)) = node.store.load(&key)
            && record.boot != node.boot
        {
            let entry = Entry::new(Subject::Record(record), Facts::EarlierBoot);
            if matches!(free::if_still_dead(node, &observer, &entry), Ok(true)) {
                freed.push(entry);
            }
        }
    }
    Ok(())
}
