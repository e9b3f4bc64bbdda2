//! The iptables rules that let a subnet through a FORWARD chain that drops. An accept in
//! allocnet's own table could not overrule that drop. Each rule is known by its comment.

use ipnetwork::IpNetwork;
use std::collections::BTreeSet;

pub const CHAIN: &str = "ALLOCNET-FORWARD";
/// Every comment starts with this, and holds no space.
pub const MARK: &str = "allocnet=";
const JUMP: &str = "allocnet=forward";

/// What one family's filter table must let through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub admin_chains: BTreeSet<String>,
    pub subnets: BTreeSet<IpNetwork>,
}

/// What one family's filter table has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Present {
    /// The comments of allocnet's rules, in FORWARD and in [`CHAIN`].
    pub comments: BTreeSet<String>,
    pub chains: BTreeSet<String>,
}

impl Present {
    /// Reads the output of `iptables-save -t filter`.
    pub fn parse(saved: &str) -> Self {
        let chains = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
        let words = saved.split_whitespace().map(|word| word.trim_matches('"'));
        Self {
            comments: words.filter(|word| word.starts_with(MARK)).map(String::from).collect(),
            chains: chains.map(String::from).collect(),
        }
    }

    pub fn subnets(&self) -> BTreeSet<IpNetwork> {
        self.comments.iter().filter_map(|comment| comment.rsplit_once(',')?.1.parse().ok()).collect()
    }
}

/// Whether `iptables-save` gave up on the table, as it does once nft has loaded a saved copy of it.
pub fn is_refused(saved: &str) -> bool {
    saved.lines().any(|line| line.starts_with("# Table") && line.contains("incompatible"))
}

/// Comment and specification of each accept. Nothing else towards the subnet is accepted.
fn accepts(subnet: IpNetwork) -> [(String, String); 3] {
    [
        ("from", format!("-s {subnet}")),
        ("established", format!("-d {subnet} -m conntrack --ctstate RELATED,ESTABLISHED")),
        ("mapped", format!("-d {subnet} -m conntrack --ctstate DNAT")),
    ]
    .map(|(kind, matches)| {
        let comment = format!("{MARK}{kind},{subnet}");
        let rule = format!("{matches} -m comment --comment {comment} -j ACCEPT");
        (comment, rule)
    })
}

/// The `iptables-restore` lines that add what is missing.
pub fn additions(wanted: &Wanted, present: &Present) -> Vec<String> {
    let mut lines = Vec::new();
    let chains = wanted.admin_chains.iter().map(String::as_str).chain([CHAIN]);
    // `-N` and not `:NAME`, which would empty a chain that somebody made a moment ago.
    lines.extend(chains.filter(|chain| !present.chains.contains(*chain)).map(|chain| format!("-N {chain}")));
    for admin in &wanted.admin_chains {
        let comment = format!("{MARK}admin:{admin}");
        if !present.comments.contains(&comment) {
            lines.push(format!("-I {CHAIN} 1 -m comment --comment {comment} -j {admin}"));
        }
    }
    let missing = wanted.subnets.iter().flat_map(|subnet| accepts(*subnet));
    let missing = missing.filter(|(comment, _)| !present.comments.contains(comment));
    lines.extend(missing.map(|(_, rule)| format!("-A {CHAIN} {rule}")));
    if !present.comments.contains(JUMP) {
        lines.push(format!("-I FORWARD 1 -m comment --comment {JUMP} -j {CHAIN}"));
    }
    lines
}

/// Whether every rule is there. Only the comments of `present` count.
pub fn is_complete(wanted: &Wanted, present: &Present) -> bool {
    additions(wanted, present).iter().all(|line| line.starts_with("-N "))
}

/// The `iptables-restore` lines that remove a subnet's accepts.
pub fn removals(subnet: IpNetwork, present: &Present) -> Vec<String> {
    let rules = accepts(subnet).into_iter().filter(|(comment, _)| present.comments.contains(comment));
    rules.map(|(_, rule)| format!("-D {CHAIN} {rule}")).collect()
}
