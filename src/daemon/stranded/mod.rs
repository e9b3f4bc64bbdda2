//! Noticing allocs whose tasks run in a namespace with no network, and with `--reattach`, curing them.
//!
//! libcni's cache names every alloc that Nomad has attached, also once its lease is freed. /proc is
//! searched only while some alloc has lost the Docker sandbox that the cache names, and otherwise
//! once in [`FULL_LOOK_INTERVALS`].

mod chain;
mod reattach;

use super::board::Board;
use super::log::Line;
use crate::agents::{self, Nomad};
use crate::kernel::Sandbox;
use crate::kernel::procfs::{processes, tasks};
use crate::ops::{self, Node};
use crate::plan::stranded::{self, Task};
use crate::store::cni::allocs::{self, Cached};
use crate::store::cni::libcni;
use reattach::Reattacher;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

const FULL_LOOK_INTERVALS: u32 = 30;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// The time between looks with `--reattach`.
const REATTACH_LOOK: Duration = Duration::from_secs(1);

/// Why a file of the cache needs no closer look. Each is checked with one system call at most.
enum Excuse {
    SandboxExists(PathBuf),
    /// The alloc has a network all the same, in the namespace of `task`. Its other tasks may restart
    /// elsewhere, so this excuse expires.
    Connected {
        task: Task,
        until: Instant,
    },
    /// Nothing but a full look is of use: the file is not a Docker alloc's, or the alloc is over.
    Ignored,
}

impl Excuse {
    fn holds(&self) -> bool {
        match self {
            Self::SandboxExists(path) => Sandbox::is_mounted_at(path),
            Self::Connected { task, until } => {
                Instant::now() < *until && processes::is_in(task.process.pid, task.namespace)
            }
            Self::Ignored => true,
        }
    }
}

/// The fields of a log line about the alloc.
fn fields(alloc: &Cached) -> Value {
    json!({ "id": alloc.id, "job": alloc.labels().job })
}

pub struct Watch {
    board: Arc<Board>,
    reattacher: Option<Reattacher>,
    /// By the name of the file in libcni's cache.
    excuses: HashMap<String, Excuse>,
    /// The warning about each stranded alloc, by its ID.
    warnings: BTreeMap<String, Line>,
    next_full_look: Instant,
}

impl Watch {
    pub fn new(board: &Arc<Board>, nomad: &Nomad) -> agents::Result<Self> {
        let reattacher =
            board.settings.reattach.then(|| Reattacher::new(board, nomad.clone())).transpose()?;
        let (excuses, warnings) = (HashMap::new(), BTreeMap::new());
        Ok(Self { board: board.clone(), reattacher, excuses, warnings, next_full_look: Instant::now() })
    }

    fn interval(&self) -> Duration {
        self.board.settings.interval.max(SHORTEST_INTERVAL)
    }

    pub fn run(mut self) -> ! {
        let pause =
            if self.reattacher.is_some() { self.interval().min(REATTACH_LOOK) } else { self.interval() };
        loop {
            self.round();
            sleep(pause);
        }
    }

    pub fn round(&mut self) {
        let failure = self.look().err().map(|error| format!("cannot look for stranded allocs: {error}"));
        self.board.post("stranded look", Vec::from_iter(failure.map(|why| Line::warning("warned", why))));
        self.publish();
    }

    fn publish(&self) {
        self.board.state().metrics.stranded = self.warnings.len();
        self.board.post("stranded", self.warnings.values().cloned().collect());
    }

    fn look(&mut self) -> ops::Result<()> {
        let is_full = Instant::now() >= self.next_full_look;
        if is_full {
            self.excuses.clear();
            self.next_full_look = Instant::now() + self.interval() * FULL_LOOK_INTERVALS;
        }
        self.excuses.retain(|_, excuse| excuse.holds());
        let mut allocs = allocs::list(|name| !self.excuses.contains_key(name))?;
        let warned = std::mem::take(&mut self.warnings);
        allocs.retain(|alloc| is_full || warned.contains_key(&alloc.id) || !self.excuse_by_sandbox(alloc));
        if let Some(reattacher) = &mut self.reattacher {
            reattacher.forget_all_but(&allocs, is_full);
        }
        if allocs.is_empty() {
            return Ok(());
        }

        let node = Node::open()?;
        let found = tasks::by_alloc(node.host.net_inode, |id| allocs.iter().any(|alloc| alloc.id == id));
        let tasks_of = |alloc: &Cached| found.get(&alloc.id).map_or(&[][..], Vec::as_slice);
        for alloc in &allocs {
            if let Some(task) = stranded::stranded(tasks_of(alloc)) {
                let line = Line::warning("stranded", alloc.loss(node.boot_time).explain(task));
                self.warnings.insert(alloc.id.clone(), line.with(fields(alloc)));
            }
        }
        self.publish();
        for alloc in &allocs {
            self.attend_to(alloc, tasks_of(alloc), &node.boot);
        }
        Ok(())
    }

    fn attend_to(&mut self, alloc: &Cached, tasks: &[Task], boot: &str) {
        let is_stranded = self.warnings.contains_key(&alloc.id);
        let is_dockers = alloc.docker_sandbox().is_some();
        if let Some(reattacher) = self.reattacher.as_mut().filter(|_| is_dockers)
            && (is_stranded || reattacher.has_begun(alloc, tasks, boot))
        {
            if reattacher.cure(alloc, tasks, boot) {
                self.warnings.remove(&alloc.id);
            }
        } else if is_stranded || self.excuse_by_sandbox(alloc) {
            // A stranded alloc gets no excuse, so that its warning ends when the fault does.
        } else if let Some(task) = tasks.iter().find(|task| alloc.has_address_in(task)) {
            let until = Instant::now() + self.interval();
            self.excuse(alloc, || Excuse::Connected { task: task.clone(), until });
        } else if self.reattacher.as_mut().is_some_and(|reattacher| reattacher.is_over(alloc)) {
            self.excuse(alloc, || Excuse::Ignored);
        }
    }

    /// Excuses the alloc and returns true, unless it had a Docker sandbox that is now gone.
    fn excuse_by_sandbox(&mut self, alloc: &Cached) -> bool {
        match alloc.docker_sandbox() {
            Some(path) if !Sandbox::is_mounted_at(path) => return false,
            Some(path) => self.excuse(alloc, || Excuse::SandboxExists(path.into())),
            None => self.excuse(alloc, || Excuse::Ignored),
        }
        true
    }

    fn excuse(&mut self, alloc: &Cached, excuse: impl Fn() -> Excuse) {
        self.excuses.extend(alloc.entries.iter().map(|entry| (libcni::file_name(&entry.key), excuse())));
    }
}
