//! Forgetting tracked flows, so that their next packet meets the current rules.

mod flows;
mod search;

pub use flows::{Flows, Target};

use super::netlink::{Attributes, Channel, attribute, ip, nested, octets};
use super::nft::Netfilter;
use super::{Net, Result, Step, unless};
use crate::model::Family;
use flows::Flow;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily, NetfilterSubsystem,
};
use nix::errno::Errno;
use rtnetlink::packet_core::{DefaultNla, NLA_F_NESTED};
use search::{Filter, Tuple};
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

const IPCTNL_MSG_CT_GET: u8 = 1;
const IPCTNL_MSG_CT_DELETE: u8 = 2;
const IPCTNL_MSG_CT_GET_STATS: u8 = 5;
const CTA_STATS_GLOBAL_ENTRIES: u16 = 1;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_REPLY_FLAGS: u16 = 2;
const CTA_FILTER_F_CTA_IP_SRC: u32 = 1;
const CTA_FILTER_F_CTA_IP_DST: u32 = 1 << 1;
const CTA_FILTER_F_CTA_PROTO_NUM: u32 = 1 << 3;
const CTA_FILTER_F_CTA_PROTO_SRC_PORT: u32 = 1 << 4;
const CTA_FILTER_F_CTA_PROTO_DST_PORT: u32 = 1 << 5;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_DST_NAT: u32 = 1 << 5;
/// The length of `struct nfgenmsg`.
const HEADER: usize = 4;

fn message(family: Family, message_type: u8, attributes: Vec<DefaultNla>) -> NetfilterMessage {
    let header =
        NetfilterHeader::new(family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6), 1, 0);
    NetfilterMessage::new(
        header,
        NetfilterMessageInner::Other { subsys: NetfilterSubsystem::Conntrack, message_type, attributes },
    )
}

/// The tuple as an attribute of the kind `direction`, and the flags that name its fields.
fn encode_tuple(direction: u16, tuple: &Tuple) -> (DefaultNla, u32) {
    let mut flags = 0;
    let mut field = |kind: u16, flag: u32, value: Option<Vec<u8>>| {
        flags |= if value.is_some() { flag } else { 0 };
        Some(attribute(kind, value?))
    };
    let port = |port: Option<u16>| port.map(|port| port.to_be_bytes().into());
    let addresses = [
        field(CTA_IP_V4_SRC, CTA_FILTER_F_CTA_IP_SRC, tuple.source.map(octets)),
        field(CTA_IP_V4_DST, CTA_FILTER_F_CTA_IP_DST, tuple.destination.map(octets)),
    ];
    let transport = [
        field(CTA_PROTO_NUM, CTA_FILTER_F_CTA_PROTO_NUM, tuple.protocol.map(|number| vec![number as u8])),
        field(CTA_PROTO_SRC_PORT, CTA_FILTER_F_CTA_PROTO_SRC_PORT, port(tuple.source_port)),
        field(CTA_PROTO_DST_PORT, CTA_FILTER_F_CTA_PROTO_DST_PORT, port(tuple.destination_port)),
    ];
    let parts = [
        nested(CTA_TUPLE_IP, &Vec::from_iter(addresses.into_iter().flatten())),
        nested(CTA_TUPLE_PROTO, &Vec::from_iter(transport.into_iter().flatten())),
    ];
    (nested(direction, &parts), flags)
}

/// The attributes of a request with this filter. They always include a tuple, which makes a deletion
/// safe on kernels from before filtered deletions: those ignore the filter, find the tuple incomplete
/// and answer EINVAL. Only a deletion without any tuple would flush the table.
fn encode(filter: &Filter) -> Vec<DefaultNla> {
    let (original, original_flags) = encode_tuple(CTA_TUPLE_ORIG, &filter.original);
    let (reply, reply_flags) = encode_tuple(CTA_TUPLE_REPLY, &filter.reply);
    let flags = [
        attribute(CTA_FILTER_ORIG_FLAGS, original_flags.to_ne_bytes()),
        attribute(CTA_FILTER_REPLY_FLAGS, reply_flags.to_ne_bytes()),
    ];
    let status = filter.dnatted.then(|| attribute(CTA_STATUS, IPS_DST_NAT.to_be_bytes()));
    [original, reply, nested(CTA_FILTER, &flags)].into_iter().chain(status).collect()
}

/// A tuple's protocol, source and destination.
fn read_tuple(family: Family, tuple: &[u8]) -> Option<(u8, SocketAddr, SocketAddr)> {
    let [addresses, transport] = Attributes(tuple).pick([CTA_TUPLE_IP, CTA_TUPLE_PROTO]).map(Attributes);
    let [source, destination] =
        addresses.pick(family.pick([CTA_IP_V4_SRC, CTA_IP_V4_DST], [CTA_IP_V6_SRC, CTA_IP_V6_DST]));
    let [protocol, source_port, destination_port] =
        transport.pick([CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT]);
    let end = |address: &[u8], port: &[u8]| {
        Some(SocketAddr::new(ip(address)?, port.try_into().map_or(0, u16::from_be_bytes)))
    };
    Some((*protocol.first()?, end(source, source_port)?, end(destination, destination_port)?))
}

fn read_flow(family: Family, entry: Attributes) -> Option<Flow> {
    let [original, reply, status] = entry.pick([CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_STATUS]);
    let (protocol, source, destination) = read_tuple(family, original)?;
    let (_, reply_source, reply_destination) = read_tuple(family, reply)?;
    let is_answered = u32::from_be_bytes(status.try_into().ok()?) & IPS_SEEN_REPLY != 0;
    Some(Flow { protocol, source, destination, reply_source, reply_destination, is_answered })
}

fn count_entries(channel: &Channel) -> io::Result<usize> {
    let reply = channel.get(message(Family::V4, IPCTNL_MSG_CT_GET_STATS, Vec::new()))?;
    let entries = Attributes::after(HEADER, &reply).array(CTA_STATS_GLOBAL_ENTRIES).ok_or(Errno::EBADMSG)?;
    Ok(u32::from_be_bytes(entries) as usize)
}

fn list_and_delete(
    channel: &Channel,
    family: Family,
    filter: &Filter,
    is_stale: impl Fn(&Flow) -> bool,
) -> io::Result<()> {
    let stale = channel.dump(message(family, IPCTNL_MSG_CT_GET, encode(filter)), |payload| {
        let entry = Attributes::after(HEADER, payload);
        let tuple = is_stale(&read_flow(family, entry)?).then(|| entry.bytes(CTA_TUPLE_ORIG))??;
        let copied =
            [CTA_ID, CTA_ZONE].into_iter().filter_map(|kind| Some(attribute(kind, entry.bytes(kind)?)));
        Some([attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, tuple)].into_iter().chain(copied).collect())
    })?;
    stale.into_iter().try_for_each(|identity| {
        let deleted = channel.change(message(family, IPCTNL_MSG_CT_DELETE, identity), 0);
        unless(&[Errno::ENOENT, Errno::EBUSY], deleted).map(drop)
    })
}

impl Netfilter {
    /// Deletes the entries of `flows`, and no others.
    pub fn forget(&self, host: &Net, flows: Flows) -> Result<()> {
        let describe = || "delete conntrack entries".to_owned();
        let entries = count_entries(&self.channel).step(describe)?;
        if entries == 0 {
            return Ok(());
        }
        let mut local: BTreeSet<IpAddr> = BTreeSet::new();
        if flows.mapped.keys().any(|socket| socket.host_ip.is_unspecified()) {
            local.extend(host.addresses(None)?.iter().map(|address| address.ip()));
        }
        for family in Family::BOTH {
            let Some(search) = search::plan(&flows, family, &local, entries) else { continue };
            let delete =
                |filter| self.channel.change(message(family, IPCTNL_MSG_CT_DELETE, encode(filter)), 0);
            if search.deletions.as_ref().is_none_or(|filters| filters.iter().try_for_each(delete).is_err()) {
                list_and_delete(&self.channel, family, &search.listing, |flow| flows.include(flow, &local))
                    .step(describe)?;
            }
        }
        Ok(())
    }
}
