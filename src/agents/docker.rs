//! What Docker says about pause containers and its own settings. No request changes anything.

use super::client::{Client, escaped};
use super::environment::{Address, Token, variable};
use super::tls::Tls;
use super::{Error, Result};
use crate::plan::stranded::pause_container;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::path::PathBuf;
use ureq::http::Method;

pub struct Docker {
    client: Client,
}

/// A running pause container.
pub struct Pause {
    pub pid: u32,
    /// The path of its network namespace, as Nomad gives it to plugins.
    pub sandbox: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    state: ContainerState,
    host_config: HostConfig,
    network_settings: NetworkSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerState {
    running: bool,
    pid: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    network_mode: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    sandbox_key: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    live_restore_enabled: bool,
}

impl Docker {
    /// Connects to nothing yet. Only this host's Docker is of any use, so it must have a unix socket.
    pub fn from_environment() -> Result<Self> {
        let host = variable("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
        let Ok(address @ Address::Unix(_)) = Address::parse(&host, false) else {
            return Err(Error::Setup("DOCKER_HOST must name this host's Docker, as unix:///PATH".into()));
        };
        let client = Client {
            product: "Docker",
            address,
            tls: Tls::default(),
            token: Token::default(),
            token_header: "",
            basic_auth: None,
        };
        Ok(Self { client })
    }

    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.client.send(Method::GET, path)?.json()
    }

    /// The container that Nomad made to hold the alloc's sandbox, found by name as Nomad finds it.
    pub fn pause_of(&self, alloc: &str) -> Result<Option<Pause>> {
        match self.get(&format!("/containers/{}/json", escaped(&pause_container(alloc)))) {
            Ok(Container { state, host_config, network_settings }) => {
                let pause = Pause { pid: state.pid, sandbox: network_settings.sandbox_key };
                Ok((state.running && host_config.network_mode == "none").then_some(pause))
            }
            Err(Error::Refused { status: 404, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether containers outlive a restart of dockerd.
    pub fn has_live_restore(&self) -> Result<bool> {
        self.get("/info").map(|info: Info| info.live_restore_enabled)
    }
}
