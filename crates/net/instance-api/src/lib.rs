//! What an instance reaches from inside its sandbox: the instance API, outside services, and the
//! records behind its file server.
//!
//! Each connection is a task that owns only descriptors and that instance's handle, so it can do
//! nothing that the instance monitor does not allow.

#![forbid(unsafe_code)]

mod address;
mod api;
mod bodies;
mod call;
mod callee;
mod client;
mod files;
mod helper;
mod local;
mod records;
mod response;
mod serve;
mod service;
mod task;

#[cfg(feature = "fuzz")]
pub use helper::process::fuzz;
pub use helper::process::instance_helper_main;
pub use serve::serve;
