//! An alloc's namespace disappears while the client is down, and Nomad makes a new one.

use crate::lab::{Agent, Alloc, Job, Lab, Nomad, Setup};
use crate::support::Role;

fn running_job(nomad: Nomad) -> (Lab, Job, Alloc) {
    let lab = Lab::start(Setup::new(nomad, Role::DropIn));
    let job = Job::web("web", "bridge", 8080);
    let alloc = lab.deploy(&job);
    (lab, job, alloc)
}

fn processes_in(lab: &Lab, alloc: &Alloc) -> Vec<String> {
    let pids = lab.node.sh(&format!("ip netns pids {}", alloc.id));
    pids.lines().map(str::to_owned).collect()
}

fn alloc_is_kept_when_its_tasks_went_too(nomad: Nomad) {
    let (mut lab, job, alloc) = running_job(nomad);
    let address = lab.address_of(&alloc);

    lab.stop_agent(Agent::Client);
    let pids = processes_in(&lab, &alloc).join(" ");
    lab.node.sh(&format!("kill -KILL {pids}"));
    lab.wait_until("the task to end", || processes_in(&lab, &alloc).is_empty());
    lab.node.unlink(&alloc.sandbox());
    lab.start_agent(Agent::Client);

    lab.wait_for_page(job.host_port(), &alloc);
    assert_eq!(lab.address_of(&alloc), address);
    assert_eq!(lab.node.leases().len(), 1);
    assert_eq!(lab.node.veths().len(), 1);
}

fn alloc_is_rescheduled_when_a_task_survived(nomad: Nomad) {
    let (mut lab, job, alloc) = running_job(nomad);
    let survivors = processes_in(&lab, &alloc);

    lab.stop_agent(Agent::Client);
    lab.node.unlink(&alloc.sandbox());
    lab.start_agent(Agent::Client);

    let failed = lab.wait_for_status(&alloc, "failed");
    let refusal = failed.event_with("failed to configure network");
    let refusal = refusal.unwrap_or_else(|| panic!("{failed:#?}"));
    let names_survivor = |pid| refusal.contains(&format!("PID {pid}"));
    assert!(survivors.iter().any(names_survivor), "{survivors:?}: {refusal}");
    assert_ne!(lab.serving_alloc(&job).id, alloc.id);
}

#[test]
fn alloc_is_kept_when_its_tasks_went_too_on_current_nomad() {
    alloc_is_kept_when_its_tasks_went_too(Nomad::Current);
}

#[test]
fn alloc_is_kept_when_its_tasks_went_too_on_old_nomad() {
    alloc_is_kept_when_its_tasks_went_too(Nomad::Old);
}

#[test]
fn alloc_is_rescheduled_when_a_task_survived_on_current_nomad() {
    alloc_is_rescheduled_when_a_task_survived(Nomad::Current);
}

#[test]
fn alloc_is_rescheduled_when_a_task_survived_on_old_nomad() {
    alloc_is_rescheduled_when_a_task_survived(Nomad::Old);
}
