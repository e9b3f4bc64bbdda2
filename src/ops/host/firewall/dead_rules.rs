//! Finding and removing those of the reference plugins' rules whose owner is gone.

use super::leftovers::{
    MASQUERADE, SPOOF_CHECK, SPOOF_COMMENT, delete, hostport, may_exist, saved, spoof_check_removal,
};
use crate::kernel::nft::{Change, Listed, Place};
use crate::kernel::programs::firewalld::Firewalld;
use crate::kernel::programs::iptables::Iptables;
use crate::model::{Event, EventKind, Family, Record, Spec};
use crate::ops::host::address::ownership::HostOwnership;
use crate::ops::{Failures, Node, Result};
use crate::rules::reference::Saved;
use crate::store::AttachmentLock;
use crate::store::cni::libcni;
use std::collections::BTreeSet;
use std::net::IpAddr;

/// The reference plugins' rules, in all their forms.
struct Present {
    nat: Vec<(Iptables, Saved)>,
    filter: Vec<(Iptables, Saved)>,
    nftables: Vec<(Place, Listed)>,
    spoof_checks: Vec<Listed>,
}

impl Present {
    fn read(node: &Node) -> Result<Self> {
        let netfilter = node.netfilter()?;
        let mut nat_in_use = false;
        for family in Family::BOTH {
            let rules = netfilter.rules(Place::ip(family, "nat"), Some("POSTROUTING"))?;
            nat_in_use |= rules.iter().any(|rule| rule.comment.starts_with("name: "));
        }
        let nat = saved(node, "nat", if nat_in_use { &["POSTROUTING"] } else { &["CNI-HOSTPORT-DNAT"] })?;
        let filter = saved(node, "filter", &["CNI-FORWARD"])?;
        let mut nftables = Vec::new();
        for place in Family::BOTH.map(hostport).into_iter().chain([MASQUERADE]) {
            let rules = netfilter.rules(place, None)?.into_iter();
            nftables.extend(rules.filter(|rule| !rule.comment.is_empty()).map(|rule| (place, rule)));
        }
        Ok(Self { nat, filter, nftables, spoof_checks: netfilter.rules(SPOOF_CHECK, None)? })
    }

    fn is_empty(&self) -> bool {
        self.nat.is_empty()
            && self.filter.is_empty()
            && self.nftables.is_empty()
            && self.spoof_checks.is_empty()
    }
}

/// The sandbox addresses that the reference plugins' rules serve.
pub struct Served {
    translated: BTreeSet<IpAddr>,
    /// Nothing where firewalld may forward in their place.
    forwarded: Option<BTreeSet<IpAddr>>,
}

impl Served {
    pub fn read(node: &Node) -> Result<Self> {
        let Present { nat, filter, nftables, .. } = Present::read(node)?;
        let in_iptables = nat.iter().flat_map(|(_, saved)| saved.owners().into_values().flatten());
        let translated = in_iptables.chain(nftables.iter().flat_map(|(_, rule)| rule.addresses())).collect();
        let accepted = filter.iter().flat_map(|(_, saved)| saved.accepts()).map(|(address, _)| address);
        Ok(Self {
            translated,
            forwarded: Firewalld::find(node.netfilter()?)?.is_none().then(|| accepted.collect()),
        })
    }

    /// Whether the attachment has rules of each kind that `spec` asks for.
    pub fn covers(&self, record: &Record, spec: &Spec) -> bool {
        let is_in =
            |set: &BTreeSet<IpAddr>| record.addresses().iter().any(|address| set.contains(&address.ip()));
        let translates = spec.link.as_ref().is_some_and(|link| link.ip_masq)
            || (spec.ports.is_some() && !record.bindings().is_empty());
        (!translates || is_in(&self.translated))
            && (spec.forwarding.is_none() || self.forwarded.as_ref().is_none_or(is_in))
    }
}

/// The rules whose owner is gone, and what removes them.
#[derive(Default)]
struct Dead {
    descriptions: BTreeSet<String>,
    iptables: Vec<(Iptables, Vec<String>)>,
    nftables: Vec<Change>,
}

impl Dead {
    fn find_nat(&mut self, owners: &HostOwnership, table: Iptables, saved: &Saved) {
        let mut chains = BTreeSet::new();
        for (owner, addresses) in saved.owners() {
            if owners.has_left(Some(&owner.network), &owner.id, &addresses) {
                self.descriptions
                    .insert(format!("NAT rules of {:?} in network {:?}", owner.id, owner.network));
                chains.extend(owner.chains());
            }
        }
        self.iptables.push((table, saved.chain_removals(&chains)));
    }

    fn find_accepts(&mut self, owners: &HostOwnership, table: Iptables, saved: &Saved) {
        let (addresses, lines): (Vec<IpAddr>, _) =
            saved.accepts().into_iter().filter(|(address, _)| owners.is_unused(*address)).unzip();
        self.descriptions.extend(addresses.iter().map(|address| format!("forwarding rules of {address}")));
        self.iptables.push((table, lines));
    }

    fn find_nftables(&mut self, owners: &HostOwnership, place: Place, rule: &Listed) {
        // The sandbox's address comes first in a masquerade rule, and last in portmap's.
        let (id, address) = match place {
            MASQUERADE => {
                (rule.comment.rsplit("id: ").next().unwrap_or_default(), rule.addresses().first().copied())
            }
            _ => (rule.comment.as_str(), rule.addresses().last().copied()),
        };
        let per_container = place != MASQUERADE || rule.chain == "masq_checks";
        if per_container && owners.has_left(None, id, &address.into_iter().collect()) {
            self.descriptions.insert(format!("nftables rules of {id:?}"));
            self.nftables.push(delete(place, rule));
        }
    }

    fn find_spoof_checks(&mut self, node: &Node, listed: &[Listed]) -> Result<()> {
        let jumps = || listed.iter().filter(|rule| rule.chain == "PREROUTING");
        for rule in jumps() {
            if let (Some(name), Some(veth)) = (rule.comment.strip_prefix(SPOOF_COMMENT), rule.interface())
                && jumps().filter(|other| other.comment == rule.comment).count() == 1
                && node.net.device(&veth)?.is_none()
            {
                self.descriptions.insert(format!("spoof check of {name:?}"));
                self.nftables.extend(spoof_check_removal(listed, name));
            }
        }
        Ok(())
    }

    fn remove(&self, node: &Node) -> Result<()> {
        let mut failures = Failures::default();
        for (table, lines) in &self.iptables {
            failures.note(table.restore(lines));
        }
        failures.note(node.netfilter()?.commit(&self.nftables));
        failures.finish()
    }
}

/// Finds the reference plugins' rules whose owner is gone, and unless `dry_run` removes them.
/// Returns a line for each owner.
pub fn sweep(node: &Node, dry_run: bool) -> Result<Vec<String>> {
    sweep_with(node, dry_run, None)
}

/// Notes that a lease is about to be freed ahead of its rules. If its ID is back at its address before
/// the next sweep, they look alive again, and no DEL knows of them.
pub fn await_sweep(node: &Node, lock: &AttachmentLock) -> Result<()> {
    if may_exist(node, lock.key())? {
        node.store.leave_empty_hint(lock.key())?;
    }
    Ok(())
}

/// Sweeps if [`await_sweep`] has asked for that, or if libcni's cache shows an earlier ADD whose claim
/// may have been wiped. Call it before an ADD without a record takes an address.
pub fn sweep_before_return(node: &Node, lock: &AttachmentLock) -> Result<()> {
    let (key, is_awaited) = (lock.key(), node.store.has_empty_hint(lock.key()));
    if is_awaited || (libcni::has_entry(key, node.boot_time) && may_exist(node, key)?) {
        sweep_with(node, false, Some(key.id()))?;
    }
    if is_awaited {
        node.store.remove_hint(key)?;
    }
    Ok(())
}

fn sweep_with(node: &Node, dry_run: bool, returning: Option<&str>) -> Result<Vec<String>> {
    let present = Present::read(node)?;
    if present.is_empty() {
        return Ok(Vec::new());
    }
    let (owners, mut dead) = (HostOwnership::read(node, returning)?, Dead::default());
    present.nat.iter().for_each(|(table, saved)| dead.find_nat(&owners, *table, saved));
    present.filter.iter().for_each(|(table, saved)| dead.find_accepts(&owners, *table, saved));
    present.nftables.iter().for_each(|(place, rule)| dead.find_nftables(&owners, *place, rule));
    dead.find_spoof_checks(node, &present.spoof_checks)?;

    let lines: Vec<String> =
        dead.descriptions.iter().map(|what| format!("reference plugins: dead {what}")).collect();
    if !dry_run {
        dead.remove(node)?;
        lines.iter().for_each(|line| node.log(Event::new(EventKind::Repaired, line)));
    }
    Ok(lines)
}
