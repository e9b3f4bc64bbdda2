#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allocnet::fuzz::port_list(bytes));
