//! Runs one Solo5 unikernel.
//!
//! The server checks an [`Image`] once. For each instance it has the launcher fork a [`Tender`],
//! which maps the image, confines itself and jumps into it. A [`Link`] is the guest's network.

#![allow(unsafe_code)]

mod boot;
mod image;
mod link;
mod manifest;
mod spt;

pub use boot::{Attachment, Boot, Tender};
pub use image::{Image, ImageError};
pub use link::{Link, Stream};
pub use manifest::{Device, DeviceKind};
pub use spt::launcher_main;
