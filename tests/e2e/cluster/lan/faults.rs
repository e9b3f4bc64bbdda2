//! Kills, outages, reboots, restores and partitions, for containers that are no allocs.

use nix::sys::signal::Signal;

use super::*;
use crate::cluster::site::{plug, set_connected};
use crate::running::wait_for_metric;

const NOTES: &str = "/var/lib/allocnet/lan/home";

#[test]
fn without_the_server_del_succeeds_and_a_reboot_keeps_the_address() {
    let mut site = Site::start();
    site.pool(&home(150)).ok();
    let mut member = site.member("198.18.0.11");
    let daemon = site.daemon(&member, "");
    let [deleted, kept, displaced] = [(); 3].map(|()| member.node.sandbox());
    let [_, address, taken] =
        [&deleted, &kept, &displaced].map(|sandbox| member.node.add(&macvlan(), sandbox).ipv4());

    site.stop_server();
    member.node.del(&macvlan(), &deleted).ok();
    member
        .node
        .add(&macvlan(), &member.node.sandbox())
        .refused(11, &["LAN pool home", "no answer from Nomad"]);
    drop(daemon);
    member.node.reboot();
    assert_eq!(member.node.gc()["freed"].as_array().unwrap().len(), 2);
    plug(&site.router, &member.node, &member.underlay);
    site.router.sh(&format!("ip address add {taken}/24 dev link0"));
    let node = &member.node;
    [&deleted, &kept, &displaced].into_iter().for_each(|sandbox| node.create(sandbox));

    assert_eq!(node.add(&macvlan(), &kept).ipv4(), address);
    wait_for_exchange(&site.router, &node.inside(&kept), address);
    node.add(&macvlan(), &deleted).refused(11, &["the daemon is not running"]);
    node.add(&macvlan(), &displaced).refused(11, &[&format!("had {taken}"), "answers for it"]);

    site.router.sh(&format!("ip address delete {taken}/24 dev link0"));
    site.start_server();
    let _daemon = site.daemon(&member, "--grace 1s");
    wait_for_holders(&site, &[&kept]);
    assert_eq!(node.list(NOTES), ["definition.json".into(), format!("lan:{}:eth0.json", kept.id)]);
}

#[test]
fn a_frozen_daemon_fails_add_in_time_and_a_killed_add_leaks_no_claim() {
    let site = Site::start();
    site.pool(&home(150)).ok();
    let member = site.member("198.18.0.11");
    let (node, daemon) = (&member.node, site.daemon(&member, "--grace 1s"));
    let kept = node.sandbox();
    node.add(&macvlan(), &kept).ok();

    daemon.process.signal(Signal::SIGSTOP);
    node.add(&macvlan(), &node.sandbox()).refused(11, &["the daemon gave no answer in", "reaches Nomad"]);
    daemon.process.signal(Signal::SIGCONT);

    // With the pool's folder of claims locked, an ADD stops between its note and its lease.
    let blocker = node.spawn(&mut shell(
        "exec 9</var/lib/cni/networks/lan/lock; flock 9; touch /run/locked; exec sleep 600",
    ));
    wait_until("the lock is taken", || node.exists("/run/locked"));
    let [with_note, without_note] = [(); 2].map(|()| node.sandbox());
    for sandbox in [&with_note, &without_note] {
        node.sh(&format!("ip link add link lan0 name eth0 netns {} type macvlan", sandbox.id));
        let config = macvlan().stdin_for(&macvlan().plugins()[0], sandbox, None).to_string();
        let add = node
            .spawn(&mut node.plugin_command(&macvlan(), "allocnet", "ADD", sandbox))
            .feed(config.as_bytes());
        let note = format!("{NOTES}/lan:{}:eth0.json", sandbox.id);
        wait_until("the ADD has its note", || node.exists(&note));
        assert!(claims(&site).iter().any(|claim| claim["alloc_id"] == sandbox.id));
        if sandbox.id == without_note.id {
            node.sh(&format!("rm {note}"));
        }
        add.signal(Signal::SIGKILL);
    }
    drop(blocker);
    wait_for_holders(&site, &[&kept]);
    assert_eq!(node.leases().len(), 1);
}

#[test]
fn claims_are_released_although_the_daemon_could_not_read_the_node_at_first() {
    let site = Site::start();
    let member = site.member("198.18.0.11");
    let (node, daemon) = (&member.node, site.daemon(&member, "--pool home"));
    daemon.wait_for("pool_problem", "home");
    let boot = node.read("/run/node/boot_id");
    node.write("/run/node/boot_id", "");
    site.pool(&home(150)).ok();
    wait_until("the daemon follows the pool", || node.exists(&format!("{NOTES}/definition.json")));
    daemon.wait_for("pool_problem", "boot_id");
    node.write("/run/node/boot_id", boot);

    let sandbox = node.sandbox();
    node.add(&macvlan(), &sandbox).ok();
    node.del(&macvlan(), &sandbox).ok();

    wait_for_holders(&site, &[]);
}

#[test]
fn a_lost_claim_or_note_is_made_again_and_a_moved_address_is_given_up() {
    let site = Site::start();
    site.pool(&home(150)).ok();
    site.nomad("operator snapshot save empty.snap");
    let members = ["198.18.0.11", "198.18.0.12"].map(|underlay| site.member(underlay));
    let [daemon, _other] = members.each_ref().map(|member| site.daemon(member, "--pool home"));
    let [node, other] = members.each_ref().map(|member| &member.node);
    let old = node.sandbox();
    let address = node.add(&macvlan(), &old).ipv4();
    let _task = node.start_task(&old);
    wait_for_exchange(&site.router, &node.inside(&old), address);

    site.nomad("operator snapshot restore empty.snap");
    daemon.wait_for("lan_address", "Nomad had lost its claim");
    wait_for_holders(&site, &[&old]);
    drop(daemon);
    node.sh(&format!("rm -r {NOTES}"));
    let daemon = site.daemon(&members[0], "--pool home");
    daemon.wait_for("lan_address", "lost the note");

    // The operator's word does not move an address that answers.
    drop(daemon);
    let released = site.pool(&format!("release home {address}")).success().stdout;
    assert!(released.contains(&old.id), "{released}");
    let new = asking_for(other, address);
    other.add(&macvlan(), &new).refused(100, &[mac_of(node, &old).as_str().unwrap()]);
    let doctor = || node.doctor_with(&["--node-id", &members[0].id], &Site::env());
    doctor().expect("lan-claims", "problem", &["without a claim"]);

    set_connected(&site.router, &members[0].underlay, false);
    other.add(&macvlan(), &new).ok();
    assert_eq!(known_mac(&site.router, address), mac_of(other, &new));
    set_connected(&site.router, &members[0].underlay, true);
    doctor().expect("lan-conflicts", "problem", &[mac_of(other, &new).as_str().unwrap()]).expect(
        "lan-claims",
        "problem",
        &[&new.id, &members[1].id],
    );

    let daemon = site.daemon(&members[0], "");
    assert_eq!(daemon.wait_for("lan_address", "taken off this sandbox")["level"], "warning");
    assert!(!node.inside(&old).sh("ip address").contains(&format!("{address}/")));
    assert!(history(node, address).contains(&format!("has moved, and is held by container {}", new.id)));
    wait_for_metric(node, r#"lan_pool_yielded_addresses_total{pool="home"}"#, 1.0);
    wait_for_exchange(&site.router, &other.inside(&new), address);
    node.del(&macvlan(), &old).ok();
    wait_for_holders(&site, &[&new]);
}
