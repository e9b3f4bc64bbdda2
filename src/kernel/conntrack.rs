//! Forgetting tracked flows, so that their next packet meets the current rules.

use super::netlink::{Attributes, Channel, attribute, nested, octets};
use super::nft::Netfilter;
use super::{Net, Result, Step, unless};
use crate::model::{Family, Protocol, Socket};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily, NetfilterSubsystem,
};
use nix::errno::Errno;
use rtnetlink::packet_core::{DefaultNla, NLA_F_NESTED};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

const GET: u8 = 1;
const DELETE: u8 = 2;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUMBER: u16 = 1;
const PROTO_DESTINATION_PORT: u16 = 3;
const BY_SOURCE: u32 = 1;
const BY_DESTINATION_SOCKET: u32 = 1 << 1 | 1 << 3 | 1 << 5;
/// Each filtered delete walks the kernel's whole table. Beyond this many, one dump is cheaper.
const MAX_FILTERS: usize = 16;

/// The flows to forget.
#[derive(Clone, Debug, Default)]
pub struct Flows {
    /// Those that one of these addresses started or answers.
    pub of: BTreeSet<IpAddr>,
    /// Those sent to one of these sockets.
    pub to: BTreeSet<Socket>,
    /// Those that one of these addresses started towards the outside of its subnet, without NAT.
    pub unmasqueraded: BTreeMap<IpAddr, ipnetwork::IpNetwork>,
}

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.of.is_empty() && self.to.is_empty() && self.unmasqueraded.is_empty()
    }

    pub fn extend(&mut self, more: Self) {
        self.of.extend(more.of);
        self.to.extend(more.to);
        self.unmasqueraded.extend(more.unmasqueraded);
    }

    fn count(&self, family: Family) -> (usize, usize) {
        let within = |address: &IpAddr| Family::of(*address) == family;
        let filters = 2 * self.of.iter().copied().filter(within).count()
            + self.to.iter().map(|s| s.host_ip).filter(within).count();
        (filters, self.unmasqueraded.keys().copied().filter(within).count())
    }

    fn include(&self, family: Family, entry: Attributes) -> Option<bool> {
        let (source, destination) = family.pick((1, 2), (3, 4));
        let (original, reply) = (entry.nested(ORIGINAL), entry.nested(REPLY));
        let (from, to) = (original.nested(TUPLE_IP).ip(source)?, original.nested(TUPLE_IP).ip(destination)?);
        let (answerer, seen_as) =
            (reply.nested(TUPLE_IP).ip(source)?, reply.nested(TUPLE_IP).ip(destination)?);
        let socket = || {
            let [number] = original.nested(TUPLE_PROTO).array(PROTO_NUMBER)?;
            let port = original.nested(TUPLE_PROTO).array(PROTO_DESTINATION_PORT)?;
            Some(Socket {
                protocol: Protocol::from_number(number)?,
                host_ip: to,
                host_port: u16::from_be_bytes(port),
            })
        };
        const IPS_SEEN_REPLY: u32 = 2;
        // An answered flow works as it is, such as one to the host itself.
        let unanswered =
            entry.array(3).is_some_and(|status| u32::from_be_bytes(status) & IPS_SEEN_REPLY == 0);
        let leaks =
            self.unmasqueraded.get(&from).is_some_and(|subnet| seen_as == from && !subnet.contains(answerer));
        Some(
            self.of.contains(&from)
                || self.of.contains(&answerer)
                || socket().is_some_and(|socket| self.to.contains(&socket))
                || (leaks && unanswered),
        )
    }
}

fn message(family: Family, message_type: u8, attributes: Vec<DefaultNla>) -> NetfilterMessage {
    let header =
        NetfilterHeader::new(family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6), 1, 0);
    NetfilterMessage::new(
        header,
        NetfilterMessageInner::Other { subsys: NetfilterSubsystem::Conntrack, message_type, attributes },
    )
}

/// A delete always carries a tuple. That is what makes it safe on kernels from before filtered
/// deletes: they ignore the filter, find the tuple incomplete and answer EINVAL. Only a delete
/// without any tuple would flush the table.
fn delete_filtered(channel: &Channel, flows: &Flows) -> io::Result<()> {
    let delete = |direction: u16, by: u32, tuple: &[DefaultNla]| {
        let filter = nested(CTA_FILTER, &[attribute(direction, by.to_ne_bytes())]);
        channel.change(message(Family::V4, DELETE, vec![nested(direction, tuple), filter]), 0)
    };
    for address in flows.of.iter().filter(|address| address.is_ipv4()) {
        for direction in [ORIGINAL, REPLY] {
            delete(direction, BY_SOURCE, &[nested(TUPLE_IP, &[attribute(1, octets(*address))])])?;
        }
    }
    flows.to.iter().filter(|socket| socket.host_ip.is_ipv4()).try_for_each(|socket| {
        let port = [
            attribute(PROTO_NUMBER, [socket.protocol as u8]),
            attribute(PROTO_DESTINATION_PORT, socket.host_port.to_be_bytes()),
        ];
        let tuple = [nested(TUPLE_IP, &[attribute(2, octets(socket.host_ip))]), nested(TUPLE_PROTO, &port)];
        delete(ORIGINAL, BY_DESTINATION_SOCKET, &tuple)
    })
}

fn delete_one_by_one(channel: &Channel, family: Family, flows: &Flows) -> io::Result<()> {
    let doomed = channel.dump(message(family, GET, Vec::new()), |payload| {
        let entry = Attributes::after(4, payload);
        let tuple = flows.include(family, entry)?.then(|| entry.bytes(ORIGINAL))??;
        let copied =
            [CTA_ID, CTA_ZONE].into_iter().filter_map(|kind| Some(attribute(kind, entry.bytes(kind)?)));
        Some([attribute(ORIGINAL | NLA_F_NESTED, tuple)].into_iter().chain(copied).collect())
    })?;
    doomed.into_iter().try_for_each(|identity| {
        unless(&[Errno::ENOENT, Errno::EBUSY], channel.change(message(family, DELETE, identity), 0)).map(drop)
    })
}

impl Netfilter {
    /// A wildcard socket stands for each address of `host`, so that flows to the same port of other
    /// hosts are spared.
    pub fn forget(&self, host: &Net, mut flows: Flows) -> Result<()> {
        let wildcards: Vec<Socket> =
            flows.to.extract_if(.., |socket| socket.host_ip.is_unspecified()).collect();
        if !wildcards.is_empty() {
            for local in host.addresses(None)? {
                let same_family =
                    wildcards.iter().filter(|socket| socket.host_ip.is_ipv4() == local.ip().is_ipv4());
                flows.to.extend(same_family.map(|socket| Socket { host_ip: local.ip(), ..*socket }));
            }
        }
        let flows = &flows;
        for family in Family::BOTH {
            let (filters, unfilterable) = flows.count(family);
            // Many kernels invert the comparison of IPv6 addresses in a filter, and would delete
            // every flow but the ones meant. So IPv6 is matched here.
            let by_filter = family == Family::V4 && filters <= MAX_FILTERS && unfilterable == 0;
            if filters + unfilterable > 0 && !(by_filter && delete_filtered(&self.channel, flows).is_ok()) {
                delete_one_by_one(&self.channel, family, flows).step(|| "delete conntrack entries".into())?;
            }
        }
        Ok(())
    }
}
