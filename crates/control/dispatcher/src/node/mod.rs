//! The dispatcher as one node of a cluster. On a single machine, everything here finds that all is local.

mod drain;
mod forward;
mod host;
mod hosting;
mod locate;
mod membership;
mod protocol;
mod rpc_client;
mod rpc_server;
mod shared_policy;

pub use drain::{Drained, NodeInfo, NodeState};
pub(crate) use hosting::Hosting;
pub(crate) use locate::{Choice, Locality, Located};
pub use membership::placement;
pub(crate) use protocol::{Call, Registration};
pub use protocol::{LogQuery, RestartOptions};
