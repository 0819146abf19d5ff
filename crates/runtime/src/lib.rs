//! Sandboxes and tenders as what instances run on: from an app's settings to a stream.

#![forbid(unsafe_code)]

mod host;
mod image;
mod machine;
mod output;
mod prepared;
mod server;
mod stream;
mod template;
mod unikernel;
mod version;
mod warm;

use std::fmt::Display;
use std::io::Write;

pub use host::{Host, SANDBOX_LAUNCHER, TEMPLATE, TENDER_LAUNCHER};
pub use image::{Builtin, Builtins, open_image};
pub use machine::{Knock, Machine};
pub use output::printable;
pub use stream::Stream;
pub use version::{Launch, Version};

/// Writes to the server's log, which holds nothing that an instance has had from a user.
pub fn log(message: impl Display) {
    // A closed log is no reason to stop serving.
    let _ = std::io::stderr().write_all(format!("ppce: {message}\n").as_bytes());
}
