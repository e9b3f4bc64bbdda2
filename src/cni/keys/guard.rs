//! The keys `addressGuard`, `guardAllow` and `egress`, in a network's config or the settings file.

use super::lists::{check_keys, read_list, read_port_list};
use crate::cni::json::{parse_cidr, parse_ip};
use crate::cni::{Field, Result};
use crate::model::{EgressProtocol, EgressRule, GuardKeys, GuardSpec, LinkSpec, Target, subnet_of};
use ipnetwork::IpNetwork;

const MAX_RULES: usize = 256;
/// Each port or range of a rule becomes several nftables rules.
const MAX_PORT_RANGES: usize = 512;

pub fn read(section: &Field) -> Result<GuardKeys> {
    let egress = section.get("egress")?;
    let rules = egress.each(MAX_RULES, read_rule)?;
    let ranges: usize = rules.iter().flat_map(|rule| &rule.ports).map(|ports| ports.0.len()).sum();
    if ranges > MAX_PORT_RANGES {
        return Err(egress.invalid(format!("has {ranges} ports and ranges; the limit is {MAX_PORT_RANGES}")));
    }
    Ok(GuardKeys {
        address_guard: section.get("addressGuard")?.boolean()?,
        allow: read_list(&section.get("guardAllow")?, parse_range)?,
        egress: egress.is_set().then_some(rules),
    })
}

/// The keys of a network whose config is `root`, with those of the settings file.
pub fn read_spec(root: &Field, overrides: &GuardKeys, link: &LinkSpec) -> Result<GuardSpec> {
    let spec = GuardSpec { configured: read(root)?, overrides: overrides.clone() };
    if spec.is_on() && !link.vlan_trunk.is_empty() {
        let problem = "cannot go with addressGuard or egress, since tagged frames cannot be checked";
        return Err(root.get("vlanTrunk")?.invalid(problem));
    }
    Ok(spec)
}

/// A warning for each rule that can never match, because an earlier rule covers all its traffic.
pub fn hidden_rules(section: &Field) -> Result<Vec<String>> {
    let mut earlier: Vec<EgressRule> = Vec::new();
    let warnings = section.get("egress")?.each(MAX_RULES, |item| {
        let rule = read_rule(item)?;
        let warning = earlier.iter().enumerate().find(|(_, first)| first.covers(&rule)).map(|(at, first)| {
            item.invalid(format!(
                "is hidden by egress[{at}] ({first}), and never matches; put it before that rule"
            ))
        });
        earlier.push(rule);
        Ok(warning)
    })?;
    Ok(warnings.iter().flatten().map(ToString::to_string).collect())
}

fn read_rule(item: &Field) -> Result<EgressRule> {
    // A misspelt `ports` would silently widen the rule to every port.
    check_keys(item, &["allow", "deny", "ports", "protocol"])?;
    let (allow, deny) = (item.get("allow")?, item.get("deny")?);
    let target = match (allow.is_set(), deny.is_set()) {
        (true, true) => return Err(item.invalid("has both allow and deny; make two rules of it")),
        (false, false) => return Err(item.invalid("needs allow or deny, with the target as its value")),
        (true, false) => &allow,
        (false, true) => &deny,
    };
    let ports = item.get("ports")?;
    let rule = EgressRule {
        allow: allow.is_set(),
        target: target.required(|target| target.parsed_by(parse_target))?,
        protocol: item.get("protocol")?.parsed_by(parse_protocol)?,
        ports: ports.is_set().then(|| read_port_list(&ports)).transpose()?,
    };
    match &rule.ports {
        Some(list) if list.0.is_empty() => Err(ports.invalid("is empty; leave it out to mean every port")),
        Some(_) if rule.protocol == Some(EgressProtocol::Icmp) => {
            Err(ports.invalid("cannot go with icmp, which has no ports"))
        }
        _ => Ok(rule),
    }
}

fn parse_target(text: &str) -> std::result::Result<Target, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "host" => Ok(Target::Host),
        "network" => Ok(Target::Network),
        "any" => Ok(Target::Any),
        other if other.contains('/') || parse_ip(other).is_ok() => parse_range(text).map(Target::Cidr),
        _ => Err(format!("{text:?} is not an address, a CIDR, host, network or any")),
    }
}

/// A CIDR, or a single address. With host bits a CIDR could mean either, and a guess would open or
/// close too much.
fn parse_range(text: &str) -> std::result::Result<IpNetwork, String> {
    match parse_ip(text).map(IpNetwork::from).or_else(|_| parse_cidr(text))? {
        cidr if cidr == subnet_of(cidr) => Ok(cidr),
        cidr => Err(format!("{text:?} has host bits; write {} or {}", subnet_of(cidr), cidr.ip())),
    }
}

fn parse_protocol(text: &str) -> std::result::Result<EgressProtocol, String> {
    if text.trim().eq_ignore_ascii_case("icmp") {
        return Ok(EgressProtocol::Icmp);
    }
    text.parse().map(EgressProtocol::Transport).map_err(|_| format!("{text:?} is not tcp, udp, sctp or icmp"))
}
