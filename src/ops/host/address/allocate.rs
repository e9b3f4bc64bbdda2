//! Choosing and taking addresses. A refusal frees nothing: `converge` frees the dead, and tries again.

use super::ownership::{Owner, Ownership};
use crate::ipam;
use crate::model::{Assigned, Key, Lease, PoolSpec, RangeSet, Record};
use crate::ops::{Error, Node, Result};
use crate::store::cni::claims::Pool;
use crate::store::{self, Scope};
use std::collections::BTreeSet;
use std::net::IpAddr;

/// The search for one attachment's addresses.
pub struct Search<'a> {
    node: &'a Node,
    key: &'a Key,
    spec: &'a PoolSpec,
    pool: Pool,
    ownership: Ownership<'a>,
    reserved_too: bool,
}

impl<'a> Search<'a> {
    /// With `reserved_too`, its last resort is an address that is kept for an alloc that may return.
    pub fn new(node: &'a Node, key: &'a Key, spec: &'a PoolSpec, reserved_too: bool) -> Self {
        let (pool, ownership) =
            (Pool::new(&spec.data_dir, key.network()), Ownership::of_pool(node, key.network(), spec));
        Self { node, key, spec, pool, ownership, reserved_too }
    }

    fn first_available(
        &self,
        candidates: impl IntoIterator<Item = Assigned>,
        reserved_too: bool,
    ) -> Result<Option<Assigned>> {
        for assigned in candidates {
            if self.ownership.is_available(self.key, assigned.ip(), reserved_too)? {
                return Ok(Some(assigned));
            }
        }
        Ok(None)
    }

    /// The next free address of range set number `index`, round-robin.
    pub fn next_in_turn(&self, index: usize, set: &RangeSet) -> Result<Option<Assigned>> {
        let cursor = self.pool.cursor(index)?;
        match self.first_available(ipam::candidates(set, cursor), false)? {
            None if self.reserved_too => self.first_available(ipam::candidates(set, cursor), true),
            unreserved => Ok(unreserved),
        }
    }

    /// The address for range set number `index`, and whether the round-robin gave it.
    fn choose(&self, index: usize, set: &RangeSet, hinted: &[IpAddr]) -> Result<(Assigned, bool)> {
        if let Some(requested) = ipam::first_within(set, &self.spec.requested) {
            return match self.first_available([requested], self.reserved_too)? {
                Some(_) => Ok((requested, false)),
                None => Err(taken(requested.ip(), self.ownership.owner(self.key, requested.ip())?)),
            };
        }
        let hinted = hinted.iter().filter_map(|address| set.assign(*address));
        if let Some(former) = self.first_available(hinted, self.reserved_too)? {
            return Ok((former, false));
        }
        self.next_in_turn(index, set)?.map(|next| (next, true)).ok_or_else(|| {
            Error::NoAddress(format!(
                "no IP addresses available in range set {set} of network {}: all {} are taken; widen the range, or see who holds them with `allocnet leases`",
                self.key.network(),
                set.capacity()
            ))
        })
    }

    /// Gives `record` a lease and saves it.
    pub fn take(&self, record: &mut Record) -> Result<()> {
        let (node, spec) = (self.node, self.spec);
        let hinted = node.store.hint(self.key)?;
        let pool_lock = self.pool.lock()?;
        let _addresses = node.store.lock(Scope::Addresses)?;
        let chosen = spec.sets.iter().enumerate().map(|(index, set)| self.choose(index, set, &hinted));
        let chosen: Vec<(Assigned, bool)> = chosen.collect::<Result<_>>()?;
        let stamp = store::now();
        let addresses = chosen.iter().map(|(assigned, _)| (*assigned, stamp));
        record.lease = Lease::new(&spec.data_dir, &spec.scope, addresses);
        // The index goes first: were the record alone to name an address, a kill here would let
        // somebody else take it, and the retry would find it lost.
        for (assigned, _) in &chosen {
            node.store.set_address_owner(&spec.scope, assigned.ip(), Some(self.key))?;
        }
        node.store.save(record)?;
        for (index, (assigned, in_turn)) in chosen.iter().enumerate() {
            self.pool.write(&pool_lock, assigned.ip(), self.key, stamp)?;
            if *in_turn || self.pool.cursor(index)?.is_none() {
                self.pool.set_cursor(&pool_lock, index, assigned.ip())?;
            }
        }
        Ok(())
    }
}

fn taken(address: IpAddr, owner: Owner) -> Error {
    let holder = match owner {
        Owner::Other(holder) | Owner::Doubtful(holder) => holder,
        _ => "a sandbox without a record".into(),
    };
    Error::NoAddress(format!(
        "the requested address {address} is held by {holder}; stop that workload or request another address"
    ))
}

/// The attachments that may be in the way when `key` finds no address in `scope`.
pub fn rivals(node: &Node, key: &Key, scope: &str) -> Result<Vec<Key>> {
    let mut rivals: BTreeSet<Key> = node.store.keys()?.into_iter().collect();
    rivals.retain(|other| other.network() == key.network());
    for address in node.store.indexed_addresses(scope)? {
        rivals.extend(node.store.address_owner(scope, address)?.flatten());
    }
    rivals.remove(key);
    Ok(rivals.into_iter().collect())
}

/// Indexes the addresses that another IPAM plugin chose, and saves `record`. A refused record is not saved,
/// since a repair would give it the rules of the address's user.
pub fn take_delegated(node: &Node, record: &Record) -> Result<()> {
    let Some((ownership, addresses)) = Ownership::of_record(node, record) else {
        return Ok(node.store.save_if_changed(record)?);
    };
    let (_addresses, key) = (node.store.lock(Scope::Addresses)?, &record.key);
    let mut admitted = Vec::new();
    for address in addresses {
        // The plugin may have leased the address from allocnet, under another network's name.
        let is_ours = |other: Key| (other.id(), other.ifname()) == (key.id(), key.ifname());
        match ownership.owner(key, address)? {
            Owner::Other(_) if ownership.indexed(address)?.is_some_and(is_ours) => {}
            owner @ (Owner::Other(_) | Owner::Doubtful(_)) => return Err(taken(address, owner)),
            owner @ Owner::Reserved if ownership.is_used_by_another(record, address)? => {
                return Err(taken(address, owner));
            }
            _ => admitted.push(address),
        }
    }
    for address in admitted {
        node.store.set_address_owner(ownership.scope(), address, Some(key))?;
    }
    Ok(node.store.save_if_changed(record)?)
}
