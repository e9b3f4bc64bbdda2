//! Attachments that the reference plugins made, after the switch to allocnet.

use sha2::{Digest, Sha512};

use crate::fixtures::*;

fn switched(reference: &Network) -> Network {
    reference.served_by(Role::DropIn)
}

#[test]
fn they_pass_check_keep_working_and_leave_nothing_at_del() {
    let (node, reference) = dual_stack_node(Role::Reference);
    let reference = reference.with(json!({"macspoofchk": true}));
    let _peer = node.outside().serve(80, "peer");
    node.sh("iptables -P FORWARD DROP");
    let web = node.workload(&reference, "web", [tcp(8080, 80), udp(8080, 80)]);
    let stays = node.workload(&reference, "stays", [tcp(8081, 80)]);
    let ours = switched(&reference);

    node.check(&ours, &web).ok();
    assert_eq!(node.gc()["freed"], json!([]));
    assert_eq!(node.lease(&web)["state"], "live");
    for (host, outside) in [(HOST_V4, OUTSIDE_V4), (HOST_V6, OUTSIDE_V6)] {
        assert_eq!(node.outside().tcp(host, 8080).name, "web");
        assert_eq!(node.inside(&web).tcp(outside, 80).client, host);
    }

    node.del(&ours, &web).ok();
    assert_no_reference_rules(&node, &web, &web.added.addresses());
    assert!(!node.veths().contains(&web.veth()));
    assert_eq!(node.inside(&stays).tcp(OUTSIDE_V4, 80).client, HOST_V4);
    // The reference firewall plugin lets no new connection in, and allocnet has not opened this address.
    node.sh("iptables -P FORWARD ACCEPT");
    assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "stays");
}

fn hash(text: &str, digits: usize) -> String {
    let hex: String = Sha512::digest(text).iter().map(|byte| format!("{byte:02x}")).collect();
    hex[..digits].to_owned()
}

/// An emptied chain names neither the ID nor an address, so look for its own name too.
#[track_caller]
fn assert_no_reference_rules(node: &Node, sandbox: &Sandbox, addresses: &[std::net::IpAddr]) {
    node.assert_no_trace(sandbox, addresses);
    let rules = node.rules();
    assert!(!rules.contains(&hash(&format!("nomad{}", sandbox.id), 21)), "{rules}");
}

#[test]
fn an_id_that_returns_between_its_freeing_and_the_sweep_leaves_no_rules() {
    for (has_record, by_gc) in [(true, true), (true, false), (false, true), (false, false)] {
        let (node, reference) = nomad_node(Role::Reference);
        let web = node.workload(&reference, "old", [tcp(8080, 80)]);
        if has_record {
            node.gc();
        }
        let (web, addresses) = node.lose(web);
        node.age_claims(&format!("{CLAIMS}/*"));
        let unswept = node.sh("iptables-save");
        node.allocnet(&if by_gc { vec!["gc"] } else { vec!["release", &web.id] }).ok();
        // As the rules are when the ADD overtakes the sweep, or the sweep is killed.
        node.write("/run/unswept", unswept);
        node.sh("iptables-restore /run/unswept");

        node.create(&web);
        let web = web.with_args(&format!("IgnoreUnknown=1;IP={}", addresses[0]));
        let web = node.attach(&switched(&reference), "new", web);
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
        node.del(&switched(&reference), &web).ok();

        assert_no_reference_rules(&node, &web, &addresses);
    }
}

#[test]
fn an_id_that_returns_after_its_claim_was_wiped_leaves_no_rules() {
    let (node, reference) = nomad_node(Role::Reference);
    let (web, addresses) = node.lose(node.workload(&reference, "old", [tcp(8080, 80)]));
    node.sh(&format!("rm -r {CLAIMS}"));

    node.create(&web);
    let web = node.attach(&switched(&reference), "new", web);
    assert_eq!(web.added.addresses(), addresses);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
    node.del(&switched(&reference), &web).ok();

    assert_no_reference_rules(&node, &web, &addresses);
}

#[test]
fn a_return_from_the_reference_bridge_over_allocnets_ipam_leaves_no_rules() {
    let (node, network) = nomad_node(Role::DropIn);
    let mixed = with_reference(&node, network.clone(), &["bridge", "firewall", "portmap"]);
    let (web, addresses) = node.lose(node.workload(&mixed, "old", [tcp(8080, 80)]));
    assert_has(&node.sh("iptables-save -t nat"), &["CNI-DN-"]);

    node.create(&web);
    let web = node.attach(&network, "new", web);
    assert_eq!(web.added.addresses(), addresses);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
    node.del(&network, &web).ok();

    assert_no_reference_rules(&node, &web, &addresses);
}

#[test]
fn a_second_interface_that_returns_spares_the_rules_of_the_first() {
    let (node, reference) = nomad_node(Role::Reference);
    let web = node.workload(&reference, "web", [tcp(8080, 80)]);
    let (claim, hint) =
        (format!("{CLAIMS}/172.26.64.9"), format!("/var/lib/allocnet/hints/nomad:{}:eth1.json", web.id));
    node.write(&claim, format!("{}\r\neth1", web.id));
    node.allocnet(&["release", "--force", "172.26.64.9"]).ok();
    assert_eq!(node.read(&hint), "");

    let second = Sandbox { ifname: "eth1".into(), ..Sandbox::named(&web.id) };
    node.add(&switched(&reference), &second).ok();

    assert!(!node.exists(&hint));
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

#[test]
fn del_needs_no_check_no_cache_and_no_namespace() {
    let (node, reference) = nomad_node(Role::Reference);
    let present = node.workload(&reference, "present", [tcp(8080, 80)]);
    let (lost, addresses) = node.lose(node.workload(&reference, "lost", [tcp(8081, 80)]));
    node.sh("rm -r /var/lib/cni/results");

    node.del(&switched(&reference), &Sandbox::named(&lost.id).with_path("")).ok();
    node.del(&switched(&reference), &present).ok();

    assert_no_reference_rules(&node, &lost, &addresses);
    assert_no_reference_rules(&node, &present, &[present.ipv4()]);
    node.assert_empty();
}

#[test]
fn del_removes_a_claim_that_was_torn_before_the_import() {
    for is_imported_first in [false, true] {
        let (node, reference) = dual_stack_node(Role::Reference);
        let web = node.workload(&reference, "web", [tcp(8080, 80)]);
        node.write(&format!("{CLAIMS}/{}", web.ipv4()), "");
        node.write(&format!("{CLAIMS}/{}", web.ipv6()), &web.id[..8]);
        if is_imported_first {
            assert_eq!(node.gc()["freed"], json!([]));
            assert_eq!(node.claims(), web.added.addresses());
        }

        node.del(&switched(&reference), &web).ok();

        node.assert_empty();
    }
}

#[test]
fn their_legacy_iptables_rules_go_at_del_and_gc() {
    let (node, reference) = nomad_node(Role::Reference);
    node.use_legacy_iptables();
    let deleted = node.workload(&reference, "deleted", [tcp(8080, 80)]);
    let (lost, addresses) = node.lose(node.workload(&reference, "lost", [tcp(8081, 80)]));
    node.age_claims(&format!("{CLAIMS}/*"));
    assert_has(&node.rules(), &[&deleted.id, &lost.id]);

    node.del(&switched(&reference), &deleted).ok();
    assert_no_reference_rules(&node, &deleted, &[deleted.ipv4()]);
    node.gc();
    assert_no_reference_rules(&node, &lost, &addresses);
}

#[test]
fn gc_removes_their_rules_under_any_network_name() {
    let node = Node::boot();
    let reference = Network::nomad(Role::Reference).named("apps").with(json!({"macspoofchk": true}));
    let _live = node.workload(&reference, "live", [tcp(8081, 80)]);
    let (dead, addresses) = node.lose(node.workload(&reference, "dead", [tcp(8080, 80)]));
    node.age_claims("/var/lib/cni/networks/apps/*");

    assert_eq!(ids(&node.gc()["freed"]), [&dead.id]);

    node.assert_no_trace(&dead, &addresses);
    assert!(!node.rules().contains(&hash(&format!("apps{}", dead.id), 21)));
    assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "live");
}

#[test]
fn their_rules_come_back_after_a_flush_once_adopted() {
    let (node, reference) = nomad_node(Role::Reference);
    let _peer = node.outside().serve(80, "peer");
    let web = node.workload(&reference, "web", [tcp(8080, 80)]);
    node.sh("nft flush ruleset");

    node.check(&switched(&reference), &web).ok();

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    assert_eq!(node.inside(&web).tcp(OUTSIDE_V4, 80).client, HOST_V4);
}

#[test]
fn check_passes_with_an_extra_interface_in_the_result() {
    let (node, reference) = nomad_node(Role::Reference);
    let web = node.workload(&reference, "web", []);
    let mut result = web.added.json();
    result["interfaces"].as_array_mut().unwrap().push(json!({"name": "wrapper0"}));

    node.call_chain(&switched(&reference), "CHECK", &web, Some(result)).ok();
}

fn newcomers_get_other_addresses(wipe: &str) {
    let (node, mut reference) = nomad_node(Role::Reference);
    let reference = single_plugin(Role::Reference, reference.plugin_mut("bridge").clone());
    let old = [(); 5].map(|()| node.workload(&reference, "old", []));
    node.sh(wipe);

    for _ in 0..20 {
        let address = node.add(&switched(&reference), &node.sandbox()).ipv4();
        assert!(old.iter().all(|old| old.ipv4() != address), "{address} is in use");
    }
}

#[test]
fn they_keep_their_addresses_when_the_cursor_is_lost() {
    newcomers_get_other_addresses(&format!("rm {CLAIMS}/last_reserved_ip.0"));
}

#[test]
fn they_keep_their_addresses_when_every_file_is_lost() {
    newcomers_get_other_addresses("rm -r /var/lib/cni");
}

#[test]
fn they_keep_their_ports_against_newcomers() {
    let (node, reference) = nomad_node(Role::Reference);
    let ours = switched(&reference);
    let _container =
        node.attach(&reference, "container", node.sandbox_named("registry").with_ports([tcp(5000, 80)]));
    let old = node.workload(&reference, "old", [tcp(8080, 80)]);
    let _task = node.start_task(&old);

    node.add(&ours, &node.sandbox().with_ports([tcp(5000, 80)])).refused(101, &["registry"]);
    let _new = node.workload(&ours, "new", [tcp(8080, 80)]);
    assert_eq!(node.outside().tcp(HOST_V4, 5000).name, "container");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "old");

    node.del(&ours, &old).ok();
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}

#[test]
fn a_rule_left_by_a_skipped_del_shadows_nothing() {
    let (node, reference) = nomad_node(Role::Reference);
    let _idle = node.workload(&reference, "idle", [tcp(8080, 80)]);
    node.lose(node.workload(&reference, "lost", [tcp(8081, 80)]));

    let _new = node.workload(&switched(&reference), "new", [tcp(8080, 80), tcp(8081, 80)]);

    for port in [8080, 8081] {
        assert_eq!(node.outside().tcp(HOST_V4, port).name, "new");
        assert_eq!(node.host().tcp(LOCALHOST, port).name, "new");
    }
}

#[test]
fn rules_restored_at_boot_shadow_nothing_and_gc_removes_them() {
    let mut node = Node::boot();
    let reference = Network::nomad(Role::Reference).with_ipam(json!({"dataDir": "/var/run/cni"}));
    node.add(&reference, &node.sandbox()).ok();
    let old = node.workload(&reference, "old", [tcp(8080, 80)]);
    node.sh("iptables-save >/var/lib/saved.rules");
    node.reboot();
    node.sh("iptables-restore /var/lib/saved.rules");

    let _new = node.workload(&switched(&reference), "new", [tcp(8080, 80)]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");

    node.gc();
    let nat = node.sh("iptables -t nat -S");
    assert!(!nat.contains(&old.id) && !nat.contains("CNI-DN-"), "{nat}");
}

#[test]
fn an_alloc_returns_to_its_address_after_a_switch_and_a_reboot() {
    let (mut node, reference) = nomad_node(Role::Reference);
    node.add(&reference, &node.sandbox()).ok();
    let web = node.workload(&reference, "old", [tcp(8080, 80)]);
    node.reboot();
    node.create(&web);

    let new = node.attach(&switched(&reference), "new", web.sandbox.clone());

    assert_eq!(new.ipv4(), web.ipv4());
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}

#[test]
fn a_repeated_add_takes_over_their_interface() {
    let (node, reference) = nomad_node(Role::Reference);
    let web = node.workload(&reference, "web", [tcp(8080, 80)]);

    assert_eq!(node.add(&switched(&reference), &web).ipv4(), web.ipv4());

    assert_eq!(node.veths().len(), 1);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

/// An attachment with the rules that reference plugins 1.6 and later write for their nftables
/// back end. The installed ones may be older, so they make only the interface.
fn nftables_workload(node: &Node, name: &str, port: u16) -> Workload {
    let mut chain = Network::nomad(Role::Reference).with(json!({"ipMasq": false}));
    let bridge_only = single_plugin(Role::Reference, chain.plugin_mut("bridge").clone());
    let web = node.workload(&bridge_only, name, [tcp(port, 80)]);
    let (id, address) = (&web.id, web.ipv4());
    let owner = format!("{}-{}", hash("nomad", 16), hash(&format!("eth0:{id}"), 16));
    let rules = format!(
        r#"table inet cni_plugins_masquerade {{
            chain masq_checks {{
                ip saddr {address} ip daddr != {SUBNET_V4} masquerade comment "{owner}, net: nomad, if: eth0, id: {id}"
            }}
            chain postrouting {{ type nat hook postrouting priority srcnat; goto masq_checks; }}
        }}
        table ip cni_hostport {{
            chain hostports {{ tcp dport {port} dnat to {address}:80 comment "{id}"; }}
            chain hostip_hostports {{ }}
            chain prerouting {{
                type nat hook prerouting priority dstnat
                fib daddr type local jump hostports
            }}
            chain masquerading {{
                type nat hook postrouting priority srcnat
                ip saddr {address} ip daddr {address} masquerade comment "{id}"
            }}
        }}
        "#
    );
    node.write("/run/reference.nft", rules);
    node.sh("nft -f /run/reference.nft");
    assert_eq!(node.outside().tcp(HOST_V4, port).name, name);
    web
}

#[test]
fn their_nftables_rules_go_at_del_and_gc() {
    let (node, ours) = nomad_node(Role::DropIn);
    let _stays = nftables_workload(&node, "stays", 8080);
    let deleted = nftables_workload(&node, "deleted", 8081);
    let (lost, addresses) = node.lose(nftables_workload(&node, "lost", 8082));
    node.age_claims(&format!("{CLAIMS}/*"));

    node.del(&ours, &deleted).ok();
    node.assert_no_trace(&deleted, &[deleted.ipv4()]);
    node.gc();
    node.assert_no_trace(&lost, &addresses);

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "stays");
}

#[test]
fn a_dead_nftables_rule_shadows_nothing() {
    let (node, ours) = nomad_node(Role::DropIn);
    node.lose(nftables_workload(&node, "lost", 8080));

    let _new = node.workload(&ours, "new", [tcp(8080, 80)]);

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}
