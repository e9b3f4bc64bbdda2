//! Only positive evidence frees something, and no note on disk hands out an address that is in use.

use crate::fixtures::*;
use std::net::IpAddr;

in_both_roles!(
    a_hint_gives_no_address_that_a_sandbox_has,
    a_record_gives_no_address_that_has_passed_on_while_its_veth_was_gone,
    a_record_that_is_rebuilt_off_its_bridge_invents_none,
);

/// Attaches a sandbox at `address` with the reference plugins, and then wipes every note of that.
fn unrecorded_user_of(node: &Node, address: IpAddr) -> Workload {
    let sandbox = node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={address}"));
    let user = node.attach(&Network::nomad(Role::Reference), "user", sandbox);
    node.sh(&format!("rm -r {CLAIMS} /var/lib/cni/results/*{}*", user.id));
    user
}

fn a_hint_gives_no_address_that_a_sandbox_has(role: Role) {
    let (mut node, network) = nomad_node(role);
    let web = node.sandbox();
    let hinted = node.add(&network, &web).ipv4();
    node.reboot();
    node.gc();
    let _user = unrecorded_user_of(&node, hinted);

    node.create(&web);
    let web = node.attach(&network, "web", web);

    assert_ne!(web.ipv4(), hinted);
    assert_eq!(node.host().tcp(hinted, 80).name, "user");
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
}

fn a_record_gives_no_address_that_has_passed_on_while_its_veth_was_gone(role: Role) {
    let (node, network) = nomad_node(role);
    let web = node.workload(&network, "web", []);
    node.sh(&format!("ip link delete {}; rm -r {CLAIMS}", web.veth()));
    let _user = unrecorded_user_of(&node, web.ipv4());

    node.add(&network, &web).refused(100, &["another container"]);

    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "user");
}

fn a_record_that_is_rebuilt_off_its_bridge_invents_none(role: Role) {
    let (node, network) = nomad_node(role);
    let network = network.subnets(&["10.9.0.0/30"]);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    let veth = web.veth();
    node.sh(&format!("ip link set {veth} nomaster; rm -r /var/lib/allocnet"));
    node.gc();
    node.sh(&format!("ip link set {veth} master nomad; rm -r {CLAIMS}"));

    node.gc();

    assert_eq!(node.host().link(&veth)["master"], "nomad");
    assert_eq!(node.host().ip("link show type bridge").len(), 1);
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    node.add(&network, &node.sandbox()).refused(100, &[]);
    node.del(&network, &web).ok();
    node.assert_no_trace(&web, &[web.ipv4()]);
}

#[test]
fn an_address_that_the_reference_gave_out_twice_stays_reserved_after_one_del() {
    for is_indexed_before_repair in [false, true] {
        let (node, network) = nomad_node(Role::Native);
        let web = node.workload(&network, "web", []);
        node.sh(&format!("rm -r {CLAIMS}"));
        let _user = unrecorded_user_of(&node, web.ipv4());
        if !is_indexed_before_repair {
            node.gc();
        }
        node.add(&network, &node.sandbox().with_args("IgnoreUnknown=1;IP=172.26.64.9")).ok();
        node.gc();

        node.del(&network, &web).ok();

        let requesting = node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={}", web.ipv4()));
        node.add(&network, &requesting).refused(100, &[]);
        assert_eq!(node.host().tcp(web.ipv4(), 80).name, "user");
    }
}

#[test]
fn the_del_of_an_unrecorded_second_user_leaves_the_address_reserved() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    let request = format!("IgnoreUnknown=1;IP={}", web.ipv4());
    node.sh(&format!("rm -r {CLAIMS}"));
    let second = Sandbox::named("second").with_path("/run/netns/elsewhere").with_args(&request);
    node.create(&second);
    node.add(&Network::nomad(Role::Reference), &second).ok();
    node.sh("rm /var/lib/cni/results/*second*");
    node.add(&network, &node.sandbox().with_args("IgnoreUnknown=1;IP=172.26.64.9")).ok();

    node.del(&network, &second).ok();

    node.add(&network, &node.sandbox().with_args(&request)).refused(100, &[]);
}

#[test]
fn an_add_that_cannot_see_the_task_leaves_it_its_address() {
    let (node, network) = (Node::boot(), macvlan_network());
    let web = node.workload(&network, "web", []);
    let _task = node.start_task(&web);
    let next = web.sandbox.clone().with_path("/run/netns/next");
    node.create(&next);

    let macvlan = node.plugin_command(&network, "macvlan", "ADD", &next);
    let add = node.spawn(&mut wrapped(&["unshare", "--pid", "--fork", "--mount-proc"], &macvlan));
    let added = add.feed(first_stdin(&network, &next).to_string().as_bytes()).finish();

    added.refused(102, &["PID namespace", "release --force"]);
    assert_eq!(node.outside().tcp(web.ipv4(), 80).name, "web");
}

#[test]
fn a_torn_record_without_a_veth_still_protects_its_task_and_its_claim() {
    let (node, network) = (Node::boot(), macvlan_network());
    let web = node.workload(&network, "web", []);
    let _task = node.start_task(&web);
    let next = web.sandbox.clone().with_path("/run/netns/next");
    node.create(&next);
    node.sh(&format!("truncate -s 0 {RECORDS}/*; rm -r {CLAIMS}"));

    node.gc();

    assert_eq!(node.claims(), [web.ipv4()]);
    node.add(&network, &next).refused(102, &["still runs"]);
    assert_eq!(node.outside().tcp(web.ipv4(), 80).name, "web");
}

#[test]
fn a_task_that_keeps_changing_its_pid_is_not_cut_off() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    // So many processes make a scan of /proc outlast each of the task's lives.
    node.sh("perl -e 'fork or sleep, exit for 1..1000' >/dev/null 2>&1");
    let relay = "(fork and exit), select undef, undef, undef, 0.002 until -e q(/run/stop)";
    node.inside(&web).sh(&format!("perl -e '{relay}' >/dev/null 2>&1"));
    node.unlink(&web);
    node.create(&web);

    let adds: Vec<Outcome> = (0..3).map(|_| node.add(&network, &web)).collect();
    node.write("/run/stop", "");

    adds.iter().for_each(|add| add.refused(102, &[&web.id]));
    assert_eq!(node.host().tcp(web.ipv4(), 80).name, "web");
}

#[test]
fn a_rule_stays_while_the_cache_names_its_sandbox() {
    let node = Node::boot();
    let network = Network::nomad(Role::Reference).with(json!({"ipMasq": false}));
    let web = Sandbox::named(&alloc_id()).with_path("/run/netns/elsewhere");
    node.create(&web);
    let (id, address) = (&web.id, node.add(&network, &web).ipv4());
    let rule = format!("tcp dport 8080 dnat to {address}:80 comment \"{id}\"");
    node.sh(&format!("nft 'table ip cni_hostport {{ chain hostports {{ {rule}; }}; }}'; rm -r {CLAIMS}"));
    node.inside(&web).sh("ip address flush dev eth0");

    node.gc();
    assert_has(&node.rules(), &[id]);

    node.destroy(&web);
    node.gc();
    node.assert_no_trace(&web, &[address]);
}

#[test]
fn a_record_that_cannot_be_read_is_named_and_frees_nothing() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    let record = format!("{RECORDS}/nomad:{}:eth0.json", web.id);
    node.sh(&format!("rm {record}; mkdir {record}"));

    node.add(&network, &web).refused(5, &[&record, "move it away"]);
    let _ = node.allocnet(&["gc"]);

    assert_eq!(node.lease(&web)["state"], "unknown");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}
