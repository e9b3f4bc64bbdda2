//! A repeated ADD succeeds with the same address, whatever came between.

use std::os::unix::process::ExitStatusExt;

use crate::fixtures::*;

in_both_roles!(
    add_in_the_same_sandbox_changes_nothing,
    add_finishes_a_half_built_sandbox,
    add_after_a_later_plugin_failed_succeeds,
    addresses_and_ports_return_after_a_reboot,
    addresses_return_after_a_reboot_and_gc,
    addresses_return_after_a_reboot_that_emptied_the_claims,
    a_newcomer_leaves_a_returning_alloc_its_address,
    a_replaced_namespace_keeps_address_and_ports,
    an_old_namespace_with_no_task_loses_its_interface,
    a_task_in_the_old_namespace_is_named_and_not_cut_off,
    reboots_never_use_up_a_small_pool,
    a_torn_record_does_not_stop_an_alloc_from_returning,
    a_sandbox_known_by_a_process_gets_its_address_back_after_a_reboot,
);

fn add_in_the_same_sandbox_changes_nothing(role: Role) {
    let (node, network) = dual_stack_node(role);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    let _task = node.start_task(&web);
    let state = || {
        let index = node.inside(&web).link("eth0")["ifindex"].clone();
        (index, node.claims(), node.sh("nft --stateless list ruleset"))
    };
    let before = state();

    assert_eq!(node.add(&network, &web).success().json(), web.added.json());

    assert_eq!(state(), before);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

fn add_finishes_a_half_built_sandbox(role: Role) {
    let (node, network) = dual_stack_node(role);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    node.inside(&web).sh("ip address flush eth0; ip link set eth0 down; ip link set lo down");
    node.sh(&format!("ip link set {} nomaster down", web.veth()));

    assert_eq!(node.add(&network, &web).addresses(), web.added.addresses());

    for host in [HOST_V4, HOST_V6] {
        assert_eq!(node.outside().tcp(host, 8080).name, "web");
    }
    assert_eq!(node.inside(&web).tcp(LOCALHOST, 80).name, "web");
}

fn add_after_a_later_plugin_failed_succeeds(role: Role) {
    let (node, network) = nomad_node(role);
    let mut failing = network.clone().then(json!({"type": "fails"}));
    node.stub_plugin(&mut failing, "fails", r#"echo '{"code":999,"msg":"no"}'; exit 1"#);
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&failing, &web).refused(999, &[]);

    let web = node.attach(&network, "web", web);

    assert_eq!(node.claims(), [ip("172.26.64.2")]);
    assert_eq!(node.veths(), [web.veth()]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

/// Three allocs come back in reverse order, so that a fresh pool would mix their addresses up.
fn allocs_return(role: Role, after_boot: impl Fn(&Node)) {
    let (mut node, network) = dual_stack_node(role);
    let before = [8080, 8081, 8082].map(|port| (port, node.workload(&network, "old", [tcp(port, 80)])));
    let _task = node.start_task(&before[0].1);
    node.reboot();
    after_boot(&node);

    for (port, old) in before.iter().rev() {
        node.create(old);
        let new = node.attach(&network, &old.id, old.sandbox.clone());
        assert_eq!(new.added.addresses(), old.added.addresses());
        for host in [HOST_V4, HOST_V6] {
            assert_eq!(node.outside().tcp(host, *port).name, old.id);
        }
    }
    assert_eq!(node.claims().len(), 6);
    assert_eq!(node.leases().len(), 3);
}

fn addresses_and_ports_return_after_a_reboot(role: Role) {
    allocs_return(role, |node| assert_eq!(node.claims().len(), 6));
}

fn addresses_return_after_a_reboot_and_gc(role: Role) {
    allocs_return(role, |node| {
        assert_eq!(ids(&node.gc()["freed"]).len(), 3);
        node.assert_empty();
    });
}

fn addresses_return_after_a_reboot_that_emptied_the_claims(role: Role) {
    allocs_return(role, |node| drop(node.sh("rm -r /var/lib/cni/networks")));
}

#[test]
fn an_alloc_that_returns_between_gcs_glance_and_its_lock_is_kept() {
    let (mut node, network) = nomad_node(Role::Native);
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    let address = node.add(&network, &web).ipv4();
    node.reboot();
    node.create(&web);
    let program = node.allocnet_plugins().join("allocnet");
    let lock = Some("/var/lib/allocnet/lock");
    let gc = paused_at(&node, ("openat", 1), lock, command(program).args(["gc", "--json"]), "");

    let web = node.attach(&network, "web", web);

    assert_eq!(gc.finish().success().json()["freed"], json!([]));
    assert_eq!(web.ipv4(), address);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

fn a_newcomer_leaves_a_returning_alloc_its_address(role: Role) {
    for run_gc in [false, true] {
        let mut node = Node::boot();
        let network = Network::nomad(role).with_ipam(json!({"dataDir": "/var/run/cni"}));
        let old = node.workload(&network, "old", []);
        node.reboot();
        if run_gc {
            node.gc();
        }

        let newcomer = node.workload(&network, "newcomer", []);
        node.create(&old);

        assert_ne!(newcomer.ipv4(), old.ipv4());
        assert_eq!(node.add(&network, &old).ipv4(), old.ipv4());
    }
}

fn a_replaced_namespace_keeps_address_and_ports(role: Role) {
    let (node, network) = dual_stack_node(role);
    let web = node.workload(&network, "old", [tcp(8080, 80)]);
    let rules = || node.sh("nft --stateless list ruleset");
    let before = rules();
    node.outside().tcp(HOST_V4, 8080);
    let (sandbox, addresses) = node.lose(web);
    node.create(&sandbox);

    let web = node.attach(&network, "new", sandbox);

    assert_eq!(web.added.addresses(), addresses);
    assert_eq!(node.claims(), addresses);
    assert_eq!(node.leases().len(), 1);
    assert_eq!(rules(), before);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
    assert_has(&node.events(), &["recovered", &web.id]);
}

fn an_old_namespace_with_no_task_loses_its_interface(role: Role) {
    let (node, network) = nomad_node(role);
    let old = node.workload(&network, "old", [tcp(8080, 80)]);
    let moved = old.sandbox.clone().with_path("/run/netns/moved");
    node.create(&moved);

    let new = node.attach(&network, "new", moved);

    assert_eq!(new.ipv4(), old.ipv4());
    assert!(node.inside(&old).ip("link show type veth").is_empty());
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}

fn a_task_in_the_old_namespace_is_named_and_not_cut_off(role: Role) {
    let (node, network) = nomad_node(role);
    let web = node.workload(&network, "old", [tcp(8080, 80)]);
    let task = node.start_task(&web);
    node.unlink(&web);
    node.create(&web);

    node.add(&network, &web).refused(102, &[&task.pid().to_string(), "sleep"]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "old");

    drop(task);
    let new = node.attach(&network, "new", web.sandbox.clone());
    assert_eq!(new.ipv4(), web.ipv4());
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "new");
}

fn reboots_never_use_up_a_small_pool(role: Role) {
    let mut node = Node::boot();
    let network = Network::nomad(role).subnets(&["10.9.0.0/28"]);
    for run_gc in [false, false, false, true, true, false] {
        if run_gc {
            node.gc();
        }
        let mut addresses = [(); 10].map(|()| node.add(&network, &node.sandbox()).ipv4());
        addresses.sort_unstable();
        assert!(addresses.is_sorted_by(|a, b| a < b), "{addresses:?}");
        // The files are seconds old, so only the boot ID tells that they are stale.
        node.reboot();
    }
}

fn a_torn_record_does_not_stop_an_alloc_from_returning(role: Role) {
    let (mut node, network) = nomad_node(role);
    let tears = ["truncate -s 0", "truncate -s 40", "shred -n 0 -z -x"];
    let allocs = tears.map(|_| node.workload(&network, "old", [tcp(8080, 80)]));
    node.reboot();
    for (tear, alloc) in tears.iter().zip(&allocs) {
        node.sh(&format!("{tear} {RECORDS}/*{}*", alloc.id));
    }

    for alloc in &allocs {
        node.create(alloc);
        assert_eq!(node.add(&network, alloc).ipv4(), alloc.ipv4());
        assert_eq!(node.lease(alloc)["state"], "live");
    }
}

/// A runtime may name a sandbox by a process's entry in /proc, with no other path to it.
fn start_sandbox_process(node: &Node, alloc: &Sandbox) -> (Process, Sandbox) {
    let pause = node.spawn(command("unshare").args(["--net", "sleep", "86400"]));
    let folder = format!("/proc/{}", pause.pid());
    wait_until("the process runs", || node.read(&format!("{folder}/comm")) == "sleep\n");
    (pause, alloc.clone().with_path(&format!("{folder}/ns/net")))
}

fn a_sandbox_known_by_a_process_gets_its_address_back_after_a_reboot(role: Role) {
    let (mut node, network) = nomad_node(role);
    let alloc = Sandbox::named(&alloc_id()).with_ports([tcp(8080, 80)]);
    node.add(&network, &node.sandbox()).ok();
    let (_pause, first) = start_sandbox_process(&node, &alloc);
    let address = node.add(&network, &first).ipv4();
    node.check(&network, &first).ok();

    for run_gc in [false, true] {
        node.reboot();
        if run_gc {
            node.gc();
        }
        let (restarted, empty) = start_sandbox_process(&node, &alloc);
        node.check(&network, &empty).refused(105, &[]);
        drop(restarted);

        let (_pause, fresh) = start_sandbox_process(&node, &alloc);
        let web = node.attach(&network, "web", fresh);
        assert_eq!(web.ipv4(), address);
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
        node.gc();
        node.check(&network, &web).ok();
    }
}

#[test]
fn gc_finds_all_that_a_killed_add_made() {
    let (node, network) = nomad_node(Role::Native);
    let mut kills = 0;
    for step in 1.. {
        let web = node.sandbox().with_ports([tcp(8080, 80)]);
        let inject = format!("inject=sendto:signal=KILL:when={step}");
        let strace = ["strace", "-o/dev/null", "-e", "trace=sendto", "-e", &inject];
        let mut add = wrapped(&strace, &node.plugin_command(&network, "allocnet", "ADD", &web));
        let stdin = first_stdin(&network, &web).to_string();
        let outcome = node.spawn(&mut add).feed(stdin.as_bytes()).finish();
        node.destroy(&web);

        node.gc();

        node.assert_empty();
        node.assert_no_trace(&web, &[]);
        if outcome.status.signal().is_none() {
            outcome.ok();
            break;
        }
        kills += 1;
    }
    assert!(kills >= 5, "ADD was killed at only {kills} steps");
}

#[test]
fn a_full_pool_gives_an_alloc_the_claim_that_outlived_its_record() {
    let node = Node::boot();
    let network = Network::nomad(Role::Native).subnets(&["10.9.0.0/29"]);
    let [first, _others @ ..] = [(); 5].map(|()| node.workload(&network, "web", []));
    let (first, addresses) = node.lose(first);
    // With another time on it, the claim may be a later ADD's, so gc leaves it for a minute.
    node.sh(&format!("touch {CLAIMS}/{}", addresses[0]));
    node.gc();
    assert_eq!((node.list(RECORDS).len(), node.claims().len()), (4, 5));

    node.create(&first);

    assert_eq!(node.add(&network, &first).addresses(), addresses);
}

#[test]
fn a_full_pool_takes_a_dead_leases_address_before_a_hints() {
    let mut node = Node::boot();
    let network = Network::nomad(Role::Native).subnets(&["10.9.0.0/29"]);
    let returning = node.sandbox();
    let former = node.add(&network, &returning).addresses();
    node.reboot();
    node.gc();
    let [_others @ .., last] = [(); 4].map(|()| node.workload(&network, "web", []));
    let (_, freed) = node.lose(last);

    assert_eq!(node.add(&network, &node.sandbox()).addresses(), freed);

    node.create(&returning);
    assert_eq!(node.add(&network, &returning).addresses(), former);
}

#[test]
fn a_full_range_of_one_family_takes_no_hint_in_the_other() {
    let mut node = Node::boot();
    let ranges = json!([[{"subnet": "10.9.0.0/29"}], [{"subnet": "fd00:9::/64", "rangeEnd": "fd00:9::3"}]]);
    let network = Network::nomad(Role::Native)
        .subnets(&["10.9.0.0/29", "fd00:9::/64"])
        .with_ipam(json!({"ranges": ranges}));
    let kept = node.add(&network, &node.sandbox()).addresses();
    node.reboot();
    node.gc();
    // The round-robin comes to the hint's IPv4 address next.
    for _ in 0..3 {
        node.del(&network, &node.workload(&network, "brief", [])).ok();
    }
    let _web = node.workload(&network, "web", []);

    let addresses = node.add(&network, &node.sandbox()).addresses();

    assert_eq!(addresses, [ip("10.9.0.3"), kept[1]]);
}

#[test]
fn gc_does_not_fail_an_add_that_is_noting_a_torn_lease() {
    let (mut node, network) = nomad_node(Role::Native);
    let old = node.workload(&network, "old", []);
    node.reboot();
    node.sh(&format!("truncate -s 0 {RECORDS}/*"));
    node.age_claims(&format!("{CLAIMS}/*"));
    let (new, draft) = (node.sandbox(), format!("/var/lib/allocnet/hints/nomad:{}:eth0.tmp", old.id));
    let (add, stdin) = (node.plugin_command(&network, "allocnet", "ADD", &new), first_stdin(&network, &new));
    let add = paused_at(&node, ("renameat2", 1), Some(&draft), &add, &stdin.to_string());
    assert!(node.exists(&draft));

    node.gc();

    let address = add.finish().ipv4();
    node.gc();
    assert_eq!(node.claims(), [address]);
}
