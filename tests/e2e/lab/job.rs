//! Jobs, their allocs, and the pages that they serve.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Agent, Lab};
use crate::support::{HOST_V4, Sandbox};

const SECOND: u64 = 1_000_000_000;

/// A job in the API's JSON form, with one group.
#[derive(Debug, Clone)]
pub struct Job(pub Value);

impl Job {
    /// A web server on a static host port, whose page is its alloc's ID. A failed alloc is
    /// replaced after 5 s.
    pub fn web(name: &str, mode: &str, host_port: u16) -> Self {
        let inner_port = if mode == "host" { host_port } else { 80 };
        let serve =
            format!("echo $NOMAD_ALLOC_ID >local/index.html; exec busybox httpd -f -p {inner_port} -h local");
        Self(json!({
            "ID": name,
            "Namespace": "default",
            "Datacenters": ["dc1"],
            "TaskGroups": [{
                "Name": "group",
                "RestartPolicy": {"Delay": SECOND, "Attempts": 5},
                "ReschedulePolicy": {"Delay": 5 * SECOND, "DelayFunction": "constant", "Unlimited": true},
                // No deployment, which would hold back rescheduling until it ends.
                "Update": {"MaxParallel": 0},
                "Networks": [{
                    "Mode": mode,
                    "ReservedPorts": [{"Label": "http", "Value": host_port, "To": inner_port}],
                }],
                "Tasks": [Self::task("web", &serve)],
            }],
        }))
    }

    /// A `raw_exec` task that runs a shell script.
    pub fn task(name: &str, script: &str) -> Value {
        json!({
            "Name": name,
            "Driver": "raw_exec",
            "Config": {"command": "/bin/sh", "args": ["-c", script]},
            "Resources": {"CPU": 20, "MemoryMB": 32},
            "LogConfig": {"MaxFiles": 1},
        })
    }

    pub fn group(&mut self) -> &mut Value {
        &mut self.0["TaskGroups"][0]
    }

    pub fn host_port(&self) -> u16 {
        let port = &self.0["TaskGroups"][0]["Networks"][0]["ReservedPorts"][0]["Value"];
        serde_json::from_value(port.clone()).unwrap()
    }

    fn path(&self, resource: &str) -> String {
        let [id, namespace] = ["ID", "Namespace"].map(|key| self.0[key].as_str().unwrap());
        format!("job/{id}{resource}?namespace={namespace}")
    }
}

/// An alloc as the server listed it at one moment.
#[derive(Debug, Clone)]
pub struct Alloc {
    pub id: String,
    /// `pending`, `running`, `complete`, `failed`, `lost` or `unknown`.
    pub status: String,
    /// The messages of its tasks' events, as `nomad alloc status` shows them.
    pub events: Vec<String>,
}

impl Alloc {
    fn parse(json: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let tasks = json["TaskStates"].as_object().into_iter().flatten();
        let events = tasks.flat_map(|(_, task)| task["Events"].as_array().into_iter().flatten());
        Self {
            id: text(&json["ID"]),
            status: text(&json["ClientStatus"]),
            events: events.map(|event| text(&event["DisplayMessage"])).collect(),
        }
    }

    pub fn event_with(&self, words: &str) -> Option<String> {
        let mut events = self.events.iter();
        events.find(|event| event.contains(words)).cloned()
    }

    pub fn sandbox(&self) -> Sandbox {
        Sandbox::named(&self.id)
    }
}

impl Lab {
    #[track_caller]
    pub fn submit(&self, job: &Job) {
        self.api("POST", "jobs", Some(&json!({"Job": job.0})));
    }

    /// Submits a [`Job::web`], and waits until one of its allocs runs and answers from outside.
    #[track_caller]
    pub fn deploy(&self, job: &Job) -> Alloc {
        self.submit(job);
        self.serving_alloc(job)
    }

    /// Waits until the server knows that the alloc which answers on the job's port is running.
    #[track_caller]
    pub fn serving_alloc(&self, job: &Job) -> Alloc {
        self.wait_for("an alloc of the job to run and answer", || {
            let id = self.page(job.host_port()).ok()?;
            let mut allocs = self.allocs(job).into_iter();
            allocs.find(|alloc| alloc.id == id && alloc.status == "running")
        })
    }

    /// Asks for the job to stop, without waiting.
    #[track_caller]
    pub fn stop_job(&self, job: &Job) {
        self.api("DELETE", &job.path(""), None);
    }

    #[track_caller]
    pub fn allocs(&self, job: &Job) -> Vec<Alloc> {
        let allocs = self.get(&job.path("/allocations"));
        allocs.as_array().unwrap().iter().map(Alloc::parse).collect()
    }

    /// The alloc as it is now.
    #[track_caller]
    pub fn refresh(&self, alloc: &Alloc) -> Alloc {
        Alloc::parse(&self.get(&format!("allocation/{}", alloc.id)))
    }

    #[track_caller]
    pub fn wait_for_status(&self, alloc: &Alloc, status: &str) -> Alloc {
        self.wait_for(&format!("alloc {} to be {status}", alloc.id), || {
            Some(self.refresh(alloc)).filter(|now| now.status == status)
        })
    }

    /// The IPv4 address that the alloc's `eth0` really has.
    #[track_caller]
    pub fn address_of(&self, alloc: &Alloc) -> IpAddr {
        let sandbox = self.node.inside(&alloc.sandbox());
        let links = sandbox.ip("-4 address show dev eth0");
        serde_json::from_value(links[0]["addr_info"][0]["local"].clone()).unwrap()
    }

    /// One try at the page behind a host port, from outside the node.
    pub fn page(&self, host_port: u16) -> io::Result<String> {
        self.page_at(HOST_V4, host_port, Duration::from_secs(2))
    }

    pub fn page_at(&self, address: IpAddr, port: u16, wait: Duration) -> io::Result<String> {
        let connect = || TcpStream::connect_timeout(&(address, port).into(), wait);
        let mut stream = self.node.outside().enter(connect)?;
        stream.set_read_timeout(Some(wait))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (_, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::InvalidData)?;
        Ok(body.trim().to_owned())
    }

    #[track_caller]
    pub fn wait_for_page(&self, host_port: u16, alloc: &Alloc) {
        let what = format!("alloc {} to answer on port {host_port}", alloc.id);
        self.wait_until(&what, || self.page(host_port).is_ok_and(|id| id == alloc.id));
    }

    /// Restarts the client during the `ShutdownDelay` of a job's task, so that Nomad ends the alloc
    /// and never sends its DEL. The delay must leave time for that: 20 s will do.
    pub fn stop_without_del(&mut self, job: &Job, alloc: &Alloc) {
        self.stop_job(job);
        // An old Nomad has no task event for this.
        self.wait_until("the shutdown delay to begin", || {
            let log = self.log(Agent::Client);
            let mut lines = log.lines().filter(|line| line.contains(&alloc.id));
            lines.any(|line| line.contains("waiting before killing task"))
        });
        self.restart_agent(Agent::Client);
        self.wait_for_status(alloc, "complete");
        let processes = format!("ip netns pids {}", alloc.id);
        self.wait_until("the task to end", || self.node.sh(&processes).is_empty());
    }
}
