//! ADD: converging on the attachment that a call asks for, from whatever is there.

use crate::cni::{self, Outcome};
use crate::model::{Assigned, Dns, Event, EventKind, PoolSpec, Record, Sections, listed};
use crate::ops::attachment::converge::resume::{Start, prepare};
use crate::ops::attachment::converge::{Trigger, converge};
use crate::ops::attachment::free::teardown::{Cause, teardown};
use crate::ops::attachment::load::import;
use crate::ops::call::Call;
use crate::ops::host::address::lease;
use crate::ops::host::firewall::leftovers;
use crate::ops::host::ports::mappings;
use crate::ops::{Error, Node, Result};
use crate::store::{self, AttachmentLock};
use nix::errno::Errno;

/// The part of the result that this call adds.
pub fn attach(node: &Node, call: &Call) -> Result<Outcome> {
    let attached = try_attach(node, call);
    // Bad input changes nothing, not even the log.
    if let Err(error) = &attached
        && !matches!(error, Error::Input(_) | Error::OwnNamespace)
    {
        let mappings = call.spec.ports.iter().flat_map(|spec| &spec.mappings);
        node.log(Event {
            job: call.labels.job.clone(),
            addresses: call.spec.pool().map(|pool| pool.requested.clone()).unwrap_or_default(),
            ports: mappings.map(|mapping| mapping.socket()).collect(),
            ..Event::for_key(EventKind::Refused, &call.key, error.to_string())
        });
    }
    attached
}

fn try_attach(node: &Node, call: &Call) -> Result<Outcome> {
    let (spec, sandbox) = (&call.spec, call.sandbox(node)?);
    if spec.link.is_some() && sandbox.is_none() {
        return Err(call.no_sandbox());
    }
    spec.ports.iter().try_for_each(mappings::check_reserved)?;
    let dns = spec.pool().map(read_dns).transpose()?.unwrap_or_default();
    import::import_once(node, call.key.network(), spec.pool())?;

    let lock = node.store.lock_attachment(&call.key)?;
    let (mut record, start) = prepare(node, &lock, call, sandbox.as_ref())?;
    let before = record.clone();
    let built = converge(node, &lock, &mut record, Trigger::Add(call, sandbox.as_ref(), &dns));
    match &built {
        Ok(_) => finish(node, call, &before, &record, start),
        Err(_) => {
            let (sections, cause) = match start {
                Start::Fresh => (Sections::ALL, Cause::Deleted),
                Start::Returning => (Sections::ALL, Cause::Returning),
                Start::Continuing(existing) => (spec.sections().minus(existing), Cause::Deleted),
            };
            if let Err(error) = undo(node, &lock, &record, sections, cause) {
                node.warn(&record, format!("undoing the failed ADD: {error}"));
            }
        }
    }
    built
}

/// Works from the saved record: a failure may have left `attempted` ahead of it.
fn undo(
    node: &Node,
    lock: &AttachmentLock,
    attempted: &Record,
    sections: Sections,
    cause: Cause,
) -> Result<()> {
    let saved = node.store.load(&attempted.key)?.record();
    if let Some(saved) = saved.as_ref().filter(|_| sections != Sections::NONE) {
        teardown(node, lock, saved, sections, cause, "its ADD failed")?;
    }
    // Index entries are written before the record that names their addresses.
    let is_unsaved = saved.is_none_or(|saved| sections.link && saved.addresses().is_empty());
    match attempted.owned() {
        Some((scope, owned)) if is_unsaved && cause == Cause::Deleted => {
            lease::unindex(node, &attempted.key, scope, &Vec::from_iter(owned.iter().map(Assigned::ip)))
        }
        _ => Ok(()),
    }
}

fn read_dns(pool: &PoolSpec) -> Result<Dns> {
    let Some(path) = &pool.resolv_conf else { return Ok(Dns::default()) };
    let bytes = store::read_limited(path).and_then(|bytes| bytes.ok_or(Errno::ENOENT.into()));
    let invalid = |error: std::io::Error| cni::Error::Invalid {
        key: "ipam.resolvConf".into(),
        problem: format!("cannot read {path:?}: {error}"),
    };
    Ok(Dns::from_resolv_conf(&String::from_utf8_lossy(&bytes.map_err(invalid)?)))
}

/// Tidies and logs after a success, which nothing here may undo.
fn finish(node: &Node, call: &Call, before: &Record, record: &Record, start: Start) {
    let tidy = || -> Result<()> {
        if start == Start::Returning {
            node.store.remove_hint(&record.key)?;
        }
        if record.origin().is_from_reference() {
            leftovers::remove(node, &record.key, &lease::still_owned(node, record)?, call.spec.sections())?;
        }
        Ok(())
    };
    if let Err(error) = tidy() {
        node.warn(record, error.to_string());
    }
    let mappings = |record: &Record| listed(record.bindings().iter().take(20));
    let same_ports = before
        .bindings()
        .iter()
        .map(|old| (old.socket, old.target))
        .eq(record.bindings().iter().map(|new| (new.socket, new.target)));
    let (kind, reason) = match start {
        _ if before.ports.is_some() && !same_ports => (
            EventKind::Attached,
            format!("replaced the mappings [{}] with [{}]", mappings(before), mappings(record)),
        ),
        Start::Returning => (EventKind::Recovered, "attached again after a reboot or a lost sandbox".into()),
        Start::Continuing(existing) if call.spec.sections().lease && existing.lease => {
            (EventKind::Recovered, "ADD was repeated".into())
        }
        _ if call.spec.sections().lease || !same_ports => (EventKind::Attached, "ADD".into()),
        _ => return,
    };
    node.log(Event::for_record(kind, record, reason));
}
