//! What doctor makes of a LAN pool's record and of its probes.

use super::offer::Standing;
use crate::cluster::lan::record::{Claim, Claims, Definition, Stored};
use crate::model::{Key, Mac};
use crate::plan::doctor::{Finding, is_nearly_full};
use std::net::IpAddr;

/// Reports a lease on this node whose address has no claim, or is claimed for somebody else.
pub fn unclaimed(
    pool: &str,
    node: &str,
    key: &Key,
    address: IpAddr,
    stored: Option<&Stored>,
) -> Option<Finding> {
    let has = format!("{} has {address} of the LAN pool {pool}", key.id());
    let (cause, remedy) = match stored.map(|stored| &stored.claim) {
        Some(Ok(claim)) if claim.is_held_by(node, key) => return None,
        Some(Err(_)) => return None,
        Some(Ok(claim)) => {
            (format!("{has}, which is {claim}"), "run the daemon, which settles that, or stop the workload")
        }
        None => (
            format!("{has} without a claim"),
            "run the daemon, which claims it again, or replace the workload",
        ),
    };
    Some(Finding::problem(key.id(), cause, remedy))
}

pub fn conflict(pool: &str, key: &Key, address: IpAddr, mac: Mac) -> Finding {
    let id = key.id();
    let cause = format!(
        "{id} has {address} of the LAN pool {pool}, and the device with MAC {mac} answers for it too"
    );
    Finding::problem(
        id,
        cause,
        "give that device another address, and keep the DHCP server out of the pool's range",
    )
}

/// Reports a claim whose alloc is over. It stays until its node, the operator or another ADD ends it.
pub fn abandoned(pool: &str, address: IpAddr, claim: &Claim, standing: &Standing) -> Option<Finding> {
    let Standing::Over(status) = standing else { return None };
    let cause = format!("{address} of the LAN pool {pool} is {claim}, for which Nomad says {status}");
    let remedy = format!("start that node's daemon, or run `allocnet pool release {pool} {address}`");
    Some(Finding::warning(address, cause, remedy))
}

pub fn nearly_full(definition: &Definition, claims: &Claims) -> Vec<Finding> {
    let (pool, mut found) = (&definition.name, Vec::new());
    for set in definition.subnets.iter().map(|subnet| subnet.set()) {
        let (claimed, capacity) =
            (claims.keys().filter(|address| set.contains(**address)).count(), set.capacity());
        if is_nearly_full(claimed as u128, capacity) {
            let cause =
                format!("{claimed} of the {capacity} addresses in {set} of the LAN pool {pool} are claimed");
            let remedy = format!("see `allocnet pool show {pool}`, and release what is not needed");
            found.push(Finding::warning(&set, cause, remedy));
        }
    }
    found
}
