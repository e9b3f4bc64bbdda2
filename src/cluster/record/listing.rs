//! The paths of a pool's variables, and what a list of them says.

use super::{Block, Endpoint, Route, short_digest};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

pub const PREFIX: &str = "allocnet/pools/";
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// One of a pool's variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Definition,
    Claim(Block),
    Route(Block, Route),
    Absence(Block),
    /// The claim on an address of a LAN pool.
    Address(IpAddr),
}

/// A path may hold neither dots nor colons.
fn dashed(address: impl Into<IpAddr>) -> String {
    address.into().to_string().replace(['.', ':'], "-")
}

fn undashed(text: &str) -> Option<IpAddr> {
    text.replace('-', ".").parse().or_else(|_| text.replace('-', ":").parse()).ok()
}

fn write_endpoint(endpoint: Option<Endpoint>) -> String {
    match endpoint {
        None => "released".into(),
        Some(Endpoint { address, link_local: None }) => dashed(address),
        Some(Endpoint { address, link_local: Some(link_local) }) => {
            format!("{}_{:x}", dashed(address), link_local.to_bits() as u64)
        }
    }
}

fn read_endpoint(text: &str) -> Option<Endpoint> {
    let (address, interface_id) = text.split_once('_').unwrap_or((text, ""));
    let link_local = u64::from_str_radix(interface_id, 16).ok();
    let link_local = link_local.map(|id| Ipv6Addr::from_bits(LINK_LOCAL_PREFIX | u128::from(id)));
    Some(Endpoint { address: undashed(address)?, link_local })
}

impl Entry {
    pub fn path(self, pool: &str) -> String {
        let rest = match self {
            Self::Definition => "definition".into(),
            Self::Claim(block) => format!("claims/{}", dashed(block)),
            Self::Absence(block) => format!("absences/{}", dashed(block)),
            Self::Address(address) => format!("addresses/{}", dashed(address)),
            Self::Route(block, Route { generation, endpoint }) => {
                let route = format!("{}/{generation}/{}", dashed(block), write_endpoint(endpoint));
                format!("routes/{route}/{}", short_digest(&route))
            }
        };
        format!("{PREFIX}{pool}/{rest}")
    }

    /// Only a path that [`Entry::path`] would write is an entry.
    fn parse(pool: &str, path: &str) -> Option<Self> {
        let block = |text: &str| text.replace('-', ".").parse::<Block>().ok();
        let parts: Vec<&str> = path.strip_prefix(PREFIX)?.split('/').skip(1).collect();
        let entry = match parts[..] {
            ["definition"] => Self::Definition,
            ["claims", name] => Self::Claim(block(name)?),
            ["absences", name] => Self::Absence(block(name)?),
            ["addresses", name] => Self::Address(undashed(name)?),
            ["routes", name, generation, endpoint, _] => Self::Route(
                block(name)?,
                Route { generation: generation.parse().ok()?, endpoint: read_endpoint(endpoint) },
            ),
            _ => return None,
        };
        (entry.path(pool) == path).then_some(entry)
    }
}

/// A pool's variables at one moment, as far as the token may see them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// Nomad's index for this list. The next blocking query waits for a higher one.
    pub index: u64,
    /// Each with its modify index, which a change to it must name.
    pub entries: BTreeMap<Entry, u64>,
    /// Paths that this release does not write.
    pub strays: Vec<String>,
}

impl Listing {
    pub fn new(pool: &str, index: u64, paths: impl IntoIterator<Item = (String, u64)>) -> Self {
        let mut listing = Self { index, ..Self::default() };
        for (path, modified) in paths {
            match Entry::parse(pool, &path) {
                Some(entry) => drop(listing.entries.insert(entry, modified)),
                None => listing.strays.push(path),
            }
        }
        listing
    }

    pub fn index_of(&self, entry: Entry) -> Option<u64> {
        self.entries.get(&entry).copied()
    }

    pub fn claims(&self) -> impl Iterator<Item = (Block, u64)> {
        self.entries.iter().filter_map(|(entry, index)| match entry {
            Entry::Claim(block) => Some((*block, *index)),
            _ => None,
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, u64)> {
        self.entries.iter().filter_map(|(entry, index)| match entry {
            Entry::Address(address) => Some((*address, *index)),
            _ => None,
        })
    }

    /// In rising order, so that a block's latest route comes last.
    pub fn routes(&self) -> impl Iterator<Item = (Block, Route, u64)> {
        self.entries.iter().filter_map(|(entry, index)| match entry {
            Entry::Route(block, route) => Some((*block, *route, *index)),
            _ => None,
        })
    }

    pub fn latest_routes(&self) -> BTreeMap<Block, Route> {
        self.routes().map(|(block, route, _)| (block, route)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(address: Option<&str>, link_local: Option<&str>) -> Entry {
        let link_local = link_local.map(|text| text.parse().unwrap());
        let endpoint = address.map(|text| Endpoint { address: text.parse().unwrap(), link_local });
        Entry::Route(Block::new(192, 168, 255, 248), Route { generation: 9_999_999_999_999, endpoint })
    }

    #[test]
    fn every_path_reads_back_and_suits_nomad() {
        let pool = "p".repeat(24);
        for entry in [
            Entry::Definition,
            Entry::Claim(Block::new(10, 42, 3, 0)),
            Entry::Absence(Block::new(10, 42, 3, 0)),
            Entry::Address("203.0.113.9".parse().unwrap()),
            Entry::Address("2001:db8::".parse().unwrap()),
            route(None, None),
            route(Some("203.100.113.100"), Some("fe80::ffff:ffff:ffff:ffff")),
            route(Some("2001:1db8:1111:2222:3333:4444:5555:6666"), None),
            route(Some("2001:db8::1"), None),
        ] {
            let path = entry.path(&pool);
            assert_eq!(Entry::parse(&pool, &path), Some(entry));
            assert!(path.len() <= 128 && !path.contains(['.', ':']), "{path}");
        }
    }

    #[test]
    fn a_route_that_was_typed_by_hand_is_a_stray() {
        let typed = route(Some("192.0.2.1"), None).path("mesh").replace("192-0-2-1/", "192-0-2-2/");
        let listing = Listing::new("mesh", 1, [(typed.clone(), 1)]);
        assert_eq!((listing.entries.len(), listing.strays), (0, vec![typed]));
    }
}
