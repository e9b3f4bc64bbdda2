//! Finding the address by which the other nodes reach this node.

use crate::cluster::plan::routes::Uplink;
use crate::cluster::plan::state::Underlay;
use crate::cluster::record::Endpoint;
use crate::cluster::{Error, Result};
use crate::kernel::{Address, Net};
use crate::model::{Family, Mac, subnet_of};
use std::net::IpAddr;

/// `wanted` is an interface or an address; without it, the default route decides. A member stays
/// with its `former` address, or else with the same family and interface: while DHCP lapses, its peers
/// could not follow it to an IPv6 address or a second uplink.
pub fn choose(net: &Net, wanted: Option<&str>, former: Option<&Underlay>) -> Result<Underlay> {
    let (addresses, former_address) = (net.addresses(None)?, former.map(|former| former.endpoint.address));
    let is_usable = |address: &&Address| !address.is_link_local && !address.ip().is_loopback();
    let usable = || addresses.iter().filter(is_usable);
    let with = |ip: Option<IpAddr>| usable().find(|address| Some(address.ip()) == ip);
    let is_of_family = |ip: IpAddr| former_address.is_none_or(|former| former.is_ipv4() == ip.is_ipv4());
    let first_on = |device: Option<u32>| {
        usable().find(|address| Some(address.device) == device && is_of_family(address.ip()))
    };
    let index_of = |name: &str| net.device(name).map(|device| device.map(|device| device.index));
    let chosen = match wanted.map(|text| (text, text.parse::<IpAddr>())) {
        Some((_, Ok(address))) => with(Some(address)),
        Some((name, Err(_))) => {
            let device = index_of(name)?;
            with(former_address).filter(|address| Some(address.device) == device).or(first_on(device))
        }
        None => {
            let former_device = former.map(|former| index_of(&former.interface)).transpose()?.flatten();
            let [v4, v6] = Family::BOTH.map(|family| net.uplink(family));
            with(former_address).or(first_on(former_device.or(v4?.or(v6?).and_then(|route| route.device))))
        }
    };
    let device = chosen.map(|address| net.device_at(address.device)).transpose()?.flatten();
    let (Some(chosen), Some(device)) = (chosen, device) else {
        return Err(Error::Refused(match (former, wanted) {
            (Some(Underlay { interface, endpoint }), _) if with(former_address).is_none() => format!(
                "this host no longer has the underlay {} on {interface}; bring it back, or give the daemon \
                 --underlay ADDRESS",
                endpoint.address
            ),
            (_, Some(text)) => format!(
                "the underlay {text} is no address or addressed interface of this host; correct --underlay"
            ),
            _ => "no default route shows the underlay; give the daemon --underlay INTERFACE".into(),
        }));
    };
    let link_local = addresses.iter().filter(|address| address.device == device.index).find_map(|address| {
        match address.ip() {
            IpAddr::V6(v6) if v6.segments()[..4] == [0xfe80, 0, 0, 0] && !address.is_duplicate => Some(v6),
            _ => None,
        }
    });
    Ok(Underlay { interface: device.name, endpoint: Endpoint { address: chosen.ip(), link_local } })
}

pub fn is_local(net: &Net, address: IpAddr) -> Result<bool> {
    Ok(net.route_to(address)?.is_some_and(|route| route.is_local))
}

/// The interface that has the address `underlay`, if that interface is up.
pub fn uplink(net: &Net, addresses: &[Address], underlay: IpAddr) -> Result<Option<Uplink>> {
    let Some(holder) = addresses.iter().find(|address| address.ip() == underlay) else { return Ok(None) };
    let Some(device) = net.device_at(holder.device)?.filter(|device| device.is_up) else { return Ok(None) };
    let on_link = addresses.iter().filter(|address| address.ip() == underlay && device.mac != Mac::default());
    Ok(Some(Uplink {
        on_link: on_link.map(|address| subnet_of(address.network)).collect(),
        name: device.name,
        index: device.index,
        mtu: device.mtu,
    }))
}
