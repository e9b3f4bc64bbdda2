//! Nomad's HTTP API, asked from on the node.

use std::process::Command;

use serde_json::Value;

use super::{Agent, Lab};
use crate::support::command;

impl Lab {
    pub fn address(&self, agent: Agent) -> String {
        let scheme = if self.setup.tls { "https" } else { "http" };
        let port = if agent == Agent::Client { 4646 } else { 5646 };
        format!("{scheme}://127.0.0.1:{port}")
    }

    /// The Nomad CLI's variables that lead to the client agent, with the management token.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let mut variables = vec![("NOMAD_ADDR", self.address(Agent::Client))];
        variables.extend(self.token.clone().map(|token| ("NOMAD_TOKEN", token)));
        let files = self.tls_files().into_iter();
        variables.extend(files.map(|(variable, _, path)| (variable, path)));
        variables
    }

    /// One request for `/v1/PATH` with the management token. Any status but 2xx is an error.
    pub fn request(
        &self,
        agent: Agent,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, String> {
        let mut curl = self.curl(agent, path);
        curl.args(["--max-time", "30", "--request", method]);
        if body.is_some() {
            curl.args(["--data-binary", "@-"]);
        }
        let input = body.map(Value::to_string).unwrap_or_default();
        let outcome = self.node.spawn(&mut curl).feed(input.as_bytes()).finish();
        match (outcome.status.success(), outcome.stdout.as_str()) {
            (true, "") => Ok(Value::Null),
            (true, _) => Ok(outcome.json()),
            (false, answer) => Err(format!("{method} {path}: {}{answer}", outcome.stderr)),
        }
    }

    /// A request to the server that must succeed.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        self.request(Agent::Server, method, path, body).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.api("GET", path, None)
    }

    /// Any call that reaches the server through the client cuts the client's back-off short.
    pub(super) fn wake_client(&self) {
        if self.client.is_some() && self.server.is_some() {
            let mut curl = self.curl(Agent::Client, "status/leader");
            let _ = self.node.run(curl.args(["--max-time", "1"]));
        }
    }

    fn curl(&self, agent: Agent, path: &str) -> Command {
        let mut curl = command("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail-with-body"]);
        if let Some(token) = &self.token {
            curl.args(["--header", &format!("X-Nomad-Token: {token}")]);
        }
        for (_, option, path) in self.tls_files() {
            curl.args([option, &path]);
        }
        curl.arg(format!("{}/v1/{path}", self.address(agent)));
        curl
    }

    /// The CLI's variable, curl's option and the path of each file that mutual TLS needs.
    fn tls_files(&self) -> Vec<(&'static str, &'static str, String)> {
        [
            ("NOMAD_CACERT", "--cacert", "nomad-agent-ca.pem"),
            ("NOMAD_CLIENT_CERT", "--cert", "global-cli-nomad.pem"),
            ("NOMAD_CLIENT_KEY", "--key", "global-cli-nomad-key.pem"),
        ]
        .into_iter()
        .filter(|_| self.setup.tls)
        .map(|(variable, option, file)| (variable, option, self.path(file).display().to_string()))
        .collect()
    }
}
