//! A firewall that drops lets through what allocnet handed out, and nothing else.

use super::lan::*;
use crate::fixtures::*;

in_both_roles!(
    on_a_lan_only_the_leased_addresses_pass_and_only_until_their_del,
    a_subnet_of_sandboxes_is_open_only_behind_its_bridge,
);

fn own_rules(node: &Node) -> String {
    node.sh("iptables -S ALLOCNET-FORWARD")
}

fn on_a_lan_only_the_leased_addresses_pass_and_only_until_their_del(role: Role) {
    let node = Node::boot();
    if role == Role::DropIn {
        node.use_legacy_iptables();
    }
    let (network, (far, _server)) = (lan_network(&node, role), add_far_host(&node));
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    node.outside().tcp(ip(BEYOND), 80);
    node.sh("iptables -P FORWARD DROP");
    let (stays, lost) = (node.workload(&network, "stays", []), node.workload(&network, "lost", []));

    for _ in ["as added", "after a flush"] {
        assert_eq!(node.inside(&web).tcp(ip(BEYOND), 80).client, ip(FIRST_IN_RANGE));
        assert_eq!(node.inside(&far).tcp(HOST_V4, 8080).name, "web");
        node.outside().no_tcp(ip(BEYOND), 80);
        node.sh("iptables -F");
        node.gc();
    }

    // A LAN host that takes over a freed address must not inherit its opening.
    node.del(&network, &web).ok();
    node.outside().sh(&format!(
        "ip address add {FIRST_IN_RANGE}/24 dev eth0
         ip route replace 203.0.113.0/24 via {HOST_V4} src {FIRST_IN_RANGE}; ip neighbour flush all"
    ));
    node.sh("ip neighbour flush all");
    node.outside().no_tcp(ip(BEYOND), 80);
    assert!(!mentions(&own_rules(&node), web.ipv4()));

    let (_, addresses) = node.lose(lost);
    node.gc();
    assert!(!mentions(&own_rules(&node), addresses[0]));
    node.inside(&stays).tcp(ip(BEYOND), 80);
    node.del(&network, &stays).ok();
    assert!(!own_rules(&node).contains("ACCEPT"), "{}", own_rules(&node));
}

fn a_subnet_of_sandboxes_is_open_only_behind_its_bridge(role: Role) {
    let (node, network) = nomad_node(role);
    let (far, _server) = add_far_host(&node);
    node.sh("iptables -P FORWARD DROP; echo 0 >/proc/sys/net/ipv4/conf/uplink/rp_filter
             echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter");
    let web = node.workload(&network, "web", []);
    assert_has(&own_rules(&node), &[&format!("-s {SUBNET_V4} -i nomad")]);

    // Another host that uses the same subnet, as every Nomad node does.
    node.inside(&far).count_packets("udp dport 9");
    node.outside().sh("ip address add 172.26.64.77/32 dev eth0");
    let namesake = node.outside().enter(|| std::net::UdpSocket::bind("172.26.64.77:0")).unwrap();
    namesake.send_to(b"", (BEYOND, 9)).unwrap();
    node.outside().no_tcp(ip(BEYOND), 80);
    assert_eq!(node.inside(&far).packets_counted(), 0);

    // Once the host plugs something else into the bridge, the subnet is no longer sandboxes' alone.
    let guest = node.sandbox_named("guest");
    node.sh(&format!(
        "ip link add guest master nomad type veth peer name eth0 index 102 netns {}; ip link set guest up",
        guest.path
    ));
    node.inside(&guest).sh(&format!(
        "ip address add 172.26.64.99/20 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY_V4}"
    ));
    node.gc();
    node.inside(&guest).no_tcp(ip(BEYOND), 80);
    node.inside(&web).tcp(ip(BEYOND), 80);
    assert_eq!(node.gc()["repaired"], json!([]));
}

#[test]
fn a_late_del_leaves_the_opening_of_a_next_owner_whose_record_is_unreadable() {
    for damage in ["echo >$record", r#"echo '{"format": 99}' >$record"#, "rm $record; mkdir $record"] {
        let node = Node::boot();
        let (network, _far) = (lan_network(&node, Role::DropIn), add_far_host(&node));
        node.sh("iptables -P FORWARD DROP");
        let old = node.sandbox();
        let result = json!({"cniVersion": "0.4.0", "ips": [{"version": "4", "address": format!("{FIRST_IN_RANGE}/24")}]});
        let firewall = network.stdin_for(&json!({"type": "firewall"}), &old, Some(&result));
        node.call(&network, "ADD", &old, &firewall).ok();
        let web = node.workload(&network, "web", []);
        assert_eq!(web.ipv4(), ip(FIRST_IN_RANGE));
        node.sh(&format!("rm -r /run/allocnet/spares; record=$(echo {RECORDS}/*{}*); {damage}", web.id));

        node.call(&network, "DEL", &old, &firewall).ok();

        assert!(mentions(&own_rules(&node), web.ipv4()), "{damage}");
        assert_eq!(node.inside(&web).tcp(ip(BEYOND), 80).client, web.ipv4());
    }
}

#[test]
fn an_opening_that_iptables_fails_to_close_is_reported() {
    let node = Node::boot();
    let mut network = lan_network(&node, Role::Native);
    node.sh("iptables -P FORWARD DROP");
    let web = node.workload(&network, "web", []);
    node.install_script("/run/bin/iptables-nft-restore", "echo out of order >&2; exit 1");
    let script = format!("PATH=/run/bin:$PATH exec {}", allocnet_bin().display());
    node.stub_plugin(&mut network, "allocnet", &script);

    assert_has(&node.del(&network, &web).success().stderr, &["out of order", "allocnet gc"]);

    assert!(mentions(&own_rules(&node), web.ipv4()));
    node.gc();
    assert!(!mentions(&own_rules(&node), web.ipv4()));
}
