//! `allocnet gc`.

use crate::model::{listed, printable};
use crate::ops::Node;
use crate::ops::collect::{Options, Report, collect};
use crate::ops::survey::{Entry, without_nomad};
use crate::plan::verdict::State;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Change nothing, and say what would be done
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also collect host-local's claims under this folder; may be repeated
    #[arg(long, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let options = Options { dry_run: arguments.dry_run, data_dirs: arguments.data_dir.clone() };
    let report = collect(&Node::open()?, &options, without_nomad)?;
    if arguments.json {
        writeln!(out, "{:#}", to_json(&report, options.dry_run))?;
    } else {
        print(&report, options.dry_run, out)?;
    }
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn unknown(report: &Report) -> impl Iterator<Item = &Entry> {
    report.kept.iter().filter(|entry| entry.verdict.state == State::Unknown)
}

fn to_json(report: &Report, dry_run: bool) -> Value {
    let lease = |entry: &Entry| {
        let (network, id, ifname) = entry.names();
        json!({ "network": network, "id": id, "ifname": ifname, "addresses": entry.addresses(), "reason": entry.verdict.reason })
    };
    json!({
        "dry_run": dry_run,
        "freed": report.freed.iter().map(lease).collect::<Value>(),
        "repaired": report.repaired,
        "unknown": unknown(report).map(lease).collect::<Value>(),
        "warnings": report.warnings,
        "errors": report.errors,
    })
}

fn print(report: &Report, dry_run: bool, out: &mut impl Write) -> io::Result<()> {
    let (free, repair) = if dry_run { ("would free", "would repair") } else { ("freed", "repaired") };
    let lease = |verb: &str, entry: &Entry| {
        let (network, id, _) = entry.names();
        let id = if id.is_empty() { "a torn claim" } else { id };
        format!("{verb} {id} [{}] in {network}: {}", listed(entry.addresses()), entry.verdict.reason)
    };
    let lines = report
        .freed
        .iter()
        .map(|entry| lease(free, entry))
        .chain(unknown(report).map(|entry| lease("left", entry)));
    for line in lines.chain(report.repaired.iter().map(|what| format!("{repair} {what}"))) {
        writeln!(out, "{}", printable(&line))?;
    }
    for (level, lines) in [("warning", &report.warnings), ("error", &report.errors)] {
        lines.iter().try_for_each(|line| writeln!(io::stderr(), "allocnet: {level}: {}", printable(line)))?;
    }
    let doubtful = unknown(report).count();
    writeln!(out, "{free} {}, kept {} ({doubtful} unknown)", report.freed.len(), report.kept.len())
}
