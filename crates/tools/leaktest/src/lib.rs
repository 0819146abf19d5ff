//! Tests whether one user's data reaches another user through an app.
//!
//! Two made-up users send the same requests. The first plants a random marker, which is then searched for
//! in the second user's responses and in the memory and files of the second user's instances. This is done
//! twice: with the app as configured, and, for comparison, with one instance that both users share.

#![forbid(unsafe_code)]

mod csrf;
mod findings;
mod random;
mod report;
mod rewind;
mod run;
mod session;
mod tables;
mod target;
mod users;

pub use report::Report;
pub use run::run;
