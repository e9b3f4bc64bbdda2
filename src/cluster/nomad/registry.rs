//! One pool's variables, as typed values.

use crate::agents::{self, Nomad};
use crate::cluster::plan::claims::Change;
use crate::cluster::record::{self, Definition, Entry, Kind, Listing, PREFIX, Unreadable};
use crate::cluster::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;

/// A value, or why it cannot be used, with its modify index.
pub type Read<T> = (u64, std::result::Result<T, Unreadable>);

#[derive(Clone)]
pub struct Registry {
    pub nomad: Nomad,
    pub pool: String,
}

/// Names the capability that a refused request lacked.
fn needing<T>(capability: &str, path: &str, result: agents::Result<T>) -> Result<T> {
    result.map_err(|error| match error {
        agents::Error::Refused { status: 403, agent, body } => Error::Refused(format!(
            "{agent} answered 403 {body:?}; the token needs the capability \"{capability}\" on the variable {path} in \
             the namespace default, as in pool-policy.hcl for a node and pool-operator-policy.hcl for an operator"
        )),
        other => other.into(),
    })
}

impl Registry {
    pub fn new(nomad: &Nomad, pool: &str) -> Self {
        Self { nomad: nomad.clone(), pool: pool.into() }
    }

    /// With `after`, this waits a while for a change beyond that index.
    pub fn list(&self, after: Option<u64>) -> Result<Listing> {
        let prefix = format!("{PREFIX}{}/", self.pool);
        let (index, variables) = needing("list", &prefix, self.nomad.variables(&prefix, after))?;
        Ok(Listing::new(
            &self.pool,
            index,
            variables.into_iter().map(|found| (found.path, found.modify_index)),
        ))
    }

    /// Every pool that has a definition, by name.
    pub fn list_all(nomad: &Nomad) -> Result<Vec<(Self, Listing)>> {
        let (index, variables) = needing("list", PREFIX, nomad.variables(PREFIX, None))?;
        let mut pools = BTreeMap::<String, Vec<_>>::new();
        for found in variables {
            let name =
                found.path.strip_prefix(PREFIX).and_then(|rest| rest.split('/').next()).unwrap_or_default();
            pools.entry(name.into()).or_default().push((found.path, found.modify_index));
        }
        pools.retain(|name, _| crate::cni::parse_pool_name(name).as_ref() == Ok(name));
        let listed = pools
            .into_iter()
            .map(|(name, paths)| (Self::new(nomad, &name), Listing::new(&name, index, paths)));
        Ok(listed.filter(|(_, listing)| listing.index_of(Entry::Definition).is_some()).collect())
    }

    pub fn read<T: DeserializeOwned>(&self, entry: Entry) -> Result<Option<Read<T>>> {
        let path = entry.path(&self.pool);
        let variable = needing("read", &path, self.nomad.variable(&path))?;
        Ok(variable.map(|variable| (variable.modify_index, record::decode(&variable.items))))
    }

    /// False if the entry has changed since `index`, where zero stands for its absence.
    pub fn write(&self, entry: Entry, value: &impl Serialize, index: u64) -> Result<bool> {
        let path = entry.path(&self.pool);
        needing("write", &path, self.nomad.put_variable(&path, &record::encode(value), index))
    }

    /// False if somebody else came first.
    pub fn apply(&self, change: &Change) -> Result<bool> {
        match change {
            Change::Claim { block, claim, index } => self.write(Entry::Claim(*block), claim, *index),
            Change::Publish(block, route) => self.write(Entry::Route(*block, *route), route, 0),
            Change::Delete { entry, index } => self.delete(*entry, *index),
        }
    }

    /// False if the entry is gone, or has changed since `index`.
    pub fn delete(&self, entry: Entry, index: u64) -> Result<bool> {
        let path = entry.path(&self.pool);
        needing("destroy", &path, self.nomad.delete_variable(&path, index))
    }

    /// Nothing if Nomad has no such pool.
    pub fn find_kind(&self) -> Result<Option<Kind>> {
        let unreadable = |why| Error::Refused(self.explain(Entry::Definition, why));
        let Some((_, read)) = self.read::<Kind>(Entry::Definition)? else { return Ok(None) };
        let kind = read.map_err(unreadable)?;
        let is_sound = kind.name() == self.pool && kind.check().is_ok();
        if is_sound { Ok(Some(kind)) } else { Err(unreadable(Unreadable::Edited)) }
    }

    /// Nothing if Nomad has no such routed pool.
    pub fn find_definition(&self) -> Result<Option<Definition>> {
        Ok(if let Some(Kind::Routed(definition)) = self.find_kind()? { Some(definition) } else { None })
    }

    /// As [`Self::kind`], for a pool that must be routed.
    pub fn definition(&self, listing: &Listing) -> Result<Definition> {
        match self.kind(listing)? {
            Kind::Routed(definition) => Ok(definition),
            Kind::Lan(_) => Err(Error::Refused(format!(
                "pool {0} is a LAN pool; if this node was in a routed pool of that name, run `allocnet pool leave {0}`",
                self.pool
            ))),
        }
    }

    /// Reads the pool's definition. Fails if `listing` leaves the definition out, since it is then partial.
    pub fn kind(&self, listing: &Listing) -> Result<Kind> {
        let pool = &self.pool;
        match (self.find_kind()?, listing.index_of(Entry::Definition)) {
            (Some(definition), Some(_)) => Ok(definition),
            (Some(_), None) => Err(Error::Refused(format!(
                "Nomad's list of variables leaves out pool {pool}; the token needs the capability \"list\" on {PREFIX}*"
            ))),
            (None, _) => Err(Error::Refused(format!(
                "Nomad has no pool {pool}; see `allocnet pool list`, or run `allocnet pool create {pool} SUBNET`"
            ))),
        }
    }

    /// The cause and the remedy for a variable that cannot be used.
    pub fn explain(&self, entry: Entry, why: Unreadable) -> String {
        let path = entry.path(&self.pool);
        match (why, entry) {
            (Unreadable::Newer, _) => {
                format!("the variable {path} was written by a newer release; upgrade allocnet here")
            }
            (Unreadable::Edited, Entry::Definition) => format!(
                "the variable {path} was edited by hand; run `nomad var purge {path}`, and `allocnet pool create` as before"
            ),
            (Unreadable::Edited, _) => {
                format!(
                    "the variable {path} was edited by hand; run `nomad var purge {path}`, and its owner writes it again"
                )
            }
        }
    }
}
