//! Whether an authority may free a lease. Each starts from the verdict, and needs positive evidence.

use super::verdict::{Facts, SandboxFacts, State, judge};

/// The reason for the event log, or why the lease must stay.
pub type Permission = Result<String, String>;

pub fn by_verdict(facts: &Facts) -> Permission {
    let verdict = judge(facts);
    if verdict.is_dead() { Ok(verdict.reason) } else { Err(verdict.reason) }
}

/// An unknown verdict is the operator's to settle, unless a process may be cut off.
pub fn by_operator(facts: &Facts, force: bool) -> Permission {
    let verdict = judge(facts);
    let live = |reason: &str| Err(format!("it is live: {reason}; stop its workload, or add --force"));
    match facts {
        // What such a record holds is unknown, so it cannot be torn down.
        Facts::NewerFormat(_) | Facts::Unreadable(_) => Err(verdict.reason),
        _ if force => Ok(format!("released by the operator with --force; {}", verdict.reason)),
        // The rest of the sandbox may be out of sight, but this process is not.
        Facts::Sandbox(SandboxFacts { process: Some(process), .. }) => {
            live(&format!("{process} runs in its sandbox"))
        }
        // Seeing less of a sandbox must not make it easier to cut off.
        Facts::Sandbox(SandboxFacts { reachable: true, blind: Some(why), .. }) => {
            Err(format!("its sandbox exists, and may have a process: {why}; if it has none, add --force"))
        }
        _ if verdict.state == State::Live => live(&verdict.reason),
        _ => Ok(format!("released by the operator; {}", verdict.reason)),
    }
}

/// The runtime's GC does not list the lease. Another runtime may share the network, so the list
/// suffices only where nothing can be cut off. `is_detached` says that no interface has its addresses.
pub fn by_runtime_list(facts: &Facts, is_detached: bool) -> Permission {
    let is_unused = match facts {
        Facts::Sandbox(sandbox) => sandbox.is_idle() || (sandbox.process.is_none() && is_detached),
        Facts::Claim(claim) => !claim.held && !claim.named && claim.blind.is_none(),
        _ => false,
    };
    by_verdict(facts)
        .or_else(|why| if is_unused { Ok("the runtime's GC does not list it".into()) } else { Err(why) })
}

/// The container `id` is being attached in another sandbox, which ends the old one's right to the
/// address unless a task may still run there.
pub fn for_new_sandbox(id: &str, facts: &Facts, is_detached: bool) -> Permission {
    match facts {
        Facts::Sandbox(SandboxFacts { process: Some(process), .. }) => Err(format!(
            "{process} still runs in the old network namespace of {id}, and would be cut off; stop it, or let Nomad reschedule the alloc"
        )),
        Facts::Sandbox(SandboxFacts { blind: Some(why), .. }) if !is_detached => Err(format!(
            "a task may still run in the old network namespace of {id}: {why}; if none does, run `allocnet release --force {id}`"
        )),
        Facts::Sandbox(_) => Ok("it is being attached again in a new sandbox".into()),
        _ => by_verdict(facts).map(|reason| format!("{reason}, and is being attached again")),
    }
}
