//! Removing the rules that the reference plugins left, in their iptables and nftables forms.

use super::observe::Observer;
use super::{Failures, Node, Result};
use crate::kernel::firewalld;
use crate::kernel::iptables::Iptables;
use crate::kernel::nft::{Change, Listed, Place};
use crate::model::{Event, EventKind, Family, Key, Mapping, Sections};
use crate::rules::reference::{Owner, Saved};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

const MASQUERADE: Place = Place::inet("cni_plugins_masquerade");
const SPOOF_CHECK: Place = Place::bridge("nat");
const SPOOF_COMMENT: &str = "macspoofchk-";

fn hostport(family: Family) -> Place {
    Place::ip(family, "cni_hostport")
}

fn owner(key: &Key) -> Owner {
    Owner { network: key.network().into(), id: key.id().into() }
}

/// Each back end's `table` in both families, where it may have one of `chains`.
fn saved(node: &Node, table: &'static str, chains: &[&str]) -> Result<Vec<(Iptables, Saved)>> {
    let mut all = Vec::new();
    for family in Family::BOTH {
        for found in Iptables::in_use(node.netfilter()?, family, table, chains)?
            .into_iter()
            .filter(|found| found.is_installed())
        {
            all.push((found, Saved(found.save()?)));
        }
    }
    Ok(all)
}

fn delete(place: Place, rule: &Listed) -> Change {
    Change::DeleteRule { place, chain: rule.chain.clone(), handle: rule.handle }
}

/// The changes that remove the spoof check whose comment ends in `name`: container ID, `-`, interface.
fn spoof_check_removal(listed: &[Listed], name: &str) -> Vec<Change> {
    let own = listed.iter().filter(|rule| rule.comment.strip_prefix(SPOOF_COMMENT) == Some(name));
    let chains = [format!("cni-br-iface-{name}"), format!("cni-br-iface-{name}-mac")];
    let chains = chains.into_iter().filter(|chain| listed.iter().any(|rule| rule.chain == *chain));
    own.map(|rule| delete(SPOOF_CHECK, rule))
        .chain(chains.map(|chain| Change::DeleteChain { place: SPOOF_CHECK, chain }))
        .collect()
}

/// Whether the reference plugins may have rules for this ID. No program is started.
pub fn may_exist(node: &Node, key: &Key) -> Result<bool> {
    let (netfilter, chains) = (node.netfilter()?, owner(key).chains());
    for family in Family::BOTH {
        if !Iptables::in_use(netfilter, family, "nat", &chains.each_ref().map(String::as_str))?.is_empty()
            || netfilter.table(hostport(family))?.is_some()
        {
            return Ok(true);
        }
    }
    Ok(netfilter.table(MASQUERADE)?.is_some())
}

/// The mappings that the reference portmap has in iptables for each of `keys`.
pub fn mappings(node: &Node, keys: &[&Key]) -> Result<HashMap<Key, Vec<Mapping>>> {
    let tables = if keys.is_empty() { Vec::new() } else { saved(node, "nat", &["CNI-HOSTPORT-DNAT"])? };
    let of = |key: &Key| tables.iter().flat_map(|(_, saved)| saved.mappings(&owner(key))).collect();
    Ok(keys.iter().map(|key| ((*key).clone(), of(key))).collect())
}

/// Removes what the counterparts of `sections` left for one attachment, which must still own
/// `addresses`.
pub fn remove(node: &Node, key: &Key, addresses: &[IpAddr], sections: Sections) -> Result<()> {
    let (netfilter, owner, mut failures) = (node.netfilter()?, owner(key), Failures::default());
    let [masquerade, dnat, snat] = owner.chains();
    let wanted = [(masquerade, sections.link), (dnat, sections.ports), (snat, sections.ports)];
    let chains: BTreeSet<String> =
        wanted.into_iter().filter_map(|(chain, wanted)| wanted.then_some(chain)).collect();
    if !chains.is_empty() {
        let names: Vec<&str> = chains.iter().map(String::as_str).collect();
        for (table, saved) in failures.note(saved(node, "nat", &names)).into_iter().flatten() {
            failures.note(table.restore(&saved.chain_removals(&chains)));
        }
    }
    let mut changes = Vec::new();
    if sections.link {
        let comment = owner.masquerade_comment(key.ifname());
        let rules = netfilter.rules(MASQUERADE, None)?;
        changes.extend(
            rules
                .iter()
                .filter(|rule| rule.comment.starts_with(&comment))
                .map(|rule| delete(MASQUERADE, rule)),
        );
        changes.extend(spoof_check_removal(
            &netfilter.rules(SPOOF_CHECK, None)?,
            &format!("{}-{}", key.id(), key.ifname()),
        ));
    }
    for place in Family::BOTH.map(hostport).into_iter().filter(|_| sections.ports) {
        // The comment names only the container, which may be on a second network too.
        let for_us = |rule: &&Listed| {
            addresses.is_empty() || rule.addresses().iter().any(|address| addresses.contains(address))
        };
        let rules = netfilter.rules(place, None)?;
        changes.extend(
            rules
                .iter()
                .filter(|rule| rule.comment == key.id())
                .filter(for_us)
                .map(|rule| delete(place, rule)),
        );
    }
    failures.note(netfilter.commit(&changes));
    if sections.forwarding && !addresses.is_empty() {
        for (table, saved) in failures.note(saved(node, "filter", &["CNI-FORWARD"])).into_iter().flatten() {
            let own = saved.accepts().into_iter().filter(|(address, _)| addresses.contains(address));
            failures.note(table.restore(&own.map(|(_, line)| line).collect::<Vec<_>>()));
        }
        if firewalld::generation(netfilter)?.is_some() {
            for address in addresses {
                failures.note(firewalld::remove_source((*address).into()));
            }
        }
    }
    failures.finish()
}

/// Who may still need a rule. Read after the rules: the reference plugins claim and configure an
/// address before they write a rule for it.
struct Living<'a> {
    observer: Observer<'a>,
    /// The IDs of claims and of this boot's records.
    ids: HashSet<String>,
    /// The ID that each claimed or leased address belongs to.
    holders: HashMap<IpAddr, String>,
}

impl<'a> Living<'a> {
    fn read(node: &'a Node) -> Result<Self> {
        let mut living = Self { observer: Observer::new(node), ids: HashSet::new(), holders: HashMap::new() };
        for pool in node.pools([])? {
            for claim in pool.claims()? {
                living.ids.extend(claim.id.clone());
                living.holders.insert(claim.address, claim.id.unwrap_or_default());
            }
        }
        for record in node.store.records()?.iter().filter(|record| record.boot == node.boot) {
            living.ids.insert(record.key.id().into());
            living
                .holders
                .extend(record.addresses().iter().map(|address| (address.ip(), record.key.id().to_owned())));
        }
        Ok(living)
    }

    fn is_unused(&self, address: IpAddr) -> bool {
        !self.holders.contains_key(&address) && self.observer.is_unheld(address)
    }

    /// An address that has passed to somebody else does not keep its old owner's rules alive.
    fn is_gone(&self, network: &str, id: &str, addresses: &BTreeSet<IpAddr>) -> bool {
        let passed_on = |address: &IpAddr| {
            let census = self.observer.census();
            self.holders.get(address).is_some_and(|holder| !holder.is_empty())
                && census.blind.is_none()
                && census.in_sandboxes.get(address).is_none_or(|sandboxes| sandboxes.len() <= 1)
        };
        !self.ids.contains(id)
            && !addresses.is_empty()
            && addresses.iter().all(|address| passed_on(address) || self.is_unused(*address))
            && !self.observer.has_named_sandbox(network, id)
    }
}

/// Finds the reference plugins' rules whose owner is gone, and unless `dry_run` removes them.
/// Returns a line for each owner.
pub fn sweep(node: &Node, dry_run: bool) -> Result<Vec<String>> {
    let netfilter = node.netfilter()?;
    let mut nat_in_use = false;
    for family in Family::BOTH {
        let rules = netfilter.rules(Place::ip(family, "nat"), Some("POSTROUTING"))?;
        nat_in_use |= rules.iter().any(|rule| rule.comment.starts_with("name: "));
    }
    let nat = saved(node, "nat", if nat_in_use { &["POSTROUTING"] } else { &["CNI-HOSTPORT-DNAT"] })?;
    let filter = saved(node, "filter", &["CNI-FORWARD"])?;
    let mut native = Vec::new();
    for place in Family::BOTH.map(hostport).into_iter().chain([MASQUERADE]) {
        native.extend(
            netfilter
                .rules(place, None)?
                .into_iter()
                .filter(|rule| !rule.comment.is_empty())
                .map(|rule| (place, rule)),
        );
    }
    let spoof_checks = netfilter.rules(SPOOF_CHECK, None)?;
    if nat.is_empty() && filter.is_empty() && native.is_empty() && spoof_checks.is_empty() {
        return Ok(Vec::new());
    }

    let living = Living::read(node)?;
    let (mut found, mut programs, mut changes) = (BTreeSet::new(), Vec::new(), Vec::new());
    for (table, saved) in &nat {
        let gone: Vec<Owner> = saved
            .owners()
            .into_iter()
            .filter(|(owner, addresses)| living.is_gone(&owner.network, &owner.id, addresses))
            .map(|(owner, _)| owner)
            .collect();
        found.extend(
            gone.iter().map(|owner| format!("NAT rules of {:?} in network {:?}", owner.id, owner.network)),
        );
        programs.push((table, saved.chain_removals(&gone.iter().flat_map(Owner::chains).collect())));
    }
    for (table, saved) in &filter {
        let (addresses, lines): (Vec<IpAddr>, _) =
            saved.accepts().into_iter().filter(|(address, _)| living.is_unused(*address)).unzip();
        found.extend(addresses.iter().map(|address| format!("forwarding rules of {address}")));
        programs.push((table, lines));
    }
    for (place, rule) in &native {
        // The sandbox's address comes first in a masquerade rule, and last in portmap's.
        let (id, address) = match *place {
            MASQUERADE => {
                (rule.comment.rsplit("id: ").next().unwrap_or_default(), rule.addresses().first().copied())
            }
            _ => (rule.comment.as_str(), rule.addresses().last().copied()),
        };
        let per_container = *place != MASQUERADE || rule.chain == "masq_checks";
        // A long ID is cut short in the masquerade rule's comment.
        let cut_from_a_live_id = living.ids.iter().any(|live| live.starts_with(id));
        if per_container && !cut_from_a_live_id && living.is_gone("", id, &address.into_iter().collect()) {
            found.insert(format!("nftables rules of {id:?}"));
            changes.push(delete(*place, rule));
        }
    }
    for rule in spoof_checks.iter().filter(|rule| rule.chain == "PREROUTING") {
        if let (Some(name), Some(veth)) = (rule.comment.strip_prefix(SPOOF_COMMENT), rule.interface())
            && spoof_checks
                .iter()
                .filter(|other| other.chain == rule.chain && other.comment == rule.comment)
                .count()
                == 1
            && node.net.device(&veth)?.is_none()
        {
            found.insert(format!("spoof check of {name:?}"));
            changes.extend(spoof_check_removal(&spoof_checks, name));
        }
    }

    let found: Vec<String> = found.iter().map(|what| format!("reference plugins: dead {what}")).collect();
    if !dry_run {
        let mut failures = Failures::default();
        for (table, lines) in &programs {
            failures.note(table.restore(lines));
        }
        failures.note(netfilter.commit(&changes));
        failures.finish()?;
        found.iter().for_each(|line| node.log(Event::new(EventKind::Repaired, line)));
    }
    Ok(found)
}
