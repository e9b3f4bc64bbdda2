//! What Nomad itself needs, and does, around the CNI plugins.

use super::Finding;
use super::nomad::{Alloc, Client};
use crate::model::{Record, listed};
use crate::plan::ports::{Claim, Claimants};
use std::collections::BTreeMap;

/// From Nomad 1.11.2 this folder follows `/opt/cni/bin` in the default `cni_path`. Nomad runs the
/// first plugin of a name that it finds, but notes the version of the last.
pub const SECOND_CNI_FOLDER: &str = "/usr/libexec/cni";
/// What follows if the last `bridge` in `cni_path` is missing or older than 1.3.0.
pub const NO_CHECK: &str = "Nomad sends no CHECK, so Docker allocs have no network after a reboot";
pub const RESTART_CLIENT: &str = "restart the Nomad client, which looks for plugins only when it starts";
pub const NO_IPTABLES: &str =
    "the iptables program is missing, and Nomad's bridge mode runs it for every alloc";

const ADMIN_CHAIN: &str = "NOMAD-ADMIN";

/// The leading numbers of a version such as `v1.3.0+build`. Other words have none.
pub fn version_numbers(word: &str) -> Vec<u32> {
    word.trim_start_matches('v').split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}

/// Whether Nomad sends CHECK, on any network, if this is the version of `bridge`.
pub fn bridge_gets_check(version: &str) -> bool {
    version_numbers(version) >= vec![1, 3, 0]
}

/// `names` are the drop-in names that allocnet was installed under.
pub fn unseen_plugins<'a>(client: &Client, names: impl Iterator<Item = &'a str>) -> Option<Finding> {
    let unseen: Vec<&str> = names.filter(|name| !client.plugin_versions.contains_key(*name)).collect();
    let cause =
        format!("Nomad has not seen the plugins {}, so it places no bridge-mode job here", listed(&unseen));
    let remedy = format!("{RESTART_CLIENT}; its cni_path must name allocnet's folder");
    // Earlier versions place such jobs on any node.
    (version_numbers(&client.version) >= vec![1, 8] && !unseen.is_empty())
        .then(|| Finding::problem("cni_path", cause, remedy))
}

pub fn no_check(client: &Client) -> Option<Finding> {
    let found = match client.plugin_versions.get("bridge") {
        Some(version) if bridge_gets_check(version) => return None,
        Some(version) => format!("the bridge plugin that Nomad found is {version}"),
        None => "Nomad found no bridge plugin".into(),
    };
    let remedy = format!(
        "make every `bridge` in cni_path 1.3.0 or later, also one in {SECOND_CNI_FOLDER}; allocnet's drop-in counts"
    );
    // Earlier versions never send CHECK.
    (version_numbers(&client.version) >= vec![1, 9, 5])
        .then(|| Finding::warning("bridge", format!("{found}; without 1.3.0 or later {NO_CHECK}"), remedy))
}

/// Nomad adds its accept to the admin chain only when it sets up an alloc. `saved` is the filter
/// table as `iptables-save` prints it, and `program` is `iptables` or `ip6tables`.
pub fn empty_admin_chain(saved: &str, program: &str, bridge: &str, subnet: &str) -> Option<Finding> {
    let drops = |line: &str| {
        let ends_the_chain =
            ["-A FORWARD -j DROP", "-A FORWARD -j REJECT"].iter().any(|rule| line.starts_with(rule));
        line.starts_with(":FORWARD DROP") || ends_the_chain
    };
    let has_line = |start: String| saved.lines().any(|line| line.starts_with(&start));
    // Without the chain, `missing-rules` has the finding.
    let is_empty = has_line(format!(":{ADMIN_CHAIN} ")) && !has_line(format!("-A {ADMIN_CHAIN} "));
    let cause = format!(
        "{ADMIN_CHAIN} is empty, as after a flush, and FORWARD drops, so connections straight to an alloc's \
         address in {subnet} fail; mapped ports work"
    );
    let remedy = format!(
        "run `{program} -A {ADMIN_CHAIN} -o {bridge} -d {subnet} -j ACCEPT`, as Nomad does when the next bridge-mode alloc starts"
    );
    (is_empty && saved.lines().any(drops)).then(|| Finding::warning(subnet, cause, remedy))
}

/// From 1.8.3 Nomad books a static port that is taken on the interface's next address. By default
/// it still has each alloc's port published on every address, so the second alloc waits for good.
pub fn ports_published_twice(client: &Client, living: &[&Record], claimants: &Claimants) -> Vec<Finding> {
    let running =
        |record: &Record| client.allocs.iter().find(|alloc| alloc.is_running && alloc.id == record.key.id());
    let address = |alloc: &Alloc, number: u16| {
        alloc.ports.iter().find(|port| port.number == number).map(|port| port.address)
    };
    let mut findings = BTreeMap::new();
    for record in living {
        for binding in record.bindings() {
            let number = binding.socket.host_port;
            if let Some(ahead) = claimants.ahead_of(Claim { record, binding })
                && let (Some(waiter), Some(holder)) = (running(record), running(ahead.record))
                && let (Some(own), Some(other)) = (address(waiter, number), address(holder, number))
                && own != other
            {
                let cause = format!(
                    "Nomad gave port {number} to {} on {other} and to {} on {own}, but has both published on \
                     the same addresses, so the second gets no traffic",
                    holder.describe(),
                    waiter.describe()
                );
                let remedy = "set `bind_wildcard_default_host_network = false` in the Nomad client, restart it and \
                              replace both allocs; or give the jobs different ports";
                findings.insert((&waiter.id, number), Finding::problem(&waiter.id, cause, remedy));
            }
        }
    }
    findings.into_values().collect()
}
