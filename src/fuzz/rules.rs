//! What becomes firewall rules, and what is read from other firewalls.

use crate::cni::Settings;
use crate::model::{GuardKeys, GuardSpec, Policies, Policy, Protocol, Socket};
use crate::plan::doctor::overruled::{Overruled, Port, Scene};
use crate::rules::forwarding::Present;
use crate::rules::guard::values::Step;
use crate::rules::reference::Saved;
use crate::rules::saved_table::{Packet, Table};
use crate::rules::{guard, layout};
use std::net::IpAddr;

/// A network's table in the settings file, and the guard's rules that are made from it.
pub fn egress(bytes: &[u8]) {
    let Ok(settings) = Settings::parse(&[b"[networks.nomad]\n", bytes].concat()) else { return };
    drop(settings.warnings());
    let keys = settings.for_network("nomad").guard;
    let stored = serde_json::to_string(&keys).expect("the keys can be stored");
    assert_eq!(serde_json::from_str::<GuardKeys>(&stored).expect("stored keys open"), keys);
    assert!(keys.egress.iter().flatten().all(|rule| rule.covers(rule)));

    let policy = Policy { spec: GuardSpec { overrides: keys, ..GuardSpec::default() }, ..Policy::default() };
    let policies = Policies { networks: [("nomad".into(), policy.clone())].into(), ..Policies::default() };
    assert_eq!(guard::layout(layout::Table::Inet, &policies).is_some(), policy.spec.limits_egress());
    for table in [layout::Table::Inet, layout::Table::Bridge]
        .iter()
        .filter_map(|table| guard::layout(*table, &policies))
    {
        // The kernel refuses the whole transaction for one name that leads nowhere.
        for step in table.chains.iter().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.steps) {
            match step {
                Step::Jump(name) | Step::Goto(name) => {
                    assert!(table.chains.iter().any(|chain| chain.name == *name))
                }
                Step::In(_, set) | Step::NotIn(_, set) => assert!(table.sets.contains(set)),
                Step::Between(_, low, high) => assert!(low <= high),
                _ => {}
            }
        }
    }
}

/// What is made of `iptables-save` goes to `iptables-restore`, where it may only remove things.
pub fn iptables_save(bytes: &[u8]) {
    let saved = Saved(String::from_utf8_lossy(bytes).into());
    let mut lines: Vec<String> = saved.accepts().into_iter().map(|(_, line)| line).collect();
    for owner in saved.owners().keys() {
        drop(saved.mappings(owner));
        lines.extend(saved.chain_removals(&owner.chains().into()));
    }
    let present = Present::parse(&saved.0);
    lines.extend(present.openings().iter().flat_map(|opening| present.removals(opening)));
    for line in lines {
        assert!(
            ["-D ", "-F CNI-", "-X CNI-"].iter().any(|verb| line.starts_with(verb)) && !line.contains('\n')
        );
    }
}

/// An operator's table, whose jumps may nest deeply or loop, searched for the rules that allocnet overrules.
pub fn saved_table(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let table = Table::parse(&text);
    let endings = table.follow("FORWARD", &Packet::default(), &|_| false).endings;
    assert!(endings.iter().all(|(_, rule)| text.lines().any(|line| line == rule.text)));

    let sandbox = IpAddr::from([10, 0, 0, 2]);
    let socket = Socket { protocol: Protocol::Tcp, host_ip: [0; 4].into(), host_port: 80 };
    let addresses = [("10.0.0.1/24", "nomad"), ("192.0.2.1/24", "eth0")];
    let scene = Scene {
        ports: vec![Port { socket, target: (sandbox, 81).into(), is_own: false }],
        masqueraded: vec![(sandbox, Vec::new())],
        forwarded: [sandbox].into(),
        addresses: addresses.map(|(own, name)| (own.parse().expect("it is a CIDR"), name.into())).into(),
        uplink: Some("eth0".into()),
        replaces_reference: true,
    };
    let mut overruled = Overruled::default();
    overruled.search_nat(&scene, &table);
    overruled.search_filter(&scene, &table);
    assert!(overruled.findings("config.toml").iter().all(|finding| !finding.remedy.is_empty()));
}
