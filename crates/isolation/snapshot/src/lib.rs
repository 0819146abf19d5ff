//! Takes a snapshot of a started app, and makes copies from it. docs/reference/cloning.md has the method.
//!
//! 1. [`freeze()`] runs in the init process (pid 1) of the original app's sandbox. It describes the
//!    app as a snapshot, whose types are in `format`.
//! 2. A [`Template`] is a separate process that holds the snapshot's memory. It never runs the
//!    app's code.
//! 3. A [`RestoreTarget`], in the init process of an ordinary new sandbox, asks the template to
//!    fork into that sandbox.
//! 4. `restore` runs in that fork. It rebuilds everything except memory, confines itself, and jumps
//!    into the app. The [`hooks`] then reseed the app's random number generators.
//! 5. With `rewind`, a [`Rewinder`] in that init process returns the copy to the snapshot after each
//!    request.
//!
//! A copy receives only what is in the snapshot, and a snapshot holds no kernel object.

#![allow(unsafe_code)]

mod format;
mod freeze;
pub mod hooks;
mod kernel_support;
mod layout;
mod loaded;
mod memfd;
mod ptrace;
mod restore;
mod restore_target;
mod rewind;
mod sandbox_fds;
pub mod sql_session;
mod stopped_app;
mod task;
mod template;
mod working_set;

pub use format::SnapshotInfo;
pub use freeze::freeze;
pub use freeze::target::FreezeTarget;

pub use kernel_support::check_cloning;
pub use restore_target::{RestoreTarget, RestoredCopy};
pub use rewind::{Obstacle, Rewinder};
pub use stopped_app::StoppedApp;
pub use template::{SnapshotHandle, Template, template_main};
pub use working_set::measure_working_set;
