//! The `[daemon]` table of the settings file.

use super::keys::lists::{check_keys, read_list};
use super::{Result, Settings, parse_pool_name};
use crate::model::{check_interface, is_uuid};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const KEYS: [&str; 10] =
    ["once", "dryRun", "interval", "grace", "metrics", "consul", "pools", "underlay", "nodeId", "reattach"];
const LONGEST: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DaemonSettings {
    pub once: bool,
    pub dry_run: bool,
    pub interval: Duration,
    pub grace: Duration,
    pub metrics: Option<SocketAddr>,
    pub consul: bool,
    /// The cluster pools to join, with those that the settings give to networks.
    pub pools: Vec<String>,
    /// An interface or an address.
    pub underlay: Option<String>,
    pub node_id: Option<String>,
    pub reattach: bool,
}

impl DaemonSettings {
    /// Fills in the defaults.
    pub fn read(settings: &Settings) -> Result<Self> {
        let table = settings.daemon()?;
        check_keys(&table, &KEYS)?;
        let pools = read_list(&table.get("pools")?, parse_pool_name)?.into_iter().flatten();
        Ok(Self {
            once: table.flag("once")?,
            dry_run: table.flag("dryRun")?,
            interval: table
                .get("interval")?
                .parsed_by(Self::parse_interval)?
                .unwrap_or(Duration::from_secs(30)),
            grace: table.get("grace")?.parsed_by(Self::parse_grace)?.unwrap_or(Duration::from_secs(60)),
            metrics: table.get("metrics")?.parsed_by(Self::parse_listener)?,
            consul: table.flag("consul")?,
            pools: pools.chain(settings.cluster_pools()).collect(),
            underlay: table.get("underlay")?.parsed_by(Self::parse_underlay)?,
            node_id: table.get("nodeId")?.parsed_by(Self::parse_node_id)?,
            reattach: table.flag("reattach")?,
        })
    }

    pub fn parse_grace(text: &str) -> std::result::Result<Duration, String> {
        match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
            Ok(duration) if duration <= LONGEST => Ok(duration),
            Ok(_) => Err(format!("{text:?} is over the limit of 24h")),
            Err(_) => Err(format!("{text:?} is no duration; write it like 30s or 5m")),
        }
    }

    pub fn parse_interval(text: &str) -> std::result::Result<Duration, String> {
        match Self::parse_grace(text)? {
            interval if interval < Duration::from_millis(1) => {
                Err(format!("{text:?} is under the limit of 1ms"))
            }
            interval => Ok(interval),
        }
    }

    pub fn parse_underlay(text: &str) -> std::result::Result<String, String> {
        match text.trim() {
            name if name.parse::<IpAddr>().is_ok() || check_interface(name).is_ok() => Ok(name.into()),
            _ => Err(format!("{text:?} is no interface and no IP address; write it like eth1 or 192.0.2.10")),
        }
    }

    pub fn parse_node_id(text: &str) -> std::result::Result<String, String> {
        match text.trim().to_ascii_lowercase() {
            id if is_uuid(&id) => Ok(id),
            _ => Err(format!("{text:?} is no node's full ID; `nomad node status -self -verbose` shows it")),
        }
    }

    pub fn parse_listener(text: &str) -> std::result::Result<SocketAddr, String> {
        text.trim()
            .parse()
            .map_err(|_| format!("{text:?} is no IP address and port; write it like 127.0.0.1:9464"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<DaemonSettings> {
        DaemonSettings::read(&Settings::parse(text.as_bytes())?)
    }

    #[test]
    fn letter_case_spaces_and_line_ends_make_no_difference() {
        let clean = read("[daemon]\ngrace = \"2m\"\ndryRun = true\nmetrics = \"[::1]:9464\"\n").unwrap();
        let typed = "\u{feff}[Daemon]\r\nGrace = \" 2M \"\r\ndryrun = true\r\nmetrics = \" [::1]:9464\"\r\n";
        assert_eq!(read(typed).unwrap(), clean);
        assert_eq!((clean.grace.as_secs(), clean.interval.as_secs(), clean.dry_run), (120, 30, true));
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, words) in [
            ("grace = \"60\"", "daemon.grace: \"60\" is no duration"),
            ("grace = 60", "daemon.grace: expected a string"),
            ("grace = \"2d\"", "limit of 24h"),
            ("interval = \"0s\"", "limit of 1ms"),
            ("metrics = \":9464\"", "like 127.0.0.1:9464"),
            ("pools = [\"a/b\"]", "daemon.pools[0]: \"a/b\" is no pool's name"),
            ("underlay = \"10.0.0.0/8\"", "like eth1"),
            ("nodeId = \"5d7b066f\"", "no node's full ID"),
            ("dry_run = true", "daemon.dry_run: is unknown"),
        ] {
            let message = read(&format!("[daemon]\n{line}")).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
