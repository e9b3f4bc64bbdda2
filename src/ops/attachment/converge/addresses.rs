//! ADD's addresses, from allocnet's own pool or from another IPAM plugin.

use super::host_side;
use crate::cni::Outcome;
use crate::kernel::Sandbox;
use crate::model::{Dns, Ipam, Key, PoolSpec, Record, listed};
use crate::ops::attachment::free::reclaim::reclaim;
use crate::ops::attachment::sections;
use crate::ops::call::Call;
use crate::ops::host::address::{allocate, delegate, lease};
use crate::ops::host::link::{gateway, veth};
use crate::ops::liveness::observe::host_end;
use crate::ops::{Error, Node, Result};
use crate::store::cni::claims::Pool;
use crate::store::{AttachmentLock, Network, Scope};
use std::net::IpAddr;

/// A sandbox keeps the addresses that it has, even where the pool has changed since.
pub fn from_pool(node: &Node, record: &mut Record, pool: &PoolSpec, dns: &Dns) -> Result<Outcome> {
    let had_lease = record.lease.is_some();
    if let (None, Some(link)) = (&record.lease, &record.link) {
        record.lease = lease::of_addresses(pool, &link.addresses);
    }
    match &mut record.lease {
        None => acquire(node, record, pool)?,
        Some(lease) => {
            lease.take_over(pool);
            check_kept(node, record, pool)?;
            // A lease that was just derived from the link waits, since no claim may precede its record.
            if had_lease {
                restore_claims(node, record)?;
            }
        }
    }
    let (addresses, fits) =
        record.lease.as_ref().map_or((&[][..], false), |lease| (&lease.addresses, lease.fits(pool)));
    let routes = record.active_link().filter(|_| !fits).map_or(&pool.routes, |link| &link.routes);
    Ok(Outcome::of_ipam(addresses, routes, dns))
}

/// Refuses a lease that is not what the call requests, or that another attachment has by now.
fn check_kept(node: &Node, record: &Record, pool: &PoolSpec) -> Result<()> {
    if let Some(address) = record.unmet_request(pool) {
        return Err(has_other_addresses(record, address));
    }
    // While a sandbox has its veth, the kernel shows the address as that sandbox's own.
    let is_unplugged = record.link.is_some() && host_end(node, record)?.is_none();
    lease::lost_address(node, record, is_unplugged)?.map_or(Ok(()), |address| Err(gone_to_another(address)))
}

/// Refuses a lost address before any mapping changes.
fn restore_claims(node: &Node, record: &Record) -> Result<()> {
    host_side::claims(node, record)?.pop().map_or(Ok(()), |address| Err(gone_to_another(address)))
}

fn has_other_addresses(record: &Record, requested: IpAddr) -> Error {
    let (id, has) = (record.key.id(), listed(record.addresses()));
    Error::InTheWay(format!("{id} already has {has} in this sandbox; send DEL before requesting {requested}"))
}

pub fn gone_to_another(address: IpAddr) -> Error {
    Error::NoAddress(format!("{address} has gone to another container meanwhile; send DEL, then ADD"))
}

/// A full pool or a taken request frees the dead before it refuses.
fn acquire(node: &Node, record: &mut Record, spec: &PoolSpec) -> Result<()> {
    let key = record.key.clone();
    let (pool, former) = (Pool::new(&spec.data_dir, key.network()), node.store.network(key.network())?);
    if former.as_ref().is_some_and(|former| (&former.scope, &former.sets) != (&spec.scope, &spec.sets)) {
        // The index only covers the ranges that the pool had.
        lease::index_pool(node, key.network(), spec)?;
    }
    take_or_reclaim(node, &key, &spec.scope, Some(pool), |reserved_too| {
        allocate::Search::new(node, &key, spec, reserved_too).take(record)
    })?;
    remember_pool(node, key.network(), spec, former)
}

/// Notes the network's pool, and retires the gateways of the pool that it replaces.
fn remember_pool(node: &Node, name: &str, spec: &PoolSpec, former: Option<Network>) -> Result<()> {
    let network = Network {
        name: name.into(),
        boot: node.boot.clone(),
        host: node.host,
        scope: spec.scope.clone(),
        gateway_interface: spec.gateway_interface.clone(),
        data_dir: spec.data_dir.clone(),
        sets: spec.sets.clone(),
    };
    if former.as_ref() == Some(&network) {
        return Ok(());
    }
    let _addresses = node.store.lock(Scope::Addresses)?;
    if let Some(former) = former {
        gateway::replace_pool(node, &node.store.lock_host()?, &former, &network)?;
    }
    Ok(node.store.save_network(&network)?)
}

/// Saves `record` once its addresses are admitted.
fn take_delegated(node: &Node, record: &Record, bridge: &str) -> Result<()> {
    take_or_reclaim(node, &record.key, bridge, None, |_| allocate::take_delegated(node, record))
}

/// Tries `take`, and while addresses are lacking tries again after freeing the dead.
fn take_or_reclaim(
    node: &Node,
    key: &Key,
    scope: &str,
    pool: Option<Pool>,
    mut take: impl FnMut(bool) -> Result<()>,
) -> Result<()> {
    let is_decided = |taken: &Result<()>| !matches!(taken, Err(Error::NoAddress(_)));
    let mut taken = take(false);
    if !is_decided(&taken) {
        reclaim(
            node,
            key,
            &allocate::rivals(node, key, scope)?,
            pool.map(Pool::resolved).as_slice(),
            || {
                taken = take(true);
                is_decided(&taken)
            },
        )?;
    }
    taken
}

/// The addresses from another IPAM plugin, which is asked once in an attachment's life.
pub fn from_delegate(
    node: &Node,
    lock: &AttachmentLock,
    call: &Call,
    record: &mut Record,
    sandbox: Option<&Sandbox>,
) -> Result<Outcome> {
    let (Some(Ipam::Delegate(plugin)), Some(spec), Some(sandbox)) =
        (&call.spec.ipam, &call.spec.link, sandbox)
    else {
        return Ok(Outcome::default());
    };
    match record.active_link().filter(|link| link.delegate.is_some()) {
        Some(link) if !link.addresses.is_empty() => {
            take_delegated(node, record, &spec.bridge)?;
            if record.active_lease().is_some() {
                restore_claims(node, record)?;
            }
            return Ok(Outcome::of_ipam(&link.addresses, &link.routes, &link.dns));
        }
        // An earlier try was killed, perhaps after the plugin had answered.
        Some(_) => drop(delegate::call(plugin, "DEL", Some((lock, &call.netns)))),
        None => {}
    }
    let has_addresses = record.link.as_ref().is_some_and(|link| !link.addresses.is_empty());
    let in_use = host_end(node, record)?.filter(|_| has_addresses);
    let bare_link = sections::link(node, call, record, spec, &Outcome::default());
    // The record names the addresses in use until the plugin's answer is admitted.
    if in_use.is_none() {
        record.link = Some(bare_link.clone());
    }
    node.store.save(record)?;
    // dhcp needs a working interface before it can name an address.
    if !in_use.is_some_and(|outer| outer.is_up && outer.bridge.is_some()) {
        veth::plug(node, record, &bare_link, sandbox)?;
    }
    let outcome = delegate::add(plugin, lock, &call.netns)?;
    // The plugin may have leased the addresses from allocnet's host-local.
    record.lease = node.store.load(&call.key)?.record().and_then(|saved| saved.lease);
    if let Some(address) = beside_the_lease(record, &outcome) {
        return Err(has_other_addresses(record, address));
    }
    record.link = Some(sections::link(node, call, record, spec, &outcome));
    take_delegated(node, record, &spec.bridge)?;
    Ok(outcome)
}

/// The plugin's first address, if the record has a lease that the plugin did not answer with. Such a
/// record owns the lease alone, so nothing would check or protect the plugin's addresses.
fn beside_the_lease(record: &Record, answer: &Outcome) -> Option<IpAddr> {
    let mut addresses = answer.ips.iter().map(|(assigned, _)| assigned.ip());
    let is_beside = record.lease.is_some() && !addresses.clone().any(|address| record.owns(address));
    addresses.next().filter(|_| is_beside)
}
