//! A LAN pool's probe and announcement under macvlan and ipvlan. The node has a note of its claim, in
//! format 1, so it needs no daemon. With `ALLOCNET_TEST_IPVLAN=1`, as in the virtual machine, a kernel
//! without ipvlan is a failure.

use std::io::Write;

use sha2::{Digest, Sha256};

use crate::fixtures::*;

const ADDRESSES: [&str; 2] = ["192.0.2.100", "2001:db8:1::100"];

fn store(node: &Node, name: &str, value: Value) {
    let value = value.to_string();
    let digest: String = Sha256::digest(&value)[..3].iter().map(|byte| format!("{byte:02x}")).collect();
    let file = json!({"format": "1", "digest": digest, "value": value});
    node.write(&format!("/var/lib/allocnet/lan/home/{name}.json"), file.to_string());
}

fn note_a_claim(node: &Node, sandbox: &Sandbox) {
    let [v4, v6] = ADDRESSES;
    let subnets = [("192.0.2.0/24", v4, OUTSIDE_V4), ("2001:db8:1::/64", v6, OUTSIDE_V6)].map(|(subnet, only, gateway)| {
        json!({"range": {"subnet": subnet, "start": only, "end": only, "gateway": gateway}, "has_gateway": true})
    });
    store(node, "definition", json!({"name": "home", "subnets": subnets, "sticky": true, "created": 1}));
    let attachment = format!("lan:{}:eth0", sandbox.id);
    let claim = json!({
        "generation": 1,
        "name": {"namespace": "default", "job": "dns", "group": "main", "place": "0", "interface": "eth0"},
        "holder": {"node": alloc_id(), "node_name": "one", "attachment": attachment},
    });
    store(node, &attachment, json!({v4: claim, v6: claim}));
}

fn a_noted_address_is_probed_announced_and_used(node: &Node, kind: &str) {
    let plugin =
        json!({"type": kind, "master": "uplink", "ipam": {"type": "allocnet", "clusterPool": "home"}});
    let network =
        Network::new(Role::Native, json!({"cniVersion": "1.0.0", "name": "lan", "plugins": [plugin]}));
    let (sandbox, outside) = (node.sandbox(), node.outside());
    note_a_claim(node, &sandbox);
    // The kernel reports a new link as running a moment later, and until then ADD refuses to probe.
    wait_until("the uplink runs", || node.host().ip("link show dev uplink")[0]["operstate"] == "UP");
    let mac = |netns: &Netns| netns.ip("link show dev eth0")[0]["address"].as_str().unwrap().to_owned();
    for (address, flag) in ADDRESSES.into_iter().zip(["", "nodad"]) {
        outside.sh(&format!("ip address add {address} dev eth0 {flag}"));
        node.add(&network, &sandbox).refused(11, &[&format!("had {address}"), &mac(&outside)]);
        outside.sh(&format!(
            "ip address flush dev eth0 to {address}
             ip neighbour replace {address} lladdr 02:00:00:00:00:99 dev eth0 nud stale"
        ));
    }

    // As the main plugin does, but the interface stays down, so that only allocnet announces anything.
    node.sh(&format!("ip link add link uplink name eth0 netns {} type {kind}", sandbox.id));
    let config = network.stdin_for(&plugin, &sandbox, None).to_string();
    node.spawn(&mut node.plugin_command(&network, "allocnet", "ADD", &sandbox))
        .feed(config.as_bytes())
        .finish()
        .ok();
    for address in ADDRESSES {
        let known = || outside.ip(&format!("neighbour show {address}"))[0]["lladdr"].take();
        wait_until("the neighbour knows the new MAC", || known() == mac(&node.inside(&sandbox)));
    }
    node.inside(&sandbox).sh("ip link delete eth0");

    let addresses = node.add(&network, &sandbox).addresses();
    assert_eq!(json!(addresses), json!(ADDRESSES));
    let _server = node.inside(&sandbox).serve(80, kind);
    addresses.into_iter().for_each(|address| assert_eq!(outside.tcp(address, 80).name, kind));
    node.del(&network, &sandbox).ok();
    assert_eq!(node.list("/var/lib/allocnet/lan/home"), ["definition.json"]);
}

#[test]
fn under_macvlan() {
    a_noted_address_is_probed_announced_and_used(&Node::boot(), "macvlan");
}

#[test]
fn under_ipvlan() {
    let node = Node::boot();
    if node
        .run(&mut shell("ip link add link uplink name trial type ipvlan; ip link delete trial"))
        .status
        .success()
    {
        return a_noted_address_is_probed_announced_and_used(&node, "ipvlan");
    }
    assert!(std::env::var_os("ALLOCNET_TEST_IPVLAN").is_none(), "this kernel has no ipvlan");
    // Straight to the stream, which the test runner does not capture.
    let notice = "NOTE: no ipvlan in this kernel: the run in the virtual machine tests LAN pools under it\n";
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}
