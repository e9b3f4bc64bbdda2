//! The `CNI_*` environment variables.

use super::{Error, Result, Version};
use crate::model::{Labels, check_id, check_interface};
use std::ffi::OsString;

/// Longer labels are cut, so that a job's name cannot bloat records and the event log.
const MAX_LABEL_CHARS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

impl Command {
    /// The first version of the specification that has this command.
    pub fn since(self) -> Version {
        match self {
            Self::Add | Self::Del | Self::Version => Version::V010,
            Self::Check => Version::V040,
            Self::Gc | Self::Status => Version::V110,
        }
    }
}

/// The variables of one call. Those that its command does not need may be empty.
#[derive(Clone, Debug)]
pub struct Environment {
    pub command: Command,
    pub id: String,
    pub netns: String,
    pub ifname: String,
    pub args: String,
    pub path: String,
    pub allow_own_netns: bool,
}

impl Environment {
    pub fn read(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let bad = |variable: &'static str, problem: String| Error::Environment { variable, problem };
        let read = |variable: &'static str, required: bool| {
            let value = lookup(variable).unwrap_or_default();
            match value.into_string() {
                Ok(text) if required && text.is_empty() => Err(bad(variable, "is required".into())),
                Ok(text) => Ok(text),
                Err(_) => Err(bad(variable, "is not valid UTF-8".into())),
            }
        };
        let command = match read("CNI_COMMAND", true)?.as_str() {
            "ADD" => Command::Add,
            "DEL" => Command::Del,
            "CHECK" => Command::Check,
            "GC" => Command::Gc,
            "STATUS" => Command::Status,
            "VERSION" => Command::Version,
            other => {
                let problem = format!("{other:?} is not ADD, DEL, CHECK, GC, STATUS or VERSION");
                return Err(bad("CNI_COMMAND", problem));
            }
        };
        let in_sandbox = matches!(command, Command::Add | Command::Check);
        let on_attachment = in_sandbox || command == Command::Del;
        let environment = Self {
            command,
            id: read("CNI_CONTAINERID", on_attachment)?,
            netns: read("CNI_NETNS", in_sandbox)?,
            ifname: read("CNI_IFNAME", on_attachment)?,
            args: lookup("CNI_ARGS").unwrap_or_default().to_string_lossy().into_owned(),
            path: read("CNI_PATH", command != Command::Version)?,
            allow_own_netns: is_true(&read("CNI_NETNS_OVERRIDE", false)?),
        };
        if on_attachment {
            check_id(&environment.id).map_err(|problem| bad("CNI_CONTAINERID", problem))?;
            check_interface(&environment.ifname).map_err(|problem| bad("CNI_IFNAME", problem))?;
        }
        Ok(environment)
    }
}

fn is_true(text: &str) -> bool {
    text == "1" || text.eq_ignore_ascii_case("true")
}

/// The pairs of `CNI_ARGS`.
#[derive(Clone, Debug, Default)]
pub struct Args(pub Vec<(String, String)>);

impl Args {
    /// Unlike the reference plugins, this lets a value hold `=` and skips a piece without one:
    /// Nomad passes job names and JSON here unescaped.
    pub fn parse(text: &str) -> Self {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let pair = self.0.iter().rfind(|(name, _)| name == key);
        pair.map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn parsed_by<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, String>,
    ) -> Result<Option<T>> {
        let bad = |problem| Error::Environment { variable: "CNI_ARGS", problem: format!("{key}: {problem}") };
        self.get(key).map(|value| parse(value).map_err(bad)).transpose()
    }

    /// Refuses an unknown key unless `IgnoreUnknown` is on, as the reference plugins do. A misspelt
    /// `IP` or `MAC` must not pass unnoticed.
    pub fn check_known(&self) -> Result<()> {
        let known = |key: &str| matches!(key, "IP" | "MAC" | "IgnoreUnknown") || key.starts_with("NOMAD_");
        match self.0.iter().find(|(key, _)| !known(key)) {
            Some((key, _)) if !self.get("IgnoreUnknown").is_some_and(is_true) => {
                let problem = format!("has the unknown key {key:?}; remove it or add IgnoreUnknown=1");
                Err(Error::Environment { variable: "CNI_ARGS", problem })
            }
            _ => Ok(()),
        }
    }

    pub fn labels(&self) -> Labels {
        let label = |key: &str| self.get(key).map(|text| text.chars().take(MAX_LABEL_CHARS).collect());
        Labels {
            namespace: label("NOMAD_NAMESPACE"),
            job: label("NOMAD_JOB_ID"),
            group: label("NOMAD_GROUP_NAME"),
            region: label("NOMAD_REGION"),
        }
    }
}
