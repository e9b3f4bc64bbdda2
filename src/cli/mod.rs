//! The operator's commands.

mod gc;
mod leases;

use crate::model::printable;
use clap::{Parser, Subcommand};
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
    /// Free dead leases and repair the rules of live ones
    Gc(gc::Arguments),
    /// List the leases, each with its verdict
    Leases(leases::Arguments),
}

pub fn run() -> ExitCode {
    let out = &mut io::BufWriter::new(io::stdout());
    let status = match Cli::parse().command {
        Command::Gc(arguments) => gc::run(&arguments, out),
        Command::Leases(arguments) => leases::run(&arguments, out),
    };
    match status.and_then(|status| Ok(out.flush().map(|()| status)?)) {
        Ok(status) => status,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            drop(writeln!(io::stderr(), "allocnet: {}", printable(&error.to_string())));
            ExitCode::FAILURE
        }
    }
}
