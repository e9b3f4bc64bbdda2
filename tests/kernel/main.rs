//! The real executable against the real kernel, with real packets.

#[path = "../support/mod.rs"]
mod support;

mod harness;
