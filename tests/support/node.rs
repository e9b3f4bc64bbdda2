//! A throw-away host.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, panic, thread};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;
use tempfile::TempDir;

use super::{Outcome, Process, SharedChild, allocnet_bin};

/// The node's addresses on its interface `uplink`. Its default routes lead to the outside peer.
pub const HOST_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 10));
pub const HOST_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0x10));
/// A second pair of addresses on `uplink`, in other subnets.
pub const SECOND_HOST_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 10));
pub const SECOND_HOST_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 0x10));
/// The outside peer, on its `eth0`. It has no route beyond the uplink, not even to the sandboxes.
pub const OUTSIDE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const OUTSIDE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1));
pub const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub const DROP_IN_NAMES: [&str; 5] = ["bridge", "host-local", "portmap", "firewall", "loopback"];
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

thread_local! {
    /// The PID 1 of the node on which this thread stays.
    static STAYS_ON: Cell<Option<u32>> = const { Cell::new(None) };
}

/// A host with its own network, mount, PID, UTS and IPC namespaces, and its own /proc, /sys, /run,
/// /etc, /var/lib and boot ID. The rest of the file system is the machine's. Threads may share it.
/// Dropping it, or the death of the test, ends every process on it.
pub struct Node {
    boot: Boot,
    disk: TempDir,
    /// The node's own /proc does not show the test's threads.
    pub(super) machine_proc: File,
}

/// All that a power cut takes.
struct Boot {
    init: Child,
    init_pid: u32,
    namespaces: Vec<File>,
    /// A PID namespace ends only once its processes are reaped, and these are ours to reap.
    children: Mutex<Vec<SharedChild>>,
}

impl Boot {
    fn start(disk: &Path) -> Self {
        let mut init = Command::new("unshare")
            .args(["--net", "--mount", "--pid", "--uts", "--ipc", "--fork"])
            .args(["sh", "-c", include_str!("init.sh"), "init"])
            .arg(disk)
            .env("PATH", SYSTEM_PATH)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare (util-linux) is installed");
        let mut line = String::new();
        let mut stdout = BufReader::new(init.stdout.take().unwrap());
        stdout.read_line(&mut line).unwrap();
        let init_pid = line.trim().parse().expect("the node boots");
        let open = |kind| File::open(format!("/proc/{init_pid}/ns/{kind}")).unwrap();
        let namespaces = ["net", "uts", "ipc", "pid", "mnt"].map(open).into();
        Self { init, init_pid, namespaces, children: Mutex::default() }
    }

    fn cut_power(&mut self) {
        self.namespaces.clear();
        drop(self.init.stdin.take());
        for child in self.children.get_mut().unwrap().drain(..) {
            child.kill();
        }
        self.init.wait().unwrap();
    }
}

impl Drop for Boot {
    fn drop(&mut self) {
        self.cut_power();
    }
}

impl Node {
    pub fn boot() -> Self {
        let disk = TempDir::with_prefix("allocnet-node-").unwrap();
        let node = Self { boot: Boot::start(disk.path()), disk, machine_proc: File::open("/proc").unwrap() };
        fs::create_dir(node.allocnet_plugins()).unwrap();
        for name in DROP_IN_NAMES.into_iter().chain(["allocnet"]) {
            symlink(allocnet_bin(), node.allocnet_plugins().join(name)).unwrap();
        }
        node
    }

    /// A power cut and a new boot. Only /var/lib, /etc/allocnet and [`Node::disk`] survive.
    pub fn reboot(&mut self) {
        self.boot.cut_power();
        self.boot = Boot::start(self.disk.path());
    }

    /// A folder that outlives reboots, at the same path for the test and on the node.
    pub fn disk(&self) -> &Path {
        self.disk.path()
    }

    /// A folder with `allocnet` and the five drop-in names, all links to the executable.
    pub fn allocnet_plugins(&self) -> PathBuf {
        self.disk().join("allocnet-plugins")
    }

    /// Runs `work` in a short-lived thread that sees the node's files and network, and whose
    /// child processes start on the node. That thread cannot start threads.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if let Some(init_pid) = STAYS_ON.get() {
            assert_eq!(init_pid, self.boot.init_pid, "a stay is on one node");
            let result = work();
            setns(&self.boot.namespaces[0], CloneFlags::CLONE_NEWNET).unwrap();
            return result;
        }
        let visit = || {
            unshare(CloneFlags::CLONE_FS).unwrap();
            for namespace in &self.boot.namespaces {
                setns(namespace, CloneFlags::empty()).unwrap();
            }
            work()
        };
        thread::scope(|scope| scope.spawn(visit).join()).unwrap_or_else(|e| panic::resume_unwind(e))
    }

    /// As [`Node::enter`], and each `enter` within `work` uses the same thread, which is much cheaper.
    pub fn stay<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter(|| {
            STAYS_ON.set(Some(self.boot.init_pid));
            work()
        })
    }

    /// Starts a command from [`command`] on the node.
    pub fn spawn(&self, command: &mut Command) -> Process {
        self.adopt(self.enter(|| command.spawn()), command)
    }

    pub(super) fn adopt(&self, child: std::io::Result<Child>, command: &Command) -> Process {
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let process = Process::new(child, command);
        let mut children = self.boot.children.lock().unwrap();
        children.retain(SharedChild::has_owner);
        children.push(process.shared());
        process
    }

    /// Runs a command from [`command`] on the node to its end.
    pub fn run(&self, command: &mut Command) -> Outcome {
        self.spawn(command).finish()
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&mut shell(script)).success().stdout
    }

    /// Runs a subcommand of the executable under test.
    pub fn allocnet(&self, args: &[&str]) -> Outcome {
        self.run(command(allocnet_bin()).args(args))
    }

    /// What `allocnet leases --json` lists.
    #[track_caller]
    pub fn leases(&self) -> Vec<Value> {
        serde_json::from_value(self.allocnet(&["leases", "--json"]).success().json()).unwrap()
    }

    /// The report of an `allocnet gc --json` that must succeed.
    #[track_caller]
    pub fn gc(&self) -> Value {
        self.allocnet(&["gc", "--json"]).success().json()
    }

    /// Lets the minute pass for which gc spares a claim without a record. `claims` is a shell pattern.
    #[track_caller]
    pub fn age_claims(&self, claims: &str) {
        const AGE: f64 = 62.0;
        // On a machine that has only just started, that would date them before the boot.
        let uptime: f64 = self.read("/proc/uptime").split(' ').next().unwrap().parse().unwrap();
        thread::sleep(Duration::from_secs_f64((AGE + 1.0 - uptime).max(0.0)));
        self.sh(&format!("touch --no-create -d '{AGE} seconds ago' {claims}"));
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        match self.enter(|| fs::read_to_string(path)) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {path}: {error}"),
        }
    }

    /// Writes a file, making its folder if need be.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]> + Send) {
        self.enter(|| {
            fs::create_dir_all(Path::new(path).parent().unwrap())?;
            fs::write(path, content)
        })
        .unwrap_or_else(|error| panic!("cannot write {path}: {error}"));
    }

    pub fn exists(&self, path: &str) -> bool {
        self.enter(|| Path::new(path).exists())
    }

    /// The sorted names in a folder; none if it is missing.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<String> = self.enter(|| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
        });
        names.sort();
        names
    }

    /// The names of the host ends of the sandboxes' veths.
    pub fn veths(&self) -> Vec<String> {
        let mut names = self.list("/sys/class/net");
        names.retain(|name| name.starts_with("veth"));
        names
    }
}

/// A command for a node: a bare environment, and all three streams piped. Send the output of a
/// talkative background process to a file instead.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", SYSTEM_PATH)
        .envs(env::var_os("LLVM_PROFILE_FILE").map(|file| ("LLVM_PROFILE_FILE", file)))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// A [`command`] that runs a script, stopping at its first error.
pub fn shell(script: &str) -> Command {
    let mut shell = command("/bin/sh");
    shell.args(["-ec", script]);
    shell
}
