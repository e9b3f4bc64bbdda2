//! What Nomad has placed on one node, and which ports it must keep clear of there.

use super::client::escaped;
use super::{Error, Nomad, Result};
use crate::model::PortList;
use crate::plan::doctor::nomad::{Alloc, Client, DEFAULT_HOST_NETWORK, HostNetwork, Port};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

/// Only the parts that are read, since each alloc carries its whole job.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Placed {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "JobID")]
    job: String,
    client_status: String,
    desired_status: String,
    #[serde(default)]
    allocated_resources: Value,
}

/// Go writes an empty list as null.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn port_number(value: &Value) -> Option<u16> {
    u16::try_from(value.as_u64()?).ok().filter(|number| *number > 0)
}

impl Nomad {
    /// The ID of the agent's own node. Nothing if the agent is only a server.
    pub fn own_node_id(&self) -> Result<Option<String>> {
        let agent: Value = self.get("/v1/agent/self")?;
        Ok(agent["stats"]["client"]["node_id"].as_str().map(String::from))
    }

    /// The node's host name, and the leader's view of the node.
    /// Allocs that the token cannot read are left out.
    pub fn placements(&self, node_id: &str) -> Result<(String, Client)> {
        let path = format!("/v1/node/{}", escaped(node_id));
        let node: Value = self.get(&path)?;
        let placed: Option<Vec<Placed>> = self.get(&format!("{path}/allocations"))?;
        let is_over = |alloc: &Placed| matches!(&*alloc.client_status, "complete" | "failed" | "lost");
        let allocs = placed.into_iter().flatten().filter(|alloc| !is_over(alloc)).map(read_alloc).collect();
        let client =
            read_client(&node, allocs).map_err(|why| Error::Garbled { agent: self.describe(), why })?;
        Ok((text(&node["Attributes"]["unique.hostname"]).into(), client))
    }
}

pub fn read_client(node: &Value, allocs: Vec<Alloc>) -> std::result::Result<Client, String> {
    let mut host_networks: BTreeMap<String, HostNetwork> = BTreeMap::new();
    for (name, network) in node["HostNetworks"].as_object().into_iter().flatten() {
        host_networks.entry(name.clone()).or_default().cidr = text(&network["CIDR"]).parse().ok();
    }
    let resources = &node["NodeResources"];
    for address in items(&resources["NodeNetworks"]).flat_map(|network| items(&network["Addresses"])) {
        let network = host_networks.entry(text(&address["Alias"]).into()).or_default();
        network.addresses.extend(text(&address["Address"]).parse::<std::net::IpAddr>());
        network.reserved = text(&address["ReservedPorts"]).parse()?;
    }
    let bound = |key: &str, default: u16| port_number(&resources[key]).unwrap_or(default);
    let attributes = node["Attributes"].as_object().into_iter().flatten();
    let plugin = |(name, version): (&String, &Value)| {
        Some((name.strip_prefix("plugins.cni.version.")?.into(), text(version).into()))
    };
    Ok(Client {
        version: text(&node["Attributes"]["nomad.version"]).into(),
        plugin_versions: attributes.filter_map(plugin).collect(),
        reserved: text(&node["ReservedResources"]["Networks"]["ReservedHostPorts"]).parse::<PortList>()?,
        dynamic: bound("MinDynamicPort", 20000)..=bound("MaxDynamicPort", 32000),
        host_networks,
        allocs,
    })
}

fn requested_ports(network: &Value) -> impl Iterator<Item = &Value> {
    items(&network["ReservedPorts"]).chain(items(&network["DynamicPorts"]))
}

pub fn read_alloc(placed: Placed) -> Alloc {
    let shared = &placed.allocated_resources["Shared"];
    let host_network = |label: &Value| {
        let asked =
            items(&shared["Networks"]).flat_map(requested_ports).find(|asked| asked["Label"] == *label);
        asked.map(|asked| text(&asked["HostNetwork"])).filter(|name| !name.is_empty())
    };
    let port = |port: &Value, address: &Value| {
        Some(Port {
            label: text(&port["Label"]).into(),
            address: text(address).parse().ok()?,
            number: port_number(&port["Value"])?,
            host_network: host_network(&port["Label"]).unwrap_or(DEFAULT_HOST_NETWORK).into(),
            is_shared: port["IgnoreCollision"] == true,
        })
    };
    let mut ports: Vec<Port> = items(&shared["Ports"]).filter_map(|own| port(own, &own["HostIP"])).collect();
    // Older jobs ask for ports in a task's own network block.
    let tasks = placed.allocated_resources["Tasks"].as_object().into_iter().flatten();
    for network in tasks.flat_map(|(_, task)| items(&task["Networks"])) {
        ports.extend(requested_ports(network).filter_map(|own| port(own, &network["IP"])));
    }
    Alloc {
        is_running: placed.client_status == "running" && placed.desired_status == "run",
        mode: text(&shared["Networks"][0]["Mode"]).into(),
        id: placed.id,
        job: placed.job,
        ports,
    }
}
