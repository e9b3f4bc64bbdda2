//! The iptables rules that let attachments through a FORWARD chain that drops. An accept in
//! allocnet's own table could not overrule that drop. Each rule is known by its comment.

pub mod openings;

use ipnetwork::IpNetwork;
use std::collections::BTreeSet;
use std::net::IpAddr;

pub const CHAIN: &str = "ALLOCNET-FORWARD";
/// Every comment starts with this, and holds no space.
pub const MARK: &str = "allocnet=";
/// The comment of the jump from FORWARD to [`CHAIN`].
pub const JUMP: &str = "allocnet=forward";

/// What another firewall lets through: one address, or a subnet behind a bridge. The first release
/// opened subnets on every interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    pub network: IpNetwork,
    pub bridge: Option<String>,
    /// The subnet of the cluster pool that `network` is in. Its addresses may connect to `network`.
    pub cluster_subnet: Option<IpNetwork>,
}

impl From<IpNetwork> for Opening {
    fn from(network: IpNetwork) -> Self {
        Self { network, bridge: None, cluster_subnet: None }
    }
}

impl Opening {
    pub fn of_address(address: IpAddr) -> Self {
        IpNetwork::from(address).into()
    }

    /// Nothing if iptables would read the bridge's name as a pattern, an option or several words.
    pub fn behind(bridge: &str, network: IpNetwork) -> Option<Self> {
        let is_plain = bridge.starts_with(|first: char| first.is_ascii_alphanumeric())
            && bridge.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        is_plain.then(|| Self { bridge: Some(bridge.into()), ..network.into() })
    }

    /// What joins a zone of firewalld, which knows traffic by its source alone.
    pub fn source(&self) -> IpNetwork {
        self.cluster_subnet.unwrap_or(self.network)
    }

    fn of_comment(comment: &str) -> Option<Self> {
        let (comment, cluster_subnet) = match comment.split_once('@') {
            Some((start, subnet)) => (start, Some(subnet.parse().ok()?)),
            None => (comment, None),
        };
        let mut parts = comment.splitn(3, ',').skip(1);
        let network: IpNetwork = parts.next()?.parse().ok()?;
        let opening = parts.next().map_or(Some(network.into()), |bridge| Self::behind(bridge, network))?;
        Some(Self { cluster_subnet, ..opening })
    }

    /// Comment and specification of each accept. Nothing else towards the network is accepted.
    fn accepts(&self) -> Vec<(String, String)> {
        let network = self.network;
        let [suffix, input, output] = [",", " -i ", " -o "]
            .map(|lead| self.bridge.as_ref().map_or(String::new(), |bridge| format!("{lead}{bridge}")));
        let pool = self.cluster_subnet.map_or(String::new(), |subnet| format!("@{subnet}"));
        [
            ("from", format!("-s {network}{input}")),
            ("established", format!("-d {network}{output} -m conntrack --ctstate RELATED,ESTABLISHED")),
            ("mapped", format!("-d {network}{output} -m conntrack --ctstate DNAT")),
        ]
        .into_iter()
        .chain(self.cluster_subnet.map(|subnet| ("pool", format!("-s {subnet} -d {network}{output}"))))
        .map(|(kind, matches)| {
            let comment = format!("{MARK}{kind},{network}{suffix}{pool}");
            let rule = format!("{matches} -m comment --comment {comment} -j ACCEPT");
            (comment, rule)
        })
        .collect()
    }
}

/// What one family's filter table has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Present {
    /// The comments of allocnet's rules, in FORWARD and in [`CHAIN`].
    pub comments: BTreeSet<String>,
    pub chains: BTreeSet<String>,
}

fn admin_comment(chain: &str) -> String {
    format!("{MARK}admin:{chain}")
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

    /// The openings that have at least one of their rules.
    pub fn openings(&self) -> BTreeSet<Opening> {
        self.comments.iter().filter_map(|comment| Opening::of_comment(comment)).collect()
    }

    pub fn has(&self, opening: &Opening) -> bool {
        opening.accepts().iter().all(|(comment, _)| self.comments.contains(comment))
    }

    /// Whether FORWARD leads to allocnet's chain, and allocnet's chain to the admin chain.
    pub fn leads_to(&self, admin_chain: &str) -> bool {
        self.comments.contains(JUMP) && self.comments.contains(&admin_comment(admin_chain))
    }

    /// The `iptables-restore` lines that add the missing chains and jumps.
    pub fn linking(&self, admin_chains: &BTreeSet<&str>) -> Vec<String> {
        if admin_chains.iter().all(|admin| self.leads_to(admin)) {
            return Vec::new();
        }
        let missing = admin_chains.iter().chain([&CHAIN]).filter(|chain| !self.chains.contains(**chain));
        // `-N` and not `:NAME`, which would empty a chain that somebody made a moment ago.
        let mut lines: Vec<String> = missing.map(|chain| format!("-N {chain}")).collect();
        for admin in admin_chains {
            let comment = admin_comment(admin);
            if !self.comments.contains(&comment) {
                lines.push(format!("-I {CHAIN} 1 -m comment --comment {comment} -j {admin}"));
            }
        }
        if !self.comments.contains(JUMP) {
            lines.push(format!("-I FORWARD 1 -m comment --comment {JUMP} -j {CHAIN}"));
        }
        lines
    }

    /// The lines that add an opening's missing accepts.
    pub fn additions(&self, opening: &Opening) -> Vec<String> {
        let missing = opening.accepts().into_iter().filter(|(comment, _)| !self.comments.contains(comment));
        missing.map(|(_, rule)| format!("-A {CHAIN} {rule}")).collect()
    }

    /// The lines that remove an opening's accepts.
    pub fn removals(&self, opening: &Opening) -> Vec<String> {
        let rules = opening.accepts().into_iter().filter(|(comment, _)| self.comments.contains(comment));
        rules.map(|(_, rule)| format!("-D {CHAIN} {rule}")).collect()
    }
}

/// Whether `iptables-save` gave up on the table, as it does once nft has loaded a saved copy of it.
pub fn is_refused(saved: &str) -> bool {
    saved.lines().any(|line| line.starts_with("# Table") && line.contains("incompatible"))
}
