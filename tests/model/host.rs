//! The node under the workloads, and what befalls it as a whole.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::fixtures::*;
use crate::setup::{Pool, Setup};

/// The host part of the node's addresses as it boots.
const FIRST_NUMBER: u8 = 10;

pub struct Host {
    /// The ruleset was flushed, and nothing has had to notice yet.
    pub flushed: bool,
    /// The addresses that `publishOn` stands for have changed since the last pass.
    pub renumbered: bool,
    number: u8,
    outside: Option<Server>,
    pub node: Node,
}

impl Host {
    pub fn boot() -> Self {
        let node = Node::boot();
        let outside = Some(node.outside().serve(80, "outside"));
        let host = Self { flushed: false, renumbered: false, number: FIRST_NUMBER, outside, node };
        host.install_wrappers();
        host
    }

    /// Programs under the plugins' names that run them in a new PID namespace.
    pub fn wrappers(&self) -> PathBuf {
        self.node.disk().join("wrappers")
    }

    fn install_wrappers(&self) {
        let wrapper = self.wrappers().join("allocnet");
        let (own, reference) = (self.node.allocnet_plugins(), reference_plugins());
        // A new /proc would show the machine's boot ID instead of the node's.
        let script = format!(
            r#"export CNI_PATH="${{CNI_PATH#*:}}" PATH="{}:{}:$PATH"
            exec unshare --pid --fork --mount-proc sh -ec \
                'mount --bind /run/node/boot_id /proc/sys/kernel/random/boot_id; exec "$@"' \
                sh "${{0##*/}}" "$@""#,
            own.display(),
            reference.display()
        );
        self.node.install_script(wrapper.to_str().unwrap(), &script);
        for name in DROP_IN_NAMES.into_iter().chain(["macvlan"]) {
            symlink(&wrapper, self.wrappers().join(name)).unwrap();
        }
    }

    /// Lets allocnet repair the rules of the reference plugins' attachments. No call uses this folder.
    pub fn install_drop_in(&self) {
        let folder = self.node.disk().join("installed");
        self.node.allocnet(&["install", "--drop-in", "--bin-dir", folder.to_str().unwrap()]).ok();
    }

    pub fn describe(&self) -> String {
        let script = "nft list ruleset | grep -E 'veth|dnat'; cd /var/lib; grep -r '' cni/networks
                      find allocnet ! -type d -printf '%p %s %l\\n'; tail -n 40 allocnet/events.jsonl";
        self.node.run(command("sh").args(["-c", script])).stdout
    }

    /// Where the outside reaches mapped ports.
    pub fn published_addresses(&self, setup: &Setup) -> Vec<IpAddr> {
        let both = if setup.publish_on { self.second_addresses() } else { [HOST_V4, HOST_V6] };
        both.into_iter().filter(|address| address.is_ipv4() || setup.dual_stack).collect()
    }

    fn second_addresses(&self) -> [IpAddr; 2] {
        [ip(&format!("198.51.100.{}", self.number)), ip(&format!("2001:db8:2::{}", self.number))]
    }

    pub fn flush(&mut self) {
        self.node.run(command("nft").arg("flush ruleset")).ok();
        self.flushed = true;
    }

    pub fn wipe_claims(&self) {
        let _ = self.node.enter(|| std::fs::remove_dir_all("/var/lib/cni/networks"));
    }

    pub fn claim_paths(&self, pool: Pool) -> BTreeSet<String> {
        let folder = pool.claims_folder();
        let claims = self.node.list(&folder).into_iter().filter(|name| name.parse::<IpAddr>().is_ok());
        claims.map(|name| format!("{folder}/{name}")).collect()
    }

    pub fn wipe_claims_except(&self, pool: Pool, spared: &BTreeSet<String>) {
        for path in self.claim_paths(pool).difference(spared) {
            self.node.enter(|| std::fs::remove_file(path)).unwrap();
        }
    }

    pub fn renumber(&mut self) {
        let [old_v4, old_v6] = self.second_addresses();
        self.number += 1;
        let [v4, v6] = self.second_addresses();
        let changes = format!(
            "address del {old_v4}/24 dev uplink\naddress add {v4}/24 dev uplink\n\
             address del {old_v6}/64 dev uplink\naddress add {v6}/64 dev uplink nodad\n"
        );
        self.node.spawn(command("ip").args(["-batch", "-"])).feed(changes.as_bytes()).finish().ok();
        self.renumbered = true;
    }

    pub fn reboot(&mut self) {
        self.outside = None;
        self.node.reboot();
        self.outside = Some(self.node.outside().serve(80, "outside"));
        (self.flushed, self.renumbered, self.number) = (false, false, FIRST_NUMBER);
    }

    /// Empties a third of the files that calls write, as a power cut may. Returns the paths of the others.
    pub fn tear_files(&self, seed: u64) -> BTreeSet<String> {
        let mut random = fastrand::Rng::with_seed(seed);
        let files = self.node.sh("find /var/lib -type f ! -name install.json | sort");
        let (torn, whole): (BTreeSet<_>, _) =
            files.lines().map(str::to_owned).partition(|_| random.u8(..3) == 0);
        torn.iter().for_each(|path| self.node.write(path, ""));
        whole
    }

    /// The kernel under the node does not restart, so files have to be dated back to look older than
    /// the boot. `claims` is a shell pattern.
    pub fn date_before_boot(&self, claims: &str) {
        self.node.sh(&format!("touch --no-create -d 2001-01-01 /var/lib/cni/results/* {claims}"));
    }
}
