//! `allocnet install --drop-in` on a node whose jobs run on the reference plugins.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::lab::{Agent, Alloc, Job, Lab, Nomad, Setup};
use crate::support::{HOST_V4, Role, shell};

const VISITS: &str = "/run/visits";

/// Fetches both pages for ever, and notes each page or error on a line of its own.
fn visitor_script() -> String {
    format!(
        "while :; do
            curl --disable -sS --max-time 30 http://{HOST_V4}:8080/ http://{HOST_V4}:8081/ || true
            sleep 0.1
        done >>{VISITS} 2>&1"
    )
}

fn wait_for_more_visits(lab: &Lab) {
    let count = || lab.node.read(VISITS).lines().count();
    let enough = count() + 4;
    lab.wait_until("more visits", || count() >= enough);
}

/// The lines of the node's rules and file listings that still speak of one of these allocs.
/// /run/netns is Nomad's, and an old Nomad sometimes fails to unmount a young alloc's namespace.
fn traces(lab: &Lab, allocs: &[Alloc], addresses: &HashSet<IpAddr>) -> Vec<String> {
    let everything = lab.node.sh("nft list ruleset 2>/dev/null; iptables-save; ls /sys/class/net
         find /var/lib/cni /var/lib/allocnet /run/cni 2>/dev/null || true");
    let is_trace = |line: &&str| {
        let mut words = line.split(|c: char| !c.is_ascii_digit() && c != '.');
        words.any(|word| word.parse().is_ok_and(|ip| addresses.contains(&ip)))
            || allocs.iter().any(|alloc| line.contains(&alloc.id))
            || line.starts_with("veth")
            || line.contains("CNI-DN-")
    };
    let lines = everything.lines();
    lines.filter(is_trace).map(str::to_owned).collect()
}

fn jobs_answer_throughout_and_leave_nothing(nomad: Nomad) {
    let mut lab = Lab::start(Setup::new(nomad, Role::Reference));
    let jobs = [0, 1, 2, 3].map(|n| Job::web(&format!("web{n}"), "bridge", 8080 + n));
    let (earlier, later) = jobs.split_at(2);
    let mut allocs: Vec<_> = earlier.iter().map(|job| lab.deploy(job)).collect();
    let earlier_ids: HashSet<_> = allocs.iter().map(|alloc| alloc.id.clone()).collect();
    lab.node.write(VISITS, "");
    let visitor = lab.node.outside().spawn(&mut shell(&visitor_script()));
    wait_for_more_visits(&lab);

    let folder = lab.cni_bin();
    let install = ["install", "--drop-in", "--bin-dir", folder.to_str().unwrap()];
    lab.node.allocnet(&install).ok();
    wait_for_more_visits(&lab);
    lab.restart_agent(Agent::Client);
    allocs.extend(later.iter().map(|job| lab.deploy(job)));
    wait_for_more_visits(&lab);
    drop(visitor);

    let visits = lab.node.read(VISITS);
    let seen: HashSet<_> = visits.lines().map(str::to_owned).collect();
    assert_eq!(seen, earlier_ids);
    for alloc in &allocs {
        assert_eq!(lab.refresh(alloc).status, "running");
    }
    for alloc in &allocs[2..] {
        let record = format!("/var/lib/allocnet/attachments/nomad:{}:eth0.json", alloc.id);
        assert!(lab.node.exists(&record), "allocnet did not attach {alloc:?}");
    }
    let addresses: HashSet<_> = allocs.iter().map(|alloc| lab.address_of(alloc)).collect();
    assert_eq!(addresses.len(), 4);
    assert!(!traces(&lab, &allocs, &addresses).is_empty());

    for job in &jobs {
        lab.stop_job(job);
    }
    // libcni removes an alloc's result once the whole chain has taken its DEL.
    lab.wait_until("every DEL to succeed", || lab.node.list("/var/lib/cni/results").is_empty());
    assert_eq!(traces(&lab, &allocs, &addresses), [""; 0]);
    assert!(lab.node.leases().is_empty());
}

#[test]
fn jobs_answer_throughout_and_leave_nothing_on_current_nomad() {
    jobs_answer_throughout_and_leave_nothing(Nomad::Current);
}

#[test]
fn jobs_answer_throughout_and_leave_nothing_on_old_nomad() {
    jobs_answer_throughout_and_leave_nothing(Nomad::Old);
}
