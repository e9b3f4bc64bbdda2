//! The one routine that takes an attachment, or some of its sections, apart. It works from the
//! record alone, tries every step, and removes only what the attachment still owns.

use crate::guard;
use crate::kernel::conntrack::Flows;
use crate::kernel::sysctl::Sysctl;
use crate::model::{Event, EventKind, Family, Origin, Record, Sections};
use crate::ops::host::address::{delegate, lease};
use crate::ops::host::firewall::{forwarding, leftovers};
use crate::ops::host::link::gateway;
use crate::ops::host::ports::{claimants, ruleset};
use crate::ops::liveness::observe::{Observer, host_end};
use crate::ops::{Failures, Node, Result};
use crate::store::{AttachmentLock, HostLock};
use std::net::IpAddr;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The runtime sent DEL.
    Deleted,
    /// The sandbox may still exist, and nobody else will clean up in it.
    Abandoned,
    /// The sandbox is gone. The same ID may since have been attached again by the reference
    /// plugins, so nothing that only its name identifies is removed.
    Gone,
    /// As `Gone`, and the addresses are kept as a hint.
    Returning,
}

/// On a failure the record stays, so that another DEL or gc finishes the job.
pub fn teardown(
    node: &Node,
    lock: &AttachmentLock,
    record: &Record,
    sections: Sections,
    cause: Cause,
    reason: &str,
) -> Result<()> {
    finish(node, lock, record, unplug(node, record, sections, cause, None), reason)
}

/// A teardown that has cut the sandbox off, and has yet to release its addresses.
pub struct Unplugged {
    sections: Sections,
    cause: Cause,
    in_kernel: bool,
    owned: Vec<IpAddr>,
    /// No interface has the addresses any more.
    is_detached: bool,
    failures: Failures,
}

/// The first half of [`teardown`]. With `shared`, the stale flows are only added there, and the
/// caller forgets them before [`finish`].
pub fn unplug(
    node: &Node,
    record: &Record,
    sections: Sections,
    cause: Cause,
    shared: Option<&mut Flows>,
) -> Unplugged {
    let mut failures = Failures::default();
    // Nothing of an earlier boot is in the kernel, unless a saved ruleset put it back. gc removes
    // such rules once for all records.
    let in_kernel = record.boot == node.boot || cause == Cause::Deleted;
    let owned: Vec<IpAddr> =
        in_kernel.then(|| failures.note(lease::still_owned(node, record))).flatten().unwrap_or_default();

    // Whoever frees an earlier boot's record for its return has just seen that it has no veth.
    let may_have_veth = sections.link && (in_kernel || cause != Cause::Returning);
    let looked_up = may_have_veth.then(|| failures.note(host_end(node, record)));
    // A veth that could not be looked up may still have the addresses.
    let mut is_detached = looked_up != Some(None);
    let veth = looked_up.flatten().flatten();
    if let Some(veth) = &veth {
        // Down first, so that nothing leaves unmasqueraded. The slow deletion comes after the
        // rules', because the kernel's waits for the two then overlap.
        // A failure is no matter: the kernel may be removing it already, and the deletion follows.
        drop(node.net.set_up(veth, false));
    }
    if in_kernel && sections.link && is_detached {
        guard::withdraw(node, record);
    }
    let mut flows = in_kernel
        .then(|| failures.note(withdraw(node, record, &record.without(sections))))
        .flatten()
        .unwrap_or_default();
    flows.of.extend(owned.iter().filter(|_| sections.lease));
    if let Some(shared) = shared {
        shared.extend(std::mem::take(&mut flows));
    }
    if let Some(veth) = &veth {
        is_detached = failures.note(node.forget_during(flows, || node.net.delete(veth))).is_some();
    } else {
        if sections.lease && cause == Cause::Abandoned {
            is_detached &= failures.note(strip_addresses(node, record)).is_some();
        }
        node.forget(flows);
    }
    Unplugged { sections, cause, in_kernel, owned, is_detached, failures }
}

/// The second half of [`teardown`].
pub fn finish(
    node: &Node,
    lock: &AttachmentLock,
    record: &Record,
    so_far: Unplugged,
    reason: &str,
) -> Result<()> {
    let Unplugged { sections, cause, in_kernel, owned, is_detached, mut failures } = so_far;
    let rest = record.without(sections);
    let by_name = matches!(cause, Cause::Deleted | Cause::Abandoned);
    if (cause == Cause::Deleted && record.origin().is_from_reference())
        || (cause == Cause::Abandoned && record.may_have_leftovers())
    {
        failures.note(leftovers::remove(node, &record.key, &owned, sections));
    }
    if sections.link && is_detached {
        failures.note(end_delegation(node, lock, record, by_name));
    }

    let keep_hint = cause == Cause::Returning && record.lease.is_some();
    if sections.lease && is_detached {
        failures.note(lease::release(node, record, by_name, keep_hint));
    }
    let mut flows = Flows::default();
    let host = in_kernel.then(|| failures.note(node.store.lock_host())).flatten();
    if let Some(host) = &host {
        // A rebuild may have put back what the record still listed.
        flows = failures.note(remove_rules(node, host, record, &rest)).unwrap_or_default();
        if let Some(link) = record.active_link().filter(|_| sections.link && is_detached) {
            failures.note(gateway::retire_gateways(node, host, &record.key, link));
        }
    }
    if failures.messages.is_empty() {
        failures.note(match rest.sections() {
            Sections::NONE if keep_hint => node.store.retire(record),
            Sections::NONE => node.store.remove(&record.key),
            left if left == record.sections() => Ok(()),
            _ => match node.store.save(&rest) {
                // An error would end the runtime's chain, and the next plugin's DEL with it.
                Err(error) if !sections.lease => {
                    node.warn(record, error.to_string());
                    Ok(())
                }
                saved => saved,
            },
        });
    }
    drop(host);
    // Once the record has let go of them, so that no repair opens the addresses again.
    if in_kernel && sections.forwarding && (record.forwarding.is_some() || record.origin() != Origin::Own) {
        forwarding::close(node, record);
    }
    node.forget(flows);
    if failures.messages.is_empty() {
        log(node, record, &rest, reason);
    }
    failures.finish()
}

fn log(node: &Node, record: &Record, rest: &Record, reason: &str) {
    let mut event = Event::for_record(EventKind::Freed, record, reason);
    if rest.sections() != Sections::NONE {
        event.addresses.retain(|_| record.owned().is_some() && rest.owned().is_none());
        event.ports.retain(|_| rest.ports.is_none());
    }
    if !event.addresses.is_empty() || !event.ports.is_empty() || rest.link != record.link {
        node.log(event);
    }
}

/// Ports that stay are left out, so that a record which portmap's DEL could not rewrite does not
/// bring its mappings back.
fn remove_rules(node: &Node, host: &HostLock, record: &Record, rest: &Record) -> Result<Flows> {
    match (record.link != rest.link, rest.ports.is_some()) {
        (true, true) => {
            ruleset::apply(node, host, &record.without(Sections::PORTS), &rest.without(Sections::PORTS))
        }
        (false, _) if record.ports == rest.ports => Ok(Flows::default()),
        _ => ruleset::apply(node, host, record, rest),
    }
}

/// Takes the rules out and hands the ports to their next claimants.
fn withdraw(node: &Node, record: &Record, rest: &Record) -> Result<Flows> {
    let leaving = record.ports.as_ref().filter(|_| rest.ports.is_none());
    if let Some(localnet) =
        leaving.and_then(|ports| ports.localnet.as_ref()).filter(|localnet| localnet.private)
    {
        Sysctl::of(Family::V4, &localnet.interface, "route_localnet").ensure(false)?;
    }
    let host = node.store.lock_host()?;
    let flows = remove_rules(node, &host, record, rest)?;
    if leaving.is_some() {
        // Saved at once, so that no rebuild takes the ports back from their next holder.
        drop(node.store.save_without_ports(record));
        drop(node.store.unindex_ports(&record.key, &claimants::port_numbers(record)));
    }
    Ok(flows)
}

/// Another plugin made the interface, and would leave the address in use on it.
pub fn strip_addresses(node: &Node, record: &Record) -> Result<()> {
    let Some(id) = &record.sandbox else { return Ok(()) };
    if let Some(sandbox) = Observer::new(node).open(id)?
        && let Some(device) = sandbox.net.device(record.key.ifname())?
    {
        record
            .addresses()
            .into_iter()
            .try_for_each(|address| sandbox.net.remove_address(&device, address))?;
    }
    Ok(())
}

fn end_delegation(node: &Node, lock: &AttachmentLock, record: &Record, must_succeed: bool) -> Result<()> {
    let Some(plugin) = record.link.as_ref().and_then(|link| link.delegate.as_ref()) else { return Ok(()) };
    let netns =
        record.sandbox.as_ref().filter(|_| must_succeed).map_or(Path::new(""), |sandbox| &sandbox.path);
    match delegate::call(plugin, "DEL", Some((lock, netns))) {
        // At boot, dhcp's daemon is not running yet, and has forgotten the lease anyway.
        Err(error) if !must_succeed => node.warn(record, error.to_string()),
        other => drop(other?),
    }
    Ok(())
}
