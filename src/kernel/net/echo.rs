//! ICMP echo, to many hosts at once.

use crate::kernel::{Result, Step};
use crate::model::Family;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};

const TRIES: usize = 3;
const WAIT: Duration = Duration::from_millis(500);
/// The length of `struct icmphdr`. A request's number follows it.
const HEADER: usize = 8;
pub const SMALLEST_ECHO: u32 = 64;

/// The Internet checksum of RFC 1071.
pub(super) fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let fold = |sum: u32| (sum >> 16) + (sum & 0xffff);
    !fold(fold(bytes.chunks(2).map(word).sum())) as u16
}

struct Pinger {
    /// A raw ICMP socket. `UdpSocket` only lends it `send_to` and `recv`.
    socket: UdpSocket,
    family: Family,
    id: [u8; 4],
}

impl Pinger {
    fn open(family: Family) -> io::Result<Self> {
        let (domain, protocol) = family
            .pick((AddressFamily::Inet, SockProtocol::Icmp), (AddressFamily::Inet6, SockProtocol::IcmpV6));
        let socket =
            socket(domain, SockType::Raw, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, protocol)?;
        Ok(Self { socket: socket.into(), family, id: fastrand::u32(..).to_be_bytes() })
    }

    /// A request that cannot be sent counts as unanswered.
    fn send(&self, number: u32, address: IpAddr, size: u32) {
        const ICMP_ECHO: u8 = 8;
        const ICMPV6_ECHO_REQUEST: u8 = 128;
        let ip_header = self.family.pick(20, 40);
        let mut packet =
            [[self.family.pick(ICMP_ECHO, ICMPV6_ECHO_REQUEST), 0, 0, 0], self.id, number.to_be_bytes()]
                .concat();
        packet.resize((size.max(SMALLEST_ECHO) - ip_header) as usize, 0);
        // For IPv6 the kernel writes its own checksum.
        let sum = checksum(&packet);
        packet[2..4].copy_from_slice(&sum.to_be_bytes());
        drop(self.socket.send_to(&packet, (address, 0)));
    }

    fn collect(&self, answered: &mut [bool]) {
        const ICMP_ECHOREPLY: u8 = 0;
        const ICMPV6_ECHO_REPLY: u8 = 129;
        let mut packet = [0; 128];
        while self.socket.recv(&mut packet).is_ok() {
            // Only IPv4 hands over the IP header too.
            let reply = &packet[self.family.pick(usize::from(packet[0] & 0xf) * 4, 0)..];
            if reply[0] == self.family.pick(ICMP_ECHOREPLY, ICMPV6_ECHO_REPLY)
                && reply[4..HEADER] == self.id
                && let Some(number) = reply[HEADER..].first_chunk()
                && let Some(slot) = answered.get_mut(u32::from_be_bytes(*number) as usize)
            {
                *slot = true;
            }
        }
    }
}

/// For each address and size of IP packet, whether an answer came.
pub fn ping(requests: &[(IpAddr, u32)]) -> Result<Vec<bool>> {
    let mut pingers = Vec::new();
    for family in Family::BOTH {
        if requests.iter().any(|(address, _)| Family::of(*address) == family) {
            pingers.push(Pinger::open(family).step(|| "open an ICMP socket".into())?);
        }
    }
    let mut answered = vec![false; requests.len()];
    for _ in 0..TRIES {
        for pinger in &pingers {
            for (number, (address, size)) in requests.iter().enumerate() {
                if !answered[number] && Family::of(*address) == pinger.family {
                    pinger.send(number as u32, *address, *size);
                    pinger.collect(&mut answered);
                }
            }
        }
        let deadline = Instant::now() + WAIT;
        while answered.contains(&false) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
            pingers.iter().for_each(|pinger| pinger.collect(&mut answered));
        }
    }
    Ok(answered)
}
