//! Which Consul services have outlived their alloc. Only `Stale` may be deregistered.

use super::alloc_status::NOT_FOUND;
use crate::model::{UUID_LENGTH, is_uuid};
use crate::plan::verdict::NomadSays;

const PREFIX: &str = "_nomad-task-";

/// A service or sidecar that Nomad registered for an alloc.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub id: String,
    pub alloc: String,
    pub check_passes: bool,
    /// The token cannot read every service, so a sidecar with a passing check may be unseen.
    pub sidecar_may_be_hidden: bool,
}

impl Service {
    /// Nothing for a hand-made service or an agent's own.
    pub fn of_alloc(id: &str, check_passes: bool) -> Option<Self> {
        let (alloc, rest) = id.strip_prefix(PREFIX)?.split_at_checked(UUID_LENGTH)?;
        (is_uuid(alloc) && rest.starts_with('-')).then(|| Self {
            id: id.into(),
            alloc: alloc.into(),
            check_passes,
            sidecar_may_be_hidden: false,
        })
    }
}

/// Whether a process of an alloc runs on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Describes the process.
    Found(String),
    Absent,
    /// Why a process may be out of sight.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// Stale, once this has lasted for the grace period.
    Stale(String),
    Doubtful(String),
}

pub fn judge(service: &Service, nomad: &NomadSays, presence: &Presence) -> Standing {
    let purged = "Nomad does not know its alloc";
    match nomad {
        NomadSays::Active { .. } | NomadSays::NotAsked => Standing::Live,
        NomadSays::NoAnswer { why } => Standing::Doubtful(why.clone()),
        NomadSays::Inconclusive { status, why } => {
            Standing::Doubtful(format!("Nomad says {status}, but {why}"))
        }
        NomadSays::Over { status, .. } => match (status.as_str(), presence) {
            // A task may have left a process behind that still serves.
            ("complete" | "failed", Presence::Found(process)) if service.check_passes => Standing::Doubtful(
                format!("its alloc is {status}, but {process} runs and a check of it passes"),
            ),
            ("complete" | "failed", _) => Standing::Stale(format!("its alloc is {status}")),
            (NOT_FOUND, Presence::Found(process)) => {
                Standing::Doubtful(format!("{purged}, but {process} runs"))
            }
            (NOT_FOUND, Presence::Unknown(why)) => Standing::Doubtful(format!("{purged}, but {why}")),
            (NOT_FOUND, Presence::Absent) if service.check_passes => {
                Standing::Doubtful(format!("{purged}, but a check of it passes"))
            }
            (NOT_FOUND, Presence::Absent) if service.sidecar_may_be_hidden => Standing::Doubtful(format!(
                "{purged}, but Consul hides services from this token, and one may be its sidecar; give the token consul-policy.hcl"
            )),
            (NOT_FOUND, Presence::Absent) => {
                Standing::Stale(format!("{purged}, no process of that runs, and no check passes"))
            }
            _ => Standing::Doubtful(format!("its alloc is {status}, and may still serve")),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::daemon::alloc_status::{of_known, of_missing};

    const ALLOC: &str = "0b2f6a52-7c1d-4e0a-9d55-3f1c2a4b5c6d";

    #[test]
    fn only_an_id_with_the_task_prefix_and_a_uuid_belongs_to_an_alloc() {
        for suffix in ["-web-http-", "-group-api-api-8080-sidecar-proxy"] {
            assert_eq!(Service::of_alloc(&format!("{PREFIX}{ALLOC}{suffix}"), false).unwrap().alloc, ALLOC);
        }
        let others = [
            format!("_nomad-client-{ALLOC}-http"),
            format!("mine{PREFIX}{ALLOC}-web"),
            format!("{PREFIX}{ALLOC}0-web"),
            format!("{PREFIX}{}é-web", &ALLOC[..35]),
            format!("{PREFIX}short"),
        ];
        for id in others {
            assert_eq!(Service::of_alloc(&id, false), None, "{id}");
        }
    }

    #[test]
    fn a_purged_alloc_needs_more_proof_than_a_finished_one() {
        let (found, unknown) = (Presence::Found("web".into()), Presence::Unknown("hidepid".into()));
        for (status, presence, check_passes, expected) in [
            (Some("complete"), &found, false, "Stale"),
            (Some("failed"), &found, true, "Doubtful"),
            (Some("failed"), &unknown, true, "Stale"),
            (Some("running"), &Presence::Absent, false, "Live"),
            (Some("pending"), &Presence::Absent, false, "Live"),
            (Some("lost"), &Presence::Absent, false, "Doubtful"),
            (Some("unknown"), &Presence::Absent, false, "Doubtful"),
            (Some("404"), &Presence::Absent, false, "Doubtful"),
            (None, &Presence::Absent, false, "Stale"),
            (None, &Presence::Absent, true, "Doubtful"),
            (None, &found, false, "Doubtful"),
            (None, &unknown, false, "Doubtful"),
        ] {
            let service = Service {
                id: String::new(),
                alloc: ALLOC.into(),
                check_passes,
                sidecar_may_be_hidden: false,
            };
            let says = status.map_or(of_missing(None), |status| of_known(status, []));
            let standing = format!("{:?}", judge(&service, &says, presence));
            assert!(standing.starts_with(expected), "{status:?}, {presence:?}, {check_passes}: {standing}");
        }
    }
}
