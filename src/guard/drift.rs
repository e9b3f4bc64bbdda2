//! Comparing the kernel with all policies and records, and bringing it in line.

use super::{Host, Result};
use crate::kernel::nft::Place;
use crate::kernel::{ALL_BRIDGE_GROUPS, Device};
use crate::model::{Event, EventKind, LinkSpec, Mac, Policies, Record};
use crate::rules::guard::layout;
use crate::rules::guard::members::{self, Member};
use crate::rules::guard::plan::{self, Change, Found};
use crate::rules::guard::values::Element;
use crate::rules::layout::Table;
use crate::store::{self, HostLock};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

/// Takes each network's overrides from the settings file, and forgets the networks without keys.
/// A file that cannot be read changes no override, and gives the error.
pub fn follow_settings(policies: &mut Policies) -> store::Result<()> {
    let outcome = store::load_settings().map(|settings| {
        policies.networks.values_mut().for_each(|policy| policy.spec.overrides = Default::default());
        for (network, keys) in settings.guard_keys() {
            policies.networks.entry(network.into()).or_default().spec.overrides = keys.clone();
        }
    });
    policies.networks.retain(|_, policy| !policy.spec.is_blank());
    outcome
}

pub fn read_rules(host: &dyn Host, table: Table) -> Result<Found> {
    let (netfilter, place) = (host.netfilter()?, Place::guard(table));
    let rules = netfilter.rules(place, None)?.into_iter().map(|rule| (rule.chain, rule.comment)).collect();
    Ok(Found { exists: netfilter.table(place)?.is_some(), rules, elements: Vec::new() })
}

/// How the kernel differs from the policies.
#[derive(Debug, Default)]
pub struct Drift {
    /// The policies, with the ranges learnt from the records and the bridges whose br_netfilter allocnet
    /// has turned on.
    pub policies: Policies,
    /// The kinds of link that need br_netfilter.
    pub filtered: Vec<LinkSpec>,
    /// Whether any attachment is on this host.
    pub has_attachments: bool,
    changes: Vec<Change>,
    /// Bridges whose br_netfilter, and ports whose bridge groups, are to be turned on or off.
    bridges: Vec<(Device, bool)>,
    ports: Vec<(Device, bool)>,
}

impl Drift {
    /// Logs the drift as a repair. Call this after it is applied.
    pub fn log(&self, host: &dyn Host) {
        if self.touches_kernel() {
            host.log(Event::new(EventKind::Repaired, self.to_string()));
        }
    }

    pub fn touches_kernel(&self) -> bool {
        !(self.changes.is_empty() && self.bridges.is_empty() && self.ports.is_empty())
    }
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_element = |change: &&Change| matches!(change, Change::Add(_) | Change::Delete(_));
        let elements = self.changes.iter().filter(is_element).count();
        let rules = if elements < self.changes.len() { "the rules, " } else { "" };
        let interfaces = self.bridges.len() + self.ports.len();
        write!(
            f,
            "addressGuard and egress: {rules}{elements} set elements and {interfaces} interfaces were out of date"
        )
    }
}

/// The attachment that a call is at work on, whatever its saved record says.
#[derive(Clone, Copy, Debug)]
pub enum Latest<'a> {
    Stays(&'a Record),
    Leaves(&'a Record),
}

/// The attachments and the interfaces of this host.
pub struct Survey<'a> {
    host: &'a dyn Host,
    records: Vec<&'a Record>,
    /// The host veths that a record names. Any other veth that exists may belong to a live attachment
    /// whose record is lost, so its elements stay.
    known: HashSet<&'a str>,
    devices: HashMap<String, Device>,
}

impl<'a> Survey<'a> {
    pub fn new(host: &'a dyn Host, saved: &[&'a Record], latest: Option<Latest<'a>>) -> Result<Self> {
        let (staying, leaving) = match latest {
            Some(Latest::Stays(record)) => (Some(record), None),
            Some(Latest::Leaves(record)) => (None, Some(record)),
            None => (None, None),
        };
        let is_other = |record: &&Record| staying.or(leaving).is_none_or(|latest| latest.key != record.key);
        let others = saved.iter().copied().filter(is_other).filter(|record| host.is_current(record));
        let records: Vec<&Record> = others.chain(staying).collect();
        let links = records.iter().copied().chain(leaving).filter_map(|record| record.link.as_ref());
        let known = links.filter(|link| link.mac != Mac::default()).map(|link| link.veth.as_str()).collect();
        let devices =
            host.net().devices(None)?.into_iter().map(|device| (device.name.clone(), device)).collect();
        Ok(Self { host, records, known, devices })
    }

    /// With `afresh`, the tables are made anew even where they look sound.
    pub fn drift(&self, mut policies: Policies, afresh: bool) -> Result<Drift> {
        for record in &self.records {
            policies.learn(record);
        }
        let mut members: Vec<Member> =
            self.records.iter().filter_map(|record| Member::of(record, &policies)).collect();
        // An element that two members need goes to the later. An ADD comes here only once it has its veth.
        members.sort_by_key(|member| self.devices.contains_key(&member.link.veth));
        let mut changes = Vec::new();
        for table in Table::BOTH {
            changes.extend(self.changes(table, &policies, &members, afresh)?);
        }
        let ports = self.ports(&members);
        let filtered = members.iter().filter(|member| member.needs_bridge_netfilter());
        let by_place = filtered.map(|member| (member.link.spec.gateway_interface(), &member.link.spec));
        let filtered: Vec<LinkSpec> = BTreeMap::from_iter(by_place).into_values().cloned().collect();
        let bridges = self.bridges(&mut policies, &filtered.iter().map(|link| link.bridge.clone()).collect());
        Ok(Drift { policies, filtered, has_attachments: !self.records.is_empty(), changes, bridges, ports })
    }

    fn changes(
        &self,
        table: Table,
        policies: &Policies,
        members: &[Member],
        afresh: bool,
    ) -> Result<Vec<Change>> {
        let (layout, mut found) = (layout(table, policies), read_rules(self.host, table)?);
        for set in layout.iter().flat_map(|layout| &layout.sets).filter(|_| found.exists) {
            found
                .elements
                .extend(self.host.netfilter()?.guard_elements(set)?.into_iter().map(|(element, _)| element));
        }
        let served = members::served(policies, &found.elements);
        let is_spared = |element: &&Element| {
            let veth = element.owner();
            !self.known.contains(veth)
                && self.devices.contains_key(veth)
                && (table == Table::Inet || served.contains(veth))
        };
        let spared = found.elements.iter().filter(is_spared).cloned();
        let own =
            members.iter().flat_map(|member| member.elements()).filter(|element| element.set.table == table);
        Ok(plan::changes(table, layout, &Vec::from_iter(spared.chain(own)), &found, afresh))
    }

    /// A port that is down is left to the call that raises it.
    fn ports(&self, members: &[Member]) -> Vec<(Device, bool)> {
        let guarded: HashSet<&str> = members.iter().map(|member| member.link.veth.as_str()).collect();
        let ports = self.known.iter().filter_map(|veth| self.devices.get(*veth));
        ports
            .filter(|port| port.is_up && port.bridge.is_some())
            .map(|port| (port, guarded.contains(port.name.as_str())))
            .filter(|(port, is_guarded)| *is_guarded != (port.forwarded_groups == ALL_BRIDGE_GROUPS))
            .map(|(port, is_guarded)| (port.clone(), is_guarded))
            .collect()
    }

    /// br_netfilter is turned off only on a bridge where allocnet turned it on, and only once no network
    /// denies anything. So it stays on while the last attachment comes and goes.
    fn bridges(&self, policies: &mut Policies, needed: &BTreeSet<String>) -> Vec<(Device, bool)> {
        let device = |name: &String| self.devices.get(name).filter(|device| device.kind == "bridge").cloned();
        let lacking = needed.iter().filter_map(device).filter(|bridge| !bridge.calls_netfilter);
        let mut bridges: Vec<_> = lacking.map(|bridge| (bridge, true)).collect();
        policies.bridges.extend(bridges.iter().map(|(bridge, _)| bridge.name.clone()));
        if !policies.active().any(|(_, policy)| policy.spec.limits_egress()) {
            bridges.extend(
                std::mem::take(&mut policies.bridges).iter().filter_map(device).map(|bridge| (bridge, false)),
            );
        }
        bridges
    }
}

/// Stores `policies` with the settings file's overrides, and makes the kernel follow them. Returns
/// what that changed.
pub fn sync(
    host: &dyn Host,
    lock: &HostLock,
    mut policies: Policies,
    latest: Option<Latest>,
) -> Result<Drift> {
    // Every caller reads the settings file itself, and reports it if it is broken.
    drop(follow_settings(&mut policies));
    let before = host.store().guard_policies()?;
    // Stored before the records are read, so that an ADD either has its record read or finds the policies.
    if before.as_ref() != Some(&policies) {
        host.store().save_guard_policies(lock, &policies)?;
    }
    let records = host.store().records()?;
    let survey = Survey::new(host, &Vec::from_iter(&records), latest)?;
    let (netfilter, mut drift) = (host.netfilter()?, survey.drift(policies.clone(), false)?);
    if drift.policies != policies {
        host.store().save_guard_policies(lock, &drift.policies)?;
    }
    if netfilter.commit_guard(&drift.changes).is_err() {
        drift.changes = survey.drift(policies, true)?.changes;
        netfilter.commit_guard(&drift.changes).or_else(|error| netfilter.explain_guard_failure(error))?;
    }
    drift.bridges.iter().try_for_each(|(bridge, on)| host.net().set_bridge_netfilter(bridge, *on))?;
    drift.ports.iter().try_for_each(|(port, all)| host.net().set_port_groups(port, *all))?;
    if drift.policies.networks.is_empty() {
        host.store().remove_guard_policies(lock)?;
    }
    Ok(drift)
}
