//! What `pool create` fixes: the subnets, how they divide into blocks, and the transport.

use super::lan;
use super::reserved::{check_unreserved, overlap};
use crate::model::{Family, from_number, listed, subnet_of, to_number};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

/// A block goes by its first IPv4 address.
pub type Block = Ipv4Addr;

const SMALLEST_BLOCK: u8 = 29;
/// A pool has at most 2 to this power blocks.
const MAX_BLOCK_BITS: u8 = 16;

/// The stored definition. A release that does not know its kind leaves the pool alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Kind {
    Routed(Definition),
    Lan(lan::Definition),
}

impl Kind {
    pub fn name(&self) -> &str {
        match self {
            Self::Routed(definition) => &definition.name,
            Self::Lan(definition) => &definition.name,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        match self {
            Self::Routed(definition) => definition.check(),
            Self::Lan(definition) => definition.check(),
        }
    }

    /// Whether `pool create` was given the same settings.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Routed(a), Self::Routed(b)) => a.has_layout_of(b) && a.transport == b.transport,
            (Self::Lan(a), Self::Lan(b)) => (&a.subnets, a.sticky) == (&b.subnets, b.sticky),
            _ => false,
        }
    }

    fn subnets(&self) -> Vec<IpNetwork> {
        match self {
            Self::Routed(definition) => definition.subnets().collect(),
            Self::Lan(definition) => definition.subnets.iter().map(|subnet| subnet.range.subnet).collect(),
        }
    }

    /// Whether this pool can exist together with `other`. Two LAN pools may divide one subnet.
    pub fn check_beside(&self, other: &Self) -> Result<(), String> {
        let (name, subnets) = (other.name(), other.subnets());
        let shared =
            self.subnets().into_iter().find(|own| subnets.iter().any(|subnet| overlap(*own, *subnet)));
        match (self, other, shared) {
            (Self::Lan(own), Self::Lan(other), _) => {
                let is_shared = |a: &&lan::Subnet| other.subnets.iter().any(|b| a.range.overlaps(&b.range));
                own.subnets.iter().find(is_shared).map_or(Ok(()), |subnet| {
                    let (range, ranges) = (subnet.set(), other.describe_ranges());
                    Err(format!("{range} overlaps pool {name} ({ranges}); choose another --range"))
                })
            }
            (.., Some(subnet)) => {
                Err(format!("{subnet} overlaps pool {name} ({}); choose another subnet", listed(subnets)))
            }
            (Self::Routed(own), Self::Routed(other), _) if own.vni == other.vni => {
                Err(format!("pool {name} has the same VXLAN ID; choose another name"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Directly to a node on the same link, and through VXLAN to any other
    Auto,
    /// Directly; every node must be on one link
    Direct,
    /// Through VXLAN, as networks that check source addresses need
    Vxlan,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub subnet: IpNetwork,
    pub ipv6_subnet: Option<IpNetwork>,
    /// The prefix length of a block's IPv4 subnet. Its IPv6 subnet has as many addresses.
    pub block_prefix: u8,
    pub transport: Transport,
    pub vni: u32,
    pub port: u16,
    /// Milliseconds since 1970. It tells a pool from an earlier one of the same name.
    pub created: u64,
}

impl Definition {
    pub fn check(&self) -> Result<(), String> {
        let Self { subnet, block_prefix: block, .. } = *self;
        if !subnet.is_ipv4() || self.ipv6_subnet.is_some_and(|second| second.is_ipv4()) {
            return Err("a pool has one IPv4 subnet, and may have one IPv6 subnet besides".into());
        }
        if let Some(typed) = self.subnets().find(|typed| *typed != subnet_of(*typed)) {
            return Err(format!("{typed} has host bits set; write {}", subnet_of(typed)));
        }
        self.subnets().try_for_each(check_unreserved)?;
        if block < subnet.prefix() {
            return Err(format!(
                "a block of /{block} is larger than the pool {subnet}; widen the subnet, or give --block a longer prefix"
            ));
        }
        if block > SMALLEST_BLOCK {
            return Err(format!("a block of /{block} is too small; the smallest is /{SMALLEST_BLOCK}"));
        }
        if block - subnet.prefix() > MAX_BLOCK_BITS {
            let limit = 1 << MAX_BLOCK_BITS;
            return Err(format!(
                "{subnet} has more than the limit of {limit} blocks of /{block}; use larger blocks"
            ));
        }
        let longest = 96 + subnet.prefix();
        match self.ipv6_subnet.filter(|second| second.prefix() > longest) {
            Some(second) => {
                Err(format!("{second} is smaller than {subnet}; give a /{longest} or a wider subnet"))
            }
            None => Ok(()),
        }
    }

    pub fn subnets(&self) -> impl Iterator<Item = IpNetwork> + use<> {
        [self.subnet].into_iter().chain(self.ipv6_subnet)
    }

    pub fn overlaps(&self, network: IpNetwork) -> bool {
        self.subnets().any(|subnet| overlap(subnet, network))
    }

    /// Whether nodes that follow `other` have the same blocks and the same tunnel.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        *self == Self { created: self.created, transport: self.transport, ..other.clone() }
    }

    fn host_bits(&self) -> u8 {
        32 - self.block_prefix
    }

    pub fn block_count(&self) -> u32 {
        1 << (self.block_prefix - self.subnet.prefix())
    }

    /// A block's IPv4 addresses, less the host's, the gateway's and the broadcast address.
    pub fn block_capacity(&self) -> usize {
        (1 << self.host_bits()) - 3
    }

    pub fn block(&self, number: u32) -> Block {
        Block::from_bits(to_number(self.subnet.ip()) as u32 + (number << self.host_bits()))
    }

    pub fn block_of(&self, address: IpAddr) -> Option<Block> {
        let subnet = self.subnets().find(|subnet| subnet.contains(address))?;
        let number = u32::try_from((to_number(address) - to_number(subnet.ip())) >> self.host_bits()).ok()?;
        (number < self.block_count()).then(|| self.block(number))
    }

    pub fn has(&self, block: Block) -> bool {
        self.block_of(block.into()) == Some(block)
    }

    /// A block's subnet in each of the pool's families, IPv4 first.
    pub fn subnets_of(&self, block: Block) -> impl Iterator<Item = IpNetwork> + use<> {
        let (offset, host_bits) =
            (to_number(block.into()).saturating_sub(to_number(self.subnet.ip())), self.host_bits());
        self.subnets().filter_map(move |subnet| {
            let family = Family::of(subnet.ip());
            let first = from_number(family, to_number(subnet.ip()).saturating_add(offset));
            IpNetwork::new(first, family.pick(32, 128) - host_bits).ok()
        })
    }

    /// A block as users see it, such as `10.42.3.0/24`.
    pub fn describe(&self, block: Block) -> String {
        format!("{block}/{}", self.block_prefix)
    }

    pub fn tunnel_name(&self) -> String {
        format!("allocnet{}", self.vni)
    }
}

#[cfg(test)]
impl Definition {
    pub fn example(subnet: &str, ipv6_subnet: Option<&str>, block_prefix: u8) -> Self {
        Self {
            name: "mesh".into(),
            subnet: subnet.parse().unwrap(),
            ipv6_subnet: ipv6_subnet.map(|subnet| subnet.parse().unwrap()),
            block_prefix,
            transport: Transport::Auto,
            vni: 5000,
            port: 4789,
            created: 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_the_same_place_in_both_families() {
        let pool = Definition::example("10.42.0.0/16", Some("fd42::/64"), 24);
        assert_eq!((pool.block_count(), pool.block_capacity()), (256, 253));
        assert_eq!(listed(pool.subnets_of(pool.block(255))), "10.42.255.0/24, fd42::ff00/120");
        assert_eq!(pool.block_of("fd42::ff09".parse().unwrap()), Some(pool.block(255)));
        assert_eq!(pool.block_of("fd42::1:0".parse().unwrap()), None);
        assert!(!pool.has("10.42.1.1".parse().unwrap()));
    }

    #[test]
    fn a_definition_that_cannot_work_is_refused() {
        for (subnet, second, block, words) in [
            ("10.42.0.1/16", None, 24, "write 10.42.0.0/16"),
            ("10.42.0.0/25", None, 24, "larger than the pool"),
            ("10.42.0.0/16", None, 30, "smallest is /29"),
            ("10.0.0.0/8", None, 28, "limit of 65536"),
            ("10.42.0.0/16", Some("fd42::/113"), 24, "give a /112"),
            ("fd42::/64", None, 24, "one IPv4 subnet"),
            ("0.0.0.0/0", None, 8, "reserved"),
        ] {
            let message = Definition::example(subnet, second, block).check().unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}
