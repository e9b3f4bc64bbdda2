//! An attachment's lease on disk: knowing it again, restoring it, and giving it back.

use super::ownership::{Gap, Ownership};
use crate::model::{Assigned, Key, Lease, PoolSpec, Record};
use crate::ops::{Failures, Node, Result};
use crate::store::cni::claims::Pool;
use crate::store::{self, AttachmentLock, PoolLock, Scope, Stored};
use std::collections::BTreeMap;
use std::net::IpAddr;

/// The lease for addresses that a sandbox already has, of those in one of the pool's subnets.
pub fn of_addresses(spec: &PoolSpec, addresses: &[Assigned]) -> Option<Lease> {
    let in_pool = |assigned: &&Assigned| {
        spec.sets.iter().flat_map(|set| &set.0).any(|range| range.subnet.contains(assigned.ip()))
    };
    let addresses = addresses.iter().filter(in_pool).map(|assigned| (*assigned, store::now()));
    Lease::new(&spec.data_dir, &spec.scope, addresses)
}

/// The lease that the claims in `key`'s name amount to. This reads the whole pool.
pub fn of_claims(key: &Key, pool: &Pool, scope: &str) -> Result<Option<Lease>> {
    let claims = pool.claims()?.into_iter().filter(|claim| claim.belongs_to(key));
    let addresses =
        claims.map(|claim| (Assigned { address: claim.address.into(), gateway: None }, claim.modified));
    Ok(Lease::new(&pool.data_dir, scope, addresses))
}

pub fn gaps(node: &Node, record: &Record) -> Result<Vec<Gap>> {
    let Some((ownership, addresses)) = Ownership::of_record(node, record) else { return Ok(Vec::new()) };
    let gaps = addresses.into_iter().map(|address| ownership.gaps(record, address));
    Ok(gaps.collect::<Result<Vec<_>>>()?.concat())
}

/// One of the record's addresses that it must not be given again, since another attachment has it:
/// by the notes on disk, or with `ask_kernel` also by what the sandboxes hold.
pub fn lost_address(node: &Node, record: &Record, ask_kernel: bool) -> Result<Option<IpAddr>> {
    let Some((ownership, addresses)) = Ownership::of_record(node, record) else { return Ok(None) };
    for address in addresses {
        if ownership.gaps(record, address)? == [Gap::Lost(address)]
            || (ask_kernel && ownership.may_be_used_by_another(record, address)?)
        {
            return Ok(Some(address));
        }
    }
    Ok(None)
}

/// Puts back the claims and index entries of a saved record. Returns the gaps that it found.
pub fn restore(node: &Node, record: &Record) -> Result<Vec<Gap>> {
    let found = gaps(node, record)?;
    let is_repairable = found.iter().any(|gap| !matches!(gap, Gap::Lost(_)));
    let Some((ownership, _)) = Ownership::of_record(node, record).filter(|_| is_repairable) else {
        return Ok(found);
    };
    let pool_lock = ownership.pool().map(Pool::lock).transpose()?;
    let _addresses = node.store.lock(Scope::Addresses)?;
    let found = gaps(node, record)?;
    for gap in &found {
        match (*gap, ownership.pool().zip(pool_lock.as_ref()), &record.lease) {
            (Gap::Index(address), ..) => {
                node.store.set_address_owner(ownership.scope(), address, Some(&record.key))?;
            }
            (Gap::Claim(address), Some((pool, lock)), Some(lease)) => {
                let stamp = lease.stamps.get(&address).copied().unwrap_or(record.created);
                pool.write(lock, address, &record.key, stamp)?;
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The record's addresses that have not gone to anybody else.
pub fn still_owned(node: &Node, record: &Record) -> Result<Vec<IpAddr>> {
    let Some((ownership, addresses)) = Ownership::of_record(node, record) else { return Ok(Vec::new()) };
    let if_owned = |address| ownership.is_still_owned(record, address).map(|owned| owned.then_some(address));
    addresses.into_iter().filter_map(|address| if_owned(address).transpose()).collect()
}

/// Removes the record's claims, and its index entries unless they are to stay for a hint.
/// With `by_name`, any claim for its ID goes; without, only the very file written for it.
pub fn release(node: &Node, record: &Record, by_name: bool, keep_hint: bool) -> Result<()> {
    let Some((ownership, addresses)) = Ownership::of_record(node, record) else { return Ok(()) };
    let mut failures = Failures::default();
    // Locking would make a wiped folder again.
    if let Some(pool) = ownership.pool().filter(|pool| !matches!(pool.folder().try_exists(), Ok(false))) {
        for address in addresses.iter().copied() {
            failures.note(pool.lock().map_err(Into::into).and_then(|lock| -> Result<()> {
                match ownership.owns_claim(record, address, by_name)? {
                    true => Ok(pool.remove(lock, address)?),
                    false => Ok(()),
                }
            }));
        }
    }
    if !keep_hint {
        failures.note(unindex(node, &record.key, ownership.scope(), &addresses));
    }
    failures.finish()
}

/// Clears those of the index entries that name `key`.
pub fn unindex(node: &Node, key: &Key, scope: &str, addresses: &[IpAddr]) -> Result<()> {
    let _addresses = node.store.lock(Scope::Addresses)?;
    for address in addresses.iter().copied() {
        if node.store.address_owner(scope, address)?.flatten().as_ref() == Some(key) {
            node.store.clear_address(scope, address)?;
        }
    }
    Ok(())
}

/// Makes the index name every address of the pool that is claimed or in use, and then seals the pool.
pub fn index_pool(node: &Node, network: &str, spec: &PoolSpec) -> Result<()> {
    let (ownership, pool) = (Ownership::of_pool(node, network, spec), Pool::new(&spec.data_dir, network));
    let lock = pool.lock()?;
    let _addresses = node.store.lock(Scope::Addresses)?;
    // The kernel is asked under the locks, or an address could change hands before its entry is written.
    let in_use =
        ownership.in_use()?.into_iter().filter(|used| spec.sets.iter().any(|set| set.contains(*used)));
    let mut claimants: BTreeMap<IpAddr, Option<Key>> = in_use.map(|address| (address, None)).collect();
    claimants.extend(pool.claims()?.iter().map(|claim| (claim.address, claim.key(network))));
    for (address, claimant) in claimants {
        let indexed = match &claimant {
            Some(key) if ownership.is_entry_superseded(key, address)? => None,
            _ => ownership.indexed(address)?,
        };
        // An entry without an owner still protects the address, so a failed look-up need not stop the call.
        let is_fit = |key: &Key| {
            ownership.may_be_indexed_for(key, address, claimant.as_ref() == Some(key)).unwrap_or(false)
        };
        let owner = indexed.into_iter().chain(claimant.clone()).find(is_fit);
        node.store.set_address_owner(&spec.scope, address, owner.as_ref())?;
        // After a power cut, a claim or an index entry may be all that is left of a lease.
        if let Some(owner) = owner.filter(|owner| owner.network() == network)
            && matches!(node.store.load(&owner)?, Stored::Missing | Stored::Torn)
            && pool.claim(address)?.is_some_and(|claim| claim.may_belong_to(&owner))
            // Not waited for, since that would turn the order of locks round.
            && let Some(_lock) = node.store.try_lock_attachment(&owner)?
        {
            node.store.add_hint(&owner, address)?;
        }
    }
    pool.seal(&lock);
    Ok(())
}

/// Keeps the address of a claim that is about to be freed for its owner's return, ahead of an older hint.
pub fn hint_claimed(node: &Node, _pool: &PoolLock, key: &Key, address: IpAddr) -> Result<()> {
    let _addresses = node.store.lock(Scope::Addresses)?;
    for scope in node.store.scopes()? {
        let ownership = Ownership::new(node, &scope, None);
        // The claim is of an earlier boot. From another `dataDir`, the address may have been leased since.
        let is_in_force = |owner: Key| -> Result<bool> {
            Ok(node.store.is_attachment_locked(&owner)
                || node.store.load(&owner)?.record().is_some_and(|record| record.boot == node.boot))
        };
        if ownership.is_entry_superseded(key, address)?
            && ownership.indexed(address)?.map(is_in_force).transpose()? == Some(false)
        {
            node.store.set_address_owner(&scope, address, Some(key))?;
        }
    }
    Ok(node.store.add_hint(key, address)?)
}

/// Turns the index entries of an attachment whose record is torn into a hint, so that its next ADD
/// takes those addresses again and leaves no claim behind.
pub fn hint_indexed(node: &Node, lock: &AttachmentLock, scope: &str) -> Result<()> {
    for address in node.store.indexed_addresses(scope)? {
        if node.store.address_owner(scope, address)?.flatten().as_ref() == Some(lock.key()) {
            node.store.add_hint(lock.key(), address)?;
        }
    }
    Ok(())
}
