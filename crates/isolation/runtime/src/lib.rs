//! Runs instances in sandboxes and tenders, from an app's settings to a connection with the app.
//!
//! A [`Host`] loads an app as a [`Version`], which launches a [`Machine`] for each instance.

#![forbid(unsafe_code)]

mod asset;
mod command;
mod connection;
mod container;
mod environment;
mod error;
pub mod helper;
mod home;
mod host;
mod image;
mod late_home;
mod launch;
mod load;
mod machine;
mod output;
mod prepared;
pub mod random;
mod readiness;
pub mod relay;
mod rewind;
mod server;
mod server_rewind;
mod spec;
mod stream;
mod template;
mod template_slot;
mod tender;
mod traffic;
mod trust;
mod unikernel;
mod version;
mod warm;

pub use asset::{Asset, MAX_ASSET};
pub use connection::{InstanceConnection, ServiceListener};
pub use host::{HELPER_LAUNCHER, Host, SANDBOX_LAUNCHER, TEMPLATE, TENDER_LAUNCHER};
pub use image::{Builtin, Builtins, open_image};
pub use launch::{Launch, TrialStart};
pub use machine::Machine;
pub use output::{Chunk, Output, printable};
pub use prepared::Prepared;
pub use snapshot::Obstacle;
pub use stream::{Duplex, Stream};
pub use version::Version;
pub use warm::is_healthy;
