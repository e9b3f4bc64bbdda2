//! Many calls, many mappings and many ports, and what a call may start.

use std::fs::File;

use crate::fixtures::*;

in_both_roles!(
    fifty_first_calls_at_once_all_succeed,
    thousands_of_mappings_work_and_leave,
    a_full_bridge_is_named_and_nothing_leaks,
    the_usual_path_starts_no_program,
);

fn fifty_first_calls_at_once_all_succeed(role: Role) {
    let (node, network) = dual_stack_node(role);
    let ports: Vec<u16> = (9000..9050).collect();
    let sandboxes: Vec<_> = ports.iter().map(|&port| node.sandbox().with_ports([tcp(port, 80)])).collect();

    let workloads = at_once(&sandboxes, |sandbox| node.attach(&network, &sandbox.id, sandbox.clone()));

    assert_eq!(node.claims().len(), 100);
    for (&port, workload) in ports.iter().zip(&workloads) {
        assert_eq!(node.outside().tcp(HOST_V4, port).name, workload.id);
    }
    let forwarding = node.sh("iptables -S");
    let mut rules: Vec<_> = forwarding.lines().collect();
    rules.sort_unstable();
    assert!(rules.is_sorted_by(|a, b| a < b), "a rule is there twice:\n{forwarding}");

    at_once(&sandboxes, |sandbox| node.del(&network, sandbox).ok());
    node.assert_empty();
}

fn thousands_of_mappings_work_and_leave(role: Role) {
    let (node, network) = dual_stack_node(role);
    let mappings = (20_000..25_000).flat_map(|port| [tcp(port, 80), udp(port, 80)]);
    let web = node.attach(&network, "web", node.sandbox().with_ports(mappings));
    let assert_answers = || {
        for (host, port) in [(HOST_V4, 20_000), (HOST_V6, 24_999)] {
            assert_eq!(node.outside().udp(host, port).name, "web");
        }
    };
    assert_answers();

    node.sh("nft flush ruleset");
    node.check(&network, &web).ok();
    assert_answers();

    node.del(&network, &web).ok();
    node.assert_no_trace(&web, &web.added.addresses());
}

fn a_full_bridge_is_named_and_nothing_leaks(role: Role) {
    let (node, network) = nomad_node(role);
    let first = node.workload(&network, "first", []);
    let pair =
        |n| format!("link add a{n} master nomad type veth peer name b{n}\nlink set b{n} master nomad\n");
    node.write("/run/ports", (0..511).map(pair).collect::<String>());
    node.sh("ip -batch /run/ports");
    let web = node.sandbox();

    node.add(&network, &web).refused(104, &["nomad", "1023"]);
    node.assert_no_trace(&web, &[]);
    assert_eq!(node.veths(), [first.veth()]);

    node.del(&network, &first).ok();
    node.add(&network, &web).ok();
}

fn the_usual_path_starts_no_program(role: Role) {
    let (node, mut network) = dual_stack_node(role);
    node.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
    let _sets_the_network_up = node.workload(&network, "first", [tcp(8081, 80)]);
    let xtables_lock = node.enter(|| File::create("/run/xtables.lock")).unwrap();
    xtables_lock.lock().unwrap();
    for plugin in network.plugins().to_vec() {
        let kind = text(&plugin["type"]);
        let real = node.allocnet_plugins().join(kind);
        let trace = format!("exec strace -f -A -o /run/trace -e trace=execve {}", real.display());
        node.stub_plugin(&mut network, kind, &trace);
    }

    let web = node.workload(&network, "web", [tcp(8080, 80), udp(8080, 80)]);
    node.check(&network, &web).ok();
    node.del(&network, &web).ok();

    let trace = node.read("/run/trace");
    assert_eq!(trace.matches("execve(").count(), 3 * network.plugins().len(), "{trace}");
    assert_eq!(
        node.sh("cat /proc/[0-9]*/comm | sort -u | grep -vx -e sh -e cat -e sort -e grep || true"),
        ""
    );
}

#[test]
fn a_lock_that_is_never_released_ends_in_a_refusal() {
    let (node, network) = nomad_node(Role::Native);
    let path = format!("{CLAIMS}/lock");
    node.write(&path, "");
    let lock = node.enter(|| File::open(&path)).unwrap();
    lock.lock().unwrap();

    node.add(&network, &node.sandbox()).refused(11, &[CLAIMS]);

    node.assert_empty();
}
