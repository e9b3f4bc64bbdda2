//! One container: what the runtime does with it, and what the model knows of it.

use std::fs;
use std::net::IpAddr;

use crate::fixtures::*;
use crate::operation::File;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Plan {
    pub number: u32,
    /// Its ID is a UUID, as a Nomad alloc's.
    pub is_alloc: bool,
    pub has_task: bool,
    pub port: Option<u16>,
}

impl Plan {
    pub fn id(&self) -> String {
        match self.is_alloc {
            true => format!("{:08x}-0000-4000-8000-000000000000", self.number),
            false => format!("container-{:08x}", self.number),
        }
    }

    /// Only two Nomad allocs may claim one port.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.port.is_some() && self.port == other.port && !(self.is_alloc && other.is_alloc)
    }
}

pub struct Workload {
    pub plan: Plan,
    pub sandbox: Sandbox,
    /// What its last ADD returned.
    pub addresses: Vec<IpAddr>,
    /// The next ADD must return the same addresses.
    pub keeps_addresses: bool,
    pub from_earlier_boot: bool,
    /// Its record was torn since its last ADD, so only what the kernel held is known of it.
    pub torn: bool,
    /// Its rules were flushed too, so nothing on the node knows of its port and masquerade.
    pub stripped: bool,
    /// One of its files was torn at some time.
    damaged: bool,
    veth: String,
    running: Option<(Server, Option<Process>)>,
}

impl Workload {
    pub fn new(plan: Plan) -> Self {
        let ports = plan.port.map(|port| tcp(port, 80));
        Self {
            plan,
            sandbox: Sandbox::named(&plan.id()).with_ports(ports),
            addresses: Vec::new(),
            keeps_addresses: false,
            from_earlier_boot: false,
            torn: false,
            stripped: false,
            damaged: false,
            veth: String::new(),
            running: None,
        }
    }

    pub fn id(&self) -> &str {
        &self.sandbox.id
    }

    pub fn is_live(&self) -> bool {
        self.running.is_some()
    }

    /// A refused ADD is the caller's to judge, and to follow with DEL.
    pub fn add(&mut self, node: &Node, network: &Network) -> Outcome {
        let (server, task) = self.running.take().unwrap_or_else(|| {
            node.create(&self.sandbox);
            // A connection that a flush cuts off while it closes would keep the namespace for minutes.
            node.inside(&self.sandbox)
                .enter(|| fs::write("/proc/sys/net/ipv4/tcp_orphan_retries", "1"))
                .unwrap();
            (node.inside(&self.sandbox).serve(80, self.id()), None)
        });
        let outcome = node.add(network, &self.sandbox);
        let start_task = || self.plan.has_task.then(|| node.start_task(&self.sandbox));
        self.running = Some((server, task.or_else(start_task)));
        if outcome.status.success() {
            let (id, addresses) = (self.id(), outcome.addresses());
            assert!(!addresses.is_empty(), "{outcome:#?}");
            if self.keeps_addresses {
                assert_eq!(addresses, self.addresses, "{id} got other addresses");
            }
            self.addresses = addresses;
            self.veth = text(&outcome.json()["interfaces"][1]["name"]).to_owned();
            self.keeps_addresses = true;
            (self.from_earlier_boot, self.torn, self.stripped) = (false, false, false);
        }
        outcome
    }

    pub fn del(self, node: &Node, network: &Network) {
        node.del(network, &self.sandbox).ok();
        assert!(!node.veths().contains(&self.veth), "DEL left a veth");
        if self.is_live() {
            node.unlink(&self.sandbox);
        }
    }

    pub fn lose(&mut self, node: &Node) {
        if self.damaged {
            age_claims(node, &self.addresses);
        }
        self.stop();
        node.unlink(&self.sandbox);
        wait_until("the veth is gone", || !node.veths().contains(&self.veth));
    }

    pub fn stop(&mut self) {
        self.running = None;
        self.keeps_addresses &= !self.damaged;
    }

    pub fn tear(&mut self, node: &Node, file: File) {
        let path = match file {
            File::Record => format!("{RECORDS}/nomad:{}:eth0.json", self.id()),
            File::Claim => format!("{CLAIMS}/{}", self.addresses[0]),
        };
        let whole = node.read(&path);
        // A record is cut in half, and a claim, which is one short write, is emptied.
        let kept = if file == File::Record { whole.len() / 2 } else { 0 };
        node.write(&path, &whole[..kept]);
        self.damaged = true;
        self.torn |= file == File::Record;
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged
    }
}

/// A claim that no record explains is left alone for a minute. This lets that time pass.
pub fn age_claims(node: &Node, addresses: &[IpAddr]) {
    if !addresses.is_empty() {
        node.age_claims(&addresses.iter().map(|ip| format!("{CLAIMS}/{ip} ")).collect::<String>());
    }
}
