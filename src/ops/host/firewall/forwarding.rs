//! Letting attachments' traffic through other firewalls: iptables' FORWARD chain and firewalld.

use super::{accepts, zones};
use crate::kernel::Device;
use crate::kernel::programs::firewalld::Firewalld;
use crate::kernel::programs::iptables::Iptables;
use crate::model::{Event, EventKind, FirewallBackend, Key, Record, listed, subnet_of};
use crate::ops::liveness::observe::Observer;
use crate::ops::{Failures, Node, Result};
use crate::rules::forwarding::Opening;
use crate::rules::forwarding::openings::{self, Demand, Need};
use crate::store::Scope;
use ipnetwork::IpNetwork;
use std::collections::BTreeSet;

/// Another firewall, with the subnets that have an address which it does not let through.
#[derive(Debug)]
pub enum Gap {
    Iptables(Iptables, BTreeSet<IpNetwork>),
    Firewalld(BTreeSet<IpNetwork>),
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Iptables(_, subnets) => {
                write!(f, "iptables: missing forwarding rules for {}", listed(subnets))
            }
            Self::Firewalld(subnets) => write!(f, "firewalld: missing sources in {}", listed(subnets)),
        }
    }
}

/// What other firewalls lack for these records. Changes nothing, and starts no program.
pub fn gaps<'a>(node: &Node, records: impl IntoIterator<Item = &'a Record>) -> Result<Vec<Gap>> {
    let needs: Vec<Need> = records.into_iter().flat_map(Need::of).collect();
    if needs.is_empty() {
        return Ok(Vec::new());
    }
    gaps_of(node, Firewalld::find(node.netfilter()?)?, &needs)
}

fn gaps_of(node: &Node, firewalld: Option<Firewalld>, needs: &[Need]) -> Result<Vec<Gap>> {
    let subnets = |unmet: Vec<&Need>| unmet.iter().map(|need| subnet_of(need.address)).collect();
    let mut gaps = Vec::new();
    for (table, unmet) in accepts::unmet(node, firewalld, needs)? {
        gaps.push(Gap::Iptables(table, subnets(unmet)));
    }
    let unmet = firewalld.map(|firewalld| zones::unmet(node, firewalld, needs)).transpose()?;
    gaps.extend(unmet.filter(|unmet| !unmet.is_empty()).map(|unmet| Gap::Firewalld(subnets(unmet))));
    Ok(gaps)
}

/// Finds the shared openings behind which only sandboxes live: the pool has the whole subnet, the
/// bridge has no other ports, and no other interface has an address in the subnet.
fn find_exclusive(node: &Node, demand: &mut Demand, devices: Option<&[Device]>) -> Result<()> {
    let shared = demand.needs.iter().filter_map(|need| Some((need.key.network(), need.shared.as_ref()?)));
    for (network, opening) in shared.collect::<BTreeSet<_>>() {
        let pool = node.store.network(network)?.filter(|pool| pool.gateway_interface == opening.bridge);
        if !pool.is_some_and(|pool| openings::spans(&pool.sets, opening.network)) {
            continue;
        }
        let bridge = node.net.device(opening.bridge.as_deref().unwrap_or_default())?;
        let index = bridge.as_ref().map(|bridge| bridge.index);
        let is_foreign = |port: &Device| port.bridge == index && !openings::is_sandbox_port(&port.name);
        let is_shared = match (&bridge, devices) {
            (None, _) => false,
            // The packets of a bridge in a VRF arrive under the VRF's name.
            (Some(bridge), _) if bridge.bridge.is_some() => true,
            (_, Some(devices)) => devices.iter().any(is_foreign),
            (_, None) => node.net.devices(index)?.iter().any(is_foreign),
        };
        let mut elsewhere = node.net.addresses(None)?.into_iter().filter(|own| Some(own.device) != index);
        // In a cluster pool the host has a block's first address, which leads to no other network.
        let host_in_pool = opening.cluster_subnet.map(|_| IpNetwork::from(opening.network.network()));
        if !is_shared
            && !elsewhere.any(|own| opening.network.contains(own.ip()) && Some(own.network) != host_in_pool)
        {
            demand.exclusive.insert(opening.clone());
        }
    }
    Ok(())
}

/// Reads all records but that of the attachment which is `leaving`.
fn demand(node: &Node, leaving: Option<&Key>) -> Result<Demand> {
    let (records, all_known) = node.records_except(leaving)?;
    let mut demand = Demand::of(records.iter().filter(|record| node.is_current(record)), all_known);
    find_exclusive(node, &mut demand, None)?;
    Ok(demand)
}

/// Brings both firewalls in line with all records: a flush that hit one has hit the others too.
/// A call passes its own record, and does not wait for what firewalld lacks for the others.
fn revise(
    node: &Node,
    own: Option<&Record>,
    leaving: Option<&Key>,
    unused: &BTreeSet<IpNetwork>,
) -> Result<()> {
    let (firewalld, mut failures) = (Firewalld::find(node.netfilter()?)?, Failures::default());
    let read_demand = || demand(node, leaving);
    // An ADD saves its record before it passes through this lock to look for its openings.
    let lock = node.store.lock(Scope::Forwarding)?;
    let demand = read_demand()?;
    // An unreadable record may have the leaving attachment's address by now. gc asks the kernel.
    let unused = if leaving.is_some() && !demand.all_known { &BTreeSet::new() } else { unused };
    failures.note(accepts::revise(node, firewalld, &demand, unused, || zones::forget_flushed(node)));
    drop(lock);
    if let Some(firewalld) = firewalld {
        failures
            .note(zones::Revision { node, firewalld, own, unused, read_demand: &read_demand }.run(&demand));
    }
    failures.finish()
}

/// Opens what one saved record needs, or what all do. Returns the gaps that there were.
pub fn open(node: &Node, only: Option<&Record>) -> Result<Vec<Gap>> {
    let needs: Vec<Need> = match only {
        Some(record) => Need::of(record),
        None => node.current_records()?.iter().flat_map(Need::of).collect(),
    };
    if needs.is_empty() {
        return Ok(Vec::new());
    }
    // Passing through the lock waits out a closing that has not seen the record.
    drop(node.store.lock(Scope::Forwarding)?);
    let firewalld = Firewalld::find(node.netfilter()?)?;
    if let Some(record) = only.filter(|record| firewalld.is_none() && asks_for_firewalld(record)) {
        node.warn(record, NO_FIREWALLD);
    }
    let gaps = gaps_of(node, firewalld, &needs)?;
    if !gaps.is_empty() {
        revise(node, only, None, &BTreeSet::new())?;
    }
    Ok(gaps)
}

/// As [`open`], for attachments that had their openings before, so that a gap is a repair.
pub fn ensure(node: &Node, only: Option<&Record>) -> Result<()> {
    let found = open(node, only)?;
    if !found.is_empty() {
        let left = match only {
            Some(_) => gaps(node, only)?,
            None => gaps(node, &node.current_records()?)?,
        };
        let left: Vec<String> = left.iter().map(Gap::to_string).collect();
        let closed = found.iter().map(Gap::to_string).filter(|gap| !left.contains(gap));
        closed.for_each(|gap| node.log(Event::new(EventKind::Repaired, gap)));
    }
    Ok(())
}

pub const NO_FIREWALLD: &str =
    "the key `backend` names firewalld, which is not running, so no zone limits the traffic";

pub fn asks_for_firewalld(record: &Record) -> bool {
    record.forwarding.as_ref().is_some_and(|section| section.spec.backend == FirewallBackend::Firewalld)
}

/// The networks that allocnet has opened in either firewall.
fn opened(node: &Node, firewalld: Option<Firewalld>) -> Result<BTreeSet<IpNetwork>> {
    let mut networks =
        firewalld.map(|firewalld| zones::noted(node, firewalld)).transpose()?.unwrap_or_default();
    for (_, present) in accepts::with_own_chain(node)? {
        networks.extend(present.openings().into_iter().map(|opening| opening.network));
    }
    Ok(networks)
}

/// Closes the single addresses of an attachment that has lost its forwarding section. A failure
/// is only a warning, since gc closes them too.
pub fn close(node: &Node, record: &Record) {
    let close = || {
        let addresses = record.forwarding.as_ref().map_or(record.addresses(), |own| own.addresses.clone());
        let own = addresses.iter().map(|address| Opening::of_address(address.ip()).network).collect();
        let unused = &opened(node, Firewalld::find(node.netfilter()?)?)? & &own;
        if unused.is_empty() { Ok(()) } else { revise(node, Some(record), Some(&record.key), &unused) }
    };
    if let Err(error) = close() {
        node.warn(record, format!("{error}; run `allocnet gc` to close its addresses"));
    }
}

/// Closes what no lease and no sandbox is in, and narrows a subnet that others have come to share.
/// The records that were `seen` only say whether anything is amiss.
pub fn prune(node: &Node, seen: &[&Record], devices: &[Device]) -> Result<()> {
    let firewalld = Firewalld::find(node.netfilter()?)?;
    let before = opened(node, firewalld)?;
    if before.is_empty() {
        return Ok(());
    }
    let mut demand = Demand::of(seen.iter().copied().filter(|record| node.is_current(record)), true);
    find_exclusive(node, &mut demand, Some(devices))?;
    let (mut unused, observer) = (before.clone(), Observer::new(node));
    unused.retain(|network| {
        !demand.is_leased(*network) && {
            let namespaces = observer.namespaces();
            namespaces.blind.is_none() && !namespaces.in_sandboxes.keys().any(|held| network.contains(*held))
        }
    });
    if accepts::has_surplus(node, firewalld, &demand, &unused)?
        || firewalld.map(|firewalld| zones::has_surplus(node, firewalld, &demand, &unused)).transpose()?
            == Some(true)
    {
        revise(node, None, None, &unused)?;
        for network in before.difference(&opened(node, firewalld)?) {
            let state = if unused.contains(network) { "unused" } else { "superseded" };
            let reason = format!("removed the forwarding rules of the {state} {network}");
            node.log(Event::new(EventKind::Repaired, reason));
        }
    }
    Ok(())
}
