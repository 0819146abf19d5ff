//! Hands out the instances of one app, within the app's limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use policy::{Admission, InstanceKey, UserId};
use telemetry::InstanceId;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backoff::{Backoff, Failure};
use crate::lifecycle::Origin;
use crate::lifetime::{Activity, Deadlines};
use crate::types::{PoolState, Spares};
use crate::{Instance, Lease, Pool, Reason, Runtime, Settings, Shortage, State, lifecycle};

/// The limit on keys with a backoff. At most one such key can arise for each user of the app.
const MAX_BACKOFFS: usize = 100_000;

/// Why a pool cannot provide an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimError {
    AppFull,
    UserFull,
    /// Instances for this key keep failing, and none is started for this long.
    BackingOff(Duration),
    /// A command needs a home that an instance has.
    HomeInUse,
    /// The app is no longer served.
    Closed,
}

/// Whether later requests can find an instance under its key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Usage {
    Reusable,
    SingleLease,
    /// Like `SingleLease`, for a request of a signed-in user. Only this gets or leaves a rewound machine.
    Request,
    /// Like `SingleLease`, for an instance that runs something other than the app, so that no spare will do.
    Command,
}

impl<R: Runtime> Pool<R> {
    pub(crate) fn new(app: &str, settings: Settings, shortage: Arc<Shortage>) -> Arc<Pool<R>> {
        let state = PoolState {
            runtime: None,
            settings,
            all: HashMap::new(),
            spares: Spares::new(),
            rewound: HashMap::new(),
            classes: HashMap::new(),
            by_key: HashMap::new(),
            per_user: HashMap::new(),
            backoffs: HashMap::new(),
            avoid_spares: Default::default(),
        };
        Arc::new(Pool {
            app: app.to_owned(),
            state: Mutex::new(state),
            shortage,
            freed: Notify::new(),
        })
    }

    /// Leases the instance for the admitted key: the existing one, or else a spare, or else a new
    /// one. The instance may still be starting.
    ///
    /// `adopt` is called for an instance that had no owner, before any other request can find it.
    /// `client` identifies the sender, for replicas that are chosen by hash.
    pub fn claim(
        self: &Arc<Self>,
        admission: &Admission,
        client: u64,
        adopt: impl Fn(&R::Context),
    ) -> Result<Lease<R>, ClaimError> {
        let key = admission.key();
        let mut state = self.state.lock();
        if matches!(key, InstanceKey::Class(_)) {
            return self.claim_replica(&mut state, key, client, adopt);
        }
        if let Some(instance) = state.by_key.get(key) {
            let mut lifetime = instance.lifetime.lock();
            if !lifetime.is_done() {
                lifetime.leases += 1;
                return Ok(Lease(instance.clone()));
            }
        }
        let usage = match key {
            InstanceKey::Fresh(Some(_)) => Usage::Request,
            InstanceKey::Fresh(None) => Usage::SingleLease,
            _ => Usage::Reusable,
        };
        self.take(&mut state, key, usage, adopt)
    }

    /// Leases an instance that no request can find, and that ends with the lease. It counts against
    /// the limits of `key`.
    pub fn start_on_demand(
        self: &Arc<Self>,
        key: &InstanceKey,
        adopt: impl FnOnce(&R::Context),
    ) -> Result<Lease<R>, ClaimError> {
        self.take(&mut self.state.lock(), key, Usage::SingleLease, adopt)
    }

    /// Like [`Pool::start_on_demand`], but always launches a new instance. If the key has a home, its
    /// present instance is left alone and the claim fails.
    pub fn start_command(
        self: &Arc<Self>,
        key: &InstanceKey,
        adopt: impl FnOnce(&R::Context),
    ) -> Result<Lease<R>, ClaimError> {
        let mut state = self.state.lock();
        let is_held = |instance: &Arc<Instance<R>>| {
            instance.owner() == Some(key) && instance.state() != State::Ending
        };
        if state.holds_home(key) && state.all.values().any(is_held) {
            return Err(ClaimError::HomeInUse);
        }
        self.take(&mut state, key, Usage::Command, adopt)
    }

    /// Finds an instance that is not yet gone.
    pub fn instance(&self, id: InstanceId) -> Option<Arc<Instance<R>>> {
        self.state.lock().all.get(&id).cloned()
    }

    /// Assigns a spare or a new instance to `key`.
    pub(crate) fn take(
        self: &Arc<Self>,
        state: &mut PoolState<R>,
        key: &InstanceKey,
        usage: Usage,
        adopt: impl FnOnce(&R::Context),
    ) -> Result<Lease<R>, ClaimError> {
        let runtime = state.runtime.clone().ok_or(ClaimError::Closed)?;
        let now = Instant::now();
        let is_single_lease = usage != Usage::Reusable;
        let is_command = usage == Usage::Command;
        if !is_command
            && let Some(wait) = state.backoffs.get(key).and_then(|backoff| backoff.wait(now))
        {
            return Err(ClaimError::BackingOff(wait));
        }
        let held = counted_user(key).and_then(|counted_user| state.per_user.get(&counted_user));
        if held.is_some_and(|held| *held >= state.settings.max_per_user) {
            state.evict_idle(key);
            return Err(ClaimError::UserFull);
        }
        let predecessors = state.stop_predecessors(key);
        let spare = match usage {
            Usage::Command => None,
            _ if !state.avoid_spares.is_empty() && state.avoid_spares.remove(key) => None,
            Usage::Request => self.take_rewound(state, key).or_else(|| state.spares.take()),
            Usage::Reusable | Usage::SingleLease => state.spares.take(),
        };
        let is_waited_for = |spare: &Arc<Instance<R>>| {
            !spare.started.initialized() && spare.reserved_for.get().is_none()
        };
        let is_miss = !is_command && spare.as_ref().is_none_or(is_waited_for);
        if is_miss {
            self.record_miss(state);
        }
        let add = || state.add(self, &runtime).inspect_err(|_| state.evict_rewound());
        let instance = spare.clone().map_or_else(add, Ok)?;
        if is_miss {
            runtime.report_spare_miss();
        }

        assert!(instance.owner.set(key.clone()).is_ok(), "a claimed instance was among the spares");
        adopt(instance.context());
        if state.holds_home(key) {
            let _ = instance.home_holders.set(predecessors.iter().map(Arc::downgrade).collect());
        }
        {
            let mut lifetime = instance.lifetime.lock();
            lifetime.since = now;
            lifetime.leases = 1;
            lifetime.retired = is_single_lease;
            lifetime.extra = false;
            lifetime.may_rewind = usage == Usage::Request;
        }
        if let Some(user) = counted_user(key) {
            *state.per_user.entry(user).or_default() += 1;
        }
        match key {
            _ if is_single_lease => {}
            InstanceKey::Class(_) => {
                state.classes.entry(key.clone()).or_default().insert(instance.clone())
            }
            _ => _ = state.by_key.insert(key.clone(), instance.clone()),
        }
        match spare {
            None => lifecycle::spawn(instance.clone(), runtime, Origin::After(predecessors)),
            Some(_) => {
                // A spare's task sleeps until `max_age`, and must now watch the shorter `idle`
                // time.
                if !is_single_lease {
                    instance.changed.notify_one();
                }
            }
        }
        self.refill_soon(state);
        Ok(Lease(instance))
    }

    /// Waits until an instance is gone, if any is ending. Returns false at once if none is.
    pub async fn wait_for_capacity(&self) -> bool {
        let freed = self.freed.notified();
        let ending =
            self.state.lock().all.values().any(|instance| instance.state() == State::Ending);
        if ending {
            freed.await;
        }
        ending
    }

    /// Whether any instance is due to be replaced, but no CPU sample has yet shown if it is
    /// computing.
    pub fn is_awaiting_activity_sample(&self) -> bool {
        self.state.lock().all.values().any(|instance| {
            let lifetime = instance.lifetime.lock();
            lifetime.outdated.is_some()
                && !lifetime.retired
                && lifetime.leases == 0
                && lifetime.activity == Activity::Unknown
        })
    }

    /// Whether an arbitrary new user or visitor could get an instance.
    pub fn has_capacity(&self, is_visitor: bool) -> bool {
        let state = self.state.lock();
        let PoolState { settings, all, spares, rewound, classes, per_user, .. } = &*state;
        if state.runtime.is_none() {
            return false;
        }
        if !classes.is_empty() {
            return true;
        }
        let visitors = per_user.get(&None).filter(|_| is_visitor);
        let within_caps = visitors.is_none_or(|held| *held < settings.max_per_user)
            && (all.len() < settings.max_instances || !spares.is_empty() || !rewound.is_empty());
        within_caps && !self.shortage.is_ongoing()
    }

    pub fn instances(&self) -> Vec<Arc<Instance<R>>> {
        let mut instances: Vec<_> = self.state.lock().all.values().cloned().collect();
        instances.sort_by_cached_key(|instance| instance.lifetime.lock().since);
        instances
    }

    pub(crate) fn configure(self: &Arc<Self>, runtime: Option<Arc<R>>, settings: Settings) {
        let mut state = self.state.lock();
        let replaced = state.runtime.as_ref().map(Arc::as_ptr) != runtime.as_ref().map(Arc::as_ptr);
        if !replaced && state.settings == settings {
            return;
        }
        let keeps_homes = state.settings.exclusive && settings.exclusive && runtime.is_some();
        state.runtime = runtime;
        state.settings = settings;
        for instance in state.all.values().cloned().collect::<Vec<_>>() {
            if replaced && keeps_homes {
                instance.outdate(Reason::Replaced);
            } else if replaced {
                state.retire_for(&instance, Reason::Replaced);
            }
            instance.changed.notify_one();
        }
        if replaced {
            state.backoffs.clear();
            state.spares.backoff = Backoff::default();
        }
        self.refill(&mut state);
    }

    /// Stops serving, and returns the number of instances that are left.
    pub(crate) fn close(self: &Arc<Self>) -> usize {
        let settings = self.state.lock().settings;
        self.configure(None, settings);
        self.state.lock().all.len()
    }

    /// Forgets an instance that is gone.
    pub(crate) fn remove(self: &Arc<Self>, instance: &Instance<R>) {
        let mut state = self.state.lock();
        state.retire(instance);
        state.all.remove(&instance.id);
        if let Some(user) = instance.owner().and_then(counted_user)
            && let Some(count @ 2..) = state.per_user.remove(&user)
        {
            state.per_user.insert(user, count - 1);
        }
        self.refill_soon(&mut state);
        self.freed.notify_waiters();
    }
}

impl<R: Runtime> PoolState<R> {
    /// Adds a new instance, which the caller must launch.
    pub fn add(
        &mut self,
        pool: &Arc<Pool<R>>,
        runtime: &R,
    ) -> Result<Arc<Instance<R>>, ClaimError> {
        if self.all.len() >= self.settings.max_instances {
            return Err(ClaimError::AppFull);
        }
        let instance = Instance::new(pool.clone(), runtime);
        self.all.insert(instance.id, instance.clone());
        Ok(instance)
    }

    /// Whether any instance takes its owner's requests, or will once it has started.
    pub fn has_owned(&self) -> bool {
        !self.by_key.is_empty() || !self.classes.is_empty()
    }

    /// Takes an instance out of service, so that it gets no further request.
    pub fn retire(&mut self, instance: &Instance<R>) {
        match instance.owner() {
            None => match instance.reserved_for.get() {
                Some(key) => self.remove_rewound(key, instance.id),
                None => self.spares.remove(instance.id),
            },
            Some(key @ InstanceKey::Class(_)) => {
                if self.classes.get_mut(key).is_some_and(|replicas| !replicas.remove(instance.id)) {
                    self.classes.remove(key);
                }
            }
            Some(key) => {
                if self.by_key.get(key).is_some_and(|current| current.id == instance.id) {
                    self.by_key.remove(key);
                }
            }
        }
        instance.lifetime.lock().retired = true;
    }

    /// Like [`PoolState::retire`], but also records the reason, unless the instance is already
    /// retired.
    pub fn retire_for(&mut self, instance: &Instance<R>, reason: Reason) {
        {
            let mut lifetime = instance.lifetime.lock();
            if !lifetime.retired {
                lifetime.reason.get_or_insert(reason);
            }
        }
        self.retire(instance);
    }

    /// Implements [`Instance::stop`], for callers that already hold the pool's lock.
    pub fn stop(
        &mut self,
        instance: &Instance<R>,
        reason: Reason,
        drain: Duration,
        grace: Option<Duration>,
    ) {
        {
            let mut lifetime = instance.lifetime.lock();
            // An instance that is done was about to end anyway, so it keeps its own reason.
            let reason = if lifetime.is_done() {
                lifetime.outdated.unwrap_or(Reason::Finished)
            } else {
                reason
            };
            lifetime.reason.get_or_insert(reason);
        }
        self.retire(instance);
        let terminate_at = Instant::now() + drain;
        let kill = terminate_at + grace.unwrap_or(self.settings.stop_timeout);
        let mut lifetime = instance.lifetime.lock();
        let current = lifetime.deadlines.unwrap_or(Deadlines { terminate: terminate_at, kill });
        lifetime.deadlines = Some(Deadlines {
            terminate: current.terminate.min(terminate_at),
            kill: current.kill.min(kill),
        });
        instance.changed.notify_one();
    }

    /// Counts a failure against the instance's key, or against the spares.
    pub fn fail(&mut self, instance: &Instance<R>, failure: Failure) {
        // What one user's request has done to a machine must not hold up the spares of all.
        if instance.reserved_for.get().is_some() && instance.is_untried() {
            return;
        }
        let now = Instant::now();
        let Some(key) = backoff_key(instance) else {
            return self.spares.backoff.fail(failure, now);
        };
        if self.backoffs.len() >= self.backoffs.capacity().min(MAX_BACKOFFS) {
            self.backoffs.retain(|_, backoff| !backoff.is_forgotten(now));
        }
        if self.backoffs.len() < MAX_BACKOFFS {
            self.backoffs.entry(key.clone()).or_default().fail(failure, now);
        }
    }

    /// Ends the run of failed starts of the instance's key, or of the spares.
    pub fn record_start(&mut self, instance: &Instance<R>) {
        let backoff = match backoff_key(instance) {
            Some(key) => self.backoffs.get_mut(key),
            None => Some(&mut self.spares.backoff),
        };
        if let Some(backoff) = backoff {
            backoff.record_start();
        }
    }

    /// Stops the user's instance that has been idle longest, if the app has one for each person. A
    /// user such as a doctor opens many people's records in a day, and would soon reach the limit.
    fn evict_idle(&mut self, key: &InstanceKey) {
        let InstanceKey::Person(user, _) = key else { return };
        let owned = self.by_key.iter().filter(|(key, _)| key.user() == Some(*user));
        let idle =
            owned.map(|(_, instance)| instance).filter(|instance| instance.state() == State::Idle);
        if let Some(oldest) =
            idle.min_by_key(|instance| instance.lifetime.lock().last_used).cloned()
        {
            self.stop(&oldest, Reason::Surplus, Duration::ZERO, None);
        }
    }

    fn holds_home(&self, key: &InstanceKey) -> bool {
        self.settings.exclusive && !matches!(key, InstanceKey::Fresh(_))
    }

    /// Stops and returns the instances that must be gone before another with this key may start.
    fn stop_predecessors(&mut self, key: &InstanceKey) -> Vec<Arc<Instance<R>>> {
        if !self.holds_home(key) || !self.per_user.contains_key(&key.user()) {
            return Vec::new();
        }
        let has_key = |instance: &&Arc<Instance<R>>| instance.owner() == Some(key);
        let predecessors: Vec<_> = self.all.values().filter(has_key).cloned().collect();
        for instance in &predecessors {
            self.stop(instance, Reason::Replaced, self.settings.stop_timeout, None);
        }
        predecessors
    }
}

/// Returns the key that an instance's failures count against. `None` stands for the spares.
fn backoff_key<R: Runtime>(instance: &Instance<R>) -> Option<&InstanceKey> {
    instance.owner().filter(|_| !instance.is_untried())
}

/// Returns the entry of `per_user` that an instance with this key counts against. The instances of
/// a class count against no user.
fn counted_user(key: &InstanceKey) -> Option<Option<UserId>> {
    (!matches!(key, InstanceKey::Class(_))).then(|| key.user())
}
