//! Runs the instance API in an instance helper: a separate process that is trusted no more than its
//! instance. The helper parses HTTP, and sends each operation to the instance monitor in the
//! server.

pub(crate) mod client;
pub(crate) mod process;
pub(crate) mod protocol;
pub(crate) mod server;
