//! Checks of the allocs whose sandbox is a pause container of Docker's.

use super::{Checked, Halt, Look, once};
use crate::agents::Docker;
use crate::kernel::procfs::tasks;
use crate::model::SandboxId;
use crate::ops::liveness::survey::Entry;
use crate::plan::doctor::{Finding, docker as decide};
use crate::plan::stranded::{self, Task, has_pause_container};
use crate::plan::verdict::Facts;
use crate::store::cni::allocs::{self, Cached};
use std::os::unix::fs::MetadataExt;

/// An alloc in libcni's cache, with its tasks.
pub type AttachedAlloc = (Cached, Vec<Task>);

pub fn attached_allocs<'a>(look: &'a Look) -> Checked<&'a Vec<AttachedAlloc>> {
    once(&look.attached_allocs, || {
        let (host, allocs) = (look.node()?.host.net_inode, allocs::list(|_| true)?);
        let mut found = if allocs.is_empty() { Default::default() } else { tasks::by_alloc(host, |_| true) };
        let with_tasks = |alloc: Cached| {
            let tasks = found.remove(&alloc.id).unwrap_or_default();
            (alloc, tasks)
        };
        Ok(allocs.into_iter().map(with_tasks).collect())
    })
}

pub fn stranded_tasks(look: &Look) -> Checked<Vec<Finding>> {
    let boot_time = look.node()?.boot_time;
    let finding = |(alloc, tasks): &AttachedAlloc| {
        Some(decide::stranded(&alloc.id, stranded::stranded(tasks)?, alloc.loss(boot_time)))
    };
    Ok(attached_allocs(look)?.iter().filter_map(finding).collect())
}

pub fn pause_containers(look: &Look) -> Checked<Vec<Finding>> {
    // Docker unmounts a sandbox's path when the container ends, while the tasks keep the namespace alive.
    let has_moved = |sandbox: &SandboxId| !sandbox.path.metadata().is_ok_and(|at| at.ino() == sandbox.inode);
    let finding = |entry: &Entry| {
        let (record, Facts::Sandbox(facts)) = (entry.record()?, &entry.facts) else { return None };
        if !has_pause_container(record) || facts.blind.is_some() || !has_moved(record.sandbox.as_ref()?) {
            return None;
        }
        Some(decide::moved_pause(record, facts.process.as_ref()?))
    };
    Ok(look.entries()?.iter().filter_map(finding).collect())
}

pub fn live_restore(look: &Look) -> Checked<Vec<Finding>> {
    let runs_in_docker =
        |(alloc, tasks): &AttachedAlloc| alloc.docker_sandbox().is_some() && !tasks.is_empty();
    if attached_allocs(look)?.iter().any(runs_in_docker) && !Docker::from_environment()?.has_live_restore()? {
        // live-restore is off by default, so this is advice and no fault.
        return Err(Halt::Noted(decide::NO_LIVE_RESTORE));
    }
    Ok(Vec::new())
}
