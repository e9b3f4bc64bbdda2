//! How the daemon talks to Nomad.

use std::time::Instant;

use crate::fixtures::*;

const TOKEN: &str = "5ecre7-0000-t0ken";

#[test]
fn a_healthy_node_costs_one_list_now_and_then() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let allocs = [(); 3].map(|()| node.running_alloc());
    allocs.iter().for_each(|(alloc, _)| nomad.says(&alloc.id, "running"));
    nomad.lists(&allocs.each_ref().map(|(alloc, _)| alloc.id.as_str()));

    let started = Instant::now();
    let daemon = Daemon::start(&node, BRISK);
    nomad.wait_for_requests("/allocations?stale", 2);

    let (lists, requests) = (nomad.count(NODE_ID), nomad.requests());
    assert!(lists as f64 <= 1.0 + started.elapsed().as_secs_f64() / 2.4);
    let others = requests.iter().filter(|request| !request.target.contains(NODE_ID));
    assert_eq!(others.count(), 1, "one alloc tells the node's ID: {requests:#?}");
    assert!(!daemon.log().contains("warning"));
}

#[test]
fn a_frozen_nomad_costs_a_pass_one_time_limit() {
    let node = Node::boot();
    let nomad = Mock::on_socket(&node, "/run/api.sock");
    let allocs = [(); 3].map(|()| node.idle_alloc());
    allocs.iter().for_each(|alloc| nomad.says(&alloc.id, "complete"));
    nomad.freeze_from(1);

    let log = node
        .run(daemon_command("--once --grace 0s").env("NOMAD_ADDR", "unix:///run/api.sock"))
        .success()
        .stderr;

    assert_eq!(nomad.requests().len(), 1);
    assert_eq!(log.matches("timeout").count(), 3, "{log}");
    node.assert_attached(&allocs);
}

#[test]
fn errors_back_off_and_do_not_starve_other_allocs() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let failing = node.sandbox_named("00000000-0000-0000-0000-000000000000");
    node.add(&network(), &failing).ok();
    nomad.reply_for(&failing.id, Reply::text(500, "No path to region"));
    let dead = node.idle_alloc();
    nomad.says(&dead.id, "complete");

    let started = Instant::now();
    let daemon = Daemon::start(&node, "--interval 1ms --grace 100ms");
    daemon.wait_for("freed", &dead.id);
    nomad.wait_for_requests(&failing.id, 5);

    // The shortest waits are 125, 250, 500 and 1000 ms.
    assert!(started.elapsed().as_millis() >= 1875);
    assert_eq!(daemon.events("unknown").len(), 1, "a lasting state is logged once");
    wait_for_metric(&node, "api_errors_total{api=\"nomad\",kind=\"status\"}", 5.0);
}

#[test]
fn the_variables_of_the_cli_shape_the_request() {
    let node = Node::boot();
    let nomad = Mock::on_socket(&node, "/run/api.sock");
    let (plain, labelled) =
        (node.idle_alloc(), node.sandbox().with_args("IgnoreUnknown=true;NOMAD_REGION=a&b c"));
    node.add(&network(), &labelled).ok();

    let variables = [
        ("NOMAD_ADDR", "unix:///run/api.sock"),
        ("NOMAD_TOKEN", TOKEN),
        ("NOMAD_REGION", "west"),
        ("NOMAD_HTTP_AUTH", "user:pass"),
    ];
    node.run(daemon_command("--once").envs(variables)).ok();

    assert_eq!(nomad.count(&format!("/v1/allocation/{}?region=west", plain.id)), 1);
    assert_eq!(nomad.count(&format!("/v1/allocation/{}?region=a%26b%20c", labelled.id)), 1);
    let headers = &nomad.requests()[0].headers;
    assert_eq!(headers["x-nomad-token"], TOKEN);
    assert_eq!(headers["authorization"], "Basic dXNlcjpwYXNz");
}

#[test]
fn a_rotated_token_is_read_again_and_never_logged() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let alloc = node.idle_alloc();
    let id = alloc.id.clone();
    nomad.handle(&format!("/v1/allocation/{id}"), move |request| {
        match request.headers["x-nomad-token"].as_str() {
            "fresh" => Reply::alloc(&id, "complete"),
            other => Reply::text(403, &format!("the token {other} has expired")),
        }
    });
    node.write("/run/token", TOKEN);
    let daemon = Daemon::spawn(&node, daemon_command(BRISK).env("NOMAD_TOKEN_FILE", "/run/token"));
    daemon.wait_for("unknown", "has expired");
    wait_for_passes(&node, 1);
    assert!(!node.read("/var/lib/allocnet/notes/daemon.json").contains(TOKEN));

    node.write("/run/token", "\u{feff}fresh\r\n");

    daemon.wait_for("freed", &alloc.id);
    assert!(!daemon.log().contains(TOKEN));
}

#[test]
fn the_token_follows_no_redirect_and_no_proxy() {
    let node = Node::boot();
    let (nomad, elsewhere) = (Mock::nomad(&node), Mock::on_port(&node, 4700));
    let alloc = node.idle_alloc();
    nomad.reply_for(&alloc.id, Reply::with(307, "Location: http://127.0.0.1:4700/\r\n", ""));

    let variables = [("NOMAD_TOKEN", TOKEN), ("ALL_PROXY", "http://127.0.0.1:4700")];
    let log = node.run(daemon_command("--once").envs(variables)).success().stderr;

    assert!(log.contains("redirects are not followed"), "{log}");
    assert_eq!(elsewhere.requests().len(), 0);
}

#[test]
fn an_oversized_answer_is_refused() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let alloc = node.idle_alloc();
    nomad.reply_for(&alloc.id, Reply::text(200, &" ".repeat(33 << 20)));

    let log = node.once("--grace 0s");

    assert!(log.contains("over the limit of 32 MiB"), "{log}");
    node.assert_attached([&alloc]);
}
