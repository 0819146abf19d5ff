//! The PostgreSQL endpoint in each instance.
//!
//! To the app it looks like the database, and takes any password. Behind it, a session borrows a
//! connection from a pool for each transaction, and binds that to the instance's clearance. It sends only
//! statements that `rows::AllowList` allows, holds each result back until the monitor has audit-logged the
//! people whose rows were used, and lets a transaction commit only once the monitor has allowed its writes.
//! This crate decides none of that itself.

#![forbid(unsafe_code)]

mod budget;
mod client;
mod connector;
mod database;
mod databases;
mod error;
#[cfg(feature = "fuzz")]
mod fuzz;
mod instance;
mod pool;
mod server;
mod session;
mod startup;

pub use databases::Databases;
#[cfg(feature = "fuzz")]
pub use fuzz::fuzz;
pub use instance::InstanceSessions;
pub use session::serve;
