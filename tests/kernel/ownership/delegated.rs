//! An ADD that fails after another IPAM plugin has named its address.

use crate::fixtures::*;

const ADDRESS: &str = "172.26.64.2";

in_both_roles!(
    a_sandbox_with_a_lease_is_refused_a_static_address,
    a_failing_plugin_leaves_a_live_link_as_it_was
);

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
    refuse_a_take_over("up");
}

#[test]
fn a_refused_take_over_of_a_veth_that_is_down_leaves_the_record_its_address() {
    refuse_a_take_over("down");
}

#[test]
fn a_refused_take_over_of_a_veth_on_no_bridge_leaves_the_record_its_address() {
    refuse_a_take_over("nomaster");
}

fn refuse_a_take_over(veth_state: &str) {
    let (node, network) = (Node::boot(), static_network(Role::DropIn));
    let web = node.workload(&static_network(Role::Reference), "web", []);
    // The sandbox then has more addresses than the plugin names.
    node.inside(&web).sh("ip address add 172.26.64.200/20 dev eth0");
    node.gc();
    node.write(&format!("{RECORDS}/nomad:later:eth0.json"), r#"{"format": 99}"#);
    node.sh(&format!("mkdir -p {INDEX}; ln -sf nomad:later:eth0 {INDEX}/{ADDRESS}"));
    node.sh(&format!("ip link set {} {veth_state}", web.veth()));

    node.add(&network, &web).refused(100, &[ADDRESS]);

    let record: Value = serde_json::from_str(&node.read(&record_path(&web))).unwrap();
    assert_eq!(record["link"]["addresses"][0]["address"], format!("{ADDRESS}/20"));
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
}

/// Even a rebuild of the rules finds the workload's address in its record.
fn assert_is_masqueraded_after_a_flush(node: &Node, workload: &Workload) {
    node.sh("nft flush ruleset");
    node.gc();
    let _peer = node.outside().serve(80, "peer");
    assert_eq!(node.inside(workload).tcp(OUTSIDE_V4, 80).name, "peer");
}

fn a_sandbox_with_a_lease_is_refused_a_static_address(role: Role) {
    let (node, pool) = (Node::boot(), Network::nomad(role));
    let (web, other) = (node.workload(&pool, "web", []), node.workload(&pool, "other", []));
    assert_eq!(web.ipv4(), ip(ADDRESS));

    node.add(&static_network(role), &other).refused(103, &["already has 172.26.64.3", ADDRESS]);

    assert!(!node.inside(&other).sh("ip -4 -brief address").contains(ADDRESS));
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
    assert_is_masqueraded_after_a_flush(&node, &other);
}

fn a_failing_plugin_leaves_a_live_link_as_it_was(role: Role) {
    let (node, pool) = (Node::boot(), Network::nomad(role));
    let web = node.workload(&pool, "web", []);
    let mut failing = pool.with_ipam(json!({"type": "site-ipam"}));
    node.stub_plugin(&mut failing, "site-ipam", r#"echo '{"code":123,"msg":"site pool is empty"}'; exit 1"#);

    node.add(&failing, &web).refused(123, &["site pool is empty"]);

    assert_is_masqueraded_after_a_flush(&node, &web);
}
