//! What must be true after every step, by the node's own account and by real packets.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::fixtures::*;
use crate::operation::PORTS;
use crate::workload::Workload;
use crate::world::World;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn addresses_of(lease: &Value) -> Vec<IpAddr> {
    let address = |cidr| ip(text(cidr).split('/').next().unwrap());
    items(&lease["addresses"]).map(address).collect()
}

impl World {
    /// `swept` says that a pass has just run alone.
    pub fn check_invariants(&mut self, swept: bool) {
        let leases = self.node.leases();
        self.no_address_has_two_owners(&leases);
        self.the_living_keep_their_leases(&leases);
        if swept {
            self.the_dead_are_gone(&leases);
        }
        self.live().for_each(|workload| self.answers(workload));
        for port in PORTS {
            match self.has_one_holder(port, &leases) {
                Some(holder) => self.holders.insert(port, holder),
                None => self.holders.remove(&port),
            };
        }
    }

    fn no_address_has_two_owners(&mut self, leases: &[Value]) {
        let mut owners = BTreeMap::new();
        for workload in self.live() {
            for address in &workload.addresses {
                let (id, other) = (workload.id(), owners.insert(*address, workload.id()));
                assert_eq!(other, None, "{address} has a second live owner, {id}");
            }
        }
        // The dead lose their right to an address that the pool needed, or that gc freed in the
        // boot in which it was leased.
        let taken: Vec<IpAddr> = owners.into_keys().collect();
        for dead in self.slots.iter_mut().flatten().filter(|one| !one.is_live()) {
            let listed = leases.iter().any(|lease| lease["id"] == dead.id());
            dead.keeps_addresses &= (listed || dead.from_earlier_boot)
                && !dead.addresses.iter().any(|address| taken.contains(address));
        }
    }

    fn the_living_keep_their_leases(&self, leases: &[Value]) {
        for workload in self.live() {
            let id = workload.id();
            let own: Vec<_> = leases.iter().filter(|lease| lease["id"] == id).collect();
            let is_whole =
                |lease: &&Value| lease["state"] == "live" && addresses_of(lease) == workload.addresses;
            // An earlier life whose record was torn may have left a claim on another address.
            let is_left_over = |lease: &Value| {
                lease["cause"] == "stale_claim"
                    && !addresses_of(lease).iter().any(|address| workload.addresses.contains(address))
            };
            assert!(
                own.iter().all(|lease| lease["state"] != "dead" || is_left_over(lease)),
                "{id} is live, and judged dead: {own:#?}"
            );
            assert!(
                own.iter().any(is_whole) || workload.torn && !own.is_empty(),
                "{id} is live, and has lost its lease: {leases:#?}"
            );
        }
    }

    fn the_dead_are_gone(&self, leases: &[Value]) {
        for lease in leases {
            let is_live = self.live().any(|workload| lease["id"] == workload.id());
            assert!(is_live && lease["state"] != "dead", "a pass left {lease:#}");
        }
    }

    fn answers(&self, workload: &Workload) {
        for &address in &workload.addresses {
            assert_eq!(self.node.host().tcp(address, 80).name, workload.id());
        }
        if !self.flushed && !workload.stripped {
            let answer = self.node.inside(&workload.sandbox).tcp(OUTSIDE_V4, 80);
            assert_eq!(answer.client, HOST_V4, "no masquerade");
        }
    }

    /// Returns the live container that answers on the port, if one has to.
    fn has_one_holder(&self, port: u16, leases: &[Value]) -> Option<String> {
        let holds = |lease: &&Value| {
            let mut ports = items(&lease["ports"]);
            lease["state"] == "live" && ports.any(|one| one["host_port"] == port && one["state"] == "holding")
        };
        let listed: Vec<_> = leases.iter().filter(holds).collect();
        assert!(listed.len() < 2, "port {port} has two holders: {listed:#?}");
        let listed = listed.first().map(|lease| text(&lease["id"]));

        let claimants = self.live().filter(|one| one.plan.port == Some(port));
        let claimants: Vec<_> = claimants.collect();
        let former = self.holders.get(&port).map(String::as_str);
        let running = |one: &&&Workload| Some(one.id()) == former && one.plan.has_task;
        let expected = match claimants.iter().find(running) {
            // Nobody takes a port from a holder that has a process.
            Some(holder) if !holder.stripped => holder.id(),
            // `leases` cannot tell the place of a claimant whose record it could not read.
            _ if claimants.iter().any(|one| one.torn) || self.obscured.contains(&port) => return None,
            _ if listed.is_some() => listed?,
            _ => {
                let excused = claimants.is_empty() || self.haunted.contains(&port);
                assert!(excused, "port {port} has no holder: {leases:#?}");
                return None;
            }
        };
        let families = claimants.first().map_or(1, |one| one.addresses.len());
        let hosts = [HOST_V4, HOST_V6].into_iter().take(families);
        for address in hosts.filter(|_| !self.flushed) {
            let answer = self.node.outside().tcp(address, port);
            assert_eq!(answer.name, expected, "on port {port} of {address}");
        }
        Some(expected.to_owned())
    }
}
