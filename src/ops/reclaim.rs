//! Freeing the dead for an ADD that needs what they hold.
//!
//! A DEL or gc may be freeing the same lease, in several steps and with the lock dropped between
//! them. So the survey is repeated until nothing dead is in somebody else's hands.

use super::observe::Observer;
use super::survey::{self, Entry, Subject, Survey};
use super::{Error, Node, Result, dead_rules, free};
use crate::model::{Event, EventKind, Key, Record};
use crate::plan::verdict::{Facts, judge};
use crate::store::claims::Pool;
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(10);

/// Frees the dead among some attachments and pools, while the caller holds the lock of `asker`.
/// What fails to be freed stays taken, so a failure is only logged.
pub fn reclaim(node: &Node, asker: &Key, keys: &[Key], pools: &[Pool]) -> Result<()> {
    let warn = |error: Error| node.log(Event::new(EventKind::Warned, error.to_string()));
    let (started, mut from_reference) = (Instant::now(), false);
    loop {
        let survey = survey::survey_of(node, keys, pools, &[], survey::without_nomad)?;
        let observer = Observer::new(node);
        let mut contested = has_locked_dead(&observer, &survey, asker);
        for entry in survey.entries.iter().filter(|entry| entry.verdict.is_dead()) {
            match free::if_still_dead(node, &observer, entry) {
                Ok(true) => from_reference |= entry.record().is_none_or(Record::may_have_leftovers),
                Ok(false) => contested = true,
                Err(error) => warn(error),
            }
        }
        if !contested || started.elapsed() > free::PATIENCE {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    if from_reference {
        // Its DNAT rule would lead to whoever gets the address next.
        dead_rules::sweep(node, false).map(drop).unwrap_or_else(warn);
    }
    Ok(())
}

/// Whether another call's lock is all that keeps some lease alive. This frees nothing.
fn has_locked_dead(observer: &Observer, survey: &Survey, asker: &Key) -> bool {
    let looks_dead = |entry: &Entry| match &entry.subject {
        Subject::Record(record) => observer.is_dead(record),
        Subject::Unreadable(key) => judge(&observer.torn(key)).is_dead(),
        Subject::Claim(..) => false,
    };
    let mut claims = survey.locked_claims.iter().filter(|(owner, _)| owner != asker);
    survey.entries.iter().filter(|entry| entry.facts == Facts::InProgress).any(looks_dead)
        || claims.any(|(owner, claim)| judge(&observer.claim(owner.network(), claim, None)).is_dead())
}
