//! What allocnet and Nomad need from the node beyond the files that `install` puts there.

use super::{Folders, drop_in_names};
use crate::kernel::{self, nft, programs};
use crate::plan::doctor::bridge_mode::{
    NO_CHECK, NO_IPTABLES, SECOND_CNI_FOLDER, bridge_gets_check, version_numbers,
};
use crate::plan::doctor::host::{missing_modules, old_kernel};
use std::path::Path;
use std::process::Command;

#[derive(Debug)]
pub struct Needs {
    /// A drop-in name is new in the folder, so a running Nomad client has not seen it.
    pub nomad_restart: bool,
    pub warnings: Vec<String>,
}

impl Needs {
    /// Call this before the folder is changed.
    pub fn of(folders: &Folders, drop_in: bool) -> Self {
        let mut warnings = Vec::from_iter(match nft::missing_modules() {
            Ok(modules) => {
                missing_modules(&modules).map(|found| format!("{}; {}", found.cause, found.remedy))
            }
            Err(error) => Some(error.to_string()),
        });
        if drop_in && programs::find("iptables").is_none() {
            warnings.push(format!("{NO_IPTABLES}; install iptables"));
        }
        let second = Path::new(SECOND_CNI_FOLDER);
        if let Some(old) = old_bridge(second).filter(|_| folders.bin != second) {
            warnings.push(format!(
                "{old}; from 1.11.2 the default cni_path ends with that folder, and then {NO_CHECK}; \
                 upgrade or remove it"
            ));
        }
        if let Some(old) = old_bridge(&folders.bin).filter(|_| !drop_in) {
            warnings.push(format!("{old}, and with it {NO_CHECK}; upgrade it, or add --drop-in"));
        }
        let nomad_restart = drop_in && drop_in_names().any(|name| !folders.bin.join(name).exists());
        Self { nomad_restart, warnings }
    }
}

/// Fails on a kernel that is too old, where allocnet must not replace plugins that work.
pub fn require_kernel() -> anyhow::Result<()> {
    old_kernel(&kernel::release()?).map_or(Ok(()), |why| Err(anyhow::anyhow!("{why}. Nothing was changed")))
}

/// Describes the folder's `bridge` if Nomad would send no CHECK because of it. The version is read
/// as Nomad reads it: the first word like a version that the plugin prints when run with no command.
fn old_bridge(folder: &Path) -> Option<String> {
    let path = folder.join("bridge");
    let output = programs::run(Command::new(&path).env_remove("CNI_COMMAND"), b"").ok()?;
    let banner = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let version = banner.split_whitespace().find(|word| !version_numbers(word).is_empty())?;
    (!bridge_gets_check(version)).then(|| format!("{} is {version}, older than 1.3.0", path.display()))
}
