//! `allocnet doctor`.

use crate::cli::output::{self, BAD, BOLD, DOUBTFUL, GOOD, cell, styled};
use crate::cli::require_root;
use crate::doctor::{Options, Outcome, examine};
use crate::model::listed;
use crate::plan::doctor::Severity;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::process::ExitCode;

/// How many findings of one check are printed without `--verbose`.
const SHOWN: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Ask neither Nomad nor Consul
    #[arg(long)]
    local: bool,
    /// This node's ID in Nomad, if NOMAD_ADDR is not this node's agent
    #[arg(long, value_name = "ID", conflicts_with = "local")]
    node_id: Option<String>,
    /// Print every check and every finding
    #[arg(long)]
    verbose: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    require_root()?;
    let outcomes = examine(&Options { local: arguments.local, node_id: arguments.node_id.clone() });
    let healthy = outcomes.iter().all(|outcome| outcome.severity() < Some(Severity::Problem));
    if arguments.json {
        output::json(
            out,
            &json!({ "healthy": healthy, "checks": outcomes.iter().map(to_json).collect::<Value>() }),
        )?;
    } else {
        print(&outcomes, arguments.verbose, out)?;
    }
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn status(outcome: &Outcome) -> &'static str {
    match (outcome.severity(), &outcome.skipped) {
        (Some(Severity::Problem), _) => "problem",
        (Some(Severity::Warning), _) => "warning",
        (None, Some(_)) => "skipped",
        (None, None) => "ok",
    }
}

fn to_json(outcome: &Outcome) -> Value {
    let Outcome { check, findings, skipped, note } = outcome;
    json!({ "name": check, "status": status(outcome), "skipped": skipped, "note": note, "findings": findings })
}

/// The worst comes last, where a terminal still shows it.
fn print(outcomes: &[Outcome], verbose: bool, out: &mut impl Write) -> io::Result<()> {
    let with = |wanted: &'static str| outcomes.iter().filter(move |outcome| status(outcome) == wanted);
    for outcome in with("ok").filter(|_| verbose) {
        writeln!(out, "{}       {}", styled(GOOD, "ok"), outcome.check)?;
    }
    let skipped: Vec<&Outcome> = with("skipped").collect();
    for alike in skipped.chunk_by(|a, b| !verbose && a.skipped == b.skipped) {
        let (names, why) = match alike {
            [only] => (only.check.to_owned(), &only.skipped),
            [first, rest @ ..] => (format!("{} and {} more", first.check, rest.len()), &first.skipped),
            [] => continue,
        };
        writeln!(out, "skipped  {names}: {}", cell(why.as_deref().unwrap_or_default()))?;
    }
    for (check, note) in outcomes.iter().filter_map(|outcome| Some((outcome.check, outcome.note?))) {
        writeln!(out, "note     {check}: {note}")?;
    }
    for outcome in with("warning").chain(with("problem")) {
        print_findings(outcome, if verbose { usize::MAX } else { SHOWN }, out)?;
    }
    let counts =
        [("ok", "ok"), ("skipped", "skipped"), ("warning", "with a warning"), ("problem", "with a problem")];
    let counts = counts.map(|(status, words)| (with(status).count(), words));
    let counts =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, words)| format!("{count} {words}"));
    let verdict = match with("problem").next() {
        Some(_) => styled(BAD, "Needs attention"),
        None => styled(GOOD, "No problems"),
    };
    writeln!(out, "\n{verdict}. {} checks: {}", outcomes.len(), listed(counts))
}

fn print_findings(outcome: &Outcome, limit: usize, out: &mut impl Write) -> io::Result<()> {
    let style = if outcome.severity() == Some(Severity::Problem) { BAD } else { DOUBTFUL };
    writeln!(out, "\n{}  {}", styled(style, status(outcome)), styled(BOLD, outcome.check))?;
    let mut findings: Vec<_> = outcome.findings.iter().collect();
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    findings.truncate(limit);
    for alike in findings.chunk_by(|a, b| a.remedy == b.remedy) {
        alike.iter().try_for_each(|finding| writeln!(out, "  cause:   {}", cell(&finding.cause)))?;
        alike.iter().take(1).try_for_each(|finding| writeln!(out, "  remedy:  {}", cell(&finding.remedy)))?;
    }
    match outcome.findings.len() - findings.len() {
        0 => Ok(()),
        more => writeln!(out, "  and {more} more, which --verbose shows"),
    }
}
