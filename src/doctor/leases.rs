//! Checks of the leases.

use super::{Checked, Look, socket_owner, unchecked};
use crate::kernel::Device;
use crate::model::Record;
use crate::ops::commands::usage::{BRIDGE_PORTS, usage};
use crate::ops::liveness::survey::Entry;
use crate::plan::doctor::{Finding, leases as decide};
use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

pub fn stale(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::stale(&look.leases()?))
}

pub fn torn(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::torn(&look.leases()?))
}

pub fn unknown(look: &Look) -> Checked<Vec<Finding>> {
    let unread = look.survey()?.errors.iter().map(|error| unchecked(error));
    Ok(decide::unknown(&look.leases()?).into_iter().chain(unread).collect())
}

/// The kernel is asked what is behind each veth on a bridge, which enters no namespace and finds
/// the sandboxes without a lease too. Attachments without a veth are compared by their records.
pub fn duplicates(look: &Look) -> Checked<Vec<Finding>> {
    let (node, devices, living) = (look.node()?, look.devices()?, look.living()?);
    let by_veth: HashMap<&str, &Record> =
        living.iter().filter_map(|record| Some((record.link.as_ref()?.veth.as_str(), *record))).collect();
    let mut holders: Vec<(String, IpAddr, String)> = Vec::new();
    for bridge in bridges_in_use(look)? {
        for port in devices.iter().filter(|port| port.bridge == Some(bridge.index)) {
            let Some(namespace) = port.peer_namespace else { continue };
            let holder = match by_veth.get(port.name.as_str()) {
                Some(record) => record.describe(),
                None => format!("the sandbox behind {}", port.name),
            };
            let inside = node.net.addresses_in(namespace)?.into_iter();
            let inside = inside.filter(|address| Some(address.device) == port.peer && !address.is_link_local);
            holders.extend(inside.map(|address| (bridge.name.clone(), address.ip(), holder.clone())));
        }
    }
    for record in living.iter().filter(|record| record.link.is_none()) {
        let Some((scope, owned)) = record.owned().filter(|(scope, _)| !is_named(devices, scope)) else {
            continue;
        };
        holders.extend(owned.iter().map(|assigned| (scope.into(), assigned.ip(), record.describe())));
    }
    Ok(decide::duplicates(holders))
}

fn is_named(devices: &[Device], name: &str) -> bool {
    devices.iter().any(|device| device.name == name)
}

/// The bridges that a record names, or that are the gateway of a lease.
fn bridges_in_use<'a>(look: &'a Look) -> Checked<Vec<&'a Device>> {
    let (entries, gateways) = (look.entries()?, look.addresses()?);
    let leased: Vec<_> = entries.iter().flat_map(Entry::addresses).collect();
    let links = entries.iter().filter_map(|entry| entry.record()?.link.as_ref());
    let named: BTreeSet<&str> = links.map(|link| link.spec.bridge.as_str()).collect();
    let is_gateway = |bridge: &Device| {
        let mut own = gateways.iter().filter(|gateway| gateway.device == bridge.index);
        own.any(|gateway| leased.iter().any(|address| gateway.network.contains(address.ip())))
    };
    let bridges = look.devices()?.iter().filter(|device| device.kind == "bridge");
    Ok(bridges.filter(|bridge| named.contains(bridge.name.as_str()) || is_gateway(bridge)).collect())
}

pub fn full_pools(look: &Look) -> Checked<Vec<Finding>> {
    let mut findings = Vec::new();
    for (name, usage) in usage(look.node()?, look.entries()?, &[])? {
        findings.extend(usage.pools.iter().filter_map(|pool| {
            decide::full_pool(&name, &pool.set.to_string(), pool.used, pool.dead, pool.set.capacity())
        }));
    }
    Ok(findings)
}

pub fn full_bridges(look: &Look) -> Checked<Vec<Finding>> {
    let devices = look.devices()?;
    let finding = |bridge: &Device| {
        let ports = devices.iter().filter(|port| port.bridge == Some(bridge.index));
        decide::full_bridge(&bridge.name, ports.count(), BRIDGE_PORTS)
    };
    Ok(bridges_in_use(look)?.into_iter().filter_map(finding).collect())
}

pub fn waiting_ports(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::waiting(&look.living()?, &look.claimants()?))
}

pub fn port_listeners(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::shadowed_listeners(&look.living()?, look.listeners()?, socket_owner))
}
