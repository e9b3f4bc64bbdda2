//! `allocnet leases`.

use crate::fixtures::*;
use crate::scenes::row;

#[test]
fn the_table_is_aligned_and_shows_job_group_ports_and_age() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    let _other = node.job(&network, "a-much-longer-name", 443);
    let older = |record: &mut Value| {
        record["created"] = json!(record["created"].as_u64().unwrap() - 26 * 3_600_000);
    };
    node.edit_record(&web, older);

    let table = node.says(&["leases"]);

    let (headings, line) = (row(&table, "Network"), row(&table, &web.id[..8]));
    for (heading, value) in [
        ("Job", "web "),
        ("Group", "servers "),
        ("Address", "172.26.64.2 "),
        ("Ports", "8080/tcp->80 "),
        ("Age", "1day2h "),
        ("State", "live "),
    ] {
        assert!(line[headings.find(heading).unwrap()..].starts_with(value), "{heading}:\n{table}");
    }
    assert!(!table.contains(&web.id));
    assert_has(&node.says(&["leases", "--verbose"]), &[&web.id]);
    let lease = node.lease(&web);
    assert_eq!([&lease["namespace"], &lease["job"], &lease["group"]], ["prod", "web", "servers"]);
    assert!(text(&lease["created"]).ends_with('Z'));
}

#[test]
fn a_waiting_alloc_shows_whom_it_waits_for() {
    let (node, network) = nomad_node(Role::Native);
    let old = node.job(&network, "old", 8080);
    let _task = node.start_task(&old);
    let new = node.job(&network, "new", 8080);

    let table = node.says(&["leases"]);

    assert_has(row(&table, &new.id[..8]), &[&format!("waiting for {}", &old.id[..8])]);
    assert!(!row(&table, " old ").contains("waiting"));
    assert_eq!(node.lease(&new)["ports"][0]["waiting_for"], old.id);
}

#[test]
fn filters_narrow_the_list_together() {
    let (node, network) = nomad_node(Role::Native);
    let apps = network.clone().named("apps").subnets(&["10.9.0.0/24"]);
    let web = node.job(&network, "web", 8080);
    let api = node.job(&apps, "api", 8081);
    let prefix = api.id[..13].to_uppercase();

    for (filter, expected) in [
        (&["--network", "apps"][..], &[&api][..]),
        (&["--job", "web"], &[&web]),
        (&["--address", "172.26.64.2"], &[&web]),
        (&["--address", "10.0.0.0/8"], &[&api]),
        (&["--port", "8081"], &[&api]),
        (&[&prefix], &[&api]),
        (&["--port", "80"], &[]),
        (&["--job", "web", "--network", "apps"], &[]),
    ] {
        let found = node.allocnet(&[&["leases", "--json"], filter].concat()).success().json();
        let expected: Vec<&str> = expected.iter().map(|workload| workload.id.as_str()).collect();
        assert_eq!(ids(&found), expected, "{filter:?}");
    }
    assert_eq!(node.says(&["leases", "--port", "80"]), "No leases match\n");
}

#[test]
fn many_ports_are_cut_short_unless_all_are_asked_for() {
    let (node, network) = dual_stack_node(Role::Native);
    let ports = (9000..9010).flat_map(|port| [tcp(port, 80), udp(port, 80)]);
    let _web = node.attach(&network, "web", node.sandbox().with_ports(ports));

    assert_has(&node.says(&["leases"]), &[" 9000->80,9001->80,", ",9005->80,+4 "]);
    assert_has(&node.says(&["leases", "--verbose"]), &[",9009->80 "]);
}
