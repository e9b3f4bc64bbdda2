//! Bringing the nftables tables in line with the records: for one attachment, or for all.
//! Everything that changes them runs under the host lock.

use super::claimants;
use crate::kernel::conntrack::{Flows, Target};
use crate::kernel::nft::{Change, Listed};
use crate::model::{Event, EventKind, Origin, Record, Sections, is_own_veth, subnet_of};
use crate::ops::liveness::observe::Observer;
use crate::ops::{Node, Result};
use crate::plan::ports::Claimants;
use crate::rules::elements::{self, Element, Item, Set, Slot};
use crate::rules::layout::{self, Rule, Table};
use crate::store::HostLock;
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::net::IpAddr;

/// Up to this many elements are asked for one by one; beyond it their sets are listed.
const MAX_LOOKUPS: usize = 64;

type Elements = BTreeMap<Slot, Element>;

fn by_slot(elements: impl IntoIterator<Item = Element>) -> Elements {
    // Collecting would first gather and sort a copy of them all.
    let mut slots = Elements::new();
    slots.extend(elements.into_iter().map(|element| (element.slot.clone(), element)));
    slots
}

fn missing<'a>(wanted: impl IntoIterator<Item = &'a Rule>, listed: &[Listed]) -> Vec<&'a Rule> {
    let mut seen: HashSet<(&str, &str)> =
        listed.iter().map(|rule| (rule.chain.as_str(), rule.comment.as_str())).collect();
    wanted.into_iter().filter(|rule| seen.insert((rule.chain, &rule.comment))).collect()
}

/// Whether the table has this boot's stamp and all its fixed rules.
fn is_intact(node: &Node, table: Table, listed: &[Listed]) -> bool {
    missing(&layout::fixed(table, &node.boot), listed).is_empty()
}

/// The changes that turn `present` into `wanted`. An element that `may_remove` protects stays.
fn difference(wanted: &Elements, present: &Elements, may_remove: impl Fn(&Element) -> bool) -> Vec<Change> {
    let stale = present.values().filter(|element| wanted.get(&element.slot) != Some(element));
    let removed: BTreeSet<&Slot> =
        stale.filter(|element| may_remove(element)).map(|element| &element.slot).collect();
    let added = wanted
        .values()
        .filter(|element| !present.contains_key(&element.slot) || removed.contains(&element.slot));
    removed
        .iter()
        .map(|slot| Change::Delete((*slot).clone()))
        .chain(added.cloned().map(Change::Add))
        .collect()
}

/// The flows that `changes` to the `present` elements leave with a wrong translation. A TCP
/// connection is left to finish.
fn outdated_flows(changes: &[Change], present: &Elements) -> Flows {
    let mapping = |element: &Element| Some((element.slot.sticky_socket()?, element.target?));
    let (mut removed, mut added) = (BTreeMap::new(), BTreeMap::new());
    for change in changes {
        match change {
            Change::Delete(slot) => removed.extend(present.get(slot).and_then(mapping)),
            Change::Add(element) => added.extend(mapping(element)),
            _ => {}
        }
    }
    // Until a port changed hands, its flows all went to the former holder.
    let mapped = added.iter().filter(|(socket, _)| !removed.contains_key(socket));
    Flows {
        mapped: mapped.map(|(&socket, &address)| (socket, Target { address, is_new: false })).collect(),
        unmapped: removed.into_iter().filter(|(socket, former)| added.get(socket) != Some(former)).collect(),
        ..Flows::default()
    }
}

fn read_slots(node: &Node, slots: &BTreeSet<Slot>) -> Result<Elements> {
    let netfilter = node.netfilter()?;
    let mut found = Vec::new();
    if slots.len() <= MAX_LOOKUPS {
        for slot in slots {
            found.extend(netfilter.element(slot)?);
        }
    } else {
        for set in slots.iter().map(|slot| slot.set).collect::<BTreeSet<Set>>() {
            found
                .extend(netfilter.elements(set)?.into_iter().filter(|element| slots.contains(&element.slot)));
        }
    }
    Ok(by_slot(found))
}

/// An element's owner without a readable record may be alive, and its veth is the proof.
fn has_veth(node: &Node, element: &Element) -> bool {
    is_own_veth(element.owner()) && !matches!(node.net.device(element.owner()), Ok(None))
}

fn is_served(record: &Record) -> bool {
    record.active_link().is_some() || record.active_ports().is_some()
}

/// Moves one attachment's rules from `before` to `after`, and with them those of the other
/// claimants of its ports. Rebuilds everything if the table is not intact, one of the ports has a
/// holder without a record, or an address may have passed on. Returns the flows to forget once the
/// lock is released.
pub fn apply(node: &Node, host: &HostLock, before: &Record, after: &Record) -> Result<Flows> {
    let versions = [before].into_iter().filter(|before| *before != after).chain([after]);
    let mut slots: BTreeSet<Slot> =
        versions.flat_map(|record| elements::of(record, |_| true)).map(|element| element.slot).collect();
    let numbers: BTreeSet<u16> =
        claimants::port_numbers(before).union(&claimants::port_numbers(after)).copied().collect();
    let shared = layout::shared(after);
    if slots.is_empty() && numbers.is_empty() && shared.is_empty() {
        return Ok(Flows::default());
    }
    let listed = node.netfilter()?.rules(Table::Inet.into(), None)?;
    let uses_bridge_table = slots.iter().any(|slot| slot.set.table() == Table::Bridge);
    if !is_intact(node, Table::Inet, &listed)
        || (uses_bridge_table
            && !is_intact(node, Table::Bridge, &node.netfilter()?.rules(Table::Bridge.into(), None)?))
    {
        // With the most mappings, the rebuild needs this memory.
        drop(slots);
        let drift = drift(node, Some(after))?;
        // A boot's first attachment finds no table, which is no fault.
        if drift.served <= 1 && !is_served(before) {
            return Ok(node.netfilter()?.commit(&drift.changes).map(|()| drift.flows)?);
        }
        return commit(node, host, drift);
    }

    let rivals = claimants::others(node, &after.key, &numbers)?;
    let claimants = Claimants::of(rivals.iter().chain([after]));
    let mut wanted = by_slot(elements::of(after, |binding| claimants.holds(after, binding)));
    for rival in &rivals {
        let shared_ports =
            || rival.bindings().iter().filter(|binding| numbers.contains(&binding.socket.host_port));
        slots.extend(shared_ports().map(|binding| Slot::of_port(binding.socket)));
        let held = elements::of(rival, |binding| {
            numbers.contains(&binding.socket.host_port) && claimants.holds(rival, binding)
        });
        wanted.extend(by_slot(held.into_iter().filter(|element| element.target.is_some())));
    }
    let present = read_slots(node, &slots)?;
    let known: HashMap<String, &Record> =
        rivals.iter().chain([after]).map(|record| (record.key.veth(), record)).collect();
    let is_in_place = wanted == present;
    if !is_in_place
        && (meets_an_unknown_owner(node, &wanted, &present, &known)?
            || (contests_an_address(&wanted, &present) && !Observer::new(node).may_be_attached(after)?))
    {
        return rebuild(node, host, Some(after));
    }
    let may_remove = |element: &Element| match known.get(element.owner()) {
        // A rival may have the address by now, and only its ports are among the wanted.
        Some(owner) => {
            owner.key == after.key || element.target.is_some() || wanted.contains_key(&element.slot)
        }
        None => wanted.contains_key(&element.slot) && !has_veth(node, element),
    };

    let mut changes: Vec<Change> = missing(&shared, &listed)
        .into_iter()
        .map(|rule| Change::AddRule(Table::Inet, rule.clone()))
        .collect();
    if !is_in_place {
        changes.extend(difference(&wanted, &present, may_remove));
    }
    node.netfilter()?.commit(&changes)?;
    log_takeovers(node, &changes, &known, after);
    Ok(outdated_flows(&changes, &present))
}

/// Whether a wanted mapping would take traffic from one whose owner is not `known`. It takes all
/// the records to tell whether that owner is gone.
fn meets_an_unknown_owner(
    node: &Node,
    wanted: &Elements,
    present: &Elements,
    known: &HashMap<String, &Record>,
) -> Result<bool> {
    let new = wanted.keys().filter(|slot| !present.contains_key(slot));
    let wider = new.filter_map(Slot::on_every_address).filter(|slot| !wanted.contains_key(slot));
    let overridden = read_slots(node, &wider.collect())?;
    let replaced =
        present.values().filter(|element| element.target.is_some() && wanted.contains_key(&element.slot));
    Ok(replaced.chain(overridden.values()).any(|element| !known.contains_key(element.owner())))
}

/// Whether another attachment's element stands for an address that is `wanted`. It takes all the
/// records to tell who has the address by now.
fn contests_an_address(wanted: &Elements, present: &Elements) -> bool {
    let mut of_addresses = wanted.values().filter(|element| element.target.is_none());
    of_addresses
        .any(|element| present.get(&element.slot).is_some_and(|found| found.owner() != element.owner()))
}

/// Logs each port that `changes` pass from `former` to another of the records, known by their veths.
fn log_takeovers(node: &Node, changes: &[Change], known: &HashMap<String, &Record>, former: &Record) {
    for change in changes {
        if let Change::Add(element @ Element { slot: Slot { item: Item::Port(socket), .. }, .. }) = change
            && let Some(heir) = known.get(element.owner()).filter(|heir| heir.key != former.key)
        {
            let event = Event::for_record(
                EventKind::Attached,
                heir,
                format!("takes over {socket} from {}", former.key.id()),
            );
            node.log(Event { ports: vec![*socket], ..event });
        }
    }
}

/// Removes the elements of `sections` that name an attachment whose record is lost.
pub fn purge(node: &Node, record: &Record, sections: Sections) -> Result<()> {
    let (netfilter, owner) = (node.netfilter()?, record.key.veth());
    for set in Table::BOTH.into_iter().flat_map(Set::of).filter(|set| set.belongs_to(sections)) {
        if netfilter.elements(set)?.iter().any(|element| element.owner() == owner) {
            let flows = rebuild(node, &node.store.lock_host()?, Some(record))?;
            node.forget(flows);
            break;
        }
    }
    Ok(())
}

/// How the tables differ from the records.
#[derive(Debug, Default)]
pub struct Drift {
    changes: Vec<Change>,
    flows: Flows,
    /// Rules and elements that attachments need and the kernel lacks.
    pub missing: usize,
    /// Those that nobody needs.
    pub stale: usize,
    /// How many attachments the tables serve.
    served: usize,
}

impl Drift {
    /// `subnets` has the subnet of each attachment's address.
    fn of(changes: Vec<Change>, mut flows: Flows, subnets: &HashMap<IpAddr, IpNetwork>) -> Self {
        let (mut missing, mut stale) = (0, 0);
        for change in &changes {
            match change {
                Change::Add(Element {
                    slot: Slot { set: Set::Masquerade(_), item: Item::Address(address) },
                    ..
                }) => {
                    flows.unmasqueraded.extend(subnets.get(address).map(|subnet| (*address, *subnet)));
                    missing += 1;
                }
                Change::Add(_) | Change::AddRule(..) => missing += 1,
                Change::Reset(_) => {}
                _ => stale += 1,
            }
        }
        Self { changes, flows, missing, stale, served: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nftables: {} missing and {} stale rules and elements", self.missing, self.stale)
    }
}

/// Compares the tables with all records, of which `latest` replaces its own. Without the host
/// lock, a call in progress shows as drift.
pub fn drift(node: &Node, latest: Option<&Record>) -> Result<Drift> {
    let (others, all_known) = node.records_except(latest.map(|latest| &latest.key))?;
    drift_from(node, &Vec::from_iter(latest.into_iter().chain(&others)), all_known)
}

/// As [`drift`], from records that were read already. `all_known` says that none was unreadable.
pub fn drift_from(node: &Node, records: &[&Record], all_known: bool) -> Result<Drift> {
    let owners: HashSet<String> = records.iter().map(|record| record.key.veth()).collect();
    let records = || records.iter().copied().filter(|record| node.is_current(record));
    let all_known = all_known && records().all(|record| record.origin() != Origin::Rebuilt);
    let claimants = Claimants::of(records());
    let mut seen = HashSet::new();
    let shared: Vec<Rule> =
        records().flat_map(layout::shared).filter(|rule| seen.insert(rule.comment.clone())).collect();
    let addresses: HashMap<_, _> =
        records().flat_map(Record::addresses).map(|address| (address.ip(), subnet_of(address))).collect();

    let (netfilter, observer) = (node.netfilter()?, Observer::new(node));
    let (mut changes, mut flows) = (Vec::new(), Flows::default());
    let (mut inet, mut bridge) = (Elements::new(), Elements::new());
    for record in records() {
        for element in elements::of(record, |binding| claimants.holds(record, binding)) {
            let wanted = if element.slot.set.table() == Table::Inet { &mut inet } else { &mut bridge };
            // Two records may name one address, and an element goes with the record that it names.
            let owner_of = |taken: &Element| records().find(|other| other.key.veth() == taken.owner());
            match wanted.get(&element.slot).and_then(owner_of) {
                Some(other) if observer.precedence(other)? > observer.precedence(record)? => {}
                _ => drop(wanted.insert(element.slot.clone(), element)),
            }
        }
    }
    for (table, mut wanted) in [(Table::Inet, inet), (Table::Bridge, bridge)] {
        let shared = if table == Table::Inet { &shared[..] } else { &[] };
        if wanted.is_empty() && shared.is_empty() && netfilter.table(table.into())?.is_none() {
            continue;
        }
        let (mut listed, mut present) = (netfilter.rules(table.into(), None)?, Elements::new());
        let (fixed, intact) = (layout::fixed(table, &node.boot), is_intact(node, table, &listed));
        for set in Set::of(table) {
            for element in netfilter.elements(set)? {
                // Only what differs is kept, so that a pass does not hold each element twice.
                if intact && wanted.get(&element.slot) == Some(&element) {
                    wanted.remove(&element.slot);
                } else {
                    present.insert(element.slot.clone(), element);
                }
            }
        }
        let serves_a_sandbox = |element: &Element| {
            intact
                && element
                    .address()
                    .is_some_and(|address| !addresses.contains_key(&address) && !observer.is_unheld(address))
        };
        let unrecorded = present.values().filter(|element| !owners.contains(element.owner()));
        let spared = by_slot(
            unrecorded.filter(|element| has_veth(node, element) || serves_a_sandbox(element)).cloned(),
        );
        let prune = all_known && spared.is_empty();
        let overrides =
            |slot: &Slot| slot.on_every_address().is_some_and(|wider| spared.contains_key(&wider));
        wanted.retain(|slot, _| !overrides(slot) || present.contains_key(slot));
        wanted.extend(spared);
        if !intact {
            changes.push(Change::Reset(table));
            (listed, present) = Default::default();
        }
        let needed = || fixed.iter().chain(shared);
        changes
            .extend(missing(needed(), &listed).into_iter().map(|rule| Change::AddRule(table, rule.clone())));
        if prune {
            changes.extend(surplus(node, table, needed(), &listed));
        }
        let of_elements = difference(&wanted, &present, |_| true);
        flows.extend(outdated_flows(&of_elements, &present));
        changes.extend(of_elements);
    }
    Ok(Drift {
        served: records().filter(|record| is_served(record)).count(),
        ..Drift::of(changes, flows, &addresses)
    })
}

/// The changes that remove the `listed` rules which are not `needed`.
fn surplus<'a>(
    node: &Node,
    table: Table,
    needed: impl Iterator<Item = &'a Rule>,
    listed: &[Listed],
) -> Vec<Change> {
    let needed: HashSet<(&str, &str)> = needed.map(|rule| (rule.chain, rule.comment.as_str())).collect();
    // route_localnet stays on for as long as the interface exists, and so must its guard.
    let guards = |rule: &Listed| {
        layout::guarded_interface(&rule.comment)
            .is_some_and(|name| !matches!(node.net.device(name), Ok(None)))
    };
    listed
        .iter()
        .filter(|rule| !needed.contains(&(&rule.chain, &rule.comment)) && !guards(rule))
        .map(|rule| Change::DeleteRule {
            place: table.into(),
            chain: rule.chain.clone(),
            handle: rule.handle,
        })
        .collect()
}

/// Applies [`drift`]. Returns the flows to forget once the lock is released.
pub fn rebuild(node: &Node, host: &HostLock, latest: Option<&Record>) -> Result<Flows> {
    commit(node, host, drift(node, latest)?)
}

fn commit(node: &Node, _host: &HostLock, drift: Drift) -> Result<Flows> {
    if !drift.is_empty() {
        node.netfilter()?.commit(&drift.changes)?;
        node.log(Event::new(EventKind::Repaired, drift.to_string()));
    }
    Ok(drift.flows)
}
