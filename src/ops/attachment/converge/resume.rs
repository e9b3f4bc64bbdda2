//! Where an ADD starts from: nothing, an earlier boot, a lost sandbox, or its own last try.

use super::host_side;
use crate::kernel::conntrack::Flows;
use crate::kernel::procfs::tasks;
use crate::kernel::{Device, Sandbox};
use crate::model::{Event, EventKind, Key, PoolSpec, Record, Sections};
use crate::ops::attachment::free::{Authority, free};
use crate::ops::attachment::load::{Evidence, load};
use crate::ops::call::Call;
use crate::ops::host::address::lease;
use crate::ops::host::firewall::{dead_rules, leftovers};
use crate::ops::host::link::veth;
use crate::ops::liveness::observe::{Observer, host_end};
use crate::ops::liveness::survey::Subject;
use crate::ops::{Error, Node, Result};
use crate::plan::stranded;
use crate::store::cni::allocs;
use crate::store::{AttachmentLock, Stored};

/// What ADD found, which decides what a failure undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Fresh,
    /// The alloc was here before, in another sandbox or boot.
    Returning,
    /// These sections already exist in this very sandbox.
    Continuing(Sections),
}

/// The record to build on. Whatever is refused is refused before anything changes.
pub fn prepare(
    node: &Node,
    lock: &AttachmentLock,
    call: &Call,
    sandbox: Option<&Sandbox>,
) -> Result<(Record, Start)> {
    let (key, spec) = (&call.key, &call.spec);
    let inner = sandbox.filter(|_| spec.link.is_some()).map(|sandbox| sandbox.net.device(key.ifname()));
    let found = match sandbox.zip(inner.transpose()?.flatten()) {
        Some((sandbox, inner)) => Some(owner_of_interface(node, lock, call, sandbox, &inner)?),
        None => load(node, lock, Evidence::Name)?,
    };

    if let Some(sandbox) = sandbox.filter(|_| spec.link.is_some() || spec.sections().lease) {
        refuse_to_strand_tasks(node, key, sandbox, found.as_ref())?;
    }

    let id = sandbox.map(|sandbox| sandbox.id.clone());
    let fresh = |start: Start| -> Result<(Record, Start)> {
        let mut record = node.new_record(key, id.clone());
        record.from_reference = start == Start::Returning && leftovers::may_exist(node, key)?;
        Ok((record, start))
    };
    let Some(mut record) = found else {
        if let Err(error) = dead_rules::sweep_before_return(node, lock) {
            node.log(Event::for_key(EventKind::Warned, key, error.to_string()));
        }
        if let Some(pool) = spec.pool().filter(|_| matches!(node.store.load(key), Ok(Stored::Torn))) {
            lease::hint_indexed(node, lock, &pool.scope)?;
        }
        let returning = spec.sections().lease && !node.store.hint(key)?.is_empty();
        return fresh(if returning { Start::Returning } else { Start::Fresh });
    };
    let leave_old_sandbox = |record: &Record, keeps_lease: bool| {
        let (subject, authority) =
            (Subject::Record(record.clone().into()), Authority::NewSandbox { lock, keeps_lease });
        free(&Observer::new(node), &subject, authority)?.map_err(Error::TaskRunning)
    };
    if record.boot != node.boot {
        return leave_old_sandbox(&record, false).and_then(|()| fresh(Start::Returning));
    }
    // The role that made the interface or the lease says which sandbox this is.
    let decides = spec.sections().lease || !record.is_own_attachment();
    let same = record.sandbox.as_ref().map(|id| id.cookie) == id.as_ref().map(|id| id.cookie);
    if same || !decides || id.is_none() {
        record.sandbox = if same { id } else { record.sandbox };
        if spec.link.is_some() && host_end(node, &record)?.is_none() {
            rename_veth(&mut record);
        }
        // The addresses on an existing link are in use, whichever section comes to hold them.
        let existing = Sections { lease: record.owned().is_some(), ..record.sections() };
        return Ok((record, Start::Continuing(existing)));
    }

    let keeps_lease = keeps_lease(node, &record, spec.pool())?;
    leave_old_sandbox(&record, keeps_lease)?;
    if !keeps_lease {
        return fresh(Start::Returning);
    }
    node.forget(Flows { of: lease::still_owned(node, &record)?.into_iter().collect(), ..Flows::default() });
    // The reference bridge may have made the old interface, with allocnet as its IPAM.
    record.from_reference |=
        spec.link.is_some() && record.may_have_leftovers() && leftovers::may_exist(node, key)?;
    record.sandbox = id;
    record.host = node.host;
    rename_veth(&mut record);
    node.store.save(&record)?;
    Ok((record, Start::Returning))
}

/// Refuses a new sandbox that the alloc's running tasks are not in, so that Nomad replaces the alloc.
fn refuse_to_strand_tasks(node: &Node, key: &Key, sandbox: &Sandbox, found: Option<&Record>) -> Result<()> {
    let former =
        match found.filter(|record| node.is_current(record)).and_then(|record| record.sandbox.as_ref()) {
            _ if !key.is_nomad_alloc() => None,
            // `free` answers for the tasks that still have the alloc's address.
            Some(recorded) => (recorded.cookie != sandbox.id.cookie).then(Vec::new),
            None => allocs::former_addresses(key).or(found.map(|_| Vec::new())),
        };
    let Some(former) = former else { return Ok(()) };
    let running =
        tasks::by_alloc(node.host.net_inode, |id| id == key.id()).remove(key.id()).unwrap_or_default();
    let task = stranded::left_behind(&running, sandbox.id.inode, &former);
    task.map_or(Ok(()), |task| Err(Error::TaskRunning(stranded::refusal(key.id(), task))))
}

/// The record, stored or adopted, whose veth ends in `inner`. Anybody else's interface is refused.
fn owner_of_interface(
    node: &Node,
    lock: &AttachmentLock,
    call: &Call,
    sandbox: &Sandbox,
    inner: &Device,
) -> Result<Record> {
    let data_dir = call.spec.pool().map(|pool| pool.data_dir.clone());
    if let Some(record) = load(node, lock, Evidence::Call(call, sandbox, data_dir))?
        && let Some(ours) = host_end(node, &record)?
        && veth::peer_of(node, sandbox, inner)?.is_some_and(|outer| outer.index == ours.index)
    {
        return Ok(record);
    }
    Err(Error::InTheWay(format!(
        "the interface {} already exists in {:?} and is not this attachment's; remove it or use another CNI_IFNAME",
        inner.name, call.netns
    )))
}

/// Whether the record's lease is whole, and still is what `pool` asks for. Its missing claims are put
/// back, or else another ADD could take an address just after this look.
fn keeps_lease(node: &Node, record: &Record, pool: Option<&PoolSpec>) -> Result<bool> {
    let (Some(lease), Some(pool)) = (&record.lease, pool) else { return Ok(false) };
    Ok(!lease.passive
        && lease.fits(pool)
        && record.unmet_request(pool).is_none()
        && node.is_current(record)
        && lease::lost_address(node, record, true)?.is_none()
        && host_side::claims(node, record)?.is_empty())
}

/// The next veth gets allocnet's own name, whatever the last one had.
fn rename_veth(record: &mut Record) {
    if let Some(link) = &mut record.link {
        (link.veth, link.veth_index) = (record.key.veth(), None);
    }
}
