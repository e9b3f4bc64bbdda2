//! Taking and giving back addresses. An address is taken if host-local's claim or allocnet's
//! index says so: either may be wiped while the address is in use.

use super::observe::Observer;
use super::{Error, Failures, Node, Result, bridge, free};
use crate::ipam;
use crate::model::{Assigned, Key, Lease, PoolSpec, RangeSet, Record};
use crate::store::claims::Pool;
use crate::store::{self, Network, Scope, Stored};
use std::net::IpAddr;

fn pool_of(record: &Record, lease: &Lease) -> Pool {
    Pool::new(&lease.data_dir, record.key.network())
}

fn owns(record: &Record, address: IpAddr) -> bool {
    record.owned().is_some_and(|(_, owned)| owned.iter().any(|assigned| assigned.ip() == address))
}

/// Whether `lease` is one that `spec` could have given.
pub fn fits(lease: &Lease, spec: &PoolSpec) -> bool {
    let from = |(set, assigned): (&RangeSet, &Assigned)| set.assign(assigned.ip()) == Some(*assigned);
    (&lease.scope, lease.addresses.len()) == (&spec.scope, spec.sets.len())
        && spec.sets.iter().zip(&lease.addresses).all(from)
}

/// The lease for addresses that a sandbox already has, of those in one of the pool's subnets.
pub fn of_addresses(spec: &PoolSpec, addresses: &[Assigned]) -> Option<Lease> {
    let in_pool = |assigned: &&Assigned| {
        spec.sets.iter().flat_map(|set| &set.0).any(|range| range.subnet.contains(assigned.ip()))
    };
    let addresses: Vec<Assigned> = addresses.iter().filter(in_pool).copied().collect();
    let stamps = addresses.iter().map(|assigned| (assigned.ip(), store::now())).collect();
    let (data_dir, scope) = (spec.data_dir.clone(), spec.scope.clone());
    (!addresses.is_empty()).then_some(Lease { addresses, data_dir, scope, stamps, passive: false })
}

/// The lease that the claims in `key`'s name amount to. This reads the whole pool.
pub fn of_claims(key: &Key, data_dir: &std::path::Path, scope: &str) -> Result<Option<Lease>> {
    let mut claims = Pool::new(data_dir, key.network()).claims()?;
    claims.retain(|claim| claim.belongs_to(key));
    let addresses =
        claims.iter().map(|claim| Assigned { address: claim.address.into(), gateway: None }).collect();
    let stamps = claims.iter().map(|claim| (claim.address, claim.modified)).collect();
    Ok((!claims.is_empty()).then(|| Lease {
        addresses,
        data_dir: data_dir.into(),
        scope: scope.into(),
        stamps,
        passive: false,
    }))
}

/// Makes an imported or rebuilt lease allocnet's own, with the prefixes and gateways that only
/// the config knows.
pub fn take_over(lease: &mut Lease, spec: &PoolSpec) {
    lease.passive = false;
    for assigned in lease.addresses.iter_mut().filter(|assigned| assigned.gateway.is_none()) {
        *assigned = spec.sets.iter().find_map(|set| set.assign(assigned.ip())).unwrap_or(*assigned);
    }
    lease.addresses.sort_by_key(|assigned| spec.sets.iter().position(|set| set.contains(assigned.ip())));
}

/// The search for one attachment's addresses.
struct Search<'a> {
    node: &'a Node,
    key: &'a Key,
    spec: &'a PoolSpec,
    pool: Pool,
    /// Whether to take an address that is only kept for an attachment without a record.
    pressed: bool,
    observer: Observer<'a>,
}

impl<'a> Search<'a> {
    fn new(node: &'a Node, key: &'a Key, spec: &'a PoolSpec, pressed: bool) -> Self {
        Self {
            node,
            key,
            spec,
            pool: Pool::new(&spec.data_dir, key.network()),
            pressed,
            observer: Observer::new(node),
        }
    }

    fn is_available(&self, address: IpAddr) -> Result<bool> {
        let owner = self.node.store.address_owner(&self.spec.scope, address)?;
        let indexed_to_us = owner.as_ref().is_some_and(|owner| owner.as_ref() == Some(self.key));
        if owner.is_some() && !indexed_to_us && !self.pressed {
            return Ok(false);
        }
        let unclaimed = match self.pool.claim(address)? {
            None => true,
            // Ours, or what a power cut left of ours. With no record, a sandbox may still use it.
            Some(claim) => claim.may_belong_to(self.key) && indexed_to_us && self.observer.is_unheld(address),
        };
        Ok(unclaimed
            && match owner {
                Some(Some(other)) if !indexed_to_us => match self.node.store.load(&other)? {
                    Stored::Record(record) => !owns(&record, address),
                    Stored::Newer(_) => false,
                    Stored::Missing
                        if self.node.store.hint(&other)?.contains(&address)
                            && self.node.net.device(&other.veth())?.is_none() =>
                    {
                        true
                    }
                    Stored::Missing | Stored::Torn => self.observer.is_unheld(address),
                },
                Some(None) => self.observer.is_unheld(address),
                _ => true,
            })
    }

    fn first_available(&self, candidates: impl IntoIterator<Item = Assigned>) -> Result<Option<Assigned>> {
        for assigned in candidates {
            if self.is_available(assigned.ip())? {
                return Ok(Some(assigned));
            }
        }
        Ok(None)
    }

    /// The address for range set number `index`, and whether the round-robin gave it.
    fn choose(&self, index: usize, set: &RangeSet, hinted: &[IpAddr]) -> Result<(Assigned, bool)> {
        if let Some(requested) = ipam::first_within(set, &self.spec.requested) {
            return match self.is_available(requested.ip())? {
                true => Ok((requested, false)),
                false => Err(held(self.node, &self.spec.scope, Some(&self.pool), requested.ip())),
            };
        }
        if let Some(former) =
            self.first_available(hinted.iter().filter_map(|address| set.assign(*address)))?
        {
            return Ok((former, false));
        }
        let next = self.first_available(ipam::candidates(set, self.pool.cursor(index)?))?;
        next.map(|next| (next, true)).ok_or_else(|| {
            Error::NoAddress(format!(
                "no IP addresses available in network {} ({set}): all {} are taken; widen the range, or see who holds them with `allocnet leases`",
                self.key.network(),
                set.capacity()
            ))
        })
    }

    fn take(&self, record: &mut Record) -> Result<()> {
        let (node, spec) = (self.node, self.spec);
        let hinted = node.store.hint(self.key)?;
        let pool_lock = self.pool.lock()?;
        let _addresses = node.store.lock(Scope::Addresses)?;
        let chosen = spec.sets.iter().enumerate().map(|(index, set)| self.choose(index, set, &hinted));
        let chosen: Vec<(Assigned, bool)> = chosen.collect::<Result<_>>()?;
        let stamp = store::now();
        record.lease = Some(Lease {
            addresses: chosen.iter().map(|(assigned, _)| *assigned).collect(),
            data_dir: spec.data_dir.clone(),
            scope: spec.scope.clone(),
            stamps: chosen.iter().map(|(assigned, _)| (assigned.ip(), stamp)).collect(),
            passive: false,
        });
        // The index goes first: were the record alone to name an address, a kill here would let
        // somebody else take it, and the retry would find it lost.
        chosen.iter().try_for_each(|(assigned, _)| {
            node.store.set_address_owner(&spec.scope, assigned.ip(), Some(self.key))
        })?;
        node.store.save(record)?;
        remember_network(node, self.key, spec)?;
        for (index, (assigned, in_turn)) in chosen.iter().enumerate() {
            self.pool.write(&pool_lock, assigned.ip(), self.key, stamp)?;
            if *in_turn || self.pool.cursor(index)?.is_none() {
                self.pool.set_cursor(&pool_lock, index, assigned.ip())?;
            }
        }
        Ok(())
    }
}

/// Notes the network's pool, and retires the gateways of the one that it replaces.
fn remember_network(node: &Node, key: &Key, spec: &PoolSpec) -> Result<()> {
    let network = Network {
        name: key.network().into(),
        boot: node.boot.clone(),
        host: node.host,
        scope: spec.scope.clone(),
        gateway_interface: spec.gateway_interface.clone(),
        data_dir: spec.data_dir.clone(),
        sets: spec.sets.clone(),
    };
    match node.store.network(&network.name)? {
        Some(former) if former == network => return Ok(()),
        Some(former) => bridge::replace_pool(node, &node.store.lock_host()?, &former, &network)?,
        None => {}
    }
    Ok(node.store.save_network(&network)?)
}

fn held(node: &Node, scope: &str, pool: Option<&Pool>, address: IpAddr) -> Error {
    let claimant = pool.and_then(|pool| pool.claim(address).ok()??.id);
    let indexed = node.store.address_owner(scope, address).ok().flatten().flatten();
    let indexed = indexed.filter(|key| claimant.as_ref().is_none_or(|id| id == key.id()));
    let record = indexed.as_ref().and_then(|key| node.store.load(key).ok()?.record());
    let holder = record.map(|record| record.describe()).or(claimant).or(indexed.map(|key| key.id().into()));
    Error::NoAddress(format!(
        "the requested address {address} is held by {}; stop that workload or request another address",
        holder.unwrap_or("a sandbox or claim without a known owner".into())
    ))
}

/// Gives `record` a lease and saves it. A full pool or a taken request reclaims before it refuses.
pub fn acquire(node: &Node, record: &mut Record, spec: &PoolSpec) -> Result<()> {
    let key = record.key.clone();
    match Search::new(node, &key, spec, false).take(record) {
        Err(Error::NoAddress(_)) => {}
        other => return other,
    }
    let search = Search::new(node, &key, spec, true);
    let mut owners = Vec::new();
    for address in node.store.indexed_addresses(&spec.scope)? {
        owners.extend(node.store.address_owner(&spec.scope, address)?.flatten());
    }
    owners.extend(node.store.keys()?.into_iter().filter(|other| other.network() == key.network()));
    owners.sort();
    owners.dedup();
    free::reclaim(node, &owners, &[search.pool.clone().resolved()])?;
    search.take(record)
}

/// Whether a range set has no address left, not even of those kept for absent attachments.
pub fn is_exhausted(node: &Node, key: &Key, spec: &PoolSpec, set: usize) -> Result<bool> {
    let search = Search::new(node, key, spec, true);
    let cursor = search.pool.cursor(set)?;
    Ok(search
        .first_available(spec.sets.get(set).into_iter().flat_map(|set| ipam::candidates(set, cursor)))?
        .is_none())
}

/// Indexes addresses that another plugin chose, after freeing a dead holder.
pub fn take_delegated(node: &Node, key: &Key, scope: &str, addresses: &[Assigned]) -> Result<()> {
    let holder = |address: IpAddr| -> Result<Option<Key>> {
        let Some(Some(other)) = node.store.address_owner(scope, address)? else { return Ok(None) };
        let holds =
            other != *key && node.store.load(&other)?.record().is_some_and(|record| owns(&record, address));
        Ok(holds.then_some(other))
    };
    for address in addresses.iter().map(Assigned::ip) {
        if let Some(other) = holder(address)? {
            free::reclaim(node, &[other], &[])?;
        }
        let _addresses = node.store.lock(Scope::Addresses)?;
        if holder(address)?.is_some() {
            return Err(held(node, scope, None, address));
        }
        node.store.set_address_owner(scope, address, Some(key))?;
    }
    Ok(())
}

/// What is missing on disk for one of a record's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    Index(IpAddr),
    Claim(IpAddr),
    /// Somebody else has it, so nothing can be put back.
    Lost(IpAddr),
}

pub fn gaps(node: &Node, record: &Record) -> Result<Vec<Gap>> {
    let Some((scope, owned)) = record.owned() else { return Ok(Vec::new()) };
    let mut gaps = Vec::new();
    for address in owned.iter().map(Assigned::ip) {
        let lease = record.lease.as_ref().filter(|lease| !lease.passive);
        let claim = lease.map(|lease| pool_of(record, lease).claim(address)).transpose()?;
        let owner = node.store.address_owner(scope, address)?.flatten();
        let rival = owner.as_ref().filter(|owner| **owner != record.key);
        let rival = rival.map(|rival| node.store.load(rival)).transpose()?.and_then(Stored::record);
        if claim
            .as_ref()
            .is_some_and(|claim| claim.as_ref().is_some_and(|claim| !claim.may_belong_to(&record.key)))
            || rival.is_some_and(|rival| {
                node.is_current(&rival)
                    && owns(&rival, address)
                    && rival.lease.as_ref().is_none_or(|lease| !lease.passive)
            })
        {
            gaps.push(Gap::Lost(address));
            continue;
        }
        if owner.as_ref() != Some(&record.key)
            && (owner.is_none() || lease.is_some() || record.active_link().is_some())
        {
            gaps.push(Gap::Index(address));
        }
        if claim.is_some_and(|claim| {
            claim.is_none_or(|claim| !claim.belongs_to(&record.key) || !claim.was_written_for(record))
        }) {
            gaps.push(Gap::Claim(address));
        }
    }
    Ok(gaps)
}

/// Puts back the claims and index entries of a saved record. Returns the gaps that it found.
pub fn restore(node: &Node, record: &Record) -> Result<Vec<Gap>> {
    let found = gaps(node, record)?;
    let Some((scope, _)) = record.owned().filter(|_| found.iter().any(|gap| !matches!(gap, Gap::Lost(_))))
    else {
        return Ok(found);
    };
    let pool = record.lease.as_ref().map(|lease| (pool_of(record, lease), lease));
    let pool_lock = pool.as_ref().map(|(pool, _)| pool.lock()).transpose()?;
    let _addresses = node.store.lock(Scope::Addresses)?;
    let found = gaps(node, record)?;
    for gap in &found {
        match (*gap, &pool, &pool_lock) {
            (Gap::Index(address), ..) => node.store.set_address_owner(scope, address, Some(&record.key))?,
            (Gap::Claim(address), Some((pool, lease)), Some(lock)) => {
                pool.write(
                    lock,
                    address,
                    &record.key,
                    lease.stamps.get(&address).copied().unwrap_or(record.created),
                )?;
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The record's addresses that have not gone to anybody else.
pub fn still_owned(node: &Node, record: &Record) -> Result<Vec<IpAddr>> {
    let Some((scope, owned)) = record.owned() else { return Ok(Vec::new()) };
    let mut still = Vec::new();
    for address in owned.iter().map(Assigned::ip) {
        let owner = node.store.address_owner(scope, address)?.flatten();
        let claimed = match &record.lease {
            Some(lease) => match pool_of(record, lease).claim(address)? {
                Some(claim) if lease.passive => claim.was_written_for(record),
                Some(claim) => claim.may_belong_to(&record.key),
                None => !lease.passive,
            },
            None => record.active_link().is_some(),
        };
        if claimed && owner.is_none_or(|owner| owner == record.key) {
            still.push(address);
        }
    }
    Ok(still)
}

/// Removes the record's claims, and its index entries unless they are to stay for a hint.
/// With `by_name`, any claim for its ID goes; without, only the very file written for it.
pub fn release(node: &Node, record: &Record, by_name: bool, keep_hint: bool) -> Result<()> {
    let Some((scope, owned)) = record.owned() else { return Ok(()) };
    let mut failures = Failures::default();
    if let Some(lease) = &record.lease {
        let pool = pool_of(record, lease);
        let remove = |address: IpAddr| -> Result<()> {
            // Locking would make a wiped folder again.
            if matches!(pool.folder().try_exists(), Ok(false)) {
                return Ok(());
            }
            let lock = pool.lock()?;
            let Some(claim) = pool.claim(address)? else { return Ok(()) };
            let indexed = || {
                Ok::<_, Error>(
                    node.store.address_owner(scope, address)?.flatten().as_ref() == Some(&record.key),
                )
            };
            if claim.was_written_for(record)
                || (by_name
                    && (claim.belongs_to(&record.key) || (claim.may_belong_to(&record.key) && indexed()?)))
            {
                pool.remove(&lock, address)?;
            }
            Ok(())
        };
        for assigned in owned {
            failures.note(remove(assigned.ip()));
        }
    }
    if !keep_hint {
        failures.note(unindex(node, &record.key, scope, owned.iter().map(Assigned::ip)));
    }
    failures.finish()
}

/// Clears those of the index entries that name `key`.
pub fn unindex(
    node: &Node,
    key: &Key,
    scope: &str,
    addresses: impl IntoIterator<Item = IpAddr>,
) -> Result<()> {
    let _addresses = node.store.lock(Scope::Addresses)?;
    for address in addresses {
        if node.store.address_owner(scope, address)?.flatten().as_ref() == Some(key) {
            node.store.clear_address(scope, address)?;
        }
    }
    Ok(())
}
