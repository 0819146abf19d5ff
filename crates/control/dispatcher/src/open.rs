//! Takes a request through admission to a connection with its instance, with the waits that this may need.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use config::App;
use identity::Credential;
use monitor::{AbortHandle, Admitted, Assignment, Dispatch, Rejection, Request};
use policy::{Admission, InstanceKey, UserId};
use scheduler::{ClaimError, FailureKind, Lease, Pool, Reason};
use telemetry::InstanceId;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::app_version::{AppVersion, CONNECT_TIMEOUT};
use crate::denied::{Cause, Denied};
use crate::dispatcher::Dispatcher;
use crate::fair_rate;
use crate::held_output::hold;
use crate::node::Locality;
use crate::pending_starts::{PROGRESS_DELAY, Resumed};
use crate::snapshot::UpstreamSource;
use crate::start_queue::{Joined, MAX_SLOT_TIME, StartSlot};
use crate::turns;
use crate::upstream::{ReuseKey, Target, Upstream, UpstreamConn, UpstreamPermit};

/// How long a request at a limit waits for instances that are ending to free their capacity.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(1);
/// The number of dead instances that one request may find before it is refused.
const MAX_DEAD: usize = 64;

/// One request on its way, which may be admitted several times.
pub(crate) struct Opening<'a> {
    dispatcher: &'a Dispatcher,
    pub credential: Option<&'a Credential>,
    pub target: Target<'a>,
    abort: &'a Arc<dyn AbortHandle>,
    /// A request counts against the fair rate once on each node, however often it is admitted.
    is_counted: bool,
    /// The request's turn to start an instance, once it has come.
    slot: Option<StartSlot>,
    /// Its turn among its user's requests, at a server with `rewind`.
    turn: Option<StartSlot>,
    /// The last instance that the request waited for, which the log names if the request fails.
    pub instance: Option<InstanceId>,
}

/// What this node alone can do for a request.
pub(crate) enum Opened {
    Ready(UpstreamPermit, UpstreamConn),
    /// The node that owns the request's key has yet to be found.
    Elsewhere(UpstreamPermit),
}

pub(crate) struct Assigned {
    upstream: Upstream,
    /// Set for a page that may be told of a slow start.
    may_show_progress: Option<Admission>,
    /// Held while an instance starts for this request alone.
    slot: Option<StartSlot>,
}

/// Why an admitted request has no connection. Nothing has been sent.
enum NotConnected {
    Denied(Denied),
    /// A spare or a backend is dead. This request is not the cause, so it tries another.
    Dead(Cause),
    /// The user's own instance is dead or has stopped listening. The request gets one more try.
    OwnInstanceDead,
}

/// Why an attempt at admission has ended without an instance.
pub(crate) enum Obstacle {
    Denied(Denied),
    /// The sender is rate-limited until this instant.
    RateLimited(Instant),
    /// The request waits in a queue, for at most this long.
    Queued(Queue, oneshot::Receiver<StartSlot>, Duration),
    /// The pool is at a limit, and the request is denied like this if that lasts.
    Full(Arc<Pool<AppVersion>>, Denied),
}

#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Turns,
    Starts,
}

impl From<Denied> for Obstacle {
    fn from(denied: Denied) -> Obstacle {
        Obstacle::Denied(denied)
    }
}

impl From<Rejection> for Obstacle {
    fn from(rejection: Rejection) -> Obstacle {
        Obstacle::Denied(rejection.into())
    }
}

impl<'a> Opening<'a> {
    pub fn new(
        dispatcher: &'a Dispatcher,
        credential: Option<&'a Credential>,
        target: Target<'a>,
        abort: &'a Arc<dyn AbortHandle>,
    ) -> Opening<'a> {
        Opening {
            dispatcher,
            credential,
            target,
            abort,
            is_counted: false,
            slot: None,
            turn: None,
            instance: None,
        }
    }

    /// Admits the request and connects to its instance, unless `reusable` finds a connection of the
    /// caller's for which [`UpstreamPermit::may_reuse`] holds.
    pub async fn open_here(
        &mut self,
        mut reusable: impl FnMut(&UpstreamPermit) -> Option<ReuseKey>,
    ) -> Result<Opened, Denied> {
        let mut has_retried = false;
        let mut cause = Cause::ConnectFailed;
        for _ in 0..MAX_DEAD {
            let connecting = {
                let (permit, Assigned { upstream, may_show_progress, slot }) = self.admit().await?;
                let mut permit = UpstreamPermit { permit, upstream, _turn: None };
                if let Some(key) = reusable(&permit) {
                    if let Upstream::OtherNode { forwarded, .. } = &mut permit.upstream {
                        *forwarded = key.forwarded;
                    }
                    return Ok(Opened::Ready(permit, UpstreamConn::Reused));
                }
                // Boxing keeps the future of a request that reuses a connection small.
                Box::pin(self.connect(permit, may_show_progress, slot))
            };
            match connecting.await {
                Ok(mut opened) => {
                    if let Opened::Ready(permit, _) = &mut opened {
                        permit._turn = self.turn.take().map(turns::begin);
                    }
                    return Ok(opened);
                }
                Err(NotConnected::Denied(denied)) => return Err(denied),
                Err(NotConnected::Dead(its_cause)) => cause = its_cause,
                Err(NotConnected::OwnInstanceDead) => {
                    cause = Cause::ConnectFailed;
                    if std::mem::replace(&mut has_retried, true) {
                        break;
                    }
                }
            }
        }
        Err(Denied::unreachable(FailureKind::Failed, cause))
    }

    /// Waits until the permit's instance is ready, and connects to it.
    async fn connect(
        &mut self,
        permit: UpstreamPermit,
        may_show_progress: Option<Admission>,
        slot: Option<StartSlot>,
    ) -> Result<Opened, NotConnected> {
        let lease = match &permit.upstream {
            Upstream::Instance(lease) => lease,
            Upstream::OtherNode { .. } => return Ok(Opened::Elsewhere(permit)),
            Upstream::Backend(backend) => {
                let stream =
                    backend.connect().await.ok_or(NotConnected::Dead(Cause::ConnectFailed))?;
                return Ok(Opened::Ready(permit, UpstreamConn::New(stream)));
            }
        };
        self.instance = Some(lease.id());
        let began = Instant::now();
        if let Some(_slot) = slot {
            let _ = timeout(MAX_SLOT_TIME, lease.ready()).await;
        }
        if let Some(admission) = may_show_progress
            && timeout_at(began + PROGRESS_DELAY, lease.ready()).await.is_err()
        {
            self.dispatcher.pending_starts.park(
                self.target.app,
                permit.user(),
                admission,
                lease.clone(),
            );
            return Err(NotConnected::Denied(Denied::Starting));
        }
        let machine = match lease.ready().await {
            Ok(running) => &running.machine,
            Err(failure) if failure.kind == FailureKind::Failed && lease.is_untried() => {
                return Err(NotConnected::Dead(Cause::StartFailed));
            }
            Err(failure) => {
                return Err(NotConnected::Denied(Denied::of_failed(
                    &lease.context().monitor,
                    failure.kind,
                )));
            }
        };
        if self.target.repeatable
            && let Some(stream) = machine.take_preopened()
        {
            let stream = hold(&lease.context().monitor, stream);
            return Ok(Opened::Ready(permit, UpstreamConn::Prepared(stream)));
        }
        Err(match timeout(CONNECT_TIMEOUT, machine.connect()).await {
            Ok(Ok(stream)) => {
                lease.mark_reached();
                let stream = hold(&lease.context().monitor, stream);
                return Ok(Opened::Ready(permit, UpstreamConn::New(stream)));
            }
            Ok(Err(error)) if is_gone(&error) => {
                lease.stop(Reason::Unreachable, permit.app().lifetimes.stop_timeout, None);
                if lease.is_untried() {
                    NotConnected::Dead(Cause::ConnectFailed)
                } else {
                    NotConnected::OwnInstanceDead
                }
            }
            Ok(Err(error)) => {
                if tasks::may_log("instance_connect") {
                    tracing::warn!(instance = %lease.id(), "cannot connect to an instance: {error}");
                }
                NotConnected::Denied(Denied::start_failed(FailureKind::Exhausted))
            }
            Err(_) => NotConnected::Denied(Denied::unreachable(
                FailureKind::TimedOut,
                Cause::ConnectTimeout,
            )),
        })
    }

    /// Asks the monitor again after each wait, because rights may have changed meanwhile.
    async fn admit(&mut self) -> Result<(monitor::Permit, Assigned), Denied> {
        let Opening { dispatcher, credential, target, abort, .. } = *self;
        let request = Request {
            credential,
            app: target.app,
            path: target.path,
            abort,
            is_permit_reused: target.is_permit_reused,
        };
        let mut capacity_deadline = None;
        let mut has_asked_provider = false;
        loop {
            let obstacle = match dispatcher.gate.admit(request, self).await {
                Ok(admitted) => return Ok(admitted),
                Err(obstacle) => obstacle,
            };
            // No request may keep other users from starting instances while it waits for something else.
            self.slot = None;
            // The rare futures are boxed, to keep this one small.
            match (obstacle, credential) {
                (Obstacle::Denied(Denied::BadCredential), Some(Credential::Access(token)))
                    if !has_asked_provider =>
                {
                    has_asked_provider = true;
                    Box::pin(dispatcher.accept_access_token(token)).await?;
                }
                (Obstacle::Denied(denied), _) => return Err(denied),
                (Obstacle::RateLimited(until), _) => Box::pin(sleep_until(until)).await,
                (Obstacle::Queued(queue, slot, limit), _) => {
                    let slot = Box::pin(timeout(limit, slot)).await.ok().and_then(Result::ok);
                    let slot = slot.ok_or(Denied::unavailable(Cause::StartQueueTimeout))?;
                    *self.place_in(queue) = Some(slot);
                }
                (Obstacle::Full(pool, denied), _) => {
                    if capacity_deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                        return Err(denied);
                    }
                    let deadline =
                        *capacity_deadline.get_or_insert_with(|| Instant::now() + CAPACITY_TIMEOUT);
                    // An instance may have gone just now, so there is always one more attempt.
                    if timeout_at(deadline, pool.wait_for_capacity()).await != Ok(true) {
                        capacity_deadline = Some(Instant::now());
                    }
                }
            }
        }
    }

    fn place_in(&mut self, queue: Queue) -> &mut Option<StartSlot> {
        match queue {
            Queue::Turns => &mut self.turn,
            Queue::Starts => &mut self.slot,
        }
    }

    /// Succeeds if the request has a slot of this queue, or gets one at once.
    fn pass(
        &mut self,
        queue: Queue,
        app: &App,
        join: impl FnOnce() -> Joined,
    ) -> Result<(), Obstacle> {
        let place = self.place_in(queue);
        if place.is_none() {
            *place = Some(match join() {
                Joined::Now(slot) => slot,
                Joined::Later(slot) => {
                    return Err(Obstacle::Queued(queue, slot, app.lifetimes.start_timeout));
                }
                Joined::TooMany => return Err(Denied::UserFull.into()),
            });
        }
        Ok(())
    }

    /// Claims this node's instance for an admission. It may still be starting.
    fn claim(
        &mut self,
        admitted: &Admitted<'_>,
        version: &AppVersion,
        pool: &Arc<Pool<AppVersion>>,
        ownership: Option<Arc<cluster::KeyOwnership>>,
    ) -> Result<(Lease<AppVersion>, Option<Admission>), Obstacle> {
        let admission = admitted.admission();
        let user = admitted.user().map(|user| user.id);
        let sender = fair_rate::sender(user, self.target.from);
        if let InstanceKey::Fresh(owner) = admission.key() {
            let app = admitted.app();
            if let Some(user) =
                owner.filter(|_| app.workload.rewinds && app.workload.server().is_some())
            {
                self.pass(Queue::Turns, app, || version.turns.join(user))?;
            }
            self.pass(Queue::Starts, app, || version.start_queue.join(sender))?;
        }
        let mut may_show_progress = None;
        if self.target.is_page {
            match self.dispatcher.pending_starts.resume(self.target.app, user, admission) {
                None => may_show_progress = Some(admission.clone()),
                Some(Resumed::Instance(lease)) => return Ok((lease, None)),
                Some(Resumed::Failed(denied)) => return Err(denied.into()),
                Some(Resumed::ClaimAgain) => {}
            }
        }
        match pool.claim(admission, sender, |context| context.bind(admitted, &ownership)) {
            Ok(lease) => Ok((lease, may_show_progress)),
            Err(error @ (ClaimError::AppFull | ClaimError::UserFull)) => {
                Err(Obstacle::Full(pool.clone(), error.into()))
            }
            Err(error) => Err(Obstacle::Denied(error.into())),
        }
    }
}

impl Dispatch for Opening<'_> {
    type Upstream = Assigned;
    type Error = Obstacle;

    fn before_wait(&mut self) {
        self.slot = None;
    }

    fn throttle(
        &mut self,
        app: &App,
        user: Option<UserId>,
        key: Option<&InstanceKey>,
    ) -> Result<(), Obstacle> {
        if std::mem::replace(&mut self.is_counted, true) {
            return Ok(());
        }
        let sender = fair_rate::sender(user, self.target.from);
        let snapshot = self.dispatcher.snapshot.read();
        let has_rewound = |key| {
            let source = snapshot.served(self.target.app).map(|served| &served.source);
            matches!(source, Some(Ok(UpstreamSource::Instances(_, pool))) if pool.has_rewound(key))
        };
        let cost = key.map_or(1, |key| fair_rate::cost(app, key, || has_rewound(key)));
        let rate = snapshot.config.fair_rate;
        match self.dispatcher.fair_rate.take(sender, cost, rate, Instant::now()) {
            Ok(None) => Ok(()),
            Ok(Some(until)) => Err(Obstacle::RateLimited(until)),
            Err(fair_rate::TooMany) => Err(Denied::UserFull.into()),
        }
    }

    fn assign(&mut self, admitted: &Admitted<'_>) -> Result<(Assignment, Assigned), Obstacle> {
        let dispatcher = self.dispatcher;
        let snapshot = dispatcher.snapshot.read();
        let served = snapshot.served(self.target.app).ok_or(Denied::NoSuchApp)?;
        let source = served
            .source
            .as_ref()
            .map_err(|_| Denied::unreachable(FailureKind::Failed, Cause::AppNotLoaded))?;
        let admission = admitted.admission();
        let mut may_show_progress = None;
        let (assignment, upstream) = match source {
            UpstreamSource::Backends(backends) => {
                let user = admitted.user().map(|user| user.id);
                let lease =
                    backends.pick(admitted.level(), fair_rate::sender(user, self.target.from));
                let lease = lease.ok_or(Denied::NoBackend)?;
                (lease.assignment(user), Upstream::Backend(lease))
            }
            UpstreamSource::Instances(version, pool) => {
                match dispatcher.locality(
                    &snapshot,
                    self.target.app,
                    admission.key(),
                    admitted.level(),
                ) {
                    Locality::Unknown => (
                        Assignment::OtherNode,
                        Upstream::OtherNode { admission: admission.clone(), forwarded: None },
                    ),
                    Locality::Here(ownership) => {
                        let lease;
                        (lease, may_show_progress) =
                            self.claim(admitted, version, pool, ownership)?;
                        (
                            Assignment::Instance(lease.context().monitor.clone()),
                            Upstream::Instance(lease),
                        )
                    }
                }
            }
        };
        Ok((assignment, Assigned { upstream, may_show_progress, slot: self.slot.take() }))
    }
}

fn is_gone(error: &std::io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::NotConnected
    )
}
