//! Acting in one network namespace of a node.

use std::fs::File;
use std::process::Command;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use super::{Node, Outcome, Process, Sandbox, command, shell};

/// A network namespace by its path on the node. It does not keep the namespace alive.
pub struct Netns<'a> {
    node: &'a Node,
    pub path: String,
}

impl Node {
    pub fn host(&self) -> Netns<'_> {
        self.netns("/proc/1/ns/net")
    }

    /// The peer at the other end of the uplink.
    pub fn outside(&self) -> Netns<'_> {
        self.netns("/run/node/outside")
    }

    pub fn inside(&self, sandbox: &Sandbox) -> Netns<'_> {
        self.netns(&sandbox.path)
    }

    pub fn netns(&self, path: &str) -> Netns<'_> {
        Netns { node: self, path: path.to_owned() }
    }
}

impl Netns<'_> {
    /// As [`Node::enter`], in this namespace. A socket made here stays here, whichever thread
    /// uses it, and keeps the namespace alive.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.node.enter(|| {
            let namespace = File::open(&self.path)
                .unwrap_or_else(|error| panic!("no namespace at {}: {error}", self.path));
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// Starts a command here. Its /sys is still the host's.
    pub fn spawn(&self, command: &mut Command) -> Process {
        self.node.adopt(self.enter(|| command.spawn()), command)
    }

    pub fn run(&self, command: &mut Command) -> Outcome {
        self.spawn(command).finish()
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&mut shell(script)).success().stdout
    }

    /// What `ip -json -details` lists, for `args` such as `"address show dev eth0"`.
    #[track_caller]
    pub fn ip(&self, args: &str) -> Vec<Value> {
        let mut ip = command("ip");
        ip.args(["-json", "-details"]).args(args.split(' '));
        serde_json::from_value(self.run(&mut ip).success().json()).unwrap()
    }
}
