#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allocnet::fuzz::nomad_node(bytes));
