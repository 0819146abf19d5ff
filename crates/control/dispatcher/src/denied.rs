//! Why a request did not reach an app: what its sender is told, and what the operator is told.

use std::time::Duration;

use monitor::{InstanceMonitor, Rejection};
use scheduler::{ClaimError, FailureKind};
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;
use telemetry::metrics::METRICS;

use crate::refusals;

/// Why a request gets no instance, as far as its sender may know. Cluster nodes send it to each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Denied {
    /// The credential is unknown, revoked or expired.
    BadCredential,
    SignInNeeded,
    NotAllowed,
    /// Apps could disagree on whom the path is about.
    Ambiguous,
    /// The request needs an entry in the audit log, which cannot be written.
    Unrecorded,
    NoSuchApp,
    /// The connection belongs to another user.
    Misdirected,
    /// An access token cannot be verified, because the identity provider does not respond.
    NoProvider,
    /// The user is at a rate limit, or has too many instances.
    UserFull,
    /// Something is at a limit or failing. Another attempt may work after this long.
    Unavailable(Caused<Duration>),
    Start(Caused<FailureKind>),
    /// The instance did not start after the policy had refused it something. The text says what, and why.
    StartRefused(String),
    /// The instance's start is slow and goes on. The browser is to repeat the request.
    Starting,
    /// No backend of the user's level is healthy.
    NoBackend,
    /// The user has added their share of entries to the audit log for today.
    LogShareUsed,
}

/// A value with a cause that is for the operator only. The cause never leaves the process that logs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Caused<T> {
    pub value: T,
    #[serde(skip)]
    cause: Cause,
}

macro_rules! causes {
    ($($(#[$attribute:meta])* $variant:ident: $name:literal, $text:literal;)*) => {
        /// Why a request was refused or failed. Its name is the `reason` in the log and in the metrics.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Cause {
            $($(#[$attribute])* $variant,)*
        }

        impl Cause {
            pub fn name(self) -> &'static str {
                match self {
                    $(Cause::$variant => $name,)*
                }
            }

            fn text(self) -> &'static str {
                match self {
                    $(Cause::$variant => $text,)*
                }
            }
        }
    };
}

causes! {
    BadCredential: "bad_credential", "the credential is unknown, revoked or expired";
    SignInNeeded: "sign_in_needed", "the request has no credential";
    NotAllowed: "not_allowed", "the policy does not allow it";
    AmbiguousPath: "ambiguous_path", "the path could be about more than one person";
    NoSuchApp: "no_such_app", "no app has this host and path";
    ForeignOrigin: "foreign_origin", "the request came from a page of another origin";
    BadRequest: "bad_request", "the request is malformed, or the app's `browser` setting forbids it";
    Misdirected: "misdirected", "the connection has served another user";
    UserLimit: "user_limit", "the user is at `fair_rate` or `max_per_user`";
    AuditShareUsed: "audit_share_used", "the user has filled a daily share of the audit log";
    ClientClosed: "client_closed", "the connection was closed before the app responded";
    Starting: "starting", "the instance is still starting, and the browser will ask again";
    AuditLogDown: "audit_log_down", "the audit log cannot be written";
    StoreDown: "store_down", "the database cannot be read";
    ProviderDown: "identity_provider_down", "the identity provider does not respond";
    AppNotLoaded: "app_not_loaded", "the app could not be loaded; `ppce app list` says why";
    AppFull: "max_instances", "the app is at its `max_instances`";
    BackingOff: "backing_off", "the app keeps failing, so ppce waits before the next start";
    StartQueueTimeout: "start_queue_timeout", "other starts kept it waiting for longer than `start_timeout`";
    StartFailed: "start_failed", "the instance did not start";
    StartRefused: "start_refused", "the instance did not start, after a refusal because of a label";
    OutOfMemory: "out_of_memory", "the instance has exceeded the app's `memory`";
    StartTimeout: "start_timeout", "the instance was not ready within `start_timeout`";
    OutOfResources: "out_of_resources", "the machine is out of processes, descriptors or memory, or the user's home cannot be opened";
    InstanceEnded: "instance_ended", "the instance lost its right to run as the request arrived";
    ConnectFailed: "connect_failed", "the instance or backend takes no connection";
    ConnectTimeout: "connect_timeout", "the instance did not accept the connection in time";
    NoBackend: "no_backend", "no backend of the user's level is healthy";
    UpstreamClosed: "upstream_closed", "the app closed the connection before it responded; it may have crashed";
    RequestBodyFailed: "request_body_failed", "the client did not send the whole request";
    InvalidResponse: "invalid_response", "the app's response is not valid HTTP";
    ResponseHeadTooLarge: "response_head_too_large", "the head of the app's response is too large";
    ForbiddenRedirect: "forbidden_redirect", "the app leads to another site, which its `browser` setting forbids";
    UnexpectedUpgrade: "unexpected_upgrade", "the app switched protocols without being asked to";
    RelayLimit: "relay_limit", "a private relay is at a limit, or out of descriptors";
    Reloaded: "reloaded", "the app was changed as the request arrived";
    Stopping: "stopping", "the app has been removed, or ppce is stopping";
    NotServing: "node_not_serving", "this node lacks its lease or the cluster's policy";
    NoNode: "no_node", "no node has capacity and a high enough ceiling";
    NodeTimeout: "node_timeout", "the node that has the instance does not take the request";
    #[default]
    OtherNode: "other_node", "another node failed; its log has the cause under the same request id";
}

impl Denied {
    /// A 503 that asks the client to try again in a second.
    pub const fn unavailable(cause: Cause) -> Denied {
        Denied::retry_after(Duration::from_secs(1), cause)
    }

    pub(crate) const fn retry_after(wait: Duration, cause: Cause) -> Denied {
        Denied::Unavailable(Caused { value: wait, cause })
    }

    /// The instance cannot be reached. `kind` decides the status.
    pub fn unreachable(kind: FailureKind, cause: Cause) -> Denied {
        Denied::Start(Caused { value: kind, cause })
    }

    pub(crate) fn start_failed(kind: FailureKind) -> Denied {
        Denied::unreachable(kind, Cause::of_start(kind))
    }

    /// Why an instance did not start, as far as its user may know.
    pub(crate) fn of_failed(instance: &InstanceMonitor, kind: FailureKind) -> Denied {
        match refusals::by_label(instance)
            .filter(|_| matches!(kind, FailureKind::Failed | FailureKind::TimedOut))
        {
            Some((what, refusal)) => Denied::StartRefused(format!("{what} was refused: {refusal}")),
            None => Denied::start_failed(kind),
        }
    }

    /// The HTTP status that the sender gets.
    pub fn status(&self) -> u16 {
        match self {
            Denied::Ambiguous => 400,
            Denied::BadCredential | Denied::SignInNeeded => 401,
            Denied::NotAllowed => 403,
            Denied::NoSuchApp => 404,
            Denied::Misdirected => 421,
            Denied::UserFull | Denied::LogShareUsed => 429,
            Denied::Start(Caused {
                value: FailureKind::Failed | FailureKind::OutOfMemory, ..
            })
            | Denied::StartRefused(_) => 502,
            Denied::Start(Caused { value: FailureKind::TimedOut, .. }) => 504,
            Denied::Start(Caused { value: FailureKind::Exhausted, .. })
            | Denied::Unrecorded
            | Denied::NoProvider
            | Denied::Unavailable(_)
            | Denied::Starting
            | Denied::NoBackend => 503,
        }
    }

    pub fn cause(&self) -> Cause {
        match self {
            Denied::BadCredential => Cause::BadCredential,
            Denied::SignInNeeded => Cause::SignInNeeded,
            Denied::NotAllowed => Cause::NotAllowed,
            Denied::Ambiguous => Cause::AmbiguousPath,
            Denied::Unrecorded => Cause::AuditLogDown,
            Denied::NoSuchApp => Cause::NoSuchApp,
            Denied::Misdirected => Cause::Misdirected,
            Denied::NoProvider => Cause::ProviderDown,
            Denied::UserFull => Cause::UserLimit,
            Denied::Unavailable(Caused { cause, .. }) | Denied::Start(Caused { cause, .. }) => {
                *cause
            }
            Denied::Starting => Cause::Starting,
            Denied::StartRefused(_) => Cause::StartRefused,
            Denied::NoBackend => Cause::NoBackend,
            Denied::LogShareUsed => Cause::AuditShareUsed,
        }
    }
}

impl From<Rejection> for Denied {
    fn from(rejection: Rejection) -> Denied {
        match rejection {
            Rejection::BadCredential => Denied::BadCredential,
            Rejection::SignInNeeded => Denied::SignInNeeded,
            Rejection::NotAllowed => Denied::NotAllowed,
            Rejection::AmbiguousPath => Denied::Ambiguous,
            Rejection::NoSuchApp => Denied::NoSuchApp,
            Rejection::LogShareUsed => Denied::LogShareUsed,
            Rejection::AuditLogDown => Denied::Unrecorded,
            Rejection::StoreDown => Denied::unavailable(Cause::StoreDown),
            Rejection::NotServing => Denied::unavailable(Cause::NotServing),
            Rejection::InstanceEnded => Denied::unavailable(Cause::InstanceEnded),
        }
    }
}

impl From<ClaimError> for Denied {
    fn from(error: ClaimError) -> Denied {
        match error {
            ClaimError::AppFull | ClaimError::HomeInUse => Denied::unavailable(Cause::AppFull),
            ClaimError::UserFull => Denied::UserFull,
            ClaimError::BackingOff(wait) => Denied::retry_after(wait, Cause::BackingOff),
            ClaimError::Closed => Denied::unavailable(Cause::Stopping),
        }
    }
}

impl Cause {
    pub(crate) fn of_start(kind: FailureKind) -> Cause {
        match kind {
            FailureKind::Failed => Cause::StartFailed,
            FailureKind::TimedOut => Cause::StartTimeout,
            FailureKind::OutOfMemory => Cause::OutOfMemory,
            FailureKind::Exhausted => Cause::OutOfResources,
        }
    }

    /// Counts a refused or failed request, and logs it. `app` must be empty or a configured app.
    pub(crate) fn report(self, app: &str, status: u16, instance: Option<InstanceId>) {
        METRICS.count_refusal(app, self.name());
        self.log(app, status, instance);
    }

    /// A refusal is logged at the level `debug`, because any client can cause one.
    pub(crate) fn log(self, app: &str, status: u16, instance: Option<InstanceId>) {
        let reason = self.name();
        let text = self.text();
        let instance = instance.map(tracing::field::display);
        if status < 500 && self != Cause::ClientClosed {
            tracing::debug!(app, status, reason, "request refused: {text}");
        } else if tasks::may_log(reason) {
            match self {
                Cause::ClientClosed => {
                    tracing::info!(app, status, reason, "request abandoned: {text}")
                }
                Cause::Starting => {
                    tracing::info!(app, status, reason, instance, "request deferred: {text}")
                }
                _ => tracing::warn!(app, status, reason, instance, "request failed: {text}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_is_not_sent_to_another_node() {
        let sent = serde_json::to_string(&Denied::unavailable(Cause::AppFull)).unwrap();
        assert_eq!(sent, r#"{"Unavailable":{"secs":1,"nanos":0}}"#);
        assert_eq!(serde_json::from_str::<Denied>(&sent).unwrap().cause(), Cause::OtherNode);
        let sent = serde_json::to_string(&Denied::start_failed(FailureKind::TimedOut)).unwrap();
        assert_eq!(sent, r#"{"Start":"TimedOut"}"#);
    }
}
