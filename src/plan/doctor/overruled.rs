//! The operator's iptables rules that hold under the reference plugins and not under allocnet.
//! allocnet's DNAT runs before the nat table, its masquerade runs after that table, and its accepts
//! come first in FORWARD.

use super::Finding;
use crate::model::{Socket, listed, subnet_of};
use crate::rules::forwarding::CHAIN;
use crate::rules::saved_table::{Packet, Rule, Table, Test};
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

const HOSTPORTS: &str = "CNI-HOSTPORT-DNAT";

#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub socket: Socket,
    pub target: SocketAddr,
    /// allocnet, and not the reference portmap, already serves this port.
    pub is_own: bool,
}

/// A sandbox's address, with the destinations that `noMasquerade` exempts for it.
pub type Masqueraded = (IpAddr, Vec<IpNetwork>);

/// One family's traffic on a host.
#[derive(Debug, Default)]
pub struct Scene {
    pub ports: Vec<Port>,
    pub masqueraded: Vec<Masqueraded>,
    /// The addresses that the reference plugins let out through FORWARD.
    pub forwarded: BTreeSet<IpAddr>,
    /// The host's addresses, each with its interface.
    pub addresses: Vec<(IpNetwork, String)>,
    pub uplink: Option<String>,
    /// The reference portmap's mappings are allocnet's, or are about to be.
    pub replaces_reference: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Unhides,
    ChangesOwner,
    Masquerades,
    Unblocks,
    LetsOut,
}

/// Each rule that stops counting, with the ports or subnets for which it does.
#[derive(Debug, Default)]
pub struct Overruled(BTreeMap<(Effect, String), BTreeSet<String>>);

impl Scene {
    /// The host's own address in the sandbox's subnet, and the interface that has it.
    fn gateway(&self, sandbox: IpAddr) -> Option<&(IpNetwork, String)> {
        self.addresses.iter().filter(|(own, _)| own.contains(sandbox)).max_by_key(|(own, _)| own.prefix())
    }

    fn bridge(&self, sandbox: IpAddr) -> Option<&str> {
        self.gateway(sandbox).map(|(_, name)| name.as_str())
    }

    fn subnet(&self, sandbox: IpAddr) -> IpNetwork {
        self.gateway(sandbox).map_or(sandbox.into(), |(own, _)| subnet_of(*own))
    }
}

fn is_exemption(rule: &Rule) -> bool {
    ["ACCEPT", "RETURN"].contains(&rule.target)
}

fn is_drop(rule: &Rule) -> bool {
    ["DROP", "REJECT"].contains(&rule.target)
}

/// Whether `rule` only concerns traffic that allocnet does not masquerade either.
fn is_replaced(rule: &Rule, subnet: IpNetwork, bridge: Option<&str>, exempt: &[IpNetwork]) -> bool {
    let within =
        |inner: &IpNetwork, outer: &IpNetwork| outer.prefix() <= inner.prefix() && outer.contains(inner.ip());
    let names_no_destination = !rule.demands().any(|test| matches!(test, Test::Destination(_)));
    (names_no_destination && !exempt.is_empty())
        || rule.demands().any(|test| match test {
            Test::Destination(to) => {
                to.ip().is_multicast() || exempt.iter().chain([&subnet]).any(|own| within(to, own))
            }
            Test::Output(name) => name == "lo" || Some(name.as_str()) == bridge,
            _ => false,
        })
}

impl Overruled {
    fn note(&mut self, effect: Effect, rule: &str, victim: impl ToString) {
        self.0.entry((effect, rule.into())).or_default().insert(victim.to_string());
    }

    pub fn search_nat(&mut self, scene: &Scene, nat: &Table) {
        let everywhere: Vec<IpAddr> = scene.addresses.iter().map(|(own, _)| own.ip()).collect();
        for chain in ["PREROUTING", "OUTPUT"] {
            let end = nat.jump(chain, HOSTPORTS);
            let ahead = |socket: Option<&Socket>| {
                let exact = socket.map(|socket| &socket.host_ip).filter(|address| !address.is_unspecified());
                let packet = Packet {
                    destinations: exact.map_or(&everywhere, std::slice::from_ref),
                    protocol: socket.map(|socket| socket.protocol),
                    port: socket.map(|socket| socket.host_port),
                    is_for_the_host: true,
                    ..Packet::default()
                };
                // A port that Docker has published stays Docker's.
                let endings =
                    nat.follow(chain, &packet, &|name| [HOSTPORTS, "DOCKER"].contains(&name)).endings;
                endings
                    .into_iter()
                    .filter(move |(at, _)| end.is_none_or(|end| *at < end))
                    .map(|(_, rule)| rule)
            };
            for port in &scene.ports {
                for rule in ahead(Some(&port.socket)) {
                    let effect = if is_exemption(rule) { Effect::Unhides } else { Effect::ChangesOwner };
                    self.note(effect, rule.text, port.socket);
                }
            }
            // Before the switch, a rule may also wait for a port that no alloc has at the moment.
            if scene.replaces_reference && end.is_some() && !scene.ports.iter().any(|port| port.is_own) {
                for rule in ahead(None).filter(|rule| is_exemption(rule)) {
                    self.0.entry((Effect::Unhides, rule.text.into())).or_default();
                }
            }
        }
        for (address, exempt) in &scene.masqueraded {
            let (packet, subnet) =
                (Packet { source: Some(*address), ..Packet::default() }, scene.subnet(*address));
            for (_, rule) in nat.follow("POSTROUTING", &packet, &|name| name.starts_with("CNI-")).endings {
                if is_exemption(rule) && !is_replaced(rule, subnet, scene.bridge(*address), exempt) {
                    self.note(Effect::Masquerades, rule.text, subnet);
                }
            }
        }
    }

    pub fn search_filter(&mut self, scene: &Scene, filter: &Table) {
        let (own_jump, to_admin) = (filter.jump("FORWARD", CHAIN), filter.jump("FORWARD", "CNI-FORWARD"));
        // Rules ahead of allocnet's jump go on counting, and so do the admin chain and `ingressPolicy`.
        let is_passed = |at: usize| own_jump.is_none_or(|own| at > own) && Some(at) != to_admin;
        let skips = |name: &str| name == CHAIN || name.starts_with("CNI-ISOLATION");
        for port in &scene.ports {
            let packet = Packet {
                destinations: &[port.target.ip()],
                input: scene.uplink.as_deref(),
                output: scene.bridge(port.target.ip()),
                protocol: Some(port.socket.protocol),
                port: Some(port.target.port()),
                is_translated: true,
                ..Packet::default()
            };
            let path = filter.follow("FORWARD", &packet, &skips);
            // allocnet's accepts exist to pass a blanket drop, so only a targeted drop counts for its ports.
            let is_targeted = |rule: &Rule| {
                rule.demands().any(|test| matches!(test, Test::Ports(_) | Test::Destination(_)))
            };
            for (at, rule) in path.endings {
                if is_drop(rule) && is_passed(at) && (!port.is_own || is_targeted(rule)) {
                    self.note(Effect::Unblocks, rule.text, port.socket);
                }
            }
            if path.meets_drop_policy && !port.is_own {
                self.note(Effect::Unblocks, "-P FORWARD DROP", port.socket);
            }
        }
        for address in &scene.forwarded {
            let packet =
                Packet { source: Some(*address), input: scene.bridge(*address), ..Packet::default() };
            for (at, rule) in filter.follow("FORWARD", &packet, &skips).endings {
                if is_drop(rule) && is_passed(at) {
                    self.note(Effect::LetsOut, rule.text, scene.subnet(*address));
                }
            }
        }
    }

    /// `settings` is the path of the settings file.
    pub fn findings(&self, settings: &str) -> Vec<Finding> {
        let to_admin_chain = "move the rule into the chain that the key `iptablesAdminChainName` names; Nomad's is NOMAD-ADMIN";
        let finding = |((effect, rule), victims): (&(Effect, String), &BTreeSet<String>)| {
            let victims = if victims.is_empty() { "any port that it covers".into() } else { listed(victims) };
            let (table, outcome, remedy) = match effect {
                Effect::Unhides => (
                    "nat",
                    format!("opens {victims}"),
                    format!("name the addresses that may serve mapped ports in `publishOn`, in {settings}"),
                ),
                Effect::ChangesOwner => (
                    "nat",
                    format!("gives {victims} to the workload that maps it"),
                    format!("move that workload, and list the port in `reservedPorts`, in {settings}"),
                ),
                Effect::Masquerades => (
                    "nat",
                    format!("masquerades that traffic from {victims}"),
                    format!("list its destinations in `noMasquerade`, in {settings}"),
                ),
                Effect::Unblocks => ("filter", format!("opens {victims}"), to_admin_chain.into()),
                Effect::LetsOut => {
                    ("filter", format!("lets that traffic out of {victims}"), to_admin_chain.into())
                }
            };
            let cause =
                format!("`{rule}` in iptables' {table} table stops counting under allocnet, which {outcome}");
            Finding::warning(rule, cause, remedy)
        };
        self.0.iter().map(finding).collect()
    }
}
