//! Giving a stranded alloc its network back, if three sources agree: Docker names the namespace as
//! that of the alloc's pause container, /proc shows the alloc's tasks in it, and Nomad says `running`.
//! A task's environment alone proves nothing, since any process can set that.

use super::{chain, fields};
use crate::agents::{self, Alloc, Docker, Nomad};
use crate::daemon::board::Board;
use crate::daemon::log::Line;
use crate::kernel::Sandbox;
use crate::kernel::procfs::processes;
use crate::plan::daemon::alloc_status::NOT_FOUND;
use crate::plan::daemon::pacing::Backoff;
use crate::plan::stranded::{Task, pause_container};
use crate::plan::verdict::NomadSays;
use crate::store::Store;
use crate::store::cni::allocs::Cached;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The note that lists the allocs whose chain was begun and not finished. They may have an interface but
/// no ports, and without the note a restarted daemon could not tell them from healthy allocs.
const BEGUN_NOTE: &str = "reattach";
/// The first wait after an answer that was missing or not good enough.
const QUESTION_RETRY: Duration = Duration::from_millis(500);
/// The first wait after a chain that failed.
const CHAIN_RETRY: Duration = Duration::from_secs(5);

/// The sandbox in which a chain was begun. The chain is finished in no other sandbox.
#[derive(Deserialize, Serialize)]
struct Begun {
    boot: String,
    cookie: u64,
}

pub struct Reattacher {
    board: Arc<Board>,
    nomad: Nomad,
    docker: Docker,
    store: Store,
    begun: BTreeMap<String, Begun>,
    /// Why each alloc is not cured, and when it is tried again.
    setbacks: HashMap<String, (Line, Backoff)>,
    /// When Nomad was last asked about each alloc that has no task.
    asked: HashMap<String, Instant>,
    /// The allocs that Nomad has called over. After a skipped DEL, the cache names them for good.
    ended: HashSet<String>,
}

impl Reattacher {
    pub fn new(board: &Arc<Board>, nomad: Nomad) -> agents::Result<Self> {
        let store = Store::from_environment();
        Ok(Self {
            board: board.clone(),
            nomad,
            docker: Docker::from_environment()?,
            begun: store.note(BEGUN_NOTE).ok().flatten().unwrap_or_default(),
            store,
            setbacks: HashMap::new(),
            asked: HashMap::new(),
            ended: HashSet::new(),
        })
    }

    /// Forgets every alloc that is not in `allocs`. Ended allocs are listed, and so forgotten, only in a
    /// full look.
    pub fn forget_all_but(&mut self, allocs: &[Cached], is_full_look: bool) {
        let is_listed = |id: &String| allocs.iter().any(|alloc| alloc.id == *id);
        self.ended.retain(|id| !is_full_look || is_listed(id));
        let begun_before = self.begun.len();
        self.begun.retain(|id, _| is_listed(id));
        if self.begun.len() < begun_before && !self.board.settings.dry_run {
            // An entry that stays on disk names a sandbox that is no longer the alloc's.
            drop(self.store.save_note(BEGUN_NOTE, &self.begun));
        }
        self.asked.retain(|id, _| is_listed(id));
        self.setbacks.retain(|id, _| is_listed(id));
        self.publish();
    }

    fn publish(&self) {
        self.board.post("reattach", self.setbacks.values().map(|(line, _)| line.clone()).collect());
    }

    /// Whether a chain was left unfinished in the namespace of one of the alloc's `tasks`.
    pub fn has_begun(&self, alloc: &Cached, tasks: &[Task], boot: &str) -> bool {
        let begun = self.begun.get(&alloc.id).filter(|begun| begun.boot == boot);
        begun.is_some_and(|begun| tasks.iter().any(|task| task.cookie == begun.cookie))
    }

    /// Whether no task of the alloc will start again. Nomad is asked once an interval at most.
    pub fn is_over(&mut self, alloc: &Cached) -> bool {
        self.setbacks.remove(&alloc.id);
        if self.ended.contains(&alloc.id) {
            return true;
        }
        // The first question waits too, since most such allocs are about to restart or to get their DEL.
        let asked = self.asked.entry(alloc.id.clone()).or_insert_with(Instant::now);
        if asked.elapsed() < self.board.settings.interval {
            return false;
        }
        *asked = Instant::now();
        let says_over = |found: Alloc| matches!(found.says(), NomadSays::Over { .. });
        let is_over = self.ask(alloc).is_ok_and(|found| found.is_none_or(says_over));
        self.ended.extend(is_over.then(|| alloc.id.clone()));
        is_over
    }

    /// Whether the alloc has its network again.
    pub fn cure(&mut self, alloc: &Cached, tasks: &[Task], boot: &str) -> bool {
        let earlier = self.setbacks.get(&alloc.id).map(|(_, backoff)| *backoff);
        if earlier.is_some_and(|backoff| Instant::now() < backoff.until) || self.board.is_stopping() {
            return false;
        }
        let failed = |error: anyhow::Error| Line::warning("reattach_failed", format!("{error:#}"));
        let setback = match self.prove(alloc, tasks) {
            Err(error) => Some((failed(error), QUESTION_RETRY)),
            Ok(Proof::NotRunning(status)) => Some((
                Line::info("waiting", format!("it is not reattached while Nomad says {status}")),
                QUESTION_RETRY,
            )),
            Ok(Proof::Sandbox(_)) if self.board.settings.dry_run => {
                Some((Line::info("would_reattach", "it would get its addresses and ports back"), CHAIN_RETRY))
            }
            Ok(Proof::Sandbox(sandbox)) => {
                self.attach(alloc, &sandbox, boot).err().map(|error| (failed(error), CHAIN_RETRY))
            }
        };
        let is_cured = setback.is_none();
        if let Some((line, wait)) = setback {
            let backoff = Backoff::after(earlier, wait, Instant::now(), fastrand::f64());
            self.setbacks.insert(alloc.id.clone(), (line.with(fields(alloc)), backoff));
        } else {
            self.setbacks.remove(&alloc.id);
            self.board.state().metrics.reattachments += 1;
            Line::info("reattached", "it has its addresses and ports again").with(fields(alloc)).write();
        }
        self.publish();
        is_cured
    }

    fn prove(&self, alloc: &Cached, tasks: &[Task]) -> Result<Proof> {
        let name = pause_container(&alloc.id);
        let pause = self.docker.pause_of(&alloc.id)?.with_context(|| format!("Docker runs no {name}"))?;
        let sandbox =
            Sandbox::open(&pause.sandbox)?.filter(|found| processes::is_in(pause.pid, found.id.inode));
        let sandbox = sandbox.with_context(|| format!("the namespace of {name} cannot be seen from here"))?;
        // With a task in the sandbox, ADD refuses any other, so Nomad cannot move the alloc meanwhile.
        let (inside, outside): (Vec<_>, Vec<_>) =
            tasks.iter().partition(|task| task.namespace == sandbox.id.inode);
        ensure!(!inside.is_empty(), "none of its tasks runs in the namespace of {name}; replace the alloc");
        if let Some(task) = outside.iter().find(|task| alloc.has_address_in(task)) {
            anyhow::bail!(
                "{} still has the alloc's address in the old namespace; restart that task",
                task.process
            );
        }
        Ok(match self.ask(alloc)? {
            Some(found) => {
                found.hindrance().map_or(Proof::Sandbox(sandbox), |status| Proof::NotRunning(status.into()))
            }
            None => Proof::NotRunning(NOT_FOUND.into()),
        })
    }

    /// Asks Nomad directly. Nomad starts last after a reboot, and the inquirer's long waits after that
    /// outage would delay the cure.
    fn ask(&self, alloc: &Cached) -> agents::Result<Option<Alloc>> {
        self.board.state().metrics.nomad_requests += 1;
        self.nomad
            .alloc(&alloc.id, alloc.labels().region.as_deref())
            .inspect_err(|error| self.board.count_error("nomad", error))
    }

    fn attach(&mut self, alloc: &Cached, sandbox: &Sandbox, boot: &str) -> Result<()> {
        self.begun.insert(alloc.id.clone(), Begun { boot: boot.into(), cookie: sandbox.id.cookie });
        self.store.save_note(BEGUN_NOTE, &self.begun)?;
        alloc.entries.iter().try_for_each(|entry| chain::repeat(&self.store, entry, sandbox))?;
        self.begun.remove(&alloc.id);
        Ok(self.store.save_note(BEGUN_NOTE, &self.begun)?)
    }
}

enum Proof {
    /// The alloc runs in this sandbox. Holding it open keeps its identity while the chain runs.
    Sandbox(Sandbox),
    /// What Nomad says instead.
    NotRunning(String),
}
