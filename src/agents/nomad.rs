//! The Nomad client, and what Nomad says about allocs.

use super::client::{Client, Reply, escaped};
use super::environment::{Address, Token, switch, variable};
use super::tls::Tls;
use super::{Error, Result};
use crate::plan::daemon::alloc_status;
use crate::plan::verdict::NomadSays;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::time::Duration;
use ureq::http::Method;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Alloc {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "NodeID", default)]
    pub node_id: String,
    #[serde(rename = "NodeName", default)]
    pub node_name: String,
    #[serde(rename = "Namespace", default)]
    pub namespace: String,
    #[serde(rename = "JobID", default)]
    pub job_id: String,
    #[serde(rename = "TaskGroup", default)]
    pub task_group: String,
    /// Such as `job.group[0]`.
    #[serde(rename = "Name", default)]
    pub name: String,
    #[serde(rename = "Job", default)]
    job: Option<Job>,
    #[serde(rename = "ClientStatus")]
    status: String,
    #[serde(rename = "DesiredStatus", default)]
    desired_status: String,
    #[serde(rename = "TaskStates", default)]
    tasks: Option<BTreeMap<String, Option<TaskState>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct TaskState {
    #[serde(rename = "State", default)]
    state: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Job {
    #[serde(rename = "Type", default)]
    kind: String,
}

impl Alloc {
    pub fn runs_on_each_node(&self) -> bool {
        self.job.as_ref().is_some_and(|job| matches!(&*job.kind, "system" | "sysbatch"))
    }

    /// Whether Nomad wants the alloc stopped, and no task is still to start, as a poststop task would be.
    pub fn is_winding_down(&self) -> bool {
        let mut tasks = self.tasks.iter().flatten().filter_map(|(_, task)| task.as_ref());
        matches!(&*self.desired_status, "stop" | "evict") && tasks.all(|task| task.state != "pending")
    }

    /// The client status unless it is `running`, or else the desired status unless it is `run`.
    pub fn hindrance(&self) -> Option<&str> {
        let statuses = [(&self.status, "running"), (&self.desired_status, "run")];
        statuses.into_iter().find(|(status, running)| status != running).map(|(status, _)| status.as_str())
    }

    pub fn says(&self) -> NomadSays {
        let tasks = self.tasks.iter().flatten();
        let states = tasks.filter_map(|(name, task)| Some((name.as_str(), task.as_ref()?.state.as_str())));
        alloc_status::of_known(&self.status, states)
    }
}

#[derive(Clone)]
pub struct Nomad {
    client: Client,
    region: Option<String>,
}

impl Nomad {
    /// Connects to nothing yet.
    pub fn from_environment() -> Result<Self> {
        let client = Client {
            product: "Nomad",
            address: Address::of("NOMAD_ADDR", "http://127.0.0.1:4646", false)?,
            tls: Tls::of("NOMAD", switch("NOMAD_SKIP_VERIFY")? != Some(true))?,
            token: Token::of("NOMAD_TOKEN"),
            token_header: "X-Nomad-Token",
            basic_auth: variable("NOMAD_HTTP_AUTH"),
        };
        Ok(Self { client, region: variable("NOMAD_REGION") })
    }

    /// Such as "Nomad at http://127.0.0.1:4646".
    pub fn describe(&self) -> String {
        self.client.describe()
    }

    /// Fails as a request would if a token or certificate file is missing or wrong.
    pub fn check_files(&self) -> Result<()> {
        self.client.check_files()
    }

    pub(super) fn send(&self, path: &str, region: Option<&str>) -> Result<Reply<'_>> {
        self.client.send(Method::GET, &self.in_region(path, region))
    }

    pub(super) fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<String>,
        wait: Duration,
    ) -> Result<Reply<'_>> {
        self.client.exchange(method, &self.in_region(path, None), body, wait)
    }

    fn in_region(&self, path: &str, region: Option<&str>) -> String {
        let joint = if path.contains('?') { '&' } else { '?' };
        let region = region.or(self.region.as_deref()).map(|name| format!("{joint}region={}", escaped(name)));
        format!("{path}{}", region.unwrap_or_default())
    }

    /// `path` is such as `/v1/agent/self`. Any status but 200 is an error.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(path, None)?.json()
    }

    /// The leader's answer; `None` if Nomad itself says that there is no such alloc. Every other
    /// region says that too, so the alloc's own `region`, if known, comes before `NOMAD_REGION`.
    pub fn alloc(&self, id: &str, region: Option<&str>) -> Result<Option<Alloc>> {
        let reply = self.send(&format!("/v1/allocation/{}", escaped(id)), region)?;
        let is_from_nomad = reply.has_header("X-Nomad-Index");
        match reply.json::<Alloc>() {
            Ok(alloc) if alloc.id == id => Ok(Some(alloc)),
            Ok(_) => Err(Error::Garbled { agent: self.describe(), why: "it is about another alloc".into() }),
            Err(Error::Refused { status: 404, body, .. }) if is_from_nomad && body == "alloc not found" => {
                Ok(None)
            }
            Err(Error::Refused { body, .. }) if body.contains("Unknown allocation") => Err(Error::Hidden),
            Err(error) => Err(error),
        }
    }

    /// False only if Nomad itself says that there is no such job. A stopped job exists until it is purged.
    pub fn has_job(&self, namespace: &str, id: &str) -> Result<bool> {
        let reply = self.send(&format!("/v1/job/{}?namespace={}", escaped(id), escaped(namespace)), None)?;
        let is_from_nomad = reply.has_header("X-Nomad-Index");
        match reply.accepted() {
            Err(Error::Refused { status: 404, body, .. }) if is_from_nomad && body == "job not found" => {
                Ok(false)
            }
            answer => answer.map(|_| true),
        }
    }

    /// A hint only: any server may answer from old state, it silently omits the namespaces that the
    /// token cannot read, and an unknown node has an empty list.
    pub fn node_allocs(&self, node_id: &str) -> Result<Vec<Alloc>> {
        self.get(&format!("/v1/node/{}/allocations?stale", escaped(node_id)))
    }
}
