//! Admission: a credential, an app and a path go in, and a permit comes out.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use audit::{Entry, Event};
use config::{App, Backend};
use identity::{Credential, Identity};
use parking_lot::Mutex;
use policy::{Admission, Ceiling, InstanceKey, Refusal, Scope, UserId};
use store::Author;
use telemetry::{InstanceId, RequestId};

use crate::abort::AbortHandle;
use crate::administration::Administration;
use crate::authenticated::Authenticated;
use crate::credentials::{ActiveStream, CacheEntry};
use crate::instance::{Admitted, InstanceError, InstanceMonitor, NotDurable, PendingAudit};
use crate::permit::Permit;
use crate::rules::patterns_about;
use crate::state::Monitor;

/// A credential is looked up again if the store changes during the look-up, but at most this often.
const MAX_LOOK_UPS: usize = 100;
/// A token's last use is stored at most once in this many seconds.
const TOKEN_USE_PRECISION: i64 = 60;

/// The proxy's handle on the monitor. It can identify users and admit requests, and nothing else.
#[derive(Clone)]
pub struct RequestGate(Administration);

/// What the monitor needs to know of a request.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub credential: Option<&'a Credential>,
    pub app: &'a str,
    /// The path as the app will receive it.
    pub path: &'a str,
    pub abort: &'a Arc<dyn AbortHandle>,
    /// Whether the client's next requests may reach the instance under the same permit. What the instance
    /// does is then not attributed to this request's id.
    pub is_permit_reused: bool,
}

/// Why the monitor does not admit a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The credential is unknown, revoked or expired.
    BadCredential,
    SignInNeeded,
    NotAllowed,
    /// Apps could disagree on whom the path is about.
    AmbiguousPath,
    NoSuchApp,
    /// The user has added their share of entries to the audit log for today.
    LogShareUsed,
    /// The request needs an entry in the audit log, which cannot be written.
    AuditLogDown,
    StoreDown,
    /// This node lacks its lease, or the cluster's policy.
    NotServing,
    /// The instance lost its right to run just as the request reached it.
    InstanceEnded,
}

/// Finds an instance or a backend for a request. The monitor calls it while no right can change, so it
/// must not block, and must not call the monitor except through [`InstanceMonitor::bind`].
pub trait Dispatch {
    /// What the caller needs in order to reach the instance or backend.
    type Upstream;
    type Error: From<Rejection>;

    /// Counts the request against its sender's rate limit. `key` is None if the policy refuses it.
    fn throttle(
        &mut self,
        app: &App,
        user: Option<UserId>,
        key: Option<&InstanceKey>,
    ) -> Result<(), Self::Error>;

    fn assign(
        &mut self,
        admitted: &Admitted<'_>,
    ) -> Result<(Assignment, Self::Upstream), Self::Error>;

    /// Called, without the lock, before the request waits for the store or for the cluster.
    fn before_wait(&mut self) {}
}

/// Where a request will go. The monitor checks that this fits the admission.
pub enum Assignment {
    Instance(Arc<InstanceMonitor>),
    /// A server that ppce did not start. `is_new_user` says whether this is the user's first request there.
    Backend {
        id: InstanceId,
        backend: Arc<Backend>,
        is_new_user: bool,
    },
    /// Another node, whose own monitor admits the request again.
    OtherNode,
    /// The cache of `static`, which holds only responses from instances that had no user.
    Cache,
}

/// The result of one attempt under the lock.
enum Attempt<U> {
    Admitted(Permit, U),
    Waiting(Wait<U>),
}

/// What a request must wait for, without the lock.
enum Wait<U> {
    /// The request may go on once its audit entries are durable.
    Audit(Box<(Permit, U, Arc<InstanceMonitor>, PendingAudit)>),
    /// The request may go on to its backend once these entries are durable.
    BackendAudit(Box<(Permit, U, Vec<Entry>)>),
    /// The request is refused once these entries are recorded.
    Refusal(Vec<Entry>),
    /// The credential is not in the cache.
    LookUp,
    /// This node is not serving.
    Cluster,
}

impl Administration {
    pub fn request_gate(&self) -> RequestGate {
        RequestGate(self.clone())
    }
}

impl RequestGate {
    /// Decides a request, and has `dispatch` find its instance. Whatever the instance may show the user
    /// is in the audit log when this returns.
    pub async fn admit<D: Dispatch>(
        &self,
        request: Request<'_>,
        dispatch: &mut D,
    ) -> Result<(Permit, D::Upstream), D::Error> {
        loop {
            let wait = match try_admit(&self.0.monitor, request, dispatch)? {
                Attempt::Admitted(permit, upstream) => return Ok((permit, upstream)),
                Attempt::Waiting(wait) => wait,
            };
            if matches!(wait, Wait::LookUp | Wait::Cluster) {
                dispatch.before_wait();
            }
            // Few requests wait, so boxing keeps the future of the others small.
            if let Some(admitted) = Box::pin(self.wait(wait, request.credential)).await? {
                return Ok(admitted);
            }
        }
    }

    /// Returns `None` if the request needs another attempt.
    async fn wait<U>(
        &self,
        wait: Wait<U>,
        credential: Option<&Credential>,
    ) -> Result<Option<(Permit, U)>, Rejection> {
        let monitor = &self.0.monitor;
        match wait {
            Wait::Audit(admitted) => {
                let (permit, upstream, instance, pending) = *admitted;
                instance.wait_durable(pending).await.map_err(|error| match error {
                    NotDurable::Entries(_) => Rejection::AuditLogDown,
                    NotDurable::HomeLabel(_) => Rejection::StoreDown,
                })?;
                Ok(Some((permit, upstream)))
            }
            Wait::BackendAudit(admitted) => {
                let (permit, upstream, entries) = *admitted;
                monitor.storage.record(entries).await.map_err(|_| Rejection::AuditLogDown)?;
                Ok(Some((permit, upstream)))
            }
            Wait::Refusal(entries) => {
                monitor.storage.record_refusal(entries).await;
                Err(Rejection::NotAllowed)
            }
            Wait::LookUp => {
                self.identify(credential.ok_or(Rejection::BadCredential)?).await?;
                Ok(None)
            }
            Wait::Cluster if monitor.placement.until_serving().await => Ok(None),
            Wait::Cluster => Err(Rejection::NotServing),
        }
    }

    /// Finds whom a credential stands for, in the cache or else in the store.
    pub async fn identify(&self, credential: &Credential) -> Result<Authenticated, Rejection> {
        let monitor = &self.0.monitor;
        for _ in 0..MAX_LOOK_UPS {
            let epoch = {
                let cache = &monitor.current.read().credentials;
                if let Some(entry) = cache.get(Some(credential), &*monitor.clock) {
                    return use_entry(monitor, entry, Some(credential))
                        .map(Authenticated)
                        .ok_or(Rejection::BadCredential);
                }
                cache.epoch
            };
            // PostgreSQL may take long to fail, and the regular poll will soon notice when it is back.
            if monitor.placement.node_name().is_some() && monitor.is_store_down.load(Relaxed) {
                break;
            }
            let found = monitor.storage.identify(credential.clone()).await.map_err(|error| {
                tracing::error!("{error}");
                Rejection::StoreDown
            })?;
            let identity = found.filter(|it| !it.has_expired(&*monitor.clock));
            let identity = identity.ok_or(Rejection::BadCredential)?;
            // The user may have been added or changed since the last poll.
            if monitor.current.read().rules.people.user(identity.user.id) != Some(&identity.user) {
                Box::pin(self.0.refresh()).await.map_err(|_| Rejection::StoreDown)?;
                continue;
            }
            let cache = &mut monitor.current.write().credentials;
            if cache.epoch == epoch {
                cache.insert(credential.clone(), identity);
            }
        }
        Err(Rejection::StoreDown)
    }
}

fn try_admit<D: Dispatch>(
    monitor: &Monitor,
    request: Request<'_>,
    dispatch: &mut D,
) -> Result<Attempt<D::Upstream>, D::Error> {
    let current = monitor.current.read();
    let rules = &current.rules;
    if !monitor.placement.is_serving() {
        return Ok(Attempt::Waiting(Wait::Cluster));
    }
    let app = rules.app(request.app).ok_or(Rejection::NoSuchApp)?;
    let Some(cache_entry) = current.credentials.get(request.credential, &*monitor.clock) else {
        return Ok(Attempt::Waiting(Wait::LookUp));
    };
    let identity = use_entry(monitor, cache_entry, request.credential);
    let user = identity.as_ref().map(|identity| &identity.user);
    let subject = rules.subject_of(app, request.path).map_err(|_| Rejection::AmbiguousPath)?;

    let decision = rules.evaluator().admit(&app.policy, user, subject.as_ref());
    // Refusing a visitor costs nothing, and must not slow other users down.
    if decision.is_ok() || user.is_some() {
        dispatch.throttle(
            app,
            user.map(|user| user.id),
            decision.as_ref().ok().map(Admission::key),
        )?;
    }
    // This comes before the refusal, which needs an entry too.
    if user.is_some_and(|user| !monitor.has_log_share(rules, || Author::User(user.id))) {
        return Err(Rejection::LogShareUsed.into());
    }
    let admission = match decision {
        Ok(admission) => admission,
        Err(Refusal::SignInNeeded) => return Err(Rejection::SignInNeeded.into()),
        // A visitor's refusal is not logged, or anybody could fill the log.
        Err(_) if user.is_none() => return Err(Rejection::NotAllowed.into()),
        Err(refusal) => {
            let entry = app_entry(app, Event::Refused, "request").by(user).because(refusal);
            let entries = rules.tagged(entry, &app.policy.label_about(subject.as_ref()));
            return Ok(Attempt::Waiting(Wait::Refusal(entries)));
        }
    };
    if monitor.storage.is_log_backed_up() {
        return Err(Rejection::AuditLogDown.into());
    }

    let admitted = Admitted::new(app, &admission, user, rules.level_of(user));
    let (assignment, upstream) = dispatch.assign(&admitted)?;
    let mut open_request = None;
    let mut pending = None;
    let mut assigned_backend = None;
    let mut backend_entries = Vec::new();
    match assignment {
        Assignment::Instance(instance) => {
            let is_only_request =
                !request.is_permit_reused || matches!(admission.key(), InstanceKey::Fresh(_));
            let id = RequestId::current().filter(|_| is_only_request);
            let (open, audit) =
                instance.receive(rules, &admitted, id).map_err(|error| match error {
                    InstanceError::Refused(_) => Rejection::NotAllowed,
                    _ => Rejection::InstanceEnded,
                })?;
            open_request = Some(open);
            pending = audit.map(|audit| (instance, audit));
        }
        Assignment::Backend { backend, .. } if backend.level != admitted.level() => {
            return Err(Rejection::NotAllowed.into());
        }
        Assignment::Backend { id, backend, is_new_user } => {
            if is_new_user {
                let mut entry = app_entry(app, Event::Use, "first request").by(user);
                entry.instance = Some(id.to_string());
                entry.tags = rules.tag_names(&app.policy.label);
                monitor.storage.note(entry);
            }
            if subject.is_some() {
                let label = admission.label();
                let mut entry =
                    app_entry(app, Event::Read, "request").by(user).on(patterns_about(app, label));
                let scope = user.map_or(Scope::Visitor, Scope::User);
                let own = Ceiling {
                    evaluator: rules.evaluator(),
                    scope,
                    purpose: app.policy.purpose.as_deref(),
                };
                entry.instance = Some(id.to_string());
                entry.emergency = own.needs_emergency(label);
                backend_entries = rules.tagged(entry, label);
            }
            assigned_backend = Some(backend);
        }
        Assignment::OtherNode | Assignment::Cache => {}
    }
    let level = admitted.level().to_owned();
    let slot = cache_entry.lock().streams.insert(ActiveStream {
        app: app.clone(),
        key: admission.into_key(),
        subject,
        identity: identity.clone(),
        level: level.clone(),
        backend: assigned_backend,
        abort: request.abort.clone(),
    });
    let permit = Permit {
        _open_request: open_request,
        identity,
        app: app.clone(),
        level,
        cache_entry: cache_entry.clone(),
        slot,
    };
    Ok(match pending {
        None if backend_entries.is_empty() => Attempt::Admitted(permit, upstream),
        None => Attempt::Waiting(Wait::BackendAudit(Box::new((permit, upstream, backend_entries)))),
        Some((instance, audit)) => {
            Attempt::Waiting(Wait::Audit(Box::new((permit, upstream, instance, audit))))
        }
    })
}

/// Returns the identity in a cache entry, and notes the use of a token.
fn use_entry(
    monitor: &Monitor,
    entry: &Mutex<CacheEntry>,
    credential: Option<&Credential>,
) -> Option<Arc<Identity>> {
    let mut entry = entry.lock();
    if let Some(Credential::Token(digest)) = credential {
        let now = monitor.clock.now();
        if now >= entry.last_noted + TOKEN_USE_PRECISION {
            entry.last_noted = now;
            monitor.token_uses.lock().insert(*digest, now);
        }
    }
    entry.identity.clone()
}

fn app_entry(app: &App, event: Event, action: &str) -> Entry {
    Entry {
        app: Some(app.name.clone()),
        purpose: app.policy.purpose.clone(),
        ..Entry::new(event, action)
    }
}
