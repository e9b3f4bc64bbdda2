//! Keeping the rules in force: through changes, flushes, saved rulesets and other releases.

use super::{GATEWAYS, ROUTED_SUBNETS, Site};
use crate::fixtures::*;

in_both_roles!(any_call_restores_the_rules_after_a_flush, del_and_turning_off_leave_nothing);

fn both_keys() -> Value {
    json!({"addressGuard": true, "egress": [{"deny": "host", "ports": 80}, {"deny": "network", "ports": 81}]})
}

/// The guard's tables, with their elements in no particular order.
fn tables(node: &Node) -> Vec<String> {
    node.inventory().into_iter().filter(|line| line.contains("allocnet_guard")).collect()
}

#[track_caller]
fn assert_in_force(site: &Site, workload: &Workload) {
    let _server = site.node.host().serve(80, "host");
    site.node.inside(workload).is_refused(HOST_V4, 80);
    let dropped = site.counter("dropped");
    site.node.inside(workload).sh("ip address add 203.0.113.99 dev eth0");
    let socket = site.node.inside(workload).enter(|| std::net::UdpSocket::bind("203.0.113.99:0")).unwrap();
    socket.send_to(b"?", (HOST_V4, 9)).unwrap();
    wait_until("the forged packet is dropped", || site.counter("dropped") > dropped);
    site.node.inside(workload).sh("ip address delete 203.0.113.99/32 dev eth0");
}

fn any_call_restores_the_rules_after_a_flush(role: Role) {
    let site = Site::with(role, both_keys());
    let (node, network) = (&site.node, &site.network);
    let (web, other) = (site.workload("web", []), site.workload("other", []));
    let unguarded = Network::nomad(role).named("other").subnets(&ROUTED_SUBNETS);
    assert!(!node.events().contains("addressGuard"), "a first ADD is no repair: {}", node.events());
    let whole = tables(node);
    let calls: [&dyn Fn(); 3] = [&|| drop(node.gc()), &|| node.check(network, &other).ok(), &|| {
        node.add(&unguarded, &node.sandbox()).ok()
    }];
    for call in calls {
        node.sh("nft flush ruleset");
        call();
        assert_eq!(tables(node), whole);
    }
    for damage in [
        "flush chain bridge allocnet_guard check_arp",
        "flush set inet allocnet_guard senders_nomad",
        "insert rule inet allocnet_guard input accept",
        "flush chain inet allocnet_guard input; delete chain inet allocnet_guard input",
    ] {
        for call in &calls[..2] {
            node.sh(&format!("nft '{damage}'"));
            node.doctor().expect("guard-rules", "problem", &["allocnet gc"]);
            call();
            assert_eq!(tables(node), whole, "{damage}");
        }
    }
    node.sh("nft flush ruleset");
    node.del(network, &other).ok();
    assert!(!tables(node).concat().contains(&other.id));
    assert_in_force(&site, &web);
}

fn del_and_turning_off_leave_nothing(role: Role) {
    let mut site = Site::with(role, json!({"addressGuard": false, "egress": [{"allow": "any"}]}));
    let stays = site.workload("stays", []);
    assert_eq!(tables(&site.node), [""; 0]);
    site.change(both_keys(), &stays);
    let before = tables(&site.node);

    let (deleted, lost) = (site.workload("deleted", []), site.workload("lost", []));
    site.node.del(&site.network, &deleted).ok();
    site.node.assert_no_trace(&deleted, &deleted.both());
    site.node.lose(lost);
    site.node.gc();
    assert_eq!(tables(&site.node), before);
    assert_eq!(site.node.gc()["repaired"], json!([]));

    site.change(json!({"addressGuard": false, "egress": []}), &stays);
    assert!(!site.node.rules().contains("allocnet_guard"));
    assert!(!site.node.exists("/var/lib/allocnet/notes/guard.json"));
    assert_eq!(site.node.host().link(&stays.veth())["linkinfo"]["info_slave_data"]["group_fwd_mask"], "0");
}

#[test]
fn an_attachment_adds_no_rule() {
    let site = Site::with(Role::Native, both_keys());
    let rules = || site.node.sh("nft --stateless --terse list ruleset");
    let _first = site.workload("first", []);
    let with_one = rules();
    assert_has(&with_one, &["egress[1]"]);

    let _others = ["second", "third"].map(|name| site.workload(name, []));

    assert_eq!(rules(), with_one);
}

#[test]
fn a_change_is_one_transaction_for_all_workloads() {
    let mut site = Site::with(Role::DropIn, json!({"egress": [{"deny": "host", "ports": 81}]}));
    let workloads = ["a", "b", "c"].map(|name| site.workload(name, []));
    site.set(both_keys());
    let before = tables(&site.node);
    assert_has(&site.node.allocnet(&["gc", "--dry-run"]).success().stdout, &["addressGuard and egress"]);
    assert_eq!(tables(&site.node), before);

    let gc =
        wrapped(&["strace", "-f", "-o", "/run/trace", "-e", "sendto"], command(allocnet_bin()).arg("gc"));
    site.node.run(&mut { gc }).ok();

    assert_eq!(site.node.read("/run/trace").matches("NFNL_MSG_BATCH_BEGIN").count(), 1);
    workloads.iter().for_each(|workload| assert_in_force(&site, workload));
}

#[test]
fn the_settings_file_overrides_the_config_key_by_key() {
    let site = Site::with(Role::Native, both_keys());
    let (web, _server) = (site.workload("web", []), site.node.host().serve(80, "host"));
    site.node.write(SETTINGS, "[networks.nomad]\negress = []\n");
    site.node.gc();
    site.node.inside(&web).reaches(ip(GATEWAYS[0]), 80, "host");
    assert_has(&tables(&site.node).concat(), &["sources4", &web.veth()]);

    site.node.sh(&format!("rm {SETTINGS}"));
    site.node.gc();
    site.node.inside(&web).is_refused(HOST_V4, 80);
}

#[test]
fn a_bad_edit_never_lifts_the_rules() {
    let mut site = Site::with(Role::DropIn, both_keys());
    let web = site.workload("web", []);
    let whole = tables(&site.node);
    for edit in [
        "[networks.nomad",
        "[networks.nomad]\naddressGaurd = true",
        "[networks.nomad]\negress = [{deny = 'hots'}]",
    ] {
        site.node.write(SETTINGS, edit);
        site.node.check(&site.network, &web).ok();
        site.node.sh("nft flush ruleset");
        assert_has(&site.node.gc()["warnings"].to_string(), &["config.toml", "stay as they were"]);
        site.node.add(&site.network, &site.node.sandbox()).refused(7, &["config.toml"]);
        assert_eq!(tables(&site.node), whole, "{edit}");
    }
    site.node.sh(&format!("rm {SETTINGS}"));
    site.network = Network::nomad(Role::Native).subnets(&ROUTED_SUBNETS).named("native").with(both_keys());
    let native = site.workload("native", []);
    let whole = tables(&site.node);
    site.node.check(&site.network.clone().with(json!({"egress": [{"dney": "host"}]})), &native).ok();
    assert_eq!(tables(&site.node), whole);
}

#[test]
fn a_saved_ruleset_loads_back() {
    let rules = json!([
        {"allow": "192.0.2.1", "ports": "53,100-200"},
        {"allow": "2001:db8:1::1", "protocol": "icmp"},
        {"deny": "host", "ports": 80},
        {"deny": "network", "protocol": "sctp"},
        {"deny": "0.0.0.0/0", "protocol": "icmp"},
        {"allow": "any", "ports": "80"},
        {"deny": "::/0", "ports": 1},
    ]);
    let sources = [ROUTED_SUBNETS[0], ROUTED_SUBNETS[1], "198.51.100.7", "2001:db8:5::7", "::/0"];
    let mut site =
        Site::with(Role::Native, json!({"addressGuard": true, "guardAllow": sources, "egress": rules}));
    let (web, client) = (site.workload("web", []), site.workload("client", []));
    let whole = tables(&site.node);

    site.node.sh("nft list ruleset >/var/lib/saved; nft flush ruleset; nft -f /var/lib/saved");

    assert_eq!(tables(&site.node), whole);
    web.both().into_iter().for_each(|address| site.node.inside(&client).reaches(address, 80, "web"));
    assert_eq!(site.counter("dropped"), 0);
    assert_in_force(&site, &web);
    assert_eq!(site.node.gc()["repaired"], json!([]));

    // Loaded in the next boot, the tables name a veth that returns with another MAC.
    let Workload { sandbox, .. } = web;
    site.node.reboot();
    site.node.sh("nft -f /var/lib/saved");
    site.node.create(&sandbox);
    site.set(json!({"addressGuard": false, "guardAllow": [], "egress": []}));
    let (web, _server) =
        (site.node.attach(&site.network, "web", sandbox), site.node.host().serve(80, "host"));
    site.node.inside(&web).reaches(ip(GATEWAYS[0]), 80, "host");
}

#[test]
fn the_rules_outlive_the_state_folder_and_a_torn_record() {
    let site = Site::with(Role::Native, both_keys());
    let (web, other) = (site.workload("web", []), site.workload("other", []));
    let whole = tables(&site.node);

    site.node.sh(&format!("truncate -s 0 {RECORDS}/*{}*; nft flush chain inet allocnet_guard stamp", web.id));
    site.node.check(&site.network, &other).ok();
    assert_eq!(tables(&site.node), whole);
    site.node.sh("rm -r /var/lib/allocnet");
    site.node.gc();
    assert_eq!(tables(&site.node), whole);

    [web, other].iter().for_each(|workload| site.node.del(&site.network, workload).ok());
    site.node.gc();
    assert_eq!(tables(&site.node), [""; 0]);
}

#[test]
fn a_change_of_the_keys_does_not_cut_off_a_workload_whose_record_cannot_be_read() {
    let (egress, other) = (json!([{"deny": "host", "ports": 80}]), json!({"addressGuard": true}));
    for changed in [json!({"nomad": {"addressGuard": true, "egress": egress}}), json!({"other": other})] {
        let site = Site::with(Role::DropIn, json!({"egress": egress}));
        let (node, web) = (&site.node, site.workload("web", []));
        node.sh(&format!(r#"sed -i 's/"format":1/"format":2/' {RECORDS}/*"#));
        assert_eq!(node.lease(&web)["state"], "unknown");

        node.write(SETTINGS, toml::to_string(&json!({"networks": changed})).unwrap());
        node.gc();

        web.both().into_iter().for_each(|address| node.host().reaches(address, 80, "web"));
        let _server = node.host().serve(80, "host");
        let is_denied = node.inside(&web).try_tcp(HOST_V4, 80, PATIENCE).is_err();
        assert_eq!(is_denied, changed.get("nomad").is_some());
    }
}

#[test]
fn the_previous_release_leaves_the_rules_alone() {
    let site = Site::with(Role::Native, both_keys());
    let (node, web, leaving) = (&site.node, site.workload("web", []), site.workload("leaving", []));
    let (whole, mut previous) = (tables(node), site.network.clone());
    node.stub_plugin(&mut previous, "allocnet", &format!("exec {}", previous_release().display()));

    node.check(&previous, &web).ok();
    node.run(command(previous_release()).arg("gc")).ok();
    assert_eq!(tables(node), whole);

    node.del(&previous, &leaving).ok();
    let newcomer = node.workload(&previous, "newcomer", []);
    node.gc();
    assert!(!tables(node).concat().contains(&leaving.id));
    [web, newcomer].iter().for_each(|workload| assert_in_force(&site, workload));
}

#[test]
fn the_reference_plugins_running_allocs_are_guarded_after_a_switch() {
    let mut site = Site::new(Role::Reference);
    let web = site.workload("web", []);
    site.change(both_keys(), &web);
    assert_in_force(&site, &web);
}

#[test]
fn a_dead_record_of_the_same_address_takes_no_workload_out_of_the_network() {
    for ids in BOTH_ORDERS {
        let site = Site::with(Role::DropIn, json!({"egress": [{"deny": "network"}]}));
        let (node, network) = (&site.node, &site.network);
        let (dead, user) = pass_on(node, network, &network.served_by(Role::Reference), ids);
        node.check(network, &user).ok();
        node.sh("nft flush ruleset");
        let client = site.workload("client", []);

        node.del(network, &dead).ok();

        node.host().reaches(user.ipv4(), 80, "user");
        node.inside(&client).is_refused(user.ipv4(), 80);
    }
}
