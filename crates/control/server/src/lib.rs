//! Wires the parts together into a running server. `server.rs` shows which part gets which handle.

#![forbid(unsafe_code)]

mod certified;
pub mod control_socket;
pub mod exec_socket;
mod metrics;
mod schedule;
mod server;
mod sockets;
pub mod storage;

pub use certified::IsolatedRunner;
pub use server::{Hangup, Server, Setup, Signals, lock, signals};
pub use sockets::InheritedSockets;
