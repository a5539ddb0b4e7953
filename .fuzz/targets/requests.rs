#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coldlog_fuzz::replay_checks::requests(bytes));
