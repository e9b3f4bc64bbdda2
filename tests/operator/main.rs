//! The operator's commands against the real kernel.

#[path = "../support/mod.rs"]
mod support;

// Most of these serve the kernel's tests alone.
#[allow(dead_code)]
#[path = "../kernel/fixtures.rs"]
mod fixtures;

mod doctor;
mod doctor_firewalls;
mod doctor_host;
mod doctor_leases;
mod doctor_nomad;
mod habits;
mod history;
mod leases;
mod readme;
mod release;
mod scenes;
mod status;
