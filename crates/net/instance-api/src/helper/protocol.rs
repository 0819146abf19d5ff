//! The messages between an instance helper and the server.

use config::DatabaseTarget;
use egress::{ClientTls, RequestSettings};
use monitor::{CollectionAccess, Location, Principal};
use policy::RequestRefusal;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use store::{Expect, Meta, RecordKey};

use crate::address::DataPath;
use crate::callee::CalleeInfo;
use crate::response::ApiError;

/// The longest body that is sent inside a message. A longer body is sent as a file.
pub(super) const MAX_INLINE: usize = 8 << 10;

pub(super) type HelperResult = Result<HelperResponse, ApiError>;

/// How a service with a `url` has failed. The server's log gets no text from a helper.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ServiceFailure {
    Certificate,
    Closed,
    TimedOut,
}

impl ServiceFailure {
    pub fn text(self) -> &'static str {
        match self {
            ServiceFailure::Certificate => "has a certificate that ppce cannot accept",
            ServiceFailure::Closed => "gave no valid response",
            ServiceFailure::TimedOut => "did not respond within its `timeout`",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum HelperRequest {
    Whoami,
    Access(String),
    Read(Location, RecordKey),
    Names {
        target: DataPath,
        after: Option<String>,
        limit: usize,
    },
    /// Asks for a scratch file in which to collect a long body. The file is a resource that must be
    /// released.
    Scratch(Location, RecordKey),
    /// Reserves disk space, up to this size, for the scratch file with this id.
    Reserve(usize, u64),
    /// Writes a record. Without `bytes`, the message comes with the scratch file.
    Put {
        location: Location,
        key: RecordKey,
        content_type: Option<String>,
        expect: Expect,
        bytes: Option<Vec<u8>>,
    },
    Delete(Location, RecordKey, Expect),
    /// Calls another app. The path is sent only after [`HelperResponse::NeedsPath`].
    Call {
        app: String,
        path: Option<String>,
    },
    Connect(String),
    /// Asks for a socket to the PostgreSQL endpoint for these databases.
    Postgres(Vec<DatabaseTarget>),
    /// Asks how to verify the service at the other end of the connection with this id.
    Tls(usize),
    /// Asks for that service's rules and credential. Only a connection that is still allowed gets them.
    Settings(usize),
    Refuse(String, RequestRefusal),
    Report(String, ServiceFailure),
    /// Releases a resource: a call, a connection to a service, or a scratch file. For a call, it
    /// also reports the bytes that were sent and received.
    Release {
        id: usize,
        sent: u64,
        received: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum HelperResponse {
    Done,
    Whoami(Principal, Vec<String>),
    Access(CollectionAccess),
    /// A record. Without the bytes, the message comes with a file.
    Record(Meta, Option<Vec<u8>>),
    Names(Vec<String>),
    Stored(Meta),
    NeedsPath,
    Tls(Option<Arc<ClientTls>>),
    Settings(Arc<RequestSettings>),
    /// The id of a resource. The message comes with a socket to a callee, a socket to a service, or
    /// a scratch file.
    Resource(usize, Option<CalleeInfo>),
}
