//! The init process (pid 1) of a sandbox.
//!
//! It builds the sandbox and starts the app (`steps`). It then stays to reap processes and to make
//! connections inside the network namespace (`supervise`). When the init process exits, the kernel
//! kills every other process in the sandbox.

mod app;
mod files;
mod inotify;
mod landlock_rules;
mod late_home;
mod limits;
mod listen_call;
mod network;
mod report;
mod rewind;
mod root;
mod steps;
mod supervise;
mod sys;
mod terminal;

pub use files::{FileServer, check_fuse};
pub use inotify::inotify_limits;
pub use landlock_rules::landlock_version;
pub(crate) use root::{NOSUID_NODEV, add_mount_flags};
pub use steps::launcher_main;
