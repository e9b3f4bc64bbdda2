//! Network configurations, and whose plugins serve them.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Node, reference_plugins};

/// The IPv4 subnet and gateway of [`Network::nomad`], and the IPv6 ones of [`Network::dual_stack`].
pub const SUBNET_V4: &str = "172.26.64.0/20";
pub const GATEWAY_V4: &str = "172.26.64.1";
pub const SUBNET_V6: &str = "fd00:a110:c8::/64";
pub const GATEWAY_V6: &str = "fd00:a110:c8::1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// One plugin of type `allocnet`.
    Native,
    /// loopback, bridge, firewall and portmap, all links to allocnet.
    DropIn,
    /// The same chain, served by the reference plugins.
    Reference,
}

#[derive(Debug, Clone)]
pub struct Network {
    /// Decides who answers to the five shared names. Any other type is found in either case.
    pub role: Role,
    pub conflist: Value,
    /// Folders searched for plugins before the role's own.
    pub plugin_folders: Vec<PathBuf>,
}

impl Network {
    pub fn new(role: Role, conflist: Value) -> Self {
        Self { role, conflist, plugin_folders: Vec::new() }
    }

    /// Nomad's built-in bridge network, `nomad`, or its native equal. Its claims are in
    /// host-local's default folder, as with a `cni/<name>` network or an older Nomad.
    pub fn nomad(role: Role) -> Self {
        let plugins = match role {
            Role::Native => json!([{"type": "allocnet"}]),
            Role::DropIn | Role::Reference => json!([
                {"type": "loopback"}, {"type": "bridge"}, {"type": "firewall"}, {"type": "portmap"}
            ]),
        };
        let conflist = json!({"cniVersion": "0.4.0", "name": "nomad", "plugins": plugins});
        let mut network = Self::new(role, conflist).with(json!({
            "bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true,
            "hairpinMode": false, "iptablesAdminChainName": "NOMAD-ADMIN", "snat": true,
            "ipam": {"type": if role == Role::Native { "allocnet" } else { "host-local" }},
        }));
        network.plugin_mut("portmap")["capabilities"] = json!({"portMappings": true});
        if role != Role::Native {
            network.plugin_mut("firewall")["backend"] = json!("iptables");
        }
        network.subnets(&[SUBNET_V4])
    }

    /// Renames the network and its bridge.
    pub fn named(mut self, name: &str) -> Self {
        self.conflist["name"] = json!(name);
        self.with(json!({"bridge": name}))
    }

    pub fn version(mut self, version: &str) -> Self {
        self.conflist["cniVersion"] = json!(version);
        self
    }

    /// One range set for each subnet, and a default route for each family.
    pub fn subnets(self, subnets: &[&str]) -> Self {
        let ranges: Value = subnets.iter().map(|s| json!([{"subnet": s}])).collect();
        let routes: Value = [("0.0.0.0/0", '.'), ("::/0", ':')]
            .into_iter()
            .filter(|(_, mark)| subnets.iter().any(|subnet| subnet.contains(*mark)))
            .map(|(default, _)| json!({"dst": default}))
            .collect();
        self.with_ipam(json!({"ranges": ranges, "routes": routes}))
    }

    pub fn dual_stack(self) -> Self {
        self.subnets(&[SUBNET_V4, SUBNET_V6])
    }

    /// Sets keys as the native config spells them, each on the plugin that reads it.
    pub fn with(mut self, keys: Value) -> Self {
        for (key, value) in keys.as_object().unwrap() {
            self.plugin_mut(reader_of(key))[key] = value.clone();
        }
        self
    }

    /// Sets keys under `ipam`.
    pub fn with_ipam(mut self, keys: Value) -> Self {
        for (key, value) in keys.as_object().unwrap() {
            self.plugin_mut("bridge")["ipam"][key] = value.clone();
        }
        self
    }

    /// Appends a plugin to the chain.
    pub fn then(mut self, plugin: Value) -> Self {
        let plugins = self.conflist["plugins"].as_array_mut().unwrap();
        plugins.push(plugin);
        self
    }

    /// The same configuration, served by other executables.
    pub fn served_by(&self, role: Role) -> Self {
        Self { role, ..self.clone() }
    }

    pub fn name(&self) -> &str {
        self.conflist["name"].as_str().unwrap_or_default()
    }

    pub fn plugins(&self) -> &[Value] {
        self.conflist["plugins"].as_array().unwrap()
    }

    /// The plugin of that type, or the native one that stands for it.
    pub fn plugin_mut(&mut self, kind: &str) -> &mut Value {
        let plugins = self.conflist["plugins"].as_array_mut().unwrap();
        plugins
            .iter_mut()
            .find(|plugin| plugin["type"] == kind || plugin["type"] == "allocnet")
            .unwrap_or_else(|| panic!("the chain has no {kind}"))
    }

    /// The folders of `CNI_PATH`.
    pub fn cni_path(&self, node: &Node) -> Vec<PathBuf> {
        let mut own = [node.allocnet_plugins(), reference_plugins()];
        if self.role == Role::Reference {
            assert!(
                own[1].join("bridge").exists(),
                "no reference plugins in {:?}: run `make test`, or set REFERENCE_PLUGINS",
                own[1]
            );
            own.reverse();
        }
        self.plugin_folders.iter().cloned().chain(own).collect()
    }
}

fn reader_of(key: &str) -> &'static str {
    match key {
        "snat"
        | "masqAll"
        | "markMasqBit"
        | "externalSetMarkChain"
        | "conditionsV4"
        | "conditionsV6"
        | "reservedPorts"
        | "publishOn"
        | "onPortInUse" => "portmap",
        "iptablesAdminChainName" | "firewalldZone" | "ingressPolicy" => "firewall",
        _ => "bridge",
    }
}
