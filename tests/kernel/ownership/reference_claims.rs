//! gc on a node that keeps the reference plugins, and on claims that name nobody.

use crate::fixtures::*;

#[test]
fn gc_at_boot_cures_the_duplicate_allocation() {
    let (mut node, network) = nomad_node(Role::Reference);
    let web = node.workload(&network, "old", [tcp(8080, 80)]);
    node.reboot();
    // The kernel under the node did not restart, so its boot time stands still.
    node.sh(&format!("touch -d 2001-01-01 {CLAIMS}/*"));

    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);

    node.create(&web);
    let _web = node.attach(&network, "new", web.sandbox.clone());
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}

#[test]
fn a_claim_keeps_its_address_through_a_reboot_ahead_of_an_older_hint() {
    for with_gc in [true, false] {
        let (mut node, network) = nomad_node(Role::DropIn);
        let address = node.add(&network, &node.sandbox()).ipv4();
        node.reboot();
        node.gc();
        let web = node.sandbox();
        let requesting = web.clone().with_args(&format!("IgnoreUnknown=1;IP={address}"));
        node.add(&network.served_by(Role::Reference), &requesting).ok();
        node.reboot();
        node.sh(&format!("touch -d 2001-01-01 {CLAIMS}/* /var/lib/cni/results/*"));
        if with_gc {
            node.gc();
        }

        node.create(&web);

        assert_eq!(node.add(&network, &web).ipv4(), address, "with gc: {with_gc}");
    }
}

#[test]
fn a_hint_keeps_its_address_after_the_reference_plugins_have_borrowed_it() {
    let (mut node, network) = nomad_node(Role::DropIn);
    let web = node.sandbox();
    let address = node.add(&network, &web).ipv4();
    node.reboot();
    node.gc();
    let borrower = node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={address}"));
    node.add(&network.served_by(Role::Reference), &borrower).ok();
    node.gc();
    node.del(&network, &borrower).ok();

    // The round-robin would come to the address next.
    node.write(&format!("{CLAIMS}/last_reserved_ip.0"), "172.26.64.1");
    assert_ne!(node.add(&network, &node.sandbox()).ipv4(), address);

    node.create(&web);
    assert_eq!(node.add(&network, &web).ipv4(), address);
}

#[test]
fn a_claim_of_an_earlier_boot_takes_no_address_that_was_leased_from_another_folder() {
    let ipam = json!({"type": "host-local", "subnet": SUBNET_V4, "dataDir": "/run/cni"});
    let (node, network) =
        (Node::boot(), single_plugin(Role::DropIn, json!({"type": "host-local", "ipam": ipam})));
    // No interface has the address yet, as between the IPAM plugin's answer and its caller's next step.
    let web = node.sandbox();
    let address = node.add(&network, &web).ipv4();
    node.write(&format!("{CLAIMS}/{address}"), "old\r\neth0");
    node.sh(&format!("touch -d 2001-01-01 {CLAIMS}/*"));

    let report = node.gc();

    assert_eq!((ids(&report["freed"]), &report["repaired"]), (vec!["old"], &json!([])));
    assert_has(&node.sh(&format!("readlink /var/lib/allocnet/index/addresses/*/{address}")), &[&web.id]);
}

#[test]
fn calls_that_remove_the_same_dead_rules_at_once_all_succeed() {
    let (node, network) = nomad_node(Role::Reference);
    let (web, addresses) = node.lose(node.workload(&network, "web", [tcp(8080, 80)]));
    node.sh(&format!("rm -r {CLAIMS}"));

    at_once(&[true, true, true, false], |is_gc| match is_gc {
        true => drop(node.gc()),
        false => node.del(&network.served_by(Role::DropIn), &web).ok(),
    });

    assert!(!mentions(&node.rules(), addresses[0]), "{}", node.rules());
}

#[test]
fn the_rules_of_a_former_address_go_once_their_owner_is_back_at_another() {
    for has_passed_on in [false, true] {
        let (node, reference) = dual_stack_node(Role::Reference);
        let network = reference.served_by(Role::DropIn);
        let neighbour = node.workload(&reference, "neighbour", [tcp(8081, 80)]);
        let (web, former) = node.lose(node.workload(&reference, "web", [tcp(8080, 80)]));
        // As when a pass has freed the lease and not yet come to the rules.
        node.sh(&format!(
            "rm {CLAIMS}/{} {CLAIMS}/{} /var/lib/cni/results/*{}*",
            former[0], former[1], web.id
        ));
        let heir = has_passed_on.then(|| {
            let sandbox = node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={}", former[0]));
            node.attach(&network, "heir", sandbox)
        });
        node.create(&web);
        let web = node.attach(&network, "back", web.with_ports([tcp(8082, 80)]));
        let reference_rules = || node.sh("iptables-save -t nat; ip6tables-save -t nat");
        assert!(former.iter().all(|address| mentions(&reference_rules(), *address)));

        node.gc();

        assert!(
            !former.iter().any(|address| mentions(&reference_rules(), *address)),
            "{}",
            reference_rules()
        );
        node.outside().no_tcp(HOST_V4, 8080);
        for host in [HOST_V4, HOST_V6] {
            assert_eq!([8081, 8082].map(|port| node.outside().tcp(host, port).name), ["neighbour", "back"]);
        }
        drop((neighbour, heir, web));
    }
}

#[test]
fn the_reference_portmap_keeps_its_rules_behind_allocnets_bridge() {
    let (node, network) = nomad_node(Role::DropIn);
    let network = with_reference(&node, network, &["portmap"]);
    let _web = node.workload(&network, "web", [tcp(8080, 80)]);
    assert_has(&node.sh("iptables-save -t nat"), &["CNI-DN-"]);

    node.gc();

    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

#[test]
fn an_imported_attachment_with_a_torn_record_returns_to_its_addresses() {
    let (node, reference) = dual_stack_node(Role::Reference);
    let web = node.workload(&reference, "web", []);
    node.gc();
    let record = format!("{RECORDS}/nomad:{}:eth0.json", web.id);
    assert_has(&node.read(&record), &[&web.ipv4().to_string()]);
    node.write(&record, "");
    let (web, former) = node.lose(web);
    node.create(&web);

    assert_eq!(node.add(&reference.served_by(Role::DropIn), &web).addresses(), former);
}

#[test]
fn gc_covers_both_usual_folders_and_those_it_is_given() {
    let node = Node::boot();
    for (folder, id) in [(CLAIMS, "a"), ("/run/cni/nomad", "b"), ("/var/lib/own/apps", "c")] {
        node.write(&format!("{folder}/10.9.0.2"), format!("{id}\r\neth0"));
        node.write(&format!("{folder}/last_reserved_ip.0"), "10.9.0.2");
        node.write(&format!("{folder}/notes.txt"), "not a claim");
        node.age_claims(&format!("{folder}/*"));
    }

    assert_eq!(ids(&node.gc()["freed"]), ["a", "b"]);
    let gc = node.allocnet(&["gc", "--json", "--data-dir", "/var/lib/own"]);
    assert_eq!(ids(&gc.success().json()["freed"]), ["c"]);

    assert!(node.claims().is_empty());
    assert!(node.exists(&format!("{CLAIMS}/last_reserved_ip.0")));
    assert!(node.exists(&format!("{CLAIMS}/notes.txt")));
}

#[test]
fn a_fresh_claim_may_be_an_add_in_progress() {
    let node = Node::boot();
    node.write(&format!("{CLAIMS}/10.9.0.2"), "starting\r\neth0");
    node.write(&format!("{CLAIMS}/10.9.0.3"), "clock-was-set-back\r\neth0");
    node.sh(&format!("touch -d '+1 hour' {CLAIMS}/10.9.0.3"));

    let report = node.gc();

    assert_eq!(ids(&report["unknown"]), ["starting"]);
    assert_eq!(ids(&report["freed"]), ["clock-was-set-back"]);
}

#[test]
fn an_old_claim_stays_while_its_address_or_its_sandbox_is_there() {
    let (node, network) = nomad_node(Role::Reference);
    let by_process = node.workload(&network, "web", []);
    let _task = node.start_task(&by_process);
    node.unlink(&by_process);
    node.sh("rm -r /var/lib/cni/results");
    let by_name = node.sandbox();
    node.write(&format!("{CLAIMS}/172.26.64.9"), format!("{}\r\neth0", by_name.id));
    let by_cache = Sandbox::named("cached").with_path("/run/netns/other-name");
    node.create(&by_cache);
    node.add(&network, &by_cache).ok();
    node.inside(&by_cache).sh("ip address flush eth0");
    node.age_claims(&format!("{CLAIMS}/*"));

    assert_eq!(node.gc()["freed"], json!([]));

    assert_eq!(node.claims().len(), 3);
    assert_eq!(node.lease(&by_process)["state"], "live");
}

#[test]
fn torn_claims_go_unless_a_namespace_holds_the_address() {
    let (node, network) = nomad_node(Role::Reference);
    let web = node.workload(&network, "web", []);
    node.sh("rm -r /var/lib/cni/results");
    for (host, content) in [(2, ""), (3, ""), (4, "6b23"), (5, "\0\0\0\0\0\0\0\0")] {
        node.write(&format!("{CLAIMS}/172.26.64.{host}"), content);
    }
    node.age_claims(&format!("{CLAIMS}/*"));

    node.gc();

    assert_eq!(node.claims(), [web.ipv4()]);
}

#[test]
fn a_pool_full_of_torn_claims_is_reclaimed_by_add() {
    let node = Node::boot();
    let network = Network::nomad(Role::DropIn).subnets(&["10.9.0.0/29"]);
    for host in 2..=6 {
        node.write(&format!("{CLAIMS}/10.9.0.{host}"), "");
    }
    node.age_claims(&format!("{CLAIMS}/*"));

    let web = node.workload(&network, "web", []);

    assert_eq!(node.read(&format!("{CLAIMS}/{}", web.ipv4())), format!("{}\r\neth0", web.id));
}

#[test]
fn an_empty_cache_entry_stops_nothing() {
    let (node, network) = nomad_node(Role::Reference);
    let (web, _) = node.lose(node.workload(&network, "web", []));
    node.sh("truncate -s 0 /var/lib/cni/results/*");
    node.age_claims(&format!("{CLAIMS}/*"));

    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
}

#[test]
fn a_claim_from_just_before_the_boot_needs_no_waiting() {
    let node = Node::boot();
    node.write(&format!("{CLAIMS}/10.9.0.2"), "before-boot\r\neth0");
    node.sh(&format!("touch -d '-3 seconds' {CLAIMS}/*"));
    // In this time namespace the kernel has been up for under a second.
    let just_booted = r#"exec unshare --time --fork --boottime="-$(cut -d. -f1 /proc/uptime)" "$@""#;
    let mut gc = command(allocnet_bin());
    gc.args(["gc", "--json"]);

    let report = node.run(&mut wrapped(&["sh", "-c", just_booted, "sh"], &gc));

    assert_eq!(ids(&report.success().json()["freed"]), ["before-boot"]);
}

#[test]
fn a_torn_claim_that_del_cannot_attribute_goes_after_a_minute() {
    let (mut node, network) = nomad_node(Role::DropIn);
    let address = node.add(&network, &node.sandbox()).ipv4();
    node.reboot();
    node.gc();
    // The index goes on naming the hint's owner.
    let borrower = node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={address}"));
    node.add(&network.served_by(Role::Reference), &borrower).ok();
    node.gc();
    node.write(&format!("{CLAIMS}/{address}"), "");

    node.del(&network, &borrower).ok();
    assert_eq!(node.claims(), [address]);

    node.age_claims(&format!("{CLAIMS}/{address}"));
    node.gc();
    assert!(node.claims().is_empty());
}
