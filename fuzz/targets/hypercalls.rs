//! Hypercalls from a virtual machine.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tender::fuzz::hypercalls(bytes));
