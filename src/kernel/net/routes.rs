//! Routes.

use super::addresses::family_of;
use crate::kernel::netlink::{Attributes, array};
use crate::kernel::{Device, Net, Result, Step, unless};
use crate::model::{Family, Route};
use ipnetwork::IpNetwork;
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Addresses reserved for documentation, which only a route to everywhere covers.
const FAR_AWAY_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 213);
const FAR_AWAY_V6: Ipv6Addr = Ipv6Addr::new(0x3fff, 0xfff, 0, 0, 0, 0, 0, 1);

/// A route as the kernel has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Installed {
    pub dst: IpNetwork,
    /// The index of the outgoing interface. Of several next hops, the first counts.
    pub device: Option<u32>,
    pub in_main_table: bool,
    pub is_local: bool,
    pub is_unicast: bool,
    /// It comes from a router advertisement.
    pub is_advertised: bool,
    pub priority: u32,
    pub mtu: Option<u32>,
}

impl Installed {
    fn read(payload: &[u8]) -> Option<Self> {
        const RTAX_MTU: u16 = 2;
        /// The length of `struct rtmsg`.
        const HEADER: usize = 12;
        /// The offset of the interface's index in `struct rtnexthop`.
        const RTNH_IFINDEX_AT: usize = 4;
        let [family, prefix, _, _, table, protocol, _, kind] = array(payload, 0)?;
        let family = match i32::from(family) {
            libc::AF_INET => Family::V4,
            libc::AF_INET6 => Family::V6,
            _ => return None,
        };
        let attributes = Attributes::after(HEADER, payload);
        let first_hop =
            || array(attributes.bytes(libc::RTA_MULTIPATH)?, RTNH_IFINDEX_AT).map(u32::from_ne_bytes);
        Some(Self {
            dst: IpNetwork::new(attributes.ip(libc::RTA_DST).unwrap_or(family.unspecified()), prefix).ok()?,
            device: attributes.number(libc::RTA_OIF).or_else(first_hop),
            in_main_table: table == libc::RT_TABLE_MAIN,
            is_local: kind == libc::RTN_LOCAL,
            is_unicast: kind == libc::RTN_UNICAST,
            is_advertised: RouteProtocol::from(protocol) == RouteProtocol::Ra,
            priority: attributes.number(libc::RTA_PRIORITY).unwrap_or(0),
            mtu: attributes.nested(libc::RTA_METRICS).number(RTAX_MTU),
        })
    }
}

pub(super) fn towards(dst: IpNetwork) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family_of(dst.ip());
    message.header.destination_prefix_length = dst.prefix();
    message.attributes.push(RouteAttribute::Destination(dst.network().into()));
    message
}

impl Net {
    /// The routes of every table for which `keep` is true.
    pub fn routes(&self, keep: impl Fn(&Installed) -> bool) -> Result<Vec<Installed>> {
        let read = |payload: &[u8]| Installed::read(payload).filter(&keep);
        self.channel
            .dump_busy(GetRoute(RouteMessage::default()), read, |route| *route)
            .step(|| "list the routes".into())
    }

    /// The route that a packet to `address` would take. No packet is sent.
    pub fn route_to(&self, address: IpAddr) -> Result<Option<Installed>> {
        let no_route = [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EACCES, Errno::EINVAL];
        let reply = unless(&no_route, self.channel.get(GetRoute(towards(address.into()))));
        Ok(reply
            .step(|| format!("look up the route to {address}"))?
            .and_then(|reply| Installed::read(&reply)))
    }

    /// The route of traffic to the internet. Asking the kernel covers policy routing, and the two
    /// halves that VPN clients put in front of the default route.
    pub fn uplink(&self, family: Family) -> Result<Option<Installed>> {
        let far_away = family.pick(FAR_AWAY_V4.into(), FAR_AWAY_V6.into());
        if let Some(route) = self.route_to(far_away)?.filter(|route| route.is_unicast) {
            return Ok(Some(route));
        }
        // A router may drop the addresses that are reserved for documentation.
        let is_default = |route: &Installed| route.dst.prefix() == 0 && Family::of(route.dst.ip()) == family;
        let defaults = self.routes(|route| is_default(route) && route.in_main_table && route.is_unicast)?;
        Ok(defaults.into_iter().min_by_key(|route| route.priority))
    }

    /// The MTU of the [uplink](Self::uplink). If the two families differ, the smaller counts.
    pub fn uplink_mtu(&self) -> Result<Option<u32>> {
        let mut mtus = Vec::new();
        for family in Family::BOTH {
            let Some(route) = self.uplink(family)? else { continue };
            let device = route.device.map(|index| self.device_at(index)).transpose()?.flatten();
            mtus.extend(route.mtu.into_iter().chain(device.map(|device| device.mtu)));
        }
        Ok(mtus.into_iter().min())
    }

    /// Succeeds too if the same route is there. It goes ahead of an IPv4 route to the same place,
    /// as with the reference plugins.
    pub fn add_route(&self, device: &Device, route: &Route, gateway: Option<IpAddr>) -> Result<()> {
        let mut message = towards(route.dst);
        message.header.table = libc::RT_TABLE_MAIN;
        message.header.protocol = RouteProtocol::Boot;
        message.header.kind = RouteType::Unicast;
        message.header.scope = route.scope.unwrap_or(0).into();
        let metrics: Vec<RouteMetric> = route
            .mtu
            .map(RouteMetric::Mtu)
            .into_iter()
            .chain(route.advmss.map(RouteMetric::Advmss))
            .collect();
        message.attributes.extend(
            [
                Some(RouteAttribute::Oif(device.index)),
                gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())),
                route.priority.map(RouteAttribute::Priority),
                route.table.filter(|table| *table != 0).map(RouteAttribute::Table),
                (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
            ]
            .into_iter()
            .flatten(),
        );
        let added = unless(&[Errno::EEXIST], self.channel.change(NewRoute(message), NLM_F_CREATE));
        let via = gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        added.map(drop).step(|| format!("add the route to {}{via} on {}", route.dst, device.name))
    }

    /// Adds the route to the address's own subnet, as the kernel does when it gets the address.
    pub fn add_prefix_route(&self, device: &Device, address: IpNetwork) -> Result<()> {
        const IP6_RT_PRIO_ADDRCONF: u32 = 256;
        let mut message = towards(address);
        message.header.table = libc::RT_TABLE_MAIN;
        message.header.protocol = RouteProtocol::Kernel;
        message.header.kind = RouteType::Unicast;
        message.header.scope = RouteScope::Link;
        message.attributes.push(RouteAttribute::Oif(device.index));
        message.attributes.push(match address.ip() {
            source @ IpAddr::V4(_) => RouteAttribute::PrefSource(source.into()),
            IpAddr::V6(_) => RouteAttribute::Priority(IP6_RT_PRIO_ADDRCONF),
        });
        let added = self.channel.change(NewRoute(message), NLM_F_CREATE | NLM_F_APPEND);
        unless(&[Errno::EEXIST], added).map(drop).step(|| format!("add the route to the subnet of {address}"))
    }
}
