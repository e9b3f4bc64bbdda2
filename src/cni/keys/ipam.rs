//! The keys of host-local, under `ipam`.

use super::{bridge, cluster};
use crate::cni::json::parse_ip;
use crate::cni::result::read_route;
use crate::cni::{Args, Config, Field, Result, Role, Version};
use crate::model::{Delegate, Family, Ipam, PoolSpec, Range, RangeSet, listed};
use std::net::IpAddr;
use std::path::PathBuf;

const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";
const MAX_SETS: usize = 64;
const MAX_RANGES: usize = 256;
const MAX_ROUTES: usize = 10_000;

pub fn is_in_process(role: Role, section: &Field) -> Result<bool> {
    Ok(role == Role::Ipam || matches!(section.get("type")?.text()?, Some("allocnet" | "host-local")))
}

pub fn data_dir(section: &Field) -> Result<PathBuf> {
    Ok(section.get("dataDir")?.text()?.unwrap_or(DEFAULT_DATA_DIR).into())
}

/// `cluster_pool` is the settings file's, which overrides the config's.
pub fn read(
    config: &Config,
    root: &Field,
    args: &Args,
    search_path: &str,
    raw_args: &str,
    cluster_pool: Option<String>,
) -> Result<Option<Ipam>> {
    let section = root.get("ipam")?;
    if is_in_process(config.role, &section)? {
        let cluster_pool = cluster_pool.or(cluster::read(&section)?);
        return read_pool(config, root, &section, args, cluster_pool).map(|pool| Some(Ipam::Pool(pool)));
    }
    let kind = section.get("type")?;
    if cluster_pool.is_some() {
        let problem = "must be allocnet or host-local, since the settings give this network a clusterPool";
        return Err(kind.invalid(problem));
    }
    let Some(plugin) = kind.text()? else { return Ok(None) };
    if plugin.contains('/') {
        return Err(kind.invalid("must be a plugin's name in CNI_PATH, without '/'"));
    }
    Ok(Some(Ipam::Delegate(Delegate {
        plugin: plugin.into(),
        search_path: search_path.into(),
        args: raw_args.into(),
        config: root.value().map(ToString::to_string).unwrap_or_default(),
    })))
}

fn read_sets(config: &Config, runtime: &Field, section: &Field) -> Result<Vec<RangeSet>> {
    let mut sets = runtime.get("ipRanges")?.each(MAX_SETS, read_set)?;
    if section.get("subnet")?.is_set() {
        sets.push(RangeSet(vec![read_range(section)?]));
    }
    let ranges = section.get("ranges")?;
    sets.extend(ranges.each(MAX_SETS, read_set)?);
    check_sets(&sets, config.version).map_err(|problem| ranges.invalid(problem))?;
    Ok(sets)
}

/// A cluster pool's ranges are the node's blocks, which are filled in later.
fn read_pool(
    config: &Config,
    root: &Field,
    section: &Field,
    args: &Args,
    cluster_pool: Option<String>,
) -> Result<PoolSpec> {
    let runtime = root.get("runtimeConfig")?;
    let sets = if cluster_pool.is_some() { Vec::new() } else { read_sets(config, &runtime, section)? };

    let mut requested: Vec<IpAddr> = Vec::new();
    let mut request = |text: &str| {
        let address = parse_ip(text.split_once('/').map_or(text, |(address, _)| address))?;
        let checked = if cluster_pool.is_some() { Ok(()) } else { check_request(&sets, &requested, address) };
        checked.map(|()| requested.push(address))
    };
    args.parsed_by("IP", &mut request)?;
    for list in [root.get("args")?.get("cni")?.get("ips")?, runtime.get("ips")?] {
        list.each(MAX_SETS, |item| item.parsed_by(&mut request))?;
    }

    let on_bridge = config.role != Role::Ipam || root.get("type")?.text()? == Some("bridge");
    Ok(PoolSpec {
        sets,
        unfit_for_lan: if on_bridge && cluster_pool.is_some() { unfit_for_lan(root)? } else { None },
        cluster_pool,
        requested,
        gateway_interface: None,
        routes: section.get("routes")?.each(MAX_ROUTES, read_route)?,
        resolv_conf: section.get("resolvConf")?.text()?.map(PathBuf::from),
        data_dir: data_dir(section)?,
        scope: if on_bridge { bridge::name(root)? } else { PoolSpec::scope_of_network(&config.name) },
    })
}

/// The first key that rules out a LAN pool.
/// A gateway would put the router's address on the bridge, and the bridge cannot probe in a port's VLAN.
fn unfit_for_lan(root: &Field) -> Result<Option<&'static str>> {
    let has_vlan = root.get("vlan")?.number::<i64>(i64::MIN..=i64::MAX)?.is_some_and(|id| id != 0);
    let keys = [
        ("isGateway", root.flag("isGateway")?),
        ("isDefaultGateway", root.flag("isDefaultGateway")?),
        ("vlan", has_vlan),
    ];
    Ok(keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key)))
}

fn read_range(field: &Field) -> Result<Range> {
    let range = Range::new(
        field.get("subnet")?.required(Field::cidr)?,
        field.get("rangeStart")?.ip()?,
        field.get("rangeEnd")?.ip()?,
        field.get("gateway")?.ip()?,
    );
    range.or_else(|(key, problem)| Err(field.get(key)?.invalid(problem)))
}

fn read_set(field: &Field) -> Result<RangeSet> {
    let ranges = field.each(MAX_RANGES, read_range)?;
    let Some(first) = ranges.first() else { return Err(field.invalid("is an empty range set")) };
    if ranges.iter().any(|range| range.subnet.is_ipv4() != first.subnet.is_ipv4()) {
        return Err(field.invalid("mixes IPv4 and IPv6; give each family a set of its own"));
    }
    Ok(RangeSet(ranges))
}

fn check_sets(sets: &[RangeSet], version: Version) -> std::result::Result<(), String> {
    let mut ranges: Vec<&Range> = sets.iter().flat_map(|set| &set.0).collect();
    if ranges.is_empty() {
        return Err("no IP ranges specified; add one like [[{\"subnet\": \"10.22.0.0/16\"}]]".into());
    }
    ranges.sort_by_key(|range| range.start);
    if let Some((a, b)) = ranges.iter().zip(&ranges[1..]).find(|(a, b)| a.overlaps(b)) {
        return Err(format!("{}-{} and {}-{} overlap", a.start, a.end, b.start, b.end));
    }
    let sets_of = |family: Family| {
        sets.iter().filter(|set| set.0.iter().any(|range| Family::of(range.start) == family)).count()
    };
    if version < Version::V030 && Family::BOTH.into_iter().any(|family| sets_of(family) > 1) {
        return Err(format!("cniVersion {version} allows one range set for each family; use 0.3.0 or later"));
    }
    Ok(())
}

pub fn check_request(
    sets: &[RangeSet],
    earlier: &[IpAddr],
    address: IpAddr,
) -> std::result::Result<(), String> {
    let Some(set) = sets.iter().find(|set| set.contains(address)) else {
        return Err(format!("the requested address {address} is in no range ({})", listed(sets)));
    };
    if set.assign(address).is_none() {
        return Err(format!("the requested address {address} is the gateway"));
    }
    match earlier.iter().find(|other| set.contains(**other) && **other != address) {
        Some(other) => {
            Err(format!("{other} and {address} are requested of one range set, which gives one address"))
        }
        None => Ok(()),
    }
}
