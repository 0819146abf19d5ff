//! Finds out what an instance's SQL statement does, with PostgreSQL's own parser.
//!
//! That parser is written in C, so it runs in a confined process, and a new one for each statement. A
//! statement that took the process over could therefore lie only about itself. Few statements need a
//! process, because results are cached by a statement's shape, which is its text without its values.

#![forbid(unsafe_code)]

mod client;
mod describe;
mod names;
mod shape;

pub use client::{ParseError, Parser, parser_main};
pub use describe::{describe, prepare};
pub use shape::{Piece, split};
