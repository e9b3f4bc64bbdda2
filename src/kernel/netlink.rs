//! A blocking netlink socket. Requests are built with the packet crates. Replies are only searched
//! for the attributes that are needed, so that a newer kernel's additions cannot fail a call.

use netlink_sys::Socket;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{NetlinkAddr, bind, getsockopt, setsockopt, sockopt};
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    NlasIterator,
};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

/// The length of `struct nlmsghdr`.
const HEADER: usize = 16;
/// The kernel fills at most 32 KiB for one read of a dump.
const RECEIVE_BUFFER: usize = 64 << 10;
/// How many dumps [`Channel::dump_busy`] takes at most.
const DISTURBED_DUMPS: usize = 3;

#[derive(Debug)]
pub struct Channel {
    socket: Socket,
    sequence: Cell<u32>,
    buffer: RefCell<Vec<u8>>,
}

impl Channel {
    /// The socket stays in the network namespace of the calling thread.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        socket.set_cap_ack(true)?;
        Ok(Self { socket, sequence: Cell::new(0), buffer: RefCell::default() })
    }

    /// A channel that gets the kernel's notices to the multicast `groups`, a bit each.
    pub fn subscribe(protocol: isize, groups: u32) -> io::Result<Self> {
        let channel = Self::open(protocol)?;
        bind(channel.socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(channel)
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// One request with the next sequence number.
    pub fn encode(&self, message: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
        self.sequence.set(self.sequence.get().wrapping_add(1));
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        header.sequence_number = self.sequence.get();
        let mut packet = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
        packet.finalize();
        let mut bytes = vec![0; packet.buffer_len()];
        packet.serialize(&mut bytes);
        bytes
    }

    pub fn change(&self, message: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.exchange(message, flags | NLM_F_ACK, |_| true).map(drop)
    }

    /// The payload of the one reply.
    pub fn get(&self, message: impl NetlinkSerializable) -> io::Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.exchange(message, 0, |payload| {
            reply = payload.to_vec();
            false
        })?;
        Ok(reply)
    }

    /// For tables whose dumps the kernel never flags as disturbed: conntrack entries and sockets.
    pub fn dump<T>(
        &self,
        message: impl NetlinkSerializable,
        read: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        Ok(self.dump_once(message, read)?.0)
    }

    /// For tables that a busy host never leaves alone for long enough: links, addresses, routes and
    /// nftables. An entry is missed only if its neighbour goes just between two parts of a dump, so
    /// the union of a few disturbed dumps has all that was there throughout. It keeps their order.
    pub fn dump_busy<T, K: Ord>(
        &self,
        message: impl NetlinkSerializable + Clone,
        mut read: impl FnMut(&[u8]) -> Option<T>,
        key: impl Fn(&T) -> K,
    ) -> io::Result<Vec<T>> {
        let mut union = Vec::new();
        for _ in 0..DISTURBED_DUMPS {
            let (mut items, consistent) = self.dump_once(message.clone(), &mut read)?;
            if consistent {
                return Ok(items);
            }
            items.append(&mut union);
            let mut seen = BTreeSet::new();
            items.retain(|item| seen.insert(key(item)));
            union = items;
        }
        Ok(union)
    }

    /// The entries, and whether the table stood still.
    fn dump_once<T>(
        &self,
        message: impl NetlinkSerializable,
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<(Vec<T>, bool)> {
        let mut items = Vec::new();
        let consistent = self.exchange(message, NLM_F_DUMP, |payload| {
            items.extend(read(payload));
            true
        })?;
        Ok((items, consistent))
    }

    /// Hands each reply to `more` until `more` returns false or the kernel is done. Returns whether
    /// the table stood still, which matters only in a dump.
    fn exchange(
        &self,
        message: impl NetlinkSerializable,
        flags: u16,
        mut more: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<bool> {
        self.socket.send(&self.encode(message, flags), 0)?;
        let (mut consistent, mut end) = (true, None);
        loop {
            self.receive(0, |reply| {
                if reply.sequence_number() == self.sequence.get() {
                    consistent &= reply.flags() & NLM_F_DUMP_INTR == 0;
                    end = status(&reply).or_else(|| (!more(reply.payload())).then_some(Ok(())));
                }
            })?;
            if let Some(end) = end {
                return end.map(|()| consistent);
            }
        }
    }

    pub fn receive(&self, flags: i32, mut each: impl FnMut(NetlinkBuffer<&[u8]>)) -> io::Result<()> {
        let mut buffer = self.buffer.borrow_mut();
        buffer.clear();
        buffer.reserve(RECEIVE_BUFFER);
        while super::unless(&[Errno::EINTR], self.socket.recv(&mut *buffer, flags))?.is_none() {}
        let mut rest = buffer.as_slice();
        while rest.len() >= HEADER {
            let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            each(reply);
        }
        Ok(())
    }

    /// Makes room to send `bytes` at once, if we may. Returns how many bytes there is room for.
    pub fn make_room(&self, bytes: usize) -> io::Result<usize> {
        let room = || Ok::<_, io::Error>(getsockopt(&self.socket, sockopt::SndBuf)?.saturating_sub(1024));
        if room()? < bytes && setsockopt(&self.socket, sockopt::SndBufForce, &bytes).is_err() {
            setsockopt(&self.socket, sockopt::SndBuf, &bytes)?;
        }
        room()
    }

    /// Sends requests that ask for no reply. The kernel handles them before `send` returns, so
    /// whatever is waiting afterwards is the complete list of errors.
    pub fn send_all(&self, requests: &[u8]) -> io::Result<()> {
        self.socket.send(requests, 0)?;
        let mut first_error = None;
        loop {
            let received = self.receive(libc::MSG_DONTWAIT, |reply| {
                first_error = first_error.take().or(status(&reply).and_then(Result::err));
            });
            match received {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return first_error.map_or(Ok(()), Err);
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    first_error = first_error.or(Some(error))
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// The outcome that a closing message carries.
fn status(reply: &NetlinkBuffer<&[u8]>) -> Option<io::Result<()>> {
    matches!(reply.message_type(), NLMSG_ERROR | NLMSG_DONE).then(|| {
        match array(reply.payload(), 0).map_or(0, i32::from_ne_bytes) {
            code if code < 0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
            _ => Ok(()),
        }
    })
}

/// The attributes in a part of a reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The attributes that follow a fixed header of `length` bytes.
    pub fn after(length: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(length..).unwrap_or_default())
    }

    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).filter_map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            Some((kind, attribute.into_inner().get(4..length)?))
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// Several attributes in one walk, which ends once it has them all. An absent one is empty.
    pub fn pick<const N: usize>(self, kinds: [u16; N]) -> [&'a [u8]; N] {
        let mut values = [&[][..]; N];
        for (kind, value) in self.all() {
            let Some(position) = kinds.iter().position(|wanted| *wanted == kind) else { continue };
            values[position] = value;
            if values.iter().all(|value| !value.is_empty()) {
                break;
            }
        }
        values
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        array(self.bytes(kind)?, 0)
    }

    /// A number in the host's byte order.
    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(c_string)
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        ip(self.bytes(kind)?)
    }
}

pub fn array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

pub fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

pub fn attribute(kind: u16, value: impl Into<Vec<u8>>) -> DefaultNla {
    DefaultNla::new(kind, value.into())
}

pub fn nested(kind: u16, children: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; children.buffer_len()];
    children.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}
