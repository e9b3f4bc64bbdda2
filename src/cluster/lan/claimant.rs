//! How an ADD comes by its claims: from its note, or by offers, probes and compare-and-set.

use super::host::disk::{self, Disk};
use super::host::link::Link;
use super::host::requests::{Offer, Request};
use super::plan::offer::{Candidate, InUse, Outlook, may_resume};
use super::record::{Claim, Definition, Holder, Note};
use crate::cluster::host::socket;
use crate::model::{Event, EventKind, Key, PoolSpec, Record};
use crate::ops::attachment::free::{Authority, free};
use crate::ops::call::Call;
use crate::ops::liveness::observe::Observer;
use crate::ops::liveness::survey::Subject;
use crate::ops::{Error, Node, Result};
use crate::plan::verdict::NomadSays;
use crate::store::ScopeLock;
use serde::de::DeserializeOwned;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// How long after the start of ADD the daemon may still be asked. This leaves time for a last probe,
/// and for macvlan's own wait on an IPv6 address.
const TIME_LIMIT: Duration = Duration::from_secs(7);
/// How long ADD waits for a holder on another node. Nomad tries ADD three times.
const HOLDER_WAIT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(200);
/// How long an ADD that has a note waits to hear whether its claim still stands.
const SETTLE_WAIT: Duration = Duration::from_secs(1);
/// With more addresses in use than this, some device is taken to answer for every address.
const MAX_IN_USE: usize = 1024;

pub fn current_lease(node: &Node, key: &Key) -> Result<Option<Record>> {
    Ok(node.store.load(key)?.record().filter(|record| node.is_current(record) && record.lease.is_some()))
}

pub struct Claimant<'a> {
    pub node: &'a Node,
    pub call: &'a Call,
    pub spec: &'a PoolSpec,
    pub definition: &'a Definition,
    pub disk: Disk,
    pub started: Instant,
}

impl Claimant<'_> {
    pub fn log(&self, kind: EventKind, addresses: &[IpAddr], reason: String) {
        let (job, addresses) = (self.call.labels.job.clone(), addresses.into());
        self.node.log(Event { job, addresses, ..Event::for_key(kind, &self.call.key, reason) });
    }

    fn ask<T: DeserializeOwned>(&self, request: Request, patience: Duration) -> Result<T> {
        let pool = &self.definition.name;
        let unclaimed = format!("no address of the LAN pool {pool} was claimed");
        let patience = patience.min(TIME_LIMIT.saturating_sub(self.started.elapsed()));
        let reply = match patience.is_zero() {
            true => Err(format!("{} s have passed; try again", TIME_LIMIT.as_secs())),
            false => socket::ask_within(&self.node.store, &request.on_socket(pool), patience),
        };
        reply.map_err(|cause| Error::TryAgain(format!("{unclaimed}: {cause}")))
    }

    /// Lets the daemon erase the note if its address has moved. Without an answer the note stands.
    pub fn await_settling(&self) {
        drop(self.ask::<()>(Request::Settle, SETTLE_WAIT));
    }

    /// Returns the noted claims, or else wins new ones. No device answered a probe for their addresses.
    pub fn obtain(&self, link: &Link, noted: &Note) -> Result<Note> {
        if !may_resume(self.definition, noted, &self.spec.requested) {
            return self.claim(link, InUse::new());
        }
        let in_use = link.in_use(&Vec::from_iter(noted.keys().copied()))?;
        let Some((address, evidence)) = in_use.first_key_value() else { return Ok(noted.clone()) };
        let cause = format!("this attachment had {address}, but {evidence}");
        self.claim(link, in_use).map_err(|error| match error {
            Error::TryAgain(text) => Error::TryAgain(format!("{cause}, and {text}")),
            other => other,
        })
    }

    /// The call's requested addresses, and after them those of a lease that has lost its note.
    fn requested(&self) -> Result<Vec<IpAddr>> {
        let leased =
            current_lease(self.node, &self.call.key)?.map(|record| record.addresses()).unwrap_or_default();
        Ok(self.spec.requested.iter().copied().chain(leased.iter().map(|address| address.ip())).collect())
    }

    fn claim(&self, link: &Link, mut in_use: InUse) -> Result<Note> {
        let (requested, mut won) = (self.requested()?, Note::new());
        while won.len() < self.definition.subnets.len() {
            if in_use.len() > MAX_IN_USE {
                return Err(Error::NoAddress(format!(
                    "over {MAX_IN_USE} addresses of the LAN pool {} answer; give the pool a range that no device \
                     uses or answers for by proxy",
                    self.definition.name
                )));
            }
            let (attachment, requested) = (self.call.key.clone(), requested.clone());
            let request = Request::Offer { attachment, requested, in_use: in_use.clone() };
            match self.ask::<Offer>(request, TIME_LIMIT)? {
                Ok(mut offers) => {
                    offers.retain(|offer| {
                        !won.keys().any(|own| offer.iter().any(|new| is_same_family(*own, new)))
                    });
                    self.try_offers(link, offers, &mut in_use, &mut won)?;
                }
                Err(refusal) if refusal.outlook == Outlook::Wait && self.started.elapsed() < HOLDER_WAIT => {
                    std::thread::sleep(PAUSE);
                    in_use.clear();
                }
                Err(refusal) if refusal.outlook == Outlook::Lasting => {
                    return Err(Error::NoAddress(refusal.text));
                }
                Err(refusal) => return Err(Error::TryAgain(refusal.text)),
            }
        }
        Ok(won)
    }

    /// Probes the candidates, and claims one silent address from each offer unless another ADD comes first.
    fn try_offers(
        &self,
        link: &Link,
        offers: Vec<Vec<Candidate>>,
        in_use: &mut InUse,
        won: &mut Note,
    ) -> Result<()> {
        let mut addresses = Vec::new();
        for candidate in offers.iter().flatten() {
            match self.make_way(candidate)? {
                Ok(()) => addresses.push(candidate.change.address),
                Err(why) => drop(in_use.insert(candidate.change.address, why)),
            }
        }
        in_use.extend(link.in_use(&addresses)?);
        let is_silent = |candidate: &Candidate| !in_use.contains_key(&candidate.change.address);
        if !offers.iter().all(|offer| offer.iter().any(is_silent)) {
            return Ok(());
        }
        for mut offer in offers {
            offer.retain(is_silent);
            let changes = offer.iter().map(|candidate| candidate.change.clone()).collect();
            let winner = self.ask::<Option<usize>>(Request::Claim(changes), TIME_LIMIT)?;
            let Some(Candidate { change, displaced }) =
                winner.and_then(|position| offer.into_iter().nth(position))
            else {
                continue;
            };
            if let Some((claim, status)) = displaced {
                let pool = &self.definition.name;
                let reason =
                    format!("in the LAN pool {pool} it was {claim}; Nomad says {status}, and it was silent");
                self.log(EventKind::Adopted, &[change.address], reason);
            }
            won.extend(change.claim.map(|claim| (change.address, claim)));
        }
        Ok(())
    }

    /// Frees the lease of a displaced holder on this node, if it has no process. `Err` says why it stays.
    fn make_way(&self, candidate: &Candidate) -> Result<std::result::Result<(), String>> {
        let own_node = candidate.change.claim.as_ref().and_then(|claim| Some(&claim.holder.as_ref()?.node));
        let Some((Claim { holder: Some(Holder { node, attachment, .. }), .. }, status)) =
            &candidate.displaced
        else {
            return Ok(Ok(()));
        };
        if Some(node) != own_node {
            return Ok(Ok(()));
        }
        let Some(lock) =
            self.lock_briefly(attachment)?.filter(|_| !self.node.store.is_attachment_locked(attachment))
        else {
            return Ok(Err("a call is at work on it".into()));
        };
        let record = self.node.store.load(attachment)?.record();
        if let Some(record) = record.filter(|record| record.owns(candidate.change.address)) {
            let says = NomadSays::Over { status: status.clone(), settled: true };
            let freed =
                free(&Observer::new(self.node), &Subject::Record(record.into()), Authority::Verdict(&says))?;
            if freed.is_err() {
                return Ok(freed);
            }
        }
        self.disk.save_note(&lock, attachment, &Note::new())?;
        Ok(Ok(()))
    }

    /// Locks another attachment's notes. The wait outlasts the daemon, which holds the lock for a moment.
    /// A longer wait could deadlock with an ADD that waits for this call's lock.
    fn lock_briefly(&self, key: &Key) -> Result<Option<ScopeLock>> {
        let deadline = Instant::now() + PAUSE;
        loop {
            match disk::try_lock(&self.node.store, key)? {
                None if Instant::now() < deadline => std::thread::sleep(PAUSE / 20),
                lock => return Ok(lock),
            }
        }
    }
}

fn is_same_family(address: IpAddr, candidate: &Candidate) -> bool {
    address.is_ipv4() == candidate.change.address.is_ipv4()
}
