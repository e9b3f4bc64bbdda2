//! Plugin calls on a network that names a cluster pool. The node's saved blocks become ordinary
//! ranges, so the operations need know nothing of the cluster.

use super::host::socket::{self, Request};
use super::host::{datapath, disk, usage};
use super::plan::ranges;
use super::plan::state::Membership;
use super::{Error, Result, lan};
use crate::cni::{self, Command, Outcome};
use crate::model::{Event, EventKind, PoolSpec, Spec};
use crate::ops::call::Call;
use crate::ops::{self, Node};
use crate::store::daemon_state;
use std::time::Instant;

/// The blocks that the node may hand out, and the pool's MTU.
struct Usable {
    membership: Membership,
    mtu: u32,
}

/// Puts the pool's routes in place, and returns `None` if the node has no block to use. Unless
/// `is_thorough`, a current stamp is taken as proof that the routes are there.
fn usable(node: &Node, pool: &str, is_thorough: bool) -> Result<Option<Usable>> {
    let Some(membership) = disk::membership(&node.store, pool)?.filter(|membership| membership.joined) else {
        return Ok(None);
    };
    let stamped_mtu = if is_thorough { None } else { datapath::in_place(node, &membership)? };
    let in_place = match stamped_mtu {
        Some(mtu) => Some((membership, mtu)),
        None => datapath::repair(node, pool).map(|converged| converged.membership.zip(converged.mtu))?,
    };
    let with_blocks = in_place.filter(|(membership, _)| !membership.blocks().is_empty());
    Ok(with_blocks.map(|(membership, mtu)| Usable { membership, mtu }))
}

fn completed(spec: &Spec, usable: &Usable) -> ops::Result<Spec> {
    let mut spec = spec.clone();
    let invalid = |problem| cni::Error::Invalid { key: "clusterPool".into(), problem };
    ranges::complete(&mut spec, &usable.membership, usable.mtu).map_err(invalid)?;
    Ok(spec)
}

impl From<Error> for ops::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Host(error) => error,
            other => Self::TryAgain(other.to_string()),
        }
    }
}

enum Attempt {
    Attached(Outcome),
    /// The node's blocks have no address to give.
    ShortOfBlocks {
        has: usize,
    },
}

/// Runs ADD, with addresses of the cluster pool if the call names one.
pub fn add(node: &Node, call: &Call, attach: impl Fn(&Call) -> ops::Result<Outcome>) -> ops::Result<Outcome> {
    let Some((spec, pool)) = call.spec.pool().and_then(|spec| Some((spec, spec.cluster_pool.as_ref()?)))
    else {
        return attach(call);
    };
    add_in_pool(node, call, spec, pool, attach).inspect_err(|_| lan::calls::prepare_retry(node, call))
}

/// If the node has no block of a routed pool, or its blocks are full, asks the daemon once for another.
fn add_in_pool(
    node: &Node,
    call: &Call,
    spec: &PoolSpec,
    pool: &str,
    attach: impl Fn(&Call) -> ops::Result<Outcome>,
) -> ops::Result<Outcome> {
    let started = Instant::now();
    let add_to_lan = || lan::calls::add(node, call, pool, started, &attach);
    if let Some(added) = add_to_lan() {
        return added;
    }
    let refuse = |error: ops::Error| {
        let job = call.labels.job.clone();
        node.log(Event { job, ..Event::for_key(EventKind::Refused, &call.key, error.to_string()) });
        error
    };
    let attempt = || -> ops::Result<Attempt> {
        let prepare = || -> Result<_> { Ok((usage::serve(node, pool, spec)?, usable(node, pool, false)?)) };
        let (Some(_blocks), Some(usable)) = prepare().map_err(|error| refuse(error.into()))? else {
            return Ok(Attempt::ShortOfBlocks { has: 0 });
        };
        match attach(&Call { spec: completed(&call.spec, &usable)?, ..call.clone() }) {
            Err(ops::Error::NoAddress(_)) if is_full(node, spec, &usable.membership) => {
                Ok(Attempt::ShortOfBlocks { has: usable.membership.blocks().len() })
            }
            attached => attached.map(Attempt::Attached),
        }
    };
    let has = match attempt()? {
        Attempt::Attached(outcome) => return Ok(outcome),
        Attempt::ShortOfBlocks { has } => has,
    };
    let asked = socket::ask(&node.store, &Request::Blocks { pool: pool.into(), count: has + 1 });
    // On the node's first call, the daemon may just have found that the pool is a LAN pool.
    if let Some(added) = add_to_lan() {
        return added;
    }
    let cause = match asked {
        Ok(()) => match attempt()? {
            Attempt::Attached(outcome) => return Ok(outcome),
            _ => "its underlay is down, or other calls took the new block; try again".into(),
        },
        Err(cause) => cause,
    };
    let lack = if has == 0 { "no usable block" } else { "no free address in its blocks" };
    Err(refuse(ops::Error::TryAgain(format!("this node has {lack} of the cluster pool {pool}, and {cause}"))))
}

/// ADD also finds no address when the requested one is taken. A new block is no help then.
fn is_full(node: &Node, spec: &PoolSpec, membership: &Membership) -> bool {
    let capacity = membership.blocks().len() * membership.definition.block_capacity();
    spec.requested.is_empty() && usage::used(&node.store, membership).is_ok_and(|used| used >= capacity)
}

/// For CHECK, GC and STATUS, `spec` with the node's blocks. These verbs restore the routes, and ask
/// the daemon for nothing. DEL needs no ranges, and ADD gets them in [`add`].
pub fn resolve(node: &Node, command: Command, spec: Spec) -> ops::Result<Spec> {
    let pool = spec.pool().and_then(|spec| spec.cluster_pool.as_ref());
    let Some(pool) = pool.filter(|_| !matches!(command, Command::Add | Command::Del)) else {
        return Ok(spec);
    };
    match lan::calls::resolve(node, pool, &spec).unwrap_or_else(|| resolve_routed(node, command, pool, &spec))
    {
        // Nomad answers a failed CHECK by destroying the sandbox, which may be older than the pool.
        Err(error) if command != Command::Status => {
            node.log(Event::new(EventKind::Warned, error.to_string()));
            Ok(Spec { ipam: None, ..spec })
        }
        resolved => resolved,
    }
}

fn resolve_routed(node: &Node, command: Command, pool: &str, spec: &Spec) -> ops::Result<Spec> {
    match usable(node, pool, true)? {
        Some(usable) => completed(spec, &usable),
        // A runtime that asks for STATUS first would never send the ADD at which the node joins.
        None if command == Command::Status && daemon_state::is_running(&node.store) => {
            Ok(Spec { ipam: None, ..spec.clone() })
        }
        None => Err(ops::Error::Unavailable(format!(
            "this node has no usable block of the cluster pool {pool}; see that `allocnet daemon --pool {pool}` runs"
        ))),
    }
}
