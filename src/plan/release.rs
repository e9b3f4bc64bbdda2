//! Which lease an operator means, and whether it may be released by hand.

use super::verdict::{Facts, SandboxFacts, State, judge};
use crate::model::listed;
use std::collections::BTreeSet;

/// Whatever the letter case, since IDs are hexadecimal.
pub fn has_prefix(id: &str, prefix: &str) -> bool {
    id.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

/// The one ID that `target` stands for, among those that match it. A whole ID beats longer ones.
pub fn only_match<'a>(target: &str, matching: &BTreeSet<&'a str>) -> Result<&'a str, String> {
    const SHOWN: usize = 10;
    match (matching.get(target), matching.first()) {
        (Some(id), _) => Ok(id),
        (None, Some(id)) if matching.len() == 1 => Ok(id),
        (None, Some(_)) => Err(format!(
            "{target:?} matches {} IDs ({}); give more of the one that you mean",
            matching.len(),
            listed(matching.iter().take(SHOWN))
        )),
        (None, None) => Err(format!("no lease matches {target:?}; `allocnet leases` lists them")),
    }
}

/// Why the lease must stay, if it must. An unknown verdict is the operator's to settle.
pub fn objection(facts: &Facts, force: bool) -> Option<String> {
    let verdict = judge(facts);
    let live = |reason: &str| Some(format!("it is live: {reason}; stop its workload, or add --force"));
    match facts {
        // Nothing says what these hold, so nothing could take them apart.
        Facts::NewerFormat(_) | Facts::Unreadable(_) => Some(verdict.reason),
        _ if force => None,
        // The rest of the sandbox may be out of sight, but this process is not.
        Facts::Sandbox(SandboxFacts { process: Some(process), .. }) => {
            live(&format!("{process} runs in its sandbox"))
        }
        // Seeing less of a sandbox must not make it easier to cut off.
        Facts::Sandbox(SandboxFacts { reachable: true, blind: Some(why), .. }) => {
            Some(format!("its sandbox exists, and may have a process: {why}; if it has none, add --force"))
        }
        _ if verdict.state == State::Live => live(&verdict.reason),
        _ => None,
    }
}
