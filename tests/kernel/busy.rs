//! A call's work follows its own attachment, and not what other programs own. Work is counted in
//! a trace of the system calls.

use crate::fixtures::*;

in_both_roles!(
    a_call_walks_a_large_conntrack_table_once_or_twice,
    calls_succeed_while_another_program_commits_transactions
);

/// Enough that one listing of the table costs less than a filtered deletion for each port.
const MANY_FLOWS: u32 = 20_000;

/// The network with each of its plugins under strace.
fn traced(node: &Node, network: &Network, calls: &str) -> Network {
    let mut traced = network.clone();
    for plugin in network.plugins() {
        let kind = text(&plugin["type"]);
        let real = node.allocnet_plugins().join(kind);
        let script =
            format!("exec strace -f -X raw -o /run/trace-{kind} -e trace={calls} {}", real.display());
        node.stub_plugin(&mut traced, kind, &script);
    }
    traced
}

/// Takes the traces of the last chain, one for each plugin.
fn traces(node: &Node) -> Vec<String> {
    let names = node.list("/run").into_iter().filter(|name| name.starts_with("trace-"));
    let traces = names.map(|name| node.read(&format!("/run/{name}"))).collect();
    node.sh("rm /run/trace-*");
    traces
}

/// Listings and deletions of conntrack entries. Where no single entry is deleted, each is a walk.
fn walks(trace: &str) -> usize {
    let (get, delete) = ("nlmsg_type=0x1<<8|0x1,", "nlmsg_type=0x1<<8|0x2,");
    trace.matches(get).count() + trace.matches(delete).count()
}

fn most_walks(node: &Node) -> usize {
    traces(node).iter().map(|trace| walks(trace)).max().unwrap()
}

fn a_call_walks_a_large_conntrack_table_once_or_twice(role: Role) {
    let (node, network) = nomad_node(role);
    let _turns_tracking_on = node.workload(&network, "first", [tcp(8081, 80)]);
    node.track_flows(MANY_FLOWS);
    let traced = traced(&node, &network, "sendto");
    let walks_of_chain = || traces(&node).iter().map(|trace| walks(trace)).sum::<usize>();

    node.workload(&traced, "stream", [tcp(8080, 80)]);
    assert_eq!(walks_of_chain(), 0, "ADD with no UDP port");
    let web = node.workload(&traced, "web", [udp(5353, 80), udp(5354, 80), udp(5355, 80)]);
    assert_eq!(walks_of_chain(), 1, "ADD");
    node.check(&traced, &web).ok();
    assert_eq!(walks_of_chain(), 0, "CHECK");
    node.del(&traced, &web).ok();
    assert!((1..=2).contains(&most_walks(&node)), "DEL");

    assert!(node.tracked_flows() >= MANY_FLOWS);
}

/// With so many mappings their sets are dumped, in several parts that a transaction can come between.
fn calls_succeed_while_another_program_commits_transactions(role: Role) {
    let (node, network) = nomad_node(role);
    node.beside_transactions(|| {
        let web = node.attach(
            &network,
            "web",
            node.sandbox().with_ports((10_000..11_500).map(|port| tcp(port, 80))),
        );
        node.check(&network, &web).ok();
        assert_eq!(node.outside().tcp(HOST_V4, 11_499).name, "web");
        node.del(&network, &web).ok();
        node.assert_no_trace(&web, &[web.ipv4()]);
    });
    assert!(!node.rules().contains("11499"));
}

/// Each broadcast costs time for every port of the bridge. A kernel that is slow to act on carrier
/// may let a second one through, so the best of a few ADDs counts.
#[test]
fn a_new_sandbox_is_announced_once_and_keeps_its_link_local_address() {
    let (node, network) = nomad_node(Role::Native);
    let _first = node.workload(&network, "first", []);
    node.sh("nft 'table bridge count { chain in { type filter hook prerouting priority 0; ether type arp counter; }; }'");
    let frames = || {
        let listing = node.sh("nft list table bridge count");
        listing
            .split_whitespace()
            .skip_while(|word| *word != "packets")
            .nth(1)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let announcements = [(); 4].map(|()| {
        let before = frames();
        let web = node.workload(&network, "web", []);
        assert_has(&node.sh(&format!("ip -n {} address show eth0", web.id)), &["inet6 fe80::"]);
        assert_has(&node.sh(&format!("ip link show {}", web.veth())), &["state UP mode DEFAULT"]);
        (frames() - before, web)
    });
    assert_eq!(announcements.iter().map(|(count, _)| *count).min(), Some(1));
}

#[test]
fn a_port_that_a_killed_add_left_dormant_is_woken() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    for verb in [Node::add, Node::check] {
        node.sh(&format!("ip link set {} mode dormant state dormant", web.veth()));
        assert_has(&node.sh("bridge link show"), &["state disabled"]);
        verb(&node, &network, &web).ok();
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    }
}

/// The trace of one of allocnet's commands, and what it printed as JSON.
fn trace_command(node: &Node, name: &str, calls: &str) -> (String, Value) {
    let mut strace = command("strace");
    strace.args(["-f", "-X", "raw", "-o", "/run/trace", "-e", &format!("trace={calls}")]);
    let output = node.run(strace.arg(allocnet_bin()).args([name, "--json"])).json();
    (node.read("/run/trace"), output)
}

#[test]
fn gc_of_many_dead_walks_a_large_conntrack_table_once() {
    let (node, network) = nomad_node(Role::Native);
    let bystander = node.workload(&network, "bystander", [udp(5000, 80)]);
    let workloads = [5001, 5002, 5003, 5004].map(|port| node.workload(&network, "dead", [udp(port, 80)]));
    node.track_flows(MANY_FLOWS);
    for port in 5000..=5004 {
        node.outside().udp(HOST_V4, port);
    }
    let dead = workloads.map(|workload| node.lose(workload));

    let (trace, report) = trace_command(&node, "gc", "sendto");

    assert_eq!(report["freed"].as_array().unwrap().len(), dead.len());
    // A deletion without a filter names one entry, which the kernel finds without a walk.
    assert_eq!(walks(&trace), 1 + dead.len(), "a listing, and the deletion of each one's flow");
    dead.iter().for_each(|(sandbox, addresses)| node.assert_no_trace(sandbox, addresses));
    assert!(mentions(&node.sh("conntrack -L --proto udp --dport 5000"), bystander.ipv4()));
    assert!(node.tracked_flows() >= MANY_FLOWS);
}

#[test]
fn proc_is_not_scanned_while_each_sandbox_has_the_task_that_gc_saw() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    let first = node.start_task(&web);
    let scans = |name| trace_command(&node, name, "openat").0.matches(r#""/proc", "#).count();
    let reason = || text(&node.lease(&web)["reason"]).to_owned();

    assert_eq!(scans("gc"), 1);
    assert_eq!(["gc", "leases", "status"].map(scans), [0; 3]);
    assert_eq!(scans("doctor"), 1, "only the search for tasks outside their sandbox");
    assert_has(&reason(), &[&format!("(PID {})", first.pid())]);

    let second = node.start_task(&web);
    drop(first);
    assert_has(&reason(), &[&format!("(PID {})", second.pid())]);
    // As after the PID has passed to a process of the host.
    let inode = inode(&node, &web).to_string();
    node.write("/var/lib/allocnet/notes/task-pids.json", json!({inode: 1}).to_string());
    drop(second);
    assert_eq!(reason(), "its sandbox exists");
}
