//! The addresses of interfaces.

use crate::kernel::netlink::{Attributes, array};
use crate::kernel::{Device, Net, Result, Step, unless};
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use std::net::IpAddr;

/// The length of `struct ifaddrmsg`, and the offset of its field `ifa_index`.
const HEADER: usize = 8;
const IFA_INDEX_AT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub device: u32,
    pub network: IpNetwork,
    pub is_link_local: bool,
    /// IPv6 duplicate detection has not passed yet.
    pub is_tentative: bool,
    pub is_duplicate: bool,
}

impl Address {
    fn read(payload: &[u8]) -> Option<Self> {
        let [_, prefix, flags, _] = array(payload, 0)?;
        let attributes = Attributes::after(HEADER, payload);
        let ip = attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))?;
        Some(Self {
            device: u32::from_ne_bytes(array(payload, IFA_INDEX_AT)?),
            network: IpNetwork::new(ip, prefix).ok()?,
            is_link_local: matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()),
            is_tentative: u32::from(flags) & libc::IFA_F_TENTATIVE != 0,
            is_duplicate: u32::from(flags) & libc::IFA_F_DADFAILED != 0,
        })
    }

    pub fn ip(&self) -> IpAddr {
        self.network.ip()
    }
}

pub(super) fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn message(device: &Device, address: IpNetwork) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family_of(address.ip());
    message.header.prefix_len = address.prefix();
    message.header.index = device.index;
    message.attributes = vec![AddressAttribute::Local(address.ip()), AddressAttribute::Address(address.ip())];
    message
}

impl Net {
    /// The addresses of one interface, or of all.
    pub fn addresses(&self, device: Option<&Device>) -> Result<Vec<Address>> {
        let mut request = AddressMessage::default();
        request.header.index = device.map_or(0, |device| device.index);
        let mut addresses = self.dump_addresses(request).step(|| "list the addresses".into())?;
        addresses.retain(|address| device.is_none_or(|device| device.index == address.device));
        Ok(addresses)
    }

    /// The addresses in the namespace that ours knows by the number `namespace`. The number reaches
    /// even a namespace with no path and no process.
    pub fn addresses_in(&self, namespace: i32) -> Result<Vec<Address>> {
        let mut request = AddressMessage::default();
        request.attributes.push(AddressAttribute::TargetNetNsId(namespace));
        let addresses = unless(&[Errno::EINVAL], self.dump_addresses(request));
        Ok(addresses.step(|| "list the addresses of another namespace".into())?.unwrap_or_default())
    }

    fn dump_addresses(&self, request: AddressMessage) -> std::io::Result<Vec<Address>> {
        let mut addresses = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = request.clone();
            request.header.family = family;
            // An interface too small for IPv6, or a kernel without it, has no such addresses.
            let dumped = unless(
                &[Errno::ENODEV, Errno::EOPNOTSUPP],
                self.channel
                    .dump_busy(GetAddress(request), Address::read, |found| (found.device, found.network)),
            )?;
            let of_family = |address: &Address| family_of(address.ip()) == family;
            addresses.extend(dumped.into_iter().flatten().filter(of_family));
        }
        Ok(addresses)
    }

    /// Succeeds too if the interface has the address already.
    pub fn add_address(&self, device: &Device, address: IpNetwork, detect_duplicates: bool) -> Result<()> {
        let mut request = message(device, address);
        match address {
            IpNetwork::V4(v4) if v4.prefix() < 31 => {
                request.attributes.push(AddressAttribute::Broadcast(v4.broadcast()))
            }
            IpNetwork::V6(_) if !detect_duplicates => request.header.flags = AddressHeaderFlags::Nodad,
            _ => {}
        }
        let added =
            unless(&[Errno::EEXIST], self.channel.change(NewAddress(request), NLM_F_CREATE | NLM_F_EXCL));
        added.map(drop).step(|| format!("add the address {address} to {}", device.name))
    }

    pub fn remove_address(&self, device: &Device, address: IpNetwork) -> Result<()> {
        let removed = self.channel.change(DelAddress(message(device, address)), 0);
        let removed = unless(&[Errno::EADDRNOTAVAIL, Errno::ENODEV], removed);
        removed.map(drop).step(|| format!("remove the address {address} from {}", device.name))
    }
}
