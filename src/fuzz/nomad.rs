//! What Nomad and its tasks say of a node's allocs.

use crate::agents::placements::{Placed, read_alloc, read_client};
use crate::kernel::procfs::{environments, tasks};
use crate::model::is_uuid;
use serde_json::Value;

/// A node as Nomad's API describes it. Its allocs, which the API lists apart, are under `Allocs`.
pub fn nomad_node(bytes: &[u8]) {
    let Ok(node) = serde_json::from_slice::<Value>(bytes) else { return };
    let placed: Vec<Placed> = serde_json::from_value(node["Allocs"].clone()).unwrap_or_default();
    let Ok(client) = read_client(&node, placed.into_iter().map(read_alloc).collect()) else { return };
    assert!(*client.dynamic.start() > 0 && !client.reserved.contains(0));
    let mut ports = client.allocs.iter().flat_map(|alloc| &alloc.ports);
    assert!(ports.all(|port| port.number > 0 && !port.host_network.is_empty()));
}

/// A process's `environ` or `mountinfo`, both of which a task can fill.
pub fn process_files(bytes: &[u8]) {
    let mounted = tasks::alloc_in_mounts(bytes);
    for id in environments::allocs_in(bytes).chain(mounted.as_deref()) {
        // The ID goes into paths and URLs.
        assert!(is_uuid(id) && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'));
    }
}
