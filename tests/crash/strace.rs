//! Finding the system calls that change something, and making one of them go wrong.

use std::collections::HashMap;
use std::process::Command;

use crate::fixtures::wrapped;

/// On the node.
pub const TRACE: &str = "/run/trace";

/// The calls that can change a file or the kernel's networking. `?` marks those that some
/// architectures lack. A kill at `exit_group` is one after the last change.
const CALLS: &str = "?open,openat,?creat,write,writev,pwrite64,truncate,ftruncate,fallocate,\
    ?unlink,unlinkat,?rename,?renameat,renameat2,?link,linkat,?symlink,symlinkat,?mkdir,mkdirat,\
    ?rmdir,?chmod,fchmod,fchmodat,utimensat,sendto,sendmsg,?vfork,clone,clone3,exit_group";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    DiskFull,
    InputOutput,
}

/// One system call of one process.
#[derive(Debug, Clone)]
pub struct Point {
    /// Which of the operation's processes, such as the plugins of a chain.
    pub process: usize,
    call: String,
    /// Counts from 1 among the main thread's calls of this name.
    nth: usize,
    /// Counts only the earlier points of this name, and so is the same in every run.
    ordinal: usize,
    /// The file, if another thread makes the call. strace counts each thread by itself.
    thread_file: Option<String>,
    pub line: String,
}

fn changes_state(call: &str, line: &str) -> bool {
    match call {
        "open" | "openat" => line.contains("O_CREAT") || line.contains("O_TRUNC"),
        // A netlink request for a change asks for an acknowledgement, and a question does not.
        "sendto" | "sendmsg" if line.contains("nlmsg_type") => {
            line.contains("NLM_F_ACK") || line.contains("BATCH_BEGIN")
        }
        // Starting iptables is a change, and starting a thread is none.
        "clone" | "clone3" => !line.contains("CLONE_THREAD"),
        _ => true,
    }
}

/// `inner`, with the calls of all its threads written to [`TRACE`].
pub fn observed(inner: &Command) -> Command {
    let calls = format!("--trace={CALLS}");
    let strace = ["strace", "-qqfy", "-bexecve", "-o", TRACE, &calls];
    wrapped(&strace, inner)
}

/// The points in the trace of an [`observed`] process.
pub fn points(process: usize, trace: &str) -> Vec<Point> {
    let main_thread = trace.split(' ').next().unwrap();
    let mut counts: HashMap<&str, usize> = HashMap::new();
    let mut points: Vec<Point> = Vec::new();
    let mut last_call = "";
    for (thread, line) in trace.lines().filter_map(|line| line.split_once(' ')) {
        let line = line.trim_start();
        let call = line.split('(').next().unwrap();
        // A write to a sysctl starts over while the kernel's routing lock is busy. That is one call.
        if thread == main_thread && line.contains("ERESTART") {
            if line.starts_with("<...") {
                let count = counts.get_mut(last_call).unwrap();
                points.retain(|point| (point.call.as_str(), point.nth) != (last_call, *count));
                *count -= 1;
            }
            continue;
        }
        if !call.starts_with(char::is_alphabetic) {
            continue;
        }
        let (nth, thread_file) = if thread == main_thread {
            last_call = call;
            let count = counts.entry(call).or_default();
            *count += 1;
            (*count, None)
        } else {
            // The other threads delete conntrack entries, or feed a program through a pipe.
            let file = line.split(['<', '>']).nth(1);
            let Some(file) = file.filter(|file| file.starts_with('/')) else {
                continue;
            };
            (1, Some(file.to_owned()))
        };
        let is_point = changes_state(call, line) && !line.contains(") = -1 E");
        let ordinal = points.iter().filter(|point| point.call == call).count();
        points.extend(is_point.then(|| Point {
            process,
            ordinal,
            call: call.to_owned(),
            nth,
            thread_file,
            line: line.chars().take(200).collect(),
        }));
    }
    points
}

impl Point {
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.process, &self.call, self.ordinal) == (other.process, &other.call, other.ordinal)
    }

    pub fn faults(&self) -> &'static [Fault] {
        match self.call.as_str() {
            "exit_group" => &[Fault::Kill],
            _ => &[Fault::Kill, Fault::DiskFull, Fault::InputOutput],
        }
    }

    /// `inner`, with `fault` in place of this call.
    pub fn sabotaged(&self, fault: Fault, inner: &Command) -> Command {
        let effect = match fault {
            Fault::Kill => "signal=KILL",
            Fault::DiskFull => "error=ENOSPC",
            Fault::InputOutput => "error=EIO",
        };
        let trace = format!("--trace={}", self.call);
        let inject = format!("--inject={}:{effect}:when={}", self.call, self.nth);
        let mut strace = vec!["strace", "-qq", "-o", TRACE, &trace, &inject];
        if let Some(file) = &self.thread_file {
            strace.extend(["-f", "-P", file]);
        }
        wrapped(&strace, inner)
    }

    /// Whether the trace of a [`Point::sabotaged`] process shows the fault on a call like this.
    pub fn was_hit(&self, trace: &str) -> bool {
        let start = format!("{}(", self.call);
        let mut calls = trace.lines().filter(|line| line.contains(&start));
        let struck = trace.contains("(INJECTED)") || trace.contains("killed by SIGKILL");
        let call = calls.nth(self.nth - 1);
        struck && call.is_some_and(|line| changes_state(&self.call, line))
    }
}
