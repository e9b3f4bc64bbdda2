//! Letting attachments' traffic through other firewalls: iptables' FORWARD chain and firewalld.

use super::observe::Observer;
use super::{Node, Result};
use crate::kernel::firewalld;
use crate::kernel::iptables::{Backend, Iptables};
use crate::kernel::nft::Place;
use crate::model::{Event, EventKind, Family, Forwarding, Record, listed, subnet_of};
use crate::rules::forwarding::{self as rules, CHAIN, Present, Wanted};
use crate::store::Scope;
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

const SOURCES_NOTE: &str = "firewalld";

/// The subnets that this run of firewalld has been given. Asking it would take a third of a second.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Sources {
    boot: String,
    generation: u64,
    subnets: BTreeSet<IpNetwork>,
}

/// Something that another firewall lacks.
#[derive(Debug)]
pub enum Gap {
    Iptables(Iptables, Wanted),
    Firewalld { generation: u64, zones: BTreeMap<IpNetwork, String> },
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Iptables(_, wanted) => {
                write!(f, "iptables: missing forwarding rules for {}", listed(&wanted.subnets))
            }
            Self::Firewalld { zones, .. } => write!(f, "firewalld: missing sources {}", listed(zones.keys())),
        }
    }
}

fn subnets(section: &Forwarding) -> impl Iterator<Item = IpNetwork> {
    section.addresses.iter().copied().map(subnet_of)
}

/// allocnet's rules in the table. In the nft back end, no program is started to find out.
fn present(node: &Node, table: Iptables) -> Result<Present> {
    if table.backend != Backend::Nft {
        return Ok(Present::parse(&table.save()?));
    }
    let mut present = Present::default();
    for chain in ["FORWARD", CHAIN] {
        let listed = node.netfilter()?.rules(Place::ip(table.family, table.table), Some(chain))?;
        present.comments.extend(
            listed.into_iter().map(|rule| rule.comment).filter(|comment| comment.starts_with(rules::MARK)),
        );
    }
    Ok(present)
}

fn sources(node: &Node, generation: u64) -> Result<Sources> {
    let noted = node.store.note::<Sources>(SOURCES_NOTE)?;
    let valid = noted.filter(|noted| (&noted.boot, noted.generation) == (&node.boot, generation));
    Ok(valid.unwrap_or(Sources { boot: node.boot.clone(), generation, subnets: BTreeSet::new() }))
}

/// What other firewalls lack for these records. Changes nothing.
pub fn gaps<'a>(node: &Node, records: impl IntoIterator<Item = &'a Record>) -> Result<Vec<Gap>> {
    let sections: Vec<&Forwarding> =
        records.into_iter().filter_map(|record| record.forwarding.as_ref()).collect();
    let mut gaps = Vec::new();
    for family in Family::BOTH {
        let (mut wanted, mut always) = (Wanted::default(), false);
        for section in &sections {
            for subnet in subnets(section).filter(|subnet| Family::of(subnet.ip()) == family) {
                wanted.subnets.insert(subnet);
                wanted.admin_chains.insert(section.spec.admin_chain.clone());
                always |= section.spec.always;
            }
        }
        if wanted.subnets.is_empty() {
            continue;
        }
        let chains: Vec<&str> =
            ["FORWARD"].into_iter().chain(wanted.admin_chains.iter().map(String::as_str)).collect();
        let mut tables = Iptables::in_use(node.netfilter()?, family, "filter", &chains)?;
        if tables.is_empty() && always {
            tables.push(Iptables { backend: Backend::Default, family, table: "filter" });
        }
        // Without its programs, nobody can have written iptables rules that drop.
        for table in tables.into_iter().filter(|table| table.backend == Backend::Nft || table.is_installed())
        {
            if !rules::is_complete(&wanted, &present(node, table)?) && table.is_installed() {
                gaps.push(Gap::Iptables(table, wanted.clone()));
            }
        }
    }
    if !sections.is_empty()
        && let Some(generation) = firewalld::generation(node.netfilter()?)?
    {
        let given = sources(node, generation)?.subnets;
        let zones = sections
            .iter()
            .flat_map(|section| subnets(section).map(|subnet| (subnet, section.spec.firewalld_zone.clone())));
        let zones: BTreeMap<IpNetwork, String> =
            zones.filter(|(subnet, _)| !given.contains(subnet)).collect();
        if !zones.is_empty() {
            gaps.push(Gap::Firewalld { generation, zones });
        }
    }
    Ok(gaps)
}

/// Closes the gaps of one saved record, or of all. Where one has a gap, a flush has probably hit
/// the others too, so all are seen to.
pub fn ensure(node: &Node, only: Option<&Record>) -> Result<()> {
    if only.is_some_and(|record| record.forwarding.is_none()) {
        return Ok(());
    }
    let _lock = node.store.lock(Scope::Forwarding)?;
    if only.is_some() && gaps(node, only)?.is_empty() {
        return Ok(());
    }
    for gap in gaps(node, &node.current_records()?)? {
        match &gap {
            Gap::Iptables(table, wanted) => {
                let saved = table.save()?;
                if rules::is_refused(&saved) {
                    let why = "iptables refuses its filter table, which holds native nftables rules";
                    let remedy = "if FORWARD drops, accept the subnets there yourself";
                    node.log(Event::new(EventKind::Warned, format!("{gap}, and {why}; {remedy}")));
                    continue;
                }
                let add = |saved: &str| table.restore(&rules::additions(wanted, &Present::parse(saved)));
                // Nomad creates the admin chain too, and may do so between the two programs.
                add(&saved).or_else(|_| add(&table.save()?))?;
            }
            Gap::Firewalld { generation, zones } => {
                let mut sources = sources(node, *generation)?;
                for (subnet, zone) in zones {
                    firewalld::add_source(zone, *subnet)?;
                    sources.subnets.insert(*subnet);
                }
                node.store.save_note(SOURCES_NOTE, &sources)?;
            }
        }
        node.log(Event::new(EventKind::Repaired, gap.to_string()));
    }
    Ok(())
}

/// Removes the iptables accepts of subnets that no lease and no sandbox is in.
pub fn prune(node: &Node) -> Result<()> {
    for family in Family::BOTH {
        let tables = Iptables::in_use(node.netfilter()?, family, "filter", &[CHAIN])?;
        for table in tables.into_iter().filter(|table| table.is_installed()) {
            let unused = |present: &Present| -> Result<Vec<IpNetwork>> {
                let mut subnets = Vec::from_iter(present.subnets());
                if !subnets.is_empty() {
                    let used: BTreeSet<IpNetwork> =
                        node.current_records()?.iter().flat_map(Record::addresses).map(subnet_of).collect();
                    subnets.retain(|subnet| !used.contains(subnet));
                }
                Ok(subnets)
            };
            let mut candidates = unused(&present(node, table)?)?;
            let observer = Observer::new(node);
            candidates.retain(|subnet| {
                let census = observer.census();
                census.blind.is_none() && !census.in_sandboxes.keys().any(|address| subnet.contains(*address))
            });
            if candidates.is_empty() {
                continue;
            }
            // An ADD saves its record before it takes this lock to look for the rules.
            let _lock = node.store.lock(Scope::Forwarding)?;
            let present = present(node, table)?;
            for subnet in unused(&present)?.into_iter().filter(|subnet| candidates.contains(subnet)) {
                table.restore(&rules::removals(subnet, &present))?;
                node.log(Event::new(
                    EventKind::Repaired,
                    format!("iptables: removed the forwarding rules of the unused {subnet}"),
                ));
            }
        }
    }
    Ok(())
}
