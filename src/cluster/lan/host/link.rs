//! The interface by which an attachment is on the LAN, and who has an address there.

use crate::cluster::lan::plan::offer::InUse;
use crate::kernel::probe::Prober;
use crate::kernel::{self, Device, Sandbox};
use crate::model::{Key, Mac, Record, check_interface};
use crate::ops::host::address::ownership::Ownership;
use crate::ops::host::link::bridge;
use crate::ops::liveness::observe::Observer;
use crate::ops::{Error, Node, Result};
use crate::store::Stored;
use std::collections::BTreeMap;
use std::net::IpAddr;

pub struct Link<'a> {
    node: &'a Node,
    key: &'a Key,
    scope: &'a str,
    /// The sandbox's own interface, if it has one yet.
    inner: Option<Device>,
    prober: Prober,
}

fn probe_failed(error: kernel::Error) -> Error {
    Error::TryAgain(format!(
        "no LAN address is used without a probe, and allocnet {error}; see that the interface is up and connected"
    ))
}

fn is_stacked(device: &Device) -> bool {
    matches!(&*device.kind, "macvlan" | "ipvlan")
}

/// Deletes the interface that macvlan or ipvlan has just made for a failed ADD. They leave it behind
/// when their IPAM fails, and every retry would then fail on its name.
pub fn remove_unused(sandbox: &Sandbox, key: &Key) -> Result<()> {
    if let Some(inner) = sandbox.net.device(key.ifname())?.filter(|inner| is_stacked(inner) && !inner.is_up)
        && sandbox.net.addresses(Some(&inner))?.is_empty()
    {
        sandbox.net.delete(&inner)?;
    }
    Ok(())
}

/// The host's bridge, or the parent of a macvlan or ipvlan interface.
fn host_interface(node: &Node, scope: &str, inner: Option<&Device>) -> Result<Device> {
    if check_interface(scope).is_ok() {
        let found = node.net.device(scope)?.filter(|found| !bridge::is_own(node, found));
        return found.ok_or_else(|| {
            Error::InTheWay(format!(
                "a LAN pool needs a bridge that the host has on that network, and {scope} is none, so no probe \
                 can be sent; set it up in the host's own network configuration"
            ))
        });
    }
    let stacked = inner.filter(|inner| is_stacked(inner) && inner.peer_namespace.is_some());
    let parent = stacked.and_then(|inner| inner.peer).map(|index| node.net.device_at(index)).transpose()?;
    parent.flatten().ok_or_else(|| {
        Error::InTheWay(
            "the sandbox has no interface on the LAN, so no probe can be sent; use a LAN pool under macvlan or \
             ipvlan on an interface of the host, or on a bridge"
                .into(),
        )
    })
}

impl<'a> Link<'a> {
    /// `scope` is that of the attachment's lease.
    pub fn open(node: &'a Node, key: &'a Key, scope: &'a str, sandbox: Option<&Sandbox>) -> Result<Self> {
        let inner = sandbox.map(|sandbox| sandbox.net.device(key.ifname())).transpose()?.flatten();
        let prober = Prober::open(&host_interface(node, scope, inner.as_ref())?).map_err(probe_failed)?;
        Ok(Self { node, key, scope, inner, prober })
    }

    /// The devices that answer for `addresses`, other than those with one of the `own` MACs.
    pub fn others(&self, addresses: &[IpAddr], own: &[Mac]) -> Result<BTreeMap<IpAddr, Mac>> {
        self.prober.probe(&self.node.net, addresses, own, || ()).map_err(probe_failed)
    }

    /// Those of `addresses` that are in use, on the LAN or on this node, by anything but the attachment.
    pub fn in_use(&self, addresses: &[IpAddr]) -> Result<InUse> {
        let (node, observer) = (self.node, Observer::new(self.node));
        let record = node.store.load(self.key)?.record().filter(|record| node.is_current(record));
        // The address has not left this node, and the attachment's old sandbox may answer for it.
        let is_own = |address: IpAddr| {
            record.as_ref().is_some_and(|record| record.owns(address)) && observer.namespaces().holds(address)
        };
        let asked: Vec<IpAddr> = addresses.iter().copied().filter(|address| !is_own(*address)).collect();
        let answers =
            self.prober.probe(&node.net, &asked, &[], || _ = observer.namespaces()).map_err(probe_failed)?;
        let mut in_use = InUse::new();
        for address in asked {
            // The probe hears neither the host nor its other macvlan and ipvlan interfaces.
            let evidence = match (self.other_lease(&observer, address)?, answers.get(&address)) {
                (Some(record), _) => format!("{} has a lease on it on this node", record.describe()),
                (None, Some(mac)) => format!("the device with MAC {mac} answers for it"),
                (None, None) if observer.namespaces().holds(address) => {
                    "an interface on this node has it".into()
                }
                (None, None) => continue,
            };
            in_use.insert(address, evidence);
        }
        Ok(in_use)
    }

    /// A dead lease does not count, since ADD frees it.
    fn other_lease(&self, observer: &Observer, address: IpAddr) -> Result<Option<Record>> {
        let indexed = Ownership::new(self.node, self.scope, None).indexed(address)?;
        let stored =
            indexed.filter(|key| key != self.key).map(|key| self.node.store.load(&key)).transpose()?;
        Ok(stored.and_then(Stored::record).filter(|record| record.owns(address) && !observer.is_dead(record)))
    }

    /// For macvlan and ipvlan. On a bridge, the veth announces itself.
    pub fn announce(&self, addresses: &[IpAddr]) -> Result<()> {
        let Some(inner) = self.inner.as_ref().filter(|inner| is_stacked(inner)) else { return Ok(()) };
        Ok(addresses.iter().try_for_each(|address| self.prober.announce(inner.mac, *address))?)
    }
}
