//! Calling plugins as libcni does.

use std::net::IpAddr;
use std::process::Command;
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::{Network, Node, Outcome, Sandbox, command};

impl Network {
    /// What one plugin of the chain gets on standard input.
    pub fn stdin_for(&self, plugin: &Value, sandbox: &Sandbox, previous: Option<&Value>) -> Value {
        let mut config = plugin.clone();
        for key in ["name", "cniVersion"] {
            if let Some(value) = self.conflist.get(key) {
                config[key] = value.clone();
            }
        }
        let offered = sandbox.capability_args.as_object().unwrap().clone();
        let wanted: Map<_, _> =
            offered.into_iter().filter(|(name, _)| plugin["capabilities"][name] == true).collect();
        if !wanted.is_empty() {
            config["runtimeConfig"] = wanted.into();
        }
        if let Some(previous) = previous {
            config["prevResult"] = previous.clone();
        }
        config
    }

    fn cache_file(&self, sandbox: &Sandbox) -> String {
        let Sandbox { id, ifname, .. } = sandbox;
        format!("/var/lib/cni/results/{}-{id}-{ifname}", self.name())
    }
}

impl Node {
    /// ADD through the chain, as far as the first failure. The result goes to libcni's cache.
    pub fn add(&self, network: &Network, sandbox: &Sandbox) -> Outcome {
        let outcome = self.call_chain(network, "ADD", sandbox, None);
        if outcome.status.success() {
            self.cache_result(network, sandbox, &outcome.json());
        }
        outcome
    }

    /// CHECK through the chain, with the cached result.
    pub fn check(&self, network: &Network, sandbox: &Sandbox) -> Outcome {
        let cached = self.cached_result(network, sandbox);
        self.call_chain(network, "CHECK", sandbox, cached)
    }

    /// DEL through the chain backwards, with the cached result, which success removes.
    pub fn del(&self, network: &Network, sandbox: &Sandbox) -> Outcome {
        let cached = self.cached_result(network, sandbox);
        let outcome = self.call_chain(network, "DEL", sandbox, cached);
        if outcome.status.success() {
            let _ = self.enter(|| fs::remove_file(network.cache_file(sandbox)));
        }
        outcome
    }

    /// Any verb through the chain, with no cache. Returns the first failure or the last success.
    pub fn call_chain(
        &self,
        network: &Network,
        verb: &str,
        sandbox: &Sandbox,
        mut previous: Option<Value>,
    ) -> Outcome {
        let mut plugins: Vec<_> = network.plugins().iter().collect();
        if verb == "DEL" {
            plugins.reverse();
        }
        let mut last = None;
        for plugin in plugins {
            let stdin = network.stdin_for(plugin, sandbox, previous.as_ref());
            let outcome = self.call(network, verb, sandbox, &stdin);
            if !outcome.status.success() {
                return outcome;
            }
            if verb == "ADD" {
                previous = Some(outcome.json());
            }
            last = Some(outcome);
        }
        last.expect("the chain has a plugin")
    }

    /// One call of the plugin that `stdin` names as its `type`.
    pub fn call(&self, network: &Network, verb: &str, sandbox: &Sandbox, stdin: &Value) -> Outcome {
        let kind = stdin["type"].as_str().expect("the config has a type");
        let mut plugin = self.plugin_command(network, kind, verb, sandbox);
        let process = self.spawn(&mut plugin);
        process.feed(stdin.to_string().as_bytes()).finish()
    }

    /// A plugin with its `CNI_*` variables set, to be changed or wrapped before [`Node::spawn`].
    pub fn plugin_command(&self, network: &Network, kind: &str, verb: &str, sandbox: &Sandbox) -> Command {
        let folders = network.cni_path(self);
        let mut candidates = folders.iter().map(|folder| folder.join(kind));
        let program = candidates.find(|path| path.exists());
        let mut plugin = command(program.unwrap_or_else(|| panic!("no {kind} in {folders:?}")));
        plugin
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &sandbox.id)
            .env("CNI_NETNS", &sandbox.path)
            .env("CNI_IFNAME", &sandbox.ifname)
            .env("CNI_ARGS", &sandbox.args)
            .env("CNI_PATH", env::join_paths(folders).unwrap());
        plugin
    }

    pub fn cached_result(&self, network: &Network, sandbox: &Sandbox) -> Option<Value> {
        let bytes = self.enter(|| fs::read(network.cache_file(sandbox))).ok()?;
        let entry: Value = serde_json::from_slice(&bytes).ok()?;
        entry.get("result").cloned()
    }

    fn cache_result(&self, network: &Network, sandbox: &Sandbox, result: &Value) {
        let pairs = sandbox.args.split(';');
        let entry = json!({
            "kind": "cniCacheV1",
            "containerId": sandbox.id,
            "config": BASE64_STANDARD.encode(network.conflist.to_string()),
            "ifName": sandbox.ifname,
            "networkName": network.name(),
            "netns": sandbox.path,
            "cniArgs": pairs.filter_map(|pair| pair.split_once('=')).collect::<Vec<_>>(),
            "capabilityArgs": sandbox.capability_args,
            "result": result,
        });
        self.write(&network.cache_file(sandbox), entry.to_string());
    }
}

impl Outcome {
    /// Asserts a successful ADD, and returns its addresses (result version 0.3.0 or later).
    #[track_caller]
    pub fn addresses(&self) -> Vec<IpAddr> {
        let result = self.clone().success().json();
        let ips = result["ips"].as_array().into_iter().flatten();
        ips.map(|ip| ip["address"].as_str().unwrap())
            .map(|cidr| cidr.split('/').next().unwrap().parse().unwrap())
            .collect()
    }

    #[track_caller]
    pub fn ipv4(&self) -> IpAddr {
        let found = self.addresses().into_iter().find(IpAddr::is_ipv4);
        found.expect("the result has an IPv4 address")
    }

    #[track_caller]
    pub fn ipv6(&self) -> IpAddr {
        let found = self.addresses().into_iter().find(IpAddr::is_ipv6);
        found.expect("the result has an IPv6 address")
    }

    /// Asserts a CNI error with this code whose `msg` has each of `words`.
    #[track_caller]
    pub fn refused(&self, code: u64, words: &[&str]) {
        assert_eq!(self.status.code(), Some(1), "{self:#?}");
        let error = self.json();
        assert_eq!(error["code"], code, "{self:#?}");
        let message = error["msg"].as_str().unwrap_or_default();
        for word in words {
            assert!(message.contains(word), "{word:?} is not in {message:?}");
        }
    }
}
