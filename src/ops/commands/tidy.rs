//! Keeping the state folder bounded: old hints, stale index entries, and killed calls' drafts.

use crate::model::{Key, Record};
use crate::ops::host::address::ownership::Ownership;
use crate::ops::host::ports::claimants;
use crate::ops::{Node, Result};
use crate::store::cni::claims::Pool;
use crate::store::{self, HintFile, Scope};
use std::cmp::Reverse;
use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

const MAX_HINTS: usize = 4096;
/// An alloc that has not returned in this time was rescheduled long ago.
const HINT_LIFE: Duration = Duration::from_secs(24 * 3600);

/// `records` may be out of date: whatever they do not explain is checked again under its lock.
pub fn tidy(node: &Node, pools: &[Pool], records: &[&Record]) -> Result<()> {
    for key in node.store.drafts()? {
        if let Some(_lock) = node.store.try_lock_attachment(&key)? {
            node.store.remove_drafts(&key)?;
        }
    }
    node.store.remove_shared_drafts()?;
    pools.iter().try_for_each(Pool::remove_draft)?;
    let hinted = trim_hints(node)?;
    trim_addresses(node, records, &hinted)?;
    claimants::reindex(node, records)
}

/// Returns the attachments whose hints still keep addresses.
fn trim_hints(node: &Node) -> Result<HashSet<Key>> {
    let mut hints = node.store.hints()?;
    // Empty hints come last, so that they push out no address.
    hints.sort_by_key(|hint| (hint.is_empty, Reverse(hint.since)));
    let mut kept = HashSet::new();
    for (position, HintFile { key, since, is_empty }) in hints.into_iter().enumerate() {
        if position >= MAX_HINTS || Duration::from_millis(store::now().abs_diff(since)) >= HINT_LIFE {
            node.store.remove_hint(&key)?;
        } else if !is_empty {
            kept.insert(key);
        }
    }
    Ok(kept)
}

fn trim_addresses(node: &Node, records: &[&Record], hinted: &HashSet<Key>) -> Result<()> {
    let owned = records.iter().copied().filter_map(Record::owned);
    let owned: HashSet<(&str, IpAddr)> =
        owned.flat_map(|(scope, owned)| owned.iter().map(move |assigned| (scope, assigned.ip()))).collect();
    for scope in node.store.scopes()? {
        let ownership = Ownership::new(node, &scope, None);
        for address in node.store.indexed_addresses(&scope)? {
            if owned.contains(&(&scope, address)) {
                continue;
            }
            let owner = ownership.indexed(address)?;
            if !owner.as_ref().is_some_and(|key| hinted.contains(key)) && ownership.is_entry_stale(address)? {
                let _addresses = node.store.lock(Scope::Addresses)?;
                if ownership.indexed(address)? == owner && ownership.is_entry_stale(address)? {
                    node.store.clear_address(&scope, address)?;
                }
            }
        }
    }
    Ok(())
}
