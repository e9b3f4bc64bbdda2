//! A seeded model of a small cluster. Its nodes run the real decisions against a store with
//! compare-and-set, one request at a time, among partitions, wipes, releases and restores.

use super::{Change, ReadClaims, Situation, Step, next, release};
use crate::cluster::plan::state::{State, Underlay};
use crate::cluster::record::{Block, Claim, Definition, Endpoint, Entry, Listing, Route};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;

const NODES: usize = 5;
const EVENTS: usize = 1500;

/// A fault built in on purpose, to show that the model finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    /// The store ignores the index of a write.
    NoCompareAndSet,
    /// A node takes the record's word over its own saved view.
    NoSavedView,
    /// A clone of a disk believes that it is still in the original's boot.
    CloneKeepsBoot,
    /// After a restore, a node that never heard of a lost claim or release may take a block before
    /// anybody repairs the record. Nothing can prevent that, and the manual says so.
    NewcomerFirst,
}

#[derive(Clone, Default)]
struct Store {
    entries: BTreeMap<Entry, u64>,
    claims: BTreeMap<Block, Claim>,
}

#[derive(Default)]
struct Host {
    id: String,
    address: u32,
    boot: String,
    disk: Option<State>,
    /// The blocks that it hands out or has allocs in, with the generations of its claims on them.
    /// A wipe of the disk ends no alloc.
    in_use: BTreeMap<Block, BTreeSet<u64>>,
    listing: Option<Listing>,
    read: ReadClaims,
    step: Option<Step>,
    wanted: usize,
    is_cut_off: bool,
    clock_offset: u64,
}

struct World {
    random: fastrand::Rng,
    flaw: Option<Flaw>,
    store: Store,
    snapshot: Store,
    /// The Raft index and the clock, and a source of new addresses and IDs.
    counter: u64,
    hosts: Vec<Host>,
    /// Requests whose sender has given up, which may still arrive.
    late: Vec<Change>,
    operator: VecDeque<Change>,
    released: BTreeSet<(Block, u64)>,
    /// The claims in use that the last restores lost.
    lost: Vec<(Block, u64)>,
    /// The releases that the last restores lost, and that some node remembered.
    lost_releases: Vec<(Block, Route)>,
    claims_taken: usize,
}

impl Host {
    fn underlay(&self) -> Underlay {
        let endpoint = Endpoint { address: Ipv4Addr::from_bits(self.address).into(), link_local: None };
        Underlay { interface: "eth0".into(), endpoint }
    }
}

impl World {
    fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let host = |number: usize| Host {
            id: format!("node {number} of {seed}"),
            address: number as u32,
            wanted: 1,
            clock_offset: random.u64(..200),
            ..Host::default()
        };
        Self {
            hosts: (0..NODES).map(host).collect(),
            random,
            flaw,
            store: Store::default(),
            snapshot: Store::default(),
            counter: 100,
            late: Vec::new(),
            operator: VecDeque::new(),
            released: BTreeSet::new(),
            lost: Vec::new(),
            lost_releases: Vec::new(),
            claims_taken: 0,
        }
    }

    fn fresh(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn list(&self) -> Listing {
        Listing { entries: self.store.entries.clone(), ..Listing::default() }
    }

    fn apply(&mut self, change: Change) {
        let (entry, expected) = match change {
            Change::Claim { block, index, .. } => (Entry::Claim(block), index),
            Change::Publish(block, route) => (Entry::Route(block, route), 0),
            Change::Delete { entry, index } => (entry, index),
        };
        let index = self.fresh();
        if *self.store.entries.get(&entry).unwrap_or(&0) != expected
            && self.flaw != Some(Flaw::NoCompareAndSet)
        {
            return;
        }
        self.store.entries.insert(entry, index);
        match change {
            Change::Claim { block, claim, .. } => {
                // An operator who releases a renewed claim releases that owner's use of the block.
                let owners = self.hosts.iter_mut().filter(|host| host.id == claim.node);
                for generations in owners.filter_map(|host| host.in_use.get_mut(&block)) {
                    generations.insert(claim.generation);
                }
                self.store.claims.insert(block, claim);
            }
            Change::Publish(..) => {}
            Change::Delete { .. } => drop(self.store.entries.remove(&entry)),
        }
    }

    /// One request or one decision of a host's daemon. Returns whether it has nothing left to do.
    fn turn(&mut self, number: usize) -> bool {
        match self.hosts[number].step.take() {
            Some(Step::Change(change)) => {
                self.hosts[number].listing = None;
                self.apply(change);
            }
            Some(Step::Read(block)) => {
                let (host, index) = (&mut self.hosts[number], self.store.entries.get(&Entry::Claim(block)));
                host.read.extend(index.map(|index| (block, (*index, Ok(self.store.claims[&block].clone())))));
                host.listing.take_if(|listing| listing.index_of(Entry::Claim(block)) != index.copied());
            }
            None if self.hosts[number].listing.is_some() => self.decide(number),
            rest => {
                self.hosts[number].listing = Some(self.list());
                return rest.is_some();
            }
        }
        false
    }

    fn remembered(&self) -> impl Iterator<Item = (Block, Route)> {
        let views = self.hosts.iter().flat_map(|host| &host.disk).flat_map(|state| &state.view);
        views.map(|(block, route)| (*block, *route))
    }

    fn decide(&mut self, number: usize) {
        let releases =
            self.lost_releases.iter().filter(|lost| self.remembered().any(|known| known == **lost));
        let lost: Vec<_> =
            releases.map(|(block, route)| (*block, route.generation)).chain(self.lost.clone()).collect();
        let host = &mut self.hosts[number];
        let listing = host.listing.as_ref().unwrap();
        let definition = Definition::example("10.42.0.0/21", None, 24);
        let mut state = host.disk.clone().unwrap_or(State::new(definition, host.id.clone(), host.underlay()));
        state.membership.settle_on(host.underlay(), &host.boot);
        let listed = listing.latest_routes();
        let has_heard = |(block, generation): &(Block, u64)| {
            state.view.get(block).max(listed.get(block)).is_some_and(|route| route.generation >= *generation)
        };
        let may_claim = lost.iter().all(has_heard) || self.flaw == Some(Flaw::NewcomerFirst);
        if self.flaw == Some(Flaw::NoSavedView) {
            state.view.retain(|block, _| state.membership.held.contains_key(block));
        }
        let (before, now) = (state.membership.held.clone(), self.counter + host.clock_offset);
        let wanted = if may_claim { host.wanted } else { 0 };
        let step = next(&mut state, &Situation { listing, read: &host.read, boot: &host.boot, now, wanted });
        let held = &state.membership.held;
        let taken = state.membership.blocks().into_iter().filter(|block| !before.contains_key(block)).count();
        if taken > 0 && !may_claim {
            host.listing = None;
            return;
        }
        if !matches!(step, Step::Read(_)) {
            self.claims_taken += taken;
            host.in_use.retain(|block, _| held.contains_key(block) || !before.contains_key(block));
            for block in state.membership.blocks() {
                host.in_use.entry(block).or_default().insert(held[&block].claim.generation);
            }
            host.disk = Some(state);
        }
        host.step = Some(step);
    }

    fn restart_daemon(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        (host.listing, host.read) = Default::default();
        if let Some(Step::Change(change)) = host.step.take() {
            self.late.push(change);
        }
    }

    fn reboot(&mut self, number: usize) {
        self.restart_daemon(number);
        let boot = self.fresh().to_string();
        let host = &mut self.hosts[number];
        let on_disk = host.disk.as_ref().map(|state| state.membership.blocks()).unwrap_or_default();
        host.in_use.retain(|block, _| on_disk.contains(block));
        host.boot = boot;
    }

    /// The node also forgets an unfinished `pool leave`. If that arrives late, it is an operator's release.
    fn wipe(&mut self, number: usize) {
        self.restart_daemon(number);
        let view = self.hosts[number].disk.take().into_iter().flat_map(|state| state.view);
        let releases = view.filter(|(_, route)| route.endpoint.is_none());
        self.released.extend(releases.map(|(block, route)| (block, route.generation - 1)));
    }

    fn restore(&mut self) {
        self.store = self.snapshot.clone();
        (0..NODES).for_each(|number| self.restart_daemon(number));
        (self.late, self.operator) = Default::default();
        let in_use = self.hosts.iter().flat_map(|host| &host.in_use);
        let in_use = in_use.filter_map(|(block, generations)| Some((*block, *generations.last()?)));
        let is_kept = |(block, generation): &(Block, u64)| {
            self.store.entries.contains_key(&Entry::Claim(*block))
                && self.store.claims[block].generation == *generation
        };
        self.lost = in_use.filter(|claim| !is_kept(claim)).collect();
        let listed = self.list().latest_routes();
        let is_lost =
            |(block, route): &(Block, Route)| route.endpoint.is_none() && listed.get(block) < Some(route);
        self.lost_releases = self.remembered().filter(is_lost).collect();
    }

    fn start_release(&mut self) {
        let listing = self.list();
        let Some((block, _)) = self.random.choice(listing.claims().collect::<Vec<_>>()) else { return };
        let claimed = self.store.claims[&block].route();
        let latest = listing.latest_routes().get(&block).map_or(claimed, |listed| claimed.max(*listed));
        self.released.extend([(block, latest.generation), (block, claimed.generation)]);
        self.operator = release(&listing, block, latest).into();
    }

    /// The host is replaced by one with a copy of another's disk, and an address of its own.
    fn clone_onto(&mut self, number: usize) {
        self.restart_daemon(number);
        let (address, original) = (self.fresh() as u32, &self.hosts[(number + 1) % NODES]);
        let keeps_boot = self.flaw == Some(Flaw::CloneKeepsBoot);
        let boot = if keeps_boot { original.boot.clone() } else { address.to_string() };
        let (id, disk) = (original.id.clone(), original.disk.clone());
        self.hosts[number] = Host { id, disk, boot, address, wanted: 1, ..Host::default() };
    }

    fn leave_or_join(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        let address = host.underlay().endpoint.address;
        match &mut host.disk {
            Some(state) if state.membership.joined => {
                state.leave(state.membership.address() == address);
                host.in_use.clear();
            }
            Some(state) => state.membership.joined = true,
            None => {}
        }
    }

    fn event(&mut self) {
        let number = self.random.usize(..NODES);
        match self.random.u32(..400) {
            0..6 => self.hosts[number].is_cut_off = self.random.u32(..3) == 0,
            6..9 => self.restart_daemon(number),
            9..11 => self.reboot(number),
            11..13 => self.wipe(number),
            13..17 => self.hosts[number].wanted = self.random.usize(1..4),
            17..21 => self.leave_or_join(number),
            21..23 => self.snapshot = self.store.clone(),
            23..25 => self.restore(),
            25..28 => self.start_release(),
            28..30 => self.hosts[number].address = self.fresh() as u32,
            30 => self.clone_onto(number),
            31..35 => self.late.pop().into_iter().for_each(|change| self.apply(change)),
            35..55 => self.operator.pop_front().into_iter().for_each(|change| self.apply(change)),
            _ if self.hosts[number].is_cut_off => {}
            _ => drop(self.turn(number)),
        }
    }

    fn check_no_block_is_shared(&self) -> Result<(), String> {
        let mut users = BTreeMap::new();
        for (number, host) in self.hosts.iter().enumerate() {
            for (block, generations) in &host.in_use {
                if !generations.iter().any(|generation| self.released.contains(&(*block, *generation)))
                    && let Some(other) = users.insert(block, number)
                {
                    return Err(format!("{block} is in use on the hosts {other} and {number}"));
                }
            }
        }
        Ok(())
    }

    /// With every fault over, the nodes come to rest, and each member routes each block to its owner.
    fn check_agreement(&mut self) -> Result<(), String> {
        (self.lost, self.lost_releases) = Default::default();
        for number in (0..NODES).cycle().take(5 * NODES) {
            self.restart_daemon(number);
            (0..1000).find(|_| self.turn(number)).ok_or(format!("host {number} never rests"))?;
        }
        let members =
            || self.hosts.iter().flat_map(|host| &host.disk).filter(|state| state.membership.joined);
        for owner in members().map(|state| &state.membership) {
            for block in owner.blocks() {
                let claim = &owner.held[&block].claim;
                if self.store.claims.get(&block) != Some(claim)
                    || members().any(|peer| peer.view.get(&block) != Some(&claim.route()))
                {
                    return Err(format!("the nodes disagree about {block}"));
                }
            }
        }
        Ok(())
    }
}

/// How many times a node took up a claim.
fn run(seed: u64, flaw: Option<Flaw>) -> Result<usize, String> {
    let mut world = World::new(seed, flaw);
    for event in 0..EVENTS {
        world.event();
        world.check_no_block_is_shared().map_err(|fault| format!("seed {seed}, event {event}: {fault}"))?;
    }
    world.check_agreement().map_err(|fault| format!("seed {seed}, at the end: {fault}"))?;
    Ok(world.claims_taken)
}

/// `PROPTEST_CASES` asks for more.
fn seeds() -> std::ops::Range<u64> {
    0..crate::seeded::cases().cases.div_ceil(4).into()
}

#[test]
fn no_block_is_in_use_on_two_nodes_unless_an_operator_released_it() {
    let claims: usize = seeds().map(|seed| run(seed, None).unwrap()).sum();
    assert!(claims > seeds().count() * NODES, "the model made only {claims} claims");
}

#[test]
fn the_model_finds_each_planted_flaw() {
    // Few runs show a lost view, so that search starts at a seed which does.
    for (flaw, first) in [
        (Flaw::NoCompareAndSet, 0),
        (Flaw::NoSavedView, 623),
        (Flaw::CloneKeepsBoot, 0),
        (Flaw::NewcomerFirst, 0),
    ] {
        let is_found = |seed| run(seed, Some(flaw)).is_err_and(|fault| fault.contains("is in use on"));
        assert!((first..first + 2000).any(is_found), "{flaw:?} went unnoticed");
    }
}
