//! The bridge, which all of its attachments share. A bridge that the host made keeps its own settings.

use crate::kernel::sysctl::Sysctl;
use crate::kernel::{Device, Veth};
use crate::model::{Family, Key, LinkSpec, Mac};
use crate::ops::{Error, Node, Result};
use nix::errno::Errno;
use sha2::{Digest, Sha256};
use std::ops::RangeInclusive;

/// The MTU of a new veth, and of a bridge without ports, unless one was set.
pub(super) const ETH_DATA_LEN: u32 = 1500;
const ETH_MAX_MTU: u32 = 65535;

/// An address that differs by boot and host, so that hosts on one segment never share it.
pub fn mac(node: &Node, key: &Key, purpose: &str) -> Mac {
    Mac::from_digest(key.digest(&format!("{purpose} {} {}", node.boot, node.host.net_cookie)))
}

/// The same for a port. A bridge whose MAC was never set takes the lowest of its ports', so this is high.
pub fn port_mac(node: &Node, key: &Key, purpose: &str) -> Mac {
    let Mac([_, b, c, d, e, f]) = mac(node, key, purpose);
    Mac([0xfe, b, c, d, e, f])
}

/// The MAC that allocnet creates a bridge with. It marks the bridge as allocnet's from its first
/// moment, and a bridge that is made again has the MAC that the sandboxes still know.
fn own_mac(node: &Node, name: &str) -> Mac {
    Mac::from_digest(Sha256::digest(format!("bridge {name} {} {}", node.boot, node.host.net_cookie)).into())
}

/// Whether allocnet made the bridge.
pub fn is_own(node: &Node, bridge: &Device) -> bool {
    bridge.mac == own_mac(node, &bridge.name)
}

/// The bridge, made and raised if need be.
pub fn ensure(node: &Node, spec: &LinkSpec, mtu: Option<u32>) -> Result<Device> {
    let name = &spec.bridge;
    let bridge = match node.net.device(name)? {
        Some(bridge) => bridge,
        None => {
            node.net.create_bridge(name, own_mac(node, name), mtu, spec.uses_vlans())?;
            node.net.existing(name)?
        }
    };
    if bridge.kind != "bridge" {
        return Err(Error::InTheWay(format!(
            "{name} already exists but is not a bridge; choose another name in the key `bridge`"
        )));
    }
    if bridge.accepts_ra && is_own(node, &bridge) {
        Sysctl::of(Family::V6, name, "accept_ra").set_if_writable(false)?;
    }
    if spec.promiscuous && !bridge.is_promiscuous {
        node.net.set_promiscuous(&bridge)?;
    }
    match bridge.is_up {
        true => {}
        false if is_own(node, &bridge) => raise_without_delay(node, &bridge)?,
        false => node.net.set_up(&bridge, true)?,
    }
    Ok(bridge)
}

/// While its link-local address is tentative, the host sends no neighbour solicitation from it.
pub fn raise_without_delay(node: &Node, device: &Device) -> Result<()> {
    Sysctl::of(Family::V6, &device.name, "accept_dad").set_if_writable(false)?;
    Ok(node.net.set_up(device, true)?)
}

pub fn create_port(node: &Node, bridge: &Device, veth: &Veth) -> Result<Device> {
    admit(node, bridge, veth.mac, veth.mtu.unwrap_or(ETH_DATA_LEN), || match node.net.create_veth(veth) {
        Err(error) if error.is(Errno::EXFULL) => Err(Error::BridgeFull(bridge.name.clone())),
        created => Ok(created?),
    })?;
    Ok(node.net.existing(veth.name)?)
}

/// Makes an existing interface a port.
pub fn join(node: &Node, bridge: &Device, port: &Device) -> Result<()> {
    admit(node, bridge, port.mac, port.mtu, || Ok(node.net.set_bridge(port, bridge)?))
}

/// Runs `add_port`. Left to itself, the kernel gives a bridge the MAC and the MTU of such a port.
fn admit(node: &Node, bridge: &Device, mac: Mac, mtu: u32, add_port: impl Fn() -> Result<()>) -> Result<()> {
    if is_own(node, bridge) {
        return add_port();
    }
    if would_lose_mtu(node, bridge, mtu)? {
        // The kernel stops adjusting an MTU once somebody has changed it, but ignores the same value.
        node.net.set_mtu(bridge, if bridge.mtu < ETH_MAX_MTU { bridge.mtu + 1 } else { bridge.mtu - 1 })?;
        node.net.set_mtu(bridge, bridge.mtu)?;
    }
    add_port()?;
    if node.net.existing(&bridge.name)?.mac == mac {
        // A bridge whose last port has left has no MAC to keep.
        let fresh = || own_mac(node, &format!("{} of the host", bridge.name));
        node.net.set_mac(bridge, if bridge.mac == Mac::default() { fresh() } else { bridge.mac })?;
    }
    Ok(())
}

/// Whether the coming or going of a port would change an MTU that is the host's choice.
fn would_lose_mtu(node: &Node, bridge: &Device, port_mtu: u32) -> Result<bool> {
    // The reference plugin turns `accept_ra` off, so most calls on a switched node end here.
    if port_mtu == bridge.mtu && (port_mtu == ETH_DATA_LEN || !bridge.accepts_ra) {
        return Ok(false);
    }
    let ports = node.net.devices(Some(bridge.index))?;
    let has_gateway = || Ok::<_, Error>(node.net.addresses(Some(bridge))?.iter().any(|a| !a.is_link_local));
    // A bridge that the reference plugin made is for sandboxes alone, and should follow their MTU.
    if !bridge.accepts_ra && ports.iter().all(|port| port.name.starts_with("veth")) && has_gateway()? {
        return Ok(false);
    }
    // An MTU that differs from the smallest port's is fixed already.
    let smallest = ports.iter().map(|port| port.mtu).min();
    Ok(smallest.is_none_or(|smallest| smallest == bridge.mtu && port_mtu < smallest))
}

pub fn set_vlans(
    node: &Node,
    bridge: &Device,
    port: &Device,
    spec: &LinkSpec,
    tagged: &[RangeInclusive<u16>],
) -> Result<()> {
    let (native, default) = (spec.vlan.unwrap_or(1), bridge.default_vlan.unwrap_or(1));
    node.net.add_vlans(port, native, tagged)?;
    if !spec.preserve_default_vlan
        && default != 0
        && default != native
        && !tagged.iter().any(|range| range.contains(&default))
    {
        node.net.remove_vlan(port, default)?;
    }
    Ok(())
}

/// A bridge that allocnet made follows the configured MTU, but never rises above a port that could
/// not take such frames.
pub fn follow_mtu(node: &Node, bridge: &Device, mtu: u32) -> Result<()> {
    if !is_own(node, bridge) {
        return Ok(());
    }
    if bridge.mtu > mtu
        || (bridge.mtu < mtu && node.net.devices(Some(bridge.index))?.iter().all(|port| port.mtu >= mtu))
    {
        node.net.set_mtu(bridge, mtu)?;
    }
    Ok(())
}
