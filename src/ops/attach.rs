//! ADD: converging on the attachment that a call asks for, from whatever is there.

use super::call::Call;
use super::lease::Gap;
use super::observe::Observer;
use super::ports::Manner;
use super::teardown::{Cause, strip_addresses, teardown};
use super::veth::Plugged;
use super::{
    Error, Node, Result, adopt, bridge, delegate, forwarding, lease, leftovers, loopback, ports, recover,
    repair, veth,
};
use crate::cni::{self, Interface, Outcome};
use crate::kernel::{Device, Sandbox};
use crate::model::{
    Assigned, Dns, Event, EventKind, Ipam, Link, LinkSpec, PoolSpec, Record, Sections, listed,
};
use crate::plan::addressing;
use crate::store::Lock;

/// What ADD found, which decides what a failure undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Start {
    Fresh,
    /// The alloc was here before, in another sandbox or boot.
    Returning,
    /// These sections already exist in this very sandbox.
    Continuing(Sections),
}

/// The part of the result that this call adds.
pub fn attach(node: &Node, call: &Call) -> Result<Outcome> {
    let attached = try_attach(node, call);
    if let Err(
        error @ (Error::Store(_)
        | Error::Kernel(_)
        | Error::NoAddress(_)
        | Error::PortRefused(_)
        | Error::TaskRunning(_)
        | Error::InTheWay(_)
        | Error::BridgeFull(_)
        | Error::Delegate { .. }
        | Error::Steps(_)),
    ) = &attached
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
    spec.ports.iter().try_for_each(ports::check_reserved)?;
    let dns = spec.pool().map(read_dns).transpose()?.unwrap_or_default();
    adopt::import_once(node, call.key.network(), spec.pool())?;

    let lock = node.store.lock(crate::store::Scope::Attachment(&call.key))?;
    let (mut record, start) = prepare(node, &lock, call, sandbox.as_ref())?;
    let before = record.clone();
    let built = build(node, call, &mut record, sandbox.as_ref(), dns);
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
fn undo(node: &Node, lock: &Lock, attempted: &Record, sections: Sections, cause: Cause) -> Result<()> {
    match (node.store.load(&attempted.key)?.record(), attempted.owned()) {
        (Some(saved), _) if sections != Sections::NONE => {
            teardown(node, lock, &saved, sections, cause, "its ADD failed")
        }
        (None, Some((scope, owned))) if cause == Cause::Deleted => {
            lease::unindex(node, &attempted.key, scope, owned.iter().map(Assigned::ip))
        }
        _ => Ok(()),
    }
}

fn read_dns(pool: &PoolSpec) -> Result<Dns> {
    let Some(path) = &pool.resolv_conf else { return Ok(Dns::default()) };
    let bytes =
        crate::store::read_limited(path).and_then(|bytes| bytes.ok_or(nix::errno::Errno::ENOENT.into()));
    let invalid = |error: std::io::Error| cni::Error::Invalid {
        key: "ipam.resolvConf".into(),
        problem: format!("cannot read {path:?}: {error}"),
    };
    Ok(Dns::from_resolv_conf(&String::from_utf8_lossy(&bytes.map_err(invalid)?)))
}

/// The record to build on. Whatever is refused is refused before anything changes.
fn prepare(node: &Node, lock: &Lock, call: &Call, sandbox: Option<&Sandbox>) -> Result<(Record, Start)> {
    let (key, spec) = (&call.key, &call.spec);
    let mut found = recover::load(node, lock, key)?;
    if let Some(sandbox) = sandbox.filter(|_| spec.link.is_some())
        && let Some(inner) = sandbox.net.device(key.ifname())?
    {
        if found.as_ref().is_none_or(|record| {
            !node.is_current(record) || (record.link.is_none() && !record.is_own_attachment())
        }) {
            found =
                adopt::from_call(node, lock, call, spec.pool().map(|pool| pool.data_dir.clone()), sandbox)?
                    .or(found);
        }
        let ours = found.as_ref().map(|record| veth::host_end(node, record)).transpose()?.flatten();
        if ours.is_none()
            || veth::peer_of(node, sandbox, &inner)?.map(|outer| outer.index) != ours.map(|outer| outer.index)
        {
            return Err(Error::InTheWay(format!(
                "the interface {} already exists in {:?} and is not this attachment's; remove it or use another CNI_IFNAME",
                inner.name, call.netns
            )));
        }
    }

    let id = sandbox.map(|sandbox| sandbox.id.clone());
    let fresh = |start: Start| -> Result<(Record, Start)> {
        let mut record = node.new_record(key, id.clone());
        record.from_reference = start == Start::Returning && leftovers::may_exist(node, key)?;
        Ok((record, start))
    };
    let Some(mut record) = found else {
        let returning = spec.sections().lease && !node.store.hint(key)?.is_empty();
        return fresh(if returning { Start::Returning } else { Start::Fresh });
    };
    if record.boot != node.boot {
        teardown(
            node,
            lock,
            &record,
            Sections::ALL,
            Cause::Returning,
            "it is from an earlier boot, and is being attached again",
        )?;
        return fresh(Start::Returning);
    }
    // The role that made the interface or the lease says which sandbox this is.
    let decides = spec.sections().lease || !record.is_own_attachment();
    let same = record.sandbox.as_ref().map(|id| id.cookie) == id.as_ref().map(|id| id.cookie);
    if same || !decides || id.is_none() {
        record.sandbox = if same { id } else { record.sandbox };
        if spec.link.is_some() && veth::host_end(node, &record)?.is_none() {
            rename_veth(&mut record);
        }
        // The addresses on an existing link are in use, whichever section comes to hold them.
        let existing = Sections { lease: record.owned().is_some(), ..record.sections() };
        return Ok((record, Start::Continuing(existing)));
    }

    leave_old_sandbox(node, &record)?;
    let fits = |lease: &crate::model::Lease, pool: &PoolSpec| {
        lease::fits(lease, pool) && unmet_request(&record, pool).is_none()
    };
    let keeps_lease = record
        .lease
        .as_ref()
        .zip(spec.pool())
        .is_some_and(|(lease, pool)| !lease.passive && fits(lease, pool));
    if !keeps_lease
        || !node.is_current(&record)
        || lease::gaps(node, &record)?.iter().any(|gap| matches!(gap, Gap::Lost(_)))
    {
        teardown(
            node,
            lock,
            &record,
            Sections::ALL,
            Cause::Returning,
            "it is being attached again in a new sandbox",
        )?;
        return fresh(Start::Returning);
    }
    node.forget(crate::kernel::conntrack::Flows {
        of: lease::still_owned(node, &record)?.into_iter().collect(),
        ..Default::default()
    });
    record.sandbox = id;
    record.host = node.host;
    rename_veth(&mut record);
    node.store.save(&record)?;
    Ok((record, Start::Returning))
}

/// The next veth gets allocnet's own name, whatever the last one had.
fn rename_veth(record: &mut Record) {
    if let Some(link) = &mut record.link {
        (link.veth, link.veth_index) = (record.key.veth(), None);
    }
}

/// Cuts the old sandbox off, unless a task still runs in it.
fn leave_old_sandbox(node: &Node, record: &Record) -> Result<()> {
    let facts = Observer::new(node).sandbox(record);
    let (id, outer) = (record.key.id(), veth::host_end(node, record)?);
    if let Some(process) = facts.process {
        return Err(Error::TaskRunning(format!(
            "{process} still runs in the old network namespace of {id}, and would be cut off; stop it, or let Nomad reschedule the alloc"
        )));
    }
    match (facts.blind.filter(|_| record.sandbox.is_some()), outer) {
        (Some(why), Some(_)) => Err(Error::TaskRunning(format!(
            "a task may still run in the old network namespace of {id}: {why}; if none does, run `allocnet release --force {id}`"
        ))),
        (_, Some(outer)) => Ok(node.net.delete(&outer)?),
        (_, None) if record.lease.is_some() && record.link.is_none() => strip_addresses(node, record),
        (_, None) => Ok(()),
    }
}

fn unmet_request(record: &Record, pool: &PoolSpec) -> Option<std::net::IpAddr> {
    let has: Vec<_> = record.addresses().iter().map(|address| address.ip()).collect();
    pool.requested.iter().copied().find(|address| !has.contains(address))
}

fn build(
    node: &Node,
    call: &Call,
    record: &mut Record,
    sandbox: Option<&Sandbox>,
    dns: Dns,
) -> Result<Outcome> {
    let spec = &call.spec;
    let before = record.clone();
    call.label(record);
    let mut outcome = match &spec.ipam {
        Some(Ipam::Pool(pool)) => from_pool(node, record, pool, dns)?,
        Some(Ipam::Delegate(_)) => from_delegate(node, call, record, sandbox)?,
        None => Outcome::default(),
    };
    if let Some(link) = &spec.link {
        record.link = Some(link_section(node, call, record, link, &outcome));
        record.recovered = false;
    }
    if spec.forwarding.is_some() {
        record.forwarding = call.forwarding(record);
    }
    let (wanted, manner) = match &spec.ports {
        Some(ports) => (ports::section(node, record, ports, &call.addresses(record))?, Manner::Insist),
        None => (record.ports.clone(), Manner::Yield),
    };
    if wanted.is_none()
        && record.without(Sections::PORTS).sections() == Sections::NONE
        && before.ports.is_none()
    {
        return Ok(outcome);
    }
    let only_leased = spec.link.is_none() && spec.ipam.is_some() && before.lease.is_none();
    let flows =
        if only_leased { Default::default() } else { ports::publish(node, &before, record, wanted, manner)? };
    let connect = || {
        forwarding::ensure(node, Some(record))?;
        if let (Some(link), Some(sandbox), Some(_)) = (&record.link, sandbox, &spec.link) {
            if spec.loopback {
                loopback::set(sandbox, true)?;
            }
            outcome = describe(call, link, &veth::plug(node, record, link, sandbox)?);
        } else if record.is_isolated() {
            repair::host_side(node, record)?;
        }
        repair::switches(node, record, true).map(|()| outcome)
    };
    if spec.link.is_some() {
        node.forget_during(flows, connect)
    } else {
        connect().inspect(|_| node.forget(flows))
    }
}

fn from_pool(node: &Node, record: &mut Record, pool: &PoolSpec, dns: Dns) -> Result<Outcome> {
    let in_place = record.link.as_ref().map(|link| link.addresses.clone()).unwrap_or_default();
    if record.lease.is_none() && !in_place.is_empty() {
        record.lease = lease::of_addresses(pool, &in_place);
    }
    match &mut record.lease {
        None => lease::acquire(node, record, pool)?,
        Some(lease) => {
            // A sandbox keeps its addresses, even where the pool has changed since.
            lease::take_over(lease, pool);
            if let Some(address) = unmet_request(record, pool) {
                let has = listed(record.addresses());
                return Err(Error::InTheWay(format!(
                    "{} already has {has} in this sandbox; send DEL before requesting {address}",
                    record.key.id()
                )));
            }
            if let Some(Gap::Lost(address)) =
                lease::restore(node, record)?.into_iter().find(|gap| matches!(gap, Gap::Lost(_)))
            {
                return Err(Error::NoAddress(format!(
                    "{address} has gone to another container meanwhile; send DEL, then ADD"
                )));
            }
        }
    }
    let (addresses, fits) = record
        .lease
        .as_ref()
        .map(|lease| (lease.addresses.clone(), lease::fits(lease, pool)))
        .unwrap_or_default();
    let former_routes = record.active_link().filter(|_| !fits).map(|link| link.routes.clone());
    let ips = addresses.into_iter().map(|assigned| (assigned, None)).collect();
    Ok(Outcome {
        interfaces: Vec::new(),
        ips,
        routes: former_routes.unwrap_or_else(|| pool.routes.clone()),
        dns,
    })
}

fn from_delegate(
    node: &Node,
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
            lease::take_delegated(node, &call.key, &spec.bridge, &link.addresses)?;
            let ips = link.addresses.iter().map(|assigned| (*assigned, None)).collect();
            return Ok(Outcome {
                interfaces: Vec::new(),
                ips,
                routes: link.routes.clone(),
                dns: link.dns.clone(),
            });
        }
        // An earlier try was killed, perhaps after the plugin had answered.
        Some(_) => drop(delegate::call(plugin, "DEL", Some((&call.key, &call.netns)))),
        None => {}
    }
    // dhcp needs the interface before it can name an address.
    let link = link_section(node, call, record, spec, &Outcome::default());
    record.link = Some(link.clone());
    node.store.save(record)?;
    veth::plug(node, record, &link, sandbox)?;
    let outcome = delegate::add(plugin, &call.key, &call.netns)?;
    let addresses: Vec<Assigned> = outcome.ips.iter().map(|(assigned, _)| *assigned).collect();
    record.link = Some(link_section(node, call, record, spec, &outcome));
    node.store.save(record)?;
    lease::take_delegated(node, &call.key, &spec.bridge, &addresses)?;
    Ok(outcome)
}

/// The link that `spec` and the IPAM's result describe. An existing one keeps its veth and MAC.
pub fn link_section(node: &Node, call: &Call, record: &Record, spec: &LinkSpec, ipam: &Outcome) -> Link {
    let mut addresses: Vec<Assigned> = ipam.ips.iter().map(|(assigned, _)| *assigned).collect();
    let mut routes = ipam.routes.clone();
    addressing::complete(spec, &mut addresses, &mut routes);
    let existing = record.link.as_ref();
    let kept_mac = existing.map(|link| link.mac).filter(|mac| *mac != Default::default());
    Link {
        spec: spec.clone(),
        veth: existing.map_or_else(|| call.key.veth(), |link| link.veth.clone()),
        veth_index: existing.and_then(|link| link.veth_index),
        mac: spec.mac.or(kept_mac).unwrap_or_else(|| bridge::mac(node, &call.key, "sandbox")),
        addresses,
        routes,
        dns: spec.dns.clone().unwrap_or_else(|| ipam.dns.clone()),
        delegate: match &call.spec.ipam {
            Some(Ipam::Delegate(plugin)) => Some(plugin.clone()),
            _ => None,
        },
        passive: false,
    }
}

fn describe(call: &Call, link: &Link, plugged: &Plugged) -> Outcome {
    const INNER: usize = 2;
    let interface = |device: &Device| Interface {
        name: device.name.clone(),
        mac: Some(device.mac.to_string()),
        ..Interface::default()
    };
    let inner = Interface { sandbox: Some(call.netns.to_string_lossy().into()), ..interface(&plugged.inner) };
    let vlan_gateway = plugged.gateway.iter().filter(|_| link.spec.vlan.is_some()).map(interface);
    Outcome {
        interfaces: [interface(&plugged.bridge), interface(&plugged.outer), inner]
            .into_iter()
            .chain(vlan_gateway)
            .collect(),
        ips: link.addresses.iter().map(|assigned| (*assigned, Some(INNER))).collect(),
        routes: link.routes.clone(),
        dns: link.dns.clone(),
    }
}

/// Tidies and logs after a success, which nothing here may undo.
fn finish(node: &Node, call: &Call, before: &Record, record: &Record, start: Start) {
    let tidy = || -> Result<()> {
        if start == Start::Returning {
            node.store.remove_hint(&record.key)?;
        }
        if record.from_reference {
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
