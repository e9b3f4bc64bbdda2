//! Who holds a host port, and where a newcomer stands among its claimants.

use crate::model::{Binding, Family, Key, Mapping, Record, Socket};
use ipnetwork::IpNetwork;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

/// The gap that going first leaves, so that later waiters fit in behind the new holder.
const RANK_GAP: i64 = 1 << 32;

/// The most host sockets of one attachment. Each takes about a kilobyte while its rules are written.
pub const MAX_SOCKETS: usize = 100_000;

/// The host sockets that `mappings` stand for, each with its target. A mapping without a host address
/// is limited to the `published` addresses. Nothing if there are more sockets than [`MAX_SOCKETS`].
pub fn resolve(
    mappings: &[Mapping],
    targets: &[IpNetwork],
    published: Option<&[IpAddr]>,
) -> Option<BTreeMap<Socket, SocketAddr>> {
    let everywhere = Family::BOTH.map(Family::unspecified);
    let mut sockets = BTreeMap::new();
    // A mapping with an address of its own comes last, and so wins over one without.
    let (general, exact): (Vec<&Mapping>, _) = mappings.iter().partition(|m| m.host_ip.is_none());
    for mapping in general.into_iter().chain(exact) {
        let hosts = match mapping.host_ip {
            Some(_) => mapping.host_ip.as_slice(),
            None => published.unwrap_or(&everywhere),
        };
        for &host_ip in hosts {
            if let Some(target) = targets.iter().find(|target| target.is_ipv4() == host_ip.is_ipv4()) {
                let socket = Socket { protocol: mapping.protocol, host_ip, host_port: mapping.host_port };
                sockets.insert(socket, SocketAddr::new(target.ip(), mapping.container_port));
            }
        }
        if sockets.len() > MAX_SOCKETS {
            return None;
        }
    }
    Some(sockets)
}

#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub record: &'a Record,
    pub binding: &'a Binding,
}

impl<'a> Claim<'a> {
    fn place(&self) -> (i64, Reverse<u64>, &'a Key) {
        (self.binding.rank, Reverse(self.binding.since), &self.record.key)
    }
}

/// The claims of some records, by port.
#[derive(Debug, Default)]
pub struct Claimants<'a>(HashMap<u16, Vec<Claim<'a>>>);

impl<'a> Claimants<'a> {
    pub fn of(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut by_port: HashMap<u16, Vec<Claim<'a>>> = HashMap::new();
        for record in records {
            for binding in record.bindings() {
                by_port.entry(binding.socket.host_port).or_default().push(Claim { record, binding });
            }
        }
        Self(by_port)
    }

    /// Other attachments' claims that overlap `socket`.
    pub fn rivals(&self, key: &Key, socket: &Socket) -> impl Iterator<Item = Claim<'a>> {
        let claims = self.0.get(&socket.host_port).into_iter().flatten().copied();
        claims.filter(move |claim| claim.record.key != *key && claim.binding.socket.overlaps(socket))
    }

    /// The first of the claims that `claim` waits behind. If there is none, `claim` holds the port.
    pub fn ahead_of(&self, claim: Claim) -> Option<Claim<'a>> {
        let rivals = self.rivals(&claim.record.key, &claim.binding.socket);
        rivals.filter(|rival| rival.place() < claim.place()).min_by_key(Claim::place)
    }

    /// The rank that puts a claim ahead of every rival, if it has any.
    pub fn first_rank(&self, key: &Key, socket: &Socket) -> Option<i64> {
        self.rivals(key, socket).map(|rival| rival.binding.rank.saturating_sub(RANK_GAP)).min()
    }

    /// The rank that puts a newcomer behind every rival.
    pub fn last_rank(&self, key: &Key, socket: &Socket) -> i64 {
        self.rivals(key, socket).map(|rival| rival.binding.rank.saturating_add(1)).max().unwrap_or(0)
    }

    pub fn holds(&self, record: &Record, binding: &Binding) -> bool {
        self.ahead_of(Claim { record, binding }).is_none()
    }
}

/// What a rival is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Dead,
    /// Its sandbox exists and has no process.
    Idle,
    /// It has a process, or we cannot tell.
    Busy,
}

#[derive(Clone, Copy, Debug)]
pub enum Admission<'a> {
    /// Takes the port, ahead of `displaced` if somebody held it.
    First {
        rank: i64,
        displaced: Option<&'a Record>,
    },
    Waits {
        rank: i64,
        behind: &'a Record,
    },
    /// Stands right behind the same container's claim through another network or interface.
    Shares {
        rank: i64,
    },
    Refused {
        holder: Claim<'a>,
    },
}

/// Where `key` stands if it claims `socket` now.
pub fn admit<'a>(
    claimants: &Claimants<'a>,
    key: &Key,
    socket: &Socket,
    activity: impl Fn(&Record) -> Activity,
) -> Admission<'a> {
    let mut rivals: Vec<Claim<'a>> = claimants.rivals(key, socket).collect();
    rivals.sort_by_key(Claim::place);
    let front = claimants.first_rank(key, socket).unwrap_or(0);
    rivals.retain(|rival| activity(rival.record) != Activity::Dead);
    // A runtime sends a container's mappings to each of its networks.
    let is_sibling = |rival: &Claim| rival.record.key.id() == key.id();
    if let Some(sibling) = rivals.iter().rfind(|rival| is_sibling(rival) && rival.binding.socket == *socket) {
        return Admission::Shares { rank: sibling.binding.rank.saturating_add(1) };
    }
    // Nomad's scheduler gives a port to one alloc at a time, so between two allocs the later
    // claim is the valid one. Nobody vouches for any other pair.
    let vouched =
        |rival: &&Claim| is_sibling(rival) || (key.is_nomad_alloc() && rival.record.key.is_nomad_alloc());
    if let Some(holder) = rivals.iter().find(|rival| !vouched(rival)) {
        return Admission::Refused { holder: *holder };
    }
    let holds = |claim: &&Claim| {
        let ahead = |other: &Claim| other.place() < claim.place() && other.record.key != claim.record.key;
        !rivals.iter().any(|other| ahead(other) && other.binding.socket.overlaps(&claim.binding.socket))
    };
    let busy = || rivals.iter().filter(|rival| is_sibling(rival) || activity(rival.record) == Activity::Busy);
    match (busy().find(holds), busy().next_back()) {
        // Behind everybody who runs, and so ahead of an idle claimant that was displaced earlier.
        (Some(holder), Some(last)) => {
            Admission::Waits { rank: last.binding.rank.saturating_add(1), behind: holder.record }
        }
        _ => Admission::First { rank: front, displaced: rivals.first().map(|rival| rival.record) },
    }
}

#[cfg(test)]
mod tests;
