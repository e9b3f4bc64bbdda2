//! The networks in cni-conf/ carry traffic as they are.

use crate::lab::example_network;
use crate::support::*;

/// Attaches a workload that can call out and that answers on the host's loopback address.
fn attach(node: &Node, example: &str) -> Server {
    let network = Network::new(Role::Reference, example_network(example));
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network, &web).ok();
    let server = node.inside(&web).serve(80, example);
    let _peer = node.outside().serve(7000, "outside");
    assert_eq!(node.inside(&web).tcp(OUTSIDE_V4, 7000).client, HOST_V4);
    assert_eq!(node.host().tcp(LOCALHOST, 8080).name, example);
    assert_eq!(node.leases()[0]["id"], web.id);
    server
}

#[test]
fn dual_stack_publishes_in_both_families() {
    let node = Node::boot();
    let _web = attach(&node, "dual-stack");
    for host in [HOST_V4, HOST_V6] {
        assert_eq!(node.outside().tcp(host, 8080).name, "dual-stack");
    }
}

#[test]
fn private_publishes_on_private_addresses_alone() {
    let node = Node::boot();
    node.sh("ip address add 10.0.0.10/24 dev uplink");
    node.outside().sh("ip address add 10.0.0.1/24 dev eth0");
    let _web = attach(&node, "private");
    let private = "10.0.0.10".parse().unwrap();
    assert_eq!(node.outside().tcp(private, 8080).name, "private");
    node.outside().no_tcp(HOST_V4, 8080);
}

#[test]
fn ipam_only_serves_the_reference_ptp_and_portmap() {
    let node = Node::boot();
    let _web = attach(&node, "ipam-only");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "ipam-only");
}
