//! What the topics share.

pub use serde_json::{Value, json};

pub use crate::mock::*;
pub use crate::running::*;
pub use crate::support::*;

/// Many passes in a short test, and a grace period that spans several of them.
pub const BRISK: &str = "--interval 100ms --grace 300ms";

pub fn network() -> Network {
    Network::nomad(Role::Native)
}

impl Node {
    /// An attached alloc with no process: a skipped DEL, or one that has yet to start.
    pub fn idle_alloc(&self) -> Sandbox {
        let sandbox = self.sandbox();
        self.add(&network(), &sandbox).ok();
        sandbox
    }

    pub fn running_alloc(&self) -> (Sandbox, Process) {
        let sandbox = self.idle_alloc();
        let task = self.start_task(&sandbox);
        (sandbox, task)
    }

    /// Runs `daemon --once`, which must succeed, and returns its log.
    #[track_caller]
    pub fn once(&self, flags: &str) -> String {
        self.run(daemon_command(flags).arg("--once")).success().stderr
    }

    /// Asserts that exactly these have a lease and a veth.
    #[track_caller]
    pub fn assert_attached<'a>(&self, sandboxes: impl IntoIterator<Item = &'a Sandbox>) {
        let mut expected: Vec<&str> = sandboxes.into_iter().map(|sandbox| sandbox.id.as_str()).collect();
        let leases = self.leases();
        let mut leased: Vec<&str> = leases.iter().map(|lease| lease["id"].as_str().unwrap()).collect();
        expected.sort_unstable();
        leased.sort_unstable();
        assert_eq!(leased, expected);
        assert_eq!(self.veths().len(), expected.len());
    }
}
