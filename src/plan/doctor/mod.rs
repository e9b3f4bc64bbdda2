//! What `allocnet doctor` makes of its observations: a cause and a remedy for each fault.

pub mod bridge_mode;
pub mod docker;
pub mod firewall;
pub mod host;
pub mod leases;
pub mod nomad;
pub mod overruled;
pub mod placement;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The state may be intended, or harms nothing yet.
    Warning,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// What the finding is about, such as an ID or an address. It stays the same while the fault lasts.
    pub subject: String,
    pub cause: String,
    pub remedy: String,
}

impl Finding {
    pub fn problem(subject: impl ToString, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let (subject, cause, remedy) = (subject.to_string(), cause.into(), remedy.into());
        Self { severity: Severity::Problem, subject, cause, remedy }
    }

    pub fn warning(subject: impl ToString, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::problem(subject, cause, remedy) }
    }

    pub fn only_a_warning_if(self, mild: bool) -> Self {
        Self { severity: if mild { Severity::Warning } else { self.severity }, ..self }
    }
}

/// Nine tenths or more.
pub fn is_nearly_full(used: u128, capacity: u128) -> bool {
    used >= capacity - capacity / 10
}
