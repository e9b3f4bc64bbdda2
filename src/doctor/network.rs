//! Checks of the path that a sandbox's packets take through the host.

use super::{Checked, Look};
use crate::kernel::Device;
use crate::kernel::programs::firewalld::Firewalld;
use crate::kernel::sysctl::Sysctl;
use crate::model::{Family, Link, Record, subnet_of};
use crate::ops::attachment::converge::repair::{self, Interfaces};
use crate::ops::host::firewall::dead_rules;
use crate::ops::host::firewall::forwarding::{self, Gap};
use crate::plan::doctor::Finding;
use crate::plan::doctor::firewall::{self, Interface, Packet};
use crate::plan::doctor::host::{self, HostRoute};
use crate::plan::doctor::leases::{REPLACE, RUN_GC};
use crate::rules::elements;
use crate::rules::forwarding::is_refused;
use crate::rules::layout::{self, Rule, Table};
use crate::store;
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

fn devices_by_name<'a>(look: &'a Look) -> Checked<HashMap<&'a str, &'a Device>> {
    Ok(look.devices()?.iter().map(|device| (device.name.as_str(), device)).collect())
}

/// The live attachments whose gateway is on this host.
fn routed<'a>(look: &'a Look) -> Checked<Vec<(&'a Record, &'a Link)>> {
    let links = look.living()?.into_iter().filter_map(|record| Some((record, record.link.as_ref()?)));
    Ok(links.filter(|(_, link)| !link.gateways().is_empty()).collect())
}

/// Whether the sandbox has a way out of its subnet.
fn leads_out(link: &Link) -> bool {
    link.spec.ip_masq || !link.routes.is_empty()
}

pub fn broken_attachments(look: &Look) -> Checked<Vec<Finding>> {
    let (node, living, devices) = (look.node()?, look.living()?, devices_by_name(look)?);
    let interfaces = Interfaces::read(node, look.devices()?)?;
    let mut findings = Vec::new();
    for record in living {
        let mut faults: Vec<(String, String)> = Vec::new();
        if let Some(Link { veth, .. }) = record.active_link() {
            faults.extend(match devices.get(veth.as_str()) {
                None => {
                    Some((format!("its veth {veth} is gone"), format!("replace the workload; {REPLACE}")))
                }
                Some(outer) if outer.is_up => None,
                Some(_) => Some((
                    format!("its veth {veth} is down"),
                    format!("run `ip link set {veth} up` and `allocnet gc`, or replace the workload"),
                )),
            });
        }
        faults.extend(
            repair::faults(node, &interfaces, record)?.into_iter().map(|fault| (fault, RUN_GC.into())),
        );
        findings.extend(faults.into_iter().map(|(fault, remedy)| {
            Finding::problem(record.key.id(), format!("{}: {fault}", record.describe()), remedy)
        }));
    }
    Ok(findings)
}

/// The records whose rules are missing. gc's comparison does not name them, so it cannot tell whether
/// a call explains a gap. Rules that nobody needs are no fault: a plain DEL leaves its subnet's rules.
fn lacking_rules<'a>(look: &Look, living: &[&'a Record]) -> Checked<Vec<&'a Record>> {
    let (node, claimants) = (look.node()?, look.claimants()?);
    let listed = node.netfilter()?.rules(Table::Inet.into(), None)?;
    let rules: HashSet<_> = listed.iter().map(|rule| (rule.chain.as_str(), rule.comment.as_str())).collect();
    let has_all = |wanted: &[Rule]| wanted.iter().all(|rule| rules.contains(&(rule.chain, &rule.comment)));
    let is_intact = has_all(&layout::fixed(Table::Inet, &node.boot));
    let installed =
        [node.netfilter()?.all_elements(Table::Inet)?, node.netfilter()?.all_elements(Table::Bridge)?]
            .concat();
    let installed: BTreeMap<_, _> = installed.iter().map(|element| (&element.slot, element)).collect();
    let is_served = |record: &Record| {
        let (own, shared) =
            (elements::of(record, |binding| claimants.holds(record, binding)), layout::shared(record));
        (is_intact || (own.is_empty() && shared.is_empty()))
            && has_all(&shared)
            && own.iter().all(|element| installed.get(&element.slot) == Some(&element))
    };
    Ok(living.iter().copied().filter(|record| !is_served(record)).collect())
}

pub fn missing_rules(look: &Look) -> Checked<Vec<Finding>> {
    const REMEDY: &str = "run `allocnet gc`; `allocnet daemon` puts rules back by itself";
    let (node, living) = (look.node()?, look.living()?);
    let mut findings = Vec::new();
    let mut deprived = lacking_rules(look, &living)?;
    deprived.retain(|record| look.is_undisturbed(record));
    if let Some(first) = deprived.first() {
        let others =
            if deprived.len() > 1 { format!(" and {} more", deprived.len() - 1) } else { String::new() };
        let cause =
            format!("nftables lacks rules of {}{others}, as after a firewall reload", first.describe());
        findings.push(Finding::problem("nftables", cause, REMEDY));
    }
    if living.iter().any(|record| forwarding::asks_for_firewalld(record))
        && Firewalld::find(node.netfilter()?)?.is_none()
    {
        let remedy = "start firewalld and run `allocnet gc`, or remove the key";
        findings.push(Finding::warning("firewalld", forwarding::NO_FIREWALLD, remedy));
    }
    for gap in forwarding::gaps(node, living)? {
        findings.push(match &gap {
            Gap::Iptables(table, _) if is_refused(&table.save()?) => {
                let cause = format!(
                    "{gap}, and iptables refuses its filter table, which holds native nftables rules"
                );
                let remedy = "if FORWARD drops, accept the subnets there yourself";
                Finding::warning("iptables", cause, remedy)
            }
            Gap::Iptables(..) => Finding::problem("iptables", gap.to_string(), REMEDY),
            Gap::Firewalld(_) => Finding::problem("firewalld", gap.to_string(), REMEDY),
        });
    }
    Ok(findings)
}

pub fn dead_rules(look: &Look) -> Checked<Vec<Finding>> {
    let found = dead_rules::sweep(look.node()?, true)?;
    Ok(found.iter().map(|line| Finding::problem(line, line, RUN_GC)).collect())
}

pub fn foreign_drops(look: &Look) -> Checked<Vec<Finding>> {
    let tables = look.node()?.netfilter()?.foreign_forward_tables()?;
    let packets = if tables.is_empty() { Vec::new() } else { packets(look)? };
    let pairs = tables.iter().flat_map(|table| packets.iter().map(move |packet| (table, packet)));
    let findings = pairs.flat_map(|(table, packet)| firewall::drops(table, packet));
    // An inet table says the same of both families.
    let by_cause: BTreeMap<_, _> = findings.map(|finding| (finding.cause.clone(), finding)).collect();
    Ok(by_cause.into_values().collect())
}

/// One packet out of each subnet, and one into it if it has mapped ports.
fn packets(look: &Look) -> Checked<Vec<Packet>> {
    let defaults = look.node()?.net.routes(|route| route.dst.prefix() == 0 && route.in_main_table)?;
    let devices = devices_by_name(look)?;
    let interface = |device: &&Device| -> Interface { (device.name.clone(), device.index) };
    let uplink = |family: Family| {
        let own = defaults.iter().filter(|route| Family::of(route.dst.ip()) == family);
        let index = own.min_by_key(|route| route.priority)?.device?;
        devices.values().find(|device| device.index == index).map(interface)
    };
    let mut packets = BTreeMap::new();
    for (record, link) in routed(look)? {
        let Some(bridge) = devices.get(link.spec.gateway_interface().as_str()) else { continue };
        for assigned in &link.addresses {
            let sandbox = assigned.ip();
            let is_mapped = record
                .bindings()
                .iter()
                .any(|binding| binding.target.ip() == sandbox && !binding.socket.host_ip.is_loopback());
            for (inbound, _) in [(false, leads_out(link)), (true, is_mapped)].into_iter().filter(|way| way.1)
            {
                packets.entry((bridge.index, subnet_of(assigned.address), inbound)).or_insert_with(|| {
                    Packet {
                        sandbox,
                        bridge: interface(bridge),
                        uplink: uplink(Family::of(sandbox)),
                        inbound,
                    }
                });
            }
        }
    }
    Ok(packets.into_values().collect())
}

/// Each subnet that has its gateway on this host, with the gateway's interface.
fn gateways(look: &Look) -> Checked<BTreeSet<(IpNetwork, String)>> {
    let own = |(_, link): (_, &Link)| {
        let interface = link.spec.gateway_interface();
        link.gateways().into_iter().map(move |gateway| (subnet_of(gateway), interface.clone()))
    };
    Ok(routed(look)?.into_iter().flat_map(own).collect())
}

pub fn forwarding(look: &Look) -> Checked<Vec<Finding>> {
    let mut off = BTreeSet::new();
    for (subnet, interface) in gateways(look)? {
        let family = Family::of(subnet.ip());
        // IPv6 forwarding depends only on the sysctl for all interfaces.
        for name in ["all"].into_iter().chain(family.pick(Some(interface.as_str()), None)) {
            if Sysctl::of(family, name, "forwarding").is_on()? == Some(false) {
                off.insert((family, name.to_owned()));
                break;
            }
        }
    }
    Ok(off.iter().map(|(family, name)| host::forwarding_off(*family, name)).collect())
}

pub fn route_overlaps(look: &Look) -> Checked<Vec<Finding>> {
    let (subnets, devices, addresses) = (gateways(look)?, look.devices()?, look.addresses()?);
    let is_near =
        |dst: IpNetwork| subnets.iter().any(|(own, _)| own.contains(dst.ip()) || dst.contains(own.ip()));
    let mut findings = Vec::new();
    for route in look.node()?.net.routes(|route| route.is_unicast && is_near(route.dst))? {
        let Some(device) = devices.iter().find(|device| Some(device.index) == route.device) else { continue };
        let is_connected = addresses
            .iter()
            .any(|address| address.device == device.index && subnet_of(address.network) == route.dst);
        let route = HostRoute { dst: route.dst, device: device.name.clone(), is_connected };
        findings.extend(
            subnets.iter().filter_map(|(subnet, interface)| host::overlap(*subnet, interface, &route)),
        );
    }
    findings.dedup();
    Ok(findings)
}

pub fn large_mtus(look: &Look) -> Checked<Vec<Finding>> {
    let Some(uplink) = look.node()?.net.uplink_mtu()? else { return Ok(Vec::new()) };
    let devices = devices_by_name(look)?;
    let mut largest: BTreeMap<&str, u32> = BTreeMap::new();
    for (record, link) in routed(look)?.into_iter().filter(|(_, link)| leads_out(link)) {
        let mtu = largest.entry(record.key.network()).or_default();
        *mtu = devices.get(link.veth.as_str()).map_or(0, |veth| veth.mtu).max(*mtu);
    }
    let settings = store::settings_path();
    Ok(largest
        .into_iter()
        .filter_map(|(network, mtu)| host::large_mtu(network, mtu, uplink, &settings))
        .collect())
}
