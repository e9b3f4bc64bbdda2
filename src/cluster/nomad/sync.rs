//! Carrying out a node's steps until its state and the record agree.

use super::Registry;
use crate::cluster::host::disk;
use crate::cluster::plan::claims::{self, ReadClaims, Situation, Step};
use crate::cluster::plan::state::{Membership, State};
use crate::cluster::record::{Block, Definition, Entry, Listing};
use crate::cluster::{Error, Result};
use crate::model::{Event, EventKind};
use crate::ops::Node;
use crate::store;

/// A step that comes up this often in a row has no effect that the token can see.
const MAX_REPEATS: usize = 4;

/// A node's dealings with one pool's record. It remembers what it has read, by modify index.
pub struct Session {
    pub registry: Registry,
    pub requests: u64,
    definition: Option<(u64, Definition)>,
    read: ReadClaims,
}

#[derive(Debug, Default)]
pub struct Settled {
    pub is_exhausted: bool,
    /// Variables that were left alone, each with the cause and the remedy.
    pub problems: Vec<String>,
}

impl Session {
    pub fn new(registry: Registry) -> Self {
        Self { registry, requests: 0, definition: None, read: ReadClaims::new() }
    }

    fn ask(&mut self) -> &Registry {
        self.requests += 1;
        &self.registry
    }

    pub fn list(&mut self) -> Result<Listing> {
        self.ask().list(None)
    }

    fn definition(&mut self, listing: &Listing) -> Result<Definition> {
        let index = listing.index_of(Entry::Definition);
        if let Some((_, known)) = self.definition.as_ref().filter(|(read_at, _)| Some(*read_at) == index) {
            return Ok(known.clone());
        }
        let definition = self.ask().definition(listing)?;
        self.definition = index.map(|index| (index, definition.clone()));
        Ok(definition)
    }

    /// Takes steps until none is left. Before each, `prepare` turns the saved state, if any, into the state
    /// to decide on, and says how many blocks the node wants.
    pub fn settle(
        &mut self,
        node: &Node,
        mut listing: Listing,
        mut prepare: impl FnMut(Option<State>, Definition) -> Result<(State, usize)>,
    ) -> Result<Settled> {
        let pool = self.registry.pool.clone();
        let (mut last, mut repeats) = (Step::Done, 0);
        loop {
            let definition = self.definition(&listing)?;
            let lock = node.store.pool_folder(&pool).lock_state()?;
            let saved = disk::load(&node.store, &pool)?;
            let (mut state, wanted) = prepare(saved.clone(), definition)?;
            let situation = Situation {
                listing: &listing,
                read: &self.read,
                boot: &node.boot,
                now: store::now(),
                wanted,
            };
            let step = claims::next(&mut state, &situation);
            // After a wipe, a state saved before the reads would disown the node's blocks for a moment.
            if !matches!(step, Step::Read(_)) && saved.as_ref() != Some(&state) {
                disk::save(&node.store, &mut state)?;
                log_changes(node, saved.as_ref().map(|saved| &saved.membership), &state.membership);
            }
            drop(lock);

            let subject = |step: &Step| match step {
                Step::Change(claims::Change::Claim { block, .. }) => Step::Read(*block),
                other => other.clone(),
            };
            repeats = if subject(&step) == subject(&last) { repeats + 1 } else { 0 };
            if repeats >= MAX_REPEATS {
                return Err(Error::Refused(format!(
                    "Nomad does not list what this node writes to pool {pool}; the token needs all of pool-policy.hcl"
                )));
            }
            let is_outdated = match &step {
                Step::Read(block) => self.read_claim(*block)? != listing.index_of(Entry::Claim(*block)),
                Step::Change(change) => self.ask().apply(change).map(|_| true)?,
                Step::Exhausted | Step::Done => {
                    return Ok(Settled {
                        is_exhausted: step == Step::Exhausted,
                        problems: self.problems(&listing),
                    });
                }
            };
            if is_outdated {
                listing = self.list()?;
            }
            last = step;
        }
    }

    /// Reads and remembers the block's claim, and returns the claim's modify index.
    fn read_claim(&mut self, block: Block) -> Result<Option<u64>> {
        let read = self.ask().read(Entry::Claim(block))?;
        let index = read.as_ref().map(|(index, _)| *index);
        self.read.extend(read.map(|read| (block, read)));
        Ok(index)
    }

    fn problems(&mut self, listing: &Listing) -> Vec<String> {
        self.read.retain(|block, (index, _)| listing.index_of(Entry::Claim(*block)) == Some(*index));
        let explain = |(block, (_, claim)): (&Block, &(u64, std::result::Result<_, _>))| {
            claim.as_ref().err().map(|why| self.registry.explain(Entry::Claim(*block), *why))
        };
        self.read.iter().filter_map(explain).chain(describe_strays(listing)).collect()
    }
}

pub fn describe_strays(listing: &Listing) -> Option<String> {
    let (first, more) = listing.strays.split_first()?;
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    Some(format!(
        "ignoring the variable {first}{more}, made by hand or by a newer release; purge it, or upgrade allocnet here"
    ))
}

/// Logs the blocks that the node has gained or lost, for `allocnet history`.
pub fn log_changes(node: &Node, before: Option<&Membership>, after: &Membership) {
    let definition = &after.definition;
    let log = |kind, block: &Block, what: &str| {
        let reason = format!("block {} of pool {} {what}", definition.describe(*block), definition.name);
        let addresses = definition.subnets_of(*block).map(|subnet| subnet.ip()).collect();
        node.log(Event { addresses, ..Event::new(kind, reason) });
    };
    let (had, has) = (before.map(Membership::blocks).unwrap_or_default(), after.blocks());
    let former = before.into_iter().flat_map(|before| before.held.keys());
    for block in former.filter(|block| !after.held.contains_key(block)) {
        match after.joined {
            true => log(
                EventKind::Warned,
                block,
                "was released; replace the workloads in it, which reach no other node",
            ),
            false => log(EventKind::Freed, block, "was given up by `pool leave`"),
        }
    }
    for block in has.iter().filter(|block| !had.contains(block)) {
        log(EventKind::Adopted, block, &format!("is this node's, at {}", after.address()));
    }
}
