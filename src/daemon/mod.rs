//! The daemon. Each job has a thread, so that none waits on another's API:
//!
//! - [`passes`] frees the dead and repairs the living;
//! - [`rules`] repairs the rules as soon as another tool changes them;
//! - [`review`] reports on running allocs, and cleans Consul;
//! - [`stranded`] notices allocs that have lost their network, and reattaches them;
//! - [`pools`] claims the blocks and addresses of cluster pools, and follows the other nodes;
//! - [`endpoint`] serves the metrics.
//!
//! It may be killed at any time: a restart only starts the grace periods over.

mod board;
mod endpoint;
mod inquirer;
mod log;
mod metrics;
mod passes;
mod pools;
mod review;
mod rules;
mod services;
mod stranded;

use crate::agents::{Consul, Nomad};
use crate::cni::DaemonSettings;
use crate::model::listed;
use crate::store::Store;
use crate::store::daemon_state::Instance;
use anyhow::{Context, Result, anyhow};
use board::Board;
use log::Line;
use nix::sys::signal::{SigSet, Signal};
use passes::Passes;
use review::Review;
use serde_json::json;
use std::net::TcpListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use stranded::Watch;

/// How long TERM waits for a pass. Every step is safe to cut short, and Nomad kills after 5 s.
const LAST_PASS: Duration = Duration::from_secs(3);

enum Ending {
    Signal,
    Done(ExitCode),
    Failed(anyhow::Error),
}

pub fn run(settings: DaemonSettings) -> Result<ExitCode> {
    // Before any thread starts, so that each inherits the mask.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let nomad = Nomad::from_environment()?;
    let consul = settings.consul.then(Consul::from_environment).transpose()?;
    let instance = (!settings.dry_run).then(claim).transpose()?;
    let listen = |address| {
        TcpListener::bind(address).map_err(|error| anyhow!("cannot serve metrics on {address}: {error}"))
    };
    let listener = settings.metrics.map(listen).transpose()?;
    announce(&settings, &nomad, consul.as_ref());

    let board = Arc::new(Board::new(settings));
    let watch = Watch::new(&board, &nomad)?;
    let (sender, endings) = mpsc::channel();
    start(&sender, move || {
        signals.wait().map_or_else(|error| Ending::Failed(error.into()), |_| Ending::Signal)
    })?;
    if let Some(listener) = listener {
        let board = board.clone();
        start(&sender, move || endpoint::serve(&listener, &board))?;
    }
    let (passes, review) =
        (Passes::new(&board, nomad.clone(), instance), Review::new(&board, nomad.clone(), consul));
    if board.settings.once {
        let board = board.clone();
        start(&sender, move || Ending::Done(once(&board, passes, review, watch)))?;
    } else {
        if !board.settings.dry_run {
            let repairer = rules::Repairer::new(&board)?;
            start(&sender, move || Ending::Failed(repairer.run()))?;
            let board = board.clone();
            start(&sender, move || pools::serve(board, nomad))?;
        }
        start(&sender, move || Ending::Done(passes.run()))?;
        start(&sender, move || review.run())?;
        start(&sender, move || watch.run())?;
    }

    let mut ending = endings.recv()?;
    if let Ending::Signal = ending {
        board.stop();
        ending = endings.recv_timeout(LAST_PASS).unwrap_or(Ending::Signal);
    }
    Ok(match ending {
        Ending::Failed(error) => {
            Line::error("stopped", error.to_string()).write();
            ExitCode::FAILURE
        }
        Ending::Done(status) if board.settings.once => status,
        _ => {
            Line::info("stopped", "the daemon was told to stop").write();
            ExitCode::SUCCESS
        }
    })
}

fn claim() -> Result<Instance> {
    let store = Store::from_environment();
    Instance::claim(&store)?.with_context(|| {
        format!("another daemon runs on {}; stop it first, or use --dry-run", store.root().display())
    })
}

fn start(endings: &Sender<Ending>, job: impl FnOnce() -> Ending + Send + 'static) -> Result<()> {
    let endings = endings.clone();
    let started = std::thread::Builder::new().spawn(move || drop(endings.send(job())));
    started.map(drop).map_err(|error| anyhow!("cannot start a thread: {error}"))
}

fn announce(settings: &DaemonSettings, nomad: &Nomad, consul: Option<&Consul>) {
    let fields = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "dry_run": settings.dry_run,
        "interval_seconds": settings.interval.as_secs_f64(),
        "grace_seconds": settings.grace.as_secs_f64(),
    });
    let agents = listed([nomad.describe()].into_iter().chain(consul.map(Consul::describe)));
    Line::info("started", format!("the daemon asks {agents}")).with(fields).write();
    // A missing file is only a warning: it may come later, and local repair does not need it.
    for error in
        [nomad.check_files()].into_iter().chain(consul.map(Consul::check_files)).filter_map(Result::err)
    {
        Line::warning("api_error", error.to_string()).write();
    }
}

/// Runs `--once`: one round, and a second after any grace periods that the first began.
fn once(board: &Board, mut passes: Passes, mut review: Review, mut watch: Watch) -> ExitCode {
    let mut round = || {
        let good = passes.pass();
        review.round();
        watch.round();
        (good, passes.deadlines().chain(review.deadlines()).max())
    };
    let good = match round() {
        (good, Some(deadline)) => {
            let seconds = deadline.saturating_duration_since(Instant::now()).as_secs_f64();
            Line::info("waiting", "waiting out the grace period").with(json!({ "seconds": seconds })).write();
            if board.sleep_until(deadline) { round().0 } else { good }
        }
        (good, None) => good,
    };
    if good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
