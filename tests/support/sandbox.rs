//! Sandboxes: what a runtime knows of a container, and the namespace behind it.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Mutex;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, fchdir};
use serde_json::{Value, json};

use super::{Node, Process, command, wait_until};

/// The runtime's side of an attachment. It is plain data, so it outlives its namespace.
#[derive(Debug, Clone)]
pub struct Sandbox {
    pub id: String,
    pub path: String,
    pub ifname: String,
    /// `CNI_ARGS`.
    pub args: String,
    /// Each goes into the `runtimeConfig` of the plugins that declare it.
    pub capability_args: Value,
}

impl Sandbox {
    /// Describes a sandbox at /run/netns/`id`, without making it.
    pub fn named(id: &str) -> Self {
        Self {
            id: id.to_owned(),
            path: format!("/run/netns/{id}"),
            ifname: "eth0".to_owned(),
            args: String::new(),
            capability_args: json!({}),
        }
    }

    pub fn with_ports(self, mappings: impl IntoIterator<Item = Value>) -> Self {
        self.with_capability("portMappings", mappings.into_iter().collect())
    }

    pub fn with_capability(mut self, name: &str, value: Value) -> Self {
        self.capability_args[name] = value;
        self
    }

    pub fn with_args(mut self, args: &str) -> Self {
        args.clone_into(&mut self.args);
        self
    }

    pub fn with_path(mut self, path: &str) -> Self {
        path.clone_into(&mut self.path);
        self
    }
}

/// A random UUID, which allocnet takes for a Nomad alloc.
pub fn alloc_id() -> String {
    let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap();
    uuid.trim().to_owned()
}

pub fn mapping(protocol: &str, host_port: u16, container_port: u16) -> Value {
    json!({"protocol": protocol, "hostPort": host_port, "containerPort": container_port})
}

pub fn tcp(host_port: u16, container_port: u16) -> Value {
    mapping("tcp", host_port, container_port)
}

pub fn udp(host_port: u16, container_port: u16) -> Value {
    mapping("udp", host_port, container_port)
}

/// Binds a mapping to one host address.
pub fn on(host_ip: IpAddr, mut mapping: Value) -> Value {
    mapping["hostIP"] = json!(host_ip);
    mapping
}

impl Node {
    /// Makes the empty sandbox of a new Nomad alloc.
    pub fn sandbox(&self) -> Sandbox {
        self.sandbox_named(&alloc_id())
    }

    pub fn sandbox_named(&self, id: &str) -> Sandbox {
        let sandbox = Sandbox::named(id);
        self.create(&sandbox);
        sandbox
    }

    /// Makes a new, empty namespace at the sandbox's path, which is under /run/netns.
    #[track_caller]
    pub fn create(&self, sandbox: &Sandbox) {
        let path = Path::new(&sandbox.path);
        let create = || -> nix::Result<()> {
            share_mounts(path.parent().unwrap())?;
            File::create_new(path).unwrap_or_else(|error| panic!("cannot make {path:?}: {error}"));
            unshare(CloneFlags::CLONE_NEWNET)?;
            fchdir(&self.machine_proc)?;
            let mounted = mount(Some("thread-self/ns/net"), path, NONE, MsFlags::MS_BIND, NONE);
            chdir("/").and(mounted)
        };
        self.enter(create).unwrap();
    }

    /// Removes the sandbox's path. The namespace lives on while a task or a socket holds it.
    #[track_caller]
    pub fn unlink(&self, sandbox: &Sandbox) {
        let path = sandbox.path.as_str();
        self.enter(|| umount2(path, MntFlags::MNT_DETACH).and_then(|()| nix::unistd::unlink(path))).unwrap();
    }

    /// Removes the sandbox's path and waits until the kernel has taken its veths away. Drop its
    /// tasks and servers first.
    #[track_caller]
    pub fn destroy(&self, sandbox: &Sandbox) {
        self.destroy_all(std::slice::from_ref(sandbox));
    }

    /// As [`Node::destroy`], with one wait for all.
    #[track_caller]
    pub fn destroy_all(&self, sandboxes: &[Sandbox]) {
        let mut peers = Vec::new();
        for sandbox in sandboxes {
            let veths = self.inside(sandbox).ip("link show type veth");
            peers.extend(veths.iter().filter_map(|veth| veth["link_index"].as_u64()));
            self.unlink(sandbox);
        }
        wait_until("the sandbox's veths are gone", || {
            let links = self.host().ip("link show");
            let mut indexes = links.iter().filter_map(|link| link["ifindex"].as_u64());
            !indexes.any(|index| peers.contains(&index))
        });
    }

    /// Starts an idle process, named `sleep`, in the sandbox.
    pub fn start_task(&self, sandbox: &Sandbox) -> Process {
        let task = self.inside(sandbox).spawn(command("/bin/sleep").arg("86400"));
        // The kernel lets the parent go on before it renames the child.
        let name = format!("/proc/{}/comm", task.pid());
        wait_until("the task has its name", || self.read(&name) == "sleep\n");
        task
    }
}

const NONE: Option<&str> = None;

/// Makes `folder` a shared mount, as runtimes and `ip netns` do, so that other mount namespaces see its sandboxes.
fn share_mounts(folder: &Path) -> nix::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap();
    fs::create_dir_all(folder).unwrap();
    let share = || mount(NONE, folder, NONE, MsFlags::MS_SHARED | MsFlags::MS_REC, NONE);
    share().or_else(|_| {
        mount(Some(folder), folder, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE).and_then(|()| share())
    })
}
