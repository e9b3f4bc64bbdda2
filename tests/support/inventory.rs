//! Everything that attachments put on a node, as lines that can be compared.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{Node, command};

const STATE: &str = "/var/lib/allocnet";

impl Node {
    /// Each veth, rule, set element, file and index entry. Left out is what is meant to stay and
    /// has a bound: the event log, notes, cursors, locks, and hints with their index entries.
    pub fn inventory(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::new();
        lines.extend(self.veths().iter().map(|name| format!("veth {name}")));
        self.enter(|| {
            for folder in [STATE, "/var/lib/cni/networks"] {
                list_files(Path::new(folder), &mut lines);
            }
        });
        let boot = self.read("/proc/sys/kernel/random/boot_id");
        let mut nft = command("nft");
        let listing = self.run(nft.args(["--json", "--stateless", "list", "ruleset"]));
        let listing = listing.success().json();
        let rules = listing["nftables"].as_array().unwrap().iter();
        let rules = rules.flat_map(rule_lines);
        lines.extend(rules.map(|line| line.replace(boot.trim(), "BOOT")));
        lines
    }
}

fn list_files(folder: &Path, lines: &mut BTreeSet<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name().into_string().unwrap());
        let stays = ["events.", "last_reserved_ip.", "lock", "daemon.lock"];
        if path.is_dir() {
            list_files(&path, lines);
        } else if let Ok(owner) = fs::read_link(&path) {
            let owner = owner.display();
            if !Path::new(&format!("{STATE}/hints/{owner}.json")).exists() {
                lines.insert(format!("index address {name} {owner}"));
            }
        } else if folder.ends_with("index/ports") && name.len() == 2 {
            let shard = fs::read_to_string(&path).unwrap();
            let entries = shard.lines().filter(|entry| !entry.is_empty());
            lines.extend(entries.map(|entry| format!("index port {entry}")));
        } else if !(stays.iter().any(|start| name.starts_with(start))
            || (folder.ends_with("hints") || folder.ends_with("notes")) && name.ends_with(".json"))
        {
            lines.insert(format!("file {}", path.display()));
        }
    }
}

fn rule_lines(object: &Value) -> Vec<String> {
    let (kind, body) = object.as_object().unwrap().iter().next().unwrap();
    let table = format!("{} {}", body["family"], body["table"]);
    match (kind.as_str(), body["elem"].as_array()) {
        ("rule", _) => vec![format!("rule {table} {} {}", body["chain"], body["expr"])],
        (_, Some(elements)) => {
            let line = |element| format!("element {table} {} {element}", body["name"]);
            elements.iter().map(line).collect()
        }
        _ => Vec::new(),
    }
}
