//! Checks of what Nomad itself needs, and does, around the CNI plugins.

use super::nomad::client;
use super::{Checked, Look};
use crate::install::drop_in_names;
use crate::kernel::programs;
use crate::kernel::programs::iptables::{Backend, Iptables};
use crate::model::{Family, subnet_of};
use crate::plan::doctor::Finding;
use crate::plan::doctor::bridge_mode::{self as decide, NO_IPTABLES, SECOND_CNI_FOLDER};
use std::collections::BTreeSet;
use std::path::Path;

pub fn plugins(look: &Look) -> Checked<Vec<Finding>> {
    let client = client(look)?;
    if !look.node()?.store.installation()?.is_some_and(|installed| installed.drop_in) {
        return Ok(Vec::from_iter(decide::no_check(client)));
    }
    // Nomad may still have the version of the replaced bridge. That is harmless, since Nomad sends
    // CHECK only after a restart, when it has read the versions again.
    let is_masked = Path::new(SECOND_CNI_FOLDER).join("bridge").exists();
    let unseen = decide::unseen_plugins(client, drop_in_names());
    Ok(Vec::from_iter(unseen.or_else(|| decide::no_check(client).filter(|_| is_masked))))
}

pub fn iptables(look: &Look) -> Checked<Vec<Finding>> {
    let client = client(look)?;
    let bridged: BTreeSet<&str> =
        client.allocs.iter().filter(|alloc| alloc.mode == "bridge").map(|alloc| alloc.id.as_str()).collect();
    if programs::find("iptables").is_none() {
        let is_drop_in = look.node()?.store.installation()?.is_some_and(|installed| installed.drop_in);
        let finding = Finding::problem("iptables", NO_IPTABLES, "install iptables");
        return Ok(Vec::from_iter((is_drop_in || !bridged.is_empty()).then_some(finding)));
    }
    let mut subnets = BTreeSet::new();
    for record in look.living()?.into_iter().filter(|record| bridged.contains(record.key.id())) {
        let Some(link) = &record.link else { continue };
        subnets.extend(link.addresses.iter().map(|own| (subnet_of(own.address), &link.spec.bridge)));
    }
    let mut findings = Vec::new();
    for (subnet, bridge) in subnets {
        let family = Family::of(subnet.ip());
        // Nomad runs the program by its plain name, whichever back end that is.
        let saved = Iptables { backend: Backend::Default, family, table: "filter" }.save()?;
        let program = family.pick("iptables", "ip6tables");
        findings.extend(decide::empty_admin_chain(&saved, program, bridge, &subnet.to_string()));
    }
    Ok(findings)
}

pub fn ports_published_twice(look: &Look) -> Checked<Vec<Finding>> {
    Ok(decide::ports_published_twice(client(look)?, &look.living()?, &look.claimants()?))
}
