//! Finding evidence that this host is a client of the Nomad that has just answered 404.
//!
//! Evidence is sought anew for each 404, since an address may lead to another cluster at any time.

use super::Inquirer;
use crate::agents::NodeStub;
use crate::kernel::Step;
use crate::model::is_uuid;
use crate::ops::{self, Node};
use crate::plan::daemon::membership::{Fingerprint, Interface, is_this_host};
use crate::plan::verdict::NomadSays;
use std::time::Instant;

/// How many allocs, and how many nodes, one search asks about.
const MAX_CANDIDATES: usize = 3;
/// The key under which failed requests about nodes back off.
const NODES: &str = "nodes";

/// A search that found no evidence. Its result is reused for a while, because Nomad's servers go
/// through all their nodes to answer each search.
pub struct Doubt {
    why: String,
    until: Instant,
}

impl Inquirer {
    /// Why the 404 for the alloc `missing` may come from another cluster or region, if it may.
    pub(super) fn doubt_about_404(&mut self, missing: &str, region: Option<&str>) -> Option<String> {
        let key = region.map(String::from);
        self.doubts.retain(|_, doubt| Instant::now() < doubt.until);
        if let Some(doubt) = self.doubts.get(&key) {
            return Some(doubt.why.clone());
        }
        let obstacle = match self.find_evidence(missing, region) {
            Ok(true) => return None,
            Ok(false) => "it has no ready node with this host's name and address".into(),
            Err(error) => format!("this host cannot be looked up among its nodes ({error})"),
        };
        let why = format!(
            "it may be another cluster or region: {obstacle}; check NOMAD_ADDR, NOMAD_REGION, the token's \
             node:read and that the Nomad client runs"
        );
        self.doubts.insert(key, Doubt { why: why.clone(), until: Instant::now() + self.board.retry_wait() });
        Some(why)
    }

    fn find_evidence(&mut self, missing: &str, region: Option<&str>) -> anyhow::Result<bool> {
        let node = Node::open()?;
        for id in self.other_local_allocs(&node, missing)? {
            // An alloc that has ended is no evidence: a cluster that this host has left still knows it.
            let answer = self.alloc(&id, region);
            if answer.is_ok_and(|alloc| {
                alloc.is_some_and(|alloc| matches!(alloc.says(), NomadSays::Active { .. }))
            }) {
                return Ok(true);
            }
        }
        let host = fingerprint(&node)?;
        if let Some(node_id) = self.node_id.clone()
            && self.node_is(&node_id, &host, region)?
        {
            return Ok(true);
        }
        let mut named = self.request(NODES, |nomad| nomad.nodes_named(&host.hostname, region))?;
        let has_our_address =
            |stub: &NodeStub| host.interfaces.iter().any(|own| stub.address.parse() == Ok(own.address));
        named.sort_by_key(|stub| (!has_our_address(stub), stub.name != host.hostname));
        for stub in named.into_iter().take(MAX_CANDIDATES) {
            if self.node_is(&stub.id, &host, region)? {
                self.node_id = Some(stub.id);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn node_is(&mut self, node_id: &str, host: &Fingerprint, region: Option<&str>) -> anyhow::Result<bool> {
        let found = self.request(NODES, |nomad| nomad.fingerprint(node_id, region))?;
        Ok(found.is_some_and(|(node, is_ready)| is_this_host(&node, is_ready, host)))
    }

    /// A few allocs of this host, the likeliest to be running first: the daemon's own, if it is a
    /// Nomad job, and then those with a process. The others take turns.
    fn other_local_allocs(&self, node: &Node, missing: &str) -> ops::Result<Vec<String>> {
        let mut ids: Vec<String> =
            node.current_records()?.iter().map(|record| record.key.id().to_owned()).collect();
        fastrand::shuffle(&mut ids);
        if let Some(running) = &self.board.state().running {
            ids.sort_by_key(|id| !running.contains_key(id));
        }
        let ids = std::env::var("NOMAD_ALLOC_ID").into_iter().chain(ids);
        Ok(ids.filter(|id| is_uuid(id) && id != missing).take(MAX_CANDIDATES).collect())
    }
}

fn fingerprint(node: &Node) -> ops::Result<Fingerprint> {
    let system = nix::sys::utsname::uname().step(|| "read the host's name".into())?;
    let devices = node.net.devices(None)?;
    let mac =
        |index: u32| devices.iter().find(|device| device.index == index).map(|device| device.mac.to_string());
    let addresses = node.net.addresses(None)?.into_iter();
    Ok(Fingerprint {
        hostname: system.nodename().to_string_lossy().into(),
        interfaces: addresses.map(|own| Interface { address: own.ip(), mac: mac(own.device) }).collect(),
    })
}
