//! Whether another firewall's forward chain drops a sandbox's traffic. An imagined packet walks the
//! rules. Only interfaces, addresses and connection state are understood: any other test may hold
//! or not.

use super::Finding;
use crate::model::Family;
use nix::libc::IFNAMSIZ;
use std::collections::HashMap;
use std::net::IpAddr;

/// The chain in which firewalld rejects other programs' DNAT, if `StrictForwardPorts` is set.
pub const STRICT_CHAIN: &str = "filter_FORWARD_dnat";
pub const STRICT_FORWARD_PORTS: &str =
    "firewalld rejects them under StrictForwardPorts; set that to no in /etc/firewalld/firewalld.conf";
/// The kernel's own limit on nested jumps.
const MAX_DEPTH: usize = 16;
const NFPROTO_IPV4: u8 = 2;
const NFPROTO_IPV6: u8 = 10;
/// `NF_CT_STATE_BIT(IP_CT_NEW)`.
const STATE_NEW: u32 = 1 << 3;
/// `XT_CONNTRACK_STATE_DNAT`. Only iptables counts DNAT among the states.
const STATE_DNAT: u32 = 1 << 7;
/// `IPS_DST_NAT`.
const STATUS_DNAT: u32 = 1 << 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// As nft writes it: `ip`, `ip6` or `inet`.
    pub family: &'static str,
    pub name: String,
    /// The chains on the forward hook, each with whether its policy is to drop.
    pub hooked: Vec<(String, bool)>,
    pub chains: HashMap<String, Vec<Rule>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub tests: Vec<Test>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// The start of the field, after the mask, is `value`.
    Equals {
        field: Field,
        mask: Option<Vec<u8>>,
        value: Vec<u8>,
        negated: bool,
    },
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    InputName,
    OutputName,
    InputIndex,
    OutputIndex,
    Family,
    /// From this offset in the IP header.
    Header(usize),
    State,
    IptablesState,
    Status,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    Continue,
}

/// An interface's name and index.
pub type Interface = (String, u32);

/// The first packet of a connection between a sandbox and a far host.
#[derive(Clone, Debug)]
pub struct Packet {
    pub sandbox: IpAddr,
    pub bridge: Interface,
    pub uplink: Option<Interface>,
    /// The packet comes to a mapped port. Otherwise the sandbox sends it.
    pub inbound: bool,
}

impl Packet {
    fn field(&self, field: Field) -> Option<Vec<u8>> {
        let (near, far) = (Some(&self.bridge), self.uplink.as_ref());
        let (input, output) = if self.inbound { (far, near) } else { (near, far) };
        let name = |(name, _): &Interface| name.bytes().chain([0; IFNAMSIZ]).take(IFNAMSIZ).collect();
        let number = |number: u32| number.to_ne_bytes().to_vec();
        let if_inbound = |bit: u32| if self.inbound { bit } else { 0 };
        match field {
            Field::InputName => input.map(name),
            Field::OutputName => output.map(name),
            Field::InputIndex => input.map(|(_, index)| number(*index)),
            Field::OutputIndex => output.map(|(_, index)| number(*index)),
            Field::Family => Some(vec![Family::of(self.sandbox).pick(NFPROTO_IPV4, NFPROTO_IPV6)]),
            Field::Header(offset) => self.address_at(offset),
            Field::State => Some(number(STATE_NEW)),
            Field::IptablesState => Some(number(STATE_NEW | if_inbound(STATE_DNAT))),
            Field::Status => Some(number(if_inbound(STATUS_DNAT))),
        }
    }

    /// The far host has an address for documentation, which stands for any that no rule singles out.
    fn address_at(&self, offset: usize) -> Option<Vec<u8>> {
        let (start, near, far) = match self.sandbox {
            IpAddr::V4(v4) => (12, v4.octets().to_vec(), vec![203, 0, 113, 1]),
            IpAddr::V6(v6) => (8, v6.octets().to_vec(), (0x3fff_u128 << 112 | 1).to_be_bytes().to_vec()),
        };
        let addresses = if self.inbound { [far, near] } else { [near, far] }.concat();
        addresses.get(offset.checked_sub(start)?..).map(Vec::from)
    }

    fn passes(&self, test: &Test) -> Option<bool> {
        let Test::Equals { field, mask, value, negated } = test else { return None };
        let mut bytes = self.field(*field)?.get(..value.len())?.to_vec();
        bytes.iter_mut().zip(mask.iter().flatten()).for_each(|(byte, mask)| *byte &= mask);
        Some((bytes == *value) != *negated)
    }
}

/// The ends that a chain may bring a packet to.
#[derive(Clone, Copy, Debug, Default)]
struct Fates {
    accepted: bool,
    returned: bool,
    /// By a rule that holds for certain.
    dropped: bool,
}

struct Walk<'a> {
    table: &'a Table,
    packet: &'a Packet,
    /// The chains walked so far. Walking them again at each jump could take exponential time.
    known: HashMap<&'a str, Fates>,
}

impl<'a> Walk<'a> {
    fn chain(&mut self, name: &'a str, depth: usize) -> Fates {
        if let Some(fates) = self.known.get(name) {
            return *fates;
        }
        let fates = self.rules(self.table.chains.get(name).map_or(&[], Vec::as_slice), depth);
        self.known.insert(name, fates);
        fates
    }

    fn rules(&mut self, rules: &'a [Rule], depth: usize) -> Fates {
        let mut fates = Fates::default();
        for rule in rules.iter().filter(|_| depth <= MAX_DEPTH) {
            let results: Vec<_> = rule.tests.iter().map(|test| self.packet.passes(test)).collect();
            if results.contains(&Some(false)) {
                continue;
            }
            let own = match &rule.action {
                Action::Continue => continue,
                Action::Accept => Fates { accepted: true, ..Fates::default() },
                Action::Drop => Fates { dropped: true, ..Fates::default() },
                Action::Return => Fates { returned: true, ..Fates::default() },
                Action::Jump(chain) | Action::Goto(chain) => self.chain(chain, depth + 1),
            };
            let (is_certain, comes_back) = (!results.contains(&None), matches!(rule.action, Action::Jump(_)));
            fates.accepted |= own.accepted;
            fates.returned |= own.returned && !comes_back;
            fates.dropped |= own.dropped && is_certain;
            if is_certain && !(comes_back && own.returned) {
                return fates;
            }
        }
        Fates { returned: true, ..fates }
    }
}

/// A problem where the packet is dropped for certain, and a warning where a rule that is not
/// understood may still let it through.
pub fn drops(table: &Table, packet: &Packet) -> Vec<Finding> {
    if table.family == Family::of(packet.sandbox).pick("ip6", "ip") {
        return Vec::new();
    }
    let mut walk = Walk { table, packet, known: HashMap::new() };
    let mut findings = Vec::new();
    for (chain, policy_drops) in &table.hooked {
        let fates = walk.chain(chain, 0);
        if fates.dropped || (fates.returned && *policy_drops) {
            let may_pass = fates.accepted || (fates.returned && !policy_drops);
            findings.push(finding(table, chain, packet, may_pass));
        }
    }
    findings
}

fn finding(table: &Table, chain: &str, packet: &Packet, may_pass: bool) -> Finding {
    let (Table { family, name, .. }, (bridge, _)) = (table, &packet.bridge);
    let (traffic, rule) = match packet.inbound {
        true => ("to mapped ports on", format!("oifname \"{bridge}\" ct status dnat accept")),
        false => ("from", format!("iifname \"{bridge}\" accept")),
    };
    let cause = format!(
        "the chain {chain} of the nftables table {family} {name} drops traffic {traffic} {bridge}{}",
        if may_pass { ", unless one of its narrower rules accepts it" } else { "" }
    );
    let remedy = match (name.as_str(), chain) {
        ("filter", "FORWARD") if *family != "inet" => {
            "run `allocnet gc`; if this stays, find the rule that drops with `iptables-save -t filter`".into()
        }
        ("firewalld", _) if packet.inbound && table.chains.contains_key(STRICT_CHAIN) => {
            STRICT_FORWARD_PORTS.into()
        }
        ("firewalld", _) => {
            "run `allocnet gc`; if this stays, let the subnet's firewalld zone forward".into()
        }
        _ => format!("put `{rule}` and `ct state established,related accept` at the top of that chain"),
    };
    Finding::problem(format!("{family} {name} {chain}"), cause, remedy).only_a_warning_if(may_pass)
}
