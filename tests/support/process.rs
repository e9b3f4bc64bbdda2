//! Processes on a node, and what they leave when they end.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// A child that both its [`Process`] and its node can end.
#[derive(Clone)]
pub struct SharedChild(Arc<Mutex<Child>>);

impl SharedChild {
    pub(super) fn kill(&self) {
        let mut child = self.0.lock().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    pub(super) fn has_owner(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A process on a node. Dropping it kills it.
#[must_use = "dropping a process kills it"]
pub struct Process {
    child: SharedChild,
    outer_pid: u32,
    command: String,
}

impl Process {
    pub(super) fn new(child: Child, command: &Command) -> Self {
        let args: Vec<_> = command.get_args().collect();
        Self {
            outer_pid: child.id(),
            child: SharedChild(Arc::new(Mutex::new(child))),
            command: format!("{:?} {args:?}", command.get_program()),
        }
    }

    pub(super) fn shared(&self) -> SharedChild {
        self.child.clone()
    }

    /// Its PID as the node sees it.
    pub fn pid(&self) -> u32 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.outer_pid)).unwrap();
        let pids = status.lines().find(|line| line.starts_with("NSpid:"));
        let innermost = pids.and_then(|pids| pids.split_whitespace().last());
        innermost.unwrap().parse().unwrap()
    }

    /// Its PID as the test sees it.
    pub fn outer_pid(&self) -> u32 {
        self.outer_pid
    }

    pub fn is_running(&self) -> bool {
        self.child.0.lock().unwrap().try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "{} has ended", self.command);
        kill(Pid::from_raw(self.outer_pid.try_into().unwrap()), signal).unwrap();
    }

    /// Sends all of its input. A process may end without reading it.
    pub fn feed(self, input: &[u8]) -> Self {
        let stdin = self.child.0.lock().unwrap().stdin.take();
        let _ = stdin.expect("stdin is piped").write_all(input);
        self
    }

    /// Closes its input and waits for its end.
    pub fn finish(self) -> Outcome {
        let mut child = self.child.0.lock().unwrap();
        drop(child.stdin.take());
        let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        let [stdout, stderr] = drain(pipes.map(|pipe| pipe.map(File::from)));
        Outcome { command: self.command.clone(), status: child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill();
    }
}

/// Reads both pipes to their ends. A thread that is on a node cannot start another for that.
fn drain(mut pipes: [Option<File>; 2]) -> [String; 2] {
    let (mut outputs, mut chunk) = ([Vec::new(), Vec::new()], [0; 16_384]);
    while pipes.iter().any(Option::is_some) {
        let wait_for = |pipe| PollFd::new(File::as_fd(pipe), PollFlags::POLLIN);
        let mut waits: Vec<_> = pipes.iter().flatten().map(wait_for).collect();
        if poll(&mut waits, PollTimeout::NONE) == Err(Errno::EINTR) {
            continue;
        }
        let ready: Vec<_> = waits.iter().map(|wait| wait.any() != Some(false)).collect();
        let open = pipes.iter_mut().zip(&mut outputs).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, output), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            match pipe.as_ref().unwrap().read(&mut chunk).unwrap() {
                0 => *pipe = None,
                length => output.extend(&chunk[..length]),
            }
        }
    }
    outputs.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// How a command or a plugin call ended.
#[derive(Debug, Clone)]
#[must_use = "assert how it ended"]
pub struct Outcome {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts exit status 0, and hands the outcome on.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn ok(self) {
        let _ = self.success();
    }

    /// Standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("no JSON ({error}): {self:#?}"),
        }
    }
}
