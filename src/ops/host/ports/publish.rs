//! Claiming host ports. One hold of the host lock covers the decision, the record and the rules.

use super::mappings::{check_host, meet_listeners, sockets};
use super::{claimants, ruleset};
use crate::kernel::conntrack::{Flows, Target};
use crate::model::{Binding, Key, Origin, Ports, Record, Socket};
use crate::ops::liveness::observe::Observer;
use crate::ops::{Error, Node, Result};
use crate::plan::places;
use crate::plan::ports::{self, Activity, Admission, Claimants};
use crate::plan::verdict::{Facts, judge};
use crate::rules::elements::Slot;
use crate::store::{self, HostLock};
use std::collections::{BTreeSet, HashMap, HashSet};

/// What to do about a port that another attachment claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnConflict {
    /// As ADD does: may refuse, and may go ahead of an idle holder.
    TakeOrRefuse,
    /// As CHECK, repair and import do: never refuses, and never takes a port from its holder.
    Queue,
}

/// What rivals are doing, observed once for each.
struct Activities<'a> {
    observer: Observer<'a>,
    seen: HashMap<Key, Activity>,
}

impl Activities<'_> {
    fn observe(&mut self, rivals: &[Record]) {
        for rival in rivals {
            self.seen.entry(rival.key.clone()).or_insert_with(|| match self.observer.sandbox(rival) {
                facts if facts.is_idle() => Activity::Idle,
                facts if judge(&Facts::Sandbox(facts.clone())).is_dead() => Activity::Dead,
                _ => Activity::Busy,
            });
        }
    }

    fn of(&self, rival: &Record) -> Activity {
        self.seen.get(&rival.key).copied().unwrap_or(Activity::Busy)
    }
}

/// Saves `record` with `wanted` as its ports section, and moves its rules on from `before`.
/// Returns the flows to forget once the sandbox can answer.
pub fn publish(
    node: &Node,
    before: &Record,
    record: &mut Record,
    wanted: Option<Ports>,
    on_conflict: OnConflict,
) -> Result<Flows> {
    let sockets = wanted.as_ref().map(|section| sockets(node, section)).transpose()?.unwrap_or_default();
    let port_numbers: BTreeSet<u16> = sockets.keys().map(|socket| socket.host_port).collect();
    let former: HashSet<Socket> = before.bindings().iter().map(|binding| binding.socket).collect();
    let mut activities = Activities { observer: Observer::new(node), seen: HashMap::new() };
    let mut behind_docker = before.ports.as_ref().map(|had| had.behind_docker.clone()).unwrap_or_default();
    behind_docker.retain(|socket| sockets.contains_key(socket));
    // An imported or rebuilt record does not know which of its ports Docker has.
    let was_unknown = before.active_ports().is_none() || (before.recovered && !record.recovered);
    if was_unknown && wanted.as_ref().is_some_and(|section| !section.passive) {
        let met = sockets.keys().filter(|socket| on_conflict == OnConflict::Queue || former.contains(socket));
        behind_docker.extend(meet_listeners(node, record, None, &Vec::from_iter(met.copied()))?);
    }
    if let (Some(section), OnConflict::TakeOrRefuse) = (&wanted, on_conflict) {
        let new: Vec<Socket> = sockets.keys().filter(|socket| !former.contains(socket)).copied().collect();
        check_host(node, record, &section.spec, &new, &sockets)?;
        behind_docker.extend(meet_listeners(node, record, Some(section.spec.on_port_in_use), &new)?);
        // The search for processes is slow, so it is done before the lock wherever it can be.
        activities.observe(&claimants::others(node, &record.key, &port_numbers)?);
    }

    let host = node.store.lock_host()?;
    let stored_rivals = claimants::others(node, &record.key, &port_numbers)?;
    let mut kept = HashMap::new();
    if let Some((had, section)) = before.ports.as_ref().zip(wanted.as_ref()) {
        let mut bindings = places::kept(had, &sockets, !section.spec.publish_on.is_empty());
        let moved = bindings.iter_mut().filter(|binding| !former.contains(&binding.socket));
        places::yield_to_residents(moved, &record.key, section, &stored_rivals);
        kept.extend(bindings.into_iter().map(|binding| (binding.socket, binding)));
    }
    let rivals = stored_rivals.iter().map(|rival| as_of_now(node, rival)).collect::<Result<Vec<_>>>()?;
    if on_conflict == OnConflict::TakeOrRefuse {
        activities.observe(&rivals);
    }
    let claimants = Claimants::of(&rivals);
    let (mut bindings, mut warnings) = (Vec::new(), Vec::new());
    let since = store::now();
    for (socket, target) in sockets {
        let kept = kept
            .get(&socket)
            .filter(|binding| on_conflict == OnConflict::Queue || claimants.holds(before, binding));
        let rank = match (kept, on_conflict) {
            (Some(binding), _) => {
                bindings.push(*binding);
                continue;
            }
            (None, OnConflict::Queue) => claimants.last_rank(&record.key, &socket),
            (None, OnConflict::TakeOrRefuse) => rank(
                ports::admit(&claimants, &record.key, &socket, |rival| activities.of(rival)),
                &socket,
                &mut warnings,
            )?,
        };
        bindings.push(Binding { socket, target, rank, since });
    }
    let mut after = Record {
        ports: wanted.map(|section| Ports { bindings, behind_docker: behind_docker.clone(), ..section }),
        ..record.clone()
    };
    if let Some((had, section)) = before.ports.as_ref().zip(after.ports.as_mut()) {
        section.dormant = places::dormant(had, section);
    }

    let mut flows = withdraw_dropped(node, &host, before, &after)?;
    claimants::save(node, &host, &after)?;
    *record = after;
    flows.extend(ruleset::apply(node, &host, before, record)?);
    if on_conflict == OnConflict::TakeOrRefuse {
        let is_new =
            before.ports.is_none() && record.active_link().is_some() && before.origin() == Origin::Own;
        // Also where the rules are in place already: an ADD may have been killed just after them.
        for binding in record.bindings().iter().filter(|binding| claimants.holds(record, binding)) {
            let sticky = Slot::of_port(binding.socket).sticky_socket();
            flows.mapped.extend(sticky.map(|socket| (socket, Target { address: binding.target, is_new })));
        }
    }
    flows.mapped.retain(|socket, _| !behind_docker.contains(socket));
    node.store
        .unindex_ports(&record.key, &(&claimants::port_numbers(before) - &claimants::port_numbers(record)))?;
    drop(host);
    match warnings.as_slice() {
        [] => {}
        [only] => node.warn(record, only.clone()),
        [first, rest @ ..] => node.warn(record, format!("{first} (and {} more)", rest.len())),
    }
    Ok(flows)
}

/// A rival with the claims that it will have once it has followed the host's addresses.
fn as_of_now(node: &Node, rival: &Record) -> Result<Record> {
    let mut rival = rival.clone();
    if let Some(section) = rival.ports.as_mut().filter(|section| !section.spec.publish_on.is_empty()) {
        let mut moved = places::kept(section, &sockets(node, section)?, true);
        // Its rules for the old addresses stand until then.
        let known: HashSet<Socket> = section.bindings.iter().map(|binding| binding.socket).collect();
        moved.retain(|binding| !known.contains(&binding.socket));
        section.bindings.extend(moved);
    }
    Ok(rival)
}

/// The record is all that knows the mappings that `after` lacks, so they go before it forgets them.
fn withdraw_dropped(node: &Node, host: &HostLock, before: &Record, after: &Record) -> Result<Flows> {
    let staying: BTreeSet<Socket> = after.bindings().iter().map(|binding| binding.socket).collect();
    let stays = |binding: &Binding| staying.contains(&binding.socket);
    if before.bindings().iter().all(stays) {
        return Ok(Flows::default());
    }
    let mut trimmed = before.clone();
    trimmed.ports.iter_mut().for_each(|section| section.bindings.retain(stays));
    ruleset::apply(node, host, before, &trimmed)
}

fn rank(admission: Admission, socket: &Socket, warnings: &mut Vec<String>) -> Result<i64> {
    match admission {
        Admission::Refused { holder } => Err(Error::PortRefused(format!(
            "{socket} is taken: {} holds {}; stop that workload or map another port",
            holder.record.describe(),
            holder.binding.socket
        ))),
        Admission::Shares { rank } => Ok(rank),
        Admission::Waits { rank, behind } => {
            warnings.push(format!("waits for {socket}, which passes over when {} leaves", behind.describe()));
            Ok(rank)
        }
        Admission::First { rank, displaced } => {
            warnings.extend(
                displaced
                    .map(|idle| format!("takes {socket} from {}, which has no process", idle.describe())),
            );
            Ok(rank)
        }
    }
}
