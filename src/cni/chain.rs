//! An ADD that libcni has cached, as the calls that repeat it.

use super::{Command, Config, Field, Result, Role, Settings, parse_json};
use crate::model::PoolSpec;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use std::net::IpAddr;

#[derive(Clone, Debug)]
pub struct Chain {
    /// `CNI_ARGS`.
    pub args: String,
    pub plugins: Vec<Plugin>,
    pub result: Value,
}

#[derive(Clone, Debug)]
pub struct Plugin {
    /// The name of its executable.
    pub kind: String,
    config: Map<String, Value>,
}

impl Chain {
    /// `addresses` are requested of each IPAM plugin that would otherwise choose by itself.
    pub fn from_cache(bytes: &[u8], addresses: &[IpAddr]) -> Result<Self> {
        let cached = parse_json(bytes)?;
        let root = Field::root(&cached);
        let pairs = root.get("cniArgs")?.each(usize::MAX, Field::texts)?;
        let args = pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join(";");
        let encoded = root.get("config")?;
        let decoded = BASE64_STANDARD.decode(encoded.required(Field::text)?);
        let list = parse_json(&decoded.map_err(|error| encoded.invalid(error.to_string()))?)?;

        // A file with one plugin has no list, and go-cni caches it as it is.
        let configs = member(&list, "plugins").as_array().map_or(std::slice::from_ref(&list), Vec::as_slice);
        // Of several versions, the result has the one that the runtime chose.
        let versioned = if member(&list, "cniVersions").is_null() { &list } else { &cached["result"] };
        let plugin = |config: &Value| {
            let kind = Field::root(config).get("type")?;
            let name = kind.required(Field::text)?;
            if name.contains('/') {
                return Err(kind.invalid("is a path, not the name of a plugin"));
            }
            let mut plugin =
                Plugin { kind: name.into(), config: config.as_object().cloned().unwrap_or_default() };
            for (key, source) in [("name", &list), ("cniVersion", versioned)] {
                plugin.config.insert(key.into(), member(source, key).clone());
            }
            plugin.grant(member(config, "capabilities"), &cached["capabilityArgs"]);
            if chooses_addresses(config) {
                plugin.request(addresses);
            }
            Ok(plugin)
        };
        Ok(Self {
            args,
            result: cached["result"].clone(),
            plugins: configs.iter().map(plugin).collect::<Result<_>>()?,
        })
    }

    /// The pool that the chain's addresses came from, unless another kind of IPAM plugin gave them.
    pub fn pool(&self) -> Option<PoolSpec> {
        let config =
            self.plugins.iter().map(|plugin| plugin.config.clone().into()).find(chooses_addresses)?;
        let config = Config::from_value(config, Some(Role::Ipam), Command::Add).ok()?;
        config.spec("", "", &Settings::default()).ok()?.pool().cloned()
    }
}

/// Go matches the keys of a config in any letter case.
fn member<'a>(object: &'a Value, key: &str) -> &'a Value {
    let mut members = object.as_object().into_iter().flatten();
    members.rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map_or(&Value::Null, |(_, value)| value)
}

/// Whether the IPAM plugin picks from a pool. Others, such as `static`, would take a requested address
/// as a change of their configuration.
fn chooses_addresses(config: &Value) -> bool {
    let ipam = member(member(config, "ipam"), "type").as_str().or(member(config, "type").as_str());
    matches!(ipam, Some("host-local" | "allocnet"))
}

impl Plugin {
    /// Passes on those of the runtime's `offers` that the plugin declares as `capabilities`.
    fn grant(&mut self, capabilities: &Value, offers: &Value) {
        let offers = offers.as_object().into_iter().flatten();
        let granted = offers.filter(|(name, _)| capabilities[name] == true);
        let granted: Map<_, _> = granted.map(|(name, value)| (name.clone(), value.clone())).collect();
        if !granted.is_empty() {
            self.config.insert("runtimeConfig".into(), granted.into());
        }
    }

    fn request(&mut self, addresses: &[IpAddr]) {
        let args = self.config.entry("args").or_insert(json!({})).as_object_mut();
        if let Some(cni) = args.and_then(|args| args.entry("cni").or_insert(json!({})).as_object_mut()) {
            cni.insert("ips".into(), json!(addresses));
        }
    }

    /// What the plugin reads on its standard input.
    pub fn input(&self, previous: Option<&Value>) -> String {
        let mut config = self.config.clone();
        config.extend(previous.map(|previous| ("prevResult".to_owned(), previous.clone())));
        Value::from(config).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(list: &Value) -> Result<Chain> {
        let cached = json!({
            "config": BASE64_STANDARD.encode(list.to_string()),
            "cniArgs": [["IgnoreUnknown", "true"], ["RULES", "{\"a\":\"b=c\"}"]],
            "capabilityArgs": {"portMappings": [1], "dns": {}},
            "result": {"cniVersion": "1.1.0"},
        });
        Chain::from_cache(cached.to_string().as_bytes(), &[[10, 0, 0, 2].into()])
    }

    fn inputs(list: &Value) -> Vec<Value> {
        let plugins = read(list).unwrap().plugins;
        plugins.iter().map(|plugin| serde_json::from_str(&plugin.input(None)).unwrap()).collect()
    }

    #[test]
    fn each_plugin_gets_what_libcni_gave_it_and_only_a_pool_is_asked_for_the_address() {
        let list = json!({"name": "apps", "cniVersion": "1.0.0", "Plugins": [
            {"type": "bridge", "ipam": {"type": "host-local"}, "args": {"cni": {"mac": "m"}}},
            {"type": "macvlan", "ipam": {"type": "static"}},
            {"type": "portmap", "capabilities": {"portMappings": true, "dns": false}},
        ]});
        let inputs = inputs(&list);
        assert!(inputs.iter().all(|input| input["name"] == "apps" && input["cniVersion"] == "1.0.0"));
        assert_eq!(inputs[0]["args"], json!({"cni": {"mac": "m", "ips": ["10.0.0.2"]}}));
        assert_eq!((inputs[1].get("args"), inputs[1].get("runtimeConfig")), (None, None));
        assert_eq!(inputs[2]["runtimeConfig"], json!({"portMappings": [1]}));
        assert_eq!(read(&list).unwrap().args, "IgnoreUnknown=true;RULES={\"a\":\"b=c\"}");
    }

    #[test]
    fn a_config_without_a_list_is_a_chain_of_one() {
        let inputs = inputs(&json!({"name": "apps", "cniVersion": "1.0.0", "type": "allocnet"}));
        assert_eq!((inputs.len(), &inputs[0]["args"]["cni"]["ips"]), (1, &json!(["10.0.0.2"])));
    }

    #[test]
    fn of_several_versions_the_runtimes_choice_counts() {
        let mut list =
            json!({"name": "apps", "cniVersions": ["1.1.0", "9.0.0"], "plugins": [{"type": "firewall"}]});
        assert_eq!(inputs(&list)[0]["cniVersion"], "1.1.0");
        list["cniVersion"] = json!("0.4.0");
        assert_eq!(inputs(&list)[0]["cniVersion"], "1.1.0");
    }

    #[test]
    fn a_type_that_is_a_path_is_refused() {
        assert!(read(&json!({"name": "apps", "plugins": [{"type": "../bridge"}]})).is_err());
    }
}
