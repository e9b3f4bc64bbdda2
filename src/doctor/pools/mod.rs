//! The checks of cluster pools. A node that is in none, and is told to join none, does not run them.

pub mod lan;

use super::{Basis, Check, Checked, Halt, Look, once};
use crate::agents::Nomad;
use crate::cluster;
use crate::cluster::host::{datapath, disk, underlay};
use crate::cluster::nomad::{Registry, admin, sync};
use crate::cluster::plan::findings::{self, Probe};
use crate::cluster::plan::routes::{self, Hop, Uplink};
use crate::cluster::plan::state::State;
use crate::cluster::record::Definition;
use crate::cni::DaemonSettings;
use crate::kernel::echo::{SMALLEST_ECHO, ping};
use crate::model::{Family, Mtu, subnet_of};
use crate::plan::doctor::Finding;
use crate::plan::doctor::leases::RUN_GC;
use crate::store::{self, Store, daemon_state};
use ipnetwork::IpNetwork;
use std::collections::BTreeMap;

/// The names are promised to users.
const CHECKS: [Check; 7] = [
    ("cluster-membership", Basis::Calls, membership),
    ("cluster-peers", Basis::Steady, unreachable_peers),
    ("cluster-tunnel", Basis::Steady, blocked_ports),
    ("cluster-mtu", Basis::Steady, large_mtus),
    ("cluster-overlap", Basis::Steady, overlaps),
    ("cluster-full", Basis::Steady, nearly_full),
    ("cluster-owners", Basis::Agents, owners),
];

/// The routed pools that the settings file names. The check `settings` reports a broken file.
fn named_in_settings() -> Vec<String> {
    let daemon = store::load_settings().ok().and_then(|settings| DaemonSettings::read(&settings).ok());
    let lan_pools = Store::from_environment().lan_pool_names().unwrap_or_default();
    daemon.into_iter().flat_map(|daemon| daemon.pools).filter(|name| !lan_pools.contains(name)).collect()
}

pub fn checks() -> &'static [Check] {
    let is_in_none = disk::joined(&Store::from_environment()).is_ok_and(|states| states.is_empty());
    if is_in_none && named_in_settings().is_empty() { &[] } else { &CHECKS }
}

impl From<cluster::Error> for Halt {
    fn from(error: cluster::Error) -> Self {
        match error {
            cluster::Error::Nomad(error) => error.into(),
            other => Self::Failed(other.to_string()),
        }
    }
}

/// A pool that the node is in.
pub struct Pool {
    state: State,
    /// The uplink and the pool's MTU. Nothing while the underlay is down.
    uplink: Option<(Uplink, u32)>,
    probes: Vec<Probe>,
}

impl Pool {
    fn definition(&self) -> &Definition {
        &self.state.membership.definition
    }

    fn has_a_block(&self) -> bool {
        !self.state.membership.blocks().is_empty()
    }
}

/// Pings each peer on the underlay, and at the host's own address in the pool.
fn probe(state: &State, uplink: &Uplink, mtu: u32) -> Checked<Vec<Probe>> {
    // A host's address is in its oldest block.
    let mut peers: Vec<_> = state.peers().collect();
    peers.sort_by_key(|(block, _)| std::cmp::Reverse(state.view.get(block)));
    let peers: BTreeMap<_, _> =
        peers.into_iter().map(|(block, peer)| (peer.address, (block, peer))).collect();
    let requests = peers.values().flat_map(|(block, peer)| {
        [(peer.address, SMALLEST_ECHO), ((*block).into(), SMALLEST_ECHO), ((*block).into(), mtu)]
    });
    let answers = ping(&Vec::from_iter(requests))?;
    let probe = |((block, peer), answers): (&(_, _), &[bool; 3])| {
        let [underlay_answers, pool_answers, full_size_answers] = *answers;
        let is_tunnelled = matches!(routes::hop(state, uplink, *peer, Family::V4), Hop::Tunnel(_));
        Probe {
            block: *block,
            underlay: peer.address,
            is_tunnelled,
            underlay_answers,
            pool_answers,
            full_size_answers,
        }
    };
    Ok(peers.values().zip(answers.as_chunks().0).map(probe).collect())
}

fn pools<'a>(look: &'a Look) -> Checked<&'a Vec<Pool>> {
    once(&look.pools, || {
        let node = look.node()?;
        let observe = |state: State| {
            let address = state.membership.address();
            let uplink = underlay::uplink(&node.net, look.addresses()?, address)?;
            let Some(uplink) = uplink else { return Ok(Pool { state, uplink: None, probes: Vec::new() }) };
            let mtu = routes::mtu(&state.membership.definition, address, uplink.mtu);
            let probes = probe(&state, &uplink, mtu)?;
            Ok(Pool { state, uplink: Some((uplink, mtu)), probes })
        };
        disk::joined(&node.store)?.into_iter().map(observe).collect()
    })
}

fn of_probes(look: &Look, judge: impl Fn(&Pool, &Probe) -> Option<Finding>) -> Checked<Vec<Finding>> {
    Ok(pools(look)?
        .iter()
        .flat_map(|pool| pool.probes.iter().filter_map(|probe| judge(pool, probe)))
        .collect())
}

fn membership(look: &Look) -> Checked<Vec<Finding>> {
    let (node, mut found) = (look.node()?, Vec::new());
    for name in named_in_settings() {
        if !pools(look)?.iter().any(|pool| pool.definition().name == name && pool.has_a_block()) {
            let cause = format!("the settings name pool {name}, and this node has no block of it");
            let remedy = "start or restart the daemon; `allocnet status` shows what stops it";
            found.push(Finding::problem(name, cause, remedy));
        }
    }
    for pool in pools(look)? {
        let (name, membership) = (&pool.definition().name, &pool.state.membership);
        if pool.uplink.is_none() {
            let cause =
                format!("no interface that is up has {}, the underlay of pool {name}", membership.address());
            let remedy = "bring it up, or run the daemon, which follows a new address";
            found.push(Finding::problem(name, cause, remedy));
        } else if let Some(what) = datapath::converge(node, name, true)?.describe(name) {
            found.push(Finding::problem(name, format!("{what} differ from the saved view"), RUN_GC));
        }
        if !daemon_state::is_running(&node.store) {
            let cause = format!(
                "no daemon runs, so this node learns of no new node in pool {name} and claims no block"
            );
            found.push(Finding::warning("daemon", cause, "start `allocnet daemon`"));
        }
        let own = membership.blocks();
        for record in look.living()? {
            let blocks =
                record.addresses().into_iter().filter_map(|address| pool.definition().block_of(address.ip()));
            if let Some(block) = blocks.into_iter().find(|block| !own.contains(block)) {
                let (holder, block) = (record.describe(), pool.definition().describe(block));
                let cause =
                    format!("{holder} is in block {block} of pool {name}, which is no longer this node's");
                let remedy = "replace the workload; it reaches no other node";
                found.push(Finding::problem(record.key.id(), cause, remedy));
            }
        }
    }
    Ok(found)
}

fn unreachable_peers(look: &Look) -> Checked<Vec<Finding>> {
    of_probes(look, |pool, probe| findings::unreachable(pool.definition(), probe))
}

fn blocked_ports(look: &Look) -> Checked<Vec<Finding>> {
    of_probes(look, |pool, probe| findings::blocked_port(pool.definition(), probe))
}

fn large_mtus(look: &Look) -> Checked<Vec<Finding>> {
    let limit = |pool: &Pool| pool.uplink.as_ref().map(|(_, mtu)| *mtu);
    let mut found =
        of_probes(look, |pool, probe| findings::lost_at_full_size(pool.definition(), probe, limit(pool)?))?;
    for pool in pools(look)? {
        for record in look.living()? {
            if let Some(link) = record.active_link()
                && link.addresses.iter().any(|assigned| pool.definition().overlaps(assigned.address))
                && let (Mtu::Bytes(mtu), Some(limit)) = (link.spec.mtu, limit(pool))
                && let Some(finding) =
                    findings::large_mtu(pool.definition(), record.key.network(), mtu, limit)
                && !found.contains(&finding)
            {
                found.push(finding);
            }
        }
    }
    Ok(found)
}

/// The host's other networks, and other programs' routes into the pool.
fn overlaps(look: &Look) -> Checked<Vec<Finding>> {
    let (net, addresses, mut found) = (&look.node()?.net, look.addresses()?, Vec::new());
    for definition in pools(look)?.iter().map(Pool::definition) {
        let foreign = addresses.iter().filter(|address| routes::is_foreign(definition, address.network));
        let is_inside = |dst: IpNetwork| {
            definition.subnets().any(|subnet| subnet.contains(dst.ip()) && subnet.prefix() <= dst.prefix())
        };
        let (own, inside) =
            (net.pool_routes()?, net.routes(|route| route.is_unicast && is_inside(route.dst))?);
        let routed = inside.iter().filter(|route| {
            !own.iter().any(|own| own.dst == route.dst && own.via.map(|(device, _)| device) == route.device)
                && !addresses.iter().any(|address| subnet_of(address.network) == route.dst)
        });
        let connected = foreign.map(|address| (address.network, Some(address.device)));
        for (network, index) in connected.chain(routed.map(|route| (route.dst, route.device))) {
            let device = look.devices()?.iter().find(|device| Some(device.index) == index);
            found.push(findings::overlap(
                definition,
                network,
                device.map_or("an interface", |device| &device.name),
            ));
        }
    }
    Ok(found)
}

fn nearly_full(look: &Look) -> Checked<Vec<Finding>> {
    Ok(pools(look)?.iter().filter_map(|pool| findings::nearly_full(&pool.state)).collect())
}

/// A warning about a variable that cannot be used. `text` has the form `CAUSE; REMEDY`.
fn unusable(subject: String, text: String) -> Finding {
    let (cause, remedy) = text.rsplit_once("; ").unwrap_or((&text, "see `allocnet pool show`"));
    Finding::warning(subject, cause, remedy)
}

/// Absent owners, and variables that cannot be used.
fn owners(look: &Look) -> Checked<Vec<Finding>> {
    let mut found = Vec::new();
    for state in disk::joined(&look.node()?.store)? {
        let definition = &state.membership.definition;
        let registry = Registry::new(&Nomad::from_environment()?, &definition.name);
        let listing = registry.list(None)?;
        registry.definition(&listing)?;
        let taken = admin::read_blocks(&registry, &listing, &admin::taken_blocks(&listing))?;
        let nodes = registry.nomad.nodes()?;
        found.extend(sync::describe_strays(&listing).map(|text| unusable(definition.name.clone(), text)));
        found.extend(taken.into_iter().filter_map(|taken| match taken.claim {
            Ok(claim) if nodes.contains_key(&claim.node) => None,
            Ok(claim) => Some(findings::absent_owner(definition, taken.block, &claim.node)),
            Err(text) => Some(unusable(definition.describe(taken.block), text)),
        }));
    }
    Ok(found)
}
