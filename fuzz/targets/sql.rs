//! Fuzzes the shapes of SQL statements. ppce judges a statement by its shape, so PostgreSQL's parser must find
//! the same in both.

#![no_main]

use sql_parser::{describe, split};

/// A few thousand nested operators overflow the stack. In ppce, that ends only the confined parser, and the
/// statement is refused.
const MAX_LENGTH: usize = 1024;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if text.len() > MAX_LENGTH {
        return;
    }
    // A message of the protocol ends at a NUL.
    for piece in split(text.split('\0').next().unwrap_or_default()) {
        if let (Ok(judged), Ok(sent)) = (describe(&piece.shape), describe(piece.text))
            && !judged.depends_on_literals
        {
            assert_eq!(judged, sent, "{piece:?}");
        }
    }
});
