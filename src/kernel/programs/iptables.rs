//! iptables, in both of its back ends. Its tables are written only through its own programs,
//! which reject a table that holds a native nftables rule.

use crate::kernel::netlink::array;
use crate::kernel::nft::{Netfilter, Place};
use crate::kernel::{Result, Step, programs};
use crate::model::Family;
use crate::rules::forwarding::is_refused;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use std::collections::BTreeSet;
use std::io;
use std::iter::{repeat, repeat_with};
use std::os::fd::AsRawFd;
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
        if Self::has_legacy(family, table) {
            backends.push(Backend::Legacy);
        }
        Ok(backends.into_iter().map(|backend| Self { backend, family, table }).collect())
    }

    /// Whether the legacy back end has this table.
    pub fn has_legacy(family: Family, table: &str) -> bool {
        let names = std::fs::read_to_string(
            family.pick("/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"),
        );
        names.is_ok_and(|names| names.lines().any(|name| name == table))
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

    /// The comments in a legacy table that start with `prefix`, read from the kernel's own copy.
    pub fn legacy_comments(self, prefix: &str) -> Result<BTreeSet<String>> {
        // The layouts are `struct ipt_getinfo` and `struct ipt_get_entries`, which start with the
        // table's name. IPv6's are the same.
        const IPT_SO_GET_INFO: i32 = 64;
        const IPT_SO_GET_ENTRIES: i32 = 65;
        const XT_TABLE_MAXNAMELEN: usize = 32;
        const GETINFO_LENGTH: usize = 84;
        const GETINFO_SIZE_AT: usize = 80;
        const GET_ENTRIES_HEADER: usize = 40;
        const MAX_READS: usize = 20;
        let read = || -> io::Result<Vec<u8>> {
            let (domain, level) =
                self.family.pick((AddressFamily::Inet, libc::SOL_IP), (AddressFamily::Inet6, libc::SOL_IPV6));
            let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
            let ask = |option: i32, after_name: &[u8], length: usize| {
                let name = self.table.bytes().chain(repeat(0)).take(XT_TABLE_MAXNAMELEN);
                let mut buffer: Vec<u8> =
                    name.chain(after_name.iter().copied()).chain(repeat(0)).take(length).collect();
                let mut length = buffer.len() as libc::socklen_t;
                // SAFETY: the pointers lead to live locals, and `length` is the size of `buffer`.
                let status = unsafe {
                    libc::getsockopt(
                        socket.as_raw_fd(),
                        level,
                        option,
                        buffer.as_mut_ptr().cast(),
                        &raw mut length,
                    )
                };
                Errno::result(status).map(|_| buffer)
            };
            let entries = || {
                let info = ask(IPT_SO_GET_INFO, &[], GETINFO_LENGTH)?;
                let size: [u8; 4] = array(&info, GETINFO_SIZE_AT).unwrap_or_default();
                ask(IPT_SO_GET_ENTRIES, &size, GET_ENTRIES_HEADER + u32::from_ne_bytes(size) as usize)
            };
            // EAGAIN says that the table was replaced between the two questions.
            Ok(repeat_with(entries)
                .take(MAX_READS)
                .find(|read| *read != Err(Errno::EAGAIN))
                .unwrap_or(Err(Errno::EAGAIN))?)
        };
        let entries = read().step(|| format!("read the iptables-legacy table {}", self.table))?;
        let strings = entries.split(|byte| *byte == 0).filter(|text| text.starts_with(prefix.as_bytes()));
        Ok(strings.map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    pub fn save(self) -> Result<String> {
        programs::output(self.command("save")?.args(["-t", self.table]), b"")
    }

    /// Applies `lines` in one transaction. Another call may remove the same rules at the same time, which
    /// fails the whole transaction. So a transaction that only removes is repeated for what is still there.
    pub fn restore(self, lines: &[String]) -> Result<()> {
        let Err(error) = self.apply(lines) else { return Ok(()) };
        let removed: Option<Vec<String>> = lines.iter().map(|line| removed_by(line)).collect();
        let Some(removed) = removed else { return Err(error) };
        // A table that cannot be listed is no proof that the rules are gone.
        let Some(saved) = self.save().ok().filter(|saved| !is_refused(saved)) else { return Err(error) };
        let saved = without_quotes(&saved);
        let present: BTreeSet<&str> = saved.lines().map(without_policy).collect();
        let left = lines.iter().zip(&removed).filter(|(_, removed)| present.contains(removed.as_str()));
        let left: Vec<String> = left.map(|(line, _)| line.clone()).collect();
        if left.len() == lines.len() { Err(error) } else { self.restore(&left) }
    }

    fn apply(self, lines: &[String]) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let input = format!("*{}\n{}\nCOMMIT\n", self.table, lines.join("\n"));
        programs::output(self.command("restore")?.args(["--noflush", "--wait", "10"]), input.as_bytes())
            .map(drop)
    }
}

/// How `iptables-save` lists the rule or chain that `line` removes, if it removes anything.
fn removed_by(line: &str) -> Option<String> {
    match line.split_once(' ')? {
        ("-D", rule) => Some(format!("-A {}", without_quotes(rule))),
        ("-F" | "-X", chain) => Some(format!(":{chain}")),
        _ => None,
    }
}

/// `iptables-save` puts a comment in quotes, whether or not its rule was written so.
fn without_quotes(rules: &str) -> String {
    rules.replace('"', "")
}

/// `iptables-save` lists a chain as `:NAME POLICY [COUNTERS]`.
fn without_policy(line: &str) -> &str {
    line.split_once(' ').filter(|_| line.starts_with(':')).map_or(line, |(chain, _)| chain)
}
