//! One connection from an instance.
//!
//! A session queues each request for the server, with a note of the response that it expects
//! (`requests.rs`, `execute.rs`). It reads the responses whenever the client waits for them, and before
//! anything that depends on them, such as a commit (`responses.rs`, `commit.rs`). Results leave only
//! through `deliver` in `delivery.rs`.

mod attach;
mod commit;
mod delivery;
mod execute;
mod freeze;
mod reports;
mod requests;
mod responses;
mod run;
mod state;

pub use run::serve;
