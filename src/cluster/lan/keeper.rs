//! The daemon's hold on one LAN pool: it reads the record, and makes offers and claims for the plugin.

use super::host::disk::{self, Disk};
use super::host::requests::Offer;
use super::nomad::{Ledger, apply, witness};
use super::plan::offer::{self, Asker, InUse, Standing, Witness};
use super::record::{Change, Claims, Definition, Holder, Name};
use crate::cluster::Result;
use crate::cluster::nomad::{Registry, own_node_id};
use crate::cluster::record::Kind;
use crate::cni::DaemonSettings;
use crate::model::Key;
use crate::ops::Node;
use crate::ops::liveness::observe::Observer;
use crate::store::{self, Store, Stored};
use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// How long an offer may go on asking Nomad. The plugin has given up after this time.
const OFFER_LIMIT: Duration = Duration::from_secs(7);

/// What the threads of one pool share.
pub struct Keeper {
    pub ledger: Ledger,
    pub(super) store: Store,
    pub(super) disk: Disk,
    node_id: OnceLock<String>,
    pub(super) grace: Duration,
    saving: Mutex<()>,
}

impl Keeper {
    pub fn new(registry: Registry, settings: &DaemonSettings) -> Self {
        let store = Store::from_environment();
        Self {
            disk: Disk::of(&store, &registry.pool),
            store,
            ledger: Ledger::new(registry),
            node_id: settings.node_id.clone().map(OnceLock::from).unwrap_or_default(),
            grace: settings.grace,
            saving: Mutex::new(()),
        }
    }

    pub fn pool(&self) -> &str {
        &self.ledger.registry.pool
    }

    pub(super) fn node_id(&self) -> Result<&str> {
        if let Some(id) = self.node_id.get() {
            return Ok(id);
        }
        let id = own_node_id(&self.ledger.request().nomad)?;
        Ok(self.node_id.get_or_init(|| id))
    }

    /// Saves the definition. The file tells the plugin the pool's kind, and a restarted daemon to follow
    /// the pool.
    pub fn remember(&self, definition: &Definition) -> Result<()> {
        let _alone = self.saving.lock();
        if self.disk.definition()?.as_ref() != Some(definition) {
            self.disk.save_definition(definition)?;
        }
        Ok(())
    }

    pub(super) fn read(&self) -> Result<(Definition, Claims)> {
        let (definition, claims) = self.ledger.read().inspect_err(|_| self.ledger.forget())?;
        self.remember(&definition).map(|()| (definition, claims))
    }

    pub fn offer(&self, attachment: Key, requested: &[IpAddr], in_use: &InUse) -> Result<Offer> {
        let (deadline, node) = (Instant::now() + OFFER_LIMIT, self.node_id()?);
        let alloc = witness::find_alloc(&self.ledger.request().nomad, &attachment)?;
        let (definition, claims) = self.read()?;
        let host_name =
            || nix::sys::utsname::uname().map(|system| system.nodename().to_string_lossy().into_owned());
        let node_name =
            alloc.as_ref().map_or_else(|| host_name().unwrap_or_default(), |own| own.node_name.clone());
        let asker = Asker {
            name: alloc.as_ref().map(|alloc| witness::name_of(alloc, &attachment)),
            ended: alloc.as_ref().and_then(|alloc| match witness::standing_of(alloc) {
                Standing::Over(status) => Some(status),
                _ => None,
            }),
            holder: Holder { node: node.into(), node_name, attachment },
            requested,
            in_use,
            now: store::now(),
        };
        Ok(offer::offer(&definition, &claims, &asker, &Inquiry { keeper: self, node, deadline }))
    }

    /// Tries the changes in turn, and returns the position of the first that wins.
    pub fn claim(&self, changes: &[Change]) -> Result<Option<usize>> {
        for (position, change) in changes.iter().enumerate() {
            if apply(self.ledger.request(), change)? {
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    /// Removes the pool from the node if Nomad has it no more and no attachment has a note of it.
    pub fn forget_if_deleted(&self) -> Result<bool> {
        let is_deleted = self.disk.notes()?.is_empty()
            && !matches!(self.ledger.request().find_kind()?, Some(Kind::Lan(_)));
        if is_deleted {
            self.disk.remove()?;
        }
        Ok(is_deleted)
    }
}

struct Inquiry<'a> {
    keeper: &'a Keeper,
    node: &'a str,
    deadline: Instant,
}

impl Witness for Inquiry<'_> {
    fn standing(&self, address: IpAddr, holder: &Holder, is_alloc: bool) -> Standing {
        let (Keeper { store, disk, ledger, .. }, key) = (self.keeper, &holder.attachment);
        let has_left = || {
            let lock = disk::try_lock(store, key).ok().flatten();
            let is_unheld = |node: Node| Observer::new(&node).is_unheld(address);
            (lock.is_some() && !disk.has_note(key) && matches!(store.load(key), Ok(Stored::Missing)))
                && Node::open().is_ok_and(is_unheld)
        };
        match is_alloc {
            _ if holder.node == self.node && has_left() => Standing::Released,
            false => Standing::Active("nothing, since it is no alloc".into()),
            true if Instant::now() > self.deadline => Standing::Active("nothing in time".into()),
            true => witness::standing(&ledger.request().nomad, key),
        }
    }

    fn is_job_gone(&self, name: &Name) -> bool {
        Instant::now() < self.deadline
            && matches!(self.keeper.ledger.request().nomad.has_job(&name.namespace, &name.job), Ok(false))
    }
}
