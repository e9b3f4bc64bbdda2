//! CHECK and DEL on a host with a broken settings file, a bad disk or too few resources.

use crate::fixtures::*;

in_both_roles!(
    a_typo_in_the_settings_changes_nothing_that_is_in_force,
    check_passes_with_too_few_file_descriptors,
    check_passes_with_an_unusable_state_folder,
    a_del_on_a_read_only_disk_is_not_undone,
);

const GOOD_SETTINGS: &str = "[networks.nomad]\nhairpinMode = true\npublishOn = [\"192.0.2.0/24\"]\n";

fn hairpin(node: &Node, workload: &Workload) -> bool {
    node.host().link(&workload.veth())["linkinfo"]["info_slave_data"]["hairpin"] == true
}

fn a_typo_in_the_settings_changes_nothing_that_is_in_force(role: Role) {
    let (node, network) = nomad_node(role);
    node.write(SETTINGS, GOOD_SETTINGS);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    let assert_unchanged = || {
        assert!(hairpin(&node, &web));
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
        node.outside().no_tcp(SECOND_HOST_V4, 8080);
    };

    for (right, wrong) in [("hairpinMode", "hairpinMod"), ("true", "ture"), ("nomad]", "nomad")] {
        node.write(SETTINGS, GOOD_SETTINGS.replace(right, wrong));
        node.check(&network, &web).ok();
        node.gc();
        assert_unchanged();
    }

    // Repair goes on from the record, and without one the config does not stand in for the settings.
    for damage in ["nft flush ruleset", "rm -r /var/lib/allocnet"] {
        node.sh(damage);
        node.check(&network, &web).ok();
        assert_unchanged();
    }
    node.inside(&web).sh("ip address flush eth0");
    node.check(&network, &web).refused(105, &["lacks the address"]);
}

#[test]
fn adoption_waits_until_the_settings_are_mended() {
    let (node, network) = nomad_node(Role::DropIn);
    let web = node.workload(&network.served_by(Role::Reference), "web", [tcp(8080, 80)]);
    node.write(SETTINGS, GOOD_SETTINGS.replace("true", "ture"));
    node.check(&network, &web).ok();

    node.write(SETTINGS, GOOD_SETTINGS);
    node.check(&network, &web).ok();

    assert!(hairpin(&node, &web));
    assert_eq!(node.lease(&web)["ports"][0]["host_ip"], json!(HOST_V4));
}

fn check_passes_with_too_few_file_descriptors(role: Role) {
    let (node, network) = dual_stack_node(role);
    node.write(SETTINGS, GOOD_SETTINGS);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);

    // Each limit fails another step. A dynamically linked executable needs four to start.
    for limit in 4..12 {
        for plugin in network.plugins() {
            let check = node.plugin_command(&network, text(&plugin["type"]), "CHECK", &web);
            let stdin = network.stdin_for(plugin, &web, Some(&web.added.json())).to_string();
            let mut limited = wrapped(&["prlimit", &format!("--nofile={limit}")], &check);
            let checked = node.spawn(&mut limited).feed(stdin.as_bytes()).finish().success();
            if limit == 4 {
                assert_has(&checked.stderr, &["warning", "Too many open files"]);
            }
        }
    }

    assert!(hairpin(&node, &web));
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

fn check_passes_with_an_unusable_state_folder(role: Role) {
    let (node, network) = nomad_node(role);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);

    for damage in [
        "for record in /var/lib/allocnet/attachments/*; do rm $record; mkdir $record; done",
        "rm -r /var/lib/allocnet /var/lib/cni/networks; touch /var/lib/allocnet /var/lib/cni/networks",
        "rm /var/lib/allocnet /var/lib/cni/networks; mount -o remount,bind,ro /var/lib",
    ] {
        node.sh(damage);
        node.check(&network, &web).ok();
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web", "after {damage}");
    }
}

#[test]
fn ports_that_a_new_sandbox_withdrew_on_a_read_only_disk_stay_withdrawn() {
    let (node, network) = nomad_node(Role::Native);
    let network = network.with_ipam(json!({"dataDir": "/run/cni"}));
    let old = node.workload(&network, "old", [tcp(8080, 80)]);
    let task = node.start_task(&old);
    let heir = node.workload(&network, "heir", [tcp(8080, 80)]);
    drop(task);
    let moved = old.sandbox.clone().with_path("/run/netns/moved").with_args("IP=172.26.64.77");
    node.create(&moved);
    node.sh("mount -o remount,bind,ro /var/lib");

    assert!(!node.add(&network, &moved).status.success());

    node.sh("mount -o remount,bind,rw /var/lib; nft flush ruleset");
    node.check(&network, &heir).ok();
    assert_eq!(node.outside().try_tcp(HOST_V4, 8080, PATIENCE / 10).unwrap().name, "heir");
}

fn a_del_on_a_read_only_disk_is_not_undone(role: Role) {
    let (node, network) = nomad_node(role);
    let old = node.workload(&network, "old", [tcp(8080, 80), tcp(8081, 80)]);
    let _task = node.start_task(&old);
    let heir = node.workload(&network, "heir", [tcp(8081, 80)]);
    let is_mapped = || node.sh("nft list table inet allocnet").contains(&format!("{} . 80", old.ipv4()));
    assert!(is_mapped());
    node.sh("mount -o remount,bind,ro /var/lib");

    // The files cannot go, and DEL may say so.
    let _ = node.del(&network, &old);

    for disk in ["ro", "rw"] {
        node.sh(&format!("mount -o remount,bind,{disk} /var/lib"));
        let _ = node.allocnet(&["gc"]);
        assert!(!is_mapped(), "on a disk that is {disk}");
        assert_eq!(node.outside().tcp(HOST_V4, 8081).name, "heir");
    }
    node.sh("nft flush ruleset");
    node.check(&network, &heir).ok();
    assert!(!is_mapped());

    // A later ADD counts again, and the repeated DEL removes the rest.
    node.add(&network, &old).ok();
    node.gc();
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "old");
    node.del(&network, &old).ok();
    node.gc();
    node.assert_no_trace(&old, &[old.ipv4()]);
    assert_eq!(node.list("/run/allocnet/withdrawn"), [""; 0]);
}
