//! A daemon on a node: its log and its metrics.

// The end-to-end tests use a part of this.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::{Node, PATIENCE, Process, allocnet_bin, command, wait_until};

pub const METRICS: &str = "127.0.0.1:9464";

/// `allocnet daemon` with `flags`, which are separated by spaces.
pub fn daemon_command(flags: &str) -> Command {
    let mut daemon = command(allocnet_bin());
    daemon.arg("daemon").args(flags.split_whitespace());
    daemon
}

/// The lines of a log that have this `event`. Every whole line must be JSON.
pub fn events(log: &str, event: &str) -> Vec<Value> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines =
        whole.map(|line| serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("no JSON: {line}")));
    lines.filter(|line| line["event"] == event).collect()
}

/// Sends raw bytes to the metrics port, and returns the whole response.
pub fn exchange(node: &Node, request: &[u8]) -> io::Result<String> {
    let mut stream = node.enter(|| TcpStream::connect(METRICS))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request)?;
    io::read_to_string(Read::by_ref(&mut stream))
}

pub fn get(node: &Node, path: &str) -> String {
    exchange(node, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap_or_default()
}

/// `series` is a name without `allocnet_`, with its labels.
pub fn metric(node: &Node, series: &str) -> Option<f64> {
    metric_in(&get(node, "/metrics"), series)
}

pub fn metric_in(page: &str, series: &str) -> Option<f64> {
    let start = format!("allocnet_{series} ");
    page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}

#[track_caller]
pub fn wait_for_metric(node: &Node, series: &str, at_least: f64) {
    wait_until(&format!("{series} is {at_least}"), || metric(node, series) >= Some(at_least));
}

/// Waits until `count` more passes have begun and ended.
#[track_caller]
pub fn wait_for_passes(node: &Node, count: u32) {
    let so_far = metric(node, "passes_total").expect("the daemon serves metrics");
    wait_for_metric(node, "passes_total", so_far + 1.0 + f64::from(count));
}

/// A failed test prints its log.
pub struct Daemon {
    pub process: Process,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts a [`daemon_command`] with metrics, and returns once it serves them.
    pub fn spawn(node: &Node, command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.args(["--metrics", METRICS]).stderr(File::create(&log).unwrap());
        let daemon = Self { process: node.spawn(command), log };
        wait_for_metric(node, "passes_total", 0.0);
        daemon
    }

    /// Returns once the first pass is over.
    pub fn start(node: &Node, flags: &str) -> Self {
        let daemon = Self::spawn(node, &mut daemon_command(flags));
        wait_for_metric(node, "passes_total", 1.0);
        daemon
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn events(&self, event: &str) -> Vec<Value> {
        events(&self.log(), event)
    }

    /// The first line of this `event` that has `words` somewhere.
    pub fn find(&self, event: &str, words: &str) -> Option<Value> {
        self.events(event).into_iter().find(|line| line.to_string().contains(words))
    }

    #[track_caller]
    pub fn wait_for(&self, event: &str, words: &str) -> Value {
        wait_until(&format!("the daemon logs {event} with {words:?}"), || self.find(event, words).is_some());
        self.find(event, words).unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the daemon's log\n{}", self.log());
        }
    }
}

pub fn time_of(line: &Value) -> std::time::SystemTime {
    humantime::parse_rfc3339(line["time"].as_str().unwrap()).unwrap()
}
