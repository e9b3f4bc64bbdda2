//! A boot's first gc may find thousands of records that are dead at a glance. Freeing those first
//! spares every later step from reading them and their claims again. What fails here is tried
//! again, and reported, by the rest of the pass.

use crate::model::Key;
use crate::ops::attachment::free;
use crate::ops::liveness::observe::Observer;
use crate::ops::liveness::survey::Entry;
use crate::ops::{Node, Result};
use crate::plan::verdict::Facts;
use std::thread;

/// More than there may be cores, since removing a file can wait for the disk.
const MAX_THREADS: usize = 8;
/// A smaller share is not worth a thread.
const MIN_SHARE: usize = 128;

/// Returns what it freed. The threads lock as separate runs of gc would.
pub fn free_all(node: &Node) -> Result<Vec<Entry>> {
    let keys = node.store.keys()?;
    let mut shares = keys.chunks(keys.len().div_ceil(MAX_THREADS).max(MIN_SHARE));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let start = |share| {
            let work = move || Node::open().map(|node| (free_share(&node, share), node.take_events()));
            thread::Builder::new().spawn_scoped(scope, work).ok()
        };
        let helpers: Vec<_> = shares.filter_map(start).collect();
        let mut freed = free_share(node, own);
        for (entries, events) in helpers.into_iter().filter_map(|helper| helper.join().ok()?.ok()) {
            freed.extend(entries);
            node.adopt_events(events);
        }
        Ok(freed)
    })
}

fn free_share(node: &Node, keys: &[Key]) -> Vec<Entry> {
    let observer = Observer::new(node);
    // A live attachment is not locked, since others would take that for a call at work on its record.
    let candidates =
        keys.iter().filter(|key| matches!(node.store.boot_of(key), Ok(Some(boot)) if boot != node.boot));
    let freed = candidates.filter_map(|key| free::if_of_earlier_boot(&observer, key).ok()?);
    freed.map(|subject| Entry::new(subject, Facts::EarlierBoot)).collect()
}
