//! One container: what the runtime does with it, and what the model knows of it.

use std::fs;
use std::net::IpAddr;

use crate::evidence::{Claim, Evidence};
use crate::fixtures::*;
use crate::operation::{File, Maker, Plan};

pub struct Workload {
    pub plan: Plan,
    pub sandbox: Sandbox,
    /// What its last ADD returned.
    pub addresses: Vec<IpAddr>,
    /// Nothing has had the right to give its addresses away.
    pub keeps_addresses: bool,
    pub from_earlier_boot: bool,
    /// A pass has freed its lease of an earlier boot, which leaves a hint.
    pub freed_after_reboot: bool,
    pub evidence: Evidence,
    /// The host's end of its veth, or the MAC of its macvlan interface.
    link: String,
    /// It is there for as long as the sandbox is.
    server: Option<Server>,
    task: Option<Process>,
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
            freed_after_reboot: false,
            evidence: Evidence::default(),
            link: String::new(),
            server: None,
            task: None,
        }
    }

    pub fn id(&self) -> &str {
        &self.sandbox.id
    }

    pub fn is_live(&self) -> bool {
        self.server.is_some()
    }

    pub fn has_task(&self) -> bool {
        self.task.is_some()
    }

    pub fn record_path(&self) -> String {
        format!("{RECORDS}/{}:{}:eth0.json", self.plan.pool().network_name(), self.id())
    }

    pub fn claim_paths(&self) -> Vec<String> {
        let folder = self.plan.pool().claims_folder();
        self.addresses.iter().map(|address| format!("{folder}/{address}")).collect()
    }

    /// A refused ADD is the caller's to judge, and to follow with DEL.
    pub fn add(&mut self, node: &Node, network: &Network) -> Outcome {
        if !self.is_live() {
            self.keeps_addresses &= self.evidence.names_address();
            self.evidence.out_of_sight = false;
            self.server = Some(open(node, &self.sandbox));
        }
        let outcome = node.stay(|| node.add(network, &self.sandbox));
        if outcome.status.success() {
            self.attached(node, &outcome);
        }
        outcome
    }

    /// Moves to a second sandbox, unless ADD refuses that.
    pub fn replace(&mut self, node: &Node, network: &Network) -> Outcome {
        let second = self.sandbox.clone().with_path(&match self.sandbox.path.strip_suffix("-2") {
            Some(first) => first.to_owned(),
            None => format!("{}-2", self.sandbox.path),
        });
        let server = open(node, &second);
        let outcome = node.stay(|| node.add(network, &second));
        if !outcome.status.success() {
            node.unlink(&second);
            return outcome;
        }
        assert!(!self.has_task(), "{} was attached anew while its task ran: {outcome:#?}", self.id());
        let left = node.inside(&self.sandbox).sh("ip address");
        assert!(
            !outcome.addresses().iter().any(|address| mentions(&left, *address)),
            "both sandboxes of {} have its address:\n{left}",
            self.id()
        );
        self.server = Some(server);
        node.unlink(&std::mem::replace(&mut self.sandbox, second));
        self.keeps_addresses &= self.evidence.names_address();
        self.attached(node, &outcome);
        outcome
    }

    fn attached(&mut self, node: &Node, outcome: &Outcome) {
        let (addresses, interfaces) = (outcome.addresses(), &outcome.json()["interfaces"]);
        assert!(!addresses.is_empty(), "{outcome:#?}");
        if self.keeps_addresses {
            assert_eq!(addresses, self.addresses, "{} got other addresses", self.id());
        }
        let link = match self.plan.maker {
            Maker::Macvlan => &interfaces[0]["mac"],
            _ => &interfaces[1]["name"],
        };
        self.link = text(link).to_owned();
        self.addresses = addresses;
        (self.keeps_addresses, self.from_earlier_boot, self.freed_after_reboot) = (true, false, false);
        self.evidence = Evidence { out_of_sight: self.evidence.out_of_sight, ..Evidence::default() };
        if self.plan.has_task && !self.has_task() {
            self.task = Some(node.start_task(&self.sandbox));
        }
    }

    /// Whether the host still has a link to its sandbox.
    fn is_plugged_in(&self, node: &Node) -> bool {
        match self.plan.maker {
            _ if self.link.is_empty() => false,
            Maker::Macvlan => node.sh("bridge fdb show dev uplink").contains(&self.link),
            _ => node.veths().contains(&self.link),
        }
    }

    pub fn del(self, node: &Node, network: &Network) {
        // Without a bridge, a DEL that cannot see every sandbox cannot rule out a second user of the address.
        let may_doubt = self.evidence.only_by_claim || self.plan.maker == Maker::Macvlan;
        if self.is_live() && may_doubt && self.evidence.claim == Claim::Torn {
            // DEL may not know a torn claim as this container's, and then it is left alone for a minute.
            node.age_claims(&self.claim_paths().join(" "));
        }
        node.stay(|| {
            node.del(network, &self.sandbox).ok();
            assert!(!self.is_plugged_in(node), "DEL left the interface of {}", self.id());
            if self.is_live() {
                node.unlink(&self.sandbox);
            }
        });
    }

    pub fn stop_task(&mut self) {
        self.task = None;
    }

    pub fn power_off(&mut self) {
        (self.server, self.task) = (None, None);
    }

    pub fn lose(&mut self, node: &Node) {
        // A record knows its claim by the time, so back-dating the claim would make it a lease of its own.
        let is_whole = self.evidence.claim == Claim::Whole && !self.evidence.record_torn;
        if self.evidence.may_orphan_claim() && !(is_whole && node.exists(&self.record_path())) {
            // A claim that no record explains is left alone for a minute.
            node.age_claims(&self.claim_paths().join(" "));
        }
        self.power_off();
        node.stay(|| {
            node.unlink(&self.sandbox);
            wait_until("the sandbox is gone", || !self.is_plugged_in(node));
        });
    }

    pub fn tear(&mut self, node: &Node, file: File) {
        let path = match file {
            File::Record => self.record_path(),
            File::Claim => self.claim_paths().remove(0),
        };
        let Ok(whole) = node.enter(|| fs::read(&path)) else { return };
        // A record is cut in half, and a claim, which is one short write, is emptied.
        let kept = if file == File::Record { whole.len() / 2 } else { 0 };
        node.write(&path, &whole[..kept]);
        self.evidence.record_torn |= file == File::Record;
        // A wiped claim may be back, from a pass that ran beside other operations.
        if file == File::Claim {
            self.evidence.claim = Claim::Torn;
        }
    }
}

/// Makes the sandbox, with a server that answers with the container's ID.
fn open(node: &Node, sandbox: &Sandbox) -> Server {
    node.stay(|| {
        node.create(sandbox);
        // A connection that a flush cuts off while it closes would keep the namespace for minutes.
        node.inside(sandbox).enter(|| fs::write("/proc/sys/net/ipv4/tcp_orphan_retries", "1")).unwrap();
    });
    node.inside(sandbox).serve(80, &sandbox.id)
}
