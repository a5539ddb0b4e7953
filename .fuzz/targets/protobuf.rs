#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coldlog_fuzz::mirror_checks::protobuf(bytes));
