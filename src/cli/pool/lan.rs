//! `allocnet pool`, where the pool is a LAN pool.

use crate::agents::Nomad;
use crate::cli::finish;
use crate::cli::output::{self, DOUBTFUL, GOOD, cell, short_id, styled};
use crate::cluster::lan::nomad::{admin, read_claims};
use crate::cluster::lan::record::{Claim, Definition, Subnet};
use crate::cluster::nomad::{self, Registry, sync};
use crate::cluster::record::{Entry, Kind, Listing};
use crate::model::{Family, listed};
use crate::store;
use anyhow::{Context, Result, anyhow, ensure};
use ipnetwork::IpNetwork;
use serde_json::{Value, json};
use std::io::Write;
use std::net::IpAddr;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "LAN pools")]
pub struct Options {
    /// Hand out single addresses of a physical network, whose subnet may also be IPv6 alone
    #[arg(long, conflicts_with_all = ["block", "transport", "port"])]
    pub lan: bool,
    /// The addresses to hand out, once for each subnet [default: the whole subnet]
    #[arg(long, value_name = "FIRST-LAST", requires = "lan", value_parser = parse_range)]
    range: Vec<(IpAddr, IpAddr)>,
    /// The network's router, once for each subnet; sandboxes get a default route through it
    #[arg(long, value_name = "ADDRESS", requires = "lan", value_parser = parse_address)]
    gateway: Vec<IpAddr>,
    /// Keep each address for its alloc's name, through redeploys, reschedules and drains
    #[arg(long, requires = "lan")]
    sticky: bool,
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    text.trim().parse().map_err(|_| "this is no address; write it like 203.0.113.1".into())
}

fn parse_range(text: &str) -> Result<(IpAddr, IpAddr), String> {
    let bounds = text
        .split_once('-')
        .and_then(|(first, last)| parse_address(first).ok().zip(parse_address(last).ok()));
    bounds.ok_or("this is no range; write it like 203.0.113.100-203.0.113.150".into())
}

/// `subnets` has IPv4 first.
pub fn create(
    nomad: &Nomad,
    name: &str,
    subnets: &[IpNetwork],
    options: &Options,
    out: &mut impl Write,
) -> Result<()> {
    let starts: Vec<IpAddr> = options.range.iter().map(|(first, _)| *first).collect();
    for (flag, addresses) in [("--range", &starts), ("--gateway", &options.gateway)] {
        for (position, address) in addresses.iter().enumerate() {
            let is_same_family = |other: IpAddr| Family::of(other) == Family::of(*address);
            ensure!(
                subnets.iter().any(|subnet| is_same_family(subnet.ip())),
                "{address} of {flag} is outside {}; give a subnet of its family too",
                listed(subnets)
            );
            let is_repeated = addresses[..position].iter().copied().any(is_same_family);
            ensure!(!is_repeated, "give {flag} once for each subnet");
        }
    }
    let complete = |subnet: &IpNetwork| {
        let bounds = options.range.iter().copied().find(|(first, _)| first.is_ipv4() == subnet.is_ipv4());
        let gateway = options.gateway.iter().copied().find(|gateway| gateway.is_ipv4() == subnet.is_ipv4());
        Subnet::new(*subnet, bounds, gateway).map_err(|problem| anyhow!(problem))
    };
    let subnets = subnets.iter().map(complete).collect::<Result<_>>()?;
    let definition = Definition { name: name.into(), subnets, sticky: options.sticky, created: store::now() };
    let is_new = nomad::admin::create(nomad, &Kind::Lan(definition.clone()))?;
    let verb = if is_new { "Created" } else { "There already is" };
    writeln!(out, "{verb} LAN pool {name}: {}.", definition.describe_ranges())?;
    let ipam = json!({ "type": "allocnet", "clusterPool": name });
    Ok(writeln!(out, "Use it under macvlan, ipvlan or a bridge, with \"ipam\": {ipam}")?)
}

fn claimed(subnet: &Subnet, listing: &Listing) -> usize {
    listing.addresses().filter(|(address, _)| subnet.range.contains(*address)).count()
}

pub fn to_json(definition: &Definition, listing: &Listing) -> Value {
    let range = |subnet: &Subnet| {
        json!({
            "subnet": subnet.range.subnet,
            "first": subnet.range.start,
            "last": subnet.range.end,
            "gateway": subnet.has_gateway.then_some(subnet.range.gateway),
            "total_addresses": u64::try_from(subnet.set().capacity()).unwrap_or(u64::MAX),
            "claimed_addresses": claimed(subnet, listing),
        })
    };
    json!({
        "name": definition.name,
        "kind": "lan",
        "subnets": Vec::from_iter(definition.subnets.iter().map(|subnet| subnet.range.subnet)),
        "ranges": Vec::from_iter(definition.subnets.iter().map(range)),
        "sticky": definition.sticky,
        "created": output::timestamp(definition.created),
    })
}

/// The columns of `pool list`, and the facts of `pool show`.
pub const HEADINGS: [&str; 6] = ["LAN Pool", "Subnets", "Ranges", "Gateways", "Sticky", "Claimed"];

pub fn facts(definition: &Definition, listing: &Listing) -> [String; 6] {
    let subnets = || definition.subnets.iter();
    [
        definition.name.clone(),
        listed(subnets().map(|subnet| subnet.range.subnet)),
        definition.describe_ranges(),
        listed(subnets().filter(|subnet| subnet.has_gateway).map(|subnet| subnet.range.gateway)),
        definition.sticky.to_string(),
        listed(
            subnets().map(|subnet| format!("{} of {}", claimed(subnet, listing), subnet.set().capacity())),
        ),
    ]
}

fn state(claim: &Claim) -> &'static str {
    if claim.holder.is_some() { "held" } else { "kept" }
}

fn claim_to_json((address, claim): &(IpAddr, Claim)) -> Value {
    let (name, holder) = (claim.name.as_ref(), claim.holder.as_ref());
    json!({
        "address": address,
        "state": state(claim),
        "name": name.map(ToString::to_string),
        "namespace": name.map(|name| &name.namespace),
        "job": name.map(|name| &name.job),
        "group": name.map(|name| &name.group),
        "alloc_id": holder.map(|holder| holder.attachment.id()),
        "node_id": holder.map(|holder| &holder.node),
        "node_name": holder.map(|holder| &holder.node_name),
    })
}

fn claim_to_row((address, claim): &(IpAddr, Claim)) -> [output::Cell; 6] {
    let holder = claim.holder.as_ref();
    [
        cell(address),
        styled(if holder.is_some() { GOOD } else { DOUBTFUL }, state(claim)),
        cell(listed(&claim.name)),
        cell(holder.map_or("", |holder| short_id(holder.attachment.id()))),
        cell(holder.map_or("", |holder| short_id(&holder.node))),
        cell(holder.map_or("", |holder| &holder.node_name)),
    ]
}

pub fn show(
    registry: &Registry,
    definition: &Definition,
    listing: &Listing,
    as_json: bool,
    out: &mut impl Write,
) -> Result<ExitCode> {
    let (mut claims, mut problems) = (Vec::new(), Vec::from_iter(sync::describe_strays(listing)));
    for (address, stored) in read_claims(registry, listing)? {
        match stored.claim {
            Ok(claim) => claims.push((address, claim)),
            Err(why) => problems.push(registry.explain(Entry::Address(address), why)),
        }
    }
    if as_json {
        let mut pool = to_json(definition, listing);
        (pool["addresses"], pool["problems"]) = (claims.iter().map(claim_to_json).collect(), json!(problems));
        output::json(out, &pool)?;
        return Ok(finish(&problems));
    }
    output::facts(out, HEADINGS.into_iter().zip(facts(definition, listing)))?;
    if !claims.is_empty() {
        writeln!(out)?;
        let headings = ["Address", "State", "Job", "Alloc ID", "Node ID", "Node Name"];
        output::table(out, headings, claims.iter().map(claim_to_row))?;
    }
    Ok(finish(&problems))
}

/// `typed` is the address on the command line. With `--absent-for` there is none, which is an error.
pub fn release(registry: &Registry, typed: Option<IpNetwork>, out: &mut impl Write) -> Result<()> {
    let pool = &registry.pool;
    let address = typed.map(|typed| typed.ip()).with_context(|| {
        format!("{pool} is a LAN pool; name one of the addresses that `allocnet pool show {pool}` lists")
    })?;
    let whose = admin::release(registry, address)?;
    Ok(output::line(out, &format!("released {address}, which was {whose}"))?)
}
