//! Keys that no reader asks for. A call ignores them, as the protocol demands; `validate` names them.

use super::{Field, Role};

/// A file of nothing but unknown keys still gets a short answer, quickly.
const MAX_WARNINGS: usize = 20;

const LIST: &str = "name cniVersion cniVersions plugins disableCheck disableGC loadOnlyInlinedPlugins";
const PLUGIN: &str = "type name cniVersion capabilities args ipam dns runtimeConfig prevResult";
const CAPABILITIES: &str = "portMappings ipRanges ips mac dns bandwidth aliases";
const LINK: &str = "bridge isGateway isDefaultGateway forceAddress ipMasq ipMasqBackend mtu hairpinMode \
    promiscMode vlan vlanTrunk preserveDefaultVlan macspoofchk enabledad portIsolation \
    disableContainerInterface noMasquerade addressGuard guardAllow egress";
const TRUNK: &str = "id minID maxID";
const DNS: &str = "nameservers domain search options";
const PORTS: &str = "snat masqAll markMasqBit externalSetMarkChain conditionsV4 conditionsV6 backend \
    reservedPorts publishOn onPortInUse";
const FORWARDING: &str = "backend iptablesAdminChainName firewalldZone ingressPolicy";
const POOL: &str = "type name ranges routes dataDir resolvConf clusterPool";
const RANGE: &str = "subnet rangeStart rangeEnd gateway";
const ROUTE: &str = "dst gw mtu advmss priority table scope";

/// The known word that equals `word`, or differs from it by a typo.
pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.trim().to_lowercase();
    let tolerance = if word.len() > 5 { 2 } else { 1 };
    known
        .filter(|key| key.len().abs_diff(word.len()) <= tolerance)
        .map(|key| (strsim::osa_distance(&word, &key.to_lowercase()), key))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, key)| key)
}

/// A value of the wrong type is skipped here, since the code that reads the key reports it.
#[derive(Default)]
struct Warnings(Vec<String>);

impl Warnings {
    fn check(&mut self, object: &Field, known: &[&str]) {
        let known = || known.iter().flat_map(|keys| keys.split(' '));
        let members = object.members().unwrap_or_default().into_iter();
        let unknown = members.filter(|(name, _)| !known().any(|key| key.eq_ignore_ascii_case(name)));
        for (name, field) in unknown.take(MAX_WARNINGS.saturating_sub(self.0.len())) {
            let hint = nearest(name, known()).map(|key| format!("; did you mean {key:?}?"));
            let problem = format!("is unknown here, and ignored{}", hint.unwrap_or_default());
            self.0.push(field.invalid(problem).to_string());
        }
    }

    fn check_member(&mut self, object: &Field, key: &str, known: &[&str]) {
        if let Ok(member) = object.get(key) {
            self.check_all(&member, known);
        }
    }

    /// Checks an object, or every object in lists of any depth.
    fn check_all(&mut self, field: &Field, known: &[&str]) {
        let items = field.each(usize::MAX, |item| {
            self.check_all(item, known);
            Ok(())
        });
        if items.is_err() {
            self.check(field, known);
        }
    }
}

pub fn in_list(root: &Field) -> Vec<String> {
    let mut warnings = Warnings::default();
    warnings.check(root, &[LIST]);
    // The runtime reads these itself, and unlike a plugin it minds their letter case.
    for (name, field) in root.members().unwrap_or_default() {
        if let Some(key) = LIST.split(' ').find(|key| key.eq_ignore_ascii_case(name) && *key != name) {
            warnings.0.push(field.invalid(format!("Nomad finds this key only as {key:?}")).to_string());
        }
    }
    warnings.0
}

/// `has_pool` says that allocnet is the plugin's IPAM.
pub fn in_plugin(plugin: &Field, role: Role, has_pool: bool) -> Vec<String> {
    let (mut warnings, sections) = (Warnings::default(), role.sections());
    // In this role the plugin is somebody else's, and only its `ipam` is ours.
    if role != Role::Ipam {
        let read = [
            (true, PLUGIN),
            (sections.link, LINK),
            (sections.ports, PORTS),
            (sections.forwarding, FORWARDING),
        ];
        let known: Vec<&str> =
            read.into_iter().filter_map(|(is_read, keys)| is_read.then_some(keys)).collect();
        warnings.check(plugin, &known);
        for (key, known) in [("capabilities", CAPABILITIES), ("vlanTrunk", TRUNK), ("dns", DNS)] {
            warnings.check_member(plugin, key, &[known]);
        }
    }
    if let Ok(ipam) = plugin.get("ipam")
        && has_pool
    {
        warnings.check(&ipam, &[POOL, RANGE]);
        warnings.check_member(&ipam, "ranges", &[RANGE]);
        warnings.check_member(&ipam, "routes", &[ROUTE]);
    }
    warnings.0
}
