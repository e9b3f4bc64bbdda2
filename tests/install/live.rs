//! Switching while workloads run.

use std::collections::HashSet;
use std::thread;

use serde_json::json;

use crate::support::{HOST_V4, SECOND_HOST_V4, tcp};
use crate::{Host, assert_says};

#[test]
fn install_imports_what_the_reference_plugins_attached() {
    let host = Host::with_reference_plugins();
    let (node, network) = (&host.node, host.network());
    let old = node.sandbox().with_ports([tcp(8080, 80)]);
    let address = node.add(&network, &old).ipv4();
    let _server = node.inside(&old).serve(80, "old");

    let said = host.run("install --drop-in").success().stdout;
    assert_says(&said, &[&format!("imported {}", old.id)]);
    assert_eq!(node.leases()[0]["ports"][0]["host_port"], 8080);
    let rival = node.sandbox_named("rival").with_ports([tcp(8080, 80)]);
    node.add(&network, &rival).refused(101, &[&old.id]);
    node.del(&network, &rival).ok();
    let new = node.sandbox();
    assert_ne!(node.add(&network, &new).ipv4(), address);
    node.del(&network, &new).ok();

    // The reference plugins are still in charge of it, so the way back is open.
    host.run("uninstall").ok();
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "old");
    node.del(&network, &old).ok();
    assert!(node.veths().is_empty());
}

#[test]
fn no_call_fails_during_the_switch_or_an_upgrade() {
    let host = Host::with_reference_plugins();
    let (node, network) = (&host.node, host.network());
    let mut attached = Vec::new();
    let mut attach = || {
        let port = 8000 + u16::try_from(attached.len()).unwrap();
        let sandbox = node.sandbox().with_ports([tcp(port, 80)]);
        attached.push((node.add(&network, &sandbox).ipv4(), port, sandbox));
    };
    attach();
    thread::scope(|scope| {
        let installer = scope.spawn(|| {
            host.run("install --drop-in").ok();
            for _ in 0..5 {
                host.age_executable();
                assert_says(&host.run("install").success().stdout, &["installed"]);
            }
        });
        while !installer.is_finished() {
            attach();
        }
    });

    let addresses: HashSet<_> = attached.iter().map(|(address, ..)| address).collect();
    assert_eq!(addresses.len(), attached.len());
    for (_, port, sandbox) in &attached {
        let _server = node.inside(sandbox).serve(80, &sandbox.id);
        assert_eq!(node.outside().tcp(HOST_V4, *port).name, sandbox.id);
        node.del(&network, sandbox).ok();
    }
    assert!(node.leases().is_empty());
}

#[test]
fn uninstall_refuses_while_an_attachment_depends_on_allocnet() {
    let host = Host::with_placeholders();
    let (node, network) = (&host.node, host.network());
    host.run("install --drop-in").ok();
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network, &web).ok();

    let before = host.snapshot();
    for words in ["uninstall", "uninstall --dry-run"] {
        let outcome = host.run(words);
        assert_eq!(outcome.status.code(), Some(1));
        assert_says(&outcome.stderr, &[&web.id, "--force"]);
        assert_eq!(host.snapshot(), before);
    }

    assert_eq!(host.run("uninstall --dry-run --json").json()["dry_run"], true);

    // A dead one is no reason to refuse, and is not left behind either.
    node.destroy(&web);
    assert!(node.sh("nft list ruleset").contains("8080"));
    host.run("uninstall").ok();
    assert!(!node.sh("nft list ruleset").contains(" 8080 "));
    assert!(node.leases().is_empty());
}

#[test]
fn uninstall_warns_that_a_pools_blocks_stay_claimed() {
    let host = Host::with_placeholders();
    host.run("install").ok();
    let state = include_str!("../fixtures/pools-0.2.0/pools/mesh/state.jsonl");
    host.node.write("/var/lib/allocnet/pools/mesh/state.jsonl", state);

    assert_says(&host.run("uninstall --dry-run").success().stderr, &["allocnet pool leave mesh"]);
}

#[test]
fn a_forced_uninstall_breaks_nothing_and_says_what_it_leaves() {
    let host = Host::with_reference_plugins();
    let (node, network) = (&host.node, host.network());
    host.run("install --drop-in").ok();
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    let address = node.add(&network, &web).ipv4();
    let server = node.inside(&web).serve(80, "web");

    let said = host.run("uninstall --force").success().stdout;
    assert_says(&said, &[&web.id, &address.to_string(), "8080", "gc"]);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    assert_ne!(node.add(&network, &node.sandbox()).ipv4(), address);

    drop(server);
    // The reference bridge plugin may report that it finds no masquerade rule of its own.
    let _ = node.del(&network, &web);
    node.destroy(&web);
    node.gc();
    let next = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network, &next).ok();
    let _server = node.inside(&next).serve(80, "next");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "next");
}

#[test]
fn iptables_conditions_go_to_the_kept_portmap() {
    let host = Host::with_reference_plugins();
    let node = &host.node;
    host.run("install --drop-in").ok();
    let conditions = json!({"conditionsV4": ["!", "-d", SECOND_HOST_V4]});
    let network = host.network().with(conditions);
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network, &web).ok();
    let _server = node.inside(&web).serve(80, "web");

    node.gc();
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    node.outside().no_tcp(SECOND_HOST_V4, 8080);
    node.del(&network, &web).ok();
    assert!(!node.sh("iptables-save").contains("CNI-DN-"));

    std::fs::remove_file(host.bin.join("allocnet-originals/portmap")).unwrap();
    node.add(&network, &web).refused(2, &["conditionsV4"]);
}
