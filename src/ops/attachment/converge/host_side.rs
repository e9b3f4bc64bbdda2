//! The steps that put back what an existing attachment has lost on the host.

use crate::kernel::sysctl::Sysctl;
use crate::model::{Family, Record};
use crate::ops::host::address::lease;
use crate::ops::host::address::ownership::Gap;
use crate::ops::host::link::{bridge, gateway, veth};
use crate::ops::liveness::observe::host_end;
use crate::ops::{Node, Result};
use std::net::IpAddr;

/// Nothing for a gap that cannot be repaired.
pub fn describe(gap: &Gap) -> Option<String> {
    match gap {
        Gap::Claim(address) => Some(format!("the claim on {address} was missing or torn")),
        Gap::Index(address) => Some(format!("the index entry of {address} was missing")),
        Gap::Lost(_) => None,
    }
}

/// Restores the claims and index entries of the record's addresses. Returns the addresses that have gone to
/// another attachment. The rest are safe from other calls only from here on.
pub fn claims(node: &Node, record: &Record) -> Result<Vec<IpAddr>> {
    let mut lost = Vec::new();
    for gap in lease::restore(node, record)? {
        match (gap, describe(&gap)) {
            (Gap::Lost(address), _) => lost.push(address),
            (_, reason) => node.repaired(record, reason.unwrap_or_default()),
        }
    }
    Ok(lost)
}

/// The bridge, its gateways, and the host's end of the veth.
pub fn link(node: &Node, record: &Record) -> Result<()> {
    let (Some(link), Some(outer)) = (record.active_link(), host_end(node, record)?) else {
        return Ok(());
    };
    if outer.bridge.is_none() && !record.knows_its_bridge() {
        return Ok(());
    }
    let bridge = bridge::ensure(node, &link.spec, Some(outer.mtu))?;
    if let Some((device, true)) = gateway::ensure_gateways(node, &record.key, &bridge, link)? {
        node.repaired(record, format!("a gateway was missing on {}", device.name));
    }
    if veth::connect(node, record, link, &bridge, &outer)? {
        node.repaired(record, format!("{} was brought back to its settings on {}", outer.name, bridge.name));
    }
    Ok(())
}

/// Turns on the sysctls that the record needs. Host-wide forwarding is left to a runtime's call.
pub fn sysctls(node: &Node, record: &Record, forwarding_too: bool) -> Result<()> {
    if let Some(link) = record.active_link().filter(|_| forwarding_too) {
        for gateway in link.gateways() {
            // Turning IPv4 forwarding on or off for the host does so for each interface.
            let is_on = gateway.is_ipv4() && node.net.device("lo")?.is_some_and(|lo| lo.forwards_ipv4);
            if !is_on {
                node.net.start_forwarding(Family::of(gateway.ip()))?;
            }
        }
    }
    // The guard of route_localnet is among the rules, which are in place by now.
    if let Some(localnet) = record.active_ports().and_then(|ports| ports.localnet.as_ref())
        && node.net.device(&localnet.interface)?.is_some_and(|device| !device.routes_localnet)
    {
        Sysctl::of(Family::V4, &localnet.interface, "route_localnet").set(true)?;
    }
    Ok(())
}
