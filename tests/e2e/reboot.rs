//! Nomad restores its allocs after a reboot, and repeats their ADD with no DEL before it.

use crate::lab::{Job, Lab, Nomad, Setup, example_network};
use crate::support::{Network, Role};

/// Two allocs, so that a pool which merely starts again from its first address does not pass.
fn allocs_return_with_their_addresses(mut lab: Lab, mode: &str, gc_at_boot: bool) {
    let [gone, first, second] =
        [("gone", 8079), ("first", 8080), ("second", 8081)].map(|(name, port)| Job::web(name, mode, port));
    lab.deploy(&gone);
    lab.submit(&second);
    let allocs = [lab.deploy(&first), lab.serving_alloc(&second)];
    let addresses = allocs.each_ref().map(|alloc| lab.address_of(alloc));
    lab.stop_job(&gone);
    lab.wait_until("the stopped job's DEL", || lab.node.leases().len() == 2);

    lab.power_cycle();
    if gc_at_boot {
        assert_eq!(lab.node.gc()["freed"].as_array().unwrap().len(), 2);
    }
    lab.start_agents();

    for ((job, alloc), address) in [first, second].iter().zip(&allocs).zip(addresses) {
        assert_eq!(lab.serving_alloc(job).id, alloc.id);
        assert_eq!(lab.address_of(alloc), address);
    }
    assert_eq!(lab.node.leases().len(), 2);
}

fn native(nomad: Nomad) -> Lab {
    Lab::start(Setup::new(nomad, Role::Native).with_network(example_network("apps")))
}

fn drop_in(nomad: Nomad) -> Lab {
    Lab::start(Setup::new(nomad, Role::DropIn))
}

#[test]
fn cni_job_keeps_alloc_and_address_on_current_nomad() {
    allocs_return_with_their_addresses(native(Nomad::Current), "cni/apps", false);
}

#[test]
fn cni_job_keeps_alloc_and_address_on_old_nomad_with_gc_at_boot() {
    allocs_return_with_their_addresses(native(Nomad::Old), "cni/apps", true);
}

#[test]
fn bridge_job_keeps_alloc_and_address_on_current_nomad_with_gc_at_boot() {
    allocs_return_with_their_addresses(drop_in(Nomad::Current), "bridge", true);
}

#[test]
fn bridge_job_keeps_alloc_and_address_on_old_nomad() {
    allocs_return_with_their_addresses(drop_in(Nomad::Old), "bridge", false);
}

fn reference(nomad: Nomad) -> Lab {
    let network = Network::nomad(Role::Reference).named("apps");
    Lab::start(Setup::new(nomad, Role::Reference).with_network(network.conflist))
}

fn reference_plugins_fail_the_alloc(nomad: Nomad) {
    let mut lab = reference(nomad);
    let alloc = lab.deploy(&Job::web("web", "cni/apps", 8080));
    lab.reboot();
    let failed = lab.wait_for_status(&alloc, "failed");
    let reason = failed.event_with("duplicate allocation is not allowed");
    assert!(reason.is_some(), "{failed:#?}");
}

#[test]
fn reference_plugins_fail_with_duplicate_allocation_on_current_nomad() {
    reference_plugins_fail_the_alloc(Nomad::Current);
}

#[test]
fn reference_plugins_fail_with_duplicate_allocation_on_old_nomad() {
    reference_plugins_fail_the_alloc(Nomad::Old);
}

#[test]
fn gc_at_boot_cures_the_reference_plugins_too() {
    let mut lab = reference(Nomad::Current);
    let job = Job::web("web", "cni/apps", 8080);
    let alloc = lab.deploy(&job);

    lab.power_cycle();
    // The node shares the machine's clock, so its new boot did not move the boot time.
    lab.node.sh("touch -d 2001-01-01 /var/lib/cni/networks/apps/* /var/lib/cni/results/*");
    assert_eq!(lab.node.gc()["freed"][0]["id"], alloc.id);
    lab.start_agents();

    assert_eq!(lab.serving_alloc(&job).id, alloc.id);
}
