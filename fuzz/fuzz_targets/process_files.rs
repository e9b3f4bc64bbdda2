#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allocnet::fuzz::process_files(bytes));
