//! The node's own settings file.

use super::keys::lists::{check_keys, read_port_list};
use super::keys::tuning::Tuning;
use super::keys::{cluster, guard};
use super::{Error, Field, MAX_CONFIG, Result};
use crate::model::{GuardKeys, PortList};
use serde_json::Value;
use std::collections::BTreeMap;

/// The two tokens `.a` make a table, which takes over a kilobyte once parsed.
const MAX_TOKENS: usize = 100_000;
const NETWORK_KEYS: [&str; 10] = [
    "mtu",
    "hairpinMode",
    "noMasquerade",
    "reservedPorts",
    "publishOn",
    "onPortInUse",
    "addressGuard",
    "guardAllow",
    "egress",
    "clusterPool",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    reserved: PortList,
    networks: BTreeMap<String, Tuning>,
    document: Value,
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_CONFIG {
            return Err(Error::Syntax(format!("larger than the limit of {} MiB", MAX_CONFIG >> 20)));
        }
        let tokens = toml_parser::Source::new(&String::from_utf8_lossy(bytes)).lex().count();
        if tokens > MAX_TOKENS {
            return Err(Error::Syntax(format!("has {tokens} words and marks; the limit is {MAX_TOKENS}")));
        }
        let document: Value = toml::from_slice(bytes).map_err(|error| syntax_error(bytes, &error))?;
        let root = Field::root(&document);
        let mut networks = BTreeMap::new();
        for (name, section) in root.get("networks")?.members()? {
            networks.insert(name.to_owned(), read_network(&section)?);
        }
        check_keys(&root, &["reservedPorts", "networks", "daemon"])?;
        let reserved = read_port_list(&root.get("reservedPorts")?)?;
        Ok(Self { reserved, networks, document })
    }

    /// What overrides the network's config. Reserved ports add up instead.
    pub fn for_network(&self, name: &str) -> Tuning {
        let mut tuning = self.networks.get(name).cloned().unwrap_or_default();
        tuning.reserved = PortList::merged(tuning.reserved.0.into_iter().chain(self.reserved.0.clone()));
        tuning
    }

    /// The guard's keys of each network that the file names.
    pub fn guard_keys(&self) -> impl Iterator<Item = (&str, &GuardKeys)> {
        self.networks.iter().map(|(name, tuning)| (name.as_str(), &tuning.guard))
    }

    /// Settings that are valid, but probably not meant.
    pub fn warnings(&self) -> Result<Vec<String>> {
        let networks = Field::root(&self.document).get("networks")?.members()?;
        let hidden = networks.iter().map(|(_, section)| guard::hidden_rules(section));
        Ok(hidden.collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn cluster_pools(&self) -> impl Iterator<Item = String> {
        self.networks.values().filter_map(|network| network.cluster_pool.clone())
    }

    /// The `[daemon]` table.
    pub fn daemon(&self) -> Result<Field<'_>> {
        Field::root(&self.document).get("daemon")
    }
}

fn syntax_error(bytes: &[u8], error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    let before = String::from_utf8_lossy(bytes.get(..offset).unwrap_or_default());
    let line = before.matches('\n').count() + 1;
    let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
    Error::Syntax(format!("line {line}, column {column}: {}", error.message()))
}

fn read_network(section: &Field) -> Result<Tuning> {
    // A misspelt key here would silently leave a port unreserved or published too widely.
    check_keys(section, &NETWORK_KEYS)?;
    let Tuning { mtu, hairpin, no_masquerade, .. } = Tuning::read_link(section)?;
    let (guard, cluster_pool) = (guard::read(section)?, cluster::read(section)?);
    Ok(Tuning { mtu, hairpin, no_masquerade, guard, cluster_pool, ..Tuning::read_ports(section)? })
}
