//! `allocnet leases`.

use super::ports;
use crate::cli::output::{self, BAD, DOUBTFUL, GOOD, cell, short_id, styled};
use crate::cli::{finish, open_node};
use crate::model::{Binding, Labels, Record, listed};
use crate::ops::liveness::survey::{Entry, Subject, survey, without_nomad};
use crate::plan::ports::{Claim, Claimants};
use crate::plan::release::has_prefix;
use crate::plan::verdict::State;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::Write;
use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Only leases whose ID starts with this
    id: Option<String>,
    /// Only leases of this network
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Only leases of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Only leases of this address, or within this CIDR
    #[arg(long)]
    address: Option<IpNetwork>,
    /// Only leases that hold or wait for this host port
    #[arg(long)]
    port: Option<u16>,
    /// Print whole IDs and every port
    #[arg(long)]
    verbose: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Lease<'a> {
    entry: &'a Entry,
    labels: Labels,
    /// Each binding, with the attachment that holds its port if the binding has to wait.
    ports: Vec<(&'a Binding, Option<&'a Record>)>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let node = open_node()?;
    let survey = survey(&node, &[], without_nomad)?;
    let records = survey.entries.iter().filter_map(Entry::record);
    let claimants = Claimants::of(records.filter(|record| node.is_current(record)));
    let mut leases: Vec<Lease> = survey.entries.iter().map(|entry| Lease::of(entry, &claimants)).collect();
    leases.retain(|lease| lease.matches(arguments));
    if arguments.json {
        output::json(out, &leases.iter().map(Lease::to_json).collect())?;
    } else if leases.is_empty() {
        writeln!(out, "No leases{}", if survey.entries.is_empty() { "" } else { " match" })?;
    } else {
        leases.sort_by_cached_key(|lease| (lease.entry.names().0, lease.entry.addresses()));
        let headings = ["ID", "Network", "Job", "Group", "Address", "Ports", "Age", "State", "Reason"];
        output::table(out, headings, leases.iter().map(|lease| lease.to_row(arguments.verbose)))?;
    }
    Ok(finish(&survey.errors))
}

/// The fields that name a lease in every command's JSON.
pub fn identity(entry: &Entry) -> Value {
    let (network, id, ifname) = entry.names();
    json!({
        "network": network,
        "id": id,
        "ifname": ifname,
        "addresses": entry.addresses(),
        "reason": entry.verdict.reason,
    })
}

/// How a line of text names a lease.
pub fn describe(entry: &Entry) -> String {
    let (network, id, _) = entry.names();
    let id = if id.is_empty() { "a torn claim" } else { id };
    format!("{id} [{}] in {network}", listed(entry.addresses()))
}

impl<'a> Lease<'a> {
    fn of(entry: &'a Entry, claimants: &Claimants<'a>) -> Self {
        let mut lease = Self { entry, labels: Labels::default(), ports: Vec::new() };
        if let Some(record) = entry.record() {
            let holder = |binding| claimants.ahead_of(Claim { record, binding }).map(|claim| claim.record);
            lease.ports = record.bindings().iter().map(|binding| (binding, holder(binding))).collect();
            lease.labels = record.labels.clone();
        }
        lease
    }

    fn matches(&self, filter: &Arguments) -> bool {
        let (network, id, _) = self.entry.names();
        let has_address = |cidr: IpNetwork| self.entry.addresses().iter().any(|own| cidr.contains(own.ip()));
        let has_port = |port| self.ports.iter().any(|(binding, _)| binding.socket.host_port == port);
        filter.id.as_ref().is_none_or(|prefix| has_prefix(id, prefix))
            && filter.network.as_ref().is_none_or(|wanted| wanted == network)
            && (filter.job.is_none() || filter.job == self.labels.job)
            && filter.address.is_none_or(has_address)
            && filter.port.is_none_or(has_port)
    }

    fn created(&self) -> Option<u64> {
        match &self.entry.subject {
            Subject::Record(record) => Some(record.created),
            Subject::Claim(_, claim) => Some(claim.modified),
            Subject::Unreadable(_) => None,
        }
    }

    fn to_json(&self) -> Value {
        let port = |(binding, holder): &(&Binding, Option<&Record>)| {
            let mut port = json!(binding.socket);
            port["container_port"] = json!(binding.target.port());
            port["state"] = json!(if holder.is_some() { "waiting" } else { "holding" });
            if let Some(holder) = holder {
                port["waiting_for"] = json!(holder.key.id());
            }
            port
        };
        let mut lease = identity(self.entry);
        for (field, value) in [
            ("state", json!(self.entry.verdict.state)),
            ("cause", json!(self.entry.verdict.cause)),
            ("ports", self.ports.iter().map(port).collect()),
            ("namespace", json!(self.labels.namespace)),
            ("job", json!(self.labels.job)),
            ("group", json!(self.labels.group)),
            ("created", json!(self.created().map(output::timestamp))),
        ] {
            lease[field] = value;
        }
        lease
    }

    fn to_row(&self, verbose: bool) -> [output::Cell; 9] {
        let (network, id, _) = self.entry.names();
        let shown = |id: &'a str| if verbose { id } else { short_id(id) };
        let held = self.ports.iter().map(|(port, _)| (port.socket, format!("->{}", port.target.port())));
        let mut ports = ports::summary(held, verbose);
        let holders: BTreeSet<&str> = self.ports.iter().filter_map(|port| Some(port.1?.key.id())).collect();
        if !holders.is_empty() {
            ports += &format!(" (waiting for {})", listed(holders.into_iter().map(shown)));
        }
        let addresses: Vec<String> = self.entry.addresses().iter().map(|own| own.ip().to_string()).collect();
        let style = match self.entry.verdict.state {
            State::Live => GOOD,
            State::Dead => BAD,
            State::Unknown => DOUBTFUL,
        };
        [
            cell(shown(id)),
            cell(network),
            cell(self.labels.job.as_deref().unwrap_or_default()),
            cell(self.labels.group.as_deref().unwrap_or_default()),
            cell(addresses.join(",")),
            cell(ports),
            cell(self.created().map(output::age).unwrap_or_default()),
            styled(style, self.entry.verdict.state),
            cell(&self.entry.verdict.reason),
        ]
    }
}
