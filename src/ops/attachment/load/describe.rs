//! A record of what the kernel and the claims show of a live attachment. Nothing is changed.

use crate::kernel::{Address, Device, Sandbox};
use crate::model::{Assigned, Key, Lease, Link, LinkSpec, Mac, PoolSpec, Record};
use crate::ops::host::link::veth;
use crate::ops::liveness::observe::{Observer, named_path};
use crate::ops::{Node, Result};
use crate::plan::addressing;
use crate::rules::elements::{Element, Item, Set, Table};
use crate::rules::restore::ports_of;
use std::cell::OnceCell;
use std::path::PathBuf;

/// Reads each costly thing once, for any number of attachments.
pub struct Describer<'a> {
    pub observer: Observer<'a>,
    /// Folders of claims beyond the usual ones.
    data_dirs: Vec<PathBuf>,
    elements: OnceCell<Vec<Element>>,
}

impl<'a> Describer<'a> {
    pub fn new(node: &'a Node, data_dirs: impl IntoIterator<Item = PathBuf>) -> Self {
        Self {
            observer: Observer::new(node),
            data_dirs: Vec::from_iter(data_dirs),
            elements: OnceCell::new(),
        }
    }

    /// The attachment behind a veth that allocnet made.
    pub fn own(&self, key: &Key, veth: &Device) -> Result<Record> {
        let net = &self.observer.node().net;
        let sandbox =
            veth.peer_namespace.map(|number| self.sandbox_behind(key, number)).transpose()?.flatten();
        let inner = sandbox.as_ref().zip(veth.peer).map(|(sandbox, index)| sandbox.net.device_at(index));
        let mut inside =
            veth.peer_namespace.map(|number| net.addresses_in(number)).transpose()?.unwrap_or_default();
        inside.retain(|address| Some(address.device) == veth.peer);
        let mac = inner.transpose()?.flatten().map(|inner| inner.mac).unwrap_or_default();
        self.describe(key, sandbox.as_ref(), Some(veth), mac, &inside, None)
    }

    /// The attachment behind an interface that another plugin made. `reported` are its addresses by
    /// a CNI result.
    pub fn foreign(&self, key: &Key, sandbox: &Sandbox, reported: &[Assigned]) -> Result<Option<Record>> {
        let node = self.observer.node();
        let Some(inner) = sandbox.net.device(key.ifname())? else { return Ok(None) };
        let outer = veth::peer_of(node, sandbox, &inner)?;
        let owner = outer.as_ref().and_then(|outer| Key::from_alias(outer.alias.as_ref()?));
        if owner.is_some() || sandbox.id.cookie == node.host.net_cookie {
            return Ok(None);
        }
        let inside = sandbox.net.addresses(Some(&inner))?;
        self.describe(key, Some(sandbox), outer.as_ref(), inner.mac, &inside, Some(reported)).map(Some)
    }

    /// A rebuilt record anew, if its veth is on another bridge than it says: the record knows no
    /// better than the kernel. It keeps what the kernel may have lost meanwhile.
    pub fn on_its_bridge(&self, record: &Record, veth: &Device) -> Result<Option<Record>> {
        let recorded = record.link.as_ref().map(|link| &link.spec.bridge);
        let Some(bridge) = self.bridge_of(Some(veth))?.filter(|bridge| Some(&bridge.name) != recorded) else {
            return Ok(None);
        };
        let anew = self.own(&record.key, veth)?;
        let lease = anew.lease.or(record.lease.clone().map(|lease| Lease { scope: bridge.name, ..lease }));
        Ok(Some(Record {
            lease,
            link: anew.link,
            ports: record.ports.clone().or(anew.ports),
            ..record.clone()
        }))
    }

    /// `reported` is absent for allocnet's own interface, whose gateways are on the bridge.
    fn describe(
        &self,
        key: &Key,
        sandbox: Option<&Sandbox>,
        outer: Option<&Device>,
        mac: Mac,
        inside: &[Address],
        reported: Option<&[Assigned]>,
    ) -> Result<Record> {
        let (node, is_own, bridge) = (self.observer.node(), reported.is_none(), self.bridge_of(outer)?);
        let gateways = bridge.as_ref().filter(|_| is_own).map(|bridge| node.net.addresses(Some(bridge)));
        let gateways = gateways.transpose()?.unwrap_or_default();
        let assigned = |Address { network: address, .. }: &Address| {
            let mut gateways = gateways.iter().map(|gateway| gateway.network);
            let gateway =
                gateways.find(|found| found.prefix() == address.prefix() && found.contains(address.ip()));
            let known = reported.into_iter().flatten().copied().find(|known| known.address == *address);
            known.unwrap_or(Assigned { address: *address, gateway: gateway.map(|gateway| gateway.ip()) })
        };
        let addresses: Vec<Assigned> =
            inside.iter().filter(|found| !found.is_link_local).map(assigned).collect();
        let is_gateway = is_own && addresses.iter().any(|assigned| assigned.gateway.is_some());
        let bridge = bridge.map(|bridge| bridge.name).unwrap_or_default();
        let scope = if is_own || !bridge.is_empty() {
            bridge.clone()
        } else {
            PoolSpec::scope_of_network(key.network())
        };

        let elements = self.elements_of(key)?;
        let mut record = node.new_record(key, sandbox.map(|sandbox| sandbox.id.clone()));
        (record.recovered, record.from_reference) = (is_own, !is_own);
        record.lease = self.claimed_lease(key, &scope, &addresses, reported)?;
        let targets = addressing::targets(&Vec::from_iter(addresses.iter().map(|assigned| assigned.address)));
        record.ports = ports_of(&elements, targets, is_gateway.then(|| bridge.clone()));
        let pinned = elements.iter().find_map(|element| match element.slot.item {
            Item::InterfaceAndMac(_, mac) => Some(Mac(mac)),
            _ => None,
        });
        record.link = outer.filter(|_| is_own || !bridge.is_empty()).map(|outer| Link {
            spec: LinkSpec {
                bridge,
                is_gateway,
                ip_masq: elements.iter().any(|element| matches!(element.slot.set, Set::Masquerade(_))),
                hairpin: is_own && outer.hairpin,
                port_isolation: is_own && outer.isolated,
                mac_spoof_check: pinned.is_some(),
                ..LinkSpec::default()
            },
            veth: outer.name.clone(),
            veth_index: (!is_own).then_some(outer.index),
            mac: pinned.unwrap_or(mac),
            addresses,
            passive: !is_own,
            ..Link::default()
        });
        Ok(record)
    }

    fn bridge_of(&self, outer: Option<&Device>) -> Result<Option<Device>> {
        let index = outer.and_then(|outer| outer.bridge);
        Ok(index.map(|index| self.observer.node().net.device_at(index)).transpose()?.flatten())
    }

    fn sandbox_behind(&self, key: &Key, number: i32) -> Result<Option<Sandbox>> {
        if let Some(named) = Sandbox::open(&named_path(key.id()))?
            && self.observer.node().net.id_of(&named)? == Some(number)
        {
            return Ok(Some(named));
        }
        let found = self.observer.namespaces().by_number.get(&number);
        Ok(found.map(|id| self.observer.open(id)).transpose()?.flatten())
    }

    /// The elements in the attachment's name. Each is read again, as a DEL may have come since the dump.
    fn elements_of(&self, key: &Key) -> Result<Vec<Element>> {
        let (netfilter, owner, mut own) = (self.observer.node().netfilter()?, key.veth(), Vec::new());
        if self.elements.get().is_none() {
            drop(self.elements.set(
                [netfilter.all_elements(Table::Inet)?, netfilter.all_elements(Table::Bridge)?].concat(),
            ));
        }
        for element in self.elements.get().into_iter().flatten().filter(|element| element.owner() == owner) {
            own.extend(netfilter.element(&element.slot)?.filter(|now| now == element));
        }
        Ok(own)
    }

    /// The lease that the claims for `key` on some of `addresses` amount to. A torn claim counts
    /// too if allocnet's own veth or the `reported` result proves that its address is `key`'s.
    fn claimed_lease(
        &self,
        key: &Key,
        scope: &str,
        addresses: &[Assigned],
        reported: Option<&[Assigned]>,
    ) -> Result<Option<Lease>> {
        let pools = self.observer.node().pools(self.data_dirs.iter().cloned())?;
        let is_own = reported.is_none();
        for pool in pools.iter().filter(|pool| pool.network == key.network()) {
            let mut claimed = Vec::new();
            for assigned in addresses {
                let is_proven = reported.is_none_or(|reported| reported.contains(assigned));
                match pool.claim(assigned.ip())? {
                    Some(claim) if claim.belongs_to(key) => claimed.push((*assigned, claim.modified)),
                    // A stamp that differs from the file's own has the claim written again, or else
                    // leaves it to a DEL or to the verdict on claims.
                    Some(claim) if is_proven && claim.may_belong_to(key) => {
                        claimed.push((*assigned, claim.modified.saturating_add(1)));
                    }
                    _ => {}
                }
            }
            if let Some(lease) = Lease::new(&pool.data_dir, scope, claimed) {
                return Ok(Some(Lease { passive: !is_own, ..lease }));
            }
        }
        Ok(None)
    }
}
