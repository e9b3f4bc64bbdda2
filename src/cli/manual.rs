//! The man pages and shell completions that `make dist` packs. Not for operators, so it is hidden.

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    folder: PathBuf,
}

pub fn run(Arguments { folder }: &Arguments) -> anyhow::Result<ExitCode> {
    let cli = super::Cli::command();
    // Completions would offer hidden subcommands too.
    let mut shown = Command::new("allocnet")
        .version(env!("CARGO_PKG_VERSION"))
        .about(cli.get_about().cloned().unwrap_or_default())
        .subcommands(cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    clap_mangen::generate_to(shown.clone(), folder)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut shown, "allocnet", folder)?;
    }
    Ok(ExitCode::SUCCESS)
}
