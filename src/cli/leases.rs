//! `allocnet leases`.

use crate::model::listed;
use crate::ops::Node;
use crate::ops::survey::{Entry, survey, without_nomad};
use crate::plan::ports::Claimants;
use serde_json::{Value, json};
use std::io::Write;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let node = Node::open()?;
    let entries = survey(&node, &[], without_nomad)?.entries;
    let claimants =
        Claimants::of(entries.iter().filter_map(Entry::record).filter(|record| node.is_current(record)));
    let ports = |entry: &Entry| -> Vec<Value> {
        let bindings = entry
            .record()
            .into_iter()
            .flat_map(|record| record.bindings().iter().map(move |binding| (record, binding)));
        bindings
            .map(|(record, binding)| {
                let state = if claimants.holds(record, binding) { "holding" } else { "waiting" };
                let socket = binding.socket;
                json!({ "protocol": socket.protocol, "host_ip": socket.host_ip, "host_port": socket.host_port, "container_port": binding.target.port(), "state": state })
            })
            .collect()
    };
    let lease = |entry: &Entry| {
        let (network, id, ifname) = entry.names();
        json!({ "network": network, "id": id, "ifname": ifname, "addresses": entry.addresses(), "ports": ports(entry), "state": entry.verdict.state, "reason": entry.verdict.reason })
    };
    if arguments.json {
        writeln!(out, "{:#}", entries.iter().map(lease).collect::<Value>())?;
    } else {
        for entry in &entries {
            let (network, id, _) = entry.names();
            writeln!(
                out,
                "{network}  {id}  {}  {}  {}",
                listed(entry.addresses()),
                entry.verdict.state,
                entry.verdict.reason
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
