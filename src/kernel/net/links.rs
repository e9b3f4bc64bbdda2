//! Bridges, veths and their settings.

use crate::kernel::netlink::{Attributes, array, attribute, c_string, nested};
use crate::kernel::{Net, Result, Sandbox, Step, unless};
use crate::model::{Mac, merge_ranges};
use netlink_packet_route::RouteNetlinkMessage::{self, DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    BridgeVlanInfoFlags, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkExtentMask, LinkMessage, LinkMode,
    State,
};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::{LinkBridge, LinkBridgePort, LinkBridgeVlan, LinkMessageBuilder, LinkUnspec, LinkVeth};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;

/// The length of `struct ifinfomsg`, and the offsets of its fields `ifi_index` and `ifi_flags`.
const HEADER: usize = 16;
const IFI_INDEX_AT: usize = 4;
const IFI_FLAGS_AT: usize = 8;
const LOOPBACK_IFINDEX: u32 = 1;
const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const IPV4_DEVCONF_FORWARDING: usize = 1;
const IPV4_DEVCONF_ARP_NOTIFY: u16 = 22;
const IPV4_DEVCONF_ROUTE_LOCALNET: usize = 26;
const IF_LINK_MODE_DORMANT: u8 = 1;
const DEVCONF_FORWARDING: usize = 0;
const DEVCONF_ACCEPT_RA: usize = 3;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_ISOLATED: u16 = 33;
const IFLA_BRPORT_GROUP_FWD_MASK: u16 = 31;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_BR_NF_CALL_IP6TABLES: u16 = 37;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BR_VLAN_DEFAULT_PVID: u16 = 39;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub kind: String,
    pub alias: Option<String>,
    pub mac: Mac,
    pub mtu: u32,
    pub is_up: bool,
    /// It has carrier, and the kernel has acted on the carrier.
    pub is_running: bool,
    /// It does not count as running until [`Net::wake`], so a bridge passes none of its frames.
    pub is_dormant: bool,
    pub is_promiscuous: bool,
    pub bridge: Option<u32>,
    pub hairpin: bool,
    pub isolated: bool,
    /// A bridge port's `group_fwd_mask`.
    pub forwarded_groups: u16,
    /// A bridge's own switches for br_netfilter are on, in both families.
    pub calls_netfilter: bool,
    /// The index of a veth's other end, and the number of the namespace that it is in.
    pub peer: Option<u32>,
    pub peer_namespace: Option<i32>,
    /// A bridge's default VLAN, if it filters VLANs.
    pub default_vlan: Option<u16>,
    /// This field and the next three are the interface's sysctls. They come over netlink, since
    /// reading them in /proc gets slower with every namespace on the host.
    pub accepts_ra: bool,
    pub forwards_ipv4: bool,
    pub forwards_ipv6: bool,
    pub routes_localnet: bool,
}

impl Device {
    fn read(payload: &[u8]) -> Option<Self> {
        let flags = i32::from_ne_bytes(array(payload, IFI_FLAGS_AT)?);
        let has = |flag: i32| flags & flag == flag;
        let [name, alias, mac, mtu, mode, bridge, peer, peer_namespace, info, families] =
            Attributes::after(HEADER, payload).pick([
                libc::IFLA_IFNAME,
                libc::IFLA_IFALIAS,
                libc::IFLA_ADDRESS,
                libc::IFLA_MTU,
                libc::IFLA_LINKMODE,
                libc::IFLA_MASTER,
                libc::IFLA_LINK,
                libc::IFLA_LINK_NETNSID,
                libc::IFLA_LINKINFO,
                libc::IFLA_AF_SPEC,
            ]);
        let text = |value: &[u8]| (!value.is_empty()).then(|| c_string(value));
        let number = |value: &[u8]| array(value, 0).map(u32::from_ne_bytes);
        let (info, families) = (Attributes(info), Attributes(families));
        let data = info.nested(libc::IFLA_INFO_DATA);
        let [hairpin, isolated, groups] = info.nested(libc::IFLA_INFO_SLAVE_DATA).pick([
            IFLA_BRPORT_MODE,
            IFLA_BRPORT_ISOLATED,
            IFLA_BRPORT_GROUP_FWD_MASK,
        ]);
        let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
        let filters_vlans = kind == "bridge" && data.array(IFLA_BR_VLAN_FILTERING) == Some([1]);
        let setting = |family: i32, list: u16, position: usize| {
            let values = families.nested(family as u16).bytes(list);
            values.and_then(|values| array(values, 4 * position)).is_some_and(|value| value != [0; 4])
        };
        Some(Self {
            accepts_ra: setting(libc::AF_INET6, IFLA_INET6_CONF, DEVCONF_ACCEPT_RA),
            forwards_ipv4: setting(libc::AF_INET, IFLA_INET_CONF, IPV4_DEVCONF_FORWARDING - 1),
            forwards_ipv6: setting(libc::AF_INET6, IFLA_INET6_CONF, DEVCONF_FORWARDING),
            routes_localnet: setting(libc::AF_INET, IFLA_INET_CONF, IPV4_DEVCONF_ROUTE_LOCALNET - 1),
            index: u32::from_ne_bytes(array(payload, IFI_INDEX_AT)?),
            name: text(name)?,
            alias: text(alias),
            mac: Mac(array(mac, 0).unwrap_or_default()),
            mtu: number(mtu)?,
            is_up: has(libc::IFF_UP),
            is_running: has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
            is_dormant: mode == [IF_LINK_MODE_DORMANT],
            is_promiscuous: has(libc::IFF_PROMISC),
            bridge: number(bridge),
            hairpin: hairpin == [1],
            isolated: isolated == [1],
            forwarded_groups: array(groups, 0).map_or(0, u16::from_ne_bytes),
            calls_netfilter: kind == "bridge"
                && data.pick([IFLA_BR_NF_CALL_IPTABLES, IFLA_BR_NF_CALL_IP6TABLES]) == [[1]; 2],
            peer: number(peer),
            peer_namespace: array(peer_namespace, 0).map(i32::from_ne_bytes),
            default_vlan: data
                .array(IFLA_BR_VLAN_DEFAULT_PVID)
                .map(u16::from_ne_bytes)
                .filter(|_| filters_vlans),
            kind,
        })
    }
}

/// A veth pair to create, with both ends down.
#[derive(Debug)]
pub struct Veth<'a> {
    pub name: &'a str,
    pub mac: Mac,
    pub bridge: u32,
    pub mtu: Option<u32>,
    /// See [`Device::is_dormant`].
    pub dormant: bool,
    pub peer_name: &'a str,
    pub peer_mac: Mac,
    pub peer_sandbox: Option<&'a Sandbox>,
}

fn query(index: u32, filter: Option<LinkAttribute>) -> RouteNetlinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    message.attributes.extend(filter);
    GetLink(message)
}

impl Net {
    fn find(
        &self,
        request: RouteNetlinkMessage,
        describe: impl FnOnce() -> String,
    ) -> Result<Option<Device>> {
        let reply = unless(&[Errno::ENODEV], self.channel.get(request)).step(describe)?;
        Ok(reply.and_then(|reply| Device::read(&reply)))
    }

    pub fn device(&self, name: &str) -> Result<Option<Device>> {
        self.find(query(0, Some(LinkAttribute::IfName(name.into()))), || {
            format!("look up the interface {name}")
        })
    }

    pub fn device_at(&self, index: u32) -> Result<Option<Device>> {
        self.find(query(index, None), || format!("look up interface number {index}"))
    }

    /// Like [`Self::device`], for an interface that must exist.
    pub fn existing(&self, name: &str) -> Result<Device> {
        self.device(name)?.ok_or(Errno::ENODEV).step(|| format!("find the interface {name}"))
    }

    /// Every interface, or the ports of one bridge.
    pub fn devices(&self, bridge: Option<u32>) -> Result<Vec<Device>> {
        let request = query(0, bridge.map(LinkAttribute::Controller));
        self.channel
            .dump_busy(request, Device::read, |device| device.index)
            .step(|| "list the interfaces".into())
    }

    /// A veth's other end, if that is in another namespace.
    pub fn far_end(&self, veth: &Device) -> Result<Option<Device>> {
        let Some((index, namespace)) = veth.peer.zip(veth.peer_namespace) else { return Ok(None) };
        let request = query(index, Some(LinkAttribute::IfNetnsId(namespace)));
        match self.find(request, || format!("look up the other end of {}", veth.name)) {
            // The namespace is dying.
            Err(error) if error.is(Errno::EINVAL) => Ok(None),
            found => found,
        }
    }

    /// Whether the namespace of `device`'s other end has lost its last user. The kernel removes
    /// the veth some time after that.
    pub fn peer_is_dying(&self, device: &Device) -> bool {
        let Some(namespace) = device.peer_namespace else { return false };
        let loopback_there = query(LOOPBACK_IFINDEX, Some(LinkAttribute::IfNetnsId(namespace)));
        self.channel.get(loopback_there).is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    /// Succeeds too if somebody else has just created the bridge.
    pub fn create_bridge(&self, name: &str, mac: Mac, mtu: Option<u32>, vlans: bool) -> Result<()> {
        // With a MAC of its own, a bridge does not take on the MAC of a port which later leaves.
        let mut bridge = LinkBridge::new(name).down().address(mac.0.into());
        if let Some(mtu) = mtu {
            bridge = bridge.mtu(mtu);
        }
        if vlans {
            bridge = bridge.vlan_filtering(true);
        }
        let created = self.channel.change(NewLink(bridge.build()), NLM_F_CREATE | NLM_F_EXCL);
        let filtering = if vlans { " with VLAN filtering" } else { "" };
        unless(&[Errno::EEXIST], created).map(drop).step(|| format!("create the bridge {name}{filtering}"))
    }

    /// One message makes both ends in their places; moving an end later would wait for RCU.
    pub fn create_veth(&self, veth: &Veth) -> Result<()> {
        let common = |mac: Mac| {
            let queues = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
            // An explicit MAC keeps udev from replacing it.
            queues
                .into_iter()
                .chain([LinkAttribute::Address(mac.0.into())])
                .chain(veth.mtu.map(LinkAttribute::Mtu))
        };
        let mut peer = LinkUnspec::new_with_name(veth.peer_name).build();
        peer.attributes.extend(common(veth.peer_mac));
        peer.attributes
            .extend(veth.peer_sandbox.map(|sandbox| LinkAttribute::NetNsFd(sandbox.file.as_raw_fd())));
        let mut message = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(InfoKind::Veth)
            .name(veth.name)
            .controller(veth.bridge)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer)))
            .build();
        message.attributes.extend(common(veth.mac));
        message.attributes.extend(veth.dormant.then_some(LinkAttribute::Mode(LinkMode::Dormant)));
        self.channel
            .change(NewLink(message), NLM_F_CREATE | NLM_F_EXCL)
            .step(|| format!("create the veth {}", veth.name))
    }

    pub fn delete(&self, device: &Device) -> Result<()> {
        let deleted = self.channel.change(DelLink(LinkUnspec::new_with_index(device.index).build()), 0);
        unless(&[Errno::ENODEV], deleted).map(drop).step(|| format!("delete the interface {}", device.name))
    }

    fn set(
        &self,
        device: &Device,
        what: &str,
        edit: impl FnOnce(LinkMessageBuilder<LinkUnspec>) -> LinkMessageBuilder<LinkUnspec>,
    ) -> Result<()> {
        let message = edit(LinkUnspec::new_with_index(device.index)).build();
        self.channel.change(SetLink(message), 0).step(|| format!("set {what} of {}", device.name))
    }

    pub fn set_up(&self, device: &Device, up: bool) -> Result<()> {
        self.set(device, "the state", |link| if up { link.up() } else { link.down() })
    }

    /// Ends the state that [`Device::is_dormant`] describes.
    pub fn wake(&self, device: &Device) -> Result<()> {
        self.set(device, "the link mode", |link| {
            link.append_extra_attribute(LinkAttribute::OperState(State::Up))
                .append_extra_attribute(LinkAttribute::Mode(LinkMode::Default))
        })
    }

    pub fn set_mac(&self, device: &Device, mac: Mac) -> Result<()> {
        self.set(device, "the MAC address", |link| link.address(mac.0.into()))
    }

    /// Makes the kernel act as after a change of the MAC. Setting the MAC itself would keep a
    /// bridge from following its ports' MACs from then on.
    pub fn notify_of_mac(&self, device: &Device) -> Result<()> {
        let unchanged = LinkAttribute::Broadcast(vec![0xff; 6]);
        self.set(device, "the broadcast address", |link| link.append_extra_attribute(unchanged))
    }

    pub fn set_mtu(&self, device: &Device, mtu: u32) -> Result<()> {
        self.set(device, "the MTU", |link| link.mtu(mtu))
    }

    pub fn set_alias(&self, device: &Device, alias: &str) -> Result<()> {
        self.set(device, "the alias", |link| link.alias(alias))
    }

    pub fn set_bridge(&self, device: &Device, bridge: &Device) -> Result<()> {
        self.set(device, "the bridge", |link| link.controller(bridge.index))
    }

    pub fn set_promiscuous(&self, device: &Device) -> Result<()> {
        self.set(device, "promiscuous mode", |link| link.promiscuous(true))
    }

    /// Makes the interface announce its IPv4 addresses whenever its MAC is set.
    pub fn set_arp_notify(&self, device: &Device) -> Result<()> {
        let settings = nested(IFLA_INET_CONF, &[attribute(IPV4_DEVCONF_ARP_NOTIFY, 1u32.to_ne_bytes())]);
        let by_family = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET as u16, &[settings])]);
        self.set(device, "arp_notify", |link| link.append_extra_attribute(LinkAttribute::Other(by_family)))
    }

    pub fn set_port_flags(&self, port: &Device, hairpin: bool, isolated: bool) -> Result<()> {
        let message = LinkBridgePort::new(port.index).hairpin(hairpin).isolated(isolated).build();
        self.channel
            .change(NewLink(message), 0)
            .step(|| format!("set hairpin mode and isolation of {}", port.name))
    }

    /// Adds tagged VLANs to a port, and makes `native` its untagged one.
    pub fn add_vlans(&self, port: &Device, native: u16, tagged: &[RangeInclusive<u16>]) -> Result<()> {
        let none = BridgeVlanInfoFlags::empty();
        let mut vlans = LinkBridgeVlan::new(port.index);
        // Ranges that overlap could otherwise outgrow the one attribute that holds them all.
        for range in merge_ranges(tagged.iter().cloned()) {
            vlans = match (*range.start(), *range.end()) {
                (low, high) if low == high => vlans.vlan(low, none),
                (low, high) => vlans.vlan_range_start(low, none).vlan_range_end(high, none),
            };
        }
        let message = vlans.vlan(native, BridgeVlanInfoFlags::Pvid | BridgeVlanInfoFlags::Untagged).build();
        self.channel.change(SetLink(message), 0).step(|| format!("set the VLANs of {}", port.name))
    }

    pub fn remove_vlan(&self, port: &Device, vlan: u16) -> Result<()> {
        let message = LinkBridgeVlan::new(port.index).vlan(vlan, BridgeVlanInfoFlags::empty()).build();
        let removed = unless(&[Errno::ENOENT], self.channel.change(DelLink(message), 0));
        removed.map(drop).step(|| format!("remove VLAN {vlan} from {}", port.name))
    }
}
