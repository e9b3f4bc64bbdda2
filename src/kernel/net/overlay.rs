//! What joins the nodes of a cluster pool: routes, a VXLAN device and its permanent neighbours.

use super::addresses::family_of;
use super::routes::towards;
use crate::kernel::netlink::{Attributes, array, ip};
use crate::kernel::{Device, Net, Result, Step, unless};
use crate::model::Mac;
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{
    DelNeighbour, DelRoute, GetNeighbour, GetRoute, NewLink, NewNeighbour, NewRoute,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::LinkVxlan;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use std::net::IpAddr;

/// Marks the routes as allocnet's. `linux/rtnetlink.h` gives this number to no routing daemon.
const RTPROT_ALLOCNET: u8 = 161;
/// The metric. It ranks behind the kernel's own route to a bridge's subnet, in both families.
const PRIORITY: u32 = 512;
const RTA_VIA: u16 = 18;
/// The lengths of `struct rtmsg` and `struct ndmsg`.
const HEADER: usize = 12;
/// The offsets of two fields of `struct ndmsg`.
const NDM_IFINDEX_AT: usize = 4;
const NDM_STATE_AT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolRoute {
    pub dst: IpNetwork,
    /// The interface's index and the gateway. Without them the destination is unreachable.
    pub via: Option<(u32, IpAddr)>,
    pub source: Option<IpAddr>,
}

impl PoolRoute {
    fn read(payload: &[u8]) -> Option<Self> {
        let [_, prefix, _, _, table, protocol] = array(payload, 0)?;
        if (table, protocol) != (libc::RT_TABLE_MAIN, RTPROT_ALLOCNET) {
            return None;
        }
        let attributes = Attributes::after(HEADER, payload);
        // `struct rtvia` starts with two bytes for the family.
        let gateway = attributes.ip(libc::RTA_GATEWAY).or_else(|| ip(attributes.bytes(RTA_VIA)?.get(2..)?));
        Some(Self {
            dst: IpNetwork::new(attributes.ip(libc::RTA_DST)?, prefix).ok()?,
            via: attributes.number(libc::RTA_OIF).zip(gateway),
            source: attributes.ip(libc::RTA_PREFSRC),
        })
    }

    fn message(&self) -> RouteMessage {
        let mut message = towards(self.dst);
        message.header.table = libc::RT_TABLE_MAIN;
        message.header.protocol = RTPROT_ALLOCNET.into();
        message.header.kind = if self.via.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
        message.attributes.push(RouteAttribute::Priority(PRIORITY));
        message
    }
}

/// A permanent entry of a VXLAN device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    /// The entry is in the forwarding database, and gives a MAC's remote host. Otherwise it is in the
    /// neighbour table, and gives a next hop's MAC.
    pub is_forwarding: bool,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

impl Neighbour {
    fn message(&self, device: &Device) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.ifindex = device.index;
        message.header.state = NeighbourState::Permanent;
        message.header.family = family_of(self.address);
        if self.is_forwarding {
            (message.header.family, message.header.flags) = (AddressFamily::Bridge, NeighbourFlags::Own);
        }
        let address = match self.address {
            IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
            IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
        };
        message.attributes = vec![
            NeighbourAttribute::Destination(address),
            NeighbourAttribute::LinkLayerAddress(self.mac.into()),
        ];
        message
    }
}

impl Net {
    /// The routes of all pools.
    pub fn pool_routes(&self) -> Result<Vec<PoolRoute>> {
        let routes =
            self.channel.dump_busy(GetRoute(RouteMessage::default()), PoolRoute::read, |route| *route);
        routes.step(|| "list the routes".into())
    }

    /// Whether a packet to `address` would leave by a pool's route.
    pub fn has_pool_route(&self, address: IpAddr) -> bool {
        let mut request = towards(address.into());
        request.header.flags = RouteFlags::FibMatch;
        self.channel.get(GetRoute(request)).is_ok_and(|reply| PoolRoute::read(&reply).is_some())
    }

    /// Replaces an earlier route to the same place in one step.
    pub fn set_pool_route(&self, route: &PoolRoute) -> Result<()> {
        let mut message = route.message();
        if let Some((device, gateway)) = route.via {
            message.header.flags = RouteFlags::Onlink;
            message.attributes.push(RouteAttribute::Oif(device));
            message.attributes.push(match gateway {
                IpAddr::V6(v6) if route.dst.is_ipv4() => RouteAttribute::Via(RouteVia::Inet6(v6)),
                _ => RouteAttribute::Gateway(gateway.into()),
            });
        }
        message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
        let set = self.channel.change(NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE);
        set.step(|| format!("set the route to {}", route.dst))
    }

    pub fn remove_pool_route(&self, route: &PoolRoute) -> Result<()> {
        let removed = unless(&[Errno::ESRCH], self.channel.change(DelRoute(route.message()), 0));
        removed.map(drop).step(|| format!("remove the route to {}", route.dst))
    }

    /// The device learns nothing from packets, and is down.
    pub fn create_vxlan(&self, name: &str, vni: u32, port: u16, local: IpAddr, mac: Mac) -> Result<()> {
        let vxlan = LinkVxlan::new(name, vni).port(port).learning(false).address(mac.0.into());
        let vxlan = match local {
            IpAddr::V4(v4) => vxlan.local(v4),
            IpAddr::V6(v6) => vxlan.local6(v6),
        };
        let created = self.channel.change(NewLink(vxlan.build()), NLM_F_CREATE | NLM_F_EXCL);
        created.step(|| format!("create the VXLAN device {name}"))
    }

    pub fn neighbours(&self, device: &Device) -> Result<Vec<Neighbour>> {
        let read = |payload: &[u8]| {
            let index = u32::from_ne_bytes(array(payload, NDM_IFINDEX_AT)?);
            let state = u16::from_ne_bytes(array(payload, NDM_STATE_AT)?);
            let attributes = Attributes::after(HEADER, payload);
            let neighbour = Neighbour {
                is_forwarding: i32::from(*payload.first()?) == libc::AF_BRIDGE,
                address: attributes.ip(libc::NDA_DST)?,
                mac: attributes.array(libc::NDA_LLADDR)?,
            };
            (index == device.index && state & libc::NUD_PERMANENT != 0).then_some(neighbour)
        };
        let mut neighbours = Vec::new();
        for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
            let mut request = NeighbourMessage::default();
            request.header.family = family;
            let dumped = self.channel.dump_busy(GetNeighbour(request), read, |neighbour| *neighbour);
            neighbours.extend(dumped.step(|| format!("list the neighbours of {}", device.name))?);
        }
        Ok(neighbours)
    }

    pub fn set_neighbour(&self, device: &Device, neighbour: &Neighbour) -> Result<()> {
        let set = self.channel.change(NewNeighbour(neighbour.message(device)), NLM_F_CREATE | NLM_F_REPLACE);
        set.step(|| format!("set the neighbour {} of {}", neighbour.address, device.name))
    }

    pub fn remove_neighbour(&self, device: &Device, neighbour: &Neighbour) -> Result<()> {
        let removed =
            unless(&[Errno::ENOENT], self.channel.change(DelNeighbour(neighbour.message(device)), 0));
        removed.map(drop).step(|| format!("remove the neighbour {} of {}", neighbour.address, device.name))
    }
}
