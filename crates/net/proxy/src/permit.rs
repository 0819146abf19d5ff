//! A request's permit, with the same interface in the server process and in a private relay.

use std::sync::{Arc, Weak};

use config::Route;
use dispatcher::{ReuseKey, UpstreamPermit};
use http::HeaderMap;
use telemetry::InstanceId;
use web::forward::set_identity;

use crate::remote::client::{DelegatedPermit, DelegatedStream};

/// The permission for one request to use one instance.
pub(crate) enum RequestPermit {
    Local(UpstreamPermit),
    Remote(DelegatedPermit),
}

/// Identifies what a pooled upstream connection leads to, so that a later request can reuse it.
pub(crate) enum ReuseHandle {
    Local(ReuseKey),
    Remote(Weak<DelegatedStream>),
}

impl RequestPermit {
    /// The app's route as it was when the request was admitted.
    pub fn route(&self) -> &Route {
        match self {
            RequestPermit::Local(permit) => &permit.app().route,
            RequestPermit::Remote(delegated) => &delegated.info.route,
        }
    }

    pub fn instance(&self) -> InstanceId {
        match self {
            RequestPermit::Local(permit) => permit.instance(),
            RequestPermit::Remote(delegated) => delegated.info.instance,
        }
    }

    /// The address of the backend, if the request goes to one.
    pub fn backend(&self) -> Option<&str> {
        match self {
            RequestPermit::Local(permit) => permit.backend(),
            RequestPermit::Remote(delegated) => delegated.info.backend.as_deref(),
        }
    }

    /// Sets the headers that identify the user to the app.
    pub fn set_identity(&self, headers: &mut HeaderMap) -> Result<(), http::Error> {
        match self {
            RequestPermit::Local(permit) => {
                let user = permit.identity().map(|identity| {
                    (&*identity.user.name, identity.user.roles.iter().map(String::as_str))
                });
                set_identity(headers, self.route(), permit.level(), user)
            }
            RequestPermit::Remote(delegated) => {
                let principal = &delegated.info.principal;
                let user = principal
                    .user
                    .as_deref()
                    .map(|name| (name, principal.roles.iter().map(String::as_str)));
                set_identity(headers, self.route(), &principal.level, user)
            }
        }
    }

    /// Returns `None` if the upstream connection must not be pooled.
    pub fn reuse_handle(&self) -> Option<ReuseHandle> {
        match self {
            RequestPermit::Local(permit) => permit.reuse_key().map(ReuseHandle::Local),
            // A pooled stream would keep a single-use instance from ending.
            RequestPermit::Remote(delegated) => (!delegated.info.is_single_use)
                .then(|| ReuseHandle::Remote(Arc::downgrade(&delegated.stream))),
        }
    }

    /// In a private relay, returns the handle that must be held for as long as the stream is open.
    pub fn delegated_stream(&self) -> Option<Arc<DelegatedStream>> {
        if let RequestPermit::Remote(delegated) = self {
            Some(delegated.stream.clone())
        } else {
            None
        }
    }

    pub fn mark_responded(&self) {
        if let RequestPermit::Local(permit) = self {
            permit.mark_responded();
        }
    }

    pub async fn has_crashed(&self) -> bool {
        match self {
            RequestPermit::Local(permit) => permit.has_crashed().await,
            RequestPermit::Remote(delegated) => delegated.stream.has_crashed().await,
        }
    }

    /// Whether a stream that has just ended cleanly must count as reset. On a private relay's
    /// socket the crash of a unikernel looks like a clean end, so the broker is asked.
    pub async fn was_reset(&self) -> bool {
        matches!(self, RequestPermit::Remote(delegated) if delegated.stream.was_reset().await)
    }

    pub async fn until_gone(&self) {
        match self {
            RequestPermit::Local(permit) => permit.until_gone().await,
            RequestPermit::Remote(delegated) => delegated.stream.until_gone().await,
        }
    }
}

impl ReuseHandle {
    pub fn reuse_key(&self) -> Option<&ReuseKey> {
        if let ReuseHandle::Local(key) = self { Some(key) } else { None }
    }
}
