//! The file server that shows one instance its records under /data.
//!
//! It runs inside the instance's sandbox, and makes no access decisions. It turns the kernel's FUSE
//! requests into [`protocol`] requests, which the monitor checks as it does those of the instance
//! API.
//!
//! It implements the FUSE protocol itself, because no library can take over a mount from a server
//! that has died. To allow that, the current request and the node table are kept in shared memory
//! that outlives the process.

#![forbid(unsafe_code)]

mod contents;
mod device;
mod draft;
mod lock_waiters;
mod monitor;
mod nodes;
mod open_file;
mod ops;
pub mod protocol;
mod server;
mod spin;
mod sqlite;
mod state;
mod wire;

pub const SERVER: sandbox::FileServer = sandbox::FileServer {
    memory: server::MEMORY,
    handshake: server::handshake,
    serve: server::serve,
    is_unused: server::is_unused,
    is_writing: server::is_writing,
    forget: server::forget,
};
