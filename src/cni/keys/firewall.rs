//! The keys of the firewall plugin.

use crate::cni::{Field, Result};
use crate::model::{FirewallBackend, ForwardSpec, IngressPolicy};

/// The longest chain name that iptables takes.
const MAX_NAME: usize = 28;

pub fn read(root: &Field, always: bool) -> Result<ForwardSpec> {
    let ingress =
        root.get("ingressPolicy")?.parsed_by(|text| match text.trim().to_ascii_lowercase().as_str() {
            "open" => Ok(IngressPolicy::Open),
            "same-bridge" => Ok(IngressPolicy::SameBridge),
            "isolated" => Ok(IngressPolicy::Isolated),
            _ => Err(format!("{text:?} is not open, same-bridge or isolated")),
        })?;
    let admin_chain = root.get("iptablesAdminChainName")?.parsed_by(|name| match name {
        "ACCEPT" | "DROP" | "REJECT" | "RETURN" | "QUEUE" | "LOG" | "INPUT" | "FORWARD" | "OUTPUT"
        | "ALLOCNET-FORWARD" => Err(format!("{name} is taken; name a chain of your own")),
        _ => plain_name(name),
    })?;
    let zone = root.get("firewalldZone")?.parsed_by(plain_name)?.map(String::from);
    let backend = match root.get("backend")?.text()? {
        Some("firewalld") => FirewallBackend::Firewalld,
        Some("iptables") if zone.is_none() => FirewallBackend::Iptables,
        _ => FirewallBackend::Auto,
    };
    Ok(ForwardSpec {
        admin_chain: admin_chain.unwrap_or("CNI-ADMIN").into(),
        firewalld_zone: zone.unwrap_or("trusted".into()),
        ingress: ingress.unwrap_or_default(),
        always: always && backend != FirewallBackend::Firewalld,
        backend,
    })
}

/// These names go to iptables and firewall-cmd, which must read each as one word and not as an option.
fn plain_name(name: &str) -> std::result::Result<&str, String> {
    let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b));
    if plain && name.len() <= MAX_NAME && !name.starts_with('-') {
        return Ok(name);
    }
    Err(format!("{name:?} must be at most {MAX_NAME} letters, digits, '_', '.' and '-'"))
}
