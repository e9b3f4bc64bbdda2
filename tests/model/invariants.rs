//! What must be true after every step, by real packets and the kernel's state.
//!
//! allocnet is never asked, and no record is read. Files count only as leaks, and claims because
//! the reference host-local goes by them.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use crate::evidence::Claim;
use crate::fixtures::*;
use crate::setup::{PORTS, Pool};
use crate::workload::Workload;
use crate::world::World;

impl World {
    /// `swept` says that a pass has just run alone.
    pub fn check_invariants(&mut self, swept: bool) {
        self.no_address_has_two_owners();
        let holders: Vec<_> = self.host.node.stay(|| {
            self.live().for_each(|workload| self.answers(workload));
            self.the_living_keep_their_claims();
            if swept {
                self.the_dead_are_gone();
            }
            let ports = PORTS[..self.setup.ports].iter();
            let ports = ports.filter(|_| !self.host.flushed && !self.host.renumbered);
            ports.filter_map(|port| Some((*port, self.the_first_in_the_queue_answers(*port)?))).collect()
        });
        for (port, holder) in holders {
            let claimants = self.claimants(port);
            self.queues.get_mut(&port).unwrap().put_ahead(holder, claimants);
        }
    }

    fn no_address_has_two_owners(&mut self) {
        let mut owners = BTreeMap::new();
        for workload in self.live() {
            for address in &workload.addresses {
                let (id, other) =
                    (workload.id(), owners.insert((workload.plan.pool(), *address), workload.id()));
                assert_eq!(other, None, "{address} has a second live owner, {id}");
            }
        }
        let taken: Vec<_> = owners.into_keys().collect();
        // The dead lose their right to an address that somebody else was given.
        for dead in self.slots.iter_mut().flatten().filter(|one| !one.is_live()) {
            dead.keeps_addresses &= !taken.iter().any(|(_, address)| dead.addresses.contains(address));
        }
        self.handed_out.extend(taken);
    }

    fn answers(&self, workload: &Workload) {
        let node = &self.host.node;
        let way_out = || node.inside(&workload.sandbox).tcp(OUTSIDE_V4, 80).client;
        let neighbour = match workload.plan.pool() {
            Pool::Macvlan => {
                assert_eq!(way_out(), workload.addresses[0]);
                node.outside()
            }
            Pool::Bridge => {
                if !self.host.flushed && !workload.evidence.lacks_rules {
                    assert_eq!(way_out(), HOST_V4, "{} has no masquerade", workload.id());
                }
                node.host()
            }
        };
        for &address in &workload.addresses {
            assert_eq!(neighbour.tcp(address, 80).name, workload.id());
        }
    }

    fn the_living_keep_their_claims(&self) {
        let claimed = self.live().filter(|one| one.evidence.claim != Claim::Wiped);
        let paths: Vec<_> = claimed.flat_map(Workload::claim_paths).collect();
        let missing = self.host.node.enter(|| paths.iter().find(|path| !std::fs::exists(path).unwrap()));
        assert_eq!(missing, None, "a live address has lost its claim");
    }

    /// Returns who answered, if anybody had to.
    fn the_first_in_the_queue_answers(&self, port: u16) -> Option<u32> {
        let (claimants, queue) = (self.claimants(port), &self.queues[&port]);
        let (outside, addresses) = (self.host.node.outside(), self.host.published_addresses(&self.setup));
        if claimants.is_empty() && queue.is_clear() {
            let answer = outside.try_tcp(addresses[0], port, PATIENCE).map_err(|error| error.kind());
            assert_eq!(answer, Err(ErrorKind::ConnectionRefused), "port {port} is nobody's");
        }
        let awaits_repair = self.live().any(|one| one.plan.port == Some(port) && one.evidence.lacks_rules);
        if claimants.is_empty() || awaits_repair || queue.may_be_held_by_the_dead(&claimants) {
            return None;
        }
        let front = queue.front(&claimants);
        let front: Vec<_> = self.live().filter(|one| front.contains(&one.plan.number)).collect();
        let names: Vec<_> = addresses.iter().map(|address| outside.tcp(*address, port).name).collect();
        let Some(holder) = front.iter().find(|one| names.iter().all(|name| name == one.id())) else {
            let due: Vec<_> = front.iter().map(|one| one.id()).collect();
            panic!("on port {port} of {addresses:?} answer {names:?}, and one of {due:?} should");
        };
        Some(holder.plan.number)
    }

    fn the_dead_are_gone(&self) {
        let (node, rules) = (&self.host.node, self.host.node.rules());
        for (_, address) in &self.handed_out {
            let is_live = self.live().any(|one| one.addresses.contains(address));
            assert!(is_live || !mentions(&rules, *address), "a pass left {address} in\n{rules}");
        }
        let claims = [Pool::Bridge, Pool::Macvlan].into_iter().flat_map(|pool| self.host.claim_paths(pool));
        let records = node.list(RECORDS).into_iter().map(|name| format!("{RECORDS}/{name}"));
        for path in claims.chain(records) {
            let is_live =
                self.live().any(|one| one.record_path() == path || one.claim_paths().contains(&path));
            assert!(is_live, "a pass left {path}");
        }
    }
}
