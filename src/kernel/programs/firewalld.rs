//! firewalld, through `firewall-cmd`. Only its runtime configuration is changed.

use super::iptables::{Backend, Iptables};
use crate::kernel::nft::{Netfilter, Place};
use crate::kernel::{Result, Step, programs};
use crate::model::Family;
use crate::plan::doctor::firewall::STRICT_CHAIN;
use ipnetwork::IpNetwork;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const TABLE: Place = Place::inet("firewalld");
/// Only firewalld's iptables back end makes this chain.
const IPTABLES_CHAIN: &str = "FORWARD_direct";

/// A running firewalld, by its `FirewallBackend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firewalld {
    /// The number changes whenever firewalld starts or reloads, and so forgets its sources.
    Nftables { generation: u64 },
    /// It empties the whole filter table when it starts or reloads.
    Iptables,
}

impl Firewalld {
    /// Starts no program.
    pub fn find(netfilter: &Netfilter) -> Result<Option<Self>> {
        if netfilter.has_chain(TABLE, "filter_FORWARD")? {
            return Ok(netfilter.table(TABLE)?.map(|generation| Self::Nftables { generation }));
        }
        // The chain alone may come from saved rules. The iptables back end keeps its drafts in this folder.
        if !Path::new("/run/firewalld").exists() {
            return Ok(None);
        }
        for table in Iptables::in_use(netfilter, Family::V4, "filter", &[IPTABLES_CHAIN])? {
            if table.backend == Backend::Nft || !table.legacy_comments(IPTABLES_CHAIN)?.is_empty() {
                return Ok(Some(Self::Iptables));
            }
        }
        Ok(None)
    }

    /// The handle of firewalld's table, or 0 for the iptables back end. No table has the handle 0.
    pub fn generation(self) -> u64 {
        match self {
            Self::Nftables { generation } => generation,
            Self::Iptables => 0,
        }
    }
}

pub fn has_strict_forward_ports(netfilter: &Netfilter) -> Result<bool> {
    netfilter.has_chain(TABLE, STRICT_CHAIN)
}

/// `firewall-cmd`, with the time that each run may take.
#[derive(Clone, Copy, Debug)]
pub struct Client(pub Duration);

impl Default for Client {
    fn default() -> Self {
        Self(programs::TIME_LIMIT)
    }
}

fn command(arguments: &[String]) -> Result<Command> {
    let program = programs::find("firewall-cmd").ok_or(io::Error::other("it is not in PATH"));
    let mut command = Command::new(program.step(|| "run firewall-cmd".into())?);
    command.args(arguments);
    Ok(command)
}

impl Client {
    pub fn zone_of(self, source: IpNetwork) -> Result<Option<String>> {
        let mut command = command(&[format!("--get-zone-of-source={source}")])?;
        let zone = programs::run_within(self.0, &mut command, b"")?;
        Ok(zone.status.success().then(|| String::from_utf8_lossy(&zone.stdout).trim().into()))
    }

    fn change(self, zone: &str, verb: &str, source: IpNetwork) -> Result<()> {
        let mut command = command(&[format!("--zone={zone}"), format!("--{verb}-source={source}")])?;
        programs::output_within(self.0, &mut command, b"").map(drop)
    }

    pub fn add_source(self, zone: &str, source: IpNetwork) -> Result<()> {
        self.change(zone, "add", source)
    }

    pub fn remove_source(self, source: IpNetwork) -> Result<()> {
        self.zone_of(source)?.map_or(Ok(()), |zone| self.change(&zone, "remove", source))
    }
}
