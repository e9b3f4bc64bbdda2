//! Which threads are in which network namespace.

use super::host::net_inode;
use crate::kernel::unless;
use crate::plan::verdict::Process;
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The errors of reading in /proc about a thread that has just ended.
pub(super) const ENDED: [Errno; 2] = [Errno::ENOENT, Errno::ESRCH];

/// After the first, a round of a scan takes microseconds.
const MAX_ROUNDS: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pid: u32,
    tid: u32,
}

impl Thread {
    pub fn first_of(pid: u32) -> Self {
        Self { pid, tid: pid }
    }

    fn folder(self) -> PathBuf {
        format!("/proc/{}/task/{}", self.pid, self.tid).into()
    }

    pub fn namespace_path(self) -> PathBuf {
        self.folder().join("ns/net")
    }

    /// The thread's process, under the thread's own name. Nothing if the thread has ended or has left
    /// the namespace `inode`.
    pub fn process_in(self, inode: u64) -> Option<Process> {
        let name = name_at(&self.folder())?;
        // The name is read first, since an allocnet thread that visits a sandbox keeps the name
        // `VISITOR` until it has left.
        leads_to(&self.namespace_path(), inode).then_some(Process { pid: self.pid, name })
    }

    pub fn unnamed(self) -> Process {
        Process { pid: self.pid, name: "short-lived".into() }
    }
}

fn leads_to(link: &Path, inode: u64) -> bool {
    fs::read_link(link).is_ok_and(|name| name.to_str().and_then(net_inode) == Some(inode))
}

/// Whether the process's first thread is in the network namespace `inode`.
pub fn is_in(pid: u32, inode: u64) -> bool {
    leads_to(Path::new(&format!("/proc/{pid}/ns/net")), inode)
}

fn name_at(folder: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(folder.join("comm")).ok()?).trim_end().into())
}

pub(super) fn name(pid: u32) -> Option<String> {
    name_at(Path::new(&format!("/proc/{pid}")))
}

#[derive(Clone, Debug, Default)]
pub struct Threads {
    /// By the inode of their network namespace.
    pub by_namespace: HashMap<u64, Vec<Thread>>,
    /// Why some threads may be missing, if the scan could not see everything.
    pub blind: Option<String>,
}

/// The numbered entries of a folder in /proc.
pub fn numbered(folder: impl AsRef<Path>) -> io::Result<Vec<u32>> {
    let entries =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_str().and_then(|name| name.parse().ok())));
    entries.filter_map(Result::transpose).collect()
}

/// Finds every thread that lives throughout the scan, or a descendant of it. A task that keeps forking
/// and exiting is never where the listing had it, so the IDs given out meanwhile are visited too.
pub fn scan() -> Threads {
    let mut threads = Threads::default();
    if fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
        threads.blind = Some("/proc shows another PID namespace".into());
    }
    if let Err(why) = scan_until_complete(&mut threads) {
        threads.blind = Some(why);
    }
    threads
}

fn scan_until_complete(threads: &mut Threads) -> Result<(), String> {
    let unreadable =
        |pid: u32, error: io::Error| format!("the namespaces of PID {pid} cannot be read: {error}");
    let (mut visited_up_to, mut missing): (Option<u32>, Vec<u32>) = (None, Vec::new());
    for _ in 0..MAX_ROUNDS {
        // A fork has its ID a moment before /proc shows it, so a missing ID gets a second visit.
        for id in missing.drain(..) {
            visit(Thread { pid: id, tid: id }, &mut threads.by_namespace)
                .map_err(|error| unreadable(id, error))?;
        }
        let newest = newest_id().ok_or("/proc/loadavg cannot be read")?;
        match visited_up_to.replace(newest) {
            Some(visited) if visited <= newest => {
                for id in (visited + 1..=newest).rev() {
                    let found = visit(Thread { pid: id, tid: id }, &mut threads.by_namespace);
                    missing.extend((!found.map_err(|error| unreadable(id, error))?).then_some(id));
                }
                if missing.is_empty() {
                    return Ok(());
                }
            }
            // The first round, or the IDs have wrapped around.
            _ => {
                let pids = numbered("/proc").map_err(|error| format!("/proc cannot be listed: {error}"))?;
                for pid in pids.into_iter().filter(|pid| *pid != std::process::id()) {
                    if let Err(error) = scan_process(pid, &mut threads.by_namespace) {
                        threads.blind = Some(unreadable(pid, error));
                    }
                }
            }
        }
    }
    Err("processes start and end too fast for a complete search".into())
}

/// The ID that the kernel gave to a process or thread last.
fn newest_id() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().next_back()?.parse().ok()
}

fn scan_process(pid: u32, by_namespace: &mut HashMap<u64, Vec<Thread>>) -> io::Result<()> {
    for tid in unless(&ENDED, numbered(format!("/proc/{pid}/task")))?.unwrap_or_default() {
        visit(Thread { pid, tid }, by_namespace)?;
    }
    Ok(())
}

/// Files the thread under its namespace. Returns false if the thread has ended.
fn visit(thread: Thread, by_namespace: &mut HashMap<u64, Vec<Thread>>) -> io::Result<bool> {
    let name = match unless(&ENDED, fs::read_link(thread.namespace_path())) {
        // A thread that was reaped in the middle of the call gives "permission denied".
        Err(_) if !thread.folder().exists() => None,
        other => other?,
    };
    let inode = name.and_then(|name| net_inode(name.to_str()?));
    Ok(inode.map(|inode| by_namespace.entry(inode).or_default().push(thread)).is_some())
}

#[derive(Clone, Debug)]
pub struct Status {
    pub name: String,
    pub is_stopped: bool,
    pub age: Duration,
}

pub fn status(pid: u32) -> Option<Status> {
    const MILLISECONDS_PER_TICK: u64 = 10;
    /// The position of `starttime` among the fields that follow the name; see proc_pid_stat(5).
    const STARTTIME: usize = 19;
    let line = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    let (name, fields) = line.split_once('(')?.1.rsplit_once(") ")?;
    let start_ticks: u64 = fields.split(' ').nth(STARTTIME)?.parse().ok()?;
    let uptime: Duration = clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?.into();
    let age = uptime.checked_sub(Duration::from_millis(start_ticks.saturating_mul(MILLISECONDS_PER_TICK)))?;
    Some(Status { name: name.into(), is_stopped: fields.starts_with(['T', 't']), age })
}

/// The process that has the socket with this inode open.
pub fn socket_owner(inode: u32) -> Option<Process> {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let has_it = |pid: &u32| {
        let open = numbered(format!("/proc/{pid}/fd")).unwrap_or_default();
        open.iter().any(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|link| link == socket))
    };
    let pid = numbered("/proc").ok()?.into_iter().find(has_it)?;
    Some(Process { pid, name: name(pid)? })
}
