//! Nomad's Variables, which change only by compare-and-set here.

use super::client::{Reply, escaped};
use super::{Error, Nomad, Result};
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;
use ureq::http::Method;

/// Every node must find the same record, whichever namespace its daemon's job is in.
const NAMESPACE: &str = "namespace=default";
/// How long a blocking query waits. A connection that died in silence is noticed a little later.
const WAIT: Duration = Duration::from_secs(20);
const CONFLICT: u16 = 409;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Variable {
    pub path: String,
    pub modify_index: u64,
    /// Empty in a list of variables.
    #[serde(default)]
    pub items: BTreeMap<String, String>,
}

/// Whether the write took place.
fn unless_conflict(reply: Reply) -> Result<bool> {
    match reply.accepted() {
        Ok(_) | Err(Error::Refused { status: 204, .. }) => Ok(true),
        Err(Error::Refused { status: CONFLICT, .. }) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The paths given here are allocnet's own, and need no escaping.
impl Nomad {
    /// The leader's list and its index. Nomad silently omits what the token may not list. With
    /// `after`, the call waits a while for a change beyond that index.
    pub fn variables(&self, prefix: &str, after: Option<u64>) -> Result<(u64, Vec<Variable>)> {
        let blocking = after.map(|index| format!("&index={}&wait={}s", index.max(1), WAIT.as_secs()));
        let path = format!("/v1/vars?{NAMESPACE}&prefix={}{}", escaped(prefix), blocking.unwrap_or_default());
        // Nomad adds up to a sixteenth to the wait.
        let reply =
            self.exchange(Method::GET, &path, None, after.map_or(Duration::ZERO, |_| WAIT + WAIT / 16))?;
        let index = reply.header("X-Nomad-Index").and_then(|index| index.parse().ok());
        let variables: Option<Vec<Variable>> = reply.json()?;
        let index =
            index.ok_or_else(|| Error::Garbled { agent: self.describe(), why: "it has no index".into() })?;
        Ok((index, variables.unwrap_or_default()))
    }

    pub fn variable(&self, path: &str) -> Result<Option<Variable>> {
        match self.get(&format!("/v1/var/{path}?{NAMESPACE}")) {
            Err(Error::Refused { status: 404, .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// False if the variable's modify index is not `index`, where zero stands for its absence.
    pub fn put_variable(&self, path: &str, items: &BTreeMap<String, String>, index: u64) -> Result<bool> {
        let (path, body) = (format!("/v1/var/{path}?{NAMESPACE}&cas={index}"), json!({ "Items": items }));
        unless_conflict(self.exchange(Method::PUT, &path, Some(body.to_string()), Duration::ZERO)?)
    }

    /// False if the variable is gone, or has changed since `index`.
    pub fn delete_variable(&self, path: &str, index: u64) -> Result<bool> {
        let path = format!("/v1/var/{path}?{NAMESPACE}&cas={index}");
        unless_conflict(self.exchange(Method::DELETE, &path, None, Duration::ZERO)?)
    }
}
