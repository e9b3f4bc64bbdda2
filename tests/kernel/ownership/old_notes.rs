//! Notes on disk that the kernel contradicts or has outlived.

use crate::fixtures::*;

#[test]
fn a_late_del_for_an_old_claim_spares_the_rules_of_the_addresses_new_user() {
    let (node, ours) = nomad_node(Role::DropIn);
    let moved = json!({"dataDir": "/var/run/cni"});
    let old = Sandbox::named("old");
    node.write(&format!("{CLAIMS}/172.26.64.2"), "old\r\neth0");
    node.sh(&format!("touch -d '30 days ago' {CLAIMS}/172.26.64.2; iptables -P FORWARD DROP"));
    let web =
        node.workload(&Network::nomad(Role::Reference).with_ipam(moved.clone()), "web", [tcp(8080, 80)]);
    assert_eq!(web.ipv4(), ip("172.26.64.2"));
    let _peer = node.outside().serve(80, "peer");

    node.del(&ours.with_ipam(moved), &old).ok();

    assert_eq!(node.inside(&web).tcp(OUTSIDE_V4, 80).name, "peer");
}

#[test]
fn another_plugins_veth_keeps_a_lease_alive() {
    let node = Node::boot();
    let ipam = json!({"type": "host-local", "subnet": "10.9.0.0/30"});
    let network = single_plugin(Role::DropIn, json!({"type": "ptp", "ipam": ipam}));
    let web = node.workload(&network, "web", []);
    node.unlink(&web);

    node.gc();

    node.add(&network, &node.sandbox()).refused(100, &[]);
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
}

#[test]
fn a_state_folder_from_a_backup_cuts_nothing_off() {
    let (mut node, network) = nomad_node(Role::Native);
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network, &web).ok();
    node.sh("cp -a /var/lib/allocnet /var/lib/backup");
    node.reboot();
    node.create(&web);
    let web = node.attach(&network, "web", web);
    node.sh("rm -r /var/lib/allocnet; mv /var/lib/backup /var/lib/allocnet");

    node.gc();

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    assert_eq!(node.lease(&web)["state"], "live");
}

#[test]
fn a_widened_range_skips_an_address_that_a_sandbox_has() {
    let (node, network) = nomad_node(Role::Native);
    let range = |end: &str| json!({"ranges": [[{"subnet": "10.9.0.0/24", "rangeStart": "10.9.0.2", "rangeEnd": end}]]});
    let ipam = json!({"type": "static", "addresses": [{"address": "10.9.0.3/24"}]});
    let fixed = json!({"cniVersion": "1.0.0", "name": "fixed", "plugins": [{"type": "bridge", "bridge": "nomad", "ipam": ipam}]});
    let _fixed = node.workload(&Network::new(Role::Reference, fixed), "fixed", []);
    let _first = node.workload(&network.clone().with_ipam(range("10.9.0.2")), "first", []);

    let second = node.workload(&network.with_ipam(range("10.9.0.9")), "second", []);

    assert_eq!(second.ipv4(), ip("10.9.0.4"));
}

#[test]
fn a_rebuilt_record_gets_its_bridge_back() {
    let (node, network) = nomad_node(Role::Native);
    let _web = node.workload(&network, "web", [tcp(8080, 80)]);
    node.sh("rm -r /var/lib/allocnet");
    node.gc();
    node.sh("ip link delete nomad");

    node.gc();

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}
