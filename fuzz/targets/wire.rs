//! Fuzzes the decoding of what an instance sends to its PostgreSQL endpoint.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| postgres::fuzz(bytes));
