//! What the daemon frees on Nomad's word, and what it never does.

use std::os::unix::fs::symlink;
use std::time::Duration;

use crate::fixtures::*;

#[test]
fn an_alloc_that_is_over_is_freed_when_the_grace_period_ends() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let allocs = ["complete", "failed", "lost"].map(|status| {
        let alloc = node.idle_alloc();
        nomad.says(&alloc.id, status);
        alloc
    });
    let purged = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&network(), &purged).ok();
    nomad.reply_for(&purged.id, Reply::no_such_alloc());

    let daemon = Daemon::start(&node, "--interval 1h --grace 2s");

    for alloc in allocs.iter().chain([&purged]) {
        let freed = daemon.wait_for("freed", &alloc.id);
        assert_eq!(freed["cause"], "alloc_over");
        let started = time_of(&daemon.events("started")[0]);
        assert!(time_of(&freed) >= started + Duration::from_secs(2));
    }
    node.assert_attached([]);
    assert!(!node.sh("nft list ruleset").contains("8080"));
    wait_for_metric(&node, "frees_total{reason=\"alloc_over\"}", 4.0);
}

#[test]
fn the_end_of_the_last_process_is_noticed_between_passes() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let (alloc, task) = node.running_alloc();
    // Nomad hears of the end a little late.
    let (id, mut statuses) = (alloc.id.clone(), ["running"].into_iter());
    nomad.handle(&format!("/v1/allocation/{id}"), move |_| {
        Reply::alloc(&id, statuses.next().unwrap_or("complete"))
    });
    let daemon = Daemon::start(&node, "--interval 24h --grace 100ms");

    drop(task);

    daemon.wait_for("freed", &alloc.id);
    node.assert_attached([]);
}

#[test]
fn a_del_that_stopped_at_another_plugin_is_finished() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let chain = Network::nomad(Role::DropIn);
    let [kept_path, lost_path] = [(); 2].map(|()| node.sandbox());
    let mut broken = chain.clone().then(json!({"type": "broken"}));
    symlink("/bin/false", node.disk().join("broken")).unwrap();
    broken.plugin_folders.push(node.disk().into());
    for alloc in [&kept_path, &lost_path] {
        node.add(&chain, alloc).ok();
        assert!(!node.del(&broken, alloc).status.success());
        nomad.says(&alloc.id, "complete");
    }
    node.assert_attached([&kept_path, &lost_path]);
    node.destroy(&lost_path);

    let log = node.once("--grace 200ms");

    assert_eq!(events(&log, "freed").len(), 2, "{log}");
    node.assert_attached([]);
}

#[test]
fn local_proof_is_enough_without_nomad() {
    let node = Node::boot();
    let (gone, idle) = (node.idle_alloc(), node.idle_alloc());
    node.destroy(&gone);

    let log = node.once("--grace 0s");

    assert_eq!(events(&log, "freed")[0]["cause"], "sandbox_gone");
    assert_eq!(events(&log, "unknown")[0]["id"], idle.id);
    node.assert_attached([&idle]);
}

#[test]
fn an_alloc_that_is_starting_is_kept_though_nomad_shows_no_address() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let allocs = ["pending", "running", "unknown", "a status of the future"].map(|status| {
        let alloc = node.idle_alloc();
        nomad.says(&alloc.id, status);
        alloc
    });

    let _daemon = Daemon::start(&node, "--interval 50ms --grace 0s");

    allocs.iter().for_each(|alloc| nomad.wait_for_requests(&alloc.id, 4));
    node.assert_attached(&allocs);
}

#[test]
fn no_answer_but_nomads_own_word_on_that_alloc_frees_it() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let (idle, control) = (node.idle_alloc(), node.idle_alloc());
    nomad.says(&control.id, "running");
    let whole = Reply::alloc(&idle.id, "complete").0;
    let doubtful = [
        Reply::json(&json!([])),
        Reply::json(&json!({})),
        Reply::text(403, "Permission denied"),
        Reply::text(500, "No cluster leader"),
        Reply::hidden(),
        Reply::text(404, "<html>no route on this proxy</html>"),
        Reply::text(404, "alloc not found"),
        Reply::with(404, "X-Nomad-Index: 7\r\n", "resource not found"),
        Reply::alloc(&control.id, "complete"),
        Reply(whole[..whole.len() - 1].into()),
    ];
    for reply in doubtful {
        nomad.reply_for(&idle.id, reply.clone());
        let log = node.once("--grace 0s");
        assert!(events(&log, "unknown").iter().any(|line| line["id"] == idle.id), "{reply:?}: {log}");
        assert_eq!(events(&log, "freed"), [Value::Null; 0], "{reply:?}");
    }
    nomad.reply_for(&idle.id, Reply(whole));
    node.once("--grace 0s");
    node.assert_attached([&control]);
}

#[test]
fn a_process_keeps_its_lease_whatever_nomad_says_and_is_reported() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let [listed, lost, purged, hidden] = [(); 4].map(|()| node.running_alloc());
    nomad.says(&listed.0.id, "running");
    nomad.says(&lost.0.id, "lost");
    nomad.reply_for(&purged.0.id, Reply::no_such_alloc());
    nomad.reply_for(&hidden.0.id, Reply::hidden());

    for list in [&[][..], &[listed.0.id.as_str()]] {
        nomad.lists(list);
        let log = node.once("--grace 0s");
        let disowned = events(&log, "disowned");
        assert_eq!(disowned.len(), 2, "{log}");
        assert!(disowned.iter().all(|line| line["id"] == lost.0.id || line["id"] == purged.0.id));
        assert!(events(&log, "api_error")[0]["message"].as_str().unwrap().contains("read-job"), "{log}");
    }
    node.assert_attached([&listed.0, &lost.0, &purged.0, &hidden.0]);
}

#[test]
fn another_runtimes_container_is_not_nomads_business() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let (alloc, foreign) = (node.idle_alloc(), node.sandbox_named("podman-4f2a"));
    node.add(&network(), &foreign).ok();
    for sandbox in [&alloc, &foreign] {
        nomad.reply_for(&sandbox.id, Reply::no_such_alloc());
    }

    node.once("--grace 0s");
    node.assert_attached([&foreign]);
    assert_eq!(nomad.count(&foreign.id), 0);

    let network = network().version("1.1.0");
    let without_list = network.stdin_for(&network.plugins()[0], &foreign, None);
    node.call(&network, "GC", &foreign, &without_list).ok();
    node.assert_attached([&foreign]);
}

/// Runs `meanwhile` while Nomad holds back the answer that would settle the alloc's death. Returns
/// the daemon's log.
fn during_the_last_question(node: &Node, alloc: &Sandbox, meanwhile: impl FnOnce()) -> String {
    let nomad = Mock::nomad(node);
    nomad.says(&alloc.id, "complete");
    nomad.freeze_from(2);
    let daemon = node.spawn(&mut daemon_command("--once --grace 100ms"));
    nomad.wait_for_requests(&alloc.id, 2);
    meanwhile();
    nomad.thaw();
    daemon.finish().success().stderr
}

#[test]
fn an_alloc_added_while_nomad_answers_is_kept() {
    let node = Node::boot();
    let (dead, fresh) = (node.idle_alloc(), node.sandbox());
    let log = during_the_last_question(&node, &dead, || node.add(&network(), &fresh).ok());
    // On a busy machine the ADD can outlast the request.
    node.assert_attached([&fresh].into_iter().chain(log.contains("timeout").then_some(&dead)));
}

#[test]
fn an_alloc_attached_anew_while_nomad_answers_is_kept() {
    let node = Node::boot();
    let alloc = node.idle_alloc();
    during_the_last_question(&node, &alloc, || {
        node.del(&network(), &alloc).ok();
        node.add(&network(), &alloc).ok();
    });
    node.assert_attached([&alloc]);
}

#[test]
fn a_process_that_starts_while_nomad_answers_keeps_the_lease() {
    let node = Node::boot();
    let alloc = node.idle_alloc();
    let mut task = None;
    during_the_last_question(&node, &alloc, || task = Some(node.start_task(&alloc)));
    node.assert_attached([&alloc]);
}

#[test]
fn a_wavering_answer_never_outlasts_the_grace_period() {
    let node = Node::boot();
    let nomad = Mock::nomad(&node);
    let alloc = node.idle_alloc();
    let (id, mut statuses) = (alloc.id.clone(), ["lost", "running"].into_iter().cycle());
    nomad.handle(&format!("/v1/allocation/{id}"), move |_| Reply::alloc(&id, statuses.next().unwrap()));

    let _daemon = Daemon::start(&node, "--interval 50ms --grace 10ms");

    nomad.wait_for_requests(&alloc.id, 8);
    node.assert_attached([&alloc]);
}
