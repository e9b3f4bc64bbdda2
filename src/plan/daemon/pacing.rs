//! How soon something may be tried again.

use std::time::{Duration, Instant};

/// The longest wait is the first one doubled this many times.
const DOUBLINGS: u32 = 3;

/// Waits that double with each failure in a row.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    failures: u32,
    pub until: Instant,
}

impl Backoff {
    /// `jitter` is from 0 to 1, and takes up to half off the wait, so that nodes spread out.
    pub fn after(earlier: Option<Self>, first_wait: Duration, now: Instant, jitter: f64) -> Self {
        let failures = earlier.map_or(0, |earlier| (earlier.failures + 1).min(DOUBLINGS));
        Self { failures, until: now + (first_wait * (1 << failures)).mul_f64(1.0 - jitter / 2.0) }
    }
}

const BURST: u32 = 5;
pub const REPAIR_SPACING: Duration = Duration::from_secs(10);

/// Allows a burst of repairs and then one for each [`REPAIR_SPACING`], so that a tool which undoes
/// each repair cannot keep itself and the daemon busy.
#[derive(Clone, Copy, Debug)]
pub struct Damper {
    /// When the whole burst is allowed again.
    refilled_at: Instant,
}

impl Damper {
    pub fn new(now: Instant) -> Self {
        Self { refilled_at: now }
    }

    pub fn count_repair(&mut self, now: Instant) {
        self.refilled_at = self.refilled_at.max(now) + REPAIR_SPACING;
    }

    /// How long the next repair must wait.
    pub fn wait(&self, now: Instant) -> Duration {
        self.refilled_at.saturating_duration_since(now + REPAIR_SPACING * (BURST - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_limit_and_jitter_takes_off_at_most_half() {
        let now = Instant::now();
        for (jitter, expected) in [(0.0, [30, 60, 120, 240, 240]), (1.0, [15, 30, 60, 120, 120])] {
            let mut backoff = None;
            let waits = expected.map(|_| {
                let next = backoff.insert(Backoff::after(backoff, Duration::from_secs(30), now, jitter));
                (next.until - now).as_secs()
            });
            assert_eq!(waits, expected);
        }
    }

    fn waits_when_flushed_every(pause: Duration) -> [u64; 8] {
        let mut now = Instant::now();
        let mut damper = Damper::new(now);
        std::array::from_fn(|_| {
            let wait = damper.wait(now);
            damper.count_repair(now + wait);
            now += wait + pause;
            wait.as_secs()
        })
    }

    #[test]
    fn a_fight_is_slowed_and_a_periodic_reload_is_not() {
        assert_eq!(waits_when_flushed_every(Duration::ZERO), [0, 0, 0, 0, 0, 10, 10, 10]);
        assert_eq!(waits_when_flushed_every(REPAIR_SPACING), [0; 8]);
    }
}
