//! Nodes on two private links, whose router is a real Nomad server. The benchmarks use this too.
//!
//! ```text
//! let site = Site::start();
//! site.pool("create mesh 10.42.0.0/16").ok();
//! let near = site.member("198.18.0.11");
//! let _daemon = site.daemon(&near, "--pool mesh");
//! ```

// The tests and the benchmarks each use a part of this.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::running::{Daemon, daemon_command};
use crate::support::*;

/// The router's address on the first link, 198.18.0.0/24. The second is 198.18.1.0/24.
pub const SERVER: &str = "198.18.0.1";
/// One try at an exchange waits this long for each packet.
const TRY: Duration = Duration::from_secs(2);

const ROUTER: &str = "
for link in 0 1; do
    ip link add link$link address 02:00:00:00:00:1$link type bridge
    echo 0 >/proc/sys/net/ipv6/conf/link$link/accept_dad
    ip address add 198.18.$link.1/24 dev link$link
    ip address add 2001:db8:a$link::1/64 dev link$link nodad
    ip link set link$link up
done
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/ipv6/conf/all/forwarding";

/// Nothing here may look for an update server or for Consul.
const SERVER_HCL: &str = r#"
bind_addr = "127.0.0.1"
disable_update_check = true
addresses { http = "198.18.0.1" }
advertise { http = "198.18.0.1" rpc = "127.0.0.1" serf = "127.0.0.1" }
consul { auto_advertise = false server_auto_join = false client_auto_join = false }
server { enabled = true bootstrap_expect = 1 num_schedulers = 1 }
"#;

/// The digest that a record's values and routes carry.
pub fn short_digest(text: &str) -> String {
    Sha256::digest(text)[..3].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn make_router(node: &Node) {
    node.sh(ROUTER);
}

fn place(underlay: &str) -> (u8, u8, String) {
    let [_, _, link, host] = underlay.parse::<Ipv4Addr>().unwrap().octets();
    (link, host, format!("port{link}-{host}"))
}

/// Gives a node that has just booted its interface `lan0`, and a strict reverse-path filter.
/// 198.18.1.11 comes with the IPv6 address 2001:db8:a1::11.
pub fn plug(router: &Node, node: &Node, underlay: &str) {
    let (link, host, port) = place(underlay);
    let namespace = node.enter(|| File::open("/proc/1/ns/net")).unwrap();
    let mut cable = shell(&format!(
        "ip link delete {port} 2>/dev/null || true
         ip link add {port} up master link{link} type veth peer name lan0 index 200 netns /proc/self/fd/0"
    ));
    router.run(cable.stdin(namespace)).ok();
    node.sh(&format!(
        "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
         ip -batch - <<END
link set lan0 addrgenmode none address 02:00:00:01:0{link}:{host:02x}
address add {underlay}/24 dev lan0
address add fe80::{host}/64 dev lan0 nodad
address add 2001:db8:a{link}::{host}/64 dev lan0 nodad
link set lan0 up
route add 198.18.0.0/16 via 198.18.{link}.1
route add 2001:db8:a0::/44 via 2001:db8:a{link}::1
END"
    ));
}

/// Asserts that a command failed, with each of `words` in its message.
#[track_caller]
pub fn assert_fails(outcome: Outcome, words: &[&str]) {
    assert!(!outcome.status.success(), "{outcome:#?}");
    words.iter().for_each(|word| assert!(outcome.stderr.contains(word), "{word:?} is not in {outcome:#?}"));
}

/// A node's routes to the pools' blocks, in both families.
pub fn pool_routes(node: &Node) -> String {
    node.sh("ip route show proto 161; ip -6 route show proto 161")
}

/// Gives a node a forward policy of DROP, as Docker does.
pub fn drop_forwarded(node: &Node) {
    node.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
}

/// Cuts a node off, or connects it again. Its own interface stays up.
pub fn set_connected(router: &Node, underlay: &str, is_connected: bool) {
    let (link, _, port) = place(underlay);
    let master = if is_connected { format!("master link{link}") } else { "nomaster".into() };
    router.sh(&format!("ip link set {port} {master}"));
}

/// A node that runs no Nomad client, so its daemon is told its ID.
pub struct Member {
    pub node: Node,
    pub underlay: String,
    pub id: String,
}

pub struct Site {
    pub router: Node,
    nomad: PathBuf,
    server: Option<Process>,
}

impl Site {
    pub fn start() -> Self {
        let found =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/tool")).arg("nomad").output().unwrap();
        assert!(found.status.success(), "scripts/tool found no nomad: {found:?}");
        let nomad = String::from_utf8(found.stdout).unwrap().trim_end().into();
        let mut site = Self { router: Node::boot(), nomad, server: None };
        make_router(&site.router);
        site.start_server();
        site
    }

    /// Returns once the server can store variables.
    pub fn start_server(&mut self) {
        let disk = self.router.disk();
        fs::write(disk.join("server.hcl"), format!("data_dir = {:?}{SERVER_HCL}", disk.join("server")))
            .unwrap();
        let log = File::options().create(true).append(true).open(disk.join("server.log")).unwrap();
        let mut agent = self.nomad_command("agent -config server.hcl");
        self.server = Some(self.router.spawn(agent.stdout(log.try_clone().unwrap()).stderr(log)));
        wait_until("the server listens", || self.router.enter(|| TcpStream::connect((SERVER, 4646))).is_ok());
        wait_until("the server has its keyring", || {
            self.request("PUT", "var/ready", r#"{"Items":{"a":"b"}}"#).is_some()
        });
    }

    pub fn stop_server(&mut self) {
        self.server = None;
    }

    /// While it is paused, the server takes connections and answers none.
    pub fn pause_server(&self, is_paused: bool) {
        self.server.as_ref().unwrap().signal(if is_paused { Signal::SIGSTOP } else { Signal::SIGCONT });
    }

    fn nomad_command(&self, args: &str) -> Command {
        let mut nomad = command(&self.nomad);
        nomad.args(args.split(' ')).current_dir(self.router.disk());
        nomad.envs([("HOME", "/run"), ("CHECKPOINT_DISABLE", "1")]).envs(Self::env());
        nomad
    }

    pub fn env() -> [(&'static str, String); 1] {
        [("NOMAD_ADDR", format!("http://{SERVER}:4646"))]
    }

    /// Runs Nomad's own command line, which must succeed.
    #[track_caller]
    pub fn nomad(&self, args: &str) {
        self.router.run(&mut self.nomad_command(args)).ok();
    }

    /// The body of a successful answer for `/v1/PATH`.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Option<String> {
        let mut stream = self.router.enter(|| TcpStream::connect((SERVER, 4646))).ok()?;
        let request = format!("{method} /v1/{path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).ok()?;
        let answer = io::read_to_string(stream).ok()?;
        let (head, body) = answer.split_once("\r\n\r\n")?;
        head.starts_with("HTTP/1.0 2").then(|| body.to_owned())
    }

    /// The paths of the pools' variables.
    pub fn variables(&self) -> Vec<String> {
        let listed: Vec<Value> =
            serde_json::from_str(&self.request("GET", "vars?prefix=allocnet", "").unwrap()).unwrap();
        listed.iter().map(|variable| variable["Path"].as_str().unwrap().to_owned()).collect()
    }

    /// Writes a variable under `allocnet/pools/` as allocnet would, but in any `format`.
    pub fn put_record(&self, path: &str, format: u32, value: &Value) {
        let value = value.to_string();
        let items = json!({"format": format.to_string(), "digest": short_digest(&value), "value": value});
        self.request("PUT", &format!("var/allocnet/pools/{path}"), &json!({"Items": items}).to_string())
            .unwrap();
    }

    /// `allocnet pool ARGS`, as an operator runs it away from the nodes.
    pub fn pool(&self, args: &str) -> Outcome {
        self.pool_on(&self.router, args)
    }

    pub fn pool_on(&self, node: &Node, args: &str) -> Outcome {
        node.run(command(allocnet_bin()).arg("pool").args(args.split(' ')).envs(Self::env()))
    }

    /// What `pool show` says of each claimed block.
    #[track_caller]
    pub fn blocks(&self, pool: &str) -> Vec<Value> {
        self.pool(&format!("show {pool} --json")).json()["blocks"].as_array().unwrap().clone()
    }

    pub fn member(&self, underlay: &str) -> Member {
        let member = Member { node: Node::boot(), underlay: underlay.into(), id: alloc_id() };
        plug(&self.router, &member.node, underlay);
        member
    }

    /// `flags` may name another underlay than `lan0`.
    pub fn daemon_command(node_id: &str, flags: &str) -> Command {
        let underlay = if flags.contains("--underlay") { "" } else { "--underlay lan0" };
        let mut daemon = daemon_command(&format!("--node-id {node_id} {underlay} {flags}"));
        daemon.envs(Self::env());
        daemon
    }

    pub fn daemon(&self, member: &Member, flags: &str) -> Daemon {
        start_daemon(&member.node, &member.id, flags)
    }
}

/// Returns once the daemon listens for the plugin.
pub fn start_daemon(node: &Node, node_id: &str, flags: &str) -> Daemon {
    let daemon = Daemon::spawn(node, &mut Site::daemon_command(node_id, flags));
    // A socket is listed from its `bind` on, and gets this flag with `listen`.
    let listens = |line: &str| line.ends_with("daemon.sock") && line.split(' ').nth(3) == Some("00010000");
    wait_until("the daemon listens", || node.read("/proc/1/net/unix").lines().any(listens));
    daemon
}

/// The blocks that `allocnet status` says a node has of its only pool.
pub fn own_blocks(node: &Node) -> Vec<String> {
    let status = node.allocnet(&["status", "--json"]).json();
    serde_json::from_value(status["cluster_pools"][0]["own_blocks"].clone()).unwrap_or_default()
}

#[track_caller]
pub fn wait_for_blocks(node: &Node, count: usize) -> Vec<String> {
    wait_until(&format!("the node has {count} blocks"), || own_blocks(node).len() == count);
    own_blocks(node)
}

/// One try at sending data both ways: over TCP, and in UDP packets of `mtu` bytes. Returns the source
/// address that `to` saw.
pub fn exchange(from: &Netns, to: &Netns, address: IpAddr, mtu: usize) -> io::Result<IpAddr> {
    let (listener, server) =
        to.enter(|| io::Result::Ok((TcpListener::bind((address, 0))?, UdpSocket::bind((address, 0))?)))?;
    let target = listener.local_addr()?;
    let client = from.enter(|| TcpStream::connect_timeout(&target, TRY))?;
    // Only once the client's last packet of the handshake has arrived is there a connection to accept.
    listener.set_nonblocking(true)?;
    poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], TRY.as_millis() as u16)?;
    let (accepted, seen) = listener.accept()?;
    converse(&client, &accepted)?;

    let local = SocketAddr::new(client.local_addr()?.ip(), 0);
    let client = from.enter(|| UdpSocket::bind(local))?;
    let (packet, mut received) = (vec![7; mtu - if address.is_ipv4() { 28 } else { 48 }], vec![0; mtu]);
    let mut destination = server.local_addr()?;
    for (sender, receiver) in [(&client, &server), (&server, &client)] {
        sender.send_to(&packet, destination)?;
        receiver.set_read_timeout(Some(TRY))?;
        let (length, source) = receive(receiver, &mut received)?;
        assert_eq!(received[..length], packet);
        destination = source;
    }
    Ok(seen.ip())
}

/// Sends several full segments each way over an open connection.
pub fn converse(one_end: &TcpStream, other_end: &TcpStream) -> io::Result<()> {
    let sent: Vec<u8> = (0..=u8::MAX).cycle().take(12 << 10).collect();
    for (mut sender, mut receiver) in [(one_end, other_end), (other_end, one_end)] {
        let mut received = vec![0; sent.len()];
        receiver.set_read_timeout(Some(TRY))?;
        sender.write_all(&sent)?;
        receiver.read_exact(&mut received)?;
        assert_eq!(received, sent);
    }
    Ok(())
}
