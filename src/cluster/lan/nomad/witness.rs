//! What Nomad says of the allocs that hold or want a LAN address.

use crate::agents::{self, Alloc, Nomad};
use crate::cluster::lan::plan::offer::Standing;
use crate::cluster::lan::record::Name;
use crate::model::Key;
use crate::plan::daemon::alloc_status::NOT_FOUND;
use crate::plan::verdict::NomadSays;

/// Nothing if the container is no alloc that Nomad knows.
pub fn find_alloc(nomad: &Nomad, key: &Key) -> agents::Result<Option<Alloc>> {
    if key.is_nomad_alloc() { nomad.alloc(key.id(), None) } else { Ok(None) }
}

pub fn name_of(alloc: &Alloc, key: &Key) -> Name {
    let index = alloc.name.rsplit_once('[').map_or("", |(_, index)| index.trim_end_matches(']'));
    Name {
        namespace: alloc.namespace.clone(),
        job: alloc.job_id.clone(),
        group: alloc.task_group.clone(),
        place: if alloc.runs_on_each_node() { &alloc.node_id } else { index }.into(),
        interface: key.ifname().into(),
    }
}

pub fn standing_of(alloc: &Alloc) -> Standing {
    match alloc.says() {
        NomadSays::Over { status, .. } => Standing::Over(status),
        NomadSays::Inconclusive { status, why } => Standing::Active(format!("{status}, but {why}")),
        NomadSays::Active { .. } if alloc.is_winding_down() => Standing::Stopping("stop".into()),
        NomadSays::Active { status } => Standing::Active(status),
        NomadSays::NoAnswer { why } => Standing::Active(format!("that {why}")),
        NomadSays::NotAsked => Standing::Active("nothing".into()),
    }
}

/// Asks Nomad about a claim's holder. This cluster knew the alloc when the claim was made, so a 404
/// means that the alloc is over.
pub fn standing(nomad: &Nomad, key: &Key) -> Standing {
    match find_alloc(nomad, key) {
        Ok(Some(alloc)) => standing_of(&alloc),
        Ok(None) => Standing::Over(NOT_FOUND.into()),
        Err(error) => Standing::Active(format!("nothing ({error})")),
    }
}
