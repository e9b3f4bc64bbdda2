//! A LAN pool's variables, as typed values.

use crate::cluster::lan::record::{Change, Claims, Definition, Stored};
use crate::cluster::nomad::Registry;
use crate::cluster::record::{Entry, Kind, Listing};
use crate::cluster::{Error, Result};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// False if somebody else came first.
pub fn apply(registry: &Registry, change: &Change) -> Result<bool> {
    let entry = Entry::Address(change.address);
    match &change.claim {
        Some(claim) => registry.write(entry, claim, change.index),
        None => registry.delete(entry, change.index),
    }
}

fn read_claim(registry: &Registry, address: IpAddr) -> Result<Option<Stored>> {
    Ok(registry.read(Entry::Address(address))?.map(|(index, claim)| Stored { index, claim }))
}

/// Makes one request for each claim.
pub fn read_claims(registry: &Registry, listing: &Listing) -> Result<Claims> {
    Ledger::new(registry.clone()).claims(listing)
}

#[derive(Default)]
struct Known {
    definition: Option<(u64, Definition)>,
    claims: Claims,
}

/// Nomad lists variables without their values, so the ledger remembers each value until its index
/// changes. Threads share the ledger, and none holds its lock during a request.
pub struct Ledger {
    pub registry: Registry,
    known: Mutex<Known>,
    requests: AtomicU64,
}

impl Ledger {
    pub fn new(registry: Registry) -> Self {
        Self { registry, known: Mutex::default(), requests: AtomicU64::new(0) }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The registry, for one request that the metrics count.
    pub fn request(&self) -> &Registry {
        self.requests.fetch_add(1, Ordering::Relaxed);
        &self.registry
    }

    /// Returns the count of requests, and resets it.
    pub fn take_requests(&self) -> u64 {
        self.requests.swap(0, Ordering::Relaxed)
    }

    /// The record as the leader has it now.
    pub fn read(&self) -> Result<(Definition, Claims)> {
        let listing = self.request().list(None)?;
        Ok((self.definition(&listing)?, self.claims(&listing)?))
    }

    fn definition(&self, listing: &Listing) -> Result<Definition> {
        let index = listing.index_of(Entry::Definition);
        if let Some((_, known)) = self.known().definition.clone().filter(|(known, _)| Some(*known) == index) {
            return Ok(known);
        }
        let Kind::Lan(definition) = self.request().kind(listing)? else {
            return Err(Error::Refused(format!(
                "pool {} was created anew as a routed pool; stop this node's workloads that are in the LAN pool",
                self.registry.pool
            )));
        };
        self.known().definition = index.map(|index| (index, definition.clone()));
        Ok(definition)
    }

    fn claims(&self, listing: &Listing) -> Result<Claims> {
        let mut claims = Claims::new();
        for (address, index) in listing.addresses() {
            let known = self.known().claims.get(&address).filter(|known| known.index == index).cloned();
            if let Some(stored) =
                known.map_or_else(|| read_claim(self.request(), address), |known| Ok(Some(known)))?
            {
                self.known().claims.insert(address, stored.clone());
                claims.insert(address, stored);
            }
        }
        self.known()
            .claims
            .retain(|address, known| claims.contains_key(address) || known.index > listing.index);
        Ok(claims)
    }

    /// Drops the remembered values. After a restore of the servers, an index may return with another value.
    pub fn forget(&self) {
        *self.known() = Known::default();
    }
}
