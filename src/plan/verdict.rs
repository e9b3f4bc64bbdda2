//! Who is dead. gc, the daemon, `leases`, a full pool and a wanted port all ask [`judge`], and
//! only `Dead` frees anything.

use serde::Serialize;
use std::fmt;
use std::time::Duration;

/// A claim this close to now may belong to an ADD of the reference plugin that is still running.
const CLAIM_SETTLES: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Dead,
    Unknown,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Live => "live",
            Self::Dead => "dead",
            Self::Unknown => "unknown",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub state: State,
    /// A fixed word for the rule that decided, fit for a metric label.
    pub cause: &'static str,
    pub reason: String,
}

impl Verdict {
    pub fn is_dead(&self) -> bool {
        self.state == State::Dead
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {:?} (PID {})", self.name, self.pid)
    }
}

/// Nomad's answer about this very alloc.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NomadSays {
    #[default]
    NotAsked,
    /// `complete`, `failed`, `lost` or 404. `settled` is true once this answer and the absence of
    /// processes have lasted for the grace period.
    Over { status: String, settled: bool },
    /// One of the same four, with a reason not to act on it: a task may still run, or the 404 may
    /// come from another cluster.
    Inconclusive { status: String, why: String },
    /// `pending` or `running`.
    Active { status: String },
    /// Unreachable, refused, hidden, or any other status.
    NoAnswer { why: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Facts {
    InProgress,
    NewerFormat(u64),
    /// The record's file is there, and reading it fails.
    Unreadable(String),
    /// An empty or torn record. Its claims are judged by themselves.
    Torn {
        sandbox_exists: bool,
    },
    Claim(ClaimFacts),
    EarlierBoot,
    Sandbox(SandboxFacts),
}

/// An address claim with no readable record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimFacts {
    /// A namespace holds the address.
    pub held: bool,
    /// An existing sandbox is named for the claim's owner.
    pub named: bool,
    pub before_boot: bool,
    /// How far the claim's modification time is from now, in either direction.
    pub distance: Duration,
    /// Why some namespaces may be out of sight.
    pub blind: Option<String>,
}

/// A record of this boot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SandboxFacts {
    /// Why we cannot see what the recording host saw.
    pub blind: Option<String>,
    /// The sandbox's host veth exists, or a path leads to the sandbox.
    pub reachable: bool,
    pub process: Option<Process>,
    pub nomad_alloc: bool,
    pub nomad: NomadSays,
}

impl SandboxFacts {
    /// The sandbox exists, and for certain has no process.
    pub fn is_idle(&self) -> bool {
        self.blind.is_none() && self.reachable && self.process.is_none()
    }
}

pub fn judge(facts: &Facts) -> Verdict {
    use State::{Dead, Live, Unknown};
    let (state, cause, reason) = match facts {
        Facts::InProgress => (Live, "in_progress", "an operation on it is in progress".into()),
        Facts::NewerFormat(format) => {
            (Unknown, "newer_format", format!("its record has the newer format {format}; upgrade allocnet"))
        }
        Facts::Unreadable(why) => (Unknown, "unreadable", why.clone()),
        Facts::Torn { sandbox_exists: true } => {
            (Unknown, "torn_record", "its record is empty or torn, and its sandbox may exist".into())
        }
        Facts::Torn { sandbox_exists: false } => {
            (Dead, "torn_record", "its record is empty or torn, and no sandbox of its name exists".into())
        }
        Facts::Claim(claim) => judge_claim(claim),
        Facts::EarlierBoot => (Dead, "earlier_boot", "it is from an earlier boot".into()),
        Facts::Sandbox(sandbox) => judge_sandbox(sandbox),
    };
    Verdict { state, cause, reason }
}

fn judge_claim(claim: &ClaimFacts) -> (State, &'static str, String) {
    let unheld = "no namespace holds the address";
    if claim.held {
        (State::Live, "address_held", "a namespace holds the address".into())
    } else if claim.named {
        (State::Unknown, "sandbox_named", format!("{unheld}, but a sandbox is named for its owner"))
    } else if let Some(why) = &claim.blind {
        (State::Unknown, "out_of_sight", why.clone())
    } else if claim.before_boot {
        (State::Dead, "stale_claim", format!("the claim is from an earlier boot, and {unheld}"))
    } else if claim.distance > CLAIM_SETTLES {
        (State::Dead, "stale_claim", format!("the claim has no record, and {unheld}"))
    } else {
        (State::Unknown, "fresh_claim", format!("{unheld}, but the claim is under a minute old"))
    }
}

fn judge_sandbox(sandbox: &SandboxFacts) -> (State, &'static str, String) {
    if let Some(why) = &sandbox.blind {
        return (State::Unknown, "out_of_sight", why.clone());
    }
    if let Some(process) = &sandbox.process {
        return match &sandbox.nomad {
            NomadSays::Over { status, .. } | NomadSays::Inconclusive { status, .. } => (
                State::Live,
                "disowned",
                format!("{process} runs in its sandbox, though Nomad says {status}"),
            ),
            _ => (State::Live, "process", format!("{process} runs in its sandbox")),
        };
    }
    if !sandbox.reachable {
        return (State::Dead, "sandbox_gone", "its sandbox is gone".into());
    }
    let idle = "its sandbox has no process";
    match if sandbox.nomad_alloc { &sandbox.nomad } else { &NomadSays::NotAsked } {
        NomadSays::NotAsked => (State::Live, "sandbox_exists", "its sandbox exists".into()),
        NomadSays::Over { status, settled: true } => {
            (State::Dead, "alloc_over", format!("{idle}, and Nomad says {status}"))
        }
        NomadSays::Over { status, settled: false } => (
            State::Unknown,
            "grace_period",
            format!("{idle} and Nomad says {status}, but the grace period runs"),
        ),
        NomadSays::Inconclusive { status, why } => {
            (State::Unknown, "inconclusive", format!("{idle} and Nomad says {status}, but {why}"))
        }
        NomadSays::Active { status } => (State::Live, "alloc_active", format!("Nomad says {status}")),
        NomadSays::NoAnswer { why } => {
            (State::Unknown, "no_answer", format!("{idle}, and Nomad gives no answer: {why}"))
        }
    }
}

#[cfg(test)]
mod tests;
