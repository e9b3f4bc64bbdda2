//! Cluster pools, with a real Nomad server. `make e2e-cluster` also runs the tests that are marked as long.

mod site;
mod workload;

mod bad_input;
mod claims;
mod clients;
mod egress;
mod failed_reads;
mod faults;
mod firewalls;
mod lan;
mod operator;
mod rollback;
mod stored_state;
mod switching;
mod traffic;
