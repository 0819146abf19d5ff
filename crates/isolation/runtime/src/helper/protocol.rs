//! The messages between the server and an instance helper.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::connection::ServiceListeners;

#[derive(Serialize, Deserialize)]
pub(super) enum HelperRequest {
    /// Carries the helper's channel to the instance monitor, followed by the link if the instance
    /// is a unikernel.
    Begin { services: ServiceListeners, tracks_traffic: bool },
    /// Carries a socket, which the helper connects to this port of the guest.
    Connect(u16),
    /// Carries a connection that a sandbox has made to this address.
    InstanceConnection(SocketAddr),
    /// Asks whether the guest has recently reset a connection. A Unix socket cannot pass a reset
    /// on.
    CheckReset,
    /// See [`Traffic::is_quiet`](crate::traffic::Traffic::is_quiet).
    IsQuiet(Duration),
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) enum HelperResponse {
    Done,
    Refused,
    Full,
    Reset,
    /// The link is closed. The helper also sends this without a request.
    Closed,
}
