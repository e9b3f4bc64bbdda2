//! Starting, stopping and freezing the two agents.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Lab, log_to};
use crate::support::{Process, command};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Agent {
    Server,
    Client,
}

impl Agent {
    /// Its data folder on the node's disk has this name, and its log this name and `.log`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Client => "client",
        }
    }
}

impl Lab {
    /// Starts both agents, and waits until the client is ready for jobs.
    pub fn start_agents(&mut self) {
        self.start_agent(Agent::Server);
        // A client that registers before a new cluster has its keyring backs off for 30 s.
        self.wait_until("the server's keyring", || self.log(Agent::Server).contains("initialized keyring"));
        if self.setup.acl && self.token.is_none() {
            self.bootstrap_acl();
        }
        self.wait_until("a leader", || self.request(Agent::Server, "GET", "nodes", None).is_ok());
        self.start_agent(Agent::Client);
        self.wait_until("the client to be ready", || {
            let nodes = self.request(Agent::Client, "GET", "nodes", None);
            nodes.is_ok_and(|nodes| nodes[0]["Status"] == "ready")
        });
    }

    /// Takes the management token of a new cluster.
    pub fn bootstrap_acl(&mut self) {
        self.token = None;
        let token: Value = self.wait_for("the first ACL token", || {
            self.request(Agent::Server, "POST", "acl/bootstrap", None).ok()
        });
        self.token = token["SecretID"].as_str().map(str::to_owned);
    }

    /// Starts one agent without waiting for it.
    pub fn start_agent(&mut self, agent: Agent) {
        let name = agent.name();
        let mut nomad = command(&self.nomad);
        nomad
            .args(["agent", "-config"])
            .arg(self.path(&format!("{name}.d")))
            .envs([("HOME", "/run"), ("TMPDIR", "/run/tmp")])
            .env("CHECKPOINT_DISABLE", "1");
        log_to(&mut nomad, &self.path(&format!("{name}.log")));
        let running = self.node.spawn(&mut nomad);
        assert!(self.slot(agent).replace(running).is_none());
    }

    /// Ends an agent as a service manager does. Its tasks go on.
    pub fn stop_agent(&mut self, agent: Agent) {
        let process = self.slot(agent).take().expect("the agent runs");
        process.signal(Signal::SIGTERM);
        self.wait_until("the agent to end", || !process.is_running());
    }

    pub fn restart_agent(&mut self, agent: Agent) {
        self.stop_agent(agent);
        self.start_agent(agent);
    }

    /// A running agent. `SIGSTOP` freezes it and `SIGCONT` thaws it.
    pub fn process(&self, agent: Agent) -> &Process {
        let process = match agent {
            Agent::Server => &self.server,
            Agent::Client => &self.client,
        };
        process.as_ref().expect("the agent runs")
    }

    /// All that an agent has logged, across restarts and reboots.
    pub fn log(&self, agent: Agent) -> String {
        let bytes = fs::read(self.path(&format!("{}.log", agent.name()))).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn slot(&mut self, agent: Agent) -> &mut Option<Process> {
        match agent {
            Agent::Server => &mut self.server,
            Agent::Client => &mut self.client,
        }
    }
}
