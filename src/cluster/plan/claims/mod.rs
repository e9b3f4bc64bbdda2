//! What a node does next to bring its state and the record in line.
//!
//! The caller saves the state, durably, before it carries out the step, and lists the record again
//! after each change. A node therefore uses a block only once it has read its own claim back.

use super::state::{Held, State};
use crate::cluster::record::{Block, Claim, Entry, Listing, Route, Unreadable, digest};
use std::collections::BTreeMap;

/// A claim as it was read, with its modify index.
pub type ReadClaims = BTreeMap<Block, (u64, Result<Claim, Unreadable>)>;

pub struct Situation<'a> {
    pub listing: &'a Listing,
    pub read: &'a ReadClaims,
    pub boot: &'a str,
    /// Milliseconds since 1970.
    pub now: u64,
    /// How many blocks the node should have.
    pub wanted: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Read this block's claim. The state is unchanged.
    Read(Block),
    Change(Change),
    /// The node needs a block, and none is free.
    Exhausted,
    Done,
}

/// A compare-and-set. An index of zero creates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Claim { block: Block, claim: Claim, index: u64 },
    Publish(Block, Route),
    Delete { entry: Entry, index: u64 },
}

/// Enough blocks that a quarter of one is still free, and that their use stays below the nine
/// tenths at which doctor and the alerts call a network nearly full.
pub fn wanted_blocks(used: usize, block_capacity: usize) -> usize {
    (used + block_capacity.div_ceil(4).max(used.div_ceil(8))).div_ceil(block_capacity)
}

pub fn next(state: &mut State, situation: &Situation) -> Step {
    let listed = situation.listing.latest_routes();
    let mut claims = BTreeMap::new();
    for (block, index) in claims_of_interest(state, situation, &listed) {
        match situation.read.get(&block) {
            Some((read_at, claim)) if *read_at == index => {
                claims.extend(claim.as_ref().ok().map(|claim| (block, (claim, index))));
            }
            _ => return Step::Read(block),
        }
    }
    listed.iter().for_each(|(block, route)| state.learn(*block, *route));
    claims.iter().for_each(|(block, (claim, _))| take_in(state, *block, claim, situation.boot));
    let State { membership, view } = state;
    membership.held.retain(|block, held| view.get(block) <= Some(&held.claim.route()));

    let change = restore_claims(state, situation, &claims)
        .or_else(|| publish(state, &listed, &claims))
        .or_else(|| tidy(state, situation.listing, &claims));
    match change {
        Some(change) => Step::Change(change),
        None if is_short(state, situation) => {
            claim_another(state, situation).map_or(Step::Exhausted, Step::Change)
        }
        None => Step::Done,
    }
}

fn is_short(state: &State, situation: &Situation) -> bool {
    state.membership.joined && state.membership.blocks().len() < situation.wanted
}

/// The claims that may be this node's. Reading every claim would make a cluster's start quadratic.
fn claims_of_interest(
    state: &State,
    situation: &Situation,
    listed: &BTreeMap<Block, Route>,
) -> Vec<(Block, u64)> {
    let membership = &state.membership;
    let is_searching = is_short(state, situation) || !membership.joined;
    let may_be_own = |block: &Block| match listed.get(block).filter(|route| route.endpoint.is_some()) {
        Some(route) => route.leads_to(membership.address()),
        None => is_searching,
    };
    let claims = situation.listing.claims().filter(|(block, _)| membership.definition.has(*block));
    claims.filter(|(block, _)| membership.held.contains_key(block) || may_be_own(block)).collect()
}

/// Takes up a claim of this node's, or notes that another node's claim has replaced this node's.
fn take_in(state: &mut State, block: Block, claim: &Claim, boot: &str) {
    let membership = &mut state.membership;
    let is_own = claim.node == membership.node && claim.endpoint.address == membership.address();
    let is_latest = state.view.get(&block) <= Some(&claim.route());
    match (is_own, membership.joined) {
        (true, true) if is_latest => {
            membership.held.insert(block, Held { claim: claim.clone(), boot: boot.into() });
            state.learn(block, claim.route());
        }
        (true, false) => state.learn(block, claim.route().released()),
        (false, _) if membership.held.contains_key(&block) => state.learn(block, claim.route()),
        _ => {}
    }
}

/// A block's generations follow the clock where they can, so that they also rise across a restore.
fn new_claim(state: &State, block: Block, now: u64) -> Claim {
    let after = state.view.get(&block).map_or(0, |route| route.generation.saturating_add(1));
    let membership = &state.membership;
    Claim {
        node: membership.node.clone(),
        endpoint: membership.underlay.endpoint,
        generation: after.max(now),
    }
}

type Claims<'a> = BTreeMap<Block, (&'a Claim, u64)>;

/// Writes again the claims that a restore lost or set back, and moves them to a new address.
fn restore_claims(state: &State, situation: &Situation, claims: &Claims) -> Option<Change> {
    let membership = &state.membership;
    let mut own = membership.held.iter().filter(|(_, held)| held.boot == situation.boot);
    own.find_map(|(&block, Held { claim: held, .. })| {
        let has_moved = held.endpoint != membership.underlay.endpoint || held.node != membership.node;
        let (claim, index) = match (claims.get(&block), situation.listing.index_of(Entry::Claim(block))) {
            (_, None) => (held.clone(), 0),
            (Some((stored, index)), _) if stored.route() < held.route() => (held.clone(), *index),
            (Some((_, index)), _) if has_moved => (new_claim(state, block, situation.now), *index),
            _ => return None,
        };
        Some(Change::Claim { block, claim, index })
    })
}

/// Publishes the node's own routes, and then any that a restore lost. The latter keep a newcomer from
/// claiming the block of a node that is still cut off.
fn publish(state: &State, listed: &BTreeMap<Block, Route>, claims: &Claims) -> Option<Change> {
    let missing = state.view.iter().filter(|(block, route)| listed.get(block) < Some(route));
    let missing: Vec<_> =
        missing.filter(|(block, _)| state.membership.joined || claims.contains_key(block)).collect();
    // Each node starts at another place, so that they share the work.
    let (block, route) = match missing.iter().find(|(block, _)| claims.contains_key(block)) {
        Some(own) => own,
        None => missing.get(preference(state).checked_rem(missing.len())?)?,
    };
    Some(Change::Publish(**block, **route))
}

/// Deletes released claims, the node's outdated routes, and notes of its absence. This runs after
/// [`publish`], so the record already has the routes that replace what is deleted.
fn tidy(state: &State, listing: &Listing, claims: &Claims) -> Option<Change> {
    let membership = &state.membership;
    let is_own = |block: &Block| {
        membership.held.get(block).is_some_and(|held| held.claim.endpoint.address == membership.address())
    };
    let listed = listing.latest_routes();
    let is_over = |entry: &Entry| match entry {
        Entry::Definition | Entry::Address(_) => false,
        Entry::Absence(block) => is_own(block),
        Entry::Route(block, route) => {
            listed.get(block) > Some(route) && (is_own(block) || route.leads_to(membership.address()))
        }
        Entry::Claim(block) => claims
            .get(block)
            .zip(state.view.get(block))
            .is_some_and(|((claim, _), latest)| latest.endpoint.is_none() && *latest > claim.route()),
    };
    let (entry, index) = listing.entries.iter().find(|(entry, _)| is_over(entry))?;
    Some(Change::Delete { entry: *entry, index: *index })
}

/// A number that differs from node to node, so that nodes which claim at once seldom meet.
fn preference(state: &State) -> usize {
    let [a, b, c, ..] = digest(&format!("{} {}", state.membership.node, state.membership.address()));
    u32::from_be_bytes([0, a, b, c]) as usize
}

/// A released block comes last: its former owner may not have heard of the release yet.
fn claim_another(state: &State, situation: &Situation) -> Option<Change> {
    let definition = &state.membership.definition;
    let (count, start) = (definition.block_count(), preference(state) as u32);
    let unclaimed = || {
        let blocks = (0..count).map(|step| definition.block((start + step) % count));
        blocks.filter(|block| situation.listing.index_of(Entry::Claim(*block)).is_none())
    };
    let block = unclaimed().find(|block| !state.view.contains_key(block)).or_else(|| {
        unclaimed().find(|block| state.view.get(block).is_some_and(|route| route.endpoint.is_none()))
    })?;
    Some(Change::Claim { block, claim: new_claim(state, block, situation.now), index: 0 })
}

/// The changes, in order, by which an operator releases the block whose latest claim or route is `latest`.
/// The release is published first, or the owner would take the missing claim for the work of a restore.
pub fn release(listing: &Listing, block: Block, latest: Route) -> Vec<Change> {
    let released = latest.endpoint.map_or(latest, |_| latest.released());
    let is_over = |entry: &Entry| match entry {
        Entry::Claim(other) | Entry::Absence(other) => *other == block,
        Entry::Route(other, route) => *other == block && *route < released,
        Entry::Definition | Entry::Address(_) => false,
    };
    let over = listing.entries.iter().filter(|(entry, _)| is_over(entry));
    let deletions = over.map(|(entry, index)| Change::Delete { entry: *entry, index: *index });
    [Change::Publish(block, released)].into_iter().chain(deletions).collect()
}

#[cfg(test)]
mod model;
