//! DEL, with or without a record.

use crate::model::{Ipam, Origin, PoolSpec, Record, Sections};
use crate::ops::attachment::free::teardown::{Cause, teardown};
use crate::ops::attachment::load::{Evidence, load};
use crate::ops::call::Call;
use crate::ops::host::address::{delegate, lease};
use crate::ops::host::ports::ruleset;
use crate::ops::{Error, Failures, Node, Result};
use crate::store::AttachmentLock;
use std::path::PathBuf;

/// Removes `sections` of the attachment. `data_dir` is where the config keeps its claims; the
/// call's spec is empty if the config cannot be read.
pub fn detach(node: &Node, call: &Call, sections: Sections, data_dir: Option<PathBuf>) -> Result<()> {
    let sandbox = match call.sandbox(node) {
        // A path such as /proc/PID/ns/net leads to the host once a host process has that PID.
        Err(Error::OwnNamespace) if !is_recorded_path(node, call) => return Err(Error::OwnNamespace),
        other => other.unwrap_or_default(),
    };
    let lock = node.store.lock_attachment(&call.key)?;
    let mut failures = Failures::default();
    let adopted = sandbox.as_ref().filter(|_| sections.link).and_then(|sandbox| {
        failures.note(load(node, &lock, Evidence::Call(call, sandbox, data_dir.clone())))
    });
    let found = adopted.map_or_else(|| load(node, &lock, Evidence::Name), Ok)?;
    if let Some(record) = &found {
        let sections = with_dependents(record, sections);
        failures.note(teardown(node, &lock, record, sections, Cause::Deleted, "DEL"));
    }
    // The record may not know all that its ID holds: Nomad, for one, moves the folder of claims.
    let knows_all = found.as_ref().is_some_and(|record| {
        let moved = record
            .lease
            .as_ref()
            .zip(data_dir.as_ref())
            .is_some_and(|(lease, folder)| lease.data_dir != *folder);
        record.boot == node.boot && !(sections.lease && (record.origin() != Origin::Own || moved))
    });
    if !knows_all {
        failures.note(unrecorded(node, &lock, call, sections, data_dir));
    }
    if let Some(Ipam::Delegate(plugin)) = &call.spec.ipam
        && found.and_then(|record| record.link?.delegate).is_none()
    {
        failures.note(delegate::call(plugin, "DEL", Some((&lock, &call.netns))));
    }
    failures.finish()
}

fn is_recorded_path(node: &Node, call: &Call) -> bool {
    let recorded = node.store.load(&call.key).ok().and_then(|stored| stored.record()?.sandbox);
    recorded.is_some_and(|sandbox| sandbox.path == call.netns)
}

/// The lease's DEL is a chain's last, and no call would come for imported sections after it.
fn with_dependents(record: &Record, sections: Sections) -> Sections {
    Sections {
        link: sections.link || (sections.lease && record.link.is_some() && record.active_link().is_none()),
        ports: sections.ports
            || (sections.lease && record.ports.is_some() && record.active_ports().is_none()),
        // Forwarding means nothing without the interface.
        forwarding: sections.forwarding || sections.link,
        lease: sections.lease,
    }
}

/// Removes what the attachment's name alone leads to: claims, rules and a hint.
fn unrecorded(
    node: &Node,
    lock: &AttachmentLock,
    call: &Call,
    sections: Sections,
    data_dir: Option<PathBuf>,
) -> Result<()> {
    let key = &call.key;
    if node.store.load(key)?.record().is_some_and(|rest| rest.owned().is_some()) {
        return Ok(());
    }
    let mut failures = Failures::default();
    let mut leases = Vec::new();
    if sections.lease || sections.forwarding {
        let scope = node
            .store
            .network(key.network())?
            .map(|network| network.scope)
            .unwrap_or_else(|| PoolSpec::scope_of_network(key.network()));
        for pool in node.pools(data_dir)?.iter().filter(|pool| pool.network == key.network()) {
            leases.extend(failures.note(lease::of_claims(key, pool, &scope)).flatten());
        }
    }
    let rest = node.store.load(key)?.record().unwrap_or_else(|| node.new_record(key, None));
    let leases = if leases.is_empty() { vec![None] } else { leases.into_iter().map(Some).collect() };
    for lease in leases {
        let record = Record { lease, from_reference: true, ..rest.clone() };
        failures.note(teardown(node, lock, &record, sections, Cause::Deleted, "DEL"));
    }
    failures.note(ruleset::purge(node, &rest, sections));
    if sections.lease {
        let hinted = node.store.hint(key)?;
        for scope in node.store.scopes()?.iter().filter(|_| !hinted.is_empty()) {
            failures.note(lease::unindex(node, key, scope, &hinted));
        }
        failures.note(node.store.remove_hint(key));
        failures.note(node.store.remove_drafts(key));
    }
    failures.finish()
}
