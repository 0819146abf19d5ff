//! The operations on one instance, and the leases that keep it alive.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use policy::InstanceKey;
use telemetry::InstanceId;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use crate::lifetime::{Activity, Lifetime};
use crate::{FailureKind, Instance, Pool, Reason, Runtime, StartFailure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum State {
    Starting,
    Spare,
    Serving,
    Idle,
    /// The instance takes no more requests, and is shutting down.
    Ending,
}

/// Keeps an instance from ending as idle. It is held for as long as a request or stream lasts.
pub struct Lease<R: Runtime>(pub(crate) Arc<Instance<R>>);

impl<R: Runtime> Instance<R> {
    pub(crate) fn new(pool: Arc<Pool<R>>, runtime: &R) -> Arc<Instance<R>> {
        let id = InstanceId::random();
        let now = Instant::now();
        let lifetime = Lifetime {
            since: now,
            last_used: now,
            leases: 0,
            retired: false,
            outdated: None,
            activity: Activity::Unknown,
            reason: None,
            extra: false,
            may_rewind: false,
            deadlines: None,
            ending: false,
            is_unhealthy: false,
        };
        Arc::new_cyclic(|instance| Instance {
            id,
            context: runtime.new_context(id, instance.clone()),
            pool,
            owner: OnceLock::new(),
            reserved_for: OnceLock::new(),
            not_rewound: SetOnce::new(),
            home_holders: SetOnce::new(),
            has_home: SetOnce::new(),
            machine: OnceLock::new(),
            started: SetOnce::new(),
            gone: SetOnce::new(),
            untried: AtomicBool::new(false),
            lifetime: Mutex::new(lifetime),
            changed: Notify::new(),
            outdated: Notify::new(),
        })
    }

    pub fn id(&self) -> InstanceId {
        self.id
    }

    pub fn app(&self) -> &str {
        &self.pool.app
    }

    /// Returns the key that the instance serves, or `None` for a spare.
    pub fn owner(&self) -> Option<&InstanceKey> {
        self.owner.get()
    }

    pub fn context(&self) -> &R::Context {
        &self.context
    }

    pub fn machine(&self) -> Option<&R::Machine> {
        self.machine.get()
    }

    pub fn state(&self) -> State {
        let lifetime = self.lifetime.lock();
        match self.started.get() {
            _ if lifetime.ending => State::Ending,
            Some(Err(_)) => State::Ending,
            None => State::Starting,
            Some(Ok(())) if self.owner().is_none() => State::Spare,
            Some(Ok(())) if self.home_holders.initialized() && !self.has_home.initialized() => {
                State::Starting
            }
            Some(Ok(())) if lifetime.leases > 0 => State::Serving,
            Some(Ok(())) if lifetime.retired => State::Ending,
            Some(Ok(())) => State::Idle,
        }
    }

    /// Waits until the instance has started. All callers share one start.
    pub async fn ready(&self) -> Result<&R::Machine, StartFailure> {
        self.started.wait().await.clone()?;
        if self.home_holders.initialized() {
            self.has_home.wait().await.clone()?;
        }
        Ok(self.machine.get().expect("an instance that has started has a machine"))
    }

    /// Returns why the start failed, if it did.
    pub fn failure(&self) -> Option<FailureKind> {
        self.has_home.get().or(self.started.get())?.as_ref().err().map(|failure| failure.kind)
    }

    /// Whether the instance began as a spare and no request has reached it. If such an instance is
    /// dead, its user is not the cause, so another instance is worth trying.
    pub fn is_untried(&self) -> bool {
        self.untried.load(Ordering::Relaxed)
    }

    pub fn mark_reached(&self) {
        self.untried.store(false, Ordering::Relaxed);
    }

    /// Takes the instance out of service at once. It gets SIGTERM when it is no longer busy, or
    /// after `drain` at the latest. It is killed `grace` later, which defaults to the app's
    /// `stop_timeout`.
    pub fn stop(&self, reason: Reason, drain: Duration, grace: Option<Duration>) {
        self.pool.state.lock().stop(self, reason, drain, grace);
    }

    /// Makes the instance end as soon as it has no request and is not computing.
    pub(crate) fn outdate(&self, reason: Reason) {
        let mut lifetime = self.lifetime.lock();
        if lifetime.outdated.is_none() {
            lifetime.outdated = Some(reason);
            lifetime.activity = Activity::Unknown;
            self.outdated.notify_one();
        }
    }

    /// Why the instance has ended, once it is gone.
    pub fn end_reason(&self) -> Option<Reason> {
        self.gone.get().copied()
    }

    /// Waits until the instance has exited and its resources are released.
    pub async fn gone(&self) {
        self.gone.wait().await;
    }
}

impl<R: Runtime> std::ops::Deref for Lease<R> {
    type Target = Arc<Instance<R>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<R: Runtime> Clone for Lease<R> {
    fn clone(&self) -> Self {
        self.0.lifetime.lock().leases += 1;
        Lease(self.0.clone())
    }
}

impl<R: Runtime> Drop for Lease<R> {
    fn drop(&mut self) {
        let mut lifetime = self.0.lifetime.lock();
        lifetime.leases -= 1;
        lifetime.last_used = Instant::now();
        // The request may have started a computation.
        lifetime.activity = Activity::Unknown;
        // The idle timeout needs no wake-up, as the lifecycle task never sleeps longer than `idle`.
        if lifetime.is_done() {
            self.0.changed.notify_one();
        }
    }
}
