//! The units' files, with a `systemctl` that only takes notes. tests/vm runs them under systemd.

use crate::support::{Outcome, allocnet_bin, command};
use crate::{Host, assert_says};

const GC: &str = "/etc/systemd/system/allocnet-gc.service";
const DAEMON: &str = "/etc/systemd/system/allocnet-daemon.service";
const WANTED: &str = "/etc/systemd/system/multi-user.target.wants";

fn host_with_systemd() -> Host {
    let host = Host::with_placeholders();
    host.node.sh(r#"mkdir -p /run/systemd/system /run/bin /etc/systemd/system
        mount -t tmpfs tmpfs /etc/systemd/system
        printf '#!/bin/sh\necho "$*" >>/run/systemctl\n' >/run/bin/systemctl
        chmod +x /run/bin/systemctl"#);
    host
}

/// The outcome, and the calls of systemctl.
fn run(host: &Host, words: &str) -> (Outcome, String) {
    host.node.write("/run/systemctl", "");
    let mut allocnet = command(allocnet_bin());
    allocnet.env("PATH", "/run/bin").args(host.arguments(words));
    let outcome = host.node.run(&mut allocnet);
    (outcome, host.node.read("/run/systemctl"))
}

fn calls(host: &Host, words: &str) -> String {
    let (outcome, calls) = run(host, words);
    outcome.ok();
    calls
}

#[test]
fn units_name_the_real_folder_and_only_gc_is_enabled() {
    let host = host_with_systemd();
    assert_eq!(calls(&host, "install --dry-run"), "");
    assert!(!host.node.exists(GC));

    assert_eq!(calls(&host, "install"), "daemon-reload\n");
    let start = format!("ExecStart=\"{}/allocnet\"", host.bin.display());
    assert_says(&host.node.read(GC), &[&format!("{start} gc\n")]);
    let daemon = host.node.read(DAEMON);
    assert_says(&daemon, &[&format!("{start} daemon\n")]);
    assert!(!daemon.contains("/opt/cni/bin"), "{daemon}");
    assert_eq!(host.node.list(WANTED), ["allocnet-gc.service"]);
    assert_eq!(calls(&host, "install"), "");
    host.age_executable();
    assert_eq!(calls(&host, "install"), "try-restart allocnet-daemon.service\n");

    assert_says(&calls(&host, "uninstall"), &["stop allocnet-daemon", "reload"]);
    assert_eq!(host.node.sh("find /etc/systemd/system ! -type d"), "");
}

#[test]
fn a_masked_unit_stays_masked() {
    let host = host_with_systemd();
    host.node.sh(&format!("ln -s /dev/null {GC}"));
    assert_says(&run(&host, "install").0.success().stderr, &["masked"]);
    calls(&host, "uninstall");
    assert_eq!(host.node.sh(&format!("readlink {GC}")), "/dev/null\n");
}

#[test]
fn a_folder_name_cannot_write_into_a_unit() {
    let mut host = host_with_systemd();
    host.bin.set_file_name("bin\nExecStartPre=oops");
    let (outcome, _) = run(&host, "install");
    assert_eq!(outcome.status.code(), Some(1));
    assert_says(&outcome.stderr, &["--bin-dir"]);
    assert!(!host.node.exists(GC));

    host.bin.set_file_name("100%h");
    calls(&host, "install");
    assert_says(&host.node.read(GC), &["/100%%h/allocnet gc"]);
}
