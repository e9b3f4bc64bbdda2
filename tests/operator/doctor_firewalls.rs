//! doctor's checks of rules. What it says of another firewall is compared with real packets.

use crate::fixtures::*;

#[test]
fn flushed_rules_and_single_elements_are_missed() {
    let (node, network) = nomad_node(Role::DropIn);
    let _web = node.job(&network, "web", 8080);
    for (damage, word) in [
        ("nft delete table inet allocnet", "nftables lacks"),
        (
            "nft list maps inet | awk '$1 == \"map\" {print \"flush map inet allocnet\", $2}' | nft -f -",
            "\"web\"",
        ),
        ("iptables -F ALLOCNET-FORWARD", SUBNET_V4),
    ] {
        node.sh(damage);

        node.doctor().problem("missing-rules", &[word, "allocnet gc"]);

        node.gc();
        node.doctor().silent();
    }
}

#[test]
fn the_reference_plugins_rules_are_dead_once_their_owner_is() {
    let (node, network) = nomad_node(Role::Reference);
    let _web = node.job(&network, "web", 8081);
    let (lost, addresses) = node.lose(node.job(&network, "lost", 8080));
    node.sh(&format!("rm {CLAIMS}/{}", addresses[0]));

    node.doctor().problem("dead-rules", &[&lost.id, "allocnet gc"]);

    node.gc();
    node.doctor().silent();
}

/// Whether a connection out of a sandbox and one to its mapped port pass, and what doctor says.
#[track_caller]
fn assert_agrees(node: &Node, web: &Workload, [out, into]: [bool; 2], firewall: &str) {
    let wait = |passes| if passes { PATIENCE } else { SILENCE };
    let outbound = node.inside(web).try_tcp(OUTSIDE_V4, 80, wait(out));
    let inbound = node.outside().try_tcp(HOST_V4, 8080, wait(into));
    assert_eq!([outbound.is_ok(), inbound.is_ok()], [out, into], "packets under {firewall}");

    let diagnosis = node.doctor();
    let report = diagnosis.0.to_string();
    let said = ["traffic from nomad", "traffic to mapped ports on nomad"].map(|way| report.contains(way));
    assert_eq!(said, [!out, !into], "doctor under {firewall}: {report}");
    assert_eq!(diagnosis.0["healthy"], out && into, "{firewall}: {report}");
}

fn load_site(node: &Node, policy: &str, rules: &str) {
    let table = format!(
        "table inet site\ndelete table inet site\ntable inet site {{
            chain allow {{ iifname \"nomad\" accept; }}
            chain deny {{ counter reject; }}
            chain crossing {{ type filter hook forward priority 0; policy {policy}; {rules}; }}
        }}\n"
    );
    node.write("/run/site.nft", table);
    node.sh("nft -f /run/site.nft");
}

#[test]
fn a_foreign_chain_is_named_exactly_when_it_drops_the_traffic() {
    let (node, network) = nomad_node(Role::Native);
    let (web, _far) = (node.job(&network, "web", 8080), node.outside().serve(80, "far"));
    let remedy = "iifname \"nomad\" accept; oifname \"nomad\" ct status dnat accept";
    for (policy, rules, passes) in [
        ("drop", "counter", [false, false]),
        ("drop", remedy, [true, true]),
        ("drop", "jump allow", [true, false]),
        ("drop", "iifname \"nom*\" oif uplink accept", [true, false]),
        ("drop", "iifname \"docker0\" accept; ip daddr 172.26.64.0/20 accept", [false, true]),
        ("accept", "ct state invalid drop; tcp dport 25 drop; ip saddr 10.0.0.0/8 drop", [true, true]),
        ("accept", "iifname != \"nomad\" goto deny", [true, false]),
        ("accept", "ip6 saddr ::/1 accept; log; jump deny", [false, false]),
    ] {
        load_site(&node, policy, &format!("ct state established,related accept; {rules}"));
        assert_agrees(&node, &web, passes, rules);
    }
    let words = [&["inet site", "crossing"][..], &remedy.split("; ").collect::<Vec<_>>()].concat();
    node.doctor().problem("foreign-drop", &words);
    node.sh("nft 'add table inet site { flags dormant; }'");
    assert_agrees(&node, &web, [true, true], "a dormant table");
}

#[test]
fn a_chain_whose_narrower_rules_may_accept_is_only_a_warning() {
    let (node, network) = nomad_node(Role::Native);
    let _web = node.job(&network, "web", 8080);
    for rules in ["tcp dport 443 accept", "iifname vmap { \"nomad\" : accept }"] {
        load_site(&node, "drop", rules);
        node.doctor().warning("foreign-drop", &["crossing", "unless"]);
    }
}

#[test]
fn iptables_is_followed_past_its_policy_into_the_admin_chain() {
    let (node, network) = nomad_node(Role::DropIn);
    let (web, _far) = (node.job(&network, "web", 8080), node.outside().serve(80, "far"));
    for (change, passes) in [
        ("iptables -P FORWARD DROP", [true, true]),
        ("iptables -A NOMAD-ADMIN -o nomad -m conntrack ! --ctstate ESTABLISHED -j REJECT", [true, false]),
        ("iptables -I FORWARD -m comment --comment lockdown -j DROP", [false, false]),
    ] {
        node.sh(change);
        assert_agrees(&node, &web, passes, change);
    }
    node.doctor().problem("foreign-drop", &["FORWARD", "ip filter", "iptables-save"]);
}
