//! iptables, in both of its back ends. Its tables are written only through its own programs,
//! which reject a table that holds a native nftables rule.

use super::nft::{Netfilter, Place};
use super::{Result, Step, programs};
use crate::model::Family;
use std::io;
use std::path::PathBuf;
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nft,
    Legacy,
    /// Whichever the plain program names lead to.
    Default,
}

/// One table of one family in one back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Iptables {
    pub backend: Backend,
    pub family: Family,
    pub table: &'static str,
}

impl Iptables {
    /// The back ends that have this table, found without starting a program. In the nft back
    /// end it must have one of `chains`.
    pub fn in_use(
        netfilter: &Netfilter,
        family: Family,
        table: &'static str,
        chains: &[&str],
    ) -> Result<Vec<Self>> {
        let mut backends = Vec::new();
        for chain in chains {
            if netfilter.has_chain(Place::ip(family, table), chain)? {
                backends.push(Backend::Nft);
                break;
            }
        }
        let names =
            std::fs::read_to_string(family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"));
        if names.is_ok_and(|names| names.lines().any(|name| name == table)) {
            backends.push(Backend::Legacy);
        }
        Ok(backends.into_iter().map(|backend| Self { backend, family, table }).collect())
    }

    fn program(self, verb: &str) -> Option<PathBuf> {
        let base = self.family.pick("iptables", "ip6tables");
        let infix = match self.backend {
            Backend::Nft => "-nft",
            Backend::Legacy => "-legacy",
            Backend::Default => "",
        };
        programs::find(&format!("{base}{infix}-{verb}")).or_else(|| programs::find(&format!("{base}-{verb}")))
    }

    pub fn is_installed(self) -> bool {
        self.program("restore").is_some()
    }

    fn command(self, verb: &str) -> Result<Command> {
        let missing = || io::Error::other("it is not in PATH; install iptables");
        self.program(verb).map(Command::new).ok_or_else(missing).step(|| format!("run iptables-{verb}"))
    }

    pub fn save(self) -> Result<String> {
        programs::output(self.command("save")?.args(["-t", self.table]), b"")
    }

    /// Applies `lines` in one transaction.
    pub fn restore(self, lines: &[String]) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let input = format!("*{}\n{}\nCOMMIT\n", self.table, lines.join("\n"));
        programs::output(self.command("restore")?.args(["--noflush", "--wait", "10"]), input.as_bytes())
            .map(drop)
    }
}
