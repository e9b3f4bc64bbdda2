//! `allocnet daemon`.

use super::require_root;
use crate::cni::{DaemonSettings, parse_pool_name};
use crate::{daemon, store};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

const AFTER_HELP: &str = "A flag overrides its key under [daemon] in /etc/allocnet/config.toml. Nomad, Consul \
    and Docker are found through their own CLIs' variables, such as NOMAD_ADDR, CONSUL_HTTP_ADDR and \
    DOCKER_HOST.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// Make one pass, wait out the grace period if anything needs it, and exit
    #[arg(long)]
    once: bool,
    /// Change nothing, and log what would be done
    #[arg(long)]
    dry_run: bool,
    /// The time between passes [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = DaemonSettings::parse_interval)]
    interval: Option<Duration>,
    /// How long an alloc must have been over before it is cleaned up [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = DaemonSettings::parse_grace)]
    grace: Option<Duration>,
    /// Serve /metrics and /health on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR", value_parser = DaemonSettings::parse_listener)]
    metrics: Option<SocketAddr>,
    /// Deregister dead allocs' services from the local Consul agent
    #[arg(long)]
    consul: bool,
    /// Join this cluster pool, besides those that the settings or a plugin call name; may be repeated
    #[arg(long = "pool", value_name = "NAME", value_parser = parse_pool_name)]
    pools: Vec<String>,
    /// How the other nodes of a cluster pool reach this one [default: the default route's interface]
    #[arg(long, value_name = "IFACE-OR-ADDRESS", value_parser = DaemonSettings::parse_underlay)]
    underlay: Option<String>,
    /// This node's ID in Nomad, for its claims in a cluster pool [default: the agent's]
    #[arg(long, value_name = "ID", env = "ALLOCNET_NODE_ID", value_parser = DaemonSettings::parse_node_id)]
    node_id: Option<String>,
    /// Give Docker allocs their network back when their pause container has restarted
    #[arg(long)]
    reattach: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    require_root()?;
    let file = DaemonSettings::read(&store::load_settings()?)
        .map_err(|source| store::Error::Settings { path: store::settings_path(), source })?;
    daemon::run(DaemonSettings {
        once: arguments.once || file.once,
        dry_run: arguments.dry_run || file.dry_run,
        interval: arguments.interval.unwrap_or(file.interval),
        grace: arguments.grace.unwrap_or(file.grace),
        metrics: arguments.metrics.or(file.metrics),
        consul: arguments.consul || file.consul,
        pools: [arguments.pools.clone(), file.pools].concat(),
        underlay: arguments.underlay.clone().or(file.underlay),
        node_id: arguments.node_id.clone().or(file.node_id),
        reattach: arguments.reattach || file.reattach,
    })
}
