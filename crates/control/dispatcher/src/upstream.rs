//! What the proxy asks for with a request, and what it gets.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use config::App;
use identity::Identity;
use monitor::Permit;
use policy::{Admission, InstanceKey, UserId};
use runtime::Stream;
use scheduler::Lease;
use telemetry::InstanceId;
use tokio::time::Instant;

use crate::app_version::AppVersion;
use crate::backends::BackendLease;
use crate::turns::Turn;

/// For this long a stream to another node also carries its client's further requests, which that node's
/// monitor does not see.
const REUSE_WINDOW: Duration = Duration::from_millis(250);

/// What a request asks for.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub app: &'a str,
    /// The path as the app will receive it.
    pub path: &'a str,
    pub from: IpAddr,
    /// Whether the caller can send the request again. Only then may it get [`UpstreamConn::Prepared`].
    pub repeatable: bool,
    /// Whether a person is opening a page. Only then may it get [`crate::Denied::Starting`].
    pub is_page: bool,
    /// See [`monitor::Request::is_permit_reused`].
    pub is_permit_reused: bool,
}

/// The connection on which a request reaches its instance.
pub enum UpstreamConn {
    /// The caller is to use the connection that it has already.
    Reused,
    New(Stream),
    /// A connection that was made ahead of time, whose instance may have died this instant.
    Prepared(Stream),
}

/// A request's permit, together with the instance or backend that serves it.
pub struct UpstreamPermit {
    pub(crate) permit: Permit,
    pub(crate) upstream: Upstream,
    pub(crate) _turn: Option<Turn>,
}

pub(crate) enum Upstream {
    Instance(Lease<AppVersion>),
    Backend(BackendLease),
    /// The instance is not on this node. `forwarded` is None until there is a stream to its node.
    OtherNode {
        admission: Admission,
        forwarded: Option<Arc<Forwarded>>,
    },
}

/// A stream to an instance on another node.
pub(crate) struct Forwarded {
    pub instance: InstanceId,
    pub key: InstanceKey,
    /// When the other node was asked to admit the stream's first request.
    pub asked: Instant,
}

/// Says where a connection leads and for whom, so that it is reused only for the same instance and user.
#[derive(Clone)]
pub struct ReuseKey {
    instance: InstanceId,
    user: Option<UserId>,
    pub(crate) forwarded: Option<Arc<Forwarded>>,
}

impl UpstreamPermit {
    /// None for an anonymous visitor.
    pub fn identity(&self) -> Option<&Identity> {
        self.permit.identity()
    }

    pub fn level(&self) -> &str {
        self.permit.level()
    }

    /// The app as it was configured when the request was admitted.
    pub fn app(&self) -> &App {
        self.permit.app()
    }

    pub fn instance(&self) -> InstanceId {
        match &self.upstream {
            Upstream::Instance(lease) => lease.id(),
            Upstream::Backend(lease) => lease.id(),
            Upstream::OtherNode { forwarded, .. } => {
                forwarded.as_ref().map_or_else(InstanceId::random, |stream| stream.instance)
            }
        }
    }

    /// The address of the backend, if the request goes to one.
    pub fn backend(&self) -> Option<&str> {
        if let Upstream::Backend(lease) = &self.upstream { Some(lease.address()) } else { None }
    }

    /// The key of this request's connection. None if the connection may carry no other request.
    pub fn reuse_key(&self) -> Option<ReuseKey> {
        let forwarded = match &self.upstream {
            Upstream::OtherNode { forwarded, .. } => {
                Some(forwarded.clone().filter(|stream| stream.is_reusable())?)
            }
            _ => None,
        };
        Some(ReuseKey { instance: self.instance(), user: self.user(), forwarded })
    }

    /// Whether this request may go on a connection that an earlier request has used.
    pub fn may_reuse(&self, key: &ReuseKey) -> bool {
        key.user == self.user()
            && match (&self.upstream, &key.forwarded) {
                (Upstream::OtherNode { admission, .. }, Some(stream)) => stream.carries(admission),
                (Upstream::OtherNode { .. }, None) | (_, Some(_)) => false,
                (_, None) => key.instance == self.instance(),
            }
    }

    /// Whether the instance serves no other request.
    pub fn is_single_use(&self) -> bool {
        matches!(self.lease().and_then(|lease| lease.owner()), Some(InstanceKey::Fresh(_)))
    }

    /// Whether the app has died or is dying, other than by exiting with success.
    pub async fn has_crashed(&self) -> bool {
        let Some(lease) = self.lease() else { return false };
        match lease.machine() {
            Some(running) => running.machine.has_crashed().await,
            None => true,
        }
    }

    /// Waits until nothing is left of the instance.
    pub async fn until_gone(&self) {
        match self.lease() {
            Some(lease) => lease.gone().await,
            None => std::future::pending().await,
        }
    }

    /// Notes that the instance has responded, so that a crash from now on counts against its user.
    pub fn mark_responded(&self) {
        if let Some(lease) = self.lease() {
            lease.mark_reached();
        }
    }

    pub(crate) fn user(&self) -> Option<UserId> {
        self.identity().map(|identity| identity.user.id)
    }

    /// None for a backend, and for another node's instance.
    pub(crate) fn lease(&self) -> Option<&Lease<AppVersion>> {
        if let Upstream::Instance(lease) = &self.upstream { Some(lease) } else { None }
    }
}

impl Forwarded {
    fn is_reusable(&self) -> bool {
        !matches!(self.key, InstanceKey::Fresh(_)) && self.asked.elapsed() < REUSE_WINDOW
    }

    /// The other node must see each request that names a person, to raise the label and audit-log it.
    fn carries(&self, admission: &Admission) -> bool {
        let names_nobody = admission.label().tags().all(|tag| tag.person().is_none());
        self.key == *admission.key() && names_nobody && self.is_reusable()
    }
}

#[cfg(test)]
mod tests {
    use policy::{App, Evaluator, NoFacts, Per, Policy, User};

    use super::*;

    fn admit(per: Per, id: i64) -> Admission {
        let user = User {
            id: UserId(id),
            name: String::new(),
            level: None,
            roles: [].into(),
            disabled: false,
        };
        let evaluator = Evaluator { policy: &Policy::default(), facts: &NoFacts };
        evaluator.admit(&App { per, ..App::default() }, Some(&user), None).unwrap()
    }

    #[test]
    fn a_forwarded_stream_is_reused_for_a_moment_under_one_lasting_key() {
        let stream = |admission: &Admission, asked| Forwarded {
            instance: InstanceId::random(),
            key: admission.key().clone(),
            asked,
        };
        let own = admit(Per::User, 1);
        let fresh = admit(Per::Request, 1);
        let old = Instant::now() - REUSE_WINDOW;
        let new = Instant::now() + 100 * REUSE_WINDOW;
        assert!(stream(&own, new).carries(&own) && !stream(&own, old).carries(&own));
        assert!(!stream(&own, new).carries(&admit(Per::User, 2)));
        assert!(!stream(&fresh, new).carries(&fresh));
    }
}
