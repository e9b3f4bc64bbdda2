//! The name of an attachment, and the names derived from it.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fmt;

// With an interface name and two separators, these fit in one file name and one link alias.
const MAX_NETWORK: usize = 100;
const MAX_ID: usize = 128;
const MAX_INTERFACE: usize = 15;

/// One interface of one container on one network. No part holds `/` or `:`, so the text form
/// `network:id:ifname` is unambiguous and safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Key {
    network: String,
    id: String,
    ifname: String,
}

impl Key {
    pub fn new(network: &str, id: &str, ifname: &str) -> Result<Self, String> {
        check_network(network)?;
        check_id(id)?;
        check_interface(ifname)?;
        Ok(Self { network: network.into(), id: id.into(), ifname: ifname.into() })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (network, rest) = text.split_once(':')?;
        let (id, ifname) = rest.split_once(':')?;
        Self::new(network, id, ifname).ok()
    }

    pub fn network(&self) -> &str {
        &self.network
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn ifname(&self) -> &str {
        &self.ifname
    }

    pub fn is_nomad_alloc(&self) -> bool {
        is_uuid(&self.id)
    }

    /// A hash of the key, different for each `purpose`. Stored names depend on it: never change it.
    pub fn digest(&self, purpose: &str) -> [u8; 32] {
        Sha256::digest(format!("{self}:{purpose}")).into()
    }

    /// The host veth's name, which also marks the attachment's nftables elements. It carries 55
    /// bits of the key, so that DEL can trust it without a record.
    pub fn veth(&self) -> String {
        let digits = self.digest("veth").into_iter().take(MAX_INTERFACE - "veth".len());
        let digits = digits.filter_map(|byte| char::from_digit(u32::from(byte % 32), 32));
        "veth".chars().chain(digits).collect()
    }

    /// The host veth's alias, from which a lost record is rebuilt.
    pub fn alias(&self) -> String {
        format!("allocnet:{self}")
    }

    pub fn from_alias(alias: &str) -> Option<Self> {
        Self::parse(alias.strip_prefix("allocnet:")?)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.network, self.id, self.ifname)
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("expected network:id:ifname")
    }
}

/// Whether `name` has the shape of [`Key::veth`].
pub fn is_own_veth(name: &str) -> bool {
    name.len() == MAX_INTERFACE && name.starts_with("veth")
}

pub const UUID_LENGTH: usize = 36;

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
}

pub fn check_network(name: &str) -> Result<(), String> {
    check_word(name, MAX_NETWORK)
}

pub fn check_id(id: &str) -> Result<(), String> {
    check_word(id, MAX_ID)
}

fn check_word(word: &str, limit: usize) -> Result<(), String> {
    if word.len() > limit {
        return Err(format!("is {} bytes long; the limit is {limit}", word.len()));
    }
    let starts_well = word.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b)) {
        return Ok(());
    }
    Err(format!("{word:?} must start with a letter or digit and hold only those, '_', '.' and '-'"))
}

pub fn check_interface(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_INTERFACE {
        return Err(format!("is {} bytes long; an interface name takes 1 to 15", name.len()));
    }
    // The kernel would expand '%', and nft could not load a saved rule that holds '"'.
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%\"".contains(c);
    if matches!(name, "." | ".." | "all" | "default") || name.contains(forbidden) {
        return Err(format!("{name:?} is no interface name: leave out white space, '/', ':', '%' and '\"'"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_can_lead_out_of_a_folder() {
        for bad in ["", "..", "../x", "a/b", "a:b", "a b", "a\n"] {
            assert!(Key::new(bad, "id", "eth0").is_err(), "{bad:?}");
            assert!(Key::new("net", bad, "eth0").is_err(), "{bad:?}");
            assert!(Key::new("net", "id", bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn the_longest_key_fits_a_file_name_and_an_alias() {
        let key = Key::new(&"n".repeat(100), &"i".repeat(128), &"e".repeat(15)).unwrap();
        assert!(format!("{key}.json").len() <= 255 && key.alias().len() <= 255);
        assert_eq!(Key::from_alias(&key.alias()), Some(key.clone()));
        assert!(is_own_veth(&key.veth()));
    }
}
