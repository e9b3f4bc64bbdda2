//! A pool's record in Nomad's Variables. Nothing here does I/O.
//!
//! ```text
//! allocnet/pools/NAME/definition                             the kind, the subnets, the transport
//! allocnet/pools/NAME/claims/BLOCK                           who owns the block
//! allocnet/pools/NAME/routes/BLOCK/GENERATION/WHERE/DIGEST   where it is, or `released`
//! allocnet/pools/NAME/absences/BLOCK                         since when Nomad has not known its owner
//! allocnet/pools/NAME/addresses/ADDRESS                      in a LAN pool, who has the address
//! ```
//!
//! Nomad lists paths without their values, so a route is all in its path: one request gives a node
//! every route. Each value has a format, and a digest that shows an edit by hand. A field may be
//! added to a value, with a default, without raising the format.

mod definition;
pub mod lan;
mod listing;
mod reserved;

pub use definition::{Block, Definition, Kind, Transport};
pub use listing::{Entry, Listing, PREFIX};

use crate::model::hex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

const FORMAT: u32 = 1;

/// Where a node is on the underlay, the network that carries the pool's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    /// The next hop of direct IPv6 routes, where `address` is IPv4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link_local: Option<Ipv6Addr>,
}

/// What became of a block. Of two routes to one block, the greater one holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route {
    pub generation: u64,
    /// Nothing once the block is released.
    pub endpoint: Option<Endpoint>,
}

impl Route {
    /// The route that marks this one as released. A later claim's route still outranks it.
    pub fn released(self) -> Self {
        Self { generation: self.generation.saturating_add(1), endpoint: None }
    }

    pub fn leads_to(self, address: IpAddr) -> bool {
        self.endpoint.is_some_and(|endpoint| endpoint.address == address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The owner's ID in Nomad.
    pub node: String,
    pub endpoint: Endpoint,
    pub generation: u64,
}

impl Claim {
    pub fn route(&self) -> Route {
        Route { generation: self.generation, endpoint: Some(self.endpoint) }
    }
}

/// A note that Nomad did not know a claim's owner. The owner's daemon removes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Absence {
    /// The claim's generation.
    pub generation: u64,
    /// Milliseconds since 1970.
    pub since: u64,
}

/// Why a variable cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Newer,
    Edited,
}

pub fn digest(text: &str) -> [u8; 32] {
    Sha256::digest(text).into()
}

fn short_digest(text: &str) -> String {
    hex(&digest(text)[..3])
}

pub type Items = BTreeMap<String, String>;

pub fn encode(value: &impl Serialize) -> Items {
    let value = serde_json::to_string(value).unwrap_or_default();
    let items = [("format", FORMAT.to_string()), ("digest", short_digest(&value)), ("value", value)];
    items.into_iter().map(|(key, text)| (key.to_owned(), text)).collect()
}

pub fn decode<T: DeserializeOwned>(items: &Items) -> Result<T, Unreadable> {
    match items.get("format").and_then(|format| format.parse::<u32>().ok()) {
        Some(FORMAT) => {}
        Some(format) if format > FORMAT => return Err(Unreadable::Newer),
        _ => return Err(Unreadable::Edited),
    }
    let value = items.get("value").filter(|value| items.get("digest") == Some(&short_digest(value)));
    // The digest shows that allocnet wrote it, so an unknown kind or field value is a later release's.
    serde_json::from_str(value.ok_or(Unreadable::Edited)?).map_err(|_| Unreadable::Newer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items(format: &str, value: &str) -> Items {
        [("format", format), ("value", value), ("digest", &short_digest(value))]
            .map(|(key, text)| (key.to_owned(), text.to_owned()))
            .into()
    }

    #[test]
    fn a_claim_of_format_one_opens_with_fields_that_were_added_later() {
        let value = r#"{"node":"n","endpoint":{"address":"192.0.2.1"},"generation":7,"later":true}"#;
        let claim: Claim = decode(&items("1", value)).unwrap();
        assert_eq!((claim.node.as_str(), claim.generation), ("n", 7));
        assert_eq!(decode(&encode(&claim)), Ok(claim));
    }

    #[test]
    fn a_newer_value_is_told_from_an_edited_one() {
        assert_eq!(decode::<Kind>(&items("2", "{}")), Err(Unreadable::Newer));
        assert_eq!(decode::<Kind>(&items("1", r#"{"kind":"other"}"#)), Err(Unreadable::Newer));
        let mut edited = encode(&Absence { generation: 1, since: 2 });
        edited.insert("value".into(), r#"{"generation":1,"since":3}"#.into());
        assert_eq!(decode::<Absence>(&edited), Err(Unreadable::Edited));
        assert_eq!(decode::<Absence>(&Items::new()), Err(Unreadable::Edited));
    }
}
