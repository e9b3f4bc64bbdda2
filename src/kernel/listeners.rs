//! The ports that host processes listen on. The kernel is asked, since a trial `bind` could make
//! a daemon that starts at that moment fail.

use super::netlink::{Attributes, Channel, array, attribute, ip};
use super::{Result, Step, unless};
use crate::model::{Family, Protocol, Socket};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{DefaultNla, Emitable, NetlinkSerializable};
use std::collections::BTreeSet;
use std::path::Path;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_REQ_BYTECODE: u16 = 1;
const INET_DIAG_BC_S_GE: u8 = 2;
const INET_DIAG_BC_S_LE: u8 = 3;
const INET_DIAG_SKV6ONLY: u16 = 11;
const TCP_CLOSE: u32 = 7;
const TCP_LISTEN: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub socket: Socket,
    pub inode: u32,
}

/// `struct inet_diag_req_v2`, followed by a filter for the ports from `lowest` to `highest`.
#[derive(Clone, Copy)]
struct Request {
    family: Family,
    protocol: Protocol,
    lowest: u16,
    highest: u16,
}

impl Request {
    const LENGTH: usize = 56;

    /// Two comparisons of two `struct inet_diag_bc_op` each. A jump past the end rejects the socket.
    fn filter(&self) -> DefaultNla {
        let compare = |code: u8, port: u16, to_the_end: u16| {
            [[code, 8], (to_the_end + 4).to_ne_bytes(), [0, 0], port.to_ne_bytes()].concat()
        };
        let program =
            [compare(INET_DIAG_BC_S_GE, self.lowest, 16), compare(INET_DIAG_BC_S_LE, self.highest, 8)];
        attribute(INET_DIAG_REQ_BYTECODE, program.concat())
    }
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        SOCK_DIAG_BY_FAMILY
    }

    fn buffer_len(&self) -> usize {
        Self::LENGTH + self.filter().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let Self { family, protocol, lowest, highest } = *self;
        // A UDP socket that is bound and not connected is in the state "close".
        let states: u32 = 1 << if protocol == Protocol::Udp { TCP_CLOSE } else { TCP_LISTEN };
        let head = [family.pick(libc::AF_INET, libc::AF_INET6) as u8, protocol as u8, 0, 0];
        // The kernel compares a source port other than 0 before it runs the filter, which costs more.
        let source_port = if lowest == highest { lowest } else { 0 };
        let fields = head.into_iter().chain(states.to_ne_bytes()).chain(source_port.to_be_bytes());
        buffer.iter_mut().zip(fields).for_each(|(to, from)| *to = from);
        self.filter().emit(&mut buffer[Self::LENGTH..]);
    }
}

/// Reads `struct inet_diag_msg`. A wildcard IPv6 socket that takes IPv4 too counts twice.
fn read(Request { family, protocol, .. }: Request, payload: &[u8]) -> Option<Vec<Listener>> {
    const IDIAG_SPORT_AT: usize = 4;
    const IDIAG_SRC_AT: usize = 8;
    const IDIAG_INODE_AT: usize = 68;
    const HEADER: usize = 72;
    let host_port = u16::from_be_bytes(array(payload, IDIAG_SPORT_AT)?);
    let address = ip(payload.get(IDIAG_SRC_AT..IDIAG_SRC_AT + family.pick(4, 16))?)?.to_canonical();
    let inode = u32::from_ne_bytes(array(payload, IDIAG_INODE_AT)?);
    let v6_only = Attributes::after(HEADER, payload).array(INET_DIAG_SKV6ONLY) == Some([1]);
    let also_v4 = (address == Family::V6.unspecified() && !v6_only).then_some(Family::V4.unspecified());
    let listener = |host_ip| Listener { socket: Socket { protocol, host_ip, host_port }, inode };
    Some([address].into_iter().chain(also_v4).map(listener).collect())
}

pub fn listeners(protocols: impl IntoIterator<Item = Protocol>) -> Result<Vec<Listener>> {
    within(protocols, 0, u16::MAX)
}

/// The listeners on the ports of `sockets`, and perhaps on ports between them.
pub fn listeners_among(sockets: &[Socket]) -> Result<Vec<Listener>> {
    let protocols: BTreeSet<Protocol> = sockets.iter().map(|socket| socket.protocol).collect();
    let ports = || sockets.iter().map(|socket| socket.host_port);
    within(protocols, ports().min().unwrap_or(0), ports().max().unwrap_or(0))
}

fn within(protocols: impl IntoIterator<Item = Protocol>, lowest: u16, highest: u16) -> Result<Vec<Listener>> {
    let describe = || "list the host's listening sockets".to_owned();
    let channel = Channel::open(NETLINK_SOCK_DIAG).step(describe)?;
    let mut listeners = Vec::new();
    // Asking for SCTP would load its module, and without the module there is no such socket.
    let present =
        |protocol: &Protocol| *protocol != Protocol::Sctp || Path::new("/proc/thread-self/net/sctp").exists();
    for protocol in protocols.into_iter().filter(present) {
        for request in Family::BOTH.map(|family| Request { family, protocol, lowest, highest }) {
            let found =
                unless(&[Errno::EAFNOSUPPORT], channel.dump(request, |payload| read(request, payload)));
            listeners.extend(found.step(describe)?.into_iter().flatten().flatten());
        }
    }
    Ok(listeners)
}
