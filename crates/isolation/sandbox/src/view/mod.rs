//! Plans which of the host's files a sandbox sees. This code runs in the server.
//!
//! Host directories appear through an overlay for each instance, not through a bind mount. An
//! overlay has inodes of its own, so a Unix socket under it accepts no connection, and no other
//! instance sees a lock taken under it. The overlay's top layer also hides names, whatever replaces
//! them later.

mod app_files;
mod base;
mod command;
mod etc;
mod image;
mod image_root;
mod mount_steps;
mod plan;
mod symlinks;
mod tree;
mod writable;

pub use app_files::AppFiles;
pub use base::{BaseView, ViewRequest};
pub use image::ImageViewRequest;
pub use image_root::ImageRoot;
pub(crate) use mount_steps::{LayerEntry, MountAction, MountStep};
pub(crate) use plan::RootSpec;
pub use plan::{KeptDirectory, ViewPlan};
pub use writable::{DirectoryCopies, TemporaryDirectory};
