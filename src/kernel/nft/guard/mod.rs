//! Reading and changing the guard's tables.

mod sets;
mod steps;

use super::batch::{ELEMENTS_PER_MESSAGE, Request, delete_table, hooked};
use super::uapi::*;
use super::{Netfilter, Place, bytes};
use crate::kernel::netlink::Attributes;
use crate::kernel::{Error, Result, Step as _};
use crate::rules::guard::plan::Change;
use crate::rules::guard::values::{Chain, Element, Set, Step};
use crate::rules::guard::{Layout, REFUSE, TABLE_NAME};
use crate::rules::layout::Table;
use netlink_packet_netfilter::nftables::{NfTablesMessage, RuleAttribute};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};
use std::io;
use steps::Rewriting;

/// What the guard needs of the kernel beyond nftables itself, each with a statement that uses it.
const FEATURES: [(&str, Table, Step); 4] = [
    ("the bridge family of the module nf_tables (CONFIG_NF_TABLES_BRIDGE)", Table::Bridge, Step::Return),
    ("the module nft_ct", Table::Inet, Step::Established),
    ("the module nft_reject_inet", Table::Inet, Step::Prohibit),
    ("the module nft_fib_inet", Table::Inet, Step::ToBroadcastAddress),
];

impl Place {
    pub fn guard(table: Table) -> Self {
        Self { name: TABLE_NAME, ..table.into() }
    }
}

fn create_table(place: Place, layout: &Layout) -> Vec<Request> {
    let chains = layout.chains.iter().map(|chain| {
        let mut message = place.chain(&chain.name);
        message
            .attributes
            .extend(chain.hook.iter().flat_map(|(hook, priority)| hooked("filter", *hook as u32, *priority)));
        NfTablesMessage::NewChain(message)
    });
    let sets =
        layout.sets.iter().zip(1..).map(|(set, id)| NfTablesMessage::NewSet(sets::declaration(set, id)));
    let messages = [NfTablesMessage::NewTable(place.table())].into_iter().chain(chains).chain(sets);
    messages.map(|message| (place, message, NLM_F_CREATE)).collect()
}

fn replace_rules(place: Place, chains: &[Chain], rewriting: Rewriting) -> Vec<Request> {
    // A deletion that names no chain empties them all.
    let mut requests = vec![(place, NfTablesMessage::DeleteRule(place.rule(None)), 0)];
    for chain in chains {
        for rule in &chain.rules {
            let mut message = place.rule(Some(&chain.name));
            message.attributes.push(RuleAttribute::Expressions(steps::expressions(&rule.steps, rewriting)));
            message.attributes.push(RuleAttribute::UserData(bytes::comment(&rule.comment)));
            requests.push((place, NfTablesMessage::NewRule(message), NLM_F_CREATE | NLM_F_APPEND));
        }
    }
    requests
}

/// `run` is one change, or several of one kind to one set.
fn requests(run: &[Change], rewriting: Rewriting) -> Vec<Request> {
    let elements = || {
        run.iter().filter_map(|change| match change {
            Change::Add(element) | Change::Delete(element) => Some(element),
            _ => None,
        })
    };
    match run.first() {
        None => Vec::new(),
        Some(Change::DeleteTable(table)) => delete_table(Place::guard(*table)),
        Some(Change::CreateTable(table, layout)) => create_table(Place::guard(*table), layout),
        Some(Change::ReplaceRules(table, chains)) => replace_rules(Place::guard(*table), chains, rewriting),
        Some(Change::Add(Element { set, .. })) => {
            let message = NfTablesMessage::NewSetElement(sets::message(set, elements().map(sets::whole)));
            vec![(Place::guard(set.table), message, NLM_F_CREATE | NLM_F_EXCL)]
        }
        Some(Change::Delete(Element { set, .. })) => {
            let message =
                NfTablesMessage::DeleteSetElement(sets::message(set, elements().map(sets::key_only)));
            vec![(Place::guard(set.table), message, 0)]
        }
    }
}

/// The packets that a counter has seen, from the attributes of its expression.
fn packets(counter: Attributes) -> u64 {
    counter.array(NFTA_COUNTER_PACKETS).map_or(0, u64::from_be_bytes)
}

impl Netfilter {
    /// One transaction, as [`Netfilter::commit`] makes it.
    pub fn commit_guard(&self, changes: &[Change]) -> Result<()> {
        match self.send_guard(changes, Rewriting::Allowed) {
            Err(error) if error.is(Errno::EPERM) => self.send_guard(changes, Rewriting::Forbidden),
            outcome => outcome,
        }
    }

    fn send_guard(&self, changes: &[Change], rewriting: Rewriting) -> Result<()> {
        let runs = changes.chunk_by(|a, b| match (a, b) {
            (Change::Add(a), Change::Add(b)) | (Change::Delete(a), Change::Delete(b)) => a.set == b.set,
            _ => false,
        });
        self.transact(
            runs.flat_map(|run| run.chunks(ELEMENTS_PER_MESSAGE)).flat_map(|run| requests(run, rewriting)),
        )
    }

    /// Fails with a transaction's `error`, or with a better error that names the missing kernel feature.
    /// The kernel gives only a number, so each feature is tried in a table that never takes effect.
    pub fn explain_guard_failure<T>(&self, error: Error) -> Result<T> {
        let may_be_missing = |error: &Error| {
            [Errno::ENOENT, Errno::EOPNOTSUPP, Errno::EAFNOSUPPORT].iter().any(|errno| error.is(*errno))
        };
        let is_missing = |(_, table, step): &(&str, Table, Step)| {
            let place = Place { name: "allocnet_probe", ..(*table).into() };
            let mut chain = Chain::on_hook("input", libc::NF_INET_LOCAL_IN, 0);
            chain.add("probe", [step.clone()]);
            let layout = Layout { sets: Vec::new(), chains: vec![chain] };
            let probe = [
                create_table(place, &layout),
                replace_rules(place, &layout.chains, Rewriting::Forbidden),
                delete_table(place),
            ];
            self.transact(probe.into_iter().flatten()).is_err_and(|error| may_be_missing(&error))
        };
        match may_be_missing(&error).then(|| FEATURES.into_iter().find(is_missing)).flatten() {
            Some((feature, ..)) => Err(io::Error::other(format!(
                "this kernel lacks {feature}; load it with modprobe, or turn addressGuard and egress off"
            )))
            .step(|| "filter the workloads' traffic".into()),
            None => Err(error),
        }
    }

    /// The element that has the key of `wanted`, whoever owns it.
    pub fn guard_element(&self, wanted: &Element) -> Result<Option<Element>> {
        let request = NfTablesMessage::GetSetElement(sets::message(&wanted.set, [sets::key_only(wanted)]));
        let reply = self.fetch(Place::guard(wanted.set.table), request)?;
        Ok(reply.and_then(|reply| sets::read(&wanted.set, &reply).pop()).map(|(element, _)| element))
    }

    /// A set's elements, each with the packets that it has counted.
    pub fn guard_elements(&self, set: &Set) -> Result<Vec<(Element, u64)>> {
        let request = NfTablesMessage::GetSetElement(sets::message(set, []));
        let mut elements =
            self.list(Place::guard(set.table), request, |reply| Some(sets::read(set, reply)))?.concat();
        // A hash table that is resized during the dump repeats some elements.
        elements.sort();
        elements.dedup_by(|a, b| a.0 == b.0);
        Ok(elements)
    }

    /// Each network that `table` serves, with the number of its packets that the table has turned away.
    pub fn guard_refusals(&self, table: Table) -> Result<Vec<(String, u64)>> {
        let rules = self.rules(Place::guard(table), Some(REFUSE))?;
        let counted = rules
            .iter()
            .filter_map(|rule| Some((rule.comment.clone(), packets(rule.of_kind("counter").next()?))));
        Ok(counted.collect())
    }
}
