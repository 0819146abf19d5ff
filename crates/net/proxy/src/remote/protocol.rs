//! The messages between a private relay and its broker. They never carry a client's HTTP request, or a
//! response that is a user's own.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use config::Route;
use dispatcher::{AssetKey, CachedAsset, Denied, GatewayConfig, Routes};
use http::HeaderName;
use identity::Credential;
use monitor::Principal;
use serde::{Deserialize, Serialize};
use telemetry::{InstanceId, RequestCounts, RequestId};
use tls::HandshakeInfo;

use crate::diagnostics::Report;
use crate::listener_kind::ListenerKind;

/// Marks a response from the portal after which the client's connection must close.
pub(crate) const CLOSE_AFTER: HeaderName = HeaderName::from_static("x-ppce-last");

/// The first message to a relay. It comes with the client's socket and, for TLS, with a socket to
/// the signer.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelaySetup {
    pub peer: IpAddr,
    pub listener_kind: ListenerKind,
    pub config: Arc<GatewayConfig>,
    pub handshake: Option<HandshakeInfo>,
}

/// A message from a relay, with the id of the request that it is about.
#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub request_id: Option<RequestId>,
    pub request: BrokerRequest,
}

impl Envelope {
    pub fn new(request: BrokerRequest) -> Envelope {
        Envelope { request_id: RequestId::current(), request }
    }
}

/// A request from a relay. Each `u64` is the id of a stream from [`BrokerMessage::Opened`].
#[derive(Serialize, Deserialize)]
pub(crate) enum BrokerRequest {
    /// Looks up the routes of a host.
    Find(String),
    Identify(Credential),
    /// Admits a request, and opens a stream to its instance.
    Open(OpenStream),
    /// Admits a request under `static`, and asks for its response.
    Asset {
        credential: Option<Credential>,
        app: String,
        key: AssetKey,
    },
    /// Gives up a stream and its permit.
    Release(u64),
    HasCrashed(u64),
    IsOutOfMemory(u64),
    WasReset(u64),
    UntilGone(u64),
    /// Asks for a socket on which the portal accepts one HTTP request.
    Portal,
    AcmeProof(String),
    Count(BTreeMap<String, RequestCounts>),
    Report(Report),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OpenStream {
    pub credential: Option<Credential>,
    pub app: String,
    /// Sent only if the app has `about`, since the monitor does not need it otherwise.
    pub path: Option<String>,
    /// A stream that the relay already has, and would like to reuse.
    pub pooled: Option<u64>,
    pub is_page: bool,
}

/// A response or a notification from the broker.
#[derive(Serialize, Deserialize)]
pub(crate) enum BrokerMessage {
    Routes(Arc<GatewayConfig>, Option<Routes>),
    User(i64),
    /// A stream's id and permit. It comes with a socket, unless it is the stream that the relay
    /// offered for reuse.
    Opened(u64, Box<PermitInfo>),
    Asset(Option<Arc<CachedAsset>>),
    Denied(Denied),
    Flag(bool),
    AcmeProof(Option<String>),
    Done,
    /// Notification: the monitor has revoked this stream's permit.
    Aborted(u64),
    /// Notification: the connection is to take no more requests.
    Stop,
    /// Notification: other clients are waiting to connect.
    ClientsWaiting,
}

/// What a relay needs to know of a permit, which itself stays in the server.
#[derive(Serialize, Deserialize)]
pub(crate) struct PermitInfo {
    pub route: Route,
    pub instance: InstanceId,
    pub principal: Principal,
    pub is_single_use: bool,
    pub backend: Option<String>,
}
