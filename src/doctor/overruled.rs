//! Looking for iptables rules that allocnet overrules. `install --drop-in` looks too.

use super::{Checked, Look};
use crate::model::{Family, Record, Socket};
use crate::ops::host::firewall::leftovers::saved;
use crate::ops::{Node, Result};
use crate::plan::doctor::Finding;
use crate::plan::doctor::overruled::{Overruled, Port, Scene};
use crate::rules::reference::Saved;
use crate::rules::saved_table::Table;
use crate::store;
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

pub(super) fn check(look: &Look) -> Checked<Vec<Finding>> {
    let node = look.node()?;
    // Beside a native install, the reference plugins go on serving their own attachments.
    let replaces_reference = node.store.installation().ok().flatten().is_none_or(|noted| noted.drop_in);
    Ok(search(node, &look.living()?, replaces_reference)?)
}

/// What a switch to the drop-in names would overrule, for the current attachments.
pub fn foresee(node: &Node) -> Result<Vec<Finding>> {
    search(node, &Vec::from_iter(&node.current_records()?), true)
}

fn search(node: &Node, records: &[&Record], replaces_reference: bool) -> Result<Vec<Finding>> {
    let nat = saved(node, "nat", &["PREROUTING", "OUTPUT", "POSTROUTING"])?;
    let filter = saved(node, "filter", &["FORWARD"])?;
    let mut overruled = Overruled::default();
    for family in Family::BOTH {
        let [nat, filter] = [&nat, &filter].map(|tables| {
            tables
                .iter()
                .filter(|(table, _)| table.family == family)
                .map(|(_, saved)| saved)
                .collect::<Vec<_>>()
        });
        if nat.is_empty() && filter.is_empty() {
            continue;
        }
        let mut scene = Scene { replaces_reference, ..own_scene(node, records, family)? };
        if replaces_reference {
            add_reference(&mut scene, &nat, &filter);
        }
        nat.iter().for_each(|saved| overruled.search_nat(&scene, &Table::parse(&saved.0)));
        filter.iter().for_each(|saved| overruled.search_filter(&scene, &Table::parse(&saved.0)));
    }
    Ok(overruled.findings(&store::settings_path().display().to_string()))
}

fn own_scene(node: &Node, records: &[&Record], family: Family) -> Result<Scene> {
    let name = |index: u32| Ok::<_, crate::ops::Error>(node.net.device_at(index)?.map(|device| device.name));
    let mut scene = Scene::default();
    if let Some(index) = node.net.uplink(family)?.and_then(|route| route.device) {
        scene.uplink = name(index)?;
    }
    for own in node.net.addresses(None)? {
        if Family::of(own.ip()) == family && !own.is_link_local && !own.ip().is_loopback() {
            scene.addresses.extend(name(own.device)?.map(|name| (own.network, name)));
        }
    }
    for record in records {
        let bindings = record.active_ports().into_iter().flat_map(|ports| &ports.bindings);
        let ports =
            bindings.map(|binding| Port { socket: binding.socket, target: binding.target, is_own: true });
        scene.ports.extend(ports.filter(|port| Family::of(port.target.ip()) == family));
        if let Some(link) = record.active_link().filter(|link| link.spec.ip_masq) {
            let addresses =
                link.addresses.iter().map(|own| own.ip()).filter(|own| Family::of(*own) == family);
            scene.masqueraded.extend(addresses.map(|own| (own, link.spec.no_masquerade.clone())));
        }
    }
    Ok(scene)
}

/// Adds what only the reference plugins' rules serve. Their rules for an attachment that allocnet has
/// taken over stay until its DEL, and are left out here.
fn add_reference(scene: &mut Scene, nat: &[&Saved], filter: &[&Saved]) {
    let own_targets: HashSet<IpAddr> = scene.ports.iter().map(|port| port.target.ip()).collect();
    let own_sources: HashSet<IpAddr> = scene.masqueraded.iter().map(|(address, _)| *address).collect();
    for saved in nat {
        for (mapping, target) in saved.all_mappings().filter(|(_, target)| !own_targets.contains(target)) {
            let host_ip = mapping.host_ip.unwrap_or(Family::of(target).unspecified());
            let (socket, target) =
                (Socket { host_ip, ..mapping.socket() }, SocketAddr::new(target, mapping.container_port));
            scene.ports.push(Port { socket, target, is_own: false });
        }
        let sources = saved.masqueraded().filter(|address| !own_sources.contains(address));
        scene.masqueraded.extend(sources.map(|address| (address, Vec::new())));
    }
    scene.forwarded.extend(filter.iter().flat_map(|saved| saved.accepts()).map(|(address, _)| address));
}
