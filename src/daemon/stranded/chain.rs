//! Repeating the ADD that libcni has cached, plugin by plugin, as Nomad would.

use crate::cni::{self, Chain, Field, Outcome, Plugin};
use crate::guard;
use crate::kernel::{Sandbox, programs};
use crate::model::{Assigned, listed};
use crate::ops::{Error, Node};
use crate::store::Store;
use crate::store::cni::allocs;
use crate::store::cni::libcni::{self, Entry};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::net::IpAddr;
use std::process::Command;

/// Nomad's default `cni_path`.
const USUAL_FOLDERS: &str = "/opt/cni/bin:/usr/libexec/cni";

/// The folders in which to look for the plugins. The cache does not record them.
fn search_path(store: &Store) -> Result<String> {
    Ok(match (std::env::var("CNI_PATH").ok().filter(|path| !path.is_empty()), store.installation()?) {
        (Some(path), _) => path,
        (None, Some(installed)) => format!("{}:{USUAL_FOLDERS}", installed.bin_dir.display()),
        (None, None) => USUAL_FOLDERS.into(),
    })
}

/// Whether the runtime has passed the network's config in this boot. If so, a cached config, which may
/// be older, must not replace the guard's keys, since they apply to all the network's allocs.
fn has_current_config(network: &str) -> Result<bool> {
    let node = Node::open()?;
    let cached = libcni::entries(node.boot_time, |name| name.starts_with(network))?;
    Ok(cached.iter().any(|entry| entry.key.network() == network) || guard::is_configured(&node, network)?)
}

struct Calls<'a> {
    entry: &'a Entry,
    sandbox: &'a Sandbox,
    args: &'a str,
    search_path: String,
    keeps_guard: bool,
}

/// Gives `sandbox` the interface and the very addresses of `entry`, or else undoes this try.
pub fn repeat(store: &Store, entry: &Entry, sandbox: &Sandbox) -> Result<()> {
    let addresses: Vec<IpAddr> = entry.addresses.iter().map(Assigned::ip).collect();
    let cached = allocs::read(&entry.key)?.context("Nomad has detached it meanwhile")?;
    let chain = Chain::from_cache(&cached, &addresses).context("cannot use libcni's cache")?;
    let keeps_guard = has_current_config(entry.key.network())?;
    let calls = Calls { entry, sandbox, args: &chain.args, search_path: search_path(store)?, keeps_guard };
    chain.plugins.iter().try_for_each(|plugin| calls.command(plugin).map(drop))?;

    // An interface that is there already may carry traffic, so a failure must not remove it.
    let is_new = sandbox.net.device(entry.key.ifname())?.is_none();
    let (mut result, mut called) = (None, Vec::new());
    let mut add = || {
        for plugin in &chain.plugins {
            called.push(plugin);
            result = Some(cni::parse_json(&calls.send("ADD", plugin, result.as_ref())?)?);
        }
        let given = Outcome::read(&Field::root(result.as_ref().context("its chain has no plugin")?))?;
        let given: Vec<IpAddr> = given.addresses_of(entry.key.ifname()).iter().map(Assigned::ip).collect();
        let is_same = addresses.iter().all(|address| given.contains(address));
        ensure!(
            is_same,
            "its IPAM plugin gave {}, and Nomad knows it by {}",
            listed(&given),
            listed(&addresses)
        );
        Ok(())
    };
    let added = add();
    if added.is_err() && is_new {
        calls.undo(&called, result.as_ref());
    }
    added
}

impl Calls<'_> {
    fn command(&self, plugin: &Plugin) -> Result<Command> {
        let Self { search_path, .. } = self;
        let program = programs::find_in(search_path, &plugin.kind).with_context(|| {
            format!("there is no plugin {:?} in {search_path}; set CNI_PATH to Nomad's cni_path", plugin.kind)
        })?;
        let mut command = Command::new(program);
        // The daemon's tokens are not for other plugins.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("NOMAD_") || name.starts_with("CONSUL_")) {
                command.env_remove(name);
            }
        }
        command.env("CNI_CONTAINERID", self.entry.key.id()).env("CNI_IFNAME", self.entry.key.ifname());
        command
            .env("CNI_NETNS", &self.sandbox.id.path)
            .env("CNI_ARGS", self.args)
            .env("CNI_PATH", search_path);
        command.envs(self.keeps_guard.then_some((guard::KEEP_KEYS, "1")));
        Ok(command)
    }

    fn send(&self, verb: &str, plugin: &Plugin, previous: Option<&Value>) -> Result<Vec<u8>> {
        let input = plugin.input(previous);
        let output = programs::run(self.command(plugin)?.env("CNI_COMMAND", verb), input.as_bytes())?;
        ensure!(output.status.success(), Error::of_plugin(&format!("{verb} of {}", plugin.kind), &output));
        Ok(output.stdout)
    }

    /// Half a chain must not stay, since the missing plugin may be the one that restricts the traffic.
    fn undo(&self, called: &[&Plugin], result: Option<&Value>) {
        // DEL goes by the ID. Unless the interface is here, it could hit an attachment elsewhere.
        if !matches!(self.sandbox.net.device(self.entry.key.ifname()), Ok(Some(_))) {
            return;
        }
        // The tasks still talk to each other over the loopback interface.
        for plugin in called.iter().rev().filter(|plugin| plugin.kind != "loopback") {
            // The ADD's error is the one to report, and the next try repeats the whole chain.
            drop(self.send("DEL", plugin, result));
        }
    }
}
