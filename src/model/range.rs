//! The address ranges of a pool, as host-local defines them.

use super::{Assigned, Family, from_number, subnet_of, to_number};
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub subnet: IpNetwork,
    pub start: IpAddr,
    pub end: IpAddr,
    pub gateway: IpAddr,
}

impl Range {
    /// Fills in the defaults. An error gives the key at fault and what is wrong with it.
    pub fn new(
        subnet: IpNetwork,
        start: Option<IpAddr>,
        end: Option<IpAddr>,
        gateway: Option<IpAddr>,
    ) -> Result<Self, (&'static str, String)> {
        let family = Family::of(subnet.ip());
        if subnet.prefix() > family.pick(30, 126) {
            return Err(("subnet", format!("{subnet} is too small; it needs at least 4 addresses")));
        }
        if subnet.ip() != subnet.network() {
            let network = subnet_of(subnet);
            return Err(("subnet", format!("{subnet} has host bits set; write {network}")));
        }
        let network = to_number(subnet.ip());
        let top = network | (!to_number(subnet.mask()) & family.pick(u32::MAX.into(), u128::MAX));
        let first = from_number(family, network + 1);
        let last = from_number(family, top - family.pick(1, 0));
        let range = Self {
            subnet,
            start: start.unwrap_or(first),
            end: end.unwrap_or(last),
            gateway: gateway.unwrap_or(first),
        };
        for (key, bound) in [("rangeStart", range.start), ("rangeEnd", range.end)] {
            if !subnet.contains(bound) {
                return Err((key, format!("{bound} is not in the subnet {subnet}")));
            }
        }
        if range.start > range.end {
            return Err(("rangeEnd", format!("{} is before rangeStart {}", range.end, range.start)));
        }
        if Family::of(range.gateway) != family {
            return Err(("gateway", format!("{} is not of the family of {subnet}", range.gateway)));
        }
        Ok(range)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        (self.start..=self.end).contains(&address)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}

/// Ranges of one family, of which an attachment gets one address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeSet(pub Vec<Range>);

impl RangeSet {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(address))
    }

    /// `address` with its prefix and gateway, if this set may hand it out.
    pub fn assign(&self, address: IpAddr) -> Option<Assigned> {
        let range = self.0.iter().find(|range| range.contains(address))?;
        let address = IpNetwork::new(address, range.subnet.prefix()).ok()?;
        let is_gateway = self.0.iter().any(|range| range.gateway == address.ip());
        (!is_gateway).then_some(Assigned { address, gateway: Some(range.gateway) })
    }

    /// How many addresses can be handed out.
    pub fn capacity(&self) -> u128 {
        let span =
            |range: &Range| to_number(range.end).saturating_sub(to_number(range.start)).saturating_add(1);
        let gateways: BTreeSet<IpAddr> =
            self.0.iter().map(|range| range.gateway).filter(|gateway| self.contains(*gateway)).collect();
        self.0.iter().map(span).fold(0, u128::saturating_add).saturating_sub(gateways.len() as u128)
    }
}

impl fmt::Display for RangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::listed(self.0.iter().map(|r| format!("{}-{}", r.start, r.end))))
    }
}
