//! Under the reference macvlan, ADD claims an address of a LAN pool, or DEL gives it up. The fault is
//! in the plugin, which may die between any two of its requests to the daemon.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::site::*;
use crate::fixtures::*;
use crate::running::Daemon;
use crate::strace::{Fault, Point, Probe};
use crate::sweep::{Breadth, Subject, sweep};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Sequel {
    /// The runtime repeats a call that failed.
    Retry,
    /// Another node wants the address, and then the runtime sends DEL.
    Rival,
    /// The sandbox goes with no DEL.
    Gc,
}

struct Stage {
    verb: &'static str,
    bystander: (Sandbox, IpAddr),
    baseline: BTreeSet<String>,
    _daemons: [Daemon; 2],
    /// It has the bystander and the victim.
    home: Member,
    rival: Member,
    site: Site,
}

fn macvlan() -> Network {
    let ipam = json!({"type": "allocnet", "clusterPool": "home"});
    single_plugin(Role::Native, json!({"type": "macvlan", "master": "lan0", "ipam": ipam}))
}

/// The server has no allocs, so these are containers that Nomad does not know.
fn container(node: &Node) -> Sandbox {
    node.sandbox_named(&alloc_id()[24..])
}

/// ADD has a time limit, which a busy machine can exceed.
#[track_caller]
fn attach(node: &Node, sandbox: &Sandbox) -> IpAddr {
    let add = || {
        // macvlan 1.3.0 can leave its interface behind when its IPAM plugin fails.
        node.inside(sandbox).sh("ip link delete eth0 2>/dev/null || true");
        node.add(&macvlan(), sandbox)
    };
    (0..4).map(|_| add()).find(|outcome| outcome.status.success()).unwrap_or_else(add).ipv4()
}

impl Stage {
    fn new(verb: &'static str) -> Self {
        let site = Site::start();
        site.pool("create home 198.18.0.0/24 --lan --range 198.18.0.100-198.18.0.101").ok();
        let [home, rival] = ["198.18.0.11", "198.18.0.12"].map(|underlay| site.member(underlay));
        let _daemons = [&home, &rival].map(|member| site.daemon(member, "--interval 1s --grace 300ms"));
        let sandbox = container(&home.node);
        let address = attach(&home.node, &sandbox);
        home.node.gc();
        Self {
            verb,
            bystander: (sandbox, address),
            baseline: home.node.inventory(),
            _daemons,
            home,
            rival,
            site,
        }
    }

    fn operate(&self, probe: Probe) -> (Sandbox, Outcome) {
        let (node, network, victim) = (&self.home.node, macvlan(), container(&self.home.node));
        if self.verb == "DEL" {
            attach(node, &victim);
        }
        let mut plugin = node.plugin_command(&network, "macvlan", self.verb, &victim);
        plugin.env("CNI_PATH", probe.plugin_folder(node, "allocnet", self.verb));
        let outcome =
            node.spawn(&mut plugin).feed(first_stdin(&network, &victim).to_string().as_bytes()).finish();
        (victim, outcome)
    }

    #[track_caller]
    fn assert_answers(&self, node: &Node, sandbox: &Sandbox, address: IpAddr) {
        wait_until(&format!("the router reaches {address}"), || {
            exchange(&self.site.router.host(), &node.inside(sandbox), address, 1500).is_ok()
        });
    }

    /// The ID of each claim's holder, by its address.
    fn holders(&self) -> Vec<(IpAddr, String)> {
        let shown = self.site.pool("show home --json").json();
        let claims = shown["addresses"].as_array().unwrap().iter();
        claims.map(|claim| (ip(text(&claim["address"])), text(&claim["alloc_id"]).to_owned())).collect()
    }

    /// Whatever address the victim's sandbox has is claimed for it.
    fn assert_is_claimed(&self, victim: &Sandbox) {
        let (holders, links) = (self.holders(), self.home.node.inside(victim).ip("-4 address show"));
        for used in links.iter().flat_map(|link| link["addr_info"].as_array().unwrap()) {
            let claim = (ip(text(&used["local"])), victim.id.clone());
            assert!(holders.contains(&claim), "{claim:?} is in use, and Nomad has {holders:?}");
        }
    }

    fn follow(&self, (victim, outcome): (Sandbox, Outcome), sequel: Sequel) {
        let node = &self.home.node;
        self.assert_is_claimed(&victim);
        match sequel {
            Sequel::Retry if self.verb == "ADD" => {
                let address = if outcome.status.success() { outcome.ipv4() } else { attach(node, &victim) };
                self.assert_answers(node, &victim, address);
                self.assert_is_claimed(&victim);
            }
            Sequel::Rival => {
                let (rival, theirs) = (&self.rival.node, container(&self.rival.node));
                let added = rival.add(&macvlan(), &theirs);
                if added.status.success() {
                    self.assert_answers(rival, &theirs, added.ipv4());
                }
                self.assert_is_claimed(&victim);
                rival.del(&macvlan(), &theirs).ok();
                rival.unlink(&theirs);
            }
            Sequel::Retry | Sequel::Gc => {}
        }
        if sequel != Sequel::Gc {
            node.del(&macvlan(), &victim).ok();
        }
        node.unlink(&victim);

        let (sandbox, address) = &self.bystander;
        wait_until("only the bystander has a claim", || {
            node.gc();
            self.holders() == [(*address, sandbox.id.clone())]
        });
        node.gc();
        let mut changed = &node.inventory() ^ &self.baseline;
        // The daemon runs on, and may be writing a note. Its draft is gone at a second look.
        let is_notes_draft = |line: &str| line.contains("/allocnet/notes/") && line.ends_with(".tmp");
        changed.retain(|line| !is_notes_draft(line) || node.inventory().contains(line));
        assert!(changed.is_empty(), "left or lost: {changed:#?}");
        self.assert_answers(node, sandbox, *address);
    }
}

impl Subject for Stage {
    type Sequel = Sequel;
    const SEQUELS: &[Sequel] = &[Sequel::Retry, Sequel::Rival, Sequel::Gc];
    const COPIES: usize = 3;

    fn find_points(&mut self) -> Vec<Point> {
        let (victim, outcome) = self.operate(Probe::Observe(0));
        let points = Probe::Observe(0).points(&self.home.node);
        self.follow((victim, outcome.success()), Sequel::Retry);
        points
    }

    fn trial(&mut self, point: &Point, fault: Fault, sequel: Sequel) -> bool {
        let operated = self.operate(Probe::Strike(point, fault));
        let hit = point.was_hit(&self.home.node);
        self.follow(operated, sequel);
        hit
    }
}

#[test]
fn claiming() {
    sweep(Breadth::OneSequel, || Stage::new("ADD"));
}

#[test]
fn releasing() {
    sweep(Breadth::OneSequel, || Stage::new("DEL"));
}
