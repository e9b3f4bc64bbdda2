//! The daemon's threads for cluster pools. One answers the socket. Each routed pool has two more: a
//! watcher that waits in a blocking query, and a keeper that acts on lists, calls and time.

mod lan;
mod watcher;

use super::board::Board;
use super::log::Line;
use crate::agents::Nomad;
use crate::cluster;
use crate::cluster::host::disk;
use crate::cluster::host::socket::{self, Caller, Request};
use crate::cluster::keeper::Keeper;
use crate::cluster::nomad::Registry;
use crate::cluster::record::Listing;
use crate::cni::parse_pool_name;
use crate::model::{Event, EventKind};
use crate::store::Store;
use lan::LanPools;
use serde_json::json;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SendError, Sender};
use std::thread::{self, sleep};
use std::time::Duration;
use watcher::watch;

/// How soon the keeper notices a flushed table, a lost link or a block that is filling up.
const TICK: Duration = Duration::from_secs(1);
/// After the socket has failed to accept a call.
const PAUSE: Duration = Duration::from_millis(100);

enum Message {
    Listed(cluster::Result<Listing>),
    /// A plugin call needs this many blocks.
    Asked(Caller, usize),
}

struct Pools {
    board: Arc<Board>,
    nomad: Nomad,
    lan: LanPools,
    keepers: BTreeMap<String, Sender<Message>>,
}

/// Joins the pools that the node is in or is told to, and then those that plugin calls name.
pub fn serve(board: Arc<Board>, nomad: Nomad) -> ! {
    let store = Store::from_environment();
    let listener = socket::listen(&store);
    // A pool whose state is torn or unreadable gets a keeper too, which rebuilds or reports the state.
    let has_left = |name: &String| matches!(disk::membership(&store, name), Ok(Some(saved)) if !saved.joined);
    let saved = store.pool_names().unwrap_or_default().into_iter().filter(|name| !has_left(name));
    let (lan, lan_names) = (LanPools::new(&board, &nomad), store.lan_pool_names().unwrap_or_default());
    lan_names.iter().filter_map(|name| parse_pool_name(name).ok()).for_each(|name| drop(lan.follow(&name)));
    let mut pools = Pools { board: board.clone(), nomad, lan, keepers: BTreeMap::new() };
    for name in
        saved.chain(board.settings.pools.iter().cloned()).filter_map(|name| parse_pool_name(&name).ok())
    {
        if !pools.keepers.contains_key(&name) && !lan_names.contains(&name) {
            pools.start(&name, None);
        }
    }
    if let Err(error) = &listener
        && !(pools.keepers.is_empty() && lan_names.is_empty())
    {
        let path = store.daemon_socket();
        let message = format!(
            "cannot listen on {}: {error}; ADD cannot ask for a cluster pool's block or address",
            path.display()
        );
        board.post("socket", vec![Line::warning("pool_problem", message)]);
    }
    loop {
        match listener.as_ref().map(Caller::accept) {
            Ok(Ok(Some((caller, Request::Blocks { pool, count })))) => pools.ask(caller, &pool, count),
            Ok(Ok(Some((caller, Request::Lan { pool, request })))) => match parse_pool_name(&pool) {
                Ok(name) => pools.lan.ask(caller, &name, request),
                Err(problem) => caller.answer(Some(problem)),
            },
            Ok(Ok(None)) => {}
            Ok(Err(_)) => sleep(PAUSE),
            Err(_) => thread::park(),
        }
    }
}

impl Pools {
    fn ask(&mut self, caller: Caller, name: &str, count: usize) {
        let name = match parse_pool_name(name) {
            Ok(name) => name,
            Err(problem) => return caller.answer(Some(problem)),
        };
        let message = Message::Asked(caller, count);
        let sent = match self.keepers.get(&name) {
            Some(keeper) => keeper.send(message),
            None => Err(SendError(message)),
        };
        if let Err(SendError(message)) = sent {
            self.start(&name, Some(message));
        }
    }

    fn start(&mut self, name: &str, first: Option<Message>) {
        let (sender, messages) = mpsc::channel();
        first.into_iter().for_each(|message| drop(sender.send(message)));
        self.keepers.insert(name.into(), sender.clone());
        let (board, registry) = (self.board.clone(), Registry::new(&self.nomad, name));
        let (watcher, lan) = ((board.clone(), registry.clone()), self.lan.clone());
        let tell = move |listed| sender.send(Message::Listed(listed)).is_ok();
        let started = thread::Builder::new()
            .spawn(move || keep(&board, &lan, registry, &messages))
            .and_then(|_| thread::Builder::new().spawn(move || watch(&watcher.0, &watcher.1, tell)));
        if let Err(error) = started {
            Line::error("pool_problem", format!("cannot start a thread for pool {name}: {error}")).write();
        }
    }
}

fn keep(board: &Board, lan: &LanPools, registry: Registry, messages: &Receiver<Message>) {
    let name = registry.pool.clone();
    let source = format!("pool {name}");
    let problem = |text: String| Line::warning("pool_problem", text).with(json!({ "pool": name }));
    let mut keeper = match Keeper::new(registry.clone(), &board.settings) {
        Ok(keeper) => keeper,
        Err(error) => return board.post(&source, vec![problem(error.to_string())]),
    };
    // The keeper ends if only a plugin call named the pool, perhaps by mistake, and the node could not join.
    let is_given_up = |keeper: &Keeper| {
        !board.settings.pools.contains(&name)
            && !keeper.node.store.pool_folder(&name).state_path().exists()
            && keeper.figures.last_sync == 0
    };
    let (mut wait, mut requests) = (Duration::ZERO, 0);
    loop {
        let (mut listed, mut callers) = (None, Vec::new());
        for message in
            messages.recv_timeout(std::mem::replace(&mut wait, TICK)).into_iter().chain(messages.try_iter())
        {
            match message {
                Message::Listed(latest) => listed = Some(latest),
                Message::Asked(caller, count) => callers.push((caller, count)),
            }
        }
        if callers.is_empty() && keeper.has_left() {
            break;
        }
        // Only Nomad knows a new pool's kind.
        if (matches!(listed, Some(Ok(_))) || !callers.is_empty())
            && !keeper.membership().is_some_and(|membership| membership.joined)
        {
            let adopted = lan.adopt(&registry).map_err(|error| error.to_string());
            if adopted != Ok(false) {
                // The plugin finds the definition on disk, also if this answer never reaches it.
                callers.into_iter().for_each(|(caller, _)| caller.answer(adopted.clone().err()));
                break;
            }
        }
        keeper.turn(listed, callers.iter().map(|(_, count)| *count).max());
        let problems = keeper.problems();
        keeper.node.take_events().into_iter().for_each(|event| log_event(&name, event));
        board.post(&source, problems.iter().cloned().map(problem).collect());
        board.state().metrics.nomad_requests += keeper.figures.requests - requests;
        requests = keeper.figures.requests;
        board.state().metrics.cluster_pools.insert(name.clone(), keeper.figures);
        for (caller, count) in callers {
            let cause =
                || problems.first().cloned().unwrap_or("the daemon could not claim one; see its log".into());
            caller.answer((keeper.figures.own_blocks < count).then(cause));
        }
        if is_given_up(&keeper) {
            break;
        }
    }
    board.post(&source, Vec::new());
    board.state().metrics.cluster_pools.remove(&name);
}

fn log_event(pool: &str, event: Event) {
    let line = match event.kind {
        EventKind::Repaired => Line::info("repaired", event.reason),
        EventKind::Warned => Line::warning("pool_block", event.reason),
        _ => Line::info("pool_block", event.reason),
    };
    line.with(json!({ "pool": pool })).write();
}
