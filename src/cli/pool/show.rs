//! `allocnet pool list` and `show`, and the pools in `allocnet status`.

use super::lan;
use crate::agents::Nomad;
use crate::cli::finish;
use crate::cli::output::{self, BAD, DOUBTFUL, GOOD, cell, styled};
use crate::cluster::nomad::admin::{self, Taken};
use crate::cluster::nomad::{Registry, sync};
use crate::cluster::plan::state::State;
use crate::cluster::record::{Definition, Kind};
use crate::model::listed;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;

fn to_json(definition: &Definition, claimed: usize) -> Value {
    json!({
        "name": definition.name,
        "kind": "routed",
        "subnets": Vec::from_iter(definition.subnets()),
        "block_prefix": definition.block_prefix,
        "transport": definition.transport,
        "vni": definition.vni,
        "port": definition.port,
        "created": output::timestamp(definition.created),
        "total_blocks": definition.block_count(),
        "claimed_blocks": claimed,
    })
}

fn describe_use(definition: &Definition, claimed: usize) -> String {
    format!("{claimed} of {}", definition.block_count())
}

pub fn list(nomad: &Nomad, as_json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let (mut pools, mut lan_pools, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    for (registry, listing) in Registry::list_all(nomad)? {
        match registry.kind(&listing) {
            Ok(Kind::Lan(definition)) => lan_pools.push((definition, listing)),
            Ok(Kind::Routed(definition)) => pools.push((definition, admin::taken_blocks(&listing).len())),
            Err(error) => errors.push(error.to_string()),
        }
    }
    let row = |(pool, claimed): &(Definition, usize)| {
        let (subnets, block) = (listed(pool.subnets()), format!("/{}", pool.block_prefix));
        [
            cell(&pool.name),
            cell(subnets),
            cell(block),
            cell(pool.transport),
            cell(describe_use(pool, *claimed)),
        ]
    };
    if as_json {
        let routed = pools.iter().map(|(pool, claimed)| to_json(pool, *claimed));
        let lan_pools = lan_pools.iter().map(|(pool, listing)| lan::to_json(pool, listing));
        output::json(out, &routed.chain(lan_pools).collect())?;
        return Ok(finish(&errors));
    }
    if !pools.is_empty() {
        output::table(out, ["Name", "Subnets", "Block", "Transport", "Claimed"], pools.iter().map(row))?;
    }
    match (pools.is_empty(), lan_pools.is_empty()) {
        (true, true) => {
            writeln!(out, "No pools that this token may list: `allocnet pool create` defines one")?
        }
        (false, false) => writeln!(out)?,
        _ => {}
    }
    if !lan_pools.is_empty() {
        let rows = lan_pools.iter().map(|(pool, listing)| lan::facts(pool, listing).map(cell));
        output::table(out, lan::HEADINGS, rows)?;
    }
    Ok(finish(&errors))
}

pub fn show(registry: &Registry, as_json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let listing = registry.list(None)?;
    let definition = match registry.kind(&listing)? {
        Kind::Routed(definition) => definition,
        Kind::Lan(definition) => return lan::show(registry, &definition, &listing, as_json, out),
    };
    let taken = admin::read_blocks(registry, &listing, &admin::taken_blocks(&listing))?;
    let nodes = registry.nomad.nodes()?;
    let owner = |taken: &Taken| taken.claim.as_ref().ok().map(|claim| claim.node.clone());
    let known = |taken: &Taken| nodes.get(&owner(taken)?);
    let underlay = |taken: &Taken| Some(taken.route?.endpoint?.address);
    let unreadable = taken.iter().filter_map(|taken| taken.claim.clone().err());
    let problems: Vec<String> = unreadable.chain(sync::describe_strays(&listing)).collect();
    if as_json {
        let block = |taken: &Taken| {
            json!({
                "subnets": Vec::from_iter(definition.subnets_of(taken.block)),
                "node_id": owner(taken),
                "node_name": known(taken).map(|node| &node.name),
                "underlay": underlay(taken),
                "known_to_nomad": known(taken).is_some(),
                "node_status": known(taken).map(|node| &node.status),
            })
        };
        let mut pool = to_json(&definition, taken.len());
        (pool["blocks"], pool["problems"]) = (taken.iter().map(block).collect(), json!(problems));
        output::json(out, &pool)?;
        return Ok(finish(&problems));
    }
    let Definition { name, transport, vni, port, .. } = &definition;
    let facts = [
        ("Name", name.clone()),
        ("Subnets", listed(definition.subnets())),
        ("Transport", format!("{transport} (VXLAN ID {vni}, UDP port {port})")),
        (
            "Claimed",
            format!("{} blocks of /{}", describe_use(&definition, taken.len()), definition.block_prefix),
        ),
    ];
    output::facts(out, facts)?;
    let row = |taken: &Taken| {
        let status = match known(taken) {
            Some(node) => styled(if node.status == "ready" { GOOD } else { DOUBTFUL }, &node.status),
            None => styled(BAD, "absent"),
        };
        [
            cell(listed(definition.subnets_of(taken.block))),
            cell(output::short_id(&owner(taken).unwrap_or_default())),
            cell(known(taken).map_or("", |node| &node.name)),
            cell(listed(underlay(taken))),
            status,
        ]
    };
    if !taken.is_empty() {
        writeln!(out)?;
        output::table(out, ["Block", "Node ID", "Node Name", "Underlay", "In Nomad"], taken.iter().map(row))?;
    }
    Ok(finish(&problems))
}

fn own_blocks(State { membership, .. }: &State) -> Vec<String> {
    membership.blocks().into_iter().map(|block| membership.definition.describe(block)).collect()
}

fn peer_count(state: &State) -> usize {
    state.peers().map(|(_, peer)| peer.address).collect::<BTreeSet<_>>().len()
}

/// The pools that this node is in, as its disk has them.
pub fn members_to_json(states: &[State]) -> Value {
    let member = |state: &State| {
        let mut pool = to_json(&state.membership.definition, state.claimed_blocks());
        (pool["own_blocks"], pool["peers"]) = (json!(own_blocks(state)), json!(peer_count(state)));
        pool["underlay"] = json!(state.membership.address());
        pool
    };
    states.iter().map(member).collect()
}

pub fn print_members(states: &[State], out: &mut impl Write) -> io::Result<()> {
    let row = |state: &State| {
        let (membership, definition) = (&state.membership, &state.membership.definition);
        [
            cell(&definition.name),
            cell(listed(own_blocks(state))),
            cell(format!("{} on {}", membership.address(), membership.underlay.interface)),
            cell(peer_count(state)),
            cell(describe_use(definition, state.claimed_blocks())),
        ]
    };
    if states.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    output::table(out, ["Cluster Pool", "Own Blocks", "Underlay", "Peers", "Claimed"], states.iter().map(row))
}
