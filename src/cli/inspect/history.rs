//! `allocnet history`.

use super::ports;
use crate::cli::output::{self, BAD, DOUBTFUL, PLAIN, cell, short_id, styled};
use crate::cli::require_root;
use crate::model::{Event, EventKind, check_id};
use crate::plan::release::has_prefix;
use crate::store::Store;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::io::Write;
use std::net::IpAddr;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The start of an ID, a sandbox's address, or a host port after a colon
    #[arg(value_name = "ID | ADDRESS | :PORT", value_parser = Topic::parse)]
    topic: Option<Topic>,
    /// Only the latest N events
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// Print whole IDs and every port
    #[arg(long)]
    verbose: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug)]
enum Topic {
    Id(String),
    Address(IpAddr),
    Port(u16),
}

impl Topic {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // With its prefix length too, as `leases --json` and `ip address` print it.
        let address = text.split('/').next().filter(|address| address.parse::<IpAddr>().is_ok());
        if let (Some(_), Ok(address)) = (address, text.parse::<IpNetwork>()) {
            return Ok(Self::Address(address.ip()));
        }
        match text.strip_prefix(':') {
            Some(port) => port.parse().map(Self::Port).map_err(|_| "a port is a number up to 65535".into()),
            None if check_id(text).is_ok() => Ok(Self::Id(text.into())),
            None => Err("write an ID's start, an address like 172.26.64.2, or a port like :8080".into()),
        }
    }

    fn covers(&self, event: &Event) -> bool {
        match self {
            Self::Id(prefix) => has_prefix(&event.id, prefix),
            Self::Address(address) => event.addresses.contains(address),
            Self::Port(port) => event.ports.iter().any(|socket| socket.host_port == *port),
        }
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    require_root()?;
    let stored = Store::from_environment().events()?;
    let mut events = if arguments.json { stored } else { join_chains(stored) };
    events.retain(|event| arguments.topic.as_ref().is_none_or(|topic| topic.covers(event)));
    events.drain(..arguments.last.map_or(0, |last| events.len().saturating_sub(last)));
    if arguments.json {
        output::json(out, &events.iter().map(to_json).collect())?;
    } else if events.is_empty() {
        writeln!(out, "No events{}", if arguments.topic.is_some() { " match" } else { "" })?;
    } else {
        let headings = ["Time", "Boot", "Event", "ID", "Network", "Job", "Address", "Ports", "Reason"];
        output::table(out, headings, events.iter().map(|event| to_row(event, arguments.verbose)))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The drop-in bridge and portmap each log their own part of an ADD. This joins the two events.
fn join_chains(events: Vec<Event>) -> Vec<Event> {
    const CHAIN_MILLIS: u64 = 60_000;
    let is_add = |event: &Event| event.kind == EventKind::Attached && event.reason == "ADD";
    let (mut joined, mut latest) = (Vec::<Event>::new(), HashMap::new());
    for event in events {
        let attachment = (event.boot.clone(), event.network.clone(), event.id.clone(), event.ifname.clone());
        match latest.get(&attachment).and_then(|index: &usize| joined.get_mut(*index)) {
            Some(first)
                if is_add(first)
                    && is_add(&event)
                    && first.ports.is_empty()
                    && event.time.abs_diff(first.time) < CHAIN_MILLIS =>
            {
                first.ports = event.ports;
            }
            _ => {
                if event.kind != EventKind::Warned {
                    latest.insert(attachment, joined.len());
                }
                joined.push(event);
            }
        }
    }
    joined
}

fn to_json(event: &Event) -> Value {
    json!({
        "time": output::timestamp(event.time),
        "boot": event.boot,
        "kind": event.kind,
        "network": event.network,
        "id": event.id,
        "ifname": event.ifname,
        "job": event.job,
        "addresses": event.addresses,
        "ports": event.ports,
        "reason": event.reason,
    })
}

fn to_row(event: &Event, verbose: bool) -> [output::Cell; 9] {
    let id = |id: &str| cell(if verbose { id } else { short_id(id) });
    let style = match event.kind {
        EventKind::Refused => BAD,
        EventKind::Warned => DOUBTFUL,
        _ => PLAIN,
    };
    [
        cell(output::timestamp(event.time)),
        id(&event.boot),
        styled(style, json!(event.kind).as_str().unwrap_or_default()),
        id(&event.id),
        cell(&event.network),
        cell(event.job.as_deref().unwrap_or_default()),
        cell(event.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")),
        cell(ports::summary(event.ports.iter().map(|socket| (*socket, String::new())), verbose)),
        cell(&event.reason),
    ]
}
