//! Only proof of death frees anything.

use std::fs::File;
use std::io::stdin;
use std::{env, thread};

use nix::sched::{CloneFlags, setns};

use crate::fixtures::*;

/// A new /proc would show the machine's boot ID instead of the node's.
const OTHER_PID_NAMESPACE: &[&str] = &[
    "unshare",
    "--pid",
    "--fork",
    "--mount-proc",
    "sh",
    "-ec",
    r#"mount --bind /run/node/boot_id /proc/sys/kernel/random/boot_id; exec "$@""#,
    "sh",
];
const OTHER_NET_NAMESPACE: &[&str] = &["unshare", "--net"];
const PRIVATE_MOUNTS: &[&str] = &["unshare", "--mount"];
const HIDDEN_SANDBOXES: &[&str] =
    &["unshare", "--mount", "sh", "-ec", r#"mount -t tmpfs none /run/netns; exec "$@""#, "sh"];
const HIDDEN_PROC: &[&str] =
    &["unshare", "--mount", "sh", "-ec", r#"mount -t tmpfs none /proc; exec "$@""#, "sh"];

fn gc_under(node: &Node, wrapper: &[&str]) -> Outcome {
    node.run(&mut wrapped(wrapper, command(allocnet_bin()).args(["gc", "--json"])))
}

#[track_caller]
fn assert_kept(node: &Node, sandbox: &Sandbox, state: &str) {
    assert_eq!(node.gc()["freed"], json!([]));
    assert_eq!(node.lease(sandbox)["state"], state);
}

#[test]
fn a_veth_alone_keeps_a_sandbox_alive() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", [tcp(8080, 80)]);
    node.unlink(&web);

    assert_kept(&node, &web, "live");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
}

#[test]
fn a_path_alone_keeps_a_sandbox_alive() {
    let (node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    node.inside(&web).sh("ip link delete eth0");

    assert_kept(&node, &web, "live");
}

#[test]
fn a_process_alone_keeps_a_sandbox_alive() {
    let node = Node::boot();
    let web = node.sandbox();
    node.add(&macvlan_network(), &web).ok();
    let task = node.start_task(&web);
    node.unlink(&web);

    assert_kept(&node, &web, "live");
    drop(task);
    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
}

#[test]
fn a_new_namespace_at_the_old_path_is_not_the_old_sandbox() {
    let (node, network) = nomad_node(Role::Native);
    let (web, _) = node.lose(node.workload(&network, "web", []));
    // The kernel is likely to give it the old inode number too.
    node.create(&web);
    let _task = node.start_task(&web);

    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
}

#[test]
fn a_record_of_a_newer_format_is_left_alone() {
    let (mut node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    let path = format!("{RECORDS}/nomad:{}:eth0.json", web.id);
    let mut record: Value = serde_json::from_str(&node.read(&path)).unwrap();
    record["format"] = json!(1000);
    node.write(&path, record.to_string());
    node.age_claims(&format!("{CLAIMS}/*"));
    node.reboot();

    assert_kept(&node, &web, "unknown");
    assert_eq!(node.claims(), [web.ipv4()]);
    assert_eq!(node.read(&path), record.to_string());
}

/// Three sandboxes, each with one sign of life that some vantage point cannot see.
fn blind_gc_frees_nothing(wrapper: &[&str]) -> Outcome {
    let (node, bridged) = nomad_node(Role::Native);
    let by_veth = node.workload(&bridged, "web", [tcp(8080, 80)]);
    node.unlink(&by_veth);
    let [by_path, by_process] = [node.sandbox(), node.sandbox()];
    for sandbox in [&by_path, &by_process] {
        node.add(&macvlan_network(), sandbox).ok();
    }
    let _task = node.start_task(&by_process);
    node.unlink(&by_process);
    node.age_claims(&format!("{CLAIMS}/*"));

    let gc = gc_under(&node, wrapper);

    assert_eq!((node.list(RECORDS).len(), node.claims().len()), (3, 3), "{gc:#?}");
    assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    gc
}

#[track_caller]
fn assert_reports_unknown(gc: Outcome) {
    assert_ne!(gc.success().json()["unknown"], json!([]));
}

#[test]
fn gc_in_another_pid_namespace_frees_nothing() {
    assert_reports_unknown(blind_gc_frees_nothing(OTHER_PID_NAMESPACE));
}

#[test]
fn gc_in_another_network_namespace_frees_nothing() {
    assert_reports_unknown(blind_gc_frees_nothing(OTHER_NET_NAMESPACE));
}

#[test]
fn gc_behind_mounts_that_hide_the_sandboxes_frees_nothing() {
    assert_reports_unknown(blind_gc_frees_nothing(HIDDEN_SANDBOXES));
}

#[test]
fn gc_without_proc_frees_nothing_and_says_why() {
    let gc = blind_gc_frees_nothing(HIDDEN_PROC);
    assert_has(&(gc.stdout + &gc.stderr), &["/proc"]);
}

#[test]
fn gc_in_a_private_mount_namespace_that_shows_the_sandboxes_works() {
    let (node, network) = nomad_node(Role::Native);
    let live = node.workload(&network, "live", []);
    let (dead, _) = node.lose(node.workload(&network, "dead", []));

    let report = gc_under(&node, PRIVATE_MOUNTS).success().json();

    assert_eq!(ids(&report["freed"]), [&dead.id]);
    assert_eq!(node.claims(), [live.ipv4()]);
}

#[test]
fn an_earlier_boot_is_proof_from_any_vantage_point() {
    let (mut node, network) = nomad_node(Role::Native);
    let web = node.workload(&network, "web", []);
    node.reboot();

    let report = gc_under(&node, OTHER_PID_NAMESPACE).success().json();

    assert_eq!(ids(&report["freed"]), [&web.id]);
}

#[test]
fn a_lease_made_in_another_host_namespace_is_dead_only_once_that_is_gone() {
    let (node, network) = nomad_node(Role::Native);
    let (other_host, web) = (node.sandbox_named("other-host"), node.sandbox());
    let mut add = node.plugin_command(&network, "allocnet", "ADD", &web);
    let stdin = first_stdin(&network, &web).to_string();
    let process = node.inside(&other_host).spawn(&mut add);
    process.feed(stdin.as_bytes()).finish().ok();
    let _holds_the_sandbox = node.inside(&web).udp_socket();
    node.unlink(&web);
    assert_kept(&node, &web, "unknown");

    node.unlink(&other_host);

    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
}

#[test]
fn a_blind_gc_frees_no_claim_of_the_reference_plugins() {
    let (node, network) = nomad_node(Role::Reference);
    let web = node.workload(&network, "web", []);
    let _task = node.start_task(&web);
    node.unlink(&web);
    node.age_claims(&format!("{CLAIMS}/*"));

    for wrapper in [OTHER_NET_NAMESPACE, HIDDEN_SANDBOXES, OTHER_PID_NAMESPACE] {
        let gc = gc_under(&node, wrapper);
        assert_eq!(node.claims(), [web.ipv4()], "{gc:#?}");
    }
}

/// The test starts itself again on the node, as the process that has such a thread.
#[test]
fn one_thread_of_a_process_keeps_a_sandbox_alive() {
    const ENTER: &str = "ALLOCNET_TEST_THREAD_ENTERS";
    if let Some(path) = env::var_os(ENTER) {
        let visitor = thread::spawn(|| {
            setns(File::open(path).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            File::create("/run/entered").unwrap();
            stdin().read_line(&mut String::new())
        });
        visitor.join().unwrap().unwrap();
        return;
    }
    let node = Node::boot();
    let web = node.sandbox();
    node.add(&macvlan_network(), &web).ok();
    let mut again = command(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]);
    let process = node.spawn(again.env(ENTER, &web.path));
    wait_until("the thread is inside", || node.exists("/run/entered"));
    node.unlink(&web);

    assert_kept(&node, &web, "live");
    process.finish().ok();
    assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
}

#[test]
fn an_operation_in_progress_keeps_a_lease_alive() {
    let node = Node::boot();
    let mut network = Network::nomad(Role::Native).with(json!({"ipam": {"type": "slow"}}));
    let script = r#"cat >/dev/null
        if [ "$CNI_COMMAND" = ADD ]; then
            echo '{"cniVersion":"0.4.0","ips":[{"version":"4","address":"10.9.0.5/24"}]}'
        elif mkdir /run/waiting; then
            cat /run/release
        fi"#;
    node.stub_plugin(&mut network, "slow", script);
    node.sh("mkfifo /run/release");
    let (web, _) = node.lose(node.workload(&network, "web", []));
    let mut del = node.plugin_command(&network, "allocnet", "DEL", &web);
    let stdin = first_stdin(&network, &web).to_string();
    let del = node.spawn(&mut del).feed(stdin.as_bytes());
    wait_until("DEL waits for its IPAM", || node.exists("/run/waiting"));

    assert_kept(&node, &web, "live");

    node.sh(": >/run/release");
    del.finish().ok();
    node.assert_empty();
}

#[test]
fn an_address_that_has_passed_on_stays_taken_after_a_blind_gc() {
    let bridged = |role| (Network::nomad(role), Network::nomad(Role::Reference));
    let macvlan = (macvlan_network(), macvlan_network().served_by(Role::Reference));
    for (ours, reference) in [bridged(Role::Native), bridged(Role::DropIn), macvlan] {
        let node = Node::boot();
        let (_, addresses) = node.lose(node.workload(&ours, "dead", []));
        let requesting = || node.sandbox().with_args(&format!("IgnoreUnknown=1;IP={}", addresses[0]));
        node.sh("rm -r /var/lib/cni/networks");
        let _user = node.attach(&reference, "user", requesting());
        node.sh("rm -r /var/lib/cni/networks");
        assert_eq!(gc_under(&node, OTHER_PID_NAMESPACE).success().json()["freed"], json!([]));

        node.add(&ours, &requesting()).refused(100, &[]);

        node.gc();
        node.add(&ours, &requesting()).refused(100, &[]);
    }
}

#[test]
fn a_lease_waits_for_the_next_gc_if_a_namespace_of_its_inode_goes_during_the_look() {
    let (node, network) = nomad_node(Role::Native);
    let (dead, _) = node.lose(node.workload(&network, "dead", []));
    let (successor, path) = (node.sandbox(), record_path(&dead));
    // The kernel reuses inode numbers, but other tests may be quicker to take this one.
    let mut record: Value = serde_json::from_str(&node.read(&path)).unwrap();
    record["sandbox"]["inode"] = json!(inode(&node, &successor));
    node.write(&path, record.to_string());
    let program = node.allocnet_plugins().join("allocnet");
    let gc = paused_at(&node, ("openat", 1), Some(&successor.path), command(program).arg("gc"), "");

    node.unlink(&successor);

    gc.finish().ok();
    assert!(node.exists(&path), "a mount that cannot be opened may hide the sandbox");
    node.gc();
    assert!(!node.exists(&path));
}
