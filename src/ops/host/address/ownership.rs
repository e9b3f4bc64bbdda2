//! Whose address is this? The claim, the index, the record and the hint each say something, and any
//! of them may be wiped or out of date. So no note hands out an address that the kernel shows in use.

use crate::model::{Assigned, Key, PoolSpec, Record, check_interface};
use crate::ops::liveness::observe::{Observer, host_end};
use crate::ops::{Node, Result};
use crate::store::Stored;
use crate::store::cni::claims::{Claim, Pool};
use ipnetwork::IpNetwork;
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

/// What the notes on disk say of an address, to the attachment that asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Nobody,
    Asker,
    /// Only an index entry keeps it: for a hint, or for a sandbox without a record.
    Reserved,
    /// A torn claim, or an old or imported record, names it. That bars a newcomer, but not a record.
    Doubtful(String),
    /// Another attachment has it by a claim or by a record of this boot.
    Other(String),
}

/// What is missing on disk for one of a record's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    Index(IpAddr),
    Claim(IpAddr),
    /// Another attachment has the address, so nothing can be put back.
    Lost(IpAddr),
}

/// The namespaces that hold each address: on a bridge by their number, and elsewhere by their cookie.
/// A namespace that only a link leads to has no cookie, which leaves its address an empty list.
type Users = BTreeMap<IpAddr, Vec<u64>>;

/// The addresses of one scope. The kernel is asked at most once, so make a new value for each decision.
pub struct Ownership<'a> {
    node: &'a Node,
    scope: &'a str,
    pool: Option<Pool>,
    observer: Observer<'a>,
    users: OnceCell<Users>,
}

impl<'a> Ownership<'a> {
    pub fn new(node: &'a Node, scope: &'a str, pool: Option<Pool>) -> Self {
        Self { node, scope, pool, observer: Observer::new(node), users: OnceCell::new() }
    }

    pub fn of_pool(node: &'a Node, network: &str, spec: &'a PoolSpec) -> Self {
        Self::new(node, &spec.scope, Some(Pool::new(&spec.data_dir, network)))
    }

    /// The record's scope and its addresses there, if it owns any.
    pub fn of_record(node: &'a Node, record: &'a Record) -> Option<(Self, Vec<IpAddr>)> {
        let (scope, owned) = record.owned().filter(|(scope, _)| !scope.is_empty())?;
        let pool = record.lease.as_ref().map(|lease| Pool::new(&lease.data_dir, record.key.network()));
        Some((Self::new(node, scope, pool), owned.iter().map(Assigned::ip).collect()))
    }

    pub fn scope(&self) -> &str {
        self.scope
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.pool.as_ref()
    }

    fn claim(&self, address: IpAddr) -> Result<Option<Claim>> {
        Ok(self.pool.as_ref().map(|pool| pool.claim(address)).transpose()?.flatten())
    }

    pub fn indexed(&self, address: IpAddr) -> Result<Option<Key>> {
        Ok(self.node.store.address_owner(self.scope, address)?.flatten())
    }

    pub fn owner(&self, asker: &Key, address: IpAddr) -> Result<Owner> {
        self.owner_given(asker, address, self.claim(address)?.as_ref())
    }

    fn owner_given(&self, asker: &Key, address: IpAddr, claim: Option<&Claim>) -> Result<Owner> {
        let entry = self.node.store.address_owner(self.scope, address)?;
        let indexed = entry.clone().flatten();
        let is_askers = indexed.as_ref() == Some(asker);
        let rival = indexed.filter(|_| !is_askers).map(|key| self.node.store.load(&key)).transpose()?;
        let unnamed = || "a sandbox or claim without a known owner".to_owned();
        let foreign = claim.filter(|claim| !claim.may_belong_to(asker)).and_then(|claim| claim.id.clone());
        Ok(match (rival, foreign) {
            (Some(Stored::Record(rival)), Some(id)) if rival.key.id() == id => Owner::Other(rival.describe()),
            (_, Some(id)) => Owner::Other(id),
            (Some(Stored::Record(rival)), _) if rival.owns(address) => {
                let imported = rival.lease.is_some() && rival.active_lease().is_none();
                let owner =
                    if self.node.is_current(&rival) && !imported { Owner::Other } else { Owner::Doubtful };
                owner(rival.describe())
            }
            (Some(Stored::Newer(_)), _) => Owner::Doubtful(unnamed()),
            _ if is_askers => Owner::Asker,
            _ if claim.is_some_and(|claim| claim.key(asker.network()).as_ref() != Some(asker)) => {
                Owner::Doubtful(unnamed())
            }
            _ if entry.is_some() => Owner::Reserved,
            _ if claim.is_some() => Owner::Asker,
            _ => Owner::Nobody,
        })
    }

    /// Whether `asker` may be given the address. A reserved address is given only if `reserved_too`.
    pub fn is_available(&self, asker: &Key, address: IpAddr, reserved_too: bool) -> Result<bool> {
        if !reserved_too && self.indexed(address)?.is_some_and(|key| key != *asker) {
            return Ok(false);
        }
        match self.owner(asker, address)? {
            // An import has indexed all that is in use, and is repeated when others touch the pool.
            Owner::Nobody => Ok(true),
            Owner::Asker => self.is_unused(address),
            Owner::Reserved if reserved_too => self.is_unused(address),
            _ => Ok(false),
        }
    }

    fn is_bridge(&self) -> bool {
        check_interface(self.scope).is_ok()
    }

    fn users(&self) -> Result<&Users> {
        if let Some(users) = self.users.get() {
            return Ok(users);
        }
        let (net, mut users) = (&self.node.net, Users::new());
        if self.is_bridge() {
            let bridge = net.device(self.scope)?.map(|bridge| bridge.index);
            // A veth that was taken off the bridge may be put back.
            let links = net.devices(None)?.into_iter().filter(|link| match link.bridge {
                None => link.name.starts_with("veth"),
                index => index == bridge,
            });
            for number in links.filter_map(|link| link.peer_namespace).collect::<BTreeSet<i32>>() {
                for address in net.addresses_in(number)? {
                    users.entry(address.ip()).or_default().push(number.unsigned_abs().into());
                }
            }
        } else {
            for (address, sandboxes) in &self.observer.namespaces().in_sandboxes {
                users.insert(*address, sandboxes.iter().map(|sandbox| sandbox.cookie).collect());
            }
        }
        Ok(self.users.get_or_init(|| users))
    }

    /// The addresses that the kernel shows in use.
    pub fn in_use(&self) -> Result<Vec<IpAddr>> {
        Ok(self.users()?.keys().copied().collect())
    }

    /// A bridge leads to all its sandboxes. Elsewhere, a hidden process may keep one out of sight.
    fn sees_all_users(&self) -> bool {
        self.is_bridge() || self.observer.namespaces().blind.is_none()
    }

    /// Whether no sandbox has the address, for certain.
    pub fn is_unused(&self, address: IpAddr) -> Result<bool> {
        Ok(!self.users()?.contains_key(&address) && self.sees_all_users())
    }

    /// Whether a sandbox other than the record's own has the address, or may have it out of sight.
    pub fn may_be_used_by_another(&self, record: &Record, address: IpAddr) -> Result<bool> {
        Ok(!self.sees_all_users() || self.is_used_by_another(record, address)?)
    }

    pub fn is_used_by_another(&self, record: &Record, address: IpAddr) -> Result<bool> {
        let Some(users) = self.users()?.get(&address) else { return Ok(false) };
        let own = self.as_user(record)?;
        Ok(users.is_empty() || users.iter().any(|user| Some(*user) != own))
    }

    /// The record's sandbox as [`Users`] lists it, if that is known.
    fn as_user(&self, record: &Record) -> Result<Option<u64>> {
        let sandbox = record.sandbox.as_ref().filter(|_| self.node.is_current(record));
        Ok(match (self.is_bridge(), host_end(self.node, record)?, sandbox) {
            (false, _, _) | (true, None, None) => sandbox.map(|sandbox| sandbox.cookie),
            (true, Some(veth), _) => veth.peer_namespace.map(|number| number.unsigned_abs().into()),
            (true, None, Some(id)) => {
                let number = self.observer.open(id)?.map(|sandbox| self.node.net.id_of(&sandbox));
                number.transpose()?.flatten().map(|number| number.unsigned_abs().into())
            }
        })
    }

    /// Whether the record's sandbox has lost the address, and another sandbox has it.
    fn has_passed_on(&self, record: &Record, address: IpAddr) -> Result<bool> {
        if record.link.is_some() {
            return Ok(!self.observer.may_be_attached(record)? && self.is_used_by_another(record, address)?);
        }
        // Another plugin made the interface, so only the address's users show whether it is gone.
        let Some(users) = self.users()?.get(&address).filter(|users| !users.is_empty()) else {
            return Ok(false);
        };
        Ok(self.as_user(record)?.is_some_and(|own| !users.contains(&own)))
    }

    /// Whether the index entry should name the record, and does not.
    fn needs_entry(&self, record: &Record, address: IpAddr) -> Result<bool> {
        Ok(match self.node.store.address_owner(self.scope, address)? {
            None => true,
            // An imported record takes no other's entry, since its address may have passed on unseen.
            Some(Some(key)) if key == record.key || !record.is_own_attachment() => false,
            // The entry goes with its owner, and would leave the address's other user unprotected.
            Some(_) => !self.may_be_used_by_another(record, address)?,
        })
    }

    pub fn gaps(&self, record: &Record, address: IpAddr) -> Result<Vec<Gap>> {
        let needs_claim = match record.active_lease().zip(self.pool()) {
            Some((lease, pool)) => !pool.has_stamp(address, lease.stamps.get(&address))?,
            None => false,
        };
        let claim = if needs_claim { self.claim(address)? } else { None };
        if let Owner::Other(_) = self.owner_given(&record.key, address, claim.as_ref())? {
            return Ok(vec![Gap::Lost(address)]);
        }
        let needs_entry = self.needs_entry(record, address)?;
        if (needs_entry || needs_claim) && self.has_passed_on(record, address)? {
            return Ok(vec![Gap::Lost(address)]);
        }
        // The claim goes back first, and protects the address while its entry is being replaced.
        let gaps = [(needs_claim, Gap::Claim(address)), (needs_entry, Gap::Index(address))];
        Ok(gaps.into_iter().filter_map(|(is_missing, gap)| is_missing.then_some(gap)).collect())
    }

    /// Whether the address has gone to nobody else, so that its flows and rules are the record's.
    pub fn is_still_owned(&self, record: &Record, address: IpAddr) -> Result<bool> {
        let claim = self.claim(address)?;
        // A claim from an earlier boot, or in a folder that is no longer used, bars nobody.
        let is_written = claim
            .as_ref()
            .is_some_and(|claim| claim.was_written_for(record) && claim.modified >= self.node.boot_time)
            && self.indexed(address)?.is_none_or(|key| key == record.key);
        match self.owner_given(&record.key, address, claim.as_ref())? {
            Owner::Other(_) => Ok(false),
            _ if is_written => Ok(true),
            _ if record.active_lease().is_none()
                && (record.lease.is_some() || record.active_link().is_none()) =>
            {
                Ok(false)
            }
            Owner::Asker if record.lease.is_none() && host_end(self.node, record)?.is_some() => Ok(true),
            _ => Ok(!self.may_be_used_by_another(record, address)?),
        }
    }

    /// With `by_name`, any claim for the record's ID counts; without, only the file written for it.
    pub fn owns_claim(&self, record: &Record, address: IpAddr, by_name: bool) -> Result<bool> {
        let Some(claim) = self.claim(address)? else { return Ok(false) };
        // A torn claim may be of whoever has the address by now, whatever the index says.
        let is_its_remnant = || -> Result<bool> {
            Ok(self.owner_given(&record.key, address, Some(&claim))? == Owner::Asker
                && !self.may_be_used_by_another(record, address)?)
        };
        Ok(claim.was_written_for(record) || (by_name && (claim.belongs_to(&record.key) || is_its_remnant()?)))
    }

    /// Whether `claimant`'s claim is a later word than the index entry. The reference host-local goes by
    /// the claims alone, and so hands out an address that the index keeps for an earlier owner.
    pub fn is_entry_superseded(&self, claimant: &Key, address: IpAddr) -> Result<bool> {
        let is_earlier_owner = |key: Key| key != *claimant && key.network() == claimant.network();
        Ok(self.indexed(address)?.is_some_and(is_earlier_owner) && self.is_unused(address)?)
    }

    /// Whether the index entry may name `key`. It goes with its owner, so no other sandbox may have the address.
    pub fn may_be_indexed_for(&self, key: &Key, address: IpAddr, has_claim: bool) -> Result<bool> {
        let record = self.node.store.load(key)?.record().unwrap_or_else(|| self.node.new_record(key, None));
        if has_claim && record.sandbox.is_none() && record.link.is_none() {
            // Only the claim tells who the address's user is, and it speaks for one.
            return Ok(self.users()?.get(&address).is_none_or(|users| users.len() <= 1));
        }
        Ok(!self.is_used_by_another(&record, address)?)
    }

    /// Whether the index entry serves no record, call or sandbox. The caller sees to hints.
    pub fn is_entry_stale(&self, address: IpAddr) -> Result<bool> {
        let is_needed = match self.indexed(address)? {
            Some(key) if self.node.store.is_attachment_locked(&key) => true,
            Some(key) => match self.node.store.load(&key)? {
                Stored::Record(record) => record.addresses().iter().any(|own| own.ip() == address),
                stored => stored != Stored::Missing,
            },
            None => false,
        };
        Ok(!is_needed && self.is_unused(address)?)
    }
}

/// The same question for a rule of the reference plugins, which names no pool and no scope.
/// Read it after the rules: those plugins claim and configure an address before they write its rule.
pub struct HostOwnership<'a> {
    observer: Observer<'a>,
    /// The IDs of claims and of records that are not from an earlier boot.
    ids: HashSet<String>,
    /// Each claimed or leased address, with the known IDs of those who name it.
    owned: HashMap<IpAddr, Vec<String>>,
    /// The addresses of the attachments whose link allocnet serves.
    served: Vec<(Key, IpNetwork)>,
    /// The ID of an ADD in progress. Its new sandbox keeps no rule alive whose addresses are unused.
    returning: Option<&'a str>,
}

impl<'a> HostOwnership<'a> {
    pub fn read(node: &'a Node, returning: Option<&'a str>) -> Result<Self> {
        let (mut ids, mut served) = (HashSet::new(), Vec::new());
        let mut owned: HashMap<IpAddr, Vec<String>> = HashMap::new();
        for pool in node.pools([])? {
            for claim in pool.claims()? {
                owned.entry(claim.address).or_default().extend(claim.id.clone());
                ids.extend(claim.id);
            }
        }
        for key in node.store.keys()? {
            match node.store.load(&key)?.record() {
                Some(record) if record.boot != node.boot => continue,
                Some(record) => {
                    for own in record.addresses() {
                        owned.entry(own.ip()).or_default().push(key.id().into());
                    }
                    let linked = record.active_link().into_iter().flat_map(|link| &link.addresses);
                    served.extend(linked.map(|assigned| (key.clone(), assigned.address)));
                }
                None => {}
            }
            ids.insert(key.id().into());
        }
        Ok(Self { observer: Observer::new(node), ids, owned, served, returning })
    }

    pub fn is_unused(&self, address: IpAddr) -> bool {
        !self.owned.contains_key(&address) && self.observer.is_unheld(address)
    }

    /// Whether the container is gone from `addresses`. A rule that names no `network` may also have
    /// cut the ID short. An address that has passed on does not keep its old owner's rules alive,
    /// and neither does the owner's return at another address of the subnet.
    pub fn has_left(&self, network: Option<&str>, id: &str, addresses: &BTreeSet<IpAddr>) -> bool {
        let is_it = |other: &str| other == id || (network.is_none() && other.starts_with(id));
        let is_its = |key: &Key| is_it(key.id()) && network.is_none_or(|network| network == key.network());
        let has_passed_on = |address: &IpAddr| {
            let namespaces = self.observer.namespaces();
            self.owned.get(address).is_some_and(|ids| !ids.is_empty() && !ids.iter().any(|id| is_it(id)))
                && namespaces.blind.is_none()
                && namespaces.in_sandboxes.get(address).is_none_or(|sandboxes| sandboxes.len() <= 1)
        };
        let is_replaced =
            |former: &IpAddr| self.served.iter().any(|(key, now)| is_its(key) && now.contains(*former));
        let is_returning =
            || self.returning.is_some_and(is_it) && addresses.iter().all(|address| self.is_unused(*address));
        let has_sandbox = || self.observer.has_named_sandbox(id, is_its) && !is_returning();
        let is_gone = || !self.ids.iter().any(|other| is_it(other)) && !has_sandbox();
        !addresses.is_empty()
            && (addresses.iter().all(is_replaced) || is_gone())
            && addresses.iter().all(|address| has_passed_on(address) || self.is_unused(*address))
    }
}
