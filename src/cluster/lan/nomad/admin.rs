//! What the operator does to a LAN pool.

use super::witness::find_alloc;
use super::{apply, read_claims};
use crate::cluster::lan::record::{Change, Claims, Definition, Stored};
use crate::cluster::nomad::Registry;
use crate::cluster::record::{Entry, Kind, Unreadable};
use crate::cluster::{Error, Result};
use crate::plan::verdict::NomadSays;
use std::net::IpAddr;

/// Deletes the claim on `address`, and says whose it was.
pub fn release(registry: &Registry, address: IpAddr) -> Result<String> {
    let (pool, entry) = (&registry.pool, Entry::Address(address));
    let Some(Stored { index, claim }) = registry.read(entry)?.map(|(index, claim)| Stored { index, claim })
    else {
        return Err(Error::Refused(format!(
            "{address} has no claim; `allocnet pool show {pool}` lists those that have"
        )));
    };
    let whose = match claim {
        Ok(claim) => {
            let holder = claim.holder.as_ref().filter(|_| claim.name.is_some());
            let alloc = holder.map(|holder| find_alloc(&registry.nomad, &holder.attachment)).transpose()?;
            if let Some(NomadSays::Active { status }) = alloc.flatten().map(|alloc| alloc.says()) {
                return Err(Error::Refused(format!(
                    "{address} is {claim}, which is {status}; stop that alloc first"
                )));
            }
            claim.to_string()
        }
        Err(Unreadable::Edited) => "edited by hand".into(),
        Err(newer) => return Err(Error::Refused(registry.explain(entry, newer))),
    };
    match apply(registry, &Change { address, index, claim: None })? {
        true => Ok(whose),
        false => Err(Error::Refused(format!("the claim on {address} has just changed; look again"))),
    }
}

/// Addresses that are only kept for a name go with the pool.
pub fn delete(registry: &Registry, definition: Definition) -> Result<()> {
    let pool = &registry.pool;
    let refuse_if_held = |claims: &Claims| {
        let is_held = |stored: &Stored| stored.claim.as_ref().map_or(true, |claim| claim.holder.is_some());
        match claims.iter().find(|(_, stored)| is_held(stored)) {
            Some((address, _)) => Err(Error::Refused(format!(
                "pool {pool} still has addresses in use, such as {address}; stop the jobs that `allocnet pool show \
                 {pool}` lists, or run `allocnet pool release` for nodes that are gone"
            ))),
            None => Ok(()),
        }
    };
    let listing = registry.list(None)?;
    refuse_if_held(&read_claims(registry, &listing)?)?;
    registry.delete(Entry::Definition, listing.index_of(Entry::Definition).unwrap_or(0))?;
    // An ADD may have won a claim meanwhile.
    let rest = registry.list(None).and_then(|listing| read_claims(registry, &listing));
    let rest = match rest.and_then(|rest| refuse_if_held(&rest).map(|()| rest)) {
        Ok(rest) => rest,
        Err(error) => return registry.write(Entry::Definition, &Kind::Lan(definition), 0).and(Err(error)),
    };
    rest.into_iter()
        .try_for_each(|(address, stored)| registry.delete(Entry::Address(address), stored.index).map(drop))
}
