//! `allocnet release`.

use crate::fixtures::*;
use crate::scenes::record_path;

#[test]
fn a_dead_lease_goes_by_the_start_of_its_id_and_its_neighbour_stays() {
    let (node, network) = dual_stack_node(Role::DropIn);
    let _neighbour = node.job(&network, "neighbour", 8081);
    let (lost, addresses) = node.lose(node.job(&network, "lost", 8080));

    assert_has(&node.says(&["release", &lost.id[..8]]), &["released", &lost.id]);

    node.assert_no_trace(&lost, &addresses);
    assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "neighbour");
    assert_has(&node.says(&["history", &lost.id]), &["released by the operator"]);
    assert_has(&node.refuses(&["release", &lost.id]), &["no lease matches"]);
}

#[test]
fn a_live_lease_needs_force_and_its_process_is_named() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    assert_has(&node.refuses(&["release", &web.id]), &["live", "--force"]);
    let task = node.start_task(&web);
    let _next = node.job(&network, "next", 8080);

    let complaint = node.refuses(&["release", &web.id]);

    assert_has(&complaint, &["sleep", &format!("PID {}", task.pid()), "--force"]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    let report = node.allocnet(&["release", "--force", "--json", &web.id]).success().json();
    assert_eq!(ids(&report["released"]), [&web.id]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "next");
    assert!(!node.veths().contains(&web.veth()));
    node.gc();
    assert_eq!(node.leases().len(), 1);
    node.del(&network, &web).ok();
}

#[test]
fn an_operation_in_progress_is_named() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    let del = node.stuck_call(&network, "DEL", &web);

    assert_has(&node.refuses(&["release", &web.id]), &["in progress"]);

    del.finish();
}

#[test]
fn an_ambiguous_prefix_frees_nothing_and_a_whole_id_is_never_ambiguous() {
    let (node, network) = nomad_node(Role::Native);
    for id in ["web", "web-2"] {
        node.lose(node.attach(&network, id, node.sandbox_named(id)));
    }

    assert_has(&node.refuses(&["release", "--force", "we"]), &["2 IDs", "web, web-2"]);
    assert_eq!(node.allocnet(&["release", ""]).status.code(), Some(2));
    assert_has(&node.refuses(&["release", " "]), &["no lease matches"]);
    assert_eq!(node.leases().len(), 2);

    node.says(&["release", "web"]);
    assert_eq!(ids(&json!(node.leases())), ["web-2"]);
}

#[test]
fn an_unknown_lease_needs_no_force_once_its_sandbox_cannot_be_found() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    node.put_out_of_sight(&web);
    let task = node.start_task(&web);
    assert_has(&node.refuses(&["release", &web.id]), &["sleep"]);
    drop(task);
    assert_has(&node.refuses(&["release", &web.id]), &["may have a process", "--force"]);
    let (web, addresses) = node.lose(web);

    node.says(&["release", &web.id]);

    node.assert_no_trace(&web, &addresses);
    node.assert_empty();
}

#[test]
fn a_record_of_a_newer_format_is_never_freed() {
    let (node, network) = nomad_node(Role::Native);
    let (lost, _) = node.lose(node.job(&network, "lost", 8080));
    node.edit_record(&lost, |record| record["format"] = json!(2));
    let before = node.snapshot();

    assert_has(&node.refuses(&["release", "--force", &lost.id]), &["newer format"]);
    node.refuses(&["release", "--force", "172.26.64.2"]);

    assert_eq!(node.snapshot(), before);
}

#[test]
fn an_id_in_two_networks_goes_from_both_or_from_the_one_named() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    for (name, subnet, ifname) in [("a", "10.1.0.0/24", "eth1"), ("b", "10.2.0.0/24", "eth2")] {
        let other = network.clone().named(name).subnets(&[subnet]).with_ipam(json!({"routes": []}));
        node.add(&other, &Sandbox { ifname: ifname.into(), ..web.sandbox.clone() }).ok();
    }
    node.lose(web);
    let id = text(&node.leases()[0]["id"]).to_owned();

    assert_eq!(node.says(&["release", &id, "--network", "a"]).lines().count(), 1);
    assert_eq!(node.says(&["release", &id]).lines().count(), 2);

    assert!(node.leases().is_empty());
}

#[test]
fn a_reference_claim_needs_force_while_held_and_goes_with_its_rules() {
    let (node, network) = nomad_node(Role::Reference);
    let web = node.job(&network, "web", 8080);
    assert_has(&node.refuses(&["release", &web.id]), &["holds the address"]);
    let (lost, addresses) = node.lose(web);

    node.says(&["release", &lost.id[..8]]);

    node.assert_no_trace(&lost, &addresses);
}

#[test]
fn a_torn_claim_goes_by_its_address() {
    let node = Node::boot();
    for address in ["172.26.64.7", "172.26.64.70"] {
        node.write(&format!("{CLAIMS}/{address}"), "");
    }

    node.says(&["release", "172.26.64.7"]);

    assert_eq!(node.claims(), [ip("172.26.64.70")]);
}

#[test]
fn a_torn_or_lost_record_is_still_protected_and_leaves_nothing_when_forced() {
    let (node, network) = nomad_node(Role::Native);
    for damage in [": >", "rm "] {
        let web = node.job(&network, "web", 8080);
        node.sh(&format!("{damage}{}", record_path(&web)));
        assert_has(&node.refuses(&["release", &web.id]), &["--force"]);
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");

        node.says(&["release", "--force", &web.id]);

        node.assert_no_trace(&web, &[web.ipv4()]);
        node.assert_empty();
    }
}

#[test]
fn a_stale_claim_goes_alone_though_its_id_lives_at_another_address() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    node.write("/var/run/cni/nomad/172.26.64.99", format!("{}\r\neth0", web.id));

    node.says(&["release", "--force", "172.26.64.99"]);

    assert!(!node.exists("/var/run/cni/nomad/172.26.64.99"));
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}
