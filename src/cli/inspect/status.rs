//! `allocnet status`.

use crate::cli::output::{self, BAD, Cell, GOOD, cell, styled};
use crate::cli::{finish, open_node, pool};
use crate::cluster::host::disk;
use crate::guard::{self, Counters};
use crate::model::{listed, subnet_of};
use crate::ops::commands::collect::{LAST_GC_NOTE, LastGc};
use crate::ops::commands::usage::{BRIDGE_PORTS, PoolUse, Usage, usage};
use crate::ops::liveness::survey::{survey, without_nomad};
use crate::plan::doctor::is_nearly_full;
use crate::plan::verdict::State;
use crate::store::daemon_state::{self, Note};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::Write;
use std::process::ExitCode;

const BAR_WIDTH: u128 = 20;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let node = open_node()?;
    let mut survey = survey(&node, &[], without_nomad)?;
    let networks = usage(&node, &survey.entries, &survey.devices)?;
    let guarded = guard::counters(&node)?;
    let cluster_pools =
        disk::joined(&node.store).map_err(|error| survey.errors.push(error.to_string())).unwrap_or_default();
    let last_gc: Option<LastGc> = node.store.note(LAST_GC_NOTE)?;
    let is_running = daemon_state::is_running(&node.store);
    // A note outlives its daemon, and its problems may be long over.
    let note = daemon_state::last_note(&node.store)?.filter(|note| is_running && note.boot == node.boot);
    let problems = note.as_ref().map_or(&[][..], |note| &note.problems);
    if arguments.json {
        let last_gc = last_gc.map(|last| {
            json!({
                "time": output::timestamp(last.time),
                "this_boot": last.boot == node.boot,
                "freed": last.freed,
                "errors": last.errors,
            })
        });
        let networks = networks.iter().map(|(name, usage)| to_json(name, usage, guarded.get(name)));
        let status = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "last_gc": last_gc,
            "daemon": {
                "running": is_running,
                "pid": note.as_ref().map(|note| note.pid),
                "last_pass": note.as_ref().map(|note| output::timestamp(note.time)),
                "problems": problems,
            },
            "networks": networks.collect::<Value>(),
            "cluster_pools": pool::members_to_json(&cluster_pools),
        });
        output::json(out, &status)?;
        return Ok(finish(&survey.errors));
    }
    let last_gc = last_gc.map_or("never".into(), |last| {
        let boot = if last.boot == node.boot { "" } else { ", before this boot" };
        format!("{} ago{boot} ({} freed, {} errors)", output::age(last.time), last.freed, last.errors)
    });
    let daemon = describe_daemon(is_running, note.as_ref());
    let facts = [("Version", env!("CARGO_PKG_VERSION").to_owned()), ("Last gc", last_gc), ("Daemon", daemon)];
    let facts = facts.into_iter().chain(problems.iter().map(|problem| ("Problem", problem.clone())));
    output::facts(out, facts)?;
    writeln!(out)?;
    if networks.is_empty() {
        writeln!(out, "No networks yet: each appears with its first attachment")?;
    } else {
        let headings = ["Network", "Subnet", "Pool", "Leases", "Host Ports", "Bridge"];
        output::table(out, headings, networks.iter().flat_map(|(name, usage)| to_rows(name, usage)))?;
    }
    if !guarded.is_empty() {
        writeln!(out)?;
        let rows = guarded.iter().map(|(name, seen)| [cell(name), cell(seen.dropped), cell(seen.denied)]);
        output::table(out, ["Guarded Network", "Dropped Frames", "Denied Packets"], rows)?;
    }
    pool::print_members(&cluster_pools, out)?;
    Ok(finish(&survey.errors))
}

fn describe_daemon(is_running: bool, note: Option<&Note>) -> String {
    match note {
        Some(note) => format!("running (PID {}), last pass {} ago", note.pid, output::age(note.time)),
        None if is_running => "running, no pass yet".into(),
        None => "not running".into(),
    }
}

fn subnets(pool: &PoolUse) -> BTreeSet<ipnetwork::IpNetwork> {
    pool.set.0.iter().map(|range| subnet_of(range.subnet)).collect()
}

fn to_json(name: &str, usage: &Usage, guard: Option<&Counters>) -> Value {
    let pool = |pool: &PoolUse| {
        let capacity = u64::try_from(pool.set.capacity()).unwrap_or(u64::MAX);
        json!({ "subnets": subnets(pool), "used": pool.used, "capacity": capacity })
    };
    let count = |state| usage.leases.get(&state).unwrap_or(&0);
    let bridge =
        |(name, used): &(String, usize)| json!({ "name": name, "used": used, "capacity": BRIDGE_PORTS });
    let mut network = json!({
        "name": name,
        "pools": usage.pools.iter().map(pool).collect::<Value>(),
        "leases": { "live": count(State::Live), "dead": count(State::Dead), "unknown": count(State::Unknown) },
        "ports": { "holding": usage.ports_held, "waiting": usage.ports_awaited },
        "bridge": usage.bridge.as_ref().map(bridge),
    });
    if let Some(counters) = guard {
        network["guard"] = json!(counters);
    }
    network
}

/// A row for each pool.
fn to_rows(name: &str, usage: &Usage) -> Vec<[Cell; 6]> {
    let mut ports = usage.ports_held.len().to_string();
    if !usage.ports_awaited.is_empty() {
        ports += &format!(", {} awaited", usage.ports_awaited.len());
    }
    let leases = listed(usage.leases.iter().map(|(state, count)| format!("{count} {state}")));
    let bridge = usage.bridge.as_ref().map(|(name, used)| format!("{name} {used}/{BRIDGE_PORTS}"));
    let bridge = bridge.unwrap_or_default();
    let row = |subnets, bar| [cell(name), cell(subnets), bar, cell(&leases), cell(&ports), cell(&bridge)];
    match usage.pools.as_slice() {
        [] => vec![row(String::new(), cell(""))],
        pools => pools.iter().map(|pool| row(listed(subnets(pool)), bar(pool))).collect(),
    }
}

/// Empty only with no address in use, and full only with none left.
fn bar(pool: &PoolUse) -> Cell {
    let (used, capacity) = (pool.used as u128, pool.set.capacity());
    let filled = match used >= capacity {
        true => BAR_WIDTH,
        false => (used * BAR_WIDTH).div_ceil(capacity).min(BAR_WIDTH - 1),
    };
    let bar: String = (0..BAR_WIDTH).map(|at| if at < filled { '#' } else { '.' }).collect();
    let of =
        if capacity > u32::MAX.into() { format!("{:.1e}", capacity as f64) } else { capacity.to_string() };
    let style = if is_nearly_full(used, capacity) { BAD } else { GOOD };
    styled(style, format!("[{bar}] {used}/{of}"))
}
