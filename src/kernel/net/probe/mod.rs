//! Finding out whether anybody on a link has an address, after RFC 5227, and announcing one.

pub mod frames;

use crate::kernel::{Device, Net, Result, Step};
use crate::model::Mac;
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socket};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

/// The RFC spreads its three probes over several seconds, and Nomad makes one CNI call at a time.
/// These probes outlast two lost frames, and a device that takes a few Wi-Fi beacons to wake.
const PROBES: usize = 3;
const INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_FRAME: usize = 128;

/// A packet socket on one interface of the calling thread's namespace.
pub struct Prober {
    socket: OwnedFd,
    device: Device,
}

/// Keeps ARP and neighbour discovery, so that a busy link cannot crowd an answer out of the socket.
fn set_filter(socket: &OwnedFd) -> nix::Result<()> {
    let step = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |size, offset: usize| step(libc::BPF_LD | libc::BPF_ABS | size, offset as u32, 0, 0);
    // Each jump counts the steps that it skips.
    let compare = |value, if_equal, if_not| step(libc::BPF_JMP | libc::BPF_JEQ, value, if_equal, if_not);
    let mut steps = [
        load(libc::BPF_H, frames::ETHERTYPE_AT),
        compare(frames::ARP.into(), 6, 0),
        compare(frames::IPV6.into(), 0, 6),
        load(libc::BPF_B, frames::NEXT_HEADER_AT),
        compare(frames::ICMPV6.into(), 0, 4),
        load(libc::BPF_B, frames::ICMP_TYPE_AT),
        compare(frames::SOLICITATION.into(), 1, 0),
        compare(frames::ADVERTISEMENT.into(), 0, 1),
        step(libc::BPF_RET, LONGEST_FRAME as u32, 0, 0),
        step(libc::BPF_RET, 0, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (pointer, length) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: `program` and the steps that it points to are live locals, which the kernel copies.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, pointer, length)
    };
    Errno::result(status).map(drop)
}

/// Binds to every protocol, since only then does a socket see the frames that macvlan or ipvlan takes.
fn bind(socket: &OwnedFd, device: &Device) -> nix::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: device.index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (pointer, length) = ((&raw const address).cast(), size_of_val(&address) as libc::socklen_t);
    // SAFETY: the pointer leads to a live local, and `length` is its size.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), pointer, length) }).map(drop)
}

impl Prober {
    pub fn open(device: &Device) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Packet, SockType::Raw, flags, None)
            .and_then(|socket| set_filter(&socket).and_then(|()| bind(&socket, device)).map(|()| socket));
        let socket = socket.step(|| format!("open a packet socket on {}", device.name))?;
        Ok(Self { socket, device: device.clone() })
    }

    fn send(&self, frame: &[u8], what: &str) -> Result<()> {
        let sent = send(self.socket.as_raw_fd(), frame, MsgFlags::empty());
        sent.map(drop).step(|| format!("send {what} on {}", self.device.name))
    }

    /// Without carrier, the kernel accepts a probe and drops it, so every address would look free.
    fn check_carrier(&self, net: &Net) -> Result<()> {
        let is_running = net.device_at(self.device.index)?.is_some_and(|now| now.is_running);
        is_running
            .then_some(())
            .ok_or(Errno::ENETDOWN)
            .step(|| format!("send a probe on {}", self.device.name))
    }

    /// Those of `addresses` that somebody other than `except` answers for, each with that sender.
    /// It hears neither this host nor its macvlan and ipvlan interfaces. `meanwhile` runs during the wait.
    pub fn probe(
        &self,
        net: &Net,
        addresses: &[IpAddr],
        except: &[Mac],
        meanwhile: impl FnOnce(),
    ) -> Result<BTreeMap<IpAddr, Mac>> {
        let (mut answered, mut meanwhile) = (BTreeMap::new(), Some(meanwhile));
        self.check_carrier(net)?;
        for _ in 0..PROBES {
            let deadline = Instant::now() + INTERVAL;
            for address in addresses.iter().filter(|address| !answered.contains_key(*address)) {
                self.send(&frames::question(self.device.mac, *address), "a probe")?;
            }
            meanwhile.take().into_iter().for_each(|work| work());
            while answered.len() < addresses.len() {
                let is_last_look = Instant::now() >= deadline;
                let claims = self.receive(deadline)?.into_iter();
                answered.extend(claims.filter(|(ip, mac)| addresses.contains(ip) && !except.contains(mac)));
                if is_last_look {
                    break;
                }
            }
        }
        self.check_carrier(net).map(|()| answered)
    }

    /// What the waiting frames claim. If no frame is there, it waits for one until `deadline`.
    fn receive(&self, deadline: Instant) -> Result<Vec<(IpAddr, Mac)>> {
        /// More than the socket holds. The limit only ends the loop under a flood.
        const MAX_FRAMES: usize = 4096;
        let describe = || format!("listen on {}", self.device.name);
        let millis = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let mut waits = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        match poll(&mut waits, PollTimeout::from(millis as u16)) {
            Err(Errno::EINTR) => {}
            polled => drop(polled.step(describe)?),
        }
        let (mut frame, mut claims) = ([0; LONGEST_FRAME], Vec::new());
        for _ in 0..MAX_FRAMES {
            match recv(self.socket.as_raw_fd(), &mut frame, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => break,
                length => claims.extend(frames::claimed_address(&frame[..length.step(describe)?])),
            }
        }
        Ok(claims)
    }

    /// Tells neighbours and switches that `address` is at `mac`, an interface on top of the probed link.
    pub fn announce(&self, mac: Mac, address: IpAddr) -> Result<()> {
        self.send(&frames::announcement(mac, address), "an announcement")
    }
}
