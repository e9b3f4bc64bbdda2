//! Linux before 5.14, which tells no namespace's cookie.

use std::mem::offset_of;
use std::{panic, thread};

use nix::libc::{self, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use crate::fixtures::*;

/// Runs `test` where the kernel answers each process's request for a cookie as an old one does.
fn without_cookies(test: fn()) {
    let step = |code: u32, k: u32, skip: u8| sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value: u32, steps: u8| step(BPF_JMP | BPF_JEQ, value, steps);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_getsockopt as u32, 3),
        load(offset_of!(seccomp_data, args) + 2 * size_of::<u64>()),
        skip_unless(libc::SO_NETNS_COOKIE as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    // A filter stays with its thread for good, and passes to all that the thread starts.
    let filtered = thread::spawn(move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` and the filter that it points to outlive the call, which copies them.
        let status =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        assert_eq!(status, 0, "the kernel has seccomp");
        test();
    });
    filtered.join().unwrap_or_else(|error| panic::resume_unwind(error));
}

/// The record of a sandbox that exists, and its cookie, which must be the stand-in.
fn record(node: &Node, sandbox: &Sandbox) -> (Value, u64) {
    let record: Value = serde_json::from_str(&node.read(&record_path(sandbox))).unwrap();
    let cookie = record["sandbox"]["cookie"].as_u64().unwrap();
    assert_eq!(cookie >> 32, inode(node, sandbox), "the cookie is not the stand-in");
    (record, cookie)
}

/// An attached sandbox that was lost, and whose path and inode number a new namespace now has.
fn lost_to_a_twin(node: &Node, network: &Network) -> Sandbox {
    let web = node.sandbox().with_ports([tcp(8080, 80)]);
    node.add(network, &web).ok();
    let (mut record, cookie) = record(node, &web);
    node.destroy(&web);
    node.create(&web);
    // The kernel reuses the number unless another test takes it first, so the record makes sure.
    let reused = inode(node, &web);
    record["sandbox"]["inode"] = json!(reused);
    record["sandbox"]["cookie"] = json!(reused << 32 | cookie & 0xffff_ffff);
    node.write(&record_path(&web), record.to_string());
    web
}

#[test]
fn a_reused_inode_does_not_keep_the_dead_alive() {
    without_cookies(|| {
        let (node, network) = nomad_node(Role::Native);
        let web = lost_to_a_twin(&node, &network);
        let _task = node.start_task(&web);

        assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
        node.assert_empty();
    });
}

#[test]
fn a_reused_inode_gets_the_address_back_and_then_lives() {
    without_cookies(|| {
        let (node, network) = nomad_node(Role::Native);
        let (sandbox, leased) = (lost_to_a_twin(&node, &network), node.claims());

        let web = node.attach(&network, "web", sandbox);

        assert_eq!([web.ipv4()], leased[..]);
        assert_eq!(node.gc()["freed"], json!([]));
        assert_ne!(node.workload(&network, "other", []).ipv4(), web.ipv4());
        assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
    });
}

#[test]
fn a_sandbox_without_a_veth_lives_by_its_path_and_by_its_process() {
    without_cookies(|| {
        let (node, network) = (Node::boot(), macvlan_network());
        let web = node.sandbox();
        let address = node.add(&network, &web).ipv4();
        record(&node, &web);

        // Nothing that a workload can do to its network changes the cookie.
        node.inside(&web)
            .sh("ip link set lo up; ip link set lo down; ip link set lo name other; ip link delete eth0");
        assert_eq!(node.gc()["freed"], json!([]));
        let task = node.start_task(&web);
        node.unlink(&web);
        assert_eq!(node.gc()["freed"], json!([]));
        assert_eq!((text(&node.lease(&web)["state"]), node.claims()), ("live", vec![address]));

        drop(task);
        assert_eq!(ids(&node.gc()["freed"]), [&web.id]);
    });
}

#[test]
fn add_on_a_kernel_before_5_10_is_refused_before_anything_changes() {
    without_cookies(|| {
        let (node, network) = nomad_node(Role::Native);
        let web = node.sandbox();
        let add = node.plugin_command(&network, "allocnet", "ADD", &web);

        let process = node.spawn(&mut wrapped(&["setarch", "--uname-2.6"], &add));
        let outcome = process.feed(first_stdin(&network, &web).to_string().as_bytes()).finish();

        outcome.refused(5, &["Linux 2.6", "5.10 or later"]);
        node.assert_empty();
    });
}
