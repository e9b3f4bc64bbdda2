//! The daemon's threads for LAN pools. Each pool has a watcher that waits in a blocking query, and
//! a settler that acts on changes, calls and time. Each offer and claim has a thread of its own, so
//! that none waits for another.

use super::watcher::watch;
use crate::agents::Nomad;
use crate::cluster::host::socket::{Caller, UNKNOWN_REQUEST};
use crate::cluster::lan::host::requests::Request;
use crate::cluster::lan::keeper::Keeper;
use crate::cluster::lan::settler::Settler;
use crate::cluster::nomad::Registry;
use crate::cluster::record::Kind;
use crate::cluster::{self, Error};
use crate::daemon::board::Board;
use crate::daemon::log::Line;
use crate::model::EventKind;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// The wait before a turn that finishes what the last turn left. It doubles up to [`LAST_RETRY`].
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(32);

/// A message that starts a turn. Its caller, if any, is answered after the turn.
type Wake = Option<Caller>;

#[derive(Clone)]
struct Followed {
    keeper: Arc<Keeper>,
    settler: Sender<Wake>,
}

#[derive(Clone)]
pub struct LanPools {
    board: Arc<Board>,
    nomad: Nomad,
    followed: Arc<Mutex<BTreeMap<String, Followed>>>,
}

/// Returns whether the thread has started.
fn spawn(pool: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let report = |error: &std::io::Error| {
        Line::error("pool_problem", format!("cannot start a thread for pool {pool}: {error}")).write();
    };
    thread::Builder::new().spawn(work).inspect_err(report).is_ok()
}

impl LanPools {
    pub fn new(board: &Arc<Board>, nomad: &Nomad) -> Self {
        Self { board: board.clone(), nomad: nomad.clone(), followed: Arc::default() }
    }

    fn followed(&self) -> MutexGuard<'_, BTreeMap<String, Followed>> {
        self.followed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Follows the pool if Nomad has it as a LAN pool, and says whether it does.
    pub fn adopt(&self, registry: &Registry) -> cluster::Result<bool> {
        self.board.state().metrics.nomad_requests += 1;
        let Ok(Some(Kind::Lan(definition))) = registry.find_kind() else { return Ok(false) };
        self.follow(&registry.pool).remember(&definition).map(|()| true)
    }

    pub fn follow(&self, name: &str) -> Arc<Keeper> {
        self.start(name).keeper
    }

    fn start(&self, name: &str) -> Followed {
        let mut all = self.followed();
        if let Some(followed) = all.get(name) {
            return followed.clone();
        }
        let (registry, (settler, wakes)) = (Registry::new(&self.nomad, name), mpsc::channel());
        let keeper = Arc::new(Keeper::new(registry.clone(), &self.board.settings));
        let followed = Followed { keeper: keeper.clone(), settler: settler.clone() };
        let (pools, board) = (self.clone(), self.board.clone());
        // Without its settler no claim would be released, so the next request tries again.
        if spawn(name, move || pools.settle(&keeper, &wakes)) {
            spawn(name, move || watch(&board, &registry, |_| settler.send(None).is_ok()));
            all.insert(name.into(), followed.clone());
        }
        followed
    }

    pub fn ask(&self, caller: Caller, name: &str, request: Value) {
        let Ok(request) = serde_json::from_value(request) else {
            return caller.answer(Some(UNKNOWN_REQUEST.into()));
        };
        let Followed { keeper, settler } = self.start(name);
        match request {
            Request::Settle => drop(settler.send(Some(caller))),
            Request::Claim(changes) => {
                spawn(name, move || caller.reply(keeper.claim(&changes)));
            }
            Request::Offer { attachment, requested, in_use } => {
                spawn(name, move || caller.reply(keeper.offer(attachment, &requested, &in_use)));
            }
        }
    }

    fn settle(&self, keeper: &Keeper, wakes: &Receiver<Wake>) {
        let (board, name) = (&self.board, keeper.pool());
        let source = format!("LAN pool {name}");
        let problem = |text: String| Line::warning("pool_problem", text).with(json!({ "pool": name }));
        let mut settler = loop {
            match Settler::new(keeper) {
                Ok(settler) => break settler,
                Err(error) => board.post(&source, vec![problem(error.to_string())]),
            }
            thread::sleep(FIRST_RETRY);
        };
        let mut retry = FIRST_RETRY;
        loop {
            let woken = wakes.recv_timeout(if settler.is_unsettled { retry } else { LAST_RETRY });
            retry = if woken.is_ok() { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
            let callers: Vec<Caller> = woken.into_iter().chain(wakes.try_iter()).flatten().collect();
            let problems = match settler.turn() {
                Err(Error::Refused(_)) if keeper.forget_if_deleted().unwrap_or(false) => break,
                turn => turn.unwrap_or_else(|error| vec![error.to_string()]),
            };
            for event in settler.node.take_events() {
                let line = match event.kind {
                    EventKind::Warned => Line::warning("lan_address", event.reason),
                    _ => Line::info("lan_address", event.reason),
                };
                line.with(json!({ "pool": name, "id": event.id, "addresses": event.addresses })).write();
            }
            settler.figures.problems = problems.len();
            board.post(&source, problems.into_iter().map(problem).collect());
            board.state().metrics.nomad_requests += keeper.ledger.take_requests();
            board.state().metrics.lan_pools.insert(name.into(), settler.figures.clone());
            callers.into_iter().for_each(|caller| caller.answer(None));
        }
        board.post(&source, Vec::new());
        board.state().metrics.lan_pools.remove(name);
        self.followed().remove(name);
    }
}
