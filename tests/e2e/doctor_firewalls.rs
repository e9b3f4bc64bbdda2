//! doctor reads real firewalls' rules: it names one that blocks, and is silent once gc has opened it.

use crate::lab::log_to;
use crate::support::*;

fn is_named_until_gc(start_firewall: impl FnOnce(&Node) -> Option<Process>, table: &str) {
    let node = Node::boot();
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(&Network::nomad(Role::Native).dual_stack(), &web).ok();
    let _firewall = start_firewall(&node);

    let diagnosis = node.doctor();
    diagnosis.expect("missing-rules", "problem", &[SUBNET_V4, "allocnet gc"]);
    let report = diagnosis.only(&["missing-rules", "foreign-drop"]).0.to_string();
    assert!(report.contains(&format!("{table} drops traffic from nomad")), "{report}");

    node.gc();
    node.doctor().silent();
}

#[test]
fn ufw_is_named_until_gc_has_opened_it() {
    let enable = |node: &Node| {
        node.sh("ufw --force reset; ufw default deny routed; ufw --force enable");
        None
    };
    is_named_until_gc(enable, "ip filter");
}

#[test]
fn firewalld_is_named_until_gc_has_opened_it() {
    let start = |node: &Node| {
        node.sh("mount -n -t tmpfs tmpfs /var/log; mkdir /run/dbus
                 dbus-daemon --system --fork --nopidfile --nosyslog >/dev/null 2>&1");
        let log = node.disk().join("firewalld.log");
        let firewalld = node.spawn(log_to(command("firewalld").arg("--nofork"), &log));
        let state = || node.run(&mut shell("firewall-cmd --state")).status;
        wait_until("firewalld runs", || state().success());
        Some(firewalld)
    };
    is_named_until_gc(start, "inet firewalld");
}
