//! What the operator does to a pool.

use super::Registry;
use super::sync::{self, Session};
use crate::agents::Nomad;
use crate::cluster::host::{datapath, disk, underlay};
use crate::cluster::plan::claims::{self, Change};
use crate::cluster::record::{Absence, Block, Claim, Definition, Entry, Kind, Listing, Route, digest};
use crate::cluster::{Error, Result};
use crate::model::listed;
use crate::ops::Node;
use crate::ops::liveness::observe::Observer;
use crate::ops::liveness::survey::{Subject, survey, without_nomad};
use crate::store;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

/// How many leases or blocks a refusal names.
const NAMED: usize = 5;

/// A pool's VXLAN ID. Seven digits keep the tunnel's name within 15 characters. The ID follows from the
/// pool's name alone, so that a pool which a restore lost can be created again as it was.
pub fn vni_for(name: &str) -> u32 {
    let [a, b, c, d, ..] = digest(name);
    1_000_000 + u32::from_be_bytes([a, b, c, d]) % 9_000_000
}

fn check_beside_others(nomad: &Nomad, new: &Kind) -> Result<()> {
    for (registry, _) in Registry::list_all(nomad)?.into_iter().filter(|(other, _)| other.pool != new.name())
    {
        registry.find_kind()?.map_or(Ok(()), |other| new.check_beside(&other)).map_err(Error::Refused)?;
    }
    Ok(())
}

/// False if the same pool was there already.
pub fn create(nomad: &Nomad, new: &Kind) -> Result<bool> {
    new.check().map_err(Error::Refused)?;
    check_beside_others(nomad, new)?;
    let registry = Registry::new(nomad, new.name());
    if !registry.write(Entry::Definition, new, 0)? {
        return match registry.kind(&registry.list(None)?)?.is_like(new) {
            true => Ok(false),
            false => Err(Error::Refused(format!(
                "pool {0} already exists with other settings; see `allocnet pool show {0}`, and choose another name",
                new.name()
            ))),
        };
    }
    // Of two overlapping pools that are created at once, at least one sees the other here.
    let second_look = check_beside_others(nomad, new);
    if let Err(Error::Refused(_)) = second_look
        && let Some(index) = registry.list(None)?.index_of(Entry::Definition)
    {
        registry.apply(&Change::Delete { entry: Entry::Definition, index })?;
    }
    second_look.map(|()| true)
}

/// A block that has a claim, or a route that was not released.
#[derive(Clone, Debug)]
pub struct Taken {
    pub block: Block,
    /// `Err` says why the claim is missing or cannot be used.
    pub claim: std::result::Result<Claim, String>,
    /// The claim's modify index, if there is a claim.
    pub index: Option<u64>,
    /// The later of the claim's route and the published one.
    pub route: Option<Route>,
}

pub fn taken_blocks(listing: &Listing) -> Vec<Block> {
    let live = listing.latest_routes().into_iter().filter(|(_, route)| route.endpoint.is_some());
    let blocks = live.map(|(block, _)| block).chain(listing.claims().map(|(block, _)| block));
    BTreeSet::from_iter(blocks).into_iter().collect()
}

/// Makes one request for each block.
pub fn read_blocks(registry: &Registry, listing: &Listing, blocks: &[Block]) -> Result<Vec<Taken>> {
    let routes = listing.latest_routes();
    let read = |&block: &Block| {
        let read = registry.read::<Claim>(Entry::Claim(block))?;
        let index = read.as_ref().map(|(index, _)| *index);
        let claim = match read {
            Some((_, claim)) => claim.map_err(|why| registry.explain(Entry::Claim(block), why)),
            None => Err(format!(
                "{block} has a route and no claim, as after a restore; start its owner's daemon, or release the block"
            )),
        };
        let route = claim.as_ref().ok().map(Claim::route).max(routes.get(&block).copied());
        Ok(Taken { block, claim, index, route })
    };
    blocks.iter().map(read).collect()
}

/// Releases only the claim that `listing` shows: the block may have gone to a live node since.
pub fn release(registry: &Registry, listing: &Listing, taken: &Taken) -> Result<()> {
    if taken.index != listing.index_of(Entry::Claim(taken.block)) {
        return Err(Error::Refused(format!("the claim on {} has just changed; look again", taken.block)));
    }
    let latest = match (&taken.claim, taken.route) {
        (Err(problem), _) if taken.index.is_some() => {
            return Err(Error::Refused(problem.clone()));
        }
        (_, Some(latest)) => latest,
        (_, None) => return Ok(()),
    };
    for change in claims::release(listing, taken.block, latest) {
        registry.apply(&change)?;
    }
    match registry.read::<Claim>(Entry::Claim(taken.block))? {
        Some((_, Ok(now)))
            if taken.claim.as_ref().is_ok_and(|before| before.node == now.node && *before != now) =>
        {
            Err(Error::Refused(format!(
                "the owner of {} has just renewed its claim, so it is alive; look again",
                taken.block
            )))
        }
        _ => Ok(()),
    }
}

/// The blocks whose owner Nomad does not know, each with how long that has lasted. Nomad keeps no such
/// time, so the first call that misses an owner writes a note, and the owner's daemon removes the note.
pub fn absences(registry: &Registry, listing: &Listing) -> Result<Vec<(Taken, Duration)>> {
    let (taken, now) = (read_blocks(registry, listing, &taken_blocks(listing))?, store::now());
    let nodes = registry.nomad.nodes()?;
    let mut absent = Vec::new();
    for taken in taken {
        let (Ok(claim), entry) = (&taken.claim, Entry::Absence(taken.block)) else { continue };
        let index = listing.index_of(entry);
        if nodes.contains_key(&claim.node) {
            index.map(|index| registry.apply(&Change::Delete { entry, index })).transpose()?;
            continue;
        }
        let noted = index.map(|_| registry.read::<Absence>(entry)).transpose()?.flatten();
        let since = match noted {
            Some((_, Ok(noted))) if noted.generation == claim.generation => noted.since,
            _ => registry
                .write(entry, &Absence { generation: claim.generation, since: now }, index.unwrap_or(0))
                .map(|_| now)?,
        };
        absent.push((taken, Duration::from_millis(now.saturating_sub(since))));
    }
    Ok(absent)
}

pub fn delete(registry: &Registry) -> Result<()> {
    let listing = registry.list(None)?;
    let definition = registry.definition(&listing)?;
    let refuse_if_taken = |listing: &Listing| match taken_blocks(listing).as_slice() {
        [] => Ok(()),
        blocks => Err(Error::Refused(format!(
            "pool {0} still has {1} claimed blocks, such as {2}; run `allocnet pool leave {0}` on each node, or \
             `allocnet pool release` for nodes that are gone",
            registry.pool,
            blocks.len(),
            listed(blocks.iter().take(NAMED).map(|block| definition.describe(*block)))
        ))),
    };
    refuse_if_taken(&listing)?;
    let index = listing.index_of(Entry::Definition).unwrap_or(0);
    registry.apply(&Change::Delete { entry: Entry::Definition, index })?;
    // A node takes up a claim only from a list with the definition, so this list shows every such claim.
    let rest = match registry.list(None).and_then(|rest| refuse_if_taken(&rest).map(|()| rest)) {
        Ok(rest) => rest,
        Err(error) => return registry.write(Entry::Definition, &Kind::Routed(definition), 0).and(Err(error)),
    };
    let mut entries = rest.entries.into_iter().filter(|(entry, _)| *entry != Entry::Definition);
    entries.try_for_each(|(entry, index)| registry.apply(&Change::Delete { entry, index }).map(drop))
}

/// Gives up this node's blocks: on its disk, then in its kernel, and last in Nomad. Returns the blocks.
pub fn leave(node: &Node, registry: Registry) -> Result<Vec<String>> {
    let (pool, folder) = (registry.pool.clone(), node.store.pool_folder(&registry.pool));
    let not_in =
        || Error::Refused(format!("this node is not in pool {pool}; `allocnet status` shows its pools"));
    disk::membership(&node.store, &pool)?.ok_or_else(not_in)?;
    let locks = (folder.lock_blocks()?, folder.lock_state()?);
    let mut state = disk::load(&node.store, &pool)?.ok_or_else(not_in)?;
    let before = state.membership.clone();
    let was_removed = datapath::has_finished_leaving(node, &before)?;
    if !was_removed {
        refuse_if_in_use(node, &before.definition)?;
    }
    let has_underlay = underlay::is_local(&node.net, before.address())?;
    state.leave(has_underlay);
    disk::save(&node.store, &mut state)?;
    drop(locks);
    sync::log_changes(node, Some(&before), &state.membership);
    if !was_removed {
        datapath::converge(node, &pool, false)?;
    }
    if !has_underlay {
        return Err(Error::Refused(format!(
            "this node has left pool {pool}, but its claims name {}, which is not this host's address; if no other \
             host has it, free them with `allocnet pool release`",
            before.address()
        )));
    }

    let release = || -> Result<()> {
        if registry.find_definition()?.is_some_and(|now| now.has_layout_of(&before.definition)) {
            let mut session = Session::new(registry);
            let listing = session.list()?;
            session.settle(node, listing, |saved, _| Ok((saved.ok_or_else(not_in)?, 0)))?;
        }
        Ok(())
    };
    release().map_err(|error| {
        Error::Refused(format!(
            "this node has left pool {pool}, but its claims remain until you run this again: {error}"
        ))
    })?;
    Ok(before.blocks().into_iter().map(|block| before.definition.describe(block)).collect())
}

/// A dead lease has no sandbox, and its alloc cannot return to a block that is gone. The kernel has
/// the last word, since a live sandbox may have lost its record.
fn refuse_if_in_use(node: &Node, definition: &Definition) -> Result<()> {
    let (survey, observer) = (survey(node, &[], without_nomad)?, Observer::new(node));
    let is_in_pool = |address: IpAddr| definition.overlaps(address.into());
    let living = || survey.entries.iter().filter(|entry| !entry.verdict.is_dead());
    let leases = living().filter(|entry| entry.addresses().iter().any(|address| is_in_pool(address.ip())));
    let mut users: Vec<String> = leases.map(|entry| entry.names().1.into()).collect();
    let namespaces = observer.namespaces();
    if users.is_empty() {
        let held = namespaces.in_sandboxes.keys().filter(|address| is_in_pool(**address));
        users.extend(held.map(|address| format!("a sandbox with {address}")));
    }
    if !users.is_empty() {
        return Err(Error::Refused(format!(
            "workloads on this node are in pool {}, such as {}; drain the node first",
            definition.name,
            listed(users.iter().take(NAMED))
        )));
    }
    let unreadable = living().find(|entry| matches!(entry.subject, Subject::Unreadable(_)));
    let unreadable = unreadable.map(|entry| format!("the record of {} cannot be read", entry.names().1));
    match survey.errors.first().or(namespaces.blind.as_ref()).or(unreadable.as_ref()) {
        Some(obstacle) => Err(Error::Refused(format!(
            "cannot tell whether the blocks are in use: {obstacle}; see `allocnet doctor`"
        ))),
        None => Ok(()),
    }
}
