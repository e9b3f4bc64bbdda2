//! The claim protocol in a seeded world of three nodes, with the real decisions. Each step of an
//! ADD and of a daemon's turn is an event of its own, so kills, partitions, reboots, releases and
//! late writes fall between any two.

mod nodes;

use crate::cluster::lan::record::{Change, Claims, Definition, Holder, Name, Stored, Subnet};
use crate::model::Key;
use fastrand::Rng;
use nodes::Node;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

const NODES: usize = 3;
const EVENTS: usize = 1200;
const SEEDS: u64 = 120;

/// A broken rule, to show that the checks notice it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    WritesIgnoreTheIndex,
    DelKeepsTheNote,
    SilenceCountsAsOver,
    NoProbe,
    NeverYields,
    NeverReleases,
    EveryJobIsGone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Running,
    Stopping,
    Over,
}

struct Alloc {
    holder: Holder,
    node: usize,
    name: Name,
    requested: Vec<IpAddr>,
    status: Status,
    /// The operator or a restore removed its claim. The promises exclude that.
    is_orphan: bool,
}

struct World {
    rng: Rng,
    fault: Option<Fault>,
    definition: Definition,
    claims: Claims,
    snapshot: Claims,
    /// Nomad's index, which is the clock too.
    index: u64,
    are_servers_up: bool,
    /// Writes whose sender has given up or died.
    late_writes: Vec<Change>,
    allocs: BTreeMap<Key, Alloc>,
    jobs: [usize; 3],
    gone_jobs: BTreeSet<String>,
    nodes: Vec<Node>,
    /// What happened at least once.
    seen: BTreeSet<&'static str>,
}

type Checked = Result<(), String>;

fn address(last: u8) -> IpAddr {
    [203, 0, 113, last].into()
}

/// A device that Nomad knows nothing of.
fn device() -> IpAddr {
    address(12)
}

fn ensure(is_true: bool, breach: impl FnOnce() -> String) -> Checked {
    if is_true { Ok(()) } else { Err(breach()) }
}

impl World {
    fn new(seed: u64, fault: Option<Fault>) -> Self {
        let subnet = Subnet::new("203.0.113.0/24".parse().unwrap(), Some((address(10), address(14))), None);
        let subnets = vec![subnet.unwrap()];
        Self {
            rng: Rng::with_seed(seed),
            fault,
            definition: Definition {
                name: "home".into(),
                subnets,
                sticky: seed.is_multiple_of(2),
                created: 1,
            },
            claims: Claims::new(),
            snapshot: Claims::new(),
            index: 1,
            are_servers_up: true,
            late_writes: Vec::new(),
            allocs: BTreeMap::new(),
            jobs: [0, 1, 2],
            gone_jobs: BTreeSet::new(),
            nodes: (0..NODES).map(|_| Node::default()).collect(),
            seen: BTreeSet::new(),
        }
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    /// Nomad's compare-and-set.
    fn write(&mut self, change: &Change) -> Result<bool, String> {
        let before = self.claims.get(&change.address);
        if before.map_or(0, |stored| stored.index) != change.index && !self.has(Fault::WritesIgnoreTheIndex) {
            self.seen.insert("a lost race");
            return Ok(false);
        }
        let name_of = |stored: &Stored| stored.claim.clone().ok()?.name;
        if let (Some(old), Some(new)) = (before.and_then(name_of), &change.claim)
            && let (Some(name), Some(holder), true) = (&new.name, &new.holder, self.definition.sticky)
            && !name.is_of_job(&old)
            && !self.allocs[&holder.attachment].is_orphan
        {
            let addresses =
                self.allocs.values().filter(|alloc| alloc.name == old).flat_map(|alloc| &alloc.requested);
            let has_had_another = addresses.count() > 0 || self.seen.contains("a name with two addresses");
            ensure(self.gone_jobs.contains(&old.job) || has_had_another, || {
                format!("{name} took {}, which was kept for {old}", change.address)
            })?;
        }
        self.index += 1;
        match change.claim.clone() {
            Some(claim) => self.claims.insert(change.address, Stored { index: self.index, claim: Ok(claim) }),
            None => self.claims.remove(&change.address),
        };
        let names: Vec<Name> = self.claims.values().filter_map(name_of).collect();
        if names.iter().enumerate().any(|(position, name)| names[..position].contains(name)) {
            self.seen.insert("a name with two addresses");
        }
        Ok(true)
    }

    fn schedule(&mut self) {
        let (node, id) = (self.rng.usize(..NODES), format!("alloc{}", self.allocs.len()));
        let attachment = Key::new("lan", &id, "eth0").unwrap();
        let job = self.jobs[self.rng.usize(..self.jobs.len())];
        let name = Name {
            namespace: "default".into(),
            job: format!("job{job}"),
            group: "main".into(),
            place: self.rng.u8(..2).to_string(),
            interface: "eth0".into(),
        };
        let requested = Vec::from_iter(job.is_multiple_of(3).then(|| address(self.rng.u8(10..=14))));
        let holder =
            Holder { node: node.to_string(), node_name: String::new(), attachment: attachment.clone() };
        self.allocs.insert(
            attachment,
            Alloc { holder, node, name, requested, status: Status::Running, is_orphan: false },
        );
    }

    /// A random alloc that is not over, or that its node still knows.
    fn some_alloc(&mut self) -> Option<Key> {
        let is_present =
            |(key, alloc): &(&Key, &Alloc)| alloc.status != Status::Over || self.nodes[alloc.node].knows(key);
        let keys: Vec<Key> = self.allocs.iter().filter(is_present).map(|(key, _)| key.clone()).collect();
        self.rng.choice(keys)
    }

    fn purge_job(&mut self) {
        let slot = self.rng.usize(..self.jobs.len());
        let job = format!("job{}", self.jobs[slot]);
        self.jobs[slot] += self.jobs.len();
        self.allocs
            .values_mut()
            .filter(|alloc| alloc.name.job == job)
            .for_each(|alloc| alloc.status = Status::Over);
        self.gone_jobs.insert(job);
    }

    fn release_by_operator(&mut self) {
        let released = self.claims.remove(&address(self.rng.u8(10..=14)));
        if let Some(holder) = released.and_then(|stored| stored.claim.ok()?.holder) {
            self.allocs.get_mut(&holder.attachment).unwrap().is_orphan = true;
        }
    }

    fn restore(&mut self) {
        self.claims = self.snapshot.clone();
        self.allocs.values_mut().for_each(|alloc| alloc.is_orphan = true);
        self.seen.insert("a restore");
    }

    fn event(&mut self, is_late: bool) -> Checked {
        self.index += 1;
        let (node, alloc) = (self.rng.usize(..NODES), self.some_alloc());
        match (self.rng.u16(..1000), alloc) {
            (0..380, _) => self.advance_an_add(node)?,
            (380..600, _) => self.advance_daemon(node)?,
            (600..730, Some(key)) => self.start_add(&key),
            (730..770, _) | (_, None) => self.schedule(),
            (770..795, Some(key)) => self.del(&key),
            (795..840, Some(key)) => {
                let (status, is_lost) = (&mut self.allocs.get_mut(&key).unwrap().status, self.rng.bool());
                *status =
                    if *status == Status::Running && !is_lost { Status::Stopping } else { Status::Over };
            }
            (840..860, Some(key)) => self.end_tasks(&key),
            (860..880, _) => self.kill_an_add(node),
            (880..925, _) => self.nodes[node].is_cut_off = self.rng.u8(..3) == 0,
            (925..945, _) => self.are_servers_up = self.rng.u8(..5) != 0,
            (945..960, _) => self.reboot(node),
            (960..985, _) if !self.late_writes.is_empty() => {
                let change = self.late_writes.swap_remove(self.rng.usize(..self.late_writes.len()));
                self.write(&change)?;
            }
            (985..990, _) => self.release_by_operator(),
            (990..993, _) => self.purge_job(),
            (993..997, _) => self.snapshot = self.claims.clone(),
            (997.., _) if is_late => self.restore(),
            _ => {}
        }
        self.check_holders()
    }

    fn holders(&self) -> BTreeMap<IpAddr, Vec<&Key>> {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for (key, lease) in self.nodes.iter().flat_map(|node| &node.leases) {
            holders.entry(lease.address).or_default().push(key);
        }
        holders
    }

    /// The window: all holders of an address but one are over in Nomad, or have had their claim removed.
    fn check_holders(&mut self) -> Checked {
        let mut is_shared = false;
        for (address, keys) in self.holders() {
            let is_promised =
                |key: &&&Key| self.allocs[**key].status != Status::Over && !self.allocs[**key].is_orphan;
            ensure(keys.iter().filter(is_promised).count() <= 1, || {
                format!("{address} has the live holders {keys:?}")
            })?;
            is_shared |= keys.len() > 1;
        }
        self.seen.extend(is_shared.then_some("the window"));
        Ok(())
    }

    /// Lets every call end and every daemon hear from Nomad.
    fn calm_down(&mut self) -> Checked {
        self.are_servers_up = true;
        for node in 0..NODES {
            self.nodes[node].is_cut_off = false;
            while self.nodes[node].is_adding() {
                self.kill_an_add(node);
            }
        }
        for _ in 0..4 {
            for change in std::mem::take(&mut self.late_writes) {
                self.write(&change)?;
            }
            (0..NODES).try_for_each(|node| self.whole_turn(node))?;
        }
        Ok(())
    }

    fn run(&mut self) -> Checked {
        (0..EVENTS).try_for_each(|event| self.event(event > EVENTS * 3 / 4))?;
        self.calm_down()?;
        for (address, keys) in self.holders() {
            let holder =
                self.claims.get(&address).and_then(|stored| stored.claim.as_ref().ok()?.holder.as_ref());
            ensure(Vec::from_iter(holder.map(|holder| &holder.attachment)) == keys, || {
                format!("the window has not closed: {keys:?} have {address}, whose claim names {holder:?}")
            })?;
        }
        // No DEL comes, so the daemons alone must release what is left.
        self.allocs.values_mut().for_each(|alloc| alloc.status = Status::Over);
        (0..NODES).for_each(|node| self.reboot(node));
        self.calm_down()?;
        let is_leak = |stored: &&Stored| {
            !self.definition.sticky || stored.claim.as_ref().is_ok_and(|claim| claim.holder.is_some())
        };
        let leaks = (
            Vec::from_iter(self.claims.values().filter(is_leak)),
            self.nodes.iter().find(|node| !node.notes.is_empty()),
        );
        ensure(matches!(&leaks, (claims, None) if claims.is_empty()), || {
            format!("nothing releases {leaks:?}")
        })
    }
}

/// `MODEL_SEED` names other seeds.
fn seeds() -> std::ops::Range<u64> {
    let first = std::env::var("MODEL_SEED").map_or(0, |seed| seed.parse().unwrap());
    let count = std::env::var("MODEL_OPERATIONS").map_or(SEEDS, |events| events.parse::<u64>().unwrap() / 10);
    first..first + count
}

#[test]
fn no_address_has_two_live_holders_outside_the_window_and_no_claim_leaks() {
    let mut seen = BTreeSet::new();
    for seed in seeds() {
        let mut world = World::new(seed, None);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        seen.append(&mut world.seen);
    }
    for wanted in [
        "a lost race",
        "a takeover",
        "a holder that gave way",
        "a sticky address on another node",
        "a return without the servers",
        "a claim that was made again",
        "a restore",
        "the window",
        "a yield",
    ] {
        assert!(seen.contains(wanted), "no run had {wanted}");
    }
}

#[test]
fn the_checks_notice_each_broken_rule() {
    for (fault, words) in [
        (Fault::WritesIgnoreTheIndex, "live holders"),
        (Fault::DelKeepsTheNote, "live holders"),
        (Fault::SilenceCountsAsOver, "live holders"),
        (Fault::NoProbe, "which answered"),
        (Fault::NeverYields, "the window has not closed"),
        (Fault::NeverReleases, "nothing releases"),
        (Fault::EveryJobIsGone, "which was kept for"),
    ] {
        let is_noticed =
            |seed| World::new(seed, Some(fault)).run().is_err_and(|breach| breach.contains(words));
        assert!((0..2000).any(is_noticed), "{fault:?}");
    }
}
