//! Checks that ask Nomad and Consul.

use super::{Checked, Halt, Look, docker, once, socket_owner};
use crate::agents::{self, Consul, Nomad};
use crate::kernel::Step;
use crate::ops::liveness::presence::Search;
use crate::plan::daemon::alloc_status;
use crate::plan::daemon::services::{self, Standing};
use crate::plan::doctor::nomad::{self as decide, Client};
use crate::plan::doctor::{Finding, placement};
use crate::plan::verdict::{Facts, NomadSays, State};
use std::collections::{BTreeMap, BTreeSet};

pub struct Cluster {
    nomad: Nomad,
    client: Client,
}

impl Cluster {
    fn read(look: &Look) -> Checked<Self> {
        let elsewhere =
            |what: String| Halt::Skipped(format!("{what}; ask this node's agent, or give --node-id"));
        let nomad = Nomad::from_environment()?;
        let node_id = match &look.options.node_id {
            Some(node_id) => node_id.clone(),
            None => {
                nomad.own_node_id()?.ok_or_else(|| elsewhere(format!("{} is no client", nomad.describe())))?
            }
        };
        let (host, client) = nomad.placements(&node_id)?;
        // Against another node's allocs, every lease here would look wrong.
        let system = nix::sys::utsname::uname().step(|| "read the host's name".into())?;
        if look.options.node_id.is_none() && system.nodename() != host.as_str() {
            return Err(elsewhere(format!("{} runs on the host {host:?}", nomad.describe())));
        }
        Ok(Self { nomad, client })
    }

    /// An alloc that the node's list lacks may only be hidden, so Nomad is asked about it by ID.
    fn says(&self, id: &str, region: Option<&str>) -> Checked<NomadSays> {
        if self.client.allocs.iter().any(|alloc| alloc.id == id) {
            return Ok(NomadSays::Active { status: "not over".into() });
        }
        match self.nomad.alloc(id, region) {
            Err(hidden @ agents::Error::Hidden) => Ok(NomadSays::NoAnswer { why: hidden.to_string() }),
            // `read` has found this node in this cluster, so a 404 is beyond doubt.
            answer => Ok(answer?.map_or(alloc_status::of_missing(None), |alloc| alloc.says())),
        }
    }
}

fn cluster<'a>(look: &'a Look) -> Checked<&'a Cluster> {
    once(&look.cluster, || Cluster::read(look))
}

pub(super) fn client<'a>(look: &'a Look) -> Checked<&'a Client> {
    Ok(&cluster(look)?.client)
}

pub fn allocs_without_lease(look: &Look) -> Checked<Vec<Finding>> {
    let (client, leases, known) = (client(look)?, look.leases()?, look.node()?.store.networks()?);
    let networks =
        leases.iter().map(|lease| lease.network).chain(known.iter().map(|known| known.name.as_str()));
    let mut findings = decide::without_lease(client, &leases, &networks.collect());
    // After a reboot the servers say `running` until the client has restored the alloc, ADD first.
    let attached = docker::attached_allocs(look)?;
    let awaits_restore = |id: &str| attached.iter().any(|(alloc, tasks)| alloc.id == id && tasks.is_empty());
    findings.retain(|finding| !awaits_restore(&finding.subject));
    Ok(findings)
}

pub fn disowned_sandboxes(look: &Look) -> Checked<Vec<Finding>> {
    let (cluster, mut findings) = (cluster(look)?, Vec::new());
    for entry in look.entries()?.iter().filter(|entry| entry.verdict.state == State::Live) {
        let (Some(record), Facts::Sandbox(sandbox)) = (entry.record(), &entry.facts) else { continue };
        if sandbox.nomad_alloc {
            let says = cluster.says(record.key.id(), record.labels.region.as_deref())?;
            findings.extend(decide::disowned(record, sandbox, &says));
        }
    }
    Ok(findings)
}

pub fn port_addresses(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::misplaced_ports(client(look)?, &look.living()?))
}

pub fn host_networks(look: &Look) -> Checked<Vec<Finding>> {
    let local = look.addresses()?.iter().map(|address| address.ip()).collect();
    Ok(decide::outside_host_network(client(look)?, &local))
}

pub fn reserved_ports_held(look: &Look) -> Checked<Vec<Finding>> {
    Ok(placement::reserved_and_held(client(look)?))
}

pub fn ports_held_twice(look: &Look) -> Checked<Vec<Finding>> {
    Ok(placement::held_twice(client(look)?))
}

pub fn reserved_overlap(look: &Look) -> Checked<Vec<Finding>> {
    let client = client(look)?;
    let listened_on: BTreeSet<u16> = look.listeners()?.iter().map(|(socket, _)| socket.host_port).collect();
    Ok(placement::overlapping_lists(client, &listened_on))
}

pub fn dynamic_range_listeners(look: &Look) -> Checked<Vec<Finding>> {
    Ok(Vec::from_iter(placement::dynamic_listeners(client(look)?, look.listeners()?, socket_owner)))
}

pub fn stale_services(look: &Look) -> Checked<Vec<Finding>> {
    let (cluster, node) = (cluster(look)?, look.node()?);
    let (listing, records) = (Consul::from_environment()?.alloc_services()?, node.current_records()?);
    let (search, mut answers, mut findings) = (Search::new(node, &records), BTreeMap::new(), Vec::new());
    for service in &listing.services {
        if !answers.contains_key(&service.alloc) {
            answers.insert(&service.alloc, cluster.says(&service.alloc, None)?);
        }
        let Some(says @ NomadSays::Over { .. }) = answers.get(&service.alloc) else { continue };
        let (why, is_doubtful) = match services::judge(service, says, &search.presence(&service.alloc)) {
            Standing::Live => continue,
            Standing::Stale(why) => (why, false),
            Standing::Doubtful(why) => (why, true),
        };
        findings.push(decide::stale_service(&service.id, &why).only_a_warning_if(is_doubtful));
    }
    match listing.omission {
        Some(omission) if findings.is_empty() => {
            Err(Halt::Skipped(format!("no stale service was seen, but {omission}")))
        }
        _ => Ok(findings),
    }
}
