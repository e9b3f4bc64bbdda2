//! Keeping the kernel equal to a pool's saved state: its table, tunnel, neighbours and routes.
//!
//! A convergence ends by writing a stamp, a rule's comment, into the pool's table. With the stamp and a
//! few questions to the kernel, ADD sees that all is in place without reading the view.

use super::{disk, underlay, usage};
use crate::cluster::plan::firewall::{self, STAMP_CHAIN};
use crate::cluster::plan::ranges;
use crate::cluster::plan::routes::{self, Hop, Paths, Uplink};
use crate::cluster::plan::state::{Membership, State};
use crate::cluster::record::{Definition, Transport, digest};
use crate::cluster::{Error, Result};
use crate::kernel::sysctl::Sysctl;
use crate::kernel::{self, Address, Device, Neighbour, PoolRoute};
use crate::model::{Event, EventKind, Family, hex, listed};
use crate::ops::Node;
use crate::ops::host::link::gateway;
use crate::rules::layout::{Rule, Step};
use ipnetwork::IpNetwork;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// What a convergence found.
#[derive(Debug, Default)]
pub struct Converged {
    /// The pool's MTU. Nothing if the node has left, or its underlay is not up on this host.
    pub mtu: Option<u32>,
    /// The membership that `mtu` belongs to. The daemon may have saved a newer one than the caller read.
    pub membership: Option<Membership>,
    /// The kinds of thing that differed from the saved state.
    pub differences: BTreeSet<&'static str>,
}

impl Converged {
    pub fn describe(&self, pool: &str) -> Option<String> {
        (!self.differences.is_empty()).then(|| format!("pool {pool}: its {}", listed(&self.differences)))
    }
}

fn stamp(node: &Node, membership: &Membership, uplink_index: u32, uplink_mtu: u32) -> String {
    hex(&digest(&format!("{} {} {uplink_index} {uplink_mtu}", node.boot, membership.revision))[..8])
}

/// The pool's MTU, if no flush, reboot, lost link or new view has come since the last convergence.
pub fn in_place(node: &Node, membership: &Membership) -> Result<Option<u32>> {
    let (net, definition) = (&node.net, &membership.definition);
    let Some(uplink) = net.device(&membership.underlay.interface)? else { return Ok(None) };
    let rules = node.netfilter()?.rules_of(&firewall::table_name(definition), Some(STAMP_CHAIN))?;
    let mut words = rules.last().into_iter().flat_map(|rule| rule.comment.split(' '));
    let is_in_place = words.next() == Some(&stamp(node, membership, uplink.index, uplink.mtu))
        && words.all(|sample| sample.parse().is_ok_and(|address| net.has_pool_route(address)))
        && underlay::is_local(net, membership.address())?;
    Ok(is_in_place.then(|| routes::mtu(definition, membership.address(), uplink.mtu)))
}

/// Brings the kernel in line with the pool's saved state, or with `dry_run` only compares them.
pub fn converge(node: &Node, pool: &str, dry_run: bool) -> Result<Converged> {
    let folder = node.store.pool_folder(pool);
    let _lock = (!dry_run && folder.state_path().exists()).then(|| folder.lock_state()).transpose()?;
    let Some(state) = disk::load(&node.store, pool)? else { return Ok(Converged::default()) };
    let mut work = Work {
        node,
        definition: &state.membership.definition,
        addresses: node.net.addresses(None)?,
        dry_run,
        found: Converged::default(),
        failure: None,
    };
    match underlay::uplink(&node.net, &work.addresses, state.membership.address())? {
        _ if !state.membership.joined => work.remove_all()?,
        Some(uplink) => work.install(&state, &uplink)?,
        None => work.wait_for_underlay()?,
    }
    work.retire_gateways(&state.membership)?;
    work.failure.map_or(Ok(work.found), |error| Err(error.into()))
}

/// As [`converge`], with an event if anything had to be put back.
pub fn repair(node: &Node, pool: &str) -> Result<Converged> {
    let converged = converge(node, pool, false)?;
    converged.describe(pool).into_iter().for_each(|what| node.log(Event::new(EventKind::Repaired, what)));
    Ok(converged)
}

/// Leaving removes the pool's table last. From then on another pool may use the same subnets.
pub fn has_finished_leaving(node: &Node, membership: &Membership) -> Result<bool> {
    let table = firewall::table_name(&membership.definition);
    Ok(!membership.joined && node.netfilter()?.rules_of(&table, None)?.is_empty())
}

/// What was, or would be, repaired in each pool that the node is in or is leaving, and what failed.
pub fn repair_all(node: &Node, dry_run: bool) -> (Vec<String>, Vec<String>) {
    let (mut repaired, mut errors) = (Vec::new(), Vec::new());
    for pool in node.store.pool_names().map_err(|error| errors.push(error.to_string())).unwrap_or_default() {
        let converge_or_repair = || if dry_run { converge(node, &pool, true) } else { repair(node, &pool) };
        let converged = match disk::membership(&node.store, &pool) {
            Ok(None) => continue,
            Ok(Some(left)) if !left.joined => match has_finished_leaving(node, &left) {
                Ok(true) => continue,
                finished => finished.and_then(|_| converge_or_repair()),
            },
            _ => converge_or_repair(),
        };
        match converged {
            Ok(converged) => repaired.extend(converged.describe(&pool)),
            Err(error) => errors.push(format!("pool {pool}: {error}")),
        }
    }
    (repaired, errors)
}

struct Work<'a> {
    node: &'a Node,
    definition: &'a Definition,
    /// The host's addresses when the work began.
    addresses: Vec<Address>,
    dry_run: bool,
    found: Converged,
    failure: Option<kernel::Error>,
}

impl Work<'_> {
    /// Notes a difference, and says whether to repair it.
    fn differs(&mut self, what: &'static str) -> bool {
        self.found.differences.insert(what);
        !self.dry_run
    }

    /// Keeps the first failure and goes on, so that one peer cannot keep the others unreachable.
    fn repair(&mut self, what: &'static str, change: impl FnOnce() -> kernel::Result<()>) {
        if self.differs(what) {
            let failure = change().err();
            self.failure = self.failure.take().or(failure);
        }
    }

    fn install(&mut self, state: &State, uplink: &Uplink) -> Result<()> {
        let (node, membership) = (self.node, &state.membership);
        let paths = routes::paths(state, uplink);
        let table = firewall::table(state, &uplink.name, &paths.addresses);
        let mtu = routes::mtu(self.definition, membership.address(), uplink.mtu);
        let words = [stamp(node, membership, uplink.index, uplink.mtu)].into_iter().chain(samples(&paths));
        let stamp =
            Rule { chain: STAMP_CHAIN, comment: Vec::from_iter(words).join(" "), steps: vec![Step::Return] };
        // The table goes first, so that the tunnel is never open to non-members.
        let present = node.netfilter()?.rules_of(&table.name, None)?;
        let is_current = present.len() == table.rules.len() + 1
            && present.iter().any(|rule| rule.comment == stamp.comment);
        if !is_current && self.differs("rules") {
            node.netfilter()?.replace_table(&table)?;
        }
        let holder = match self.definition.transport {
            Transport::Direct => node.net.device("lo")?,
            _ => self.tunnel(membership.address(), mtu)?,
        };
        if let Some(holder) = &holder {
            self.add_addresses(holder, &paths.addresses);
            if self.definition.transport != Transport::Direct {
                self.set_neighbours(holder, &paths)?;
            }
            self.set_routes(&paths, uplink.index, holder.index)?;
            // The kernel deletes a route with its source address, so old addresses are removed last.
            self.remove_addresses(holder, &paths.addresses);
        }
        if !is_current && !self.dry_run && self.failure.is_none() {
            node.netfilter()?.append_rule(&table.name, &stamp)?;
        }
        (self.found.mtu, self.found.membership) = (Some(mtu), Some(membership.clone()));
        Ok(())
    }

    /// While the underlay is down, as early in a boot, keeps the pool's packets off the default route.
    fn wait_for_underlay(&mut self) -> Result<()> {
        let (net, present) = (&self.node.net, self.node.net.pool_routes()?);
        let wanted = self.definition.subnets().map(|dst| PoolRoute { dst, via: None, source: None });
        for route in wanted.filter(|route| !present.iter().any(|found| found.dst == route.dst)) {
            self.repair("routes", || net.set_pool_route(&route));
        }
        Ok(())
    }

    fn remove_all(&mut self) -> Result<()> {
        let (net, netfilter) = (&self.node.net, self.node.netfilter()?);
        self.set_routes(&Paths::default(), 0, 0)?;
        self.remove_addresses(&net.existing("lo")?, &[]);
        if let Some(tunnel) =
            net.device(&self.definition.tunnel_name())?.filter(|device| device.kind == "vxlan")
        {
            self.repair("tunnel", || net.delete(&tunnel));
        }
        if self.failure.is_none() {
            let table = firewall::table_name(self.definition);
            self.repair("rules", || netfilter.remove_table(&table));
        }
        Ok(())
    }

    /// Creates or corrects the VXLAN device. Returns `None` only in a dry run.
    fn tunnel(&mut self, underlay: IpAddr, mtu: u32) -> Result<Option<Device>> {
        let (net, definition, name) = (&self.node.net, self.definition, self.definition.tunnel_name());
        // The MAC is a digest of the settings that are fixed at creation, so it shows an outdated device.
        let mac = routes::tunnel_mac(definition, underlay);
        let tunnel = match net.device(&name)? {
            Some(other) if other.kind != "vxlan" => {
                return Err(Error::Refused(format!(
                    "{name} already exists and is no VXLAN device; rename it"
                )));
            }
            Some(tunnel) if tunnel.mac == mac => tunnel,
            _ if !self.differs("tunnel") => return Ok(None),
            outdated => {
                outdated.iter().try_for_each(|outdated| net.delete(outdated))?;
                net.create_vxlan(&name, definition.vni, definition.port, underlay, mac)?;
                net.existing(&name)?
            }
        };
        if (tunnel.mtu != mtu || !tunnel.is_up) && self.differs("tunnel") {
            net.set_mtu(&tunnel, mtu)?;
            net.set_alias(&tunnel, &format!("allocnet pool {}", definition.name))?;
            Sysctl::of(Family::V6, &name, "accept_ra").ensure(false)?;
            Sysctl::of(Family::V6, &name, "accept_dad").ensure(false)?;
            if underlay.is_ipv6() || definition.ipv6_subnet.is_some() {
                Sysctl::of(Family::V6, &name, "disable_ipv6").ensure(false)?;
            }
            net.set_up(&tunnel, true)?;
        }
        Ok(Some(tunnel))
    }

    /// The host's own addresses in the pool that were on `holder` when the work began.
    fn addresses_on(&self, holder: &Device) -> Vec<IpAddr> {
        let is_own = |address: &&Address| routes::is_host_address(self.definition, address.network);
        self.addresses
            .iter()
            .filter(|address| address.device == holder.index)
            .filter(is_own)
            .map(Address::ip)
            .collect()
    }

    fn add_addresses(&mut self, holder: &Device, wanted: &[IpAddr]) {
        let (net, present) = (&self.node.net, self.addresses_on(holder));
        for address in wanted.iter().filter(|address| !present.contains(address)) {
            self.repair("addresses", || net.add_address(holder, (*address).into(), false));
        }
    }

    fn remove_addresses(&mut self, holder: &Device, wanted: &[IpAddr]) {
        let net = &self.node.net;
        for address in self.addresses_on(holder).into_iter().filter(|address| !wanted.contains(address)) {
            self.repair("addresses", || net.remove_address(holder, address.into()));
        }
    }

    fn set_neighbours(&mut self, tunnel: &Device, paths: &Paths) -> Result<()> {
        let net = &self.node.net;
        let entry =
            |is_forwarding, address: &IpAddr, mac| Neighbour { is_forwarding, address: *address, mac };
        let next_hops = paths.neighbours.iter().map(|(address, mac)| entry(false, address, mac.0));
        let wanted: BTreeSet<_> =
            next_hops.chain(paths.remotes.iter().map(|(mac, address)| entry(true, address, *mac))).collect();
        let present = BTreeSet::from_iter(net.neighbours(tunnel)?);
        for outdated in present.difference(&wanted) {
            self.repair("neighbours", || net.remove_neighbour(tunnel, outdated));
        }
        for missing in wanted.difference(&present) {
            self.repair("neighbours", || net.set_neighbour(tunnel, missing));
        }
        Ok(())
    }

    fn set_routes(&mut self, paths: &Paths, uplink: u32, tunnel: u32) -> Result<()> {
        let net = &self.node.net;
        let own = net.pool_routes()?.into_iter().filter(|route| self.definition.overlaps(route.dst));
        let mut present: BTreeMap<IpNetwork, PoolRoute> = own.map(|route| (route.dst, route)).collect();
        for (&dst, hop) in &paths.routes {
            let via = match *hop {
                Hop::Unreachable => None,
                Hop::Direct(gateway) => Some((uplink, gateway)),
                Hop::Tunnel(gateway) => Some((tunnel, gateway)),
            };
            let source = via.and(paths.addresses.iter().copied().find(|own| own.is_ipv4() == dst.is_ipv4()));
            let route = PoolRoute { dst, via, source };
            if present.remove(&dst) != Some(route) {
                self.repair("routes", || net.set_pool_route(&route));
            }
        }
        present.values().for_each(|route| self.repair("routes", || net.remove_pool_route(route)));
        Ok(())
    }

    /// Removes the gateways of blocks that the node no longer has, which would hide the next owner. If
    /// an ADD has already noted the network's new ranges, the last DEL removes the old gateway instead.
    fn retire_gateways(&mut self, membership: &Membership) -> Result<()> {
        let (node, own) = (self.node, membership.blocks());
        for network in usage::networks(&node.store, self.definition)? {
            let is_former = |gateway: &IpNetwork| {
                routes::is_gateway(self.definition, *gateway)
                    && self.definition.block_of(gateway.ip()).is_some_and(|block| !own.contains(&block))
                    && self.addresses.iter().any(|address| address.network == *gateway)
            };
            let mut now = network.clone();
            for set in &mut now.sets {
                set.0.retain(|range| {
                    !ranges::gateway(range.subnet).is_some_and(|gateway| is_former(&gateway))
                });
            }
            if now != network && !self.dry_run {
                gateway::replace_pool(node, &node.store.lock_host()?, &network, &now)?;
            }
        }
        Ok(())
    }
}

/// An address behind one direct and one tunnelled route. The kernel drops routes by interface, so
/// these stand for the rest.
fn samples(paths: &Paths) -> impl Iterator<Item = String> {
    let kinds: [fn(&Hop) -> bool; 2] =
        [|hop| matches!(hop, Hop::Direct(_)), |hop| matches!(hop, Hop::Tunnel(_))];
    let sample = |is_kind: fn(&Hop) -> bool| paths.routes.iter().find(|(_, hop)| is_kind(hop));
    kinds.into_iter().filter_map(sample).map(|(dst, _)| dst.ip().to_string())
}
