//! Host ports under Nomad: refusals that reach the operator, and ports that pass from alloc to alloc.

use serde_json::json;

use crate::lab::{Job, Lab, Nomad, Setup, example_network};
use crate::support::{HOST_V4, PATIENCE, Role, command, wait_until};

fn start(nomad: Nomad, role: Role) -> Lab {
    Lab::start(Setup::new(nomad, role).with_network(example_network("apps")))
}

/// What `nomad alloc status` says about a job whose network cannot be set up.
fn refusal_of(lab: &Lab, job: &Job) -> String {
    lab.submit(job);
    let reason = lab.wait_for("an alloc to fail", || {
        let allocs = lab.allocs(job);
        let mut allocs = allocs.iter();
        allocs.find_map(|alloc| alloc.event_with("failed to configure network"))
    });
    lab.stop_job(job);
    reason
}

#[track_caller]
fn assert_names(reason: &str, words: &[&str]) {
    for word in words {
        assert!(reason.contains(word), "{word:?} is not in {reason:?}");
    }
}

#[test]
fn alloc_events_name_the_host_process_on_the_port() {
    let lab = start(Nomad::Current, Role::Native);
    lab.node.write("/run/www/index.html", "the host's own");
    let args = ["httpd", "-f", "-p", "8080", "-h", "/run/www"];
    let daemon = lab.node.spawn(command("busybox").args(args));
    wait_until("the host's daemon answers", || lab.page(8080).is_ok());

    let reason = refusal_of(&lab, &Job::web("web", "cni/apps", 8080));

    let pid = format!("PID {}", daemon.pid());
    assert_names(&reason, &["tcp", "8080", "busybox", &pid]);
    let page = lab.page_at(HOST_V4, 8080, PATIENCE);
    assert_eq!(page.unwrap(), "the host's own");
}

#[test]
fn alloc_events_name_the_reserved_list_in_bridge_mode() {
    let lab = start(Nomad::Old, Role::DropIn);
    let settings = "[networks.nomad]\nreservedPorts = \"22, 8000-8080\"\n";
    lab.node.write("/etc/allocnet/config.toml", settings);

    let reason = refusal_of(&lab, &Job::web("refused", "bridge", 8080));

    assert_names(&reason, &["8080", "reservedPorts"]);
    let neighbour = lab.deploy(&Job::web("neighbour", "bridge", 8081));
    lab.wait_until(
        "the neighbour's lease to be the only one",
        || matches!(&lab.node.leases()[..], [lease] if lease["id"] == neighbour.id),
    );
}

fn next_alloc_answers_after_a_skipped_del(mut lab: Lab, mode: &str) {
    let mut job = Job::web("old", mode, 8080);
    job.group()["Tasks"][0]["ShutdownDelay"] = json!(20_000_000_000_u64);
    let old = lab.deploy(&job);

    lab.stop_without_del(&job, &old);
    let leases = lab.node.leases();
    assert_eq!(leases[0]["id"], old.id, "Nomad sent DEL after all");
    assert_eq!(leases[0]["ports"][0]["state"], "holding");

    let next = lab.deploy(&Job::web("next", mode, 8080));
    assert_ne!(lab.address_of(&next), lab.address_of(&old));
}

#[test]
fn next_alloc_answers_after_a_skipped_del_on_a_cni_network() {
    next_alloc_answers_after_a_skipped_del(start(Nomad::Current, Role::Native), "cni/apps");
}

#[test]
fn next_alloc_answers_after_a_skipped_del_in_bridge_mode() {
    next_alloc_answers_after_a_skipped_del(start(Nomad::Old, Role::DropIn), "bridge");
}

#[test]
fn redeploy_on_a_static_port_hands_it_to_the_replacement() {
    let lab = start(Nomad::Current, Role::DropIn);
    let mut job = Job::web("web", "bridge", 8080);
    job.group()["Tasks"][0]["ShutdownDelay"] = json!(3_000_000_000_u64);
    let old = lab.deploy(&job);

    job.group()["Tasks"][0]["Env"] = json!({"VERSION": "2"});
    lab.submit(&job);
    lab.wait_for_status(&old, "complete");

    let new = lab.serving_alloc(&job);
    assert_ne!(new.id, old.id);
    let allocs = lab.allocs(&job);
    assert_eq!(allocs.len(), 2, "no alloc failed on the way: {allocs:#?}");
}
