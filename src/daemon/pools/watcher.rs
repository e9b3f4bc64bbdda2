//! Following a pool's record with a blocking query.

use crate::cluster::nomad::Registry;
use crate::cluster::record::Listing;
use crate::cluster::{self, Error};
use crate::daemon::board::Board;
use std::thread::sleep;
use std::time::Duration;

/// Between two blocking queries, so that a burst of joins costs few lists.
const PACE: Duration = Duration::from_millis(100);
const RETRY_MILLIS: std::ops::Range<u64> = 1000..3000;

/// Ends once `tell` says that nobody listens any more.
pub fn watch(board: &Board, registry: &Registry, tell: impl Fn(cluster::Result<Listing>) -> bool) {
    let mut index = None;
    loop {
        let listed = registry.list(index);
        board.state().metrics.nomad_requests += 1;
        if let Err(Error::Nomad(error)) = &listed {
            board.count_error("nomad", error);
        }
        // After a restore the index may be lower than before, so the latest answer's index always counts.
        index = listed.as_ref().ok().map(|listing| listing.index);
        if !tell(listed) {
            return;
        }
        sleep(if index.is_some() { PACE } else { Duration::from_millis(fastrand::u64(RETRY_MILLIS)) });
    }
}
