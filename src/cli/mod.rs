//! The operator's commands.

mod change;
mod daemon;
mod inspect;
mod manual;
mod output;
mod pool;
mod validate;

use crate::ops::Node;
use change::{gc, install, release, uninstall};
use clap::{Parser, Subcommand};
use inspect::{doctor, history, leases, status};
use std::io::{self, Write};
use std::process::ExitCode;

/// Networking for Nomad allocations that survives reboots and skipped DELs
#[derive(Debug, Parser)]
#[command(name = "allocnet", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Say what is wrong on this node and what to do about it, changing nothing
    Doctor(doctor::Arguments),
    /// Show each network's use, the last gc and the daemon's state
    Status(status::Arguments),
    /// List the leases, each with its verdict
    Leases(leases::Arguments),
    /// Show who held an address or port, and why it was freed or refused
    History(history::Arguments),
    /// Free dead leases and repair the rules of live ones
    Gc(gc::Arguments),
    /// Keep freeing and repairing, with Nomad's word on each alloc
    Daemon(daemon::Arguments),
    /// Free one lease by hand
    Release(release::Arguments),
    /// Manage the address pools that span a cluster or a LAN
    Pool(pool::Arguments),
    /// Copy allocnet into the folder of CNI plugins, or upgrade it there
    Install(install::Arguments),
    /// Restore the original plugins and remove allocnet
    Uninstall(uninstall::Arguments),
    /// Check network configs and the settings file
    Validate(validate::Arguments),
    #[command(hide = true)]
    Manual(manual::Arguments),
}

pub fn run() -> ExitCode {
    let out = &mut io::BufWriter::new(output::Stdout);
    let status = match Cli::parse().command {
        Command::Doctor(arguments) => doctor::run(&arguments, out),
        Command::Status(arguments) => status::run(&arguments, out),
        Command::Leases(arguments) => leases::run(&arguments, out),
        Command::History(arguments) => history::run(&arguments, out),
        Command::Gc(arguments) => gc::run(&arguments, out),
        Command::Daemon(arguments) => daemon::run(&arguments),
        Command::Release(arguments) => release::run(&arguments, out),
        Command::Pool(arguments) => pool::run(&arguments, out),
        Command::Install(arguments) => install::run(&arguments, out),
        Command::Uninstall(arguments) => uninstall::run(&arguments, out),
        Command::Validate(arguments) => validate::run(&arguments, out),
        Command::Manual(arguments) => manual::run(&arguments),
    };
    let flushed = out.flush();
    status.and_then(|status| Ok(flushed.map(|()| status)?)).unwrap_or_else(|error| {
        output::complain(&error.to_string());
        ExitCode::FAILURE
    })
}

/// Root of a user namespace will do. Any other user could not read the node's state or see its sandboxes.
fn require_root() -> anyhow::Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "this command needs root; run it with sudo");
    Ok(())
}

fn open_node() -> anyhow::Result<Node> {
    require_root()?;
    Ok(Node::open()?)
}

/// The exit status of a command that went on past these errors.
fn finish(errors: &[String]) -> ExitCode {
    errors.iter().for_each(|error| output::complain(error));
    if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
