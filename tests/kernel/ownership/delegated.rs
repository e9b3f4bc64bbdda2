//! An ADD that fails after another IPAM plugin has named its address.

use crate::fixtures::*;

const ADDRESS: &str = "172.26.64.2";

fn static_network(role: Role) -> Network {
    let address = json!({"address": format!("{ADDRESS}/20"), "gateway": GATEWAY_V4});
    Network::nomad(role).with_ipam(json!({"type": "static", "addresses": [address]}))
}

#[test]
fn a_repair_beside_a_refusal_leaves_the_addresses_user_its_masquerade() {
    let (node, network) = (Node::boot(), static_network(Role::Native));
    let (web, second) = (node.workload(&network, "web", []), node.sandbox());
    let add = node.plugin_command(&network, "allocnet", "ADD", &second);
    let (entry, stdin) = (format!("{INDEX}/{ADDRESS}"), first_stdin(&network, &second).to_string());
    let add = paused_at(&node, ("readlink", 1), Some(&entry), &add, &stdin);

    node.sh("nft flush ruleset");
    node.check(&network, &web).ok();

    add.finish().refused(100, &[ADDRESS, &web.id]);
    let _peer = node.outside().serve(80, "peer");
    assert_eq!(node.inside(&web).tcp(OUTSIDE_V4, 80).name, "peer");
}

#[test]
fn a_record_that_cannot_be_saved_leaves_no_index_entry() {
    let (node, network) = (Node::boot(), static_network(Role::Native));
    let web = node.sandbox();
    // The first save comes before the plugin is asked.
    let (draft, fault) = (format!("{RECORDS}/nomad:{}:eth0.tmp", web.id), "inject=write:error=ENOSPC:when=2");
    let strace = ["strace", "-o", "/run/trace", "-P", &draft, "-e", fault];
    let mut add = wrapped(&strace, &node.plugin_command(&network, "allocnet", "ADD", &web));

    let added = node.spawn(&mut add).feed(first_stdin(&network, &web).to_string().as_bytes()).finish();

    added.refused(5, &["No space left"]);
    assert!(node.exists(INDEX), "the fault came before the entry was written");
    assert_eq!(node.list(INDEX), [""; 0]);
}

#[test]
fn a_refused_take_over_leaves_the_record_its_address() {
    let (node, network) = (Node::boot(), static_network(Role::DropIn));
    let web = node.workload(&static_network(Role::Reference), "web", []);
    node.gc();
    node.write(&format!("{RECORDS}/nomad:later:eth0.json"), r#"{"format": 99}"#);
    node.sh(&format!("mkdir -p {INDEX}; ln -sf nomad:later:eth0 {INDEX}/{ADDRESS}"));

    node.add(&network, &web).refused(100, &[ADDRESS]);

    let record: Value = serde_json::from_str(&node.read(&record_path(&web))).unwrap();
    assert_eq!(record["link"]["addresses"][0]["address"], format!("{ADDRESS}/20"));
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
}
