//! firewalld, through `firewall-cmd`. Only its runtime configuration is changed.

use super::nft::{Netfilter, Place};
use super::{Result, Step, programs};
use ipnetwork::IpNetwork;
use std::io;
use std::process::Command;

/// A number that changes whenever firewalld starts or reloads, and so forgets its sources.
/// Nothing if it is not running with its nftables back end.
pub fn generation(netfilter: &Netfilter) -> Result<Option<u64>> {
    let place = Place::inet("firewalld");
    match netfilter.has_chain(place, "filter_FORWARD")? {
        true => netfilter.table(place),
        false => Ok(None),
    }
}

fn command(arguments: &[String]) -> Result<Command> {
    let program = programs::find("firewall-cmd").ok_or(io::Error::other("it is not in PATH"));
    let mut command = Command::new(program.step(|| "run firewall-cmd".into())?);
    command.args(arguments);
    Ok(command)
}

/// Leaves the subnet alone if it is in any zone already: that is the operator's choice.
pub fn add_source(zone: &str, subnet: IpNetwork) -> Result<()> {
    let added =
        programs::output(&mut command(&[format!("--zone={zone}"), format!("--add-source={subnet}")])?, b"");
    match added {
        Err(error) if error.to_string().contains("ZONE_CONFLICT") => Ok(()),
        other => other.map(drop),
    }
}

/// Removes the sources that the reference firewall plugin added for single addresses.
pub fn remove_source(address: IpNetwork) -> Result<()> {
    let zone = programs::run(&mut command(&[format!("--get-zone-of-source={address}")])?, b"")?;
    if !zone.status.success() {
        return Ok(());
    }
    let zone = format!("--zone={}", String::from_utf8_lossy(&zone.stdout).trim());
    programs::output(&mut command(&[zone, format!("--remove-source={address}")])?, b"").map(drop)
}
