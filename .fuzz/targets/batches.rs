#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coldlog_format::parser_checks::batches(bytes));
