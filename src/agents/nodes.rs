//! Looking a host up among Nomad's nodes.

use super::client::escaped;
use super::placements::{items, text};
use super::{Error, Nomad, Result};
use crate::plan::daemon::membership::{Fingerprint, Interface};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

const READY: &str = "ready";

/// A row of Nomad's list of nodes.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStub {
    #[serde(rename = "ID")]
    pub id: String,
    /// The host's name, unless the agent's configuration sets another.
    #[serde(default)]
    pub name: String,
    /// The address that the agent advertises.
    #[serde(default)]
    pub address: String,
    pub status: String,
}

impl Nomad {
    /// Every node that the leader knows, by its ID.
    pub fn nodes(&self) -> Result<BTreeMap<String, NodeStub>> {
        let nodes: Vec<NodeStub> = self.get("/v1/nodes")?;
        Ok(nodes.into_iter().map(|node| (node.id.clone(), node)).collect())
    }

    /// The ready nodes that may have this host name. Any server may answer from old state, and a server
    /// that is too old to filter lists every node, so [`Nomad::fingerprint`] must confirm each node.
    pub fn nodes_named(&self, hostname: &str, region: Option<&str>) -> Result<Vec<NodeStub>> {
        let filter = format!("Attributes[\"unique.hostname\"] == {}", Value::from(hostname));
        let nodes: Vec<NodeStub> =
            self.send(&format!("/v1/nodes?stale&filter={}", escaped(&filter)), region)?.json()?;
        Ok(nodes.into_iter().filter(|node| node.status == READY).collect())
    }

    /// What the leader knows of a node's host, and whether the node is ready. Nothing for an unknown node.
    pub fn fingerprint(&self, node_id: &str, region: Option<&str>) -> Result<Option<(Fingerprint, bool)>> {
        let node: Value = match self.send(&format!("/v1/node/{}", escaped(node_id)), region)?.json() {
            Err(Error::Refused { status: 404, .. }) => return Ok(None),
            answer => answer?,
        };
        let mut interfaces = Vec::new();
        for network in items(&node["NodeResources"]["NodeNetworks"]) {
            let mac = Some(text(&network["MacAddress"])).filter(|mac| !mac.is_empty());
            let addresses = items(&network["Addresses"]).filter_map(|own| text(&own["Address"]).parse().ok());
            interfaces.extend(addresses.map(|address| Interface { address, mac: mac.map(String::from) }));
        }
        let hostname = text(&node["Attributes"]["unique.hostname"]).into();
        Ok(Some((Fingerprint { hostname, interfaces }, node["Status"] == READY)))
    }
}
