//! The real executable against the real kernel, with real packets.

#[path = "../support/mod.rs"]
mod support;

/// Makes two tests of each function that takes a role.
macro_rules! in_both_roles {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn native() {
                super::$test(crate::support::Role::Native);
            }

            #[test]
            fn drop_in() {
                super::$test(crate::support::Role::DropIn);
            }
        }
    )+};
}

mod adoption;
mod attach;
mod bad_input;
mod binding;
mod bridge_keys;
mod bystanders;
mod check;
mod conntrack;
mod detach;
mod disk;
mod firewall;
mod fixtures;
mod foreign_plugins;
mod gc;
mod gc_verb;
mod harness;
mod ipam;
mod port_ownership;
mod ports;
mod protocol;
mod reclaim;
mod recovery;
mod reference_claims;
mod reserved_ports;
mod scale;
mod stored_state;
mod torn_holder;
mod verdict;
mod vlan;
