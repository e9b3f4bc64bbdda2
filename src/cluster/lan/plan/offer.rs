//! Which addresses an ADD may claim, if the probe finds them silent.

use crate::cluster::lan::record::{Change, Claim, Claims, Definition, Holder, Name, Note, Stored, Subnet};
use crate::cluster::record::Unreadable;
use crate::ipam;
use crate::model::{Family, RangeSet, from_number, to_number};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

/// An offer's candidates are probed together, so one that is in use or lost in a race costs no second wait.
const MAX_CANDIDATES: usize = 8;

/// What has become of a claim's holder. Each text follows the words "Nomad says".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It is on this node, and has neither a lease nor a note any more.
    Released,
    Over(String),
    /// Nomad wants it stopped, and it has no task left to start.
    Stopping(String),
    /// It runs, or may run.
    Active(String),
}

/// What Nomad and this node know of holders and jobs. It is asked only where the answer can change the offer.
pub trait Witness {
    fn standing(&self, address: IpAddr, holder: &Holder, is_alloc: bool) -> Standing;
    /// Whether Nomad itself says that it has no such job.
    fn is_job_gone(&self, name: &Name) -> bool;
}

/// The addresses that this ADD has found in use, each with the evidence.
pub type InUse = BTreeMap<IpAddr, String>;

pub struct Asker<'a> {
    pub holder: Holder,
    pub name: Option<Name>,
    /// Nomad's status, if it holds the asker itself to be over.
    pub ended: Option<String>,
    pub requested: &'a [IpAddr],
    pub in_use: &'a InUse,
    /// Milliseconds since 1970.
    pub now: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub change: Change,
    /// The claim of a holder that has not released the address, with Nomad's status for it. If that
    /// holder is on this node, it must give way first.
    pub displaced: Option<(Claim, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outlook {
    /// The holder is on another node and may be about to end, so ADD waits briefly.
    Wait,
    /// The holder is on this node, and Nomad sends its DEL only once this ADD has returned.
    Retry,
    Lasting,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub outlook: Outlook,
    /// The cause and the remedy.
    pub text: String,
}

struct Search<'a, W> {
    definition: &'a Definition,
    set: RangeSet,
    claims: &'a Claims,
    asker: &'a Asker<'a>,
    witness: &'a W,
}

/// The candidates of each subnet, best first.
pub fn offer(
    definition: &Definition,
    claims: &Claims,
    asker: &Asker,
    witness: &impl Witness,
) -> Result<Vec<Vec<Candidate>>, Refusal> {
    if let Some(status) = &asker.ended {
        let (id, pool) = (asker.holder.attachment.id(), &definition.name);
        return Err(lasting(format!(
            "Nomad holds alloc {id} to be over ({status}), so it gets no address of the LAN pool {pool}; let Nomad replace it"
        )));
    }
    let search = |subnet: &Subnet| Search { definition, set: subnet.set(), claims, asker, witness }.run();
    definition.subnets.iter().map(search).collect()
}

/// Whether an ADD may take the noted addresses again without Nomad, if they are silent.
pub fn may_resume(definition: &Definition, note: &Note, requested: &[IpAddr]) -> bool {
    let mut pairs = definition.subnets.iter().zip(note.keys());
    note.len() == definition.subnets.len()
        && pairs.all(|(subnet, address)| subnet.set().assign(*address).is_some())
        && requested.iter().all(|address| note.contains_key(address))
}

fn lasting(text: String) -> Refusal {
    Refusal { outlook: Outlook::Lasting, text }
}

impl<W: Witness> Search<'_, W> {
    fn readable(&self) -> impl Iterator<Item = (IpAddr, &Claim)> {
        let within = self.claims.iter().filter(|(address, _)| self.set.contains(**address));
        within.filter_map(|(address, stored)| Some((*address, stored.claim.as_ref().ok()?)))
    }

    /// The name's latest claim, which gives its one address. A name has older claims too if it asked for
    /// another address, or if two of its allocs started at once.
    fn latest_of(&self, name: Option<&Name>) -> Option<(IpAddr, &Claim)> {
        let named = self.readable().filter(|(_, claim)| name.is_some() && claim.name.as_ref() == name);
        named.max_by_key(|(_, claim)| claim.generation)
    }

    fn is_askers(&self, claim: &Claim) -> bool {
        claim.is_held_by(&self.asker.holder.node, &self.asker.holder.attachment)
    }

    fn run(&self) -> Result<Vec<Candidate>, Refusal> {
        let (asker, pool) = (self.asker, &self.definition.name);
        let own = self.readable().find(|(_, claim)| self.is_askers(claim)).map(|(address, _)| address);
        let named = self.latest_of(asker.name.as_ref()).map(|(address, _)| address);
        let requested = ipam::first_within(&self.set, asker.requested).map(|assigned| assigned.ip());
        if let Some(only) =
            requested.or(own.or(named).filter(|_| self.definition.sticky && asker.name.is_some()))
        {
            return self.candidate(only, true).map(|candidate| vec![candidate]);
        }

        let candidates = |addresses: &mut dyn Iterator<Item = IpAddr>| -> Vec<Candidate> {
            addresses.filter_map(|address| self.candidate(address, false).ok()).take(MAX_CANDIDATES).collect()
        };
        let start = self.start();
        let free = ipam::candidates(&self.set, start).map(|assigned| assigned.ip());
        let mut found =
            candidates(&mut own.into_iter().chain(free.filter(|ip| !self.claims.contains_key(ip))));
        if found.is_empty() {
            let (before, after): (Vec<IpAddr>, Vec<IpAddr>) =
                self.readable().map(|(address, _)| address).partition(|address| Some(*address) <= start);
            found = candidates(&mut after.into_iter().chain(before));
            // A holder on this node gives way before the probe, so it is offered only by itself.
            let is_local =
                |each: &Candidate| each.displaced.as_ref().is_some_and(|(claim, _)| self.is_local(claim));
            found
                .truncate(found.iter().position(is_local).map_or(MAX_CANDIDATES, |position| position.max(1)));
        }
        match named {
            _ if !found.is_empty() => Ok(found),
            // The alloc that the asker replaces may be about to end.
            Some(address) => self.candidate(address, true).map(|candidate| vec![candidate]),
            None => Err(lasting(format!(
                "the LAN pool {pool} is full: of the {} addresses in {}, {} are claimed and the rest are in use by other \
                 devices; see who has them with `allocnet pool show {pool}`, and stop a job or run `allocnet pool release`",
                self.set.capacity(),
                self.set,
                self.claims.keys().filter(|address| self.set.contains(**address)).count(),
            ))),
        }
    }

    /// Each attachment searches from a place of its own, so that ADDs at the same time seldom meet.
    fn start(&self) -> Option<IpAddr> {
        let (range, digest) = (self.set.0.first()?, self.asker.holder.attachment.digest("lan"));
        let span = to_number(range.end).checked_sub(to_number(range.start))?.saturating_add(1);
        let offset = u128::from_be_bytes(*digest.first_chunk()?) % span;
        Some(from_number(Family::of(range.start), to_number(range.start) + offset))
    }

    /// `is_chosen` says that the asker wants this very address: by its request, or by its name.
    fn candidate(&self, address: IpAddr, is_chosen: bool) -> Result<Candidate, Refusal> {
        let (asker, pool, stored) = (self.asker, &self.definition.name, self.claims.get(&address));
        let subject = format!("{address} of the LAN pool {pool}");
        let before = stored.map(|Stored { claim, .. }| claim.as_ref()).transpose().map_err(|why| {
            lasting(match why {
                Unreadable::Newer => format!("a newer release has claimed {subject}; upgrade allocnet here"),
                Unreadable::Edited => {
                    format!("the claim on {subject} was edited by hand; run `allocnet pool release {pool} {address}`")
                }
            })
        })?;
        let rival = before.filter(|claim| !self.is_askers(claim));
        let displaced = match rival {
            Some(claim) => self.displace(address, &subject, claim, is_chosen)?,
            None => None,
        };
        if let Some(evidence) = asker.in_use.get(&address) {
            return Err(match displaced {
                Some((claim, status)) => Refusal {
                    outlook: self.outlook(&claim),
                    text: format!(
                        "{subject} is {claim}, for which Nomad says {status}, but {evidence}; try again once it has ended"
                    ),
                },
                None if before.is_some() && self.definition.sticky => lasting(format!(
                    "{subject} is in use: {evidence}; move that device, or run `allocnet pool release {pool} {address}` \
                     so that the job gets another address"
                )),
                None => lasting(format!(
                    "{subject} is in use: {evidence}; move that device, or request another address"
                )),
            });
        }
        let earlier = before.into_iter().chain(self.latest_of(asker.name.as_ref()).map(|(_, claim)| claim));
        let claim = Claim {
            generation: earlier.map(|claim| claim.generation.saturating_add(1)).fold(asker.now, u64::max),
            name: asker.name.clone(),
            holder: Some(asker.holder.clone()),
        };
        let change = Change { address, index: stored.map_or(0, |stored| stored.index), claim: Some(claim) };
        Ok(Candidate { change, displaced })
    }

    fn is_local(&self, claim: &Claim) -> bool {
        claim.holder.as_ref().is_some_and(|holder| holder.node == self.asker.holder.node)
    }

    fn outlook(&self, claim: &Claim) -> Outlook {
        if self.is_local(claim) { Outlook::Retry } else { Outlook::Wait }
    }

    /// Whether somebody else's claim may be replaced. Returns the holder that this displaces, if any.
    fn displace(
        &self,
        address: IpAddr,
        subject: &str,
        claim: &Claim,
        is_chosen: bool,
    ) -> Result<Option<(Claim, String)>, Refusal> {
        let pool = &self.definition.name;
        // Within its own job, a request may move an address to another group.
        let is_heir = (claim.name.as_ref().zip(self.asker.name.as_ref()))
            .is_some_and(|(name, own)| name == own || (is_chosen && name.is_of_job(own)));
        let standing =
            claim.holder.as_ref().map(|holder| self.witness.standing(address, holder, claim.name.is_some()));
        let status = match standing.unwrap_or(Standing::Released) {
            Standing::Released => None,
            Standing::Over(status) => Some(status),
            // Only the holder's own node can see that the holder has no process left.
            Standing::Stopping(status) if is_heir && self.is_local(claim) => Some(status),
            Standing::Stopping(status) | Standing::Active(status) => {
                let (outlook, remedy) = match is_heir {
                    true => {
                        (self.outlook(claim), "try again once it has ended, and give the job no canaries")
                    }
                    false => (Outlook::Lasting, "stop it, or request another address"),
                };
                return Err(Refusal {
                    outlook,
                    text: format!("{subject} is {claim}, and Nomad says {status}; {remedy}"),
                });
            }
        };
        let is_kept = |name: &&Name| {
            self.latest_of(Some(name)).is_some_and(|(latest, _)| latest == address)
                && !self.witness.is_job_gone(name)
        };
        match claim.name.as_ref().filter(|_| self.definition.sticky && !is_heir).filter(is_kept) {
            Some(name) => Err(lasting(format!(
                "{subject} is kept for {name}; request another address, purge that job, or run \
                 `allocnet pool release {pool} {address}`"
            ))),
            None => Ok(status.map(|status| (claim.clone(), status))),
        }
    }
}
