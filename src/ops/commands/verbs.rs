//! The protocol's two verbs on a whole network: GC and STATUS.

use crate::model::{Ipam, Key, Sections, Spec};
use crate::ops::attachment::free::{Authority, free, if_still_dead};
use crate::ops::attachment::load::import;
use crate::ops::host::address::{allocate, delegate};
use crate::ops::host::firewall::dead_rules;
use crate::ops::liveness::observe::Observer;
use crate::ops::liveness::survey::{self, Entry, Subject};
use crate::ops::{Error, Failures, Node, Result};
use crate::store::cni::claims::{Claim, Pool};
use std::collections::BTreeSet;

fn survey_network(node: &Node, network: &str, spec: &Spec) -> Result<Vec<Entry>> {
    let keys: Vec<Key> = node.store.keys()?.into_iter().filter(|key| key.network() == network).collect();
    let pool = spec.pool().map(|pool| Pool::new(&pool.data_dir, network).resolved());
    Ok(survey::survey_of(node, &keys, pool.as_slice(), &[], survey::without_nomad)?.entries)
}

/// Removes the network's attachments that are not in `valid`, except those with a process:
/// another runtime may share the network. Without a list, only the dead go.
pub fn gc(
    node: &Node,
    network: &str,
    spec: &Spec,
    sections: Sections,
    valid: Option<&BTreeSet<(String, String)>>,
) -> Result<()> {
    let mut failures = Failures::default();
    failures.note(import::import_once(node, network, spec.pool()));
    let entries = survey_network(node, network, spec)?;
    let (observer, mut dead) = (Observer::new(node), Vec::new());
    for entry in &entries {
        let (_, id, ifname) = entry.names();
        let listed = valid.map(|valid| {
            valid.iter().any(|(valid_id, valid_ifname)| {
                valid_id == id && (ifname.is_empty() || valid_ifname == ifname)
            })
        });
        match (listed, &entry.subject) {
            (Some(true), _) => {}
            _ if entry.verdict.is_dead() => dead.push(entry),
            (Some(false), Subject::Record(_) | Subject::Claim(_, Claim { id: Some(_), .. })) => {
                failures.note(free(&observer, &entry.subject, Authority::RuntimeList(sections)));
            }
            _ => {}
        }
    }
    for freed in if_still_dead(&observer, dead) {
        failures.note(freed);
    }
    if sections.link {
        failures.note(dead_rules::sweep(node, false));
    }
    if let Some(Ipam::Delegate(plugin)) = &spec.ipam {
        failures.note(delegate::call(plugin, "GC", None));
    }
    failures.finish()
}

/// Fails if an ADD could not succeed now.
pub fn status(node: &Node, network: &str, spec: &Spec) -> Result<()> {
    node.store.check_writable().map_err(|error| Error::Unavailable(error.to_string()))?;
    match &spec.ipam {
        Some(Ipam::Delegate(plugin)) => delegate::call(plugin, "STATUS", None).map(drop),
        Some(Ipam::Pool(pool)) => {
            let nobody = Key::new(network, "status", "status").map_err(Error::Unavailable)?;
            for (index, set) in pool.sets.iter().enumerate() {
                let reclaimable = |entry: &Entry| {
                    entry.verdict.is_dead()
                        && entry.addresses().iter().any(|address| set.contains(address.ip()))
                };
                if allocate::Search::new(node, &nobody, pool, true).next_in_turn(index, set)?.is_none()
                    && !survey_network(node, network, spec)?.iter().any(reclaimable)
                {
                    return Err(Error::Unavailable(format!(
                        "no IP addresses available in network {network} ({set}); widen the range"
                    )));
                }
            }
            Ok(())
        }
        None => Ok(()),
    }
}
