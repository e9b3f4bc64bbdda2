//! `allocnet validate`.

use super::output;
use crate::cni::validate::{Findings, Shape};
use crate::store::read_limited;
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// A network's .conflist or .conf file, or the settings file, whose name ends in .toml
    #[arg(required = true, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    files: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn check(path: &Path) -> Findings {
    let bytes = match read_limited(path) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return Findings::of_error("there is no such file"),
        Err(error) => return Findings::of_error(format!("cannot read it: {error}")),
    };
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("toml") => Findings::of_settings(&bytes),
        Some("conflist") => Findings::of_network(&bytes, Shape::List),
        Some("conf") => Findings::of_network(&bytes, Shape::Single),
        _ => Findings::of_network(&bytes, Shape::Either),
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let results: Vec<_> = arguments.files.iter().map(|path| (path.to_string_lossy(), check(path))).collect();
    if arguments.json {
        let files = results.iter().map(|(file, Findings { errors, warnings })| {
            json!({ "file": file, "valid": errors.is_empty(), "errors": errors, "warnings": warnings })
        });
        output::json(out, &files.collect::<Value>())?;
    } else {
        for (file, Findings { errors, warnings }) in &results {
            for (level, lines) in [("error", errors), ("warning", warnings)] {
                lines.iter().try_for_each(|text| output::line(out, &format!("{file}: {level}: {text}")))?;
            }
            if errors.is_empty() {
                output::line(out, &format!("{file}: valid"))?;
            }
        }
    }
    let all_valid = results.iter().all(|(_, findings)| findings.errors.is_empty());
    Ok(if all_valid { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
