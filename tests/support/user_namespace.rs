//! Makes an unprivileged test binary root of a user namespace of its own.
//!
//! Only a process with one thread may do that, so it happens before `main`.

use std::fs;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

// SAFETY: the loader calls each entry of `.init_array` as a C function, which this is, and it
// needs nothing that Rust's `main` sets up.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = become_root;

extern "C" fn become_root() {
    if let Err(error) = map_to_root() {
        eprintln!("these tests need root or unprivileged user namespaces: {error}");
        std::process::exit(1);
    }
}

fn map_to_root() -> std::io::Result<()> {
    let (user, group) = (geteuid(), getegid());
    if user.is_root() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}
