//! `allocnet uninstall`.

use super::install::{Common, Report};
use crate::cli::open_node;
use crate::cluster::host::disk;
use crate::install::{self, Plan};
use crate::model::listed;
use crate::ops::liveness::survey::Entry;
use std::io::Write;
use std::process::ExitCode;

/// How many attachments a refusal names.
const NAMED: usize = 5;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Go ahead even though attachments depend on allocnet
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: Common,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let Arguments { force, common } = arguments;
    let node = open_node()?;
    let folders = common.folders(&node)?;
    let _lock = if folders.bin.exists() { common.lock(&folders)? } else { None };
    let plan = install::plan_uninstall(&folders)?;
    if plan.changes.is_empty() {
        let mut report = Report::of_applying(plan, common.dry_run);
        report.notes.push(format!("allocnet is not installed in {}.", folders.bin.display()));
        return report.print(common, out);
    }
    let mut dependents = install::dependents(&node)?;
    if !dependents.is_empty() && !force {
        let mut report = Report::of_applying(Plan::default(), common.dry_run);
        report.errors.push(refusal(&dependents));
        return report.print(common, out);
    }

    let mut report = Report::of_applying(plan, common.dry_run);
    if report.was_applied() {
        report.warnings.extend(install::leave(&node, &folders));
        // A call may have begun before its name was restored.
        dependents = install::dependents(&node)?;
    }
    if report.errors.is_empty() {
        let pools = disk::joined(&node.store).unwrap_or_default();
        report.warnings.extend(pools.iter().map(|pool| still_in_pool(&pool.membership.definition.name)));
        report.notes.extend(left_behind(&dependents));
        report.notes.push(format!(
            "The history and records stay in {}, and any nftables tables named allocnet until the next boot.",
            node.store.root().display()
        ));
    }
    report.print(common, out)
}

fn name(entry: &Entry) -> String {
    let (network, id, _) = entry.names();
    format!("{id} [{}] in {network}", listed(entry.addresses()))
}

fn refusal(dependents: &[Entry]) -> String {
    let more = (dependents.len() > NAMED).then(|| format!("and {} more", dependents.len() - NAMED));
    let names = listed(dependents.iter().take(NAMED).map(name).chain(more));
    format!("attachments depend on allocnet: {names}; drain the node first, or add --force")
}

fn still_in_pool(name: &str) -> String {
    format!(
        "this node's blocks in the cluster pool {name} stay claimed; run `allocnet pool leave {name}` from a copy of allocnet"
    )
}

fn left_behind(dependents: &[Entry]) -> Vec<String> {
    let attachment = |entry: &Entry| {
        let bindings = entry.record().into_iter().flat_map(|record| record.bindings());
        let ports = listed(bindings.map(|binding| binding.socket));
        let ports = if ports.is_empty() { ports } else { format!(", with {ports}") };
        format!("Left behind: {}{ports}", name(entry))
    };
    let consequences = [
        "These keep running, but nothing repairs their rules, and the reference plugins' CHECK fails for them.",
        "The reference plugins' DEL may fail for them, and leaves their port mappings to shadow new ones.",
        "After each has stopped, run `allocnet gc` from a copy of allocnet, or reboot.",
    ];
    let consequences = consequences.into_iter().filter(|_| !dependents.is_empty()).map(String::from);
    dependents.iter().map(attachment).chain(consequences).collect()
}
