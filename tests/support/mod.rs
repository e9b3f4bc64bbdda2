//! A black-box harness: throw-away hosts on the real kernel, and a CNI runtime to drive them.
//!
//! A test binary takes it in with `#[path = "../support/mod.rs"] mod support;`. It runs as root
//! or, for anybody else, in a user namespace that the binary enters by itself.
//!
//! ```text
//! let mut node = Node::boot();
//! let network = Network::nomad(Role::Native).with(json!({"hairpinMode": true}));
//! let web = node.sandbox().with_ports([tcp(8080, 80)]);
//! let address = node.add(&network, &web).ipv4();
//! let _server = node.inside(&web).serve(80, "web");
//! assert_eq!(node.outside().tcp(HOST_V4, 8080).name, "web");
//! node.reboot();
//! node.create(&web);
//! assert_eq!(node.add(&network, &web).ipv4(), address);
//! ```
//!
//! `ALLOCNET_BIN` names another executable to test, `ALLOCNET_PREVIOUS` another earlier release,
//! and `REFERENCE_PLUGINS` another folder of reference plugins.

// Each test binary uses its own part of the harness.
#![allow(dead_code, unused_imports)]

mod cni;
mod doctor;
mod inventory;
mod load;
mod netns;
mod network;
mod node;
mod process;
mod sandbox;
mod session;
mod traffic;
mod user_namespace;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use cni::*;
pub use doctor::*;
pub use netns::*;
pub use network::*;
pub use node::*;
pub use process::*;
pub use sandbox::*;
pub use session::*;
pub use traffic::*;

/// How long anything that should happen may take, on a loaded machine or in an emulator.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The executable under test.
pub fn allocnet_bin() -> PathBuf {
    let path = env::var_os("ALLOCNET_BIN").unwrap_or(env!("CARGO_BIN_EXE_allocnet").into());
    std::path::absolute(path).expect("ALLOCNET_BIN is a path")
}

/// The executable of the last release, which `scripts/tool previous-debug` builds.
pub fn previous_release() -> PathBuf {
    let path = env::var_os("ALLOCNET_PREVIOUS")
        .map_or_else(|| cache_folder().join("allocnet/allocnet-c884f94/bin/allocnet-debug"), PathBuf::from);
    path.canonicalize()
        .unwrap_or_else(|error| panic!("{}: {error}. Run `scripts/tool previous-debug`", path.display()))
}

/// The folder that holds the reference plugins.
pub fn reference_plugins() -> PathBuf {
    // Once, since a thread on a node has another working directory.
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = env::var_os("REFERENCE_PLUGINS")
            .map_or_else(|| cache_folder().join("allocnet/cni-plugins-1.3.0/lib/cni"), PathBuf::from);
        std::path::absolute(folder).expect("REFERENCE_PLUGINS is a path")
    });
    FOLDER.clone()
}

fn cache_folder() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache"), PathBuf::from)
}

/// Polls until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(2);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
