//! An attachment's veth pair: making it, finishing it, and knowing it again.

use super::{bridge, drift, gateway, settle};
use crate::guard;
use crate::kernel::sysctl::Sysctl;
use crate::kernel::{Device, Sandbox, Veth};
use crate::model::{Family, Link, Mtu, Record, subnet_of};
use crate::ops::liveness::observe::host_end;
use crate::ops::{Node, Result};
use crate::plan::addressing::next_hop;

/// The host's end of the sandbox's interface `inner`, if that is a veth to the host.
pub fn peer_of(node: &Node, sandbox: &Sandbox, inner: &Device) -> Result<Option<Device>> {
    let Some(index) = inner.peer.filter(|_| inner.kind == "veth") else { return Ok(None) };
    let Some(outer) = node.net.device_at(index)?.filter(|outer| outer.peer == Some(inner.index)) else {
        return Ok(None);
    };
    let joined = match outer.peer_namespace {
        None => sandbox.id.cookie == node.host.net_cookie,
        number => number == node.net.id_of(sandbox)?,
    };
    Ok(joined.then_some(outer))
}

/// The interfaces of a finished attachment.
#[derive(Debug)]
pub struct Plugged {
    pub bridge: Device,
    pub outer: Device,
    pub inner: Device,
    pub gateway: Option<Device>,
}

pub fn wanted_mtu(node: &Node, link: &Link) -> Result<Option<u32>> {
    Ok(match link.spec.mtu {
        Mtu::Kernel => None,
        // Loopback's 65536, for one, is more than a veth takes.
        Mtu::Auto => node.net.uplink_mtu()?.map(|mtu| mtu.min(65535)),
        Mtu::Bytes(bytes) => Some(bytes),
    })
}

/// Makes whatever is missing. When this returns, the first packet gets through.
pub fn plug(node: &Node, record: &Record, link: &Link, sandbox: &Sandbox) -> Result<Plugged> {
    let (key, mtu) = (&record.key, wanted_mtu(node, link)?);
    let bridge = bridge::ensure(node, &link.spec, mtu)?;
    if link.spec.uses_vlans() && bridge.default_vlan.is_none() {
        node.warn(
            record,
            format!(
                "VLANs are not kept apart: run `ip link set {} type bridge vlan_filtering 1`",
                bridge.name
            ),
        );
    }
    let gateway = gateway::ensure_gateways(node, key, &bridge, link)?.map(|(device, _)| device);
    let outer = match host_end(node, record)? {
        Some(outer) => outer,
        None => {
            let (mac, peer_name, peer_sandbox) =
                (bridge::port_mac(node, key, "host veth"), key.ifname(), Some(sandbox));
            let veth = Veth {
                name: &link.veth,
                mac,
                bridge: bridge.index,
                mtu,
                dormant: settle::starts_dormant(node, link, &bridge),
                peer_name,
                peer_mac: link.mac,
                peer_sandbox,
            };
            bridge::create_port(node, &bridge, &veth)?
        }
    };
    let inner = sandbox.net.existing(key.ifname())?;
    if let Some(mtu) = mtu {
        for (net, end) in
            [(&node.net, &outer), (&sandbox.net, &inner)].into_iter().filter(|(_, end)| end.mtu != mtu)
        {
            net.set_mtu(end, mtu)?;
        }
        bridge::follow_mtu(node, &bridge, mtu)?;
    }
    if inner.mac != link.mac {
        sandbox.net.set_mac(&inner, link.mac)?;
    }
    configure_inside(sandbox, &inner, link)?;
    connect(node, record, link, &bridge, &outer)?;
    if !link.spec.leave_down {
        settle::new_veth(node, record, link, sandbox, [&outer, gateway.as_ref().unwrap_or(&bridge)], &inner)?;
    }
    let [bridge, outer] = [bridge, outer].map(|device| node.net.existing(&device.name));
    Ok(Plugged { bridge: bridge?, outer: outer?, inner: sandbox.net.existing(&inner.name)?, gateway })
}

/// Brings the host's end to its settings and raises it. Returns whether anything was amiss.
pub fn connect(node: &Node, record: &Record, link: &Link, bridge: &Device, outer: &Device) -> Result<bool> {
    if link.veth_index.is_none() && outer.alias.is_none() {
        node.net.set_alias(outer, &record.key.alias())?;
    }
    let joins = outer.bridge != Some(bridge.index);
    if joins {
        bridge::join(node, bridge, outer)?;
    }
    let flags = (link.spec.hairpin, record.is_isolated());
    let flags_differ = joins || flags != (outer.hairpin, outer.isolated);
    if flags_differ {
        node.net.set_port_flags(outer, flags.0, flags.1)?;
    }
    if link.spec.uses_vlans() && (joins || !outer.is_up) {
        bridge::set_vlans(node, bridge, outer, &link.spec, &link.spec.vlan_trunk)?;
    }
    guard::protect(node, record, bridge, outer)?;
    if !outer.is_up {
        // A port has no use for IPv6, and would add routes that every later call pays for.
        Sysctl::of(Family::V6, &outer.name, "accept_ra").set_if_writable(false)?;
        Sysctl::of(Family::V6, &outer.name, "disable_ipv6").set_if_writable(true)?;
        node.net.set_up(outer, true)?;
    }
    if outer.is_dormant {
        settle::wake(node, outer)?;
    }
    let mtu = if outer.is_up { wanted_mtu(node, link)? } else { None };
    let lost_mtu = if outer.is_up { drift::lost_mtu(node, mtu, outer)? } else { None };
    if let Some(mtu) = lost_mtu {
        node.net.set_mtu(outer, mtu)?;
    }
    if let Some(mtu) = lost_mtu.or(mtu.filter(|mtu| *mtu == outer.mtu)) {
        bridge::follow_mtu(node, bridge, mtu)?;
    }
    if joins && outer.is_up {
        settle::rejoined_veth(node, record, link, outer)?;
    }
    Ok(flags_differ || !outer.is_up || outer.is_dormant || lost_mtu.is_some())
}

fn configure_inside(sandbox: &Sandbox, inner: &Device, link: &Link) -> Result<()> {
    let (name, dad) = (&inner.name, link.spec.enable_dad);
    if !link.addresses.is_empty() {
        sandbox.net.set_arp_notify(inner)?;
        sandbox.run(|| {
            let v6 = |setting: &str| Sysctl::of(Family::V6, name, setting);
            v6("accept_dad").set_if_writable(dad)?;
            if dad {
                v6("enhanced_dad").set_if_writable(true)?;
            }
            if link.addresses.iter().any(|assigned| assigned.address.is_ipv6()) {
                Sysctl::of(Family::V6, "lo", "disable_ipv6").ensure(false)?;
                v6("disable_ipv6").ensure(false)?;
                v6("keep_addr_on_down").set(true)?;
                v6("ndisc_notify").set_if_writable(true)?;
            }
            Ok(())
        })?;
    }
    for assigned in &link.addresses {
        sandbox.net.add_address(inner, assigned.address, dad)?;
    }
    if inner.is_up {
        restore_prefix_routes(sandbox, inner, link)?;
    } else if !link.spec.leave_down {
        sandbox.net.set_up(inner, true)?;
    }
    Ok(link
        .routes
        .iter()
        .try_for_each(|route| sandbox.net.add_route(inner, route, next_hop(route, &link.addresses)))?)
}

/// A later plugin such as `sbr` moves a subnet's route to another table. When the chain is repeated,
/// both that plugin and the routes here need it in the main table again to reach their gateway.
fn restore_prefix_routes(sandbox: &Sandbox, inner: &Device, link: &Link) -> Result<()> {
    let present = sandbox.net.routes(|route| route.in_main_table && route.device == Some(inner.index))?;
    for address in link.addresses.iter().map(|assigned| assigned.address) {
        let has_subnet = address != address.ip().into();
        if has_subnet && !present.iter().any(|route| route.dst == subnet_of(address)) {
            sandbox.net.add_prefix_route(inner, address)?;
        }
    }
    Ok(())
}
