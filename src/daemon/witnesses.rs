//! Noticing between passes that an alloc has ended without a DEL. This only brings a pass forward.

use crate::model::Key;
use crate::ops::survey::Entry;
use crate::plan::verdict::{Facts, SandboxFacts};
use crate::store::{Store, Stored};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

/// One process from each sandbox.
#[derive(Debug, Default)]
pub struct Witnesses {
    running: Vec<(Pid, Key)>,
    /// Attachments whose process had ended at the last look.
    ended: Vec<Key>,
}

impl Witnesses {
    pub fn of(entries: &[Entry]) -> Self {
        let witness = |entry: &Entry| match (&entry.facts, entry.record()) {
            (Facts::Sandbox(SandboxFacts { process: Some(process), .. }), Some(record)) => {
                Some((Pid::from_raw(process.pid.cast_signed()), record.key.clone()))
            }
            _ => None,
        };
        Self { running: entries.iter().filter_map(witness).collect(), ended: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.ended.is_empty()
    }

    /// Whether an attachment has outlived its process by a whole look. The usual DEL comes sooner.
    pub fn del_is_overdue(&mut self, store: &Store) -> bool {
        let overdue = self.ended.drain(..).any(|key| !matches!(store.load(&key), Ok(Stored::Missing)));
        // No signal is sent: this only asks whether the process exists.
        let ended = self.running.extract_if(.., |(pid, _)| kill(*pid, None) == Err(Errno::ESRCH));
        self.ended.extend(ended.map(|(_, key)| key));
        overdue
    }
}
