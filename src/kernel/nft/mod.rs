//! nftables over netlink: reading rules and elements, and changing them in one transaction.

mod batch;
mod bytes;
mod encode;
mod foreign;
mod guard;
mod probe;
mod sets;
mod uapi;
mod watch;
mod whole;

pub use batch::Change;
pub use probe::missing_modules;
pub use watch::{NOTICES, Watch};

use super::netlink::{Attributes, Channel, c_string};
use super::{Result, Step, unless};
use crate::model::Family;
use crate::rules::elements::{Element, Set, Slot};
use crate::rules::layout::{TABLE_NAME, Table};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use std::hash::{BuildHasher, RandomState};
use std::io;
use uapi::*;

/// How a missing table answers. A family whose module is absent has no tables either.
const ABSENT: [Errno; 3] = [Errno::ENOENT, Errno::EAFNOSUPPORT, Errno::EOPNOTSUPP];
/// The length of `struct nfgenmsg`.
const HEADER: usize = 4;

/// The family and name of a table, which may be allocnet's or another program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    family: NetfilterProtoFamily,
    name: &'static str,
}

impl Place {
    pub fn ip(family: Family, name: &'static str) -> Self {
        Self { family: family.pick(NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6), name }
    }

    pub const fn inet(name: &'static str) -> Self {
        Self { family: NetfilterProtoFamily::Inet, name }
    }

    pub const fn bridge(name: &'static str) -> Self {
        Self { family: NetfilterProtoFamily::Bridge, name }
    }

    fn message(self, message: NfTablesMessage) -> NetfilterMessage {
        NetfilterMessage::new(NetfilterHeader::new(self.family, 0, 0), message)
    }

    fn table(self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.into())] }
    }

    fn chain(self, name: &str) -> ChainMessage {
        ChainMessage {
            attributes: vec![ChainAttribute::Table(self.name.into()), ChainAttribute::Name(name.into())],
        }
    }

    fn rule(self, chain: Option<&str>) -> RuleMessage {
        let chain = chain.map(|chain| RuleAttribute::Chain(chain.into()));
        RuleMessage {
            attributes: [RuleAttribute::Table(self.name.into())].into_iter().chain(chain).collect(),
        }
    }
}

impl From<Table> for Place {
    fn from(table: Table) -> Self {
        match table {
            Table::Inet => Self::inet(TABLE_NAME),
            Table::Bridge => Self::bridge(TABLE_NAME),
        }
    }
}

/// A rule as the kernel has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
    expressions: Vec<u8>,
}

impl Listed {
    fn read(payload: &[u8]) -> Option<Self> {
        let rule = Attributes::after(HEADER, payload);
        let mut listed = Self {
            chain: rule.text(NFTA_RULE_CHAIN)?,
            handle: u64::from_be_bytes(rule.array(NFTA_RULE_HANDLE)?),
            expressions: rule.bytes(NFTA_RULE_EXPRESSIONS).unwrap_or_default().into(),
            comment: rule.bytes(NFTA_RULE_USERDATA).map(bytes::read_comment).unwrap_or_default(),
        };
        // iptables keeps a comment in a match, unless it is an old version.
        let in_match =
            listed.of_kind("match").find(|data| data.text(NFTA_MATCH_NAME).as_deref() == Some("comment"));
        if let Some(comment) = in_match.and_then(|data| data.bytes(NFTA_MATCH_INFO)).map(c_string) {
            listed.comment = comment;
        }
        Some(listed)
    }

    fn of_kind(&self, kind: &str) -> impl Iterator<Item = Attributes<'_>> {
        let expressions = Attributes(&self.expressions).all().map(|(_, expression)| Attributes(expression));
        expressions
            .filter(move |expression| expression.text(NFTA_EXPR_NAME).as_deref() == Some(kind))
            .map(|expression| expression.nested(NFTA_EXPR_DATA))
    }

    /// The addresses that the rule compares with or translates to.
    pub fn addresses(&self) -> Vec<std::net::IpAddr> {
        let compared = self.of_kind("cmp").map(|data| data.nested(NFTA_CMP_DATA));
        compared
            .chain(self.of_kind("immediate").map(|data| data.nested(NFTA_IMMEDIATE_DATA)))
            .filter_map(|value| value.ip(NFTA_DATA_VALUE))
            .collect()
    }

    /// The interface name that the rule compares with first.
    pub fn interface(&self) -> Option<String> {
        self.of_kind("cmp").next()?.nested(NFTA_CMP_DATA).text(NFTA_DATA_VALUE)
    }
}

/// Closing this socket after a deletion waits for RCU. Keep it until the end, and hold no lock then.
#[derive(Debug)]
pub struct Netfilter {
    pub(super) channel: Channel,
}

impl Netfilter {
    pub fn open() -> Result<Self> {
        Ok(Self { channel: Channel::open(NETLINK_NETFILTER).step(|| "open a netfilter socket".into())? })
    }

    fn fetch(&self, place: Place, request: NfTablesMessage) -> Result<Option<Vec<u8>>> {
        unless(&ABSENT, self.channel.get(place.message(request)))
            .step(|| format!("read the nftables table {}", place.name))
    }

    /// A transaction in any table flags a dump as disturbed, so on some hosts no long dump is clean.
    fn dump<T>(
        &self,
        request: NetfilterMessage,
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        // In every kind of reply, the attributes numbered 1 to 3 identify the object and hold no counter.
        let hasher = RandomState::new();
        let identity = |payload: &[u8]| hasher.hash_one(Attributes::after(HEADER, payload).pick([1, 2, 3]));
        let read = |payload: &[u8]| read(payload).map(|item| (identity(payload), item));
        let items = unless(&ABSENT, self.channel.dump_busy(request, read, |(identity, _)| *identity))?;
        Ok(items.into_iter().flatten().map(|(_, item)| item).collect())
    }

    fn list<T>(
        &self,
        place: Place,
        request: NfTablesMessage,
        read: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.dump(place.message(request), read).step(|| format!("read the nftables table {}", place.name))
    }

    /// The table's handle, which is new each time the table is made.
    pub fn table(&self, place: Place) -> Result<Option<u64>> {
        let reply = self.fetch(place, NfTablesMessage::GetTable(place.table()))?;
        Ok(reply
            .and_then(|reply| Attributes::after(HEADER, &reply).array(NFTA_TABLE_HANDLE))
            .map(u64::from_be_bytes))
    }

    pub fn has_chain(&self, place: Place, chain: &str) -> Result<bool> {
        Ok(self.chain_uses(place, chain)?.is_some())
    }

    /// The number of the chain's own rules plus the number of jumps to it.
    pub fn chain_uses(&self, place: Place, chain: &str) -> Result<Option<usize>> {
        let reply = self.fetch(place, NfTablesMessage::GetChain(place.chain(chain)))?;
        let uses = |reply: Vec<u8>| Attributes::after(HEADER, &reply).array(NFTA_CHAIN_USE);
        Ok(reply.map(|reply| uses(reply).map_or(0, u32::from_be_bytes) as usize))
    }

    /// The rules of one chain, or of the whole table.
    pub fn rules(&self, place: Place, chain: Option<&str>) -> Result<Vec<Listed>> {
        self.list(place, NfTablesMessage::GetRule(place.rule(chain)), Listed::read)
    }

    pub fn element(&self, slot: &Slot) -> Result<Option<Element>> {
        let request = NfTablesMessage::GetSetElement(sets::elements(slot.set, vec![sets::key_only(slot)]));
        let reply = self.fetch(slot.set.table().into(), request)?;
        Ok(reply.and_then(|reply| sets::read(slot.set, &reply).pop()))
    }

    pub fn elements(&self, set: Set) -> Result<Vec<Element>> {
        let request = NfTablesMessage::GetSetElement(sets::elements(set, Vec::new()));
        let mut elements =
            self.list(set.table().into(), request, |payload| Some(sets::read(set, payload)))?.concat();
        // A hash table that is resized during the dump repeats some elements.
        elements.sort_by(|a, b| a.slot.cmp(&b.slot));
        elements.dedup();
        Ok(elements)
    }

    /// The elements of every set of a table.
    pub fn all_elements(&self, table: Table) -> Result<Vec<Element>> {
        Ok(Set::of(table).into_iter().map(|set| self.elements(set)).collect::<Result<Vec<_>>>()?.concat())
    }
}
