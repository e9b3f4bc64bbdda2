//! [`converge`] is the only way to apply an attachment to the host. ADD, CHECK and repair take the
//! same steps in the same order, and the trigger says what may be created or refused.

mod addresses;
mod host_side;
mod ports;
pub mod repair;
pub mod resume;

use super::sections;
use crate::cni::Outcome;
use crate::guard;
use crate::kernel::Sandbox;
use crate::kernel::conntrack::Flows;
use crate::model::{Dns, Event, EventKind, IngressPolicy, Ipam, Ports, Record, Sections};
use crate::ops::call::Call;
use crate::ops::host::firewall::forwarding;
use crate::ops::host::link::{loopback, veth};
use crate::ops::host::ports::mappings;
use crate::ops::host::ports::publish::{OnConflict, publish};
use crate::ops::liveness::observe::host_end;
use crate::ops::{Failures, Node, Result};
use crate::store::AttachmentLock;

#[derive(Clone, Copy)]
pub enum Trigger<'a> {
    /// May take addresses, make the veth and refuse a port. It stops at the first failure.
    Add(&'a Call, Option<&'a Sandbox>, &'a Dns),
    /// Adds the call's ports and forwarding if the record lacks them, and refuses nothing.
    Check(&'a Call),
    /// gc or the daemon. It applies the record as it is.
    Repair,
}

impl Trigger<'_> {
    /// Each plugin of a chain sees to its own sections. A CHECK whose config is no longer valid names none.
    fn covers(self) -> Sections {
        match self {
            Self::Add(call, ..) | Self::Check(call) if call.spec.sections() != Sections::NONE => {
                call.spec.sections()
            }
            _ => Sections::ALL,
        }
    }
}

/// The outcome of the steps so far.
struct Steps {
    stop_at_failure: bool,
    failures: Failures,
}

impl Steps {
    fn take<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        if self.stop_at_failure { result.map(Some) } else { Ok(self.failures.note(result)) }
    }
}

/// Saves `record` with what the trigger adds, and brings the host in line with it. Returns ADD's result.
pub fn converge(
    node: &Node,
    lock: &AttachmentLock,
    record: &mut Record,
    trigger: Trigger,
) -> Result<Outcome> {
    let stored = node.store.load(&record.key)?.record().filter(|stored| stored.boot == node.boot);
    let before = stored.unwrap_or_else(|| node.new_record(&record.key, None));
    let mut steps =
        Steps { stop_at_failure: matches!(trigger, Trigger::Add(..)), failures: Failures::default() };
    // First, since another IPAM plugin may need the veth up before it names an address.
    if let Trigger::Add(call, ..) | Trigger::Check(call) = trigger {
        steps.take(guard::configure(node, call.key.network(), &call.spec).map_err(Into::into))?;
    }
    let (outcome, wanted_ports) = complete(node, lock, record, trigger)?;
    if wanted_ports.is_none() && record.sections() == Sections::NONE {
        return Ok(outcome);
    }
    let covers = trigger.covers();

    let flows = steps.take(save_with_rules(node, &before, record, wanted_ports, trigger))?;
    let has_rules = flows.is_some();
    if covers.lease {
        steps.take(hold_addresses(node, record, trigger))?;
    }
    let record = &*record;
    let mut finish = || {
        if covers.forwarding {
            // Only what an attachment had before can have been repaired.
            steps.take(match before.forwarding {
                Some(_) => forwarding::ensure(node, Some(record)),
                None => forwarding::open(node, Some(record)).map(drop),
            })?;
        }
        let plugged = steps.take(connect(node, record, trigger))?.flatten();
        // Last, since the bridge may be new, and only once the rules that guard them are in place.
        if has_rules && (covers.link || covers.ports) {
            steps.take(host_side::sysctls(node, record, !matches!(trigger, Trigger::Repair)))?;
        }
        Ok(plugged)
    };
    let flows = flows.unwrap_or_default();
    let plugged: Result<Option<Outcome>> = match trigger {
        Trigger::Add(..) if covers.link => node.forget_during(flows, finish),
        _ => finish().inspect(|_| node.forget(flows)),
    };
    log(node, &before, record, trigger);
    steps.failures.finish()?;
    Ok(plugged?.unwrap_or(outcome))
}

/// Writes the call's sections into `record`. Returns the IPAM's result, and the ports section to publish.
fn complete(
    node: &Node,
    lock: &AttachmentLock,
    record: &mut Record,
    trigger: Trigger,
) -> Result<(Outcome, Option<Ports>)> {
    let (Trigger::Add(call, ..) | Trigger::Check(call)) = trigger else {
        return Ok((Outcome::default(), record.ports.clone()));
    };
    let (spec, is_add, mut outcome) = (&call.spec, matches!(trigger, Trigger::Add(..)), Outcome::default());
    call.label(record);
    if let Trigger::Add(_, sandbox, dns) = trigger {
        outcome = match &spec.ipam {
            Some(Ipam::Pool(pool)) => addresses::from_pool(node, record, pool, dns)?,
            Some(Ipam::Delegate(_)) => addresses::from_delegate(node, lock, call, record, sandbox)?,
            None => outcome,
        };
        if let Some(link) = &spec.link {
            record.link = Some(sections::link(node, call, record, link, &outcome));
            record.recovered = false;
        }
    }
    if spec.forwarding.is_some() && (is_add || record.forwarding.is_none()) {
        record.forwarding = call.forwarding(record);
    }
    let wanted = match &spec.ports {
        Some(ports) if is_add || record.active_ports().is_none() => {
            let section = mappings::section(node, record, ports, &call.addresses(record))?;
            // Only ADD takes mappings away.
            section.or(record.ports.clone().filter(|_| !is_add))
        }
        _ => record.ports.clone(),
    };
    Ok((outcome, wanted))
}

/// Saves the record, and then its nftables rules. Returns the flows to forget once the sandbox can answer.
fn save_with_rules(
    node: &Node,
    before: &Record,
    record: &mut Record,
    wanted: Option<Ports>,
    trigger: Trigger,
) -> Result<Flows> {
    let covers = trigger.covers();
    let filters = |record: &Record| {
        record.forwarding.as_ref().is_some_and(|section| section.spec.ingress != IngressPolicy::Open)
    };
    let on_conflict = match trigger {
        Trigger::Add(..) if covers.ports => OnConflict::TakeOrRefuse,
        _ if covers.link || covers.ports || filters(before) || filters(record) => OnConflict::Queue,
        // A lease or an open forwarding section has no rule in allocnet's tables.
        _ => return Ok(node.store.save_if_changed(record).map(|()| Flows::default())?),
    };
    if let (Some(section), OnConflict::TakeOrRefuse) = (&wanted, on_conflict) {
        ports::clear_the_way(node, &record.key, section)?;
    }
    publish(node, before, record, wanted, on_conflict)
}

/// An ADD stops at a leased address that another attachment has, since it would put the address into
/// its sandbox. CHECK and repair find it there already, and can only warn. Addresses that are
/// not leased from allocnet were admitted by `take_delegated`.
fn hold_addresses(node: &Node, record: &Record, trigger: Trigger) -> Result<()> {
    for address in host_side::claims(node, record)? {
        if matches!(trigger, Trigger::Add(call, ..) if call.spec.ipam.is_some())
            && record.active_lease().is_some()
        {
            return Err(addresses::gone_to_another(address));
        }
        node.warn(record, format!("{address} is also leased to another container; restart one of the two"));
    }
    Ok(())
}

/// Makes or repairs the veth's place on the bridge. Returns the result of an ADD that covers the link.
fn connect(node: &Node, record: &Record, trigger: Trigger) -> Result<Option<Outcome>> {
    match (trigger, &record.link) {
        (Trigger::Add(call, Some(sandbox), _), Some(link)) if call.spec.link.is_some() => {
            if call.spec.loopback {
                loopback::set(sandbox, true)?;
            }
            return Ok(Some(sections::outcome(call, link, &veth::plug(node, record, link, sandbox)?)));
        }
        // A veth that is down is the operator's doing, or that of a call that was killed.
        (Trigger::Repair, _) if !host_end(node, record)?.is_some_and(|outer| outer.is_up) => {}
        _ if trigger.covers().link || record.is_isolated() => host_side::link(node, record)?,
        _ => {}
    }
    Ok(None)
}

/// ADD logs for itself, since it knows where it started from.
fn log(node: &Node, before: &Record, record: &Record, trigger: Trigger) {
    let in_charge = |record: &Record| (record.active_link().is_some(), record.active_ports().is_some());
    match trigger {
        Trigger::Check(_) if in_charge(before) != in_charge(record) => {
            node.log(Event::for_record(EventKind::Adopted, record, "taken over at CHECK"));
        }
        Trigger::Repair if before.ports != record.ports => {
            node.repaired(record, "its mappings follow the host addresses matching publishOn");
        }
        _ => {}
    }
}
