//! doctor against answers that a real Nomad cannot be made to give. The rest is in tests/e2e.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Mutex;
use std::thread;

use crate::fixtures::*;

/// Answers on the node's own loopback until the tests end. Returns the variable that leads to it.
fn mock_nomad(
    node: &Node,
    answer: impl Fn(&str) -> (u16, Value) + Send + 'static,
) -> [(&'static str, String); 1] {
    let listener = node.enter(|| TcpListener::bind((LOCALHOST, 0))).unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = answer(request[0].split(' ').nth(1).unwrap());
            let _ = write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}");
        }
    });
    [("NOMAD_ADDR", address)]
}

/// A client on the host `host` that has these allocs.
fn client(host: &str, allocs: Value) -> impl Fn(&str) -> (u16, Value) + Send + 'static {
    let node = json!({
        "Attributes": {"unique.hostname": host.trim()},
        "NodeResources": {"NodeNetworks": [{"Addresses": [{"Alias": "default", "Address": HOST_V4}]}]},
    });
    move |path| match path {
        "/v1/agent/self" => (200, json!({"stats": {"client": {"node_id": "n1"}}})),
        "/v1/node/n1" => (200, node.clone()),
        "/v1/node/n1/allocations" => (200, allocs.clone()),
        _ => (500, json!("Unknown allocation")),
    }
}

fn own_name(node: &Node) -> String {
    node.read("/proc/sys/kernel/hostname")
}

fn alloc(id: &str, status: &str, port: Value) -> Value {
    let mut held = json!({"Label": "http", "Value": 8080, "HostIP": HOST_V4});
    held.as_object_mut().unwrap().extend(port.as_object().unwrap().clone());
    json!({
        "ID": id, "JobID": "web\u{1b}[2J", "ClientStatus": status, "DesiredStatus": "run",
        "AllocatedResources": {"Shared": {"Networks": [{"Mode": "host"}], "Ports": [held]}},
    })
}

#[test]
fn two_allocs_on_one_port_are_named_but_not_an_ended_or_a_sharing_one() {
    let node = Node::boot();
    let mut allocs = vec![
        alloc("first", "running", json!({})),
        alloc("ended", "complete", json!({})),
        alloc("sharing", "running", json!({"IgnoreCollision": true})),
        alloc("beside", "running", json!({"Value": 8081})),
    ];
    let env = mock_nomad(&node, client(&own_name(&node), json!(allocs)));
    node.doctor_with(&[], &env).expect("ports-held-twice", "ok", &[]).silent();

    let mut older = alloc("second", "pending", json!({}));
    let network = json!({"IP": HOST_V4, "ReservedPorts": [{"Label": "http", "Value": 8080}]});
    older["AllocatedResources"] = json!({"Tasks": {"web": {"Networks": [network]}}});
    allocs.push(older);
    let env = mock_nomad(&node, client(&own_name(&node), json!(allocs)));

    let words = ["alloc first", "alloc second", "8080", "max-plan-attempts", r"web\u{1b}[2J"];
    node.doctor_with(&[], &env).problem("ports-held-twice", &words);
}

#[test]
fn a_call_at_work_does_not_hide_what_nomad_has_booked() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.job(&network, "web", 8080);
    let allocs = json!([alloc(&web.id, "running", json!({"HostIP": "10.1.1.1"}))]);
    let env = mock_nomad(&node, client(&own_name(&node), allocs));
    let call = node.stuck_call(&network, "ADD", &web);

    node.doctor_with(&[], &env).problem("host-networks", &[&web.id, "10.1.1.1"]);

    call.finish();
}

#[test]
fn a_call_that_ends_during_the_first_look_hides_nothing() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", [on(SECOND_HOST_V4, tcp(8080, 80))]);
    let answer = client(&own_name(&node), json!([alloc(&web.id, "running", json!({}))]));
    // Nomad is asked after the leases are read.
    let call = Mutex::new(Some(node.stuck_call(&network, "ADD", &web)));
    let env = mock_nomad(&node, move |path| {
        call.lock().unwrap().take().into_iter().for_each(|call| call.finish());
        answer(path)
    });

    node.doctor_with(&[], &env).problem("port-addresses", &[&web.id, &SECOND_HOST_V4.to_string()]);
}

#[test]
fn an_alloc_that_the_token_cannot_see_is_not_called_disowned() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    let env = mock_nomad(&node, client(&own_name(&node), json!([])));

    node.doctor_with(&[], &env).warning("disowned-sandboxes", &[&web.id, "read-job"]);
}

#[test]
fn another_nodes_allocs_are_not_held_against_this_one() {
    let node = Node::boot();
    let allocs = json!([alloc("far", "running", json!({"HostIP": "10.1.1.1"}))]);
    let env = mock_nomad(&node, client("far-away", allocs));

    node.doctor_with(&[], &env).expect("host-networks", "skipped", &["far-away", "--node-id"]).silent();

    node.doctor_with(&["--node-id", "n1"], &env).problem("host-networks", &["10.1.1.1"]);
}

#[test]
fn a_refusal_or_nonsense_from_nomad_skips_its_checks_and_says_why() {
    let node = Node::boot();
    for (status, word) in [(403, "check the token"), (500, "answered 500"), (200, "is no client")] {
        let env = mock_nomad(&node, move |_| (status, json!("no")));

        let diagnosis = node.doctor_with(&[], &env);

        diagnosis.expect("alloc-without-lease", "skipped", &[word]).expect("mtu", "ok", &[]).silent();
    }
}
