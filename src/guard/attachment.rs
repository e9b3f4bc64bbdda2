//! The guard's part in ADD, CHECK and DEL.

use super::drift::{Drift, Latest, read_rules, sync};
use super::{Host, Result, no_policies, stored, warn};
use crate::kernel::nft::Place;
use crate::kernel::{ALL_BRIDGE_GROUPS, Device, require_bridge_netfilter};
use crate::model::{GuardKeys, Policies, Record, Spec};
use crate::rules::guard::members::Member;
use crate::rules::guard::plan::Change;
use crate::rules::guard::values::Element;
use crate::rules::guard::{STAMP, layout, stamps};
use crate::rules::layout::Table;

/// Set for a call whose config may be older than the keys in force, so that it changes none of them.
pub const KEEP_KEYS: &str = "ALLOCNET_KEEP_GUARD";

/// Whether a config of this boot has given the network any of the guard's keys.
pub fn is_configured(host: &dyn Host, network: &str) -> Result<bool> {
    let policy = stored(host)?.and_then(|mut policies| policies.networks.remove(network));
    Ok(policy.is_some_and(|policy| policy.spec.configured != GuardKeys::default()))
}

/// Takes a network's keys from a call, and applies any change to all its running attachments.
pub fn configure(host: &dyn Host, network: &str, spec: &Spec) -> Result<()> {
    let Some(spec) = spec.guard.as_ref().filter(|_| std::env::var_os(KEEP_KEYS).is_none()) else {
        return Ok(());
    };
    let known = stored(host)?.and_then(|mut policies| policies.networks.remove(network));
    if known.map_or(spec.is_blank(), |policy| policy.spec == *spec) {
        return Ok(());
    }
    let lock = host.store().lock_host()?;
    let mut policies = stored(host)?.unwrap_or_else(|| no_policies(host));
    // `sync` reads the overrides itself. The call has none if the settings file is broken.
    policies.networks.entry(network.into()).or_default().spec.configured = spec.configured.clone();
    let synced = sync(host, &lock, policies, None);
    // Making the tables for a node's first attachment is no repair.
    synced.iter().filter(|drift| drift.has_attachments).for_each(|drift| drift.log(host));
    fail_only_if(spec.is_on(), host, synced)
}

/// A call on a network without a policy must not fail for the sake of another network's rules.
fn fail_only_if(is_guarded: bool, host: &dyn Host, outcome: Result<Drift>) -> Result<()> {
    match outcome {
        Err(error) if !is_guarded => warn(host, error.to_string()),
        other => drop(other?),
    }
    Ok(())
}

/// Whether each table was built from these policies. This is enough to notice a flush.
fn is_stamped(host: &dyn Host, policies: &Policies) -> Result<bool> {
    for table in Table::BOTH {
        let listed = host.netfilter()?.rules(Place::guard(table), Some(STAMP))?;
        if !listed.into_iter().map(|rule| rule.comment).eq(stamps(table, policies)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether each table has every rule that these policies need.
fn has_every_rule(host: &dyn Host, policies: &Policies) -> Result<bool> {
    for table in Table::BOTH {
        let found = read_rules(host, table)?;
        if !layout(table, policies).map_or(!found.exists, |layout| found.has_rules_of(&layout)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Puts the attachment under its network's policy. Its record is saved, and `outer`, its host veth,
/// is a port of `bridge`. A new veth is raised only after this has succeeded.
pub fn protect(host: &dyn Host, record: &Record, bridge: &Device, outer: &Device) -> Result<()> {
    // A gc that is storing the first policy reads the records afterwards, and so finds this record.
    if !host.store().has_guard_policies() {
        return Ok(());
    }
    let lock = host.store().lock_host()?;
    let Some(mut policies) = stored(host)? else { return Ok(()) };
    let has_new_ranges = policies.learn(record);
    // Reading every rule would be a large share of an ADD, so a new veth needs only the stamps.
    let has_rules = if outer.is_up { has_every_rule } else { is_stamped };
    let was_whole = !has_new_ranges && has_rules(host, &policies)?;
    let mut is_settled = was_whole;

    let member = Member::of(record, &policies);
    let is_guarded = member.is_some();
    if let Some(member) = member {
        if outer.bridge != Some(bridge.index) || outer.forwarded_groups != ALL_BRIDGE_GROUPS {
            host.net().set_port_groups(outer, true)?;
        }
        if member.needs_bridge_netfilter() {
            require_bridge_netfilter(&member.link.spec)?;
            is_settled &= bridge.calls_netfilter;
        }
        is_settled = is_settled && admit(host, member.elements())?;
    }
    if is_settled {
        return Ok(());
    }
    let synced = sync(host, &lock, policies, Some(Latest::Stays(record)));
    let is_repair = outer.is_up || !(was_whole || has_new_ranges);
    synced.iter().filter(|_| is_repair).for_each(|drift| drift.log(host));
    fail_only_if(is_guarded, host, synced)
}

/// Adds the elements of an attachment that has none. Returns whether it has all of them afterwards.
/// An attachment with only some is left to `sync`, since it may also have elements of earlier addresses.
fn admit(host: &dyn Host, elements: Vec<Element>) -> Result<bool> {
    let netfilter = host.netfilter()?;
    let Some(first) = elements.first() else { return Ok(true) };
    if netfilter.guard_element(first)?.is_none() {
        // This fails if any of the keys is there already.
        return Ok(netfilter.commit_guard(&Vec::from_iter(elements.into_iter().map(Change::Add))).is_ok());
    }
    let count = elements.len();
    Ok(present(host, elements)?.len() == count)
}

/// Those of `elements` that the kernel has, with the same owner.
fn present(host: &dyn Host, elements: Vec<Element>) -> Result<Vec<Element>> {
    let mut present = Vec::new();
    for element in elements {
        present.extend(host.netfilter()?.guard_element(&element)?.filter(|found| *found == element));
    }
    Ok(present)
}

/// Removes the elements of an attachment whose veth is down or gone. A failure is only a warning:
/// an element without its veth matches nothing, and gc removes it.
pub fn withdraw(host: &dyn Host, record: &Record) {
    let remove = || -> Result<()> {
        let lock = host.store().lock_host()?;
        let Some(policies) = stored(host)? else { return Ok(()) };
        if !is_stamped(host, &policies)? {
            return sync(host, &lock, policies, Some(Latest::Leaves(record))).map(|drift| drift.log(host));
        }
        // An address may be another attachment's by now.
        let own = present(host, Member::of(record, &policies).map(Member::elements).unwrap_or_default())?;
        Ok(host.netfilter()?.commit_guard(&Vec::from_iter(own.into_iter().map(Change::Delete)))?)
    };
    if record.link.is_some() && host.store().has_guard_policies() {
        remove().unwrap_or_else(|error| warn(host, error.to_string()));
    }
}
