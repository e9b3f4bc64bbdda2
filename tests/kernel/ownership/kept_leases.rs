//! An ADD that means to keep its address, while another ADD takes that address.

use crate::fixtures::*;

const CONTESTED: &str = "172.26.64.2";

in_both_roles!(a_new_sandbox_gets_another_address, the_same_sandbox_is_refused);

fn pool_of_two(role: Role) -> (Node, Network) {
    let range = json!({"subnet": SUBNET_V4, "rangeStart": CONTESTED, "rangeEnd": "172.26.64.3"});
    (Node::boot(), Network::nomad(role).with_ipam(json!({"ranges": [[range]]})))
}

/// Leaves only the record to name the address, as when the reference plugins have lent it out and
/// taken it back. It is then next in turn.
fn unclaim(node: &Node, network: &Network) {
    node.sh(&format!("rm {CLAIMS}/{CONTESTED} /var/lib/allocnet/index/addresses/nomad/{CONTESTED}"));
    let passer_by = node.sandbox();
    node.add(network, &passer_by).ok();
    node.del(network, &passer_by).ok();
}

/// Starts the ADD that has the lease, and returns when it is about to lock the pool.
fn paused_add(node: &Node, network: &Network, sandbox: &Sandbox) -> Process {
    let plugin = network.plugins().iter().find(|plugin| plugin["ipam"].is_object()).unwrap();
    let add = node.plugin_command(network, text(&plugin["type"]), "ADD", sandbox);
    let stdin = network.stdin_for(plugin, sandbox, None).to_string();
    paused_at(node, ("openat", 1), Some(&format!("{CLAIMS}/lock")), &add, &stdin)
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
    let add = paused_add(&node, &network, &returning);

    let newcomer = node.workload(&network, "newcomer", [tcp(8080, 80)]);

    assert_eq!(add.finish().ipv4(), ip("172.26.64.3"));
    assert_has_the_address_alone(&node, &newcomer, &returning);
}

fn the_same_sandbox_is_refused(role: Role) {
    let (node, network) = pool_of_two(role);
    let unplugged = node.workload(&network, "unplugged", []);
    node.sh(&format!("ip link delete {}", unplugged.veth()));
    unclaim(&node, &network);
    let add = paused_add(&node, &network, &unplugged);

    let newcomer = node.workload(&network, "newcomer", [tcp(8080, 80)]);

    add.finish().refused(100, &[CONTESTED, "another container"]);
    assert_has_the_address_alone(&node, &newcomer, &unplugged);
}
