//! The guard's part in gc, the daemon and doctor.

use super::drift::{Drift, Survey, follow_settings, sync};
use super::{Host, Result, no_policies, stored, warn};
use crate::kernel::nft::Place;
use crate::kernel::require_bridge_netfilter;
use crate::model::Record;
use crate::rules::guard::{STAMP, members};
use crate::rules::layout::Table;

/// Applies the settings file, and puts back what is missing. The `seen` records serve only to find out,
/// without the host lock, whether anything is amiss. So a healthy node's calls never wait for a repair.
pub fn repair(host: &dyn Host, seen: &[&Record]) -> Result<()> {
    let Some(finding) = examine(host, seen)? else { return Ok(()) };
    if let Some(error) = &finding.settings_error {
        warn(host, format!("{error}; addressGuard and egress stay as they were until the file is corrected"));
    }
    if finding.is_unsaved || finding.drift.touches_kernel() {
        let lock = host.store().lock_host()?;
        sync(host, &lock, stored(host)?.unwrap_or_else(|| no_policies(host)), None)?.log(host);
    }
    require_modules(&finding.drift)
}

/// What [`repair`] would do, if anything. Changes nothing.
pub fn fault(host: &dyn Host, records: &[&Record]) -> Result<Option<String>> {
    let Some(Finding { drift, .. }) = examine(host, records)? else { return Ok(None) };
    require_modules(&drift)?;
    Ok(drift.touches_kernel().then(|| drift.to_string()))
}

struct Finding {
    drift: Drift,
    /// The policies on disk are not those of `drift`.
    is_unsaved: bool,
    settings_error: Option<String>,
}

/// How the kernel differs from the settings file and the stored policies. Nothing on a node that
/// does not use the guard. Takes no lock.
fn examine(host: &dyn Host, records: &[&Record]) -> Result<Option<Finding>> {
    let stored = stored(host)?;
    let mut policies = stored.clone().unwrap_or_else(|| no_policies(host));
    let settings_error = follow_settings(&mut policies).err().map(|error| error.to_string());
    if stored.is_none() && policies.networks.is_empty() && !has_abandoned_tables(host)? {
        return Ok(None);
    }
    let drift = Survey::new(host, records, None)?.drift(policies, false)?;
    let is_unsaved = stored.as_ref() != Some(&drift.policies) || drift.policies.networks.is_empty();
    Ok(Some(Finding { drift, is_unsaved, settings_error }))
}

/// With no policy stored, whether the kernel has tables that guard nobody. A saved ruleset brings
/// such tables back. Tables that outlive a wiped state folder stay while they guard a running workload.
fn has_abandoned_tables(host: &dyn Host) -> Result<bool> {
    let netfilter = host.netfilter()?;
    if netfilter.table(Place::guard(Table::Bridge))?.is_none() {
        return Ok(netfilter.table(Place::guard(Table::Inet))?.is_some());
    }
    let stamps = netfilter.rules(Place::guard(Table::Bridge), Some(STAMP))?;
    let ports = netfilter.guard_elements(&members::ports())?;
    Ok(!stamps.iter().any(|stamp| stamp.comment.contains(host.boot()))
        || ports.iter().all(|(port, _)| matches!(host.net().device(port.owner()), Ok(None))))
}

fn require_modules(drift: &Drift) -> Result<()> {
    Ok(drift.filtered.iter().try_for_each(require_bridge_netfilter)?)
}
