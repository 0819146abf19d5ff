//! Runs one Solo5 unikernel.
//!
//! The server checks an [`Image`] once. For each instance it has the launcher fork a [`Tender`],
//! which maps the image and confines itself. The tender then jumps into an spt image, or runs an
//! hvt image in a virtual machine. A [`Link`] is the guest's network.

#![allow(unsafe_code)]

mod attachment;
mod client;
mod error;
mod filter;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod guest;
mod hvt;
mod image;
mod layout;
mod link;
mod manifest;
mod memory;
mod memory_reset;
mod process;
mod protocol;
mod rewind;
mod spt;

pub use attachment::Attachment;
pub use client::{Boot, Tender};
pub use error::ImageError;
pub use image::Image;
pub use layout::Target;
pub use link::{Link, Stream};
pub use manifest::{Device, DeviceKind};
pub use process::launcher_main;
pub use rewind::RewindHandle;
