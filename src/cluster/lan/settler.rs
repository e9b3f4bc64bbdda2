//! Keeping a node's leases, notes and claims in line, for one LAN pool.

use super::host::disk;
use super::keeper::Keeper;
use super::nomad::{apply, witness};
use super::plan::offer::Standing;
use super::plan::settle::{self, Case, Step, Use};
use super::record::{Claim, Note};
use crate::cluster::record::Entry;
use crate::cluster::{Error, Result};
use crate::model::{Event, EventKind, Key};
use crate::ops::Node;
use crate::ops::attachment::free::{Authority, free};
use crate::ops::liveness::observe::Observer;
use crate::ops::liveness::survey::Subject;
use crate::store::{self, ScopeLock, Stored};
use std::collections::BTreeMap;
use std::time::Instant;

/// For the metrics.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    /// For each range, how many addresses it has and how many of them are claimed.
    pub ranges: BTreeMap<String, (u128, usize)>,
    pub own_addresses: usize,
    /// Addresses that were taken off a sandbox, since they had moved.
    pub yielded: u64,
    /// Milliseconds since 1970.
    pub last_sync: u64,
    pub problems: usize,
}

/// What the node shows of one attachment's address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sight {
    Leased,
    /// Some sandbox has the address, or a record that cannot be used may own it.
    Held,
    /// A sandbox that cannot be inspected may have the address.
    Blind,
    Absent,
}

/// The one thread that brings a pool's leases, notes and claims in line, a turn at a time.
pub struct Settler<'a> {
    keeper: &'a Keeper,
    pub node: Node,
    pub figures: Figures,
    /// Something was left for later, so the next turn should come soon.
    pub is_unsettled: bool,
    /// Since when each attachment has had a note and no lease.
    idle_since: BTreeMap<Key, Instant>,
}

impl<'a> Settler<'a> {
    pub fn new(keeper: &'a Keeper) -> Result<Self> {
        let (node, figures) = (Node::open()?, Figures::default());
        Ok(Self { keeper, node, figures, is_unsettled: true, idle_since: BTreeMap::new() })
    }

    /// Returns what needs the operator, each with its cause and remedy. `Err` if the record was not read.
    pub fn turn(&mut self) -> Result<Vec<String>> {
        store::renew_patience();
        self.is_unsettled = true;
        let (keeper, notes) = (self.keeper, self.keeper.disk.notes()?);
        let ((definition, claims), node) = (keeper.read()?, keeper.node_id()?);
        self.is_unsettled = false;
        self.idle_since.retain(|key, _| notes.contains_key(key));
        let mut problems = Vec::new();
        for (attachment, address) in settle::concerns(node, &notes, &claims) {
            let (noted, stored) =
                (notes.get(&attachment).and_then(|note| note.get(&address)), claims.get(&address));
            let case =
                Case { node, attachment: &attachment, address, is_sticky: definition.sticky, noted, stored };
            if let Err(error) = self.settle(&case) {
                self.is_unsettled = true;
                problems.push(format!("cannot settle {address} of pool {}: {error}", keeper.pool()));
            }
        }
        for (address, stored) in &claims {
            let explain = |why: &_| keeper.ledger.registry.explain(Entry::Address(*address), *why);
            problems.extend(stored.claim.as_ref().err().map(explain));
        }
        let sets = definition.subnets.iter().map(|subnet| subnet.set());
        self.figures.ranges = sets
            .map(|set| {
                (set.to_string(), (set.capacity(), claims.keys().filter(|ip| set.contains(**ip)).count()))
            })
            .collect();
        self.figures.own_addresses = settle::concerns(node, &BTreeMap::new(), &claims).len();
        self.figures.last_sync = store::now();
        Ok(problems)
    }

    fn look(&self, case: &Case) -> Result<Sight> {
        let node = &self.node;
        Ok(match node.store.load(case.attachment)? {
            Stored::Record(record) if record.boot == node.boot && record.owns(case.address) => {
                if node.is_current(&record) { Sight::Leased } else { Sight::Held }
            }
            Stored::Record(_) | Stored::Missing | Stored::Torn => match Observer::new(node).namespaces() {
                seen if seen.in_sandboxes.contains_key(&case.address) => Sight::Held,
                seen if seen.blind.is_some() => Sight::Blind,
                _ => Sight::Absent,
            },
            _ => Sight::Held,
        })
    }

    /// An alloc may return until Nomad holds it to be over, and any other container for the grace period.
    fn use_of(&mut self, case: &Case, sight: Sight) -> Use {
        let (keeper, key) = (self.keeper, case.attachment);
        let is_alloc = case.claim().is_some_and(|claim| claim.name.is_some());
        let is_over = || matches!(witness::standing(&keeper.ledger.request().nomad, key), Standing::Over(_));
        let idle_since = self.idle_since.remove(key).unwrap_or_else(Instant::now);
        match sight {
            Sight::Leased => Use::Leased,
            Sight::Blind if is_alloc && is_over() => Use::Ended,
            Sight::Held | Sight::Blind => Use::Unclear,
            Sight::Absent if case.noted.is_none() => Use::Ended,
            Sight::Absent => {
                self.idle_since.insert(key.clone(), idle_since);
                let has_ended = if is_alloc { is_over() } else { idle_since.elapsed() >= keeper.grace };
                if has_ended { Use::Ended } else { Use::MayReturn }
            }
        }
    }

    fn settle(&mut self, case: &Case) -> Result<()> {
        let (Keeper { store, disk, .. }, key) = (self.keeper, case.attachment);
        if disk::try_lock(store, key)?.is_none() {
            return self.put_off();
        }
        // Nomad is asked without the lock, for which an ADD would have to wait.
        let sight = self.look(case)?;
        let usage = self.use_of(case, sight);
        let Some(lock) = disk::try_lock(store, key)? else { return self.put_off() };
        let mut note = disk.note(key)?;
        if note.get(&case.address) != case.noted || self.look(case)? != sight {
            return self.put_off();
        }
        let (change, kind, what) = match settle::step(case, usage) {
            Step::Keep if usage == Use::Leased => return Ok(()),
            Step::Keep => return self.put_off(),
            Step::Yield(later) => return self.give_up(&lock, case, sight, &later),
            Step::Note(claim) => {
                note.insert(case.address, claim);
                disk.save_note(&lock, key, &note)?;
                (None, EventKind::Repaired, "the node had lost the note of its claim")
            }
            Step::ClaimAgain(change) => (Some(change), EventKind::Repaired, "Nomad had lost its claim"),
            Step::Release(change) => {
                note.remove(&case.address);
                disk.save_note(&lock, key, &note)?;
                let is_kept = change.as_ref().is_some_and(|change| change.claim.is_some());
                (
                    change,
                    EventKind::Freed,
                    if is_kept { "it is kept for its name" } else { "its claim was released" },
                )
            }
        };
        drop(lock);
        if !change.map_or(Ok(true), |change| apply(self.keeper.ledger.request(), &change))? {
            return self.put_off();
        }
        self.log(kind, case, format!("{what} in the LAN pool {}", self.keeper.pool()));
        Ok(())
    }

    fn put_off(&mut self) -> Result<()> {
        self.is_unsettled = true;
        Ok(())
    }

    fn log(&self, kind: EventKind, case: &Case, reason: String) {
        let job = case.claim().and_then(|claim| Some(claim.name.as_ref()?.job.clone()));
        self.node.log(Event {
            job,
            addresses: vec![case.address],
            ..Event::for_key(kind, case.attachment, reason)
        });
    }

    /// Gives up an address that has moved to the claim `later`. The whole lease is freed, so the next turn
    /// releases the attachment's address of the other family.
    fn give_up(&mut self, lock: &ScopeLock, case: &Case, sight: Sight, later: &Claim) -> Result<()> {
        let moved =
            format!("{} of the LAN pool {} has moved, and is {later}", case.address, self.keeper.pool());
        let record = self.node.store.load(case.attachment)?.record();
        match record.filter(|record| self.node.is_current(record) && record.owns(case.address)) {
            Some(record) => {
                let subject = Subject::Record(record.into());
                free(&Observer::new(&self.node), &subject, Authority::Moved(&moved))?
                    .map_err(Error::Refused)?;
                self.figures.yielded += 1;
                self.log(EventKind::Warned, case, format!("{moved}; it was taken off this sandbox"));
            }
            None if sight == Sight::Held && later.holder.as_ref().is_none_or(|new| new.node != case.node) => {
                return Err(Error::Refused(format!(
                    "{moved}, but a sandbox here may still have it, and has no usable record; run `allocnet gc`, or stop {}",
                    case.attachment.id()
                )));
            }
            None => self.log(EventKind::Freed, case, moved),
        }
        self.keeper.disk.save_note(lock, case.attachment, &Note::new())?;
        self.put_off()
    }
}
