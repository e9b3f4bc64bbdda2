//! Whether a process of an alloc runs on this node: in its sandbox, or with its ID in the
//! environment, which also finds allocs on the host's network.

use super::Node;
use super::observe::{Observer, named_path};
use crate::kernel::Sandbox;
use crate::kernel::environments::{self, Tasks};
use crate::model::Record;
use crate::plan::services::Presence;
use std::cell::OnceCell;

/// It looks at each costly thing once, so make a new one for each decision.
pub struct Search<'a> {
    records: &'a [Record],
    observer: Observer<'a>,
    tasks: OnceCell<Tasks>,
}

impl<'a> Search<'a> {
    /// `records` are the node's current ones.
    pub fn new(node: &'a Node, records: &'a [Record]) -> Self {
        Self { records, observer: Observer::new(node), tasks: OnceCell::new() }
    }

    pub fn presence(&self, alloc: &str) -> Presence {
        let mut blind = None;
        for record in self.records.iter().filter(|record| record.key.id() == alloc) {
            let facts = self.observer.sandbox(record);
            if let Some(process) = facts.process {
                return Presence::Found(process.to_string());
            }
            blind = blind.or(facts.blind);
        }
        let tasks = self.tasks.get_or_init(environments::scan);
        if let Some(pid) = tasks.by_alloc.get(alloc) {
            return Presence::Found(format!("the process with PID {pid}"));
        }
        // Another plugin's attachment has no record, but Nomad names its sandbox all the same.
        let named = Sandbox::open(&named_path(alloc)).map_err(Into::into);
        match named
            .and_then(|found| found.map_or(Ok(None), |found| self.observer.process_in(&found.id, true)))
        {
            Ok(Some(process)) => Presence::Found(process.to_string()),
            Ok(None) => blind
                .or_else(|| tasks.blind.clone())
                .or_else(|| self.observer.hidden_processes())
                .map_or(Presence::Absent, Presence::Unknown),
            Err(error) => Presence::Unknown(error.to_string()),
        }
    }
}
