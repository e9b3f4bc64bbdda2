//! Tasks that run in another network namespace than the one that was attached for their alloc.
//!
//! Under Docker, an alloc's sandbox belongs to its pause container. Docker restarts that container
//! in a new, empty namespace without telling Nomad, and each task that starts later joins it there.

use super::verdict::Process;
use crate::model::Record;
use std::net::IpAddr;
use std::path::Path;

/// A task of an alloc, standing for all of the alloc's tasks in one network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    pub process: Process,
    /// The namespace's inode. It is never the host's.
    pub namespace: u64,
    /// The namespace's cookie, which is unique within a boot.
    pub cookie: u64,
    /// The namespace's addresses, other than loopback and link-local ones.
    pub addresses: Vec<IpAddr>,
    pub shares_with_pause: bool,
}

/// A task that would stay outside if the namespace `sandbox` were attached for its alloc. `former`
/// are the addresses that the alloc had. A task with other addresses has a network of its own.
pub fn left_behind<'a>(tasks: &'a [Task], sandbox: u64, former: &[IpAddr]) -> Option<&'a Task> {
    let needs_sandbox = |task: &&Task| {
        task.addresses.is_empty() || task.addresses.iter().any(|address| former.contains(address))
    };
    tasks.iter().filter(|task| task.namespace != sandbox).find(needs_sandbox)
}

/// Why ADD does not leave `task` behind.
pub fn refusal(alloc: &str, task: &Task) -> String {
    format!(
        "{} of {alloc} runs in another network namespace, as after a restart of dockerd, and would have no \
         network; stop it, or let Nomad reschedule the alloc",
        task.process
    )
}

/// A task that should have the alloc's network and has none. Beside tasks that have a network, a
/// task that is alone in an empty namespace has chosen that, as with Docker's `network_mode = "none"`.
pub fn stranded(tasks: &[Task]) -> Option<&Task> {
    let all_are_cut_off = tasks.iter().all(|task| task.addresses.is_empty());
    tasks.iter().find(|task| task.addresses.is_empty() && (task.shares_with_pause || all_are_cut_off))
}

/// Whether Nomad's Docker driver would name a sandbox by this path, which is Docker's `netns/SHORT-ID`.
pub fn is_docker_sandbox(path: &Path) -> bool {
    const SHORT_ID: usize = 12;
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_short_id = name.len() == SHORT_ID && name.iter().all(u8::is_ascii_hexdigit);
    is_short_id && path.parent().is_some_and(|folder| folder.ends_with("netns"))
}

/// Whether the record is of a Nomad alloc whose sandbox Docker made.
pub fn has_pause_container(record: &Record) -> bool {
    record.key.is_nomad_alloc()
        && record.sandbox.as_ref().is_some_and(|sandbox| is_docker_sandbox(&sandbox.path))
}

/// The name that Nomad gives an alloc's pause container.
pub fn pause_container(alloc: &str) -> String {
    format!("nomad_init_{alloc}")
}

/// How a stranded alloc lost its network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Reboot,
    PauseRestarted,
    /// The sandbox is not Docker's.
    Detached,
}

impl Loss {
    pub fn explain(self, task: &Task) -> String {
        let why = match self {
            Self::Reboot => {
                "after the reboot, Docker started the pause container anew, and Nomad before 1.9.5 calls no \
                 plugin then"
            }
            Self::PauseRestarted => {
                "Docker started the pause container anew, as it does after a kill or when dockerd restarts \
                 without live-restore"
            }
            Self::Detached => "its interface was removed, or its sandbox replaced",
        };
        format!("{} runs in a namespace with no network: {why}", task.process)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMER: [u8; 4] = [172, 26, 64, 2];
    const OTHER: [u8; 4] = [172, 17, 0, 2];

    fn task(namespace: u64, address: Option<[u8; 4]>, shares_with_pause: bool) -> Task {
        let process = Process { pid: 1, name: "web".into() };
        Task {
            process,
            namespace,
            cookie: namespace,
            addresses: Vec::from_iter(address.map(IpAddr::from)),
            shares_with_pause,
        }
    }

    #[test]
    fn only_a_task_without_a_network_of_its_own_is_left_behind() {
        for (task, expected) in [
            (task(1, None, true), false),
            (task(2, None, false), true),
            (task(2, Some(FORMER), false), true),
            (task(2, Some(OTHER), false), false),
        ] {
            let tasks = [task];
            assert_eq!(left_behind(&tasks, 1, &[FORMER.into()]).is_some(), expected, "{tasks:?}");
        }
    }

    #[test]
    fn beside_a_connected_task_only_the_pause_containers_namespace_is_stranded() {
        let connected = task(1, Some(FORMER), false);
        assert!(stranded(&[task(2, None, false)]).is_some());
        assert!(stranded(&[connected.clone(), task(2, None, true)]).is_some());
        assert!(stranded(&[connected, task(2, None, false)]).is_none());
        assert!(stranded(&[]).is_none());
    }

    #[test]
    fn dockers_sandboxes_are_told_from_nomads_own() {
        for (path, expected) in [
            ("/var/run/docker/netns/5d7b066fbc83", true),
            ("/proc/4711/ns/net", false),
            ("/var/run/netns/5d7b066f-bc83-bfa6-600f-cf546ec63aa5", false),
            ("/run/sandboxes/5d7b066fbc83", false),
        ] {
            assert_eq!(is_docker_sandbox(Path::new(path)), expected, "{path}");
        }
    }
}
