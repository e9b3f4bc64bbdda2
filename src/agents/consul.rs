//! The local Consul agent's services and checks.

use super::client::{Client, escaped};
use super::environment::{Address, Token, switch, variable};
use super::tls::Tls;
use super::{Error, Result};
use crate::plan::daemon::services::Service;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, HashSet};
use ureq::http::Method;

/// What Consul appends to a service's ID to name its sidecar.
const SIDECAR: &str = "-sidecar-proxy";

#[derive(Deserialize)]
struct Check {
    #[serde(rename = "ServiceID", default)]
    service: String,
    #[serde(rename = "Status")]
    status: String,
    #[serde(rename = "Type", default)]
    kind: String,
}

#[derive(Deserialize)]
struct Registered {
    /// Only Consul Enterprise has namespaces.
    #[serde(rename = "Namespace", default)]
    namespace: String,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub services: Vec<Service>,
    /// Under Consul Enterprise, a sentence that says which services were left out.
    pub omission: Option<String>,
}

#[derive(Clone)]
pub struct Consul {
    client: Client,
}

impl Consul {
    /// Connects to nothing yet.
    pub fn from_environment() -> Result<Self> {
        let tls = switch("CONSUL_HTTP_SSL")? == Some(true);
        let client = Client {
            product: "Consul",
            address: Address::of("CONSUL_HTTP_ADDR", "127.0.0.1:8500", tls)?,
            tls: Tls::of("CONSUL", switch("CONSUL_HTTP_SSL_VERIFY")? != Some(false))?,
            token: Token::of("CONSUL_HTTP_TOKEN"),
            token_header: "X-Consul-Token",
            basic_auth: variable("CONSUL_HTTP_AUTH"),
        };
        Ok(Self { client })
    }

    /// Such as "Consul at http://127.0.0.1:8500".
    pub fn describe(&self) -> String {
        self.client.describe()
    }

    /// Fails as a request would if a token or certificate file is missing or wrong.
    pub fn check_files(&self) -> Result<()> {
        self.client.check_files()
    }

    /// `path` is such as `/v1/agent/self`. Any status but 200 is an error.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.client.send(Method::GET, path)?.json()
    }

    /// The services and sidecars that Nomad registered for allocs, as far as the token shows them.
    pub fn alloc_services(&self) -> Result<Listing> {
        let reply = self.client.send(Method::GET, "/v1/agent/services")?;
        // Consul sends this header from 1.11 on, and only if it has left something out.
        let is_filtered = reply.has_header("X-Consul-Results-Filtered-By-ACLs");
        let services: BTreeMap<String, Registered> = reply.json()?;
        let checks: BTreeMap<String, Check> = self.get("/v1/agent/checks")?;
        // Consul still sends traffic to a service whose check warns. A sidecar's alias check only
        // repeats its service's checks, and passes for good if there are none.
        let passing =
            checks.into_values().filter(|check| check.status != "critical" && check.kind != "alias");
        // A service and its sidecar stay or go together.
        let without_sidecar = |id: &str| id.strip_suffix(SIDECAR).unwrap_or(id).to_owned();
        let passing: HashSet<String> = passing.map(|check| without_sidecar(&check.service)).collect();
        let passes = |id: &str| passing.contains(&without_sidecar(id));
        let read = |id: &String| {
            let sidecar_may_be_hidden =
                is_filtered && !id.ends_with(SIDECAR) && !services.contains_key(&format!("{id}{SIDECAR}"));
            Some(Service { sidecar_may_be_hidden, ..Service::of_alloc(id, passes(id))? })
        };
        let namespace = services.values().map(|service| &service.namespace).find(|name| !name.is_empty());
        let omission = namespace.map(|name| {
            format!(
                "Consul Enterprise lists only the token's namespace {name:?}, so the services of other \
                 namespaces are not examined"
            )
        });
        Ok(Listing { services: services.keys().filter_map(read).collect(), omission })
    }

    /// Removes the service and its checks. A service that is gone already is no error.
    pub fn deregister(&self, id: &str) -> Result<()> {
        let path = format!("/v1/agent/service/deregister/{}", escaped(id));
        match self.client.send(Method::PUT, &path)?.accepted() {
            Ok(_) | Err(Error::Refused { status: 404, .. }) => Ok(()),
            // Older versions' way to say 404.
            Err(Error::Refused { status: 500, body, .. }) if body.contains("Unknown service") => Ok(()),
            Err(error) => Err(error),
        }
    }
}
