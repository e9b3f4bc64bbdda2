//! A table as `iptables-save` prints it, and the rules in it that may decide a packet's fate.

use crate::model::Protocol;
use ipnetwork::IpNetwork;
use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Deeper than nftables allows jumps to nest.
const MAX_DEPTH: usize = 32;
const VERDICTS: [&str; 8] = ["ACCEPT", "DROP", "REJECT", "DNAT", "REDIRECT", "NETMAP", "SNAT", "MASQUERADE"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    Source(IpNetwork),
    Destination(IpNetwork),
    Input(String),
    Output(String),
    Protocol(String),
    Ports(Vec<RangeInclusive<u16>>),
    States(String),
    DestinationTypes(String),
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Rule<'a> {
    pub text: &'a str,
    /// Each test, and whether it is negated.
    tests: Vec<(Test, bool)>,
    pub target: &'a str,
    is_goto: bool,
}

/// The words of a line. A quoted comment is one word.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    line.split(move |letter: char| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        letter == ' ' && !is_quoted
    })
}

fn port_ranges(list: &str) -> Option<Vec<RangeInclusive<u16>>> {
    let range = |part: &str| {
        let (low, high) = part.split_once(':').unwrap_or((part, part));
        Some(low.parse().ok()?..=high.parse().ok()?)
    };
    list.split(',').map(range).collect()
}

impl<'a> Rule<'a> {
    /// The rule, and the chain that it is in.
    fn parse(text: &'a str) -> Option<(&'a str, Self)> {
        let mut words = words(text.strip_prefix("-A ")?).peekable();
        let (chain, mut rule, mut is_negated) = (words.next()?, Self { text, ..Self::default() }, false);
        while let Some(option) = words.next() {
            if option == "!" {
                is_negated = true;
                continue;
            }
            let is_value = |word: &&str| option == "--comment" || !word.starts_with(['-', '!']);
            let value = words.next_if(is_value).unwrap_or_default();
            let test = match option {
                "-j" | "-g" => return Some((chain, Self { target: value, is_goto: option == "-g", ..rule })),
                "-m" | "--comment" => continue,
                "-s" => value.parse().ok().map(Test::Source),
                "-d" => value.parse().ok().map(Test::Destination),
                "-i" => Some(Test::Input(value.into())),
                "-o" => Some(Test::Output(value.into())),
                "-p" => Some(Test::Protocol(value.into())),
                "--dport" | "--dports" => port_ranges(value).map(Test::Ports),
                "--ctstate" | "--state" => Some(Test::States(value.into())),
                "--dst-type" => Some(Test::DestinationTypes(value.into())),
                _ => None,
            };
            rule.tests.push((test.unwrap_or(Test::Other), std::mem::take(&mut is_negated)));
        }
        Some((chain, rule))
    }

    /// The tests that are not negated.
    pub fn demands(&self) -> impl Iterator<Item = &Test> {
        self.tests.iter().filter(|(_, is_negated)| !is_negated).map(|(test, _)| test)
    }
}

/// The first packet of a connection. What is left out may be anything.
#[derive(Clone, Debug, Default)]
pub struct Packet<'a> {
    pub source: Option<IpAddr>,
    /// The packet goes to one of these addresses.
    pub destinations: &'a [IpAddr],
    pub input: Option<&'a str>,
    pub output: Option<&'a str>,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    pub is_for_the_host: bool,
    pub is_translated: bool,
}

impl Packet<'_> {
    /// Nothing if too little is known of the packet or of the test.
    fn passes(&self, test: &Test) -> Option<bool> {
        let is_named = |name: &str, pattern: &str| {
            pattern.strip_suffix('+').map_or(name == pattern, |start| name.starts_with(start))
        };
        match test {
            Test::Source(network) => Some(network.contains(self.source?)),
            Test::Destination(network) => {
                let mut answers = self.destinations.iter().map(|address| network.contains(*address));
                answers.next().filter(|first| answers.all(|answer| answer == *first))
            }
            Test::Input(pattern) => Some(is_named(self.input?, pattern)),
            Test::Output(pattern) => Some(is_named(self.output?, pattern)),
            Test::Protocol(name) => Some(self.protocol?.name() == name),
            Test::Ports(ranges) => self.port.map(|port| ranges.iter().any(|range| range.contains(&port))),
            Test::States(states) => {
                Some(states.split(',').any(|state| state == "NEW" || (state == "DNAT" && self.is_translated)))
            }
            Test::DestinationTypes(types) => Some(
                types.split(',').any(|kind| kind == if self.is_for_the_host { "LOCAL" } else { "UNICAST" }),
            ),
            Test::Other => None,
        }
    }

    fn matches(&self, rule: &Rule) -> Option<bool> {
        let mut all = Some(true);
        for (test, is_negated) in &rule.tests {
            match self.passes(test) {
                Some(passes) if passes == *is_negated => return Some(false),
                Some(_) => {}
                None => all = None,
            }
        }
        all
    }
}

#[derive(Debug, Default)]
pub struct Table<'a> {
    chains: HashMap<&'a str, Vec<Rule<'a>>>,
    policies: HashMap<&'a str, &'a str>,
}

/// The rules that may end a packet's way through a built-in chain.
#[derive(Debug, Default)]
pub struct Path<'a> {
    /// Each rule with the position of the built-in chain's rule that leads to it.
    pub endings: Vec<(usize, &'a Rule<'a>)>,
    /// No rule ends the packet's way for certain, and the chain's policy drops.
    pub meets_drop_policy: bool,
}

struct Walk<'a, 'b> {
    table: &'a Table<'a>,
    packet: &'b Packet<'b>,
    skips: &'b dyn Fn(&str) -> bool,
    /// Whether each chain that was walked ends the packet's way. None is walked twice.
    seen: HashMap<&'a str, bool>,
    endings: Vec<(usize, &'a Rule<'a>)>,
}

impl<'a> Walk<'a, '_> {
    /// Whether a rule of the chain gives a verdict for certain.
    fn chain(&mut self, name: &'a str, entry: Option<usize>, depth: usize) -> bool {
        if let Some(ends) = self.seen.get(name) {
            return *ends;
        }
        let rules = self.table.chains.get(name).filter(|_| depth < MAX_DEPTH && !(self.skips)(name));
        let mut ends = false;
        for (position, rule) in rules.into_iter().flatten().enumerate() {
            let matches = self.packet.matches(rule);
            if matches == Some(false) {
                continue;
            }
            let (is_verdict, returns) = (VERDICTS.contains(&rule.target), rule.target == "RETURN");
            if is_verdict || (returns && entry.is_none()) {
                self.endings.push((entry.unwrap_or(position), rule));
            }
            let decides = is_verdict || self.chain(rule.target, entry.or(Some(position)), depth + 1);
            if matches.is_some() && (decides || returns || rule.is_goto) {
                ends = decides;
                break;
            }
        }
        self.seen.insert(name, ends);
        ends
    }
}

impl<'a> Table<'a> {
    pub fn parse(saved: &'a str) -> Self {
        let mut table = Self::default();
        for line in saved.lines() {
            if let Some((chain, rule)) = Rule::parse(line) {
                table.chains.entry(chain).or_default().push(rule);
            } else if let Some((chain, rest)) = line.strip_prefix(':').and_then(|rest| rest.split_once(' ')) {
                table.policies.insert(chain, rest.split(' ').next().unwrap_or_default());
            }
        }
        table
    }

    /// The position in `chain` of the first jump to `target`.
    pub fn jump(&self, chain: &str, target: &str) -> Option<usize> {
        self.chains.get(chain)?.iter().position(|rule| rule.target == target)
    }

    /// Follows the packet from a built-in chain, and not into the chains that `skips` names.
    pub fn follow(&'a self, chain: &'a str, packet: &Packet, skips: &dyn Fn(&str) -> bool) -> Path<'a> {
        let mut walk = Walk { table: self, packet, skips, seen: HashMap::new(), endings: Vec::new() };
        let ends = walk.chain(chain, None, 0);
        Path { endings: walk.endings, meets_drop_policy: !ends && self.policies.get(chain) == Some(&"DROP") }
    }
}
