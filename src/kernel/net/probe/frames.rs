//! The Ethernet frames of a probe: ARP for IPv4, and neighbour discovery for IPv6.

use crate::kernel::net::echo::checksum;
use crate::kernel::netlink::array;
use crate::model::Mac;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const ETHERTYPE_AT: usize = 12;
pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const NEXT_HEADER_AT: usize = 20;
pub const ICMPV6: u8 = 58;
pub const ICMP_TYPE_AT: usize = 54;
pub const SOLICITATION: u8 = 135;
pub const ADVERTISEMENT: u8 = 136;

const SOURCE_MAC_AT: usize = 6;
const PAYLOAD_AT: usize = 14;
/// Ethernet, IPv4, and the lengths of their addresses.
const ARP_HEADER: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_SENDER_AT: usize = 28;
const IPV6_SOURCE_AT: usize = 22;
const TARGET_AT: usize = 62;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

fn arp_request(mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    const REQUEST: [u8; 2] = [0, 1];
    let ethernet = [&[0xff; 6][..], &mac.0, &ARP.to_be_bytes()].concat();
    [&ethernet[..], &ARP_HEADER, &REQUEST, &mac.0, &sender.octets(), &[0; 6], &target.octets()].concat()
}

/// A solicitation or an advertisement to a multicast `group`, with `mac` in its one option.
/// Its source is the link-local address of `mac`, so no neighbour learns anything false from it.
fn discovery(kind: u8, mac: Mac, group: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    const OVERRIDE: u8 = 0x20;
    const ND_OPT_SOURCE_LINKADDR: u8 = 1;
    const ND_OPT_TARGET_LINKADDR: u8 = 2;
    let (flags, option) =
        if kind == SOLICITATION { (0, ND_OPT_SOURCE_LINKADDR) } else { (OVERRIDE, ND_OPT_TARGET_LINKADDR) };
    let mut message = [&[kind, 0, 0, 0, flags, 0, 0, 0][..], &target.octets(), &[option, 1], &mac.0].concat();
    let (addresses, length) = ([mac.link_local().octets(), group.octets()].concat(), message.len() as u8);
    let sum = checksum(&[&addresses[..], &[0, 0, 0, length, 0, 0, 0, ICMPV6], &message].concat());
    message[2..4].copy_from_slice(&sum.to_be_bytes());
    let ethernet = [&[0x33, 0x33][..], &group.octets()[12..], &mac.0, &IPV6.to_be_bytes()].concat();
    [&ethernet[..], &[0x60, 0, 0, 0, 0, length, ICMPV6, 255], &addresses, &message].concat()
}

/// Asks who has `address`, and changes no neighbour's entry for it.
///
/// The solicitation has a source, unlike one of duplicate address detection. That kind would make
/// a host give the address up if it has only just taken it.
pub fn question(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp_request(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => {
            let solicited_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
            let group = solicited_nodes | Ipv6Addr::from_bits(address.to_bits() & 0xff_ffff);
            discovery(SOLICITATION, mac, group, address)
        }
    }
}

/// Tells all neighbours that `address` is at `mac` now.
pub fn announcement(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp_request(mac, address, address),
        IpAddr::V6(address) => discovery(ADVERTISEMENT, mac, ALL_NODES, address),
    }
}

/// The address that a frame's sender says it has, and that sender. Anybody on the link writes these bytes.
pub fn claimed_address(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    let address: IpAddr = match u16::from_be_bytes(array(frame, ETHERTYPE_AT)?) {
        ARP if array(frame, PAYLOAD_AT)? == ARP_HEADER => array::<4>(frame, ARP_SENDER_AT)?.into(),
        IPV6 if array(frame, NEXT_HEADER_AT)? == [ICMPV6] => {
            let (source, target) = (array::<16>(frame, IPV6_SOURCE_AT)?, array::<16>(frame, TARGET_AT)?);
            match array(frame, ICMP_TYPE_AT)? {
                [SOLICITATION] if source != [0; 16] => source.into(),
                // A solicitation without a source is from a host that is taking the target.
                [SOLICITATION | ADVERTISEMENT] => target.into(),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some((address, Mac(array(frame, SOURCE_MAC_AT)?))).filter(|_| !address.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_claims_its_address_and_a_question_or_a_torn_frame_does_not() {
        let mac = Mac([2, 0, 0, 0, 0, 7]);
        for address in ["203.0.113.9", "2001:db8::9"].map(|text| text.parse::<IpAddr>().unwrap()) {
            let frame = announcement(mac, address);
            assert_eq!(claimed_address(&frame), Some((address, mac)));
            assert_ne!(claimed_address(&question(mac, address)), Some((address, mac)));
            assert!((0..ARP_SENDER_AT + 4).all(|length| claimed_address(&frame[..length]).is_none()));
        }
    }
}
