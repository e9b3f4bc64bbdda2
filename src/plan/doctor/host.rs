//! Faults of the host's own setup.

use super::Finding;
use crate::model::Family;
use ipnetwork::IpNetwork;
use std::path::Path;

const OLDEST_KERNEL: [u32; 2] = [5, 10];

pub fn old_kernel(release: &str) -> Option<String> {
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    let [major, minor] = OLDEST_KERNEL;
    (numbers.as_slice() < OLDEST_KERNEL.as_slice()).then(|| {
        format!("this is Linux {release}, and allocnet needs {major}.{minor} or later; upgrade the kernel")
    })
}

pub fn missing_modules(modules: &[&str]) -> Option<Finding> {
    let names = modules.join(" ");
    let cause =
        format!("this kernel lacks the feature of the modules {names}, which allocnet's nftables rules need");
    let remedy = format!(
        "run `modprobe -a {names}`; if that fails, install the running kernel's modules, or reboot after a kernel upgrade"
    );
    (!modules.is_empty()).then(|| Finding::problem("modules", cause, remedy))
}

/// `interface` is where forwarding is off: `all`, or a bridge.
pub fn forwarding_off(family: Family, interface: &str) -> Finding {
    // sysctl(8) reads a dot as a separator, and a slash as the dot in a VLAN's name.
    let name = match (family, interface) {
        (Family::V4, "all") => "net.ipv4.ip_forward".into(),
        _ => format!("net.{}.conf.{}.forwarding", family.pick("ipv4", "ipv6"), interface.replace('.', "/")),
    };
    let cause = format!("{name} is 0, so no traffic passes between sandboxes and other hosts");
    let remedy = format!("run `sysctl -w {name}=1`, and look in /etc/sysctl.d for what turned it off");
    Finding::problem(name, cause, remedy)
}

#[derive(Clone, Debug)]
pub struct HostRoute {
    pub dst: IpNetwork,
    pub device: String,
    /// The device has an address in `dst`, so the hosts in `dst` are its neighbours.
    pub is_connected: bool,
}

/// `interface` holds the subnet's gateway.
pub fn overlap(subnet: IpNetwork, interface: &str, route: &HostRoute) -> Option<Finding> {
    let HostRoute { dst, device, is_connected } = route;
    // VPN clients write their default route as two halves.
    let is_default = dst.prefix() <= 1;
    // No sandbox gets a subnet's first address, which in a cluster pool is the host's.
    let is_harmless = is_default || *dst == subnet.network().into();
    if is_harmless || device == interface || !(dst.contains(subnet.ip()) || subnet.contains(dst.ip())) {
        return None;
    }
    let cause = format!(
        "the subnet {subnet} on {interface} overlaps the host's route to {dst} on {device}, \
         so addresses in both reach only one side"
    );
    let remedy =
        "give the network an unused subnet (for Nomad's bridge, bridge_network_subnet), or remove the route";
    // A cluster's or a site's summary route covers each node's subnet on purpose.
    let is_summary = dst.prefix() < subnet.prefix() && !is_connected;
    Some(Finding::problem(subnet, cause, remedy).only_a_warning_if(is_summary))
}

pub fn large_mtu(network: &str, mtu: u32, uplink: u32, settings: &Path) -> Option<Finding> {
    let cause = format!(
        "network {network} has an MTU of {mtu} and the default route one of {uplink}, so large packets may be lost"
    );
    let remedy = format!(
        "set mtu = \"auto\" under [networks.{network:?}] in {}, and replace the network's workloads",
        settings.display()
    );
    (mtu > uplink).then(|| Finding::problem(network, cause, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::doctor::Severity::{Problem, Warning};

    #[test]
    fn only_a_route_that_takes_or_loses_addresses_overlaps() {
        for (dst, device, is_connected, expected) in [
            ("10.1.0.0/24", "br0", true, None),
            ("0.0.0.0/0", "eth0", false, None),
            ("0.0.0.0/1", "tun0", false, None),
            ("10.2.0.0/24", "eth0", true, None),
            ("::/2", "eth0", false, None),
            ("10.0.0.0/8", "eth0", false, Some(Warning)),
            ("10.0.0.0/8", "eth0", true, Some(Problem)),
            ("10.1.0.0/24", "eth0", false, Some(Problem)),
            ("10.1.0.7/32", "eth0", false, Some(Problem)),
        ] {
            let route = HostRoute { dst: dst.parse().unwrap(), device: device.into(), is_connected };
            let found = overlap("10.1.0.0/24".parse().unwrap(), "br0", &route);
            assert_eq!(found.map(|finding| finding.severity), expected, "{route:?}");
        }
    }

    #[test]
    fn kernel_releases_are_compared_as_numbers() {
        for release in ["5.14.0-427.el9.x86_64", "5.10-rc1", "6.1.0-28-amd64", "10.0"] {
            assert_eq!(old_kernel(release), None);
        }
        for release in ["5.4.0-200-generic", "5.9.16", "4.18.0-553.el8"] {
            assert!(old_kernel(release).is_some_and(|warning| warning.contains(release)));
        }
    }
}
