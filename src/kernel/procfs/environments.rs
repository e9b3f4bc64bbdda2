//! Which processes belong to which alloc, by the variable that Nomad gives every task.

use super::processes::{self, ENDED};
use crate::kernel::unless;
use crate::model::{UUID_LENGTH, is_uuid};
use std::collections::HashMap;
use std::fs;

const VARIABLE: &[u8] = b"NOMAD_ALLOC_ID=";

#[derive(Debug, Default)]
pub struct Tasks {
    /// One PID for each alloc ID.
    pub by_alloc: HashMap<String, u32>,
    /// Why some tasks may be missing, if the scan could not see everything.
    pub blind: Option<String>,
}

/// The allocs that the content of a process's `environ` names.
pub fn allocs_in(environment: &[u8]) -> impl Iterator<Item = &str> {
    let values = environment.split(|byte| *byte == 0).filter_map(|pair| pair.strip_prefix(VARIABLE));
    values.filter_map(|value| str::from_utf8(value).ok()).filter(|id| is_uuid(id))
}

pub fn scan() -> Tasks {
    let mut tasks = Tasks::default();
    let pids = processes::numbered("/proc").unwrap_or_else(|error| {
        tasks.blind = Some(format!("/proc cannot be listed: {error}"));
        Vec::new()
    });
    for pid in pids {
        // A server that sets its process title overwrites its environment. Nomad also puts the ID
        // in the task's cgroup and on its executor's command line.
        for place in ["cgroup", "cmdline"] {
            let text = fs::read(format!("/proc/{pid}/{place}")).unwrap_or_default();
            let ids = text
                .windows(UUID_LENGTH)
                .filter(|word| word.get(8) == Some(&b'-'))
                .filter_map(|word| str::from_utf8(word).ok());
            tasks.by_alloc.extend(ids.filter(|id| is_uuid(id)).map(|id| (id.to_owned(), pid)));
        }
        match unless(&ENDED, fs::read(format!("/proc/{pid}/environ"))) {
            Ok(environment) => {
                let environment = environment.unwrap_or_default();
                tasks.by_alloc.extend(allocs_in(&environment).map(|id| (id.to_owned(), pid)));
            }
            // A process that was reaped in the middle of the call gives "permission denied".
            Err(_) if fs::metadata(format!("/proc/{pid}")).is_err() => {}
            Err(error) => tasks.blind = Some(format!("the environment of PID {pid} cannot be read: {error}")),
        }
    }
    tasks
}
