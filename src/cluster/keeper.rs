//! The daemon's work for one pool, a turn at a time: follow the record, claim ahead of need, and
//! keep the kernel equal to the saved state.

use super::host::{datapath, disk, underlay, usage};
use super::nomad::sync::{Session, Settled};
use super::nomad::{Registry, own_node_id};
use super::plan::claims::wanted_blocks;
use super::plan::routes::is_foreign;
use super::plan::state::{Membership, State, Underlay};
use super::record::{Definition, Listing};
use super::{Error, Result};
use crate::cni::DaemonSettings;
use crate::ops::Node;
use crate::store;
use std::time::{Duration, Instant};

/// Between two tries, while Nomad fails.
const RETRY: Duration = Duration::from_secs(3);

/// For the metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub blocks: u32,
    pub claimed_blocks: usize,
    pub own_blocks: usize,
    /// Milliseconds since 1970.
    pub last_sync: u64,
    pub problems: usize,
    pub requests: u64,
}

pub struct Keeper {
    pub node: Node,
    pub figures: Figures,
    session: Session,
    settings: DaemonSettings,
    node_id: Option<String>,
    /// The daemon's start or a plugin call has asked to join, and that is not done yet.
    is_joining: bool,
    settled: Settled,
    sync_error: Option<String>,
    host_error: Option<String>,
    next_try: Instant,
    next_full_look: Instant,
    /// The revision of the state that the kernel was last brought in line with.
    revision: Option<u64>,
}

impl Keeper {
    pub fn new(registry: Registry, settings: &DaemonSettings) -> Result<Self> {
        Ok(Self {
            node: Node::open()?,
            figures: Figures::default(),
            session: Session::new(registry),
            node_id: settings.node_id.clone(),
            settings: settings.clone(),
            is_joining: true,
            settled: Settled::default(),
            sync_error: None,
            host_error: None,
            // The first list is on its way.
            next_try: Instant::now() + RETRY,
            next_full_look: Instant::now(),
            revision: None,
        })
    }

    fn pool(&self) -> &str {
        &self.session.registry.pool
    }

    /// The membership as it is on disk now. `None` also if it is unreadable, which [`Self::turn`] reports.
    pub fn membership(&self) -> Option<Membership> {
        disk::membership(&self.node.store, self.pool()).ok().flatten()
    }

    pub fn has_left(&self) -> bool {
        !self.is_joining && self.membership().is_some_and(|membership| !membership.joined)
    }

    /// What needs the operator, each with its cause and remedy.
    pub fn problems(&self) -> Vec<String> {
        let pool = self.pool();
        let exhausted = self.settled.is_exhausted.then(|| {
            format!(
                "pool {pool} is exhausted: every block is claimed; release those of nodes that are gone, which \
                 `allocnet pool show {pool}` lists"
            )
        });
        let errors = self.sync_error.iter().chain(&self.host_error).cloned();
        errors.chain(exhausted).chain(self.settled.problems.iter().cloned()).collect()
    }

    /// `listed` is a blocking query's answer, and `asked` the number of blocks that a plugin call needs.
    pub fn turn(&mut self, listed: Option<Result<Listing>>, asked: Option<usize>) {
        store::renew_patience();
        self.is_joining |= asked.is_some();
        let listed =
            listed.and_then(|listed| listed.map_err(|error| self.sync_error = Some(error.to_string())).ok());
        if listed.is_some() || asked.is_some() || (Instant::now() >= self.next_try && self.is_behind()) {
            let synced = self.sync(listed, asked.unwrap_or(0));
            self.next_try = Instant::now() + if synced.is_ok() { Duration::ZERO } else { RETRY };
            self.sync_error = synced.err().map(|error| error.to_string());
        }
        self.host_error = self.keep_kernel().err().map(|error| error.to_string());
        (self.figures.problems, self.figures.requests) = (self.problems().len(), self.session.requests);
    }

    /// Whether something on the node calls for a sync, even though the record in Nomad has not changed.
    fn is_behind(&self) -> bool {
        let Some(membership) = self.membership().filter(|_| self.sync_error.is_none()) else { return true };
        let is_short = wanted(&self.node, &membership).is_ok_and(|wanted| membership.blocks().len() < wanted);
        let has_moved =
            underlay::is_local(&self.node.net, membership.address()).is_ok_and(|is_local| !is_local);
        membership.joined && (has_moved || (is_short && !self.settled.is_exhausted))
    }

    fn sync(&mut self, listed: Option<Listing>, asked: usize) -> Result<()> {
        let former =
            self.membership().filter(|membership| membership.joined).map(|membership| membership.underlay);
        let underlay = underlay::choose(&self.node.net, self.settings.underlay.as_deref(), former.as_ref())?;
        let listing = listed.map_or_else(|| self.session.list(), Ok)?;
        let id = self.node_id()?;
        let (node, is_joining) = (&self.node, self.is_joining);
        self.settled = self.session.settle(node, listing, |saved, definition| {
            let state = prepare(node, saved, definition, is_joining, &id, &underlay)?;
            let wanted = wanted(node, &state.membership)?.max(asked);
            Ok((state, wanted))
        })?;
        (self.is_joining, self.figures.last_sync) = (false, store::now());
        Ok(())
    }

    fn node_id(&mut self) -> Result<String> {
        if self.node_id.is_none() {
            self.session.requests += 1;
            self.node_id = Some(own_node_id(&self.session.registry.nomad)?);
        }
        Ok(self.node_id.clone().unwrap_or_default())
    }

    /// Brings the kernel in line with the saved state. Most turns need only look at the stamp.
    fn keep_kernel(&mut self) -> Result<()> {
        let (node, pool) = (&self.node, self.pool());
        let Some(membership) = disk::membership(&node.store, pool)?.filter(|membership| membership.joined)
        else {
            return Ok(());
        };
        let is_known = self.revision == Some(membership.revision);
        if is_known
            && Instant::now() < self.next_full_look
            && datapath::in_place(node, &membership)?.is_some()
        {
            return Ok(());
        }
        // Following a new view is no repair.
        let converged =
            if is_known { datapath::repair(node, pool)? } else { datapath::converge(node, pool, false)? };
        self.figures.claimed_blocks =
            disk::load(&node.store, pool)?.map_or(0, |state| state.claimed_blocks());
        (self.figures.blocks, self.figures.own_blocks) =
            (membership.definition.block_count(), membership.blocks().len());
        (self.revision, self.next_full_look) =
            (Some(membership.revision), Instant::now() + self.settings.interval);
        let is_down = || format!("the underlay {} is not up on this host; bring it up", membership.address());
        converged.mtu.map(drop).ok_or_else(|| Error::Refused(is_down()))
    }
}

fn wanted(node: &Node, membership: &Membership) -> Result<usize> {
    Ok(wanted_blocks(usage::used(&node.store, membership)?, membership.definition.block_capacity()))
}

/// The saved state, or a new one, updated with the current definition, node ID and underlay.
fn prepare(
    node: &Node,
    saved: Option<State>,
    definition: Definition,
    is_joining: bool,
    id: &str,
    underlay: &Underlay,
) -> Result<State> {
    let is_member = saved.as_ref().is_some_and(|saved| saved.membership.joined);
    if !is_member && (is_joining || saved.is_none()) {
        check_no_overlap(node, &definition)?;
    }
    let mut state = match saved {
        Some(saved) if is_member && !saved.membership.definition.has_layout_of(&definition) => {
            return Err(Error::Refused(format!(
                "pool {0} was created anew with other settings; drain this node, and run `allocnet pool leave {0}`",
                definition.name
            )));
        }
        Some(saved) if is_member || !is_joining || saved.membership.definition == definition => saved,
        // What a node remembers of a pool that it left says nothing about a later pool of the same name.
        _ => State::new(definition.clone(), id.into(), underlay.clone()),
    };
    let membership = &mut state.membership;
    membership.joined |= is_joining;
    if membership.joined {
        (membership.definition, membership.node) = (definition, id.into());
        membership.settle_on(underlay.clone(), &node.boot);
    }
    Ok(state)
}

/// The pool's routes would take traffic from a network that the host is on.
fn check_no_overlap(node: &Node, definition: &Definition) -> Result<()> {
    match node.net.addresses(None)?.iter().find(|address| is_foreign(definition, address.network)) {
        Some(address) => Err(Error::Refused(format!(
            "pool {} overlaps this host's address {}, so the node stays out; create a pool with an unused subnet",
            definition.name, address.network
        ))),
        None => Ok(()),
    }
}
