//! Workloads, and ways to look at a node, that the topics share.

use std::net::{IpAddr, UdpSocket};
use std::ops::Deref;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Command;
use std::thread;

use nix::libc;
pub use serde_json::{Value, json};

pub use crate::support::*;

pub const CLAIMS: &str = "/var/lib/cni/networks/nomad";
pub const INDEX: &str = "/var/lib/allocnet/index/addresses/nomad";
pub const RECORDS: &str = "/var/lib/allocnet/attachments";
pub const SETTINGS: &str = "/etc/allocnet/config.toml";

/// An attached sandbox that answers with its name on port 80. It has no process.
pub struct Workload {
    pub sandbox: Sandbox,
    pub added: Outcome,
    server: Server,
}

impl Deref for Workload {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Workload {
    pub fn ipv4(&self) -> IpAddr {
        self.added.ipv4()
    }

    pub fn ipv6(&self) -> IpAddr {
        self.added.ipv6()
    }

    /// The name of the host's end of its veth.
    pub fn veth(&self) -> String {
        text(&self.added.json()["interfaces"][1]["name"]).to_owned()
    }
}

impl Node {
    /// Attaches a new Nomad alloc.
    #[track_caller]
    pub fn workload<const N: usize>(&self, on: &Network, name: &str, ports: [Value; N]) -> Workload {
        self.attach(on, name, self.sandbox().with_ports(ports))
    }

    /// The server starts first, so that a packet can follow ADD at once.
    #[track_caller]
    pub fn attach(&self, network: &Network, name: &str, sandbox: Sandbox) -> Workload {
        let server = self.inside(&sandbox).serve(80, name);
        let added = self.add(network, &sandbox).success();
        Workload { sandbox, added, server }
    }

    /// Ends a workload and its namespace, with no DEL.
    #[track_caller]
    pub fn lose(&self, workload: Workload) -> (Sandbox, Vec<IpAddr>) {
        drop(workload.server);
        self.destroy(&workload.sandbox);
        (workload.sandbox, workload.added.addresses())
    }

    /// The addresses claimed in the network `nomad`.
    pub fn claims(&self) -> Vec<IpAddr> {
        let names = self.list(CLAIMS);
        names.iter().filter_map(|name| name.parse().ok()).collect()
    }

    #[track_caller]
    pub fn lease(&self, sandbox: &Sandbox) -> Value {
        let leases = self.leases();
        let found = leases.iter().find(|lease| lease["id"] == sandbox.id);
        found.unwrap_or_else(|| panic!("no lease of {} in {leases:#?}", sandbox.id)).clone()
    }

    /// All rules of nftables and iptables.
    pub fn rules(&self) -> String {
        self.sh("nft --stateless list ruleset; iptables-save; ip6tables-save")
    }

    pub fn events(&self) -> String {
        self.read("/var/lib/allocnet/events.jsonl")
    }

    /// Asserts that no file, rule or conntrack entry still speaks of an attachment.
    #[track_caller]
    pub fn assert_no_trace(&self, sandbox: &Sandbox, addresses: &[IpAddr]) {
        let folders = "/var/lib/allocnet/attachments /var/lib/allocnet/index \
                       /var/lib/cni/networks /run/cni";
        let id = &sandbox.id;
        let files = self.sh(&format!(
            "grep -rls {id} {folders} || true; \
             find {folders} -name '*{id}*' -o -lname '*{id}*' 2>/dev/null || true"
        ));
        assert_eq!(files, "", "files of {id} are left");
        let kernel = self.rules() + &self.sh("conntrack -L");
        assert!(!kernel.contains(id), "{id} is left in\n{kernel}");
        for &address in addresses {
            assert!(!mentions(&kernel, address), "{address} is in\n{kernel}");
            assert!(!self.claims().contains(&address), "{address} is claimed");
        }
    }

    /// Asserts that nothing is attached or claimed.
    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(self.list(RECORDS), [""; 0], "records");
        assert_eq!(self.veths(), [""; 0], "veths");
        assert!(self.claims().is_empty(), "claims: {:?}", self.claims());
    }

    /// As `update-alternatives` does, on a copy of its folder that any user may change.
    pub fn use_legacy_iptables(&self) {
        self.sh("cp -RP /etc/alternatives /run; mount --bind /run/alternatives /etc/alternatives
                 for tool in iptables ip6tables; do for part in '' -save -restore; do
                     ln -sf /usr/sbin/$tool-legacy$part /etc/alternatives/$tool$part
                 done; done");
        assert_has(&self.sh("iptables --version"), &["legacy"]);
    }

    /// Puts a shell script among the plugins of `network`, under the name `kind`.
    pub fn stub_plugin(&self, network: &mut Network, kind: &str, script: &str) {
        let folder = self.disk().join("stubs");
        self.install_script(&format!("{}/{kind}", folder.display()), script);
        network.plugin_folders.push(folder);
    }

    /// A shell writes it: a file that this process had open could still be busy in another
    /// test's child, and then would not start.
    pub fn install_script(&self, path: &str, script: &str) {
        let mut install = shell(r#"mkdir -p "${0%/*}"; cat >"$0"; chmod +x "$0""#);
        let content = format!("#!/bin/sh\n{script}\n");
        let process = self.spawn(install.arg(path));
        process.feed(content.as_bytes()).finish().ok();
    }
}

impl Netns<'_> {
    #[track_caller]
    pub fn link(&self, name: &str) -> Value {
        self.ip(&format!("link show dev {name}")).remove(0)
    }

    /// A link's global addresses, with their prefix lengths.
    #[track_caller]
    pub fn addresses(&self, name: &str) -> Vec<String> {
        let link = self.ip(&format!("address show dev {name}")).remove(0);
        let all = link["addr_info"].as_array().unwrap().iter();
        all.filter(|address| address["scope"] == "global")
            .map(|address| format!("{}/{}", text(&address["local"]), address["prefixlen"]))
            .collect()
    }

    /// A raw socket, dressed as a UDP one for its `send_to` and `recv`.
    pub fn raw_socket(&self, family_of: IpAddr, protocol: i32) -> UdpSocket {
        let family = match family_of {
            IpAddr::V4(_) => libc::AF_INET,
            IpAddr::V6(_) => libc::AF_INET6,
        };
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
        // SAFETY: `socket` takes no pointers.
        let fd = self.enter(|| unsafe { libc::socket(family, kind, protocol) });
        assert!(fd >= 0, "no raw socket");
        // SAFETY: the descriptor is open and has no other owner.
        unsafe { OwnedFd::from_raw_fd(fd) }.into()
    }

    /// Starts counting the arriving packets that match an nft expression.
    pub fn count_packets(&self, matching: &str) {
        self.sh(&format!(
            "nft 'table inet watch {{ chain arriving {{ \
             type filter hook prerouting priority -400; {matching} counter; }}; }}'"
        ));
    }

    pub fn packets_counted(&self) -> u64 {
        let listing = self.sh("nft list table inet watch");
        let (_, rest) = listing.split_once("counter packets ").unwrap();
        rest.split(' ').next().unwrap().parse().unwrap()
    }
}

/// A node, and Nomad's bridge network in one role.
pub fn nomad_node(role: Role) -> (Node, Network) {
    (Node::boot(), Network::nomad(role))
}

pub fn dual_stack_node(role: Role) -> (Node, Network) {
    (Node::boot(), Network::nomad(role).dual_stack())
}

#[track_caller]
pub fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// The sorted IDs in a list of leases.
#[track_caller]
pub fn ids(leases: &Value) -> Vec<&str> {
    let leases = leases.as_array().expect("a list of leases");
    let mut ids: Vec<_> = leases.iter().map(|lease| text(&lease["id"])).collect();
    ids.sort_unstable();
    ids
}

pub fn has_flag(link: &Value, flag: &str) -> bool {
    link["flags"].as_array().unwrap().contains(&json!(flag))
}

/// Whether `address` stands in `listing` whole, not as the start of a longer one.
pub fn mentions(listing: &str, address: IpAddr) -> bool {
    let address = address.to_string();
    listing
        .match_indices(&address)
        .any(|(at, _)| !listing[at + address.len()..].starts_with(|next: char| next.is_ascii_hexdigit()))
}

#[track_caller]
pub fn assert_has(haystack: &str, words: &[&str]) {
    for word in words {
        assert!(haystack.contains(word), "{word:?} is not in:\n{haystack}");
    }
}

/// Runs `work` on each item in a thread of its own.
pub fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| scope.spawn(move || work(item));
        let threads: Vec<_> = items.iter().map(start).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// `inner`, with its environment, run by a wrapper such as `strace` or `unshare`.
pub fn wrapped(wrapper: &[&str], inner: &Command) -> Command {
    let mut outer = command(wrapper[0]);
    outer.args(&wrapper[1..]);
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(k, v)| Some((k, v?))));
    outer
}

/// Starts `program`, and returns while it pauses before its `nth` such `call`, on `path` if that is given.
pub fn paused_at(
    node: &Node,
    (call, nth): (&str, usize),
    path: Option<&str>,
    program: &Command,
    stdin: &str,
) -> Process {
    let inject = format!("inject={call}:delay_enter=1500000:when={nth}");
    let mut strace = vec!["strace", "-o", "/run/trace", "-e", &inject];
    strace.extend(path.into_iter().flat_map(|path| ["-P", path]));
    let process = node.spawn(&mut wrapped(&strace, program)).feed(stdin.as_bytes());
    wait_until("the pause", || {
        node.exists("/run/trace") && node.read("/run/trace").matches(&format!("{call}(")).count() >= nth
    });
    process
}

/// The configuration that the first plugin of a chain gets.
pub fn first_stdin(network: &Network, sandbox: &Sandbox) -> Value {
    network.stdin_for(&network.plugins()[0], sandbox, None)
}

/// A chain of one interface plugin, of the network `nomad`.
pub fn single_plugin(role: Role, plugin: Value) -> Network {
    let conflist = json!({"cniVersion": "1.0.0", "name": "nomad", "plugins": [plugin]});
    Network::new(role, conflist)
}

/// The reference macvlan over allocnet's host-local: an attachment with no veth.
pub fn macvlan_network() -> Network {
    let range = json!({"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    let plugin = json!({"type": "macvlan", "master": "uplink", "ipam": ipam});
    single_plugin(Role::DropIn, plugin)
}

/// The IDs for [`pass_on`], both ways round, since records are read in the order of their IDs.
pub const BOTH_ORDERS: [[&str; 2]; 2] = [["a", "b"], ["b", "a"]];

/// Has the `reference` plugins give a dead lease's address to another sandbox. Returns the dead sandbox,
/// which had port 8080, and the user of its address, which has port 8081.
pub fn pass_on(node: &Node, network: &Network, reference: &Network, ids: [&str; 2]) -> (Sandbox, Workload) {
    let [dead, user] = ids.map(Sandbox::named);
    node.create(&dead);
    let (dead, addresses) = node.lose(node.attach(network, "dead", dead.with_ports([tcp(8080, 80)])));
    node.sh(&format!("rm -rf {CLAIMS}"));
    node.create(&user);
    let user = node.attach(reference, "user", user.with_ports([tcp(8081, 80)]));
    assert_eq!(user.added.addresses(), addresses);
    (dead, user)
}

/// `network` with these `plugins` of its chain served by the reference.
pub fn with_reference(node: &Node, mut network: Network, plugins: &[&str]) -> Network {
    for plugin in plugins {
        std::os::unix::fs::symlink(reference_plugins().join(plugin), node.disk().join(plugin)).unwrap();
    }
    network.plugin_folders.push(node.disk().into());
    network
}

/// The inode number of the sandbox's network namespace.
pub fn inode(node: &Node, sandbox: &Sandbox) -> u64 {
    std::os::unix::fs::MetadataExt::ino(&node.enter(|| std::fs::metadata(&sandbox.path)).unwrap())
}

/// The sandbox's record in the network `nomad`.
pub fn record_path(sandbox: &Sandbox) -> String {
    format!("{RECORDS}/nomad:{}:eth0.json", sandbox.id)
}
