//! The messages between nodes. Nodes of two versions talk during an upgrade, so no name here may change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use audit::Actor;
use errors::{Error, Kind};
use identity::Credential;
use policy::{User, UserId};
use scheduler::FailureKind;
use serde::{Deserialize, Serialize};
use telemetry::{InstanceId, RequestId};

use crate::denied::Denied;

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Open(OpenRequest),
    Sync,
    Revoke,
    /// Asks a node to load the cluster's policy. With `anew`, it reloads even if it has that policy.
    Follow {
        anew: bool,
    },
    Instances(Option<i64>),
    Start {
        app: String,
        user: String,
        by: WireActor,
    },
    Stop {
        id: String,
        drain: bool,
        by: WireActor,
    },
    Logs {
        query: LogQuery,
        by: WireActor,
    },
    /// A request to this instance has got a server error.
    ServerError {
        app: String,
        instance: InstanceId,
    },
    OutOfMemory {
        app: String,
        instance: InstanceId,
    },
    /// Asks a node to measure its instances, for at most this long.
    Measure(Duration),
    Restart {
        app: String,
        options: RestartOptions,
    },
    Job(String),
    Forget(i64),
    #[serde(rename = "Beats")]
    Samples,
    Backends,
    Register(Registration, WireActor),
    DrainBackend {
        app: String,
        address: String,
        by: WireActor,
    },
    Drain(Duration),
    Resume,
    Labels(i64),
}

/// A client's request, for the node that has its instance.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenRequest {
    pub credential: Option<Credential>,
    pub app: String,
    pub path: String,
    pub from: IpAddr,
    pub repeatable: bool,
    pub is_page: bool,
    /// The version of the policy under which the forwarding node has admitted the request.
    pub policy: String,
    /// The hash of the key under which it has done so.
    pub key: String,
    /// Nobody owned the key, and the receiving node is asked to.
    pub is_chosen: bool,
    #[serde(default)]
    pub request_id: Option<RequestId>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum OpenResponse {
    /// `is_waiting` says that the connection to the instance was made ahead of time.
    Opened {
        instance: InstanceId,
        is_waiting: bool,
    },
    Denied(Denied),
    /// The node does not own the key, and will not claim it.
    NotHere,
    /// The nodes have admitted the request under different keys, so one of them has yet to hear of a change.
    Differs,
    Later,
}

/// A backend with a lease.
#[derive(Serialize, Deserialize)]
pub(crate) struct Registration {
    pub app: String,
    pub address: String,
    pub level: String,
    pub lease: Duration,
}

/// An actor, as far as the audit log names one.
#[derive(Serialize, Deserialize)]
pub(crate) enum WireActor {
    User(i64, String),
    Operator(String),
    System,
}

#[derive(Serialize, Deserialize)]
pub(super) enum WireError {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    Refused(String),
    Start(FailureKind, String),
    Unavailable(String),
}

impl From<&Actor> for WireActor {
    fn from(actor: &Actor) -> WireActor {
        match actor {
            Actor::User(user) => WireActor::User(user.id.0, user.name.clone()),
            Actor::Operator(account) => WireActor::Operator(account.clone()),
            Actor::System => WireActor::System,
        }
    }
}

impl From<WireActor> for Actor {
    fn from(actor: WireActor) -> Actor {
        match actor {
            WireActor::User(id, name) => Actor::User(User {
                id: UserId(id),
                name,
                level: None,
                roles: BTreeSet::new(),
                disabled: false,
            }),
            WireActor::Operator(account) => Actor::Operator(account),
            WireActor::System => Actor::System,
        }
    }
}

impl From<Error> for WireError {
    fn from(error: Error) -> WireError {
        let text = error.to_string();
        match error.kind() {
            Kind::Invalid => WireError::Invalid(text),
            Kind::NotFound => WireError::NotFound(text),
            Kind::Conflict => WireError::Conflict(text),
            Kind::Forbidden => WireError::Refused(text),
            Kind::Upstream => WireError::Start(FailureKind::Failed, text),
            Kind::Timeout => WireError::Start(FailureKind::TimedOut, text),
            Kind::Unauthenticated | Kind::RateLimited | Kind::Unavailable | Kind::Internal => {
                WireError::Unavailable(text)
            }
        }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Error {
        match error {
            WireError::Invalid(text) => Error::invalid(text),
            WireError::NotFound(text) => Error::not_found(text),
            WireError::Conflict(text) => Error::conflict(text),
            WireError::Refused(text) => Error::forbidden(text),
            WireError::Start(FailureKind::Failed | FailureKind::OutOfMemory, text) => {
                Error::new(Kind::Upstream, text)
            }
            WireError::Start(FailureKind::TimedOut, text) => Error::new(Kind::Timeout, text),
            WireError::Start(FailureKind::Exhausted, text) | WireError::Unavailable(text) => {
                Error::unavailable(text)
            }
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LogQuery {
    /// The name of an app, or else the id of an instance.
    pub source: String,
    /// For each node, the number of the last chunk that the reader has.
    pub after: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RestartOptions {
    /// How long to wait for the old instances to finish their work.
    pub wait: Duration,
    /// Whether those that are busy even then are stopped.
    pub force: bool,
}
