//! The reverse proxy: HTTP, TLS, WebSockets and plain TCP between clients and instances.
//!
//! The proxy makes no access decisions. It passes each request's credential to the monitor, and
//! forwards the request on the stream that it gets back. The same code can therefore also run in an
//! untrusted process for each connection, which is called a private relay.
//!
//! A connection passes through `gateway` (accept), `serve` (TLS and HTTP), `route` and `exchange`.
//! Those reach the monitor through `monitor_client`, which uses `state` in the server and `remote`
//! in a relay. `private` starts relays, and holds the server's side of `remote`.

#![forbid(unsafe_code)]

mod access_log;
mod address_limit;
mod assets;
mod client;
mod client_socket;
mod connection;
mod cors;
mod diagnostics;
mod exchange;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gateway;
mod http2;
mod inbound;
mod inner_address;
mod limits;
mod listener_kind;
mod monitor_client;
mod open_request;
mod outbound;
mod path;
mod permit;
mod private;
mod redirect;
mod remote;
mod request_body;
mod response_body;
mod route;
mod serve;
mod sign_in;
mod state;
mod strict;
mod tcp;
mod threads;
mod tunnel;
mod upstream;

pub use gateway::Gateway;
pub use private::process::{prepare_relays, relay_main};
pub use request_body::RequestBody;
pub use response_body::{BoxError, PortalBody};
pub use state::PortalService;
