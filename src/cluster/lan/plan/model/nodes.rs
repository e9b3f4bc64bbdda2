//! The plugin's and the daemon's steps, in the order in which `calls`, `claimant` and `settler` take them.

use super::{Checked, Fault, Status, World, device, ensure};
use crate::cluster::lan::plan::offer::{self, Asker, Candidate, InUse, Standing, Witness};
use crate::cluster::lan::plan::settle::{self, Case, Step, Use};
use crate::cluster::lan::record::{Change, Claims, Holder, Name, Note};
use crate::model::Key;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

#[derive(Debug)]
pub struct Lease {
    pub address: IpAddr,
    has_process: bool,
}

/// What an ADD does next. It holds the attachment's lock throughout.
#[derive(Debug)]
enum Next {
    Resume,
    Ask,
    Probe(Vec<Candidate>),
    Claim(Vec<Candidate>),
    Note(Note),
    Attach(IpAddr),
}

#[derive(Debug)]
struct Add {
    next: Next,
    in_use: InUse,
    /// What answered its last probe, whether it listened or not.
    answered: BTreeSet<IpAddr>,
}

#[derive(Debug, Default)]
enum Turn {
    #[default]
    ReadNotes,
    ReadClaims(BTreeMap<Key, Note>),
    Settle(BTreeMap<Key, Note>, Claims, Vec<(Key, IpAddr)>),
}

#[derive(Debug, Default)]
pub struct Node {
    pub is_cut_off: bool,
    pub notes: BTreeMap<Key, Note>,
    pub leases: BTreeMap<Key, Lease>,
    adds: BTreeMap<Key, Add>,
    turn: Turn,
}

impl Node {
    pub fn knows(&self, key: &Key) -> bool {
        self.notes.contains_key(key) || self.leases.contains_key(key) || self.adds.contains_key(key)
    }

    pub fn is_adding(&self) -> bool {
        !self.adds.is_empty()
    }
}

struct Inquiry<'a>(&'a World, usize);

impl Witness for Inquiry<'_> {
    fn standing(&self, _: IpAddr, holder: &Holder, _: bool) -> Standing {
        let (Self(world, node), alloc) = (self, &self.0.allocs[&holder.attachment]);
        let has_left = !world.nodes[*node].knows(&holder.attachment);
        match alloc.status {
            _ if alloc.node == *node && has_left => Standing::Released,
            _ if world.has(Fault::SilenceCountsAsOver) => Standing::Over("silent".into()),
            Status::Running => Standing::Active("running".into()),
            Status::Stopping => Standing::Stopping("stop".into()),
            Status::Over => Standing::Over("lost".into()),
        }
    }

    fn is_job_gone(&self, name: &Name) -> bool {
        self.0.gone_jobs.contains(&name.job) || self.0.has(Fault::EveryJobIsGone)
    }
}

impl World {
    fn reaches_nomad(&self, node: usize) -> bool {
        self.are_servers_up && !self.nodes[node].is_cut_off
    }

    /// Also for an alloc that is over, as a client that restores its allocs does.
    pub(super) fn start_add(&mut self, key: &Key) {
        let node = &mut self.nodes[self.allocs[key].node];
        if !node.adds.contains_key(key) && !node.leases.contains_key(key) {
            node.adds.insert(
                key.clone(),
                Add { next: Next::Resume, in_use: InUse::new(), answered: BTreeSet::new() },
            );
        }
    }

    /// The alloc stays as it is in Nomad, as after macvlan's DEL for a chain that failed.
    pub(super) fn del(&mut self, key: &Key) {
        let (keeps_note, node) = (self.has(Fault::DelKeepsTheNote), self.allocs[key].node);
        if self.nodes[node].adds.contains_key(key) {
            return;
        }
        self.nodes[node].leases.remove(key);
        let is_killed_halfway = self.rng.u8(..5) == 0;
        if keeps_note {
            let own = self.claims.iter().find(|(_, stored)| {
                stored.claim.as_ref().is_ok_and(|claim| claim.is_held_by(&node.to_string(), key))
            });
            self.late_writes.extend(own.map(|(address, stored)| Change {
                address: *address,
                index: stored.index,
                claim: None,
            }));
        } else if !is_killed_halfway {
            self.nodes[node].notes.remove(key);
        }
    }

    pub(super) fn end_tasks(&mut self, key: &Key) {
        if let Some(lease) = self.nodes[self.allocs[key].node].leases.get_mut(key) {
            lease.has_process = false;
        }
    }

    fn take_an_add(&mut self, node: usize) -> Option<(Key, Add)> {
        let key = self.rng.choice(self.nodes[node].adds.keys())?.clone();
        self.nodes[node].adds.remove_entry(&key)
    }

    pub(super) fn kill_an_add(&mut self, node: usize) {
        if let Some((_, Add { next: Next::Claim(candidates), .. })) = self.take_an_add(node) {
            self.late_writes.extend(candidates.into_iter().take(1).map(|candidate| candidate.change));
        }
    }

    pub(super) fn reboot(&mut self, node: usize) {
        while self.nodes[node].is_adding() {
            self.kill_an_add(node);
        }
        self.nodes[node].leases.clear();
        self.nodes[node].turn = Turn::ReadNotes;
    }

    fn probe(&self, node: usize, add: &mut Add, addresses: &[IpAddr]) {
        let is_on_lan = |node: usize| !self.nodes[node].is_cut_off;
        let heard =
            (0..self.nodes.len()).filter(|other| *other == node || (is_on_lan(node) && is_on_lan(*other)));
        let leased = heard.flat_map(|other| self.nodes[other].leases.values().map(|lease| lease.address));
        add.answered =
            leased.chain(is_on_lan(node).then(device)).filter(|used| addresses.contains(used)).collect();
        if !self.has(Fault::NoProbe) {
            add.in_use.extend(add.answered.iter().map(|address| (*address, "it answers".into())));
        }
    }

    fn make_way(&mut self, node: usize, candidate: &Candidate) -> Result<bool, String> {
        let holder = candidate.displaced.as_ref().and_then(|(claim, _)| claim.holder.as_ref());
        let Some(key) = holder.map(|holder| &holder.attachment).filter(|key| self.allocs[*key].node == node)
        else {
            return Ok(true);
        };
        let own = &mut self.nodes[node];
        if own.adds.contains_key(key) || own.leases.get(key).is_some_and(|lease| lease.has_process) {
            return Ok(false);
        }
        own.notes.remove(key);
        if own.leases.remove(key).is_some() {
            self.seen.insert("a holder that gave way");
            ensure(self.allocs[key].status != Status::Running, || {
                format!("{key} is meant to run, and gave way")
            })?;
        }
        Ok(true)
    }

    fn ask(&mut self, node: usize, key: &Key, in_use: &InUse) -> Result<Option<Vec<Candidate>>, String> {
        let alloc = &self.allocs[key];
        let asker = Asker {
            holder: alloc.holder.clone(),
            name: Some(alloc.name.clone()),
            ended: (alloc.status == Status::Over).then(|| "lost".into()),
            requested: &alloc.requested,
            in_use,
            now: self.index,
        };
        let Ok(mut offers) = offer::offer(&self.definition, &self.claims, &asker, &Inquiry(self, node))
        else {
            return Ok(None);
        };
        let candidates = offers.remove(0);
        let named = self
            .claims
            .iter()
            .filter(|(_, stored)| stored.claim.as_ref().is_ok_and(|claim| claim.name == asker.name));
        let mut due: Vec<IpAddr> =
            named.map(|(address, _)| *address).filter(|_| self.definition.sticky).collect();
        if !alloc.requested.is_empty() {
            due.clone_from(&alloc.requested);
        } else if !due.is_empty()
            && self.allocs.values().any(|other| other.name == alloc.name && other.node != node)
        {
            self.seen.insert("a sticky address on another node");
        }
        let is_due = |candidate: &Candidate| due.is_empty() || due.contains(&candidate.change.address);
        ensure(candidates.iter().all(is_due), || {
            format!("{key} is due one of {due:?}, and is offered {candidates:?}")
        })?;
        Ok(Some(candidates))
    }

    pub(super) fn advance_an_add(&mut self, node: usize) -> Checked {
        let Some((key, mut add)) = self.take_an_add(node) else { return Ok(()) };
        add.next = match std::mem::replace(&mut add.next, Next::Ask) {
            Next::Resume => {
                let note = self.nodes[node].notes.get(&key).cloned().unwrap_or_default();
                let may_resume = offer::may_resume(&self.definition, &note, &self.allocs[&key].requested);
                let noted = note.into_keys().next().filter(|_| may_resume);
                self.probe(node, &mut add, noted.as_slice());
                let noted = noted.filter(|_| add.in_use.is_empty());
                if noted.is_some() && !self.reaches_nomad(node) {
                    self.seen.insert("a return without the servers");
                }
                noted.map_or(Next::Ask, Next::Attach)
            }
            Next::Ask if !self.reaches_nomad(node) => return Ok(()),
            Next::Ask => match self.ask(node, &key, &add.in_use)? {
                Some(candidates) => Next::Probe(candidates),
                None => return Ok(()),
            },
            Next::Probe(mut candidates) => {
                for candidate in &candidates {
                    if !self.make_way(node, candidate)? {
                        add.in_use.insert(candidate.change.address, "a process runs".into());
                    }
                }
                self.probe(
                    node,
                    &mut add,
                    &Vec::from_iter(candidates.iter().map(|each| each.change.address)),
                );
                candidates.retain(|candidate| !add.in_use.contains_key(&candidate.change.address));
                Next::Claim(candidates)
            }
            Next::Claim(candidates) if candidates.is_empty() => Next::Ask,
            Next::Claim(mut candidates) => {
                let Candidate { change, displaced } = candidates.remove(0);
                if !self.reaches_nomad(node) {
                    self.late_writes.push(change);
                    return Ok(());
                }
                if self.write(&change)? {
                    self.seen.extend(displaced.map(|_| "a takeover"));
                    Next::Note(Note::from_iter(change.claim.map(|claim| (change.address, claim))))
                } else {
                    Next::Claim(candidates)
                }
            }
            Next::Note(note) => {
                let address = *note.keys().next().unwrap();
                self.nodes[node].notes.insert(key.clone(), note);
                Next::Attach(address)
            }
            Next::Attach(address) => {
                self.nodes[node].leases.insert(key.clone(), Lease { address, has_process: true });
                return ensure(!add.answered.contains(&address), || {
                    format!("{key} took {address}, which answered")
                });
            }
        };
        self.nodes[node].adds.insert(key, add);
        Ok(())
    }

    pub(super) fn advance_daemon(&mut self, node: usize) -> Checked {
        self.nodes[node].turn = match std::mem::take(&mut self.nodes[node].turn) {
            Turn::ReadNotes => Turn::ReadClaims(self.nodes[node].notes.clone()),
            Turn::ReadClaims(notes) if self.reaches_nomad(node) => {
                let concerns = settle::concerns(&node.to_string(), &notes, &self.claims);
                Turn::Settle(notes, self.claims.clone(), concerns.into_iter().collect())
            }
            Turn::ReadClaims(_) => Turn::ReadNotes,
            Turn::Settle(notes, claims, mut concerns) => {
                let Some((attachment, address)) = concerns.pop() else { return Ok(()) };
                let case = Case {
                    node: &node.to_string(),
                    attachment: &attachment,
                    address,
                    is_sticky: self.definition.sticky,
                    noted: notes.get(&attachment).and_then(|note| note.get(&address)),
                    stored: claims.get(&address),
                };
                self.settle(node, &case)?;
                Turn::Settle(notes, claims, concerns)
            }
        };
        Ok(())
    }

    pub(super) fn whole_turn(&mut self, node: usize) -> Checked {
        self.nodes[node].turn = Turn::ReadNotes;
        self.advance_daemon(node)?;
        while !matches!(self.nodes[node].turn, Turn::ReadNotes) {
            self.advance_daemon(node)?;
        }
        Ok(())
    }

    fn settle(&mut self, node: usize, case: &Case) -> Checked {
        let (key, fault, reaches_nomad) = (case.attachment, self.fault, self.reaches_nomad(node));
        let (own, alloc) = (&mut self.nodes[node], &self.allocs[key]);
        if own.adds.contains_key(key)
            || own.notes.get(key).and_then(|note| note.get(&case.address)) != case.noted
        {
            return Ok(());
        }
        let is_leased = own.leases.get(key).is_some_and(|lease| lease.address == case.address);
        let usage = match alloc.status {
            _ if is_leased => Use::Leased,
            _ if own.leases.values().any(|lease| lease.address == case.address) => Use::Unclear,
            Status::Over if reaches_nomad => Use::Ended,
            _ if case.noted.is_some() => Use::MayReturn,
            _ => Use::Ended,
        };
        let change = match settle::step(case, usage) {
            Step::Keep => None,
            Step::Yield(_) if fault == Some(Fault::NeverYields) => None,
            Step::Release(_) if fault == Some(Fault::NeverReleases) => None,
            Step::Note(claim) => own.notes.insert(key.clone(), [(case.address, claim)].into()).and(None),
            Step::ClaimAgain(change) => {
                self.seen.insert("a claim that was made again");
                Some(change)
            }
            Step::Release(change) => {
                own.notes.retain(|other, note| other != key || !note.contains_key(&case.address));
                change
            }
            Step::Yield(_) => {
                own.notes.remove(key);
                if is_leased {
                    own.leases.remove(key);
                    self.seen.insert("a yield");
                    ensure(alloc.status == Status::Over || alloc.is_orphan, || {
                        format!("{key} runs, and lost its address")
                    })?;
                }
                None
            }
        };
        // The write leaves after the lock is dropped, so anything may come before it.
        match change {
            Some(change) if reaches_nomad && self.rng.bool() => self.write(&change).map(drop),
            change => {
                self.late_writes.extend(change);
                Ok(())
            }
        }
    }
}
