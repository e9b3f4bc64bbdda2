//! The test node is a faithful host: the reference plugins work on it, and fail as in the field.

use crate::support::*;

#[test]
fn reference_plugins_carry_traffic_on_a_node() {
    let node = Node::boot();
    let network = Network::nomad(Role::Reference).dual_stack();
    let web = node.sandbox().with_ports([tcp(8080, 80), udp(8080, 80)]);
    node.add(&network, &web).ok();
    let _web = node.inside(&web).serve(80, "web");
    let _peer = node.outside().serve(80, "peer");

    assert_eq!(node.outside().udp(HOST_V4, 8080).client, OUTSIDE_V4);
    assert_eq!(node.outside().tcp(HOST_V6, 8080).name, "web");
    assert_eq!(node.inside(&web).tcp(OUTSIDE_V4, 80).client, HOST_V4);
    node.del(&network, &web).ok();
    node.outside().no_tcp(HOST_V4, 8080);
}

#[test]
fn a_reboot_keeps_the_disk_and_nothing_else() {
    let mut node = Node::boot();
    let network = Network::nomad(Role::Reference);
    let web = node.sandbox();
    node.add(&network, &web).ok();
    let task = node.start_task(&web);
    assert_eq!(node.read(&format!("/proc/{}/comm", task.pid())), "sleep\n");
    let boot_id = node.read("/proc/sys/kernel/random/boot_id");

    node.reboot();

    assert!(!task.is_running());
    assert!(node.veths().is_empty() && !node.exists(&web.path));
    assert_ne!(node.read("/proc/sys/kernel/random/boot_id"), boot_id);
    node.create(&web);
    node.add(&network, &web).refused(999, &["duplicate allocation"]);
}
