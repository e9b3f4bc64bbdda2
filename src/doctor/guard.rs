//! Checks of `addressGuard` and `egress`.

use super::{Checked, Halt, Look};
use crate::guard;
use crate::model::listed;
use crate::ops::liveness::survey::Entry;
use crate::plan::doctor::Finding;
use crate::plan::doctor::leases::RUN_GC;

impl From<guard::Error> for Halt {
    fn from(error: guard::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub fn outdated_rules(look: &Look) -> Checked<Vec<Finding>> {
    let fault =
        guard::fault(look.node()?, &Vec::from_iter(look.entries()?.iter().filter_map(Entry::record)))?;
    // The comparison cannot say whose elements differ, so any call at work may explain it.
    let fault = fault.filter(|_| look.node().is_ok_and(|node| !node.store.is_any_attachment_locked()));
    Ok(Vec::from_iter(fault.map(|fault| Finding::problem("guard", fault, RUN_GC))))
}

pub fn dropped_frames(look: &Look) -> Checked<Vec<Finding>> {
    let dropped = guard::dropped_frames(look.node()?)?;
    let findings = look.living()?.into_iter().filter_map(|record| {
        let link = record.link.as_ref()?;
        let frames = dropped.get(&link.veth).filter(|frames| **frames > 0)?;
        let cause = format!(
            "the address guard has dropped {frames} frames of {}, which may send only as {} with the MAC {}",
            record.describe(),
            listed(record.addresses().iter().map(|address| address.ip())),
            link.mac
        );
        let remedy = format!(
            "see what it sends with `tcpdump -enQ in -i {}`; if it routes or holds further addresses, \
             list them in guardAllow, and otherwise stop it",
            link.veth
        );
        Some(Finding::warning(record.key.id(), cause, remedy))
    });
    Ok(findings.collect())
}
