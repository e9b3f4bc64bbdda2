//! Filling a peer's node in about a minute instead of ten.
//!
//! Each ADD of a peer reads all the rules of those before it. So the rules that it wrote are taken
//! out after every few ADDs, and all are put back at the end. The node is then as it would have been.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::contender::{Contender, Kind};
use crate::support::{Node, shell};

const BATCH: usize = 20;

pub fn fill(contender: &Contender, count: usize) {
    if contender.kind.is_allocnet() {
        return contender.fill(count);
    }
    let node = &contender.node;
    let (mut iptables, mut nftables) = (Vec::new(), Vec::new());
    for _ in 0..count / BATCH {
        contender.fill(BATCH);
        iptables.push(node.sh("iptables-save"));
        nftables.extend(native_nftables_objects(node));
        node.sh("nft flush ruleset");
    }
    restore(node, "iptables-restore", &merge_iptables(&iptables));
    let objects = json!({"nftables": without_repeats(nftables)});
    restore(node, "nft --json --file -", &objects.to_string());
    assert_eq!(node.veths().len(), count);
    if contender.kind != Kind::Netavark {
        let accepts = node.sh("iptables -S CNI-FORWARD | grep -c -- '-s .* -j ACCEPT'");
        assert_eq!(accepts.trim(), count.to_string());
    }
}

fn restore(node: &Node, script: &str, rules: &str) {
    let process = node.spawn(&mut shell(script));
    process.feed(rules.as_bytes()).finish().ok();
}

/// Every batch made the shared chains and rules anew.
fn without_repeats<T: Clone + Eq + std::hash::Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

/// The tables, chains and rules that are not iptables' own, without their handles.
fn native_nftables_objects(node: &Node) -> Vec<Value> {
    let mut ruleset: Value = serde_json::from_str(&node.sh("nft --json list ruleset")).unwrap();
    let mut objects: Vec<Value> = serde_json::from_value(ruleset["nftables"].take()).unwrap();
    objects.retain_mut(|object| {
        let (_, body) = object.as_object_mut().unwrap().iter_mut().next().unwrap();
        let body = body.as_object_mut().unwrap();
        let table = body.get("table").or(body.get("name")).cloned();
        body.remove("handle").is_some() && table.is_some_and(|name| name != "nat" && name != "filter")
    });
    objects
}

/// One input for `iptables-restore` from several outputs of `iptables-save`.
fn merge_iptables(dumps: &[String]) -> String {
    let mut merged = String::new();
    for table in ["*filter", "*nat"] {
        let sections = dumps.iter().flat_map(|dump| {
            let from_table = dump.lines().skip_while(|line| *line != table);
            from_table.take_while(|line| *line != "COMMIT")
        });
        // A chain's line ends with its counters.
        let lines = sections.map(|line| line.split(" [").next().unwrap_or(line));
        let mut lines = without_repeats(lines.collect());
        lines.sort_by_key(|line| line.starts_with("-A"));
        if !lines.is_empty() {
            merged += &(lines.join("\n") + "\nCOMMIT\n");
        }
    }
    merged
}
