//! Tables that are only ever replaced or removed as a whole.

use super::batch::{ELEMENTS_PER_MESSAGE, Request, delete_table, new_chain, new_rule};
use super::{Listed, Netfilter, Place, sets};
use crate::kernel::Result;
use crate::kernel::netlink::octets;
use crate::rules::layout::{Rule, WholeTable};
use netlink_packet_netfilter::nftables::{
    DataAttribute, ListAttribute, NfTablesMessage, SetAttribute, SetDescription, SetElementAttribute,
    SetMessage,
};
use rtnetlink::packet_core::NLM_F_CREATE;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

/// A [`Place`] needs a static name. A process meets few table names, and leaks each only once.
fn place(name: &str) -> Place {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    Place::inet(name)
}

fn new_set(place: Place, table: &WholeTable) -> Vec<Request> {
    let (name, family) = table.set;
    let (kind, length) = sets::address(family);
    let attributes = vec![
        SetAttribute::Table(table.name.clone()),
        SetAttribute::Name(name.into()),
        SetAttribute::Id(1),
        SetAttribute::KeyType(kind),
        SetAttribute::KeyLen(length),
        // Told the size, the kernel picks a fixed hash table, whose look-ups are faster.
        SetAttribute::Description(vec![SetDescription::Size(table.elements.len() as u32)]),
    ];
    let element = |address: &&IpAddr| {
        ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(octets(**address)))])
    };
    let fill = |addresses: &[&IpAddr]| {
        NfTablesMessage::NewSetElement(sets::message(
            &table.name,
            name,
            addresses.iter().map(element).collect(),
        ))
    };
    let addresses = Vec::from_iter(&table.elements);
    let messages = [NfTablesMessage::NewSet(SetMessage { attributes })].into_iter();
    let messages = messages.chain(addresses.chunks(ELEMENTS_PER_MESSAGE).map(fill));
    messages.map(|message| (place, message, NLM_F_CREATE)).collect()
}

impl Netfilter {
    pub fn replace_table(&self, table: &WholeTable) -> Result<()> {
        let place = place(&table.name);
        let mut requests = delete_table(place);
        requests.push((place, NfTablesMessage::NewTable(place.table()), NLM_F_CREATE));
        requests.extend(table.chains.iter().map(|chain| new_chain(place, chain)));
        requests.extend(new_set(place, table));
        requests.extend(table.rules.iter().map(|rule| new_rule(place, rule)));
        self.transact(requests)
    }

    pub fn remove_table(&self, name: &str) -> Result<()> {
        self.transact(delete_table(place(name)))
    }

    pub fn append_rule(&self, table: &str, rule: &Rule) -> Result<()> {
        self.transact([new_rule(place(table), rule)])
    }

    /// The rules of one chain of such a table, or of all its chains.
    pub fn rules_of(&self, table: &str, chain: Option<&str>) -> Result<Vec<Listed>> {
        self.rules(place(table), chain)
    }
}
