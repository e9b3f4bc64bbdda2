//! Tracked flows follow the mappings, and no sandbox address leaves the host.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use nix::libc::{IPPROTO_SCTP, IPPROTO_TCP};

use super::ports::sctp_init;
use crate::fixtures::*;

in_both_roles!(
    a_steady_udp_flow_follows_its_port,
    a_steady_udp_flow_follows_its_port_in_a_large_table,
    a_udp_session_outlives_a_repeated_add_and_a_repair,
    other_flows_are_spared,
    other_flows_are_spared_in_a_large_table,
    sctp_flows_to_other_ports_are_spared,
    invalid_packets_do_not_leave_unmasqueraded,
);

/// A table of this size is listed, where a small one gets filtered deletions.
const LARGE_TABLE: u32 = 12_000;

/// A sender in each family that keeps its source port.
struct SteadyFlow(UdpSocket);

impl SteadyFlow {
    const PORT: u16 = 5353;

    /// Sends while nobody holds the port, and waits until the host has seen it.
    fn send_in_vain(&self, node: &Node) {
        for host in [HOST_V4, HOST_V6] {
            self.0.send_to(b"?", (host, Self::PORT)).unwrap();
            wait_until("the flow is tracked", || {
                mentions(&node.sh("conntrack -L -p udp --dport 5353"), host)
            });
        }
    }

    /// One datagram in each family has to do.
    #[track_caller]
    fn assert_reaches(&self, name: &str) {
        self.0.set_read_timeout(Some(PATIENCE / 3)).unwrap();
        for host in [HOST_V4, HOST_V6] {
            self.0.send_to(b"?", (host, Self::PORT)).unwrap();
            let mut bytes = [0; 128];
            let (length, _) = receive(&self.0, &mut bytes).expect(name);
            assert_eq!(Answer::parse(&bytes[..length]).unwrap().name, name);
        }
    }
}

fn a_steady_udp_flow_follows_its_port(role: Role) {
    steady_flow(role, 0);
}

fn a_steady_udp_flow_follows_its_port_in_a_large_table(role: Role) {
    steady_flow(role, LARGE_TABLE);
}

fn steady_flow(role: Role, other_flows: u32) {
    let (node, network) = dual_stack_node(role);
    let _turns_tracking_on = node.workload(&network, "other", [tcp(8080, 80)]);
    node.track_flows(other_flows);
    let flow = SteadyFlow(node.outside().udp_socket());
    let start = |name| node.workload(&network, name, [udp(SteadyFlow::PORT, 80)]);
    flow.send_in_vain(&node);

    let first = start("after traffic began");
    flow.assert_reaches("after traffic began");

    node.del(&network, &first).ok();
    flow.send_in_vain(&node);
    let _second = start("after a DEL");
    flow.assert_reaches("after a DEL");

    let third = start("after a skipped DEL");
    flow.assert_reaches("after a skipped DEL");

    let _task = node.start_task(&third);
    let fourth = start("after a redeploy");
    flow.assert_reaches("after a skipped DEL");
    node.del(&network, &third).ok();
    flow.assert_reaches("after a redeploy");

    node.lose(fourth);
    node.gc();
    flow.assert_reaches("after a DEL");
}

/// A client has spoken through port 5353 in each family, and the server speaks next.
struct Sessions {
    client: UdpSocket,
    server: UdpSocket,
    peers: [SocketAddr; 2],
}

impl Sessions {
    fn open(node: &Node, sandbox: &Sandbox) -> Self {
        let server = node.inside(sandbox).enter(|| UdpSocket::bind("[::]:53")).unwrap();
        let client = node.outside().udp_socket();
        for socket in [&server, &client] {
            socket.set_read_timeout(Some(PATIENCE / 3)).unwrap();
        }
        // An unanswered flow would run out on a slow machine.
        node.write("/proc/sys/net/netfilter/nf_conntrack_udp_timeout", "600");
        let peers = [HOST_V4, HOST_V6].map(|host| {
            client.send_to(b"?", (host, 5353)).unwrap();
            receive(&server, &mut [0; 8]).unwrap().1
        });
        Self { client, server, peers }
    }

    /// Without its entry, the server's datagram would leave from another port.
    #[track_caller]
    fn assert_go_on(&self, after: &str) {
        for (peer, host) in self.peers.iter().zip([HOST_V4, HOST_V6]) {
            self.server.send_to(b"!", peer).unwrap();
            let (_, from) = receive(&self.client, &mut [0; 8]).expect(after);
            assert_eq!((from.ip().to_canonical(), from.port()), (host, 5353), "{after}");
        }
    }
}

fn a_udp_session_outlives_a_repeated_add_and_a_repair(role: Role) {
    let (node, network) = dual_stack_node(role);
    let web = node.workload(&network, "web", [udp(5353, 53)]);
    let sessions = Sessions::open(&node, &web);
    let lose_the_mappings =
        || node.sh("nft 'flush map inet allocnet any_ports4; flush map inet allocnet any_ports6'");

    node.add(&network, &web).ok();
    sessions.assert_go_on("a repeated ADD");

    lose_the_mappings();
    node.check(&network, &web).ok();
    sessions.assert_go_on("a repair by CHECK");

    lose_the_mappings();
    node.gc();
    sessions.assert_go_on("a repair by gc");

    node.sh("nft flush chain inet allocnet stamp");
    node.workload(&network, "other", [udp(5354, 80)]);
    sessions.assert_go_on("a rebuild by another ADD");
}

#[test]
fn a_udp_session_outlives_adoption() {
    for verb in [Node::check, Node::add] {
        let (node, reference) = dual_stack_node(Role::Reference);
        let web = node.workload(&reference, "web", [udp(5353, 53)]);
        let sessions = Sessions::open(&node, &web);

        verb(&node, &reference.served_by(Role::DropIn), &web).ok();

        assert_has(&node.sh("nft list table inet allocnet"), &["5353"]);
        sessions.assert_go_on("adoption");
    }
}

fn sctp_flows_to_other_ports_are_spared(role: Role) {
    let (node, network) = nomad_node(role);
    let _other = node.workload(&network, "other", [mapping("sctp", 5000, 80)]);
    node.write("/proc/sys/net/netfilter/nf_conntrack_sctp_timeout_closed", "600");
    let sender = node.outside().raw_socket(HOST_V4, IPPROTO_SCTP);
    let is_tracked = |port: u16| {
        let flows = node.sh("conntrack -L -p sctp");
        flows.contains(&format!("dst={HOST_V4} sport=5000 dport={port} "))
    };
    // A kernel with SCTP would end the flow to the unmapped port with its answer.
    node.sh("nft 'table ip mute { chain out { type filter hook output priority -400; ip protocol sctp drop; }; }'");
    for port in [5000, 6000] {
        sender.send_to(&sctp_init(port), (HOST_V4, 0)).unwrap();
        wait_until("the flow is tracked", || is_tracked(port));
    }

    let web = node.workload(&network, "web", [mapping("sctp", 6000, 80)]);
    assert_eq!([5000, 6000].map(is_tracked), [true, false], "after ADD");
    node.del(&network, &web).ok();
    assert!(is_tracked(5000), "after DEL");
}

fn other_flows_are_spared(role: Role) {
    spare_other_flows(role, 0);
}

fn other_flows_are_spared_in_a_large_table(role: Role) {
    spare_other_flows(role, LARGE_TABLE);
}

fn spare_other_flows(role: Role, more_flows: u32) {
    let (node, network) = dual_stack_node(role);
    let _peer = node.outside().serve(5353, "peer");
    let other = node.workload(&network, "other", [udp(5354, 80), on(SECOND_HOST_V4, udp(5355, 80))]);
    for timeout in ["udp_timeout", "udp_timeout_stream"] {
        node.write(&format!("/proc/sys/net/netfilter/nf_conntrack_{timeout}"), "600");
    }
    // A mark is lost with its entry. A rule sets it, since `conntrack -U` of version 1.4.7 fails now and then.
    node.sh("nft 'table inet marker { chain post { type filter hook postrouting priority 0; \
             meta l4proto udp ct mark set 7; }; }'");
    node.outside().udp(HOST_V4, 5354);
    node.outside().udp(SECOND_HOST_V4, 5355);
    for outside in [OUTSIDE_V4, OUTSIDE_V6] {
        node.inside(&other).udp(outside, 5353);
        node.host().udp(outside, 5353);
    }
    node.sh("nft delete table inet marker");
    let marked = || node.sh("conntrack -L -p udp --mark 7").lines().count();
    assert_eq!(marked(), 6);
    node.track_flows(more_flows);

    let web = node.workload(&network, "web", [udp(5353, 80), on(HOST_V4, udp(5355, 80))]);
    assert_eq!(marked(), 6, "after ADD");
    node.del(&network, &web).ok();
    assert_eq!(marked(), 6, "after DEL");
}

/// How many packets arrive outside with a sandbox's source address, after it sends a TCP reset
/// that belongs to no flow. Conntrack calls that invalid, so NAT passes it by.
fn leaked_packets(role: Role, outside: IpAddr, source: &str) -> u64 {
    let node = Node::boot();
    let network = Network::nomad(role).subnets(&[source]);
    let _peer = node.outside().serve(80, "peer");
    let family = if outside.is_ipv4() { "ip" } else { "ip6" };
    node.outside().count_packets(&format!("{family} saddr {source}"));
    let web = node.workload(&network, "web", []);
    node.inside(&web).tcp(outside, 80);

    let reset = [0x30, 0x39, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x04, 0, 0, 0, 0, 0, 0];
    let socket = node.inside(&web).raw_socket(outside, IPPROTO_TCP);
    socket.send_to(&reset, (outside, 0)).unwrap();

    node.inside(&web).tcp(outside, 80);
    node.outside().packets_counted()
}

fn invalid_packets_do_not_leave_unmasqueraded(role: Role) {
    assert_eq!(leaked_packets(role, OUTSIDE_V4, SUBNET_V4), 0);
    assert_eq!(leaked_packets(role, OUTSIDE_V6, SUBNET_V6), 0);
}

#[test]
fn the_reference_plugins_let_invalid_packets_out() {
    assert_eq!(leaked_packets(Role::Reference, OUTSIDE_V4, SUBNET_V4), 1);
}
