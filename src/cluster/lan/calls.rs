//! Plugin calls on a network that names a LAN pool. The claimed addresses become ordinary requests,
//! so the operations need know nothing of the cluster.

use super::claimant::{Claimant, current_lease};
use super::host::disk::{self, Disk};
use super::host::link::{self, Link};
use super::host::requests::Request;
use super::plan::spec;
use super::record::{Definition, Note};
use crate::cluster::host::socket;
use crate::cni::{self, Outcome};
use crate::kernel::Sandbox;
use crate::model::{Event, EventKind, Ipam, Key, PoolSpec, RangeSet, Record, Spec};
use crate::ops::attachment::free::teardown::strip_addresses;
use crate::ops::call::Call;
use crate::ops::{Error, Node, Result};
use crate::store::LENT_LOCK;
use std::net::IpAddr;
use std::time::Instant;

/// `spec` with the pool's ranges. The `claimed` addresses, if there are any, replace its request.
fn completed(spec: &Spec, definition: &Definition, claimed: &[IpAddr]) -> Result<Spec> {
    let mut spec = spec.clone();
    if let Some(Ipam::Pool(pool)) = &mut spec.ipam {
        if !claimed.is_empty() {
            pool.requested = claimed.into();
        }
        let invalid = |problem| cni::Error::Invalid { key: "clusterPool".into(), problem };
        spec::complete(pool, definition).map_err(invalid)?;
    }
    Ok(spec)
}

/// Whether the sandbox already has addresses that cannot be claimed for this call: they come from an
/// earlier config, or are not the ones that the call requests.
fn has_other_addresses(record: &Record, sandbox: &Sandbox, pool: &PoolSpec) -> bool {
    let is_in_range = |set: &RangeSet| record.addresses().iter().any(|address| set.contains(address.ip()));
    record.sandbox.as_ref().is_some_and(|id| id.cookie == sandbox.id.cookie)
        && (record.unmet_request(pool).is_some() || !pool.sets.iter().all(is_in_range))
}

/// Asks the daemon to settle the pool now. It would do so by itself later, so no answer is awaited.
fn nudge(node: &Node, pool: &str) {
    socket::tell(&node.store, &Request::Settle.on_socket(pool));
}

/// Runs ADD, which began at `started`. Nothing unless the node knows `pool` as a LAN pool.
pub fn add(
    node: &Node,
    call: &Call,
    pool: &str,
    started: Instant,
    attach: impl Fn(&Call) -> Result<Outcome>,
) -> Option<Result<Outcome>> {
    Some(
        definition(node, pool)?
            .and_then(|definition| claim_and_attach(node, call, &definition, started, attach)),
    )
}

/// Lets the runtime try a failed ADD again. This runs for both kinds of pool, since the ADD may have
/// failed before the kind was known.
pub fn prepare_retry(node: &Node, call: &Call) {
    if let (None, Ok(Some(sandbox))) = (&call.spec.link, call.sandbox(node))
        && let Err(error) = link::remove_unused(&sandbox, &call.key)
    {
        node.log(Event::for_key(EventKind::Warned, &call.key, error.to_string()));
    }
}

/// For CHECK, GC and STATUS, `spec` with the pool's ranges. Nothing unless `pool` is a LAN pool.
pub fn resolve(node: &Node, pool: &str, spec: &Spec) -> Option<Result<Spec>> {
    Some(definition(node, pool)?.and_then(|definition| completed(spec, &definition, &[])))
}

fn definition(node: &Node, pool: &str) -> Option<Result<Definition>> {
    Disk::of(&node.store, pool).definition().map_err(Into::into).transpose()
}

fn claim_and_attach(
    node: &Node,
    call: &Call,
    definition: &Definition,
    started: Instant,
    attach: impl Fn(&Call) -> Result<Outcome>,
) -> Result<Outcome> {
    let (key, pool) = (&call.key, &definition.name);
    let Some(spec) = call.spec.pool() else { return attach(call) };
    if let Some(key) = spec.unfit_for_lan {
        let problem =
            format!("cannot be set with the LAN pool {pool}, whose sandboxes join the bridge's own network");
        return Err(cni::Error::Invalid { key: key.into(), problem }.into());
    }
    let whole = completed(&call.spec, definition, &[])?;
    let sandbox = call.sandbox(node)?.ok_or_else(|| call.no_sandbox())?;
    let claimant = Claimant { node, call, spec, definition, disk: Disk::of(&node.store, pool), started };
    let lease = current_lease(node, key)?;
    if lease
        .as_ref()
        .zip(whole.pool())
        .is_some_and(|(record, pool)| has_other_addresses(record, &sandbox, pool))
    {
        // Without ranges, `attach` can only keep the lease or refuse.
        return attach(call);
    }
    if claimant.disk.has_note(key) && lease.is_none() {
        claimant.await_settling();
    }

    let lock = disk::lock(&node.store, key)?;
    let before = claimant.disk.note(key)?;
    let prepare = || -> Result<_> {
        let link = Link::open(node, key, &spec.scope, Some(&sandbox))?;
        let note = claimant.obtain(&link, &before)?;
        if note != before {
            claimant.disk.save_note(&lock, key, &note)?;
        }
        Ok((link, Vec::from_iter(note.into_keys())))
    };
    let prepared =
        prepare().inspect_err(|error| claimant.log(EventKind::Refused, &spec.requested, error.to_string()));
    let attached = prepared.and_then(|(link, claimed)| {
        let outcome = attach(&Call { spec: completed(&call.spec, definition, &claimed)?, ..call.clone() })?;
        if let Err(error) = link.announce(&claimed) {
            claimant.log(EventKind::Warned, &claimed, error.to_string());
        }
        Ok(outcome)
    });
    if attached.is_err() {
        // A note that stays is released once its alloc is over.
        if claimant.disk.note(key).is_ok_and(|note| note != before) {
            let has_lease = !matches!(current_lease(node, key), Ok(None));
            drop(claimant.disk.save_note(&lock, key, &if has_lease { before } else { Note::new() }));
        }
        drop(lock);
        nudge(node, pool);
    }
    attached
}

/// Runs the DEL of a plugin that holds the lease, and leaves the release of its claims to the daemon.
/// It goes by the notes, since DEL needs no valid config.
pub fn del(node: &Node, key: &Key, detach: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut pools = node.store.lan_pool_names().unwrap_or_default();
    pools.retain(|pool| Disk::of(&node.store, pool).has_note(key));
    // If the caller is another allocnet that has lent its lock, the caller deals with the notes.
    if pools.is_empty() || std::env::var_os(LENT_LOCK).is_some() {
        return detach();
    }
    let warn = |error: Error| node.log(Event::for_key(EventKind::Warned, key, error.to_string()));
    let lock = disk::lock(&node.store, key)?;
    // macvlan and ipvlan remove their interface only after this call, but the address must stop
    // answering before its claim is released.
    if let Ok(Some(record)) = current_lease(node, key)
        && record.link.is_none()
    {
        strip_addresses(node, &record).unwrap_or_else(warn);
    }
    detach()?;
    for pool in &pools {
        let erased = Disk::of(&node.store, pool).save_note(&lock, key, &Note::new());
        erased.map_err(Into::into).unwrap_or_else(warn);
    }
    drop(lock);
    pools.iter().for_each(|pool| nudge(node, pool));
    Ok(())
}
