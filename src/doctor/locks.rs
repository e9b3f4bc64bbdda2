//! The check for a process that holds a lock and so holds up every call.

use super::{Checked, Look};
use crate::plan::doctor::Finding;
use crate::store::cni::claims::Pool;
use crate::store::{Holder, PATIENCE, daemon_state};
use std::path::PathBuf;

pub fn stuck_holders(look: &Look) -> Checked<Vec<Finding>> {
    let node = look.node()?;
    // The age is the process's and not the lock's, so it says nothing about the daemon.
    let daemon = daemon_state::last_note(&node.store).ok().flatten().map(|note| note.pid);
    let is_stuck = |(_, holder): &(PathBuf, Holder)| {
        holder.is_stopped || (holder.age > PATIENCE && Some(holder.pid) != daemon)
    };
    let finding = |(path, holder): (PathBuf, Holder)| {
        let (cause, pid) = (format!("{holder} holds the lock on {}", path.display()), holder.pid);
        let remedy = match holder.is_stopped {
            true => format!("let it go on with `kill -CONT {pid}`, or end it with `kill -KILL {pid}`"),
            false => format!("end it with `kill {pid}`"),
        };
        Finding::problem(
            format!("{pid} {}", path.display()),
            format!("{cause}, so calls wait and fail"),
            remedy,
        )
    };
    let holders = node.store.lock_holders(node.pools([])?.iter().map(Pool::lock_path));
    Ok(holders.into_iter().filter(is_stuck).map(finding).collect())
}
