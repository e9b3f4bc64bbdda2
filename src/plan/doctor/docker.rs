//! What a restart of dockerd, or of a pause container, has left behind.

use super::Finding;
use crate::model::Record;
use crate::plan::stranded::{Loss, Task};
use crate::plan::verdict::Process;

pub const NO_LIVE_RESTORE: &str = "Docker's live-restore is off, so a restart of dockerd leaves its allocs without a \
    network; set \"live-restore\": true in /etc/docker/daemon.json and reload dockerd, or run the daemon with --reattach";

pub fn stranded(alloc: &str, task: &Task, loss: Loss) -> Finding {
    let replace = format!("`nomad alloc stop {alloc}`, so that Nomad places a new one");
    let remedy = match loss {
        Loss::Detached => format!("run {replace}"),
        Loss::Reboot | Loss::PauseRestarted => format!(
            "run the daemon with --reattach (`allocnet daemon --once --reattach` if none runs), which gives \
             it its address and ports back; or run {replace}"
        ),
    };
    Finding::problem(alloc, format!("alloc {alloc}: {}", loss.explain(task)), remedy)
}

/// `task` runs in the sandbox of `record`, which its pause container has left.
pub fn moved_pause(record: &Record, task: &Process) -> Finding {
    let id = record.key.id();
    let cause = format!(
        "the pause container of {} has left its sandbox; {task} still has the network, but a task that \
         restarts gets none, and a restart of the Nomad agent fails the alloc",
        record.describe()
    );
    let remedy = format!("run `nomad alloc stop {id}` at a convenient time, so that Nomad places a new one");
    Finding::warning(id, cause, remedy)
}

/// Docker would restart a container that is only killed. Nomad puts the alloc's ID in each container's name.
pub fn remove_containers(alloc: &str) -> String {
    format!("`docker rm --force $(docker ps --quiet --filter name={alloc})` and then `allocnet gc`")
}
