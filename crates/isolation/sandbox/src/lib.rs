//! The sandbox for unmodified Linux servers: namespaces, mounts, Landlock and an init process.
//!
//! **The steps that build a sandbox are listed in order in `init/steps.rs`, in `build_and_run`.**
//!
//! | Module | Runs in | Job |
//! |---|---|---|
//! | `view` | the server | Plans which files a sandbox sees. |
//! | `client` | the server | [`Sandbox`], the server's handle to one sandbox. |
//! | `protocol` | both | The messages between the server and the init process. |
//! | `init` | the sandbox, as pid 1 | Builds the sandbox, starts the app and supervises it. |
//! | `usage`, `search` | outside the sandbox | Inspect a running instance through /proc. |

#![allow(unsafe_code)]

mod client;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod home_mount;
mod init;
mod paths;
mod protocol;
mod search;
mod usage;
mod view;

pub use client::{Sandbox, SandboxEvent};
pub use home_mount::{HOME_MOUNT, home_mount_main};
pub use init::{FileServer, check_fuse, inotify_limits, landlock_version, launcher_main};
pub use paths::{CA_BUNDLE, DATA, HOME, JAVA_TRUST_STORE, KEPT, SCRATCH_DIRS};
pub use protocol::{
    AppSpec, Endpoint, FreezeOptions, RewindProgress, Streams, TerminalSize, Usage,
};
pub use search::{Findings, search};
pub use usage::{cpu_time, deleted_bytes, has_open, limit_file_size, memory};
pub use view::{
    AppFiles, BaseView, DirectoryCopies, ImageRoot, ImageViewRequest, KeptDirectory,
    TemporaryDirectory, ViewPlan, ViewRequest,
};
