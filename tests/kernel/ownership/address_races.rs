//! An address changes hands while an ADD is at work.

use crate::fixtures::*;

const CONTESTED: &str = "172.26.64.2";

in_both_roles!(
    a_new_sandbox_gets_another_address,
    the_same_sandbox_is_refused_and_publishes_no_port,
    an_import_reserves_no_address_that_was_freed_while_it_waited,
);

fn pool_of_two(role: Role) -> (Node, Network) {
    let range = json!({"subnet": SUBNET_V4, "rangeStart": CONTESTED, "rangeEnd": "172.26.64.3"});
    (Node::boot(), Network::nomad(role).with_ipam(json!({"ranges": [[range]]})))
}

/// Leaves only the record to name the address, as when the reference plugins have lent it out and
/// taken it back. It is then next in turn.
fn unclaim(node: &Node, network: &Network) {
    node.sh(&format!("rm {CLAIMS}/{CONTESTED} {INDEX}/{CONTESTED}"));
    let passer_by = node.sandbox();
    node.add(network, &passer_by).ok();
    node.del(network, &passer_by).ok();
}

/// Starts the ADD that has the lease, and returns when it is about to lock the pool for the `nth` time.
fn paused_add(node: &Node, network: &Network, sandbox: &Sandbox, nth: usize) -> Process {
    let plugin = network.plugins().iter().find(|plugin| plugin["ipam"].is_object()).unwrap();
    let add = node.plugin_command(network, text(&plugin["type"]), "ADD", sandbox);
    let stdin = network.stdin_for(plugin, sandbox, None).to_string();
    paused_at(node, ("openat", nth), Some(&format!("{CLAIMS}/lock")), &add, &stdin)
}

fn assert_has_the_address_alone(node: &Node, newcomer: &Workload, other: &Sandbox) {
    assert_eq!(newcomer.ipv4(), ip(CONTESTED));
    let addresses = node.inside(other).sh("ip -4 -brief address");
    assert!(!addresses.contains(CONTESTED), "{addresses}");
    let _peer = node.outside().serve(80, "peer");
    assert_eq!(node.inside(newcomer).tcp(OUTSIDE_V4, 80).name, "peer");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "newcomer");
}

fn a_new_sandbox_gets_another_address(role: Role) {
    let (node, network) = pool_of_two(role);
    let (returning, _) = node.lose(node.workload(&network, "returning", []));
    unclaim(&node, &network);
    node.create(&returning);
    let add = paused_add(&node, &network, &returning, 1);

    let newcomer = node.workload(&network, "newcomer", [tcp(8080, 80)]);

    assert_eq!(add.finish().ipv4(), ip("172.26.64.3"));
    assert_has_the_address_alone(&node, &newcomer, &returning);
}

fn the_same_sandbox_is_refused_and_publishes_no_port(role: Role) {
    let (node, network) = pool_of_two(role);
    let unplugged = node.workload(&network, "unplugged", [tcp(8081, 80)]);
    node.sh(&format!("ip link delete {}", unplugged.veth()));
    unclaim(&node, &network);
    let add = paused_add(&node, &network, &unplugged.sandbox.clone().with_ports([tcp(8082, 80)]), 1);

    let newcomer = node.workload(&network, "newcomer", [tcp(8080, 80)]);

    add.finish().refused(100, &[CONTESTED, "another container"]);
    assert_has_the_address_alone(&node, &newcomer, &unplugged);
    assert!(!node.sh("nft list ruleset").contains(". 8082 "));
}

fn an_import_reserves_no_address_that_was_freed_while_it_waited(role: Role) {
    let (node, network) = pool_of_two(role);
    let leaving = node.workload(&network, "leaving", []);
    // Another program's change to the pool calls for an import, which first locks it to make sure of that.
    node.sh(&format!("touch {CLAIMS}"));
    let add = paused_add(&node, &network, &node.sandbox(), 2);

    node.del(&network, &leaving).ok();

    assert_eq!(add.finish().ipv4(), ip("172.26.64.3"));
    assert_eq!(node.list(INDEX), ["172.26.64.3"]);
}

#[test]
fn a_lease_through_another_ipam_plugin_is_refused_once_the_reference_has_claimed_it() {
    let (node, network) = pool_of_two(Role::Native);
    let mut network = network.with_ipam(json!({"type": "wrapper"}));
    let host_local = node.allocnet_plugins().join("host-local");
    let script = format!("sed s/wrapper/host-local/ | {}", host_local.display());
    node.stub_plugin(&mut network, "wrapper", &script);
    let unplugged = node.workload(&network, "unplugged", [tcp(8081, 80)]);
    node.sh(&format!("ip link delete {}; rm {CLAIMS}/{CONTESTED}", unplugged.veth()));
    let add = paused_add(&node, &network, &unplugged.sandbox.clone().with_ports([tcp(8082, 80)]), 1);

    node.write(&format!("{CLAIMS}/{CONTESTED}"), "newcomer\r\neth0");

    add.finish().refused(100, &[CONTESTED, "another container"]);
    assert_eq!(node.veths(), [""; 0]);
    assert!(!node.sh("nft list ruleset").contains(". 8082 "));
}
