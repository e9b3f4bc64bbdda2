//! Changes to nftables, sent as one transaction.

use super::{Netfilter, Place, bytes, encode, missing_modules, sets};
use crate::kernel::{Result, Step};
use crate::plan::doctor::host;
use crate::rules::elements::{Element, Set, Slot};
use crate::rules::layout::{Chain, Rule, Table};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, Hook, HookNumber, NfTablesMessage, RuleAttribute, SetElementMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};

/// A list of elements is one attribute, whose length must fit 16 bits.
pub(super) const ELEMENTS_PER_MESSAGE: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Replaces the table, if there is one, with its empty chains and sets.
    Reset(Table),
    AddRule(Table, Rule),
    DeleteRule {
        place: Place,
        chain: String,
        handle: u64,
    },
    /// Deletes the chain with its rules.
    DeleteChain {
        place: Place,
        chain: String,
    },
    Add(Element),
    Delete(Slot),
}

/// A message to a table, with its netlink flags.
pub(super) type Request = (Place, NfTablesMessage, u16);

/// The attributes that put a chain on a netfilter hook.
pub(super) fn hooked(kind: &str, hook: u32, priority: i32) -> [ChainAttribute; 2] {
    let hook = vec![Hook::Number(HookNumber::Other(hook)), Hook::Priority(priority.cast_unsigned())];
    [ChainAttribute::Hook(hook), ChainAttribute::Type(kind.into())]
}

/// Creating the table first makes its deletion succeed either way.
pub(super) fn delete_table(place: Place) -> Vec<Request> {
    vec![
        (place, NfTablesMessage::NewTable(place.table()), NLM_F_CREATE),
        (place, NfTablesMessage::DeleteTable(place.table()), 0),
    ]
}

pub(super) fn new_chain(place: Place, chain: &Chain) -> Request {
    let mut message = place.chain(chain.name);
    if let Some((kind, hook, priority)) = chain.base {
        message.attributes.extend(hooked(kind, hook as u32, priority));
    }
    (place, NfTablesMessage::NewChain(message), NLM_F_CREATE)
}

pub(super) fn new_rule(place: Place, rule: &Rule) -> Request {
    let mut message = place.rule(Some(rule.chain));
    message.attributes.push(RuleAttribute::Expressions(encode::expressions(&rule.steps)));
    message.attributes.push(RuleAttribute::UserData(bytes::comment(&rule.comment)));
    let position = if rule.is_exemption() { 0 } else { NLM_F_APPEND };
    (place, NfTablesMessage::NewRule(message), NLM_F_CREATE | position)
}

fn reset(table: Table) -> Vec<Request> {
    let place = Place::from(table);
    let mut requests = delete_table(place);
    requests.push((place, NfTablesMessage::NewTable(place.table()), NLM_F_CREATE));
    requests.extend(table.chains().iter().map(|chain| new_chain(place, chain)));
    let declare =
        |(set, id): (Set, u32)| (place, NfTablesMessage::NewSet(sets::declaration(set, id)), NLM_F_CREATE);
    requests.extend(Set::of(table).into_iter().zip(1..).map(declare));
    requests
}

/// `run` is one change, or several of one kind to one set.
fn requests(run: &[Change]) -> Vec<Request> {
    let of_set = |set: Set, wrap: fn(SetElementMessage) -> NfTablesMessage, flags: u16| {
        let request = |changes: &[Change]| {
            let elements = changes.iter().filter_map(|change| match change {
                Change::Add(element) => Some(sets::whole(element)),
                Change::Delete(slot) => Some(sets::key_only(slot)),
                _ => None,
            });
            (set.table().into(), wrap(sets::elements(set, elements.collect())), flags)
        };
        run.chunks(ELEMENTS_PER_MESSAGE).map(request).collect()
    };
    match run.first() {
        None => Vec::new(),
        Some(Change::Reset(table)) => reset(*table),
        Some(Change::AddRule(table, rule)) => vec![new_rule((*table).into(), rule)],
        Some(Change::DeleteRule { place, chain, handle }) => {
            let mut message = place.rule(Some(chain));
            message.attributes.push(RuleAttribute::Handle(*handle));
            vec![(*place, NfTablesMessage::DeleteRule(message), 0)]
        }
        Some(Change::DeleteChain { place, chain }) => {
            vec![(*place, NfTablesMessage::DeleteChain(place.chain(chain)), 0)]
        }
        Some(Change::Add(element)) => of_set(element.slot.set, NfTablesMessage::NewSetElement, NLM_F_CREATE),
        Some(Change::Delete(slot)) => of_set(slot.set, NfTablesMessage::DeleteSetElement, 0),
    }
}

impl Netfilter {
    /// All or nothing, except in a user namespace: there the socket's buffer is limited, and
    /// thousands of elements take several transactions.
    pub fn commit(&self, changes: &[Change]) -> Result<()> {
        let outcome = self.send(changes);
        // A transaction that makes the table anew cannot have met a flush, which also gives ENOENT.
        if outcome.as_ref().is_err_and(|error| error.is(Errno::ENOENT))
            && changes.contains(&Change::Reset(Table::Inet))
            && let Some(found) = missing_modules().ok().and_then(|modules| host::missing_modules(&modules))
        {
            let why = std::io::Error::other(format!("{}; {}", found.cause, found.remedy));
            return Err(why).step(|| "change the nftables rules".into());
        }
        outcome
    }

    pub(super) fn send(&self, changes: &[Change]) -> Result<()> {
        let runs = changes.chunk_by(|a, b| match (a, b) {
            (Change::Add(a), Change::Add(b)) => a.slot.set == b.slot.set,
            (Change::Delete(a), Change::Delete(b)) => a.set == b.set,
            _ => false,
        });
        self.transact(runs.flat_map(requests))
    }

    /// Sends the requests as [`Self::commit`] sends changes.
    pub(super) fn transact(&self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let encode = |(place, message, flags): Request| self.channel.encode(place.message(message), flags);
        let encoded: Vec<Vec<u8>> = requests.into_iter().map(encode).collect();
        if encoded.is_empty() {
            return Ok(());
        }
        let frame = |control: ControlMessage| {
            let header =
                NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
            self.channel.encode(NetfilterMessage::new(header, control), 0)
        };
        let (begin, end) = (frame(ControlMessage::BatchBegin), frame(ControlMessage::BatchEnd));
        let send = || {
            let room = self.channel.make_room(encoded.iter().map(Vec::len).sum())?;
            let mut batch = Vec::new();
            for request in &encoded {
                if !batch.is_empty() && batch.len() + request.len() > room {
                    self.channel.send_all(&[&begin[..], &std::mem::take(&mut batch), &end].concat())?;
                }
                batch.extend(request);
            }
            self.channel.send_all(&[&begin[..], &batch, &end].concat())
        };
        send().step(|| "change the nftables rules".into())
    }
}
