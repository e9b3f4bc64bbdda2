//! The daemon's log: one JSON object a line, on standard error.

use crate::model::printable;
use serde_json::{Value, json};
use std::io::Write;
use std::time::SystemTime;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    level: &'static str,
    pub event: &'static str,
    message: String,
    fields: Value,
}

impl Line {
    pub fn info(event: &'static str, message: impl Into<String>) -> Self {
        Self { level: "info", event, message: message.into(), fields: json!({}) }
    }

    pub fn warning(event: &'static str, message: impl Into<String>) -> Self {
        Self { level: "warning", ..Self::info(event, message) }
    }

    pub fn error(event: &'static str, message: impl Into<String>) -> Self {
        Self { level: "error", ..Self::info(event, message) }
    }

    /// `fields` is an object.
    pub fn with(self, fields: Value) -> Self {
        Self { fields, ..self }
    }

    /// The line as a sentence, if it needs the operator.
    pub fn problem(&self) -> Option<String> {
        let subject = ["service", "id"].into_iter().find_map(|key| self.fields[key].as_str());
        let subject = subject.map(|subject| format!("{subject}: ")).unwrap_or_default();
        (self.level != "info").then(|| subject + &self.message)
    }

    /// A log that cannot be written never stops the daemon.
    pub fn write(&self) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let message = printable(&self.message);
        let mut line = json!({ "time": time, "level": self.level, "event": self.event, "message": message });
        let fields = self.fields.as_object().into_iter().flatten();
        for (key, value) in fields.filter(|(_, value)| !value.is_null()) {
            line[key] = value.as_str().map_or_else(|| value.clone(), |text| printable(text).into());
        }
        drop(std::io::stderr().write_all(format!("{line}\n").as_bytes()));
    }
}
