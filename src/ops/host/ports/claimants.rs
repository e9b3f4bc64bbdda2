//! The attachments that claim a host port: finding them, and saving a record so that it is found.

use crate::model::{Key, Record};
use crate::ops::{Node, Result};
use crate::plan::ports::Claimants;
use crate::store::{HostLock, Stored};
use std::collections::BTreeSet;

/// Dormant ports count, since their claims return with the host's address.
pub fn port_numbers(record: &Record) -> BTreeSet<u16> {
    let bindings = record.ports.iter().flat_map(|section| section.bindings.iter().chain(&section.dormant));
    bindings.map(|binding| binding.socket.host_port).collect()
}

/// The other attachments of this boot that claim one of the ports.
pub fn others(node: &Node, key: &Key, numbers: &BTreeSet<u16>) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for other in node.store.port_claimants(numbers)?.keys().filter(|other| *other != key) {
        records.extend(node.store.load(other)?.record().filter(|record| node.is_current(record)));
    }
    Ok(records)
}

/// The index goes first: it may name too much, and never too little.
pub fn save(node: &Node, _host: &HostLock, record: &Record) -> Result<()> {
    node.store.index_ports(&record.key, &port_numbers(record))?;
    Ok(node.store.save_if_changed(record)?)
}

/// Saves a record whose ports were read from the kernel. It holds those ports, so it is ranked first
/// for each that is not on record yet: also ahead of claimants that a wiped index does not name.
pub fn save_ahead(node: &Node, record: &mut Record) -> Result<()> {
    const AHEAD_OF_ORDINARY_CLAIMS: i64 = i64::MIN / 2;
    let host = node.store.lock_host()?;
    let rivals = others(node, &record.key, &port_numbers(record))?;
    let claimants = Claimants::of(&rivals);
    let is_ranked = node.store.load(&record.key)?.record().is_some_and(|stored| stored.ports == record.ports);
    for binding in record.ports.iter_mut().filter(|_| !is_ranked).flat_map(|section| &mut section.bindings) {
        binding.rank =
            claimants.first_rank(&record.key, &binding.socket).unwrap_or(0).min(AHEAD_OF_ORDINARY_CLAIMS);
    }
    save(node, &host, record)
}

/// Makes the port index match the records, if `records`, which may be out of date, show a difference.
pub fn reindex(node: &Node, records: &[&Record]) -> Result<()> {
    let entries = |records: &[&Record]| -> BTreeSet<(u16, Key)> {
        let current = records.iter().filter(|record| record.boot == node.boot);
        current
            .flat_map(|record| port_numbers(record).into_iter().map(|port| (port, record.key.clone())))
            .collect()
    };
    if node.store.indexed_ports()? == entries(records) {
        return Ok(());
    }
    let _host = node.store.lock_host()?;
    // One listing saves a try at each of the thousands of records that a reboot may have ended.
    let stored = BTreeSet::from_iter(node.store.keys()?);
    let unreadable = |key: &Key| {
        stored.contains(key) && !matches!(node.store.load(key), Ok(Stored::Record(_) | Stored::Missing))
    };
    Ok(node.store.reindex_ports(&entries(&Vec::from_iter(&node.store.records()?)), unreadable)?)
}
