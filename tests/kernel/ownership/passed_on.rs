//! A dead record that still names an address which the reference host-local has given to another sandbox.

use crate::fixtures::*;

#[test]
fn a_rebuild_gives_the_masquerade_to_the_user() {
    for ids in BOTH_ORDERS {
        let (node, network) = nomad_node(Role::Native);
        let _peer = node.outside().serve(80, "peer");
        let (dead, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), ids);
        node.check(&network, &user).ok();
        node.sh("nft flush ruleset");
        node.add(&network, &node.sandbox()).ok();

        node.del(&network, &dead).ok();

        assert_eq!(node.inside(&user).tcp(OUTSIDE_V4, 80).client, HOST_V4);
    }
}

#[test]
fn a_rebuild_gives_the_masquerade_to_the_newer_of_two_records_without_a_veth() {
    for [dead, next] in BOTH_ORDERS {
        let (node, network) = nomad_node(Role::Native);
        let (dead, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), [dead, "user"]);
        node.check(&network, &user).ok();
        node.del(&network, &user).ok();
        let next = Sandbox::named(next).with_args(&format!("IgnoreUnknown=1;IP={}", user.ipv4()));
        node.create(&next);
        let next = node.attach(&network, "next", next);
        // As it is while its ADD has saved the record and not yet made the veth.
        node.sh(&format!("ip link delete {}; nft flush ruleset", next.veth()));
        node.add(&network, &node.sandbox()).ok();

        node.del(&network, &dead).ok();

        assert_has(&node.sh("nft list set inet allocnet masquerade4"), &[&next.veth()]);
    }
}

#[test]
fn a_returning_id_gets_the_masquerade_from_a_newer_dead_record() {
    for ids in BOTH_ORDERS {
        let (node, network) = nomad_node(Role::Native);
        let (_peer, reference) = (node.outside().serve(80, "peer"), Network::nomad(Role::Reference));
        let (returning, user) = pass_on(&node, &network, &reference, ids);
        node.check(&network, &user).ok();
        let (dead, addresses) = node.lose(user);
        // A third user takes the index entry from the dead record, and leaves.
        node.sh(&format!("rm -r {CLAIMS}"));
        let third = node.attach(&reference, "third", node.sandbox());
        assert_eq!(third.added.addresses(), addresses);
        node.add(&network, &node.sandbox()).ok();
        node.del(&reference, &third).ok();
        node.create(&returning);
        let returning = node.attach(&network, "returning", returning);
        assert_eq!(returning.added.addresses(), addresses);

        node.del(&network, &dead).ok();

        assert_eq!(node.inside(&returning).tcp(OUTSIDE_V4, 80).client, HOST_V4);
    }
}

#[test]
fn the_del_of_a_chain_leaves_the_masquerade_with_the_user() {
    for ids in BOTH_ORDERS {
        let (node, network) = nomad_node(Role::DropIn);
        let _peer = node.outside().serve(80, "peer");
        let (dead, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), ids);
        node.add(&network, &user).ok();

        node.del(&network, &dead).ok();

        assert_eq!(node.inside(&user).tcp(OUTSIDE_V4, 80).client, HOST_V4);
        assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "user");
    }
}

#[test]
fn a_del_spares_the_users_torn_claim() {
    for role in [Role::Native, Role::DropIn] {
        let (node, network) = nomad_node(role);
        let (dead, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), BOTH_ORDERS[0]);
        node.write(&format!("{CLAIMS}/{}", user.ipv4()), "");

        node.del(&network, &dead).ok();

        assert_eq!(node.claims(), [user.ipv4()]);
    }
}

#[test]
fn a_repair_claims_no_address_that_an_unplugged_sandbox_has_lost() {
    let claim = "/var/lib/cni/networks/nomad/192.0.2.100";
    for damage in ["truncate -s 0", "rm"] {
        let (node, mut network) = (Node::boot(), macvlan_network());
        network.plugin_mut("macvlan")["ipam"]["ranges"][0][0]["rangeEnd"] = json!("192.0.2.100");
        let (unplugged, user) = (node.sandbox(), node.sandbox());
        node.add(&network, &unplugged).ok();
        node.inside(&unplugged).sh("ip link delete eth0");
        node.sh(&format!("rm -r {CLAIMS}"));
        node.add(&network.served_by(Role::Reference), &user).ok();
        node.sh(&format!("{damage} {claim}"));
        node.gc();

        node.del(&network, &unplugged).ok();

        assert_eq!(node.exists(claim), damage != "rm");
        node.add(&network, &node.sandbox()).refused(100, &["no IP addresses"]);
    }
}

#[test]
fn a_sweep_spares_the_reference_portmaps_rules_of_the_user() {
    for ids in BOTH_ORDERS {
        let (node, network) = nomad_node(Role::DropIn);
        let (_, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), ids);
        let network = with_reference(&node, network, &["portmap"]);
        node.check(&network, &user).ok();
        let returning = node.sandbox();
        node.sh("mkdir -p /var/lib/allocnet/hints");
        node.write(&format!("/var/lib/allocnet/hints/nomad:{}:eth0.json", returning.id), "");

        node.add(&network, &returning).ok();

        assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "user");
    }
}

#[test]
fn the_del_of_a_delegated_address_spares_the_users_flows() {
    let (node, mut network) = nomad_node(Role::DropIn);
    let address = json!({"address": "172.26.64.2/20", "gateway": "172.26.64.1"});
    network.plugin_mut("bridge")["ipam"] = json!({"type": "static", "addresses": [address]});
    let _peer = node.outside().serve(80, "peer");
    let (dead, user) = pass_on(&node, &network, &Network::nomad(Role::Reference), BOTH_ORDERS[0]);
    assert_eq!(node.inside(&user).udp(OUTSIDE_V4, 80).name, "peer");

    node.del(&network, &dead).ok();

    assert_has(&node.sh("conntrack -L -p udp"), &["src=172.26.64.2 "]);
}
