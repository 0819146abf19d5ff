//! The task that supervises one instance from its launch to its end.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use errors::{Error, Kind};
use policy::InstanceKey;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::backoff::Failure;
use crate::lifetime::Deadlines;
use crate::{Ending, FailureKind, Instance, Machine, Reason, Runtime, StartFailure};

/// Stands for no limit.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A crash within this time of the claim counts towards the backoff.
const EARLY_CRASH_WINDOW: Duration = Duration::from_secs(10);

/// The number of consecutive failed health checks after which an instance is replaced.
const MAX_FAILED_CHECKS: u32 = 3;

/// Lets the last response reach its client before the teardown competes for a core.
const TEARDOWN_DELAY: Duration = Duration::from_millis(1);

/// How long an app may go on working after its response, before it is ended instead of being rewound.
const MAX_REWIND_WAIT: Duration = Duration::from_secs(1);
/// A request waits at least this long for a rewind, and at most twice as long, before it gets a new machine.
const REWIND_PATIENCE: Duration = Duration::from_millis(25);

/// How long a rewound instance waits for its user's next request, unless the app's `idle` is shorter.
const MAX_REWOUND_IDLE: Duration = Duration::from_secs(10);

/// Where an instance's machine comes from.
pub(crate) enum Origin<R: Runtime> {
    /// It is launched once all these instances are gone.
    After(Vec<Arc<Instance<R>>>),
    /// It is this instance's, once that has been rewound.
    Rewound(Arc<Instance<R>>),
}

/// Spawns the lifecycle task of `instance`.
pub(crate) fn spawn<R: Runtime>(instance: Arc<Instance<R>>, runtime: Arc<R>, origin: Origin<R>) {
    // This is read under the pool's lock, because a spare may be claimed before its task first
    // runs.
    let spare = instance.owner().is_none();
    tokio::spawn(async move {
        let ending = match instance.obtain_machine(&*runtime, origin, spare).await {
            Err(ending) => ending,
            Ok((machine, spare)) => {
                let machine = instance.machine.get_or_init(|| machine);
                tokio::select! {
                    biased;
                    ending = machine.run() => ending,
                    never = instance.supervise(machine, &runtime, spare) => match never {},
                }
            }
        };
        runtime.ended(instance.context(), instance.machine());
        instance.record_exit(&ending, &*runtime);
        let reason = instance.reason(&ending);
        if let Some(owner) = instance.owner() {
            runtime.report_end(instance.context(), owner, reason);
        }
        instance.pool.remove(&instance);
        let _ = instance.gone.set(reason);
    });
}

impl<R: Runtime> Instance<R> {
    /// Returns the machine, and whether it is to be made ready as a spare.
    async fn obtain_machine(
        &self,
        runtime: &R,
        origin: Origin<R>,
        mut spare: bool,
    ) -> Result<(R::Machine, bool), Ending> {
        match origin {
            Origin::After(predecessors) => {
                for predecessor in predecessors {
                    predecessor.gone().await;
                }
            }
            Origin::Rewound(predecessor) => {
                if let Some(machine) = self.take_over(runtime, &predecessor).await {
                    return Ok((machine, self.owner().is_none()));
                }
                let mut pool = self.pool.state.lock();
                if self.owner().is_none() {
                    pool.retire(self);
                    self.lifetime.lock().ending = true;
                    return Err(Ending {
                        cause: Error::internal("it has no machine"),
                        failure: None,
                    });
                }
                // It now starts as any other instance that a request waits for.
                self.mark_reached();
                spare = false;
            }
        }
        // Few instances of an app with `rewind` are launched, so the future is kept out of their tasks.
        Box::pin(runtime.launch(&self.context, spare)).await.map(|machine| (machine, spare))
    }

    /// Returns `None` if the rewind fails, or keeps a request waiting for too long.
    async fn take_over(&self, runtime: &R, predecessor: &Instance<R>) -> Option<R::Machine> {
        let lose_patience = async {
            let mut was_claimed = false;
            while !was_claimed {
                was_claimed = self.owner().is_some();
                sleep(REWIND_PATIENCE).await;
            }
        };
        tokio::select! {
            biased;
            _ = predecessor.not_rewound.wait() => None,
            () = predecessor.gone() => runtime.take_over(&self.context, predecessor.machine()?),
            () = lose_patience => None,
        }
    }

    /// Waits for the instance to become ready, and ends it when it is due.
    async fn supervise(
        self: &Arc<Self>,
        machine: &R::Machine,
        runtime: &Arc<R>,
        spare: bool,
    ) -> Infallible {
        let limit = self.pool.state.lock().settings.start_timeout;
        tokio::select! {
            biased;
            started = timeout(limit, machine.ready(spare)) => match started {
                Ok(Ok(())) => self.serve(machine, runtime).await,
                Ok(Err(cause)) => self.fail_start(FailureKind::Failed, cause, runtime),
                Err(_) => {
                    let why = format!("it was not ready within its `start_timeout` of {limit:?}");
                    self.fail_start(FailureKind::TimedOut, Error::new(Kind::Timeout, why), runtime);
                }
            },
            () = self.due() => {}
        }
        machine.kill();
        std::future::pending().await
    }

    /// Keeps the instance in service until it is due, and then asks it to end. Returns when it is
    /// time to kill the instance.
    async fn serve(self: &Arc<Self>, machine: &R::Machine, runtime: &Arc<R>) {
        self.lifetime.lock().last_used = Instant::now();
        let _ = self.started.set(Ok(()));
        self.pool.shortage.clear();
        let keeps_home = {
            let mut pool = self.pool.state.lock();
            pool.record_start(self);
            if self.owner().is_none() && self.reserved_for.get().is_none() {
                self.pool.refill(&mut pool);
            }
            pool.settings.exclusive
        };
        let check_health = async {
            match machine.health_interval() {
                Some(interval) => Box::pin(self.check_health(machine, runtime, interval)).await,
                None => std::future::pending().await,
            }
        };
        let watch_activity = async {
            if keeps_home {
                Box::pin(self.attach_home(machine, runtime)).await;
                Box::pin(self.watch_activity(machine)).await
            } else {
                std::future::pending().await
            }
        };
        tokio::select! {
        () = self.due() => {}
        never = check_health => match never {},
            never = watch_activity => match never {},
        }
        if machine.may_rewind() && self.pool.add_successor(self, runtime) {
            let limit = MAX_REWIND_WAIT.min(self.pool.state.lock().settings.stop_timeout / 2);
            tokio::select! {
                biased;
                () = machine.rewind(limit) => {}
                () = self.until_time_to_kill() => {}
            }
            let _ = self.not_rewound.set(());
        }
        sleep(TEARDOWN_DELAY).await;
        machine.terminate().await;
        self.until_time_to_kill().await;
    }

    /// Gives the machine its owner's home, once it has an owner and no other instance has that home.
    async fn attach_home(&self, machine: &R::Machine, runtime: &R) {
        for holder in self.home_holders.wait().await {
            if let Some(holder) = holder.upgrade() {
                holder.gone().await;
            }
        }
        // One user's home may be the cause of a failure, which then must not hold up the spares of all.
        let was_spare = self.untried.swap(false, Relaxed);
        let limit = self.pool.state.lock().settings.start_timeout;
        let (kind, cause) = match timeout(limit, machine.attach_home()).await {
            Ok(Ok(())) => return drop(self.has_home.set(Ok(()))),
            Ok(Err(ending)) => (ending.failure.unwrap_or(FailureKind::Failed), ending.cause),
            Err(_) => (FailureKind::TimedOut, Error::new(Kind::Timeout, "it did not get its home")),
        };
        if let Some(key) = self.owner().filter(|_| was_spare && kind == FailureKind::Failed) {
            // The request tries again, with an instance that is started for it.
            self.pool.state.lock().avoid_spares.insert(key.clone());
            self.untried.store(true, Relaxed);
            self.lifetime.lock().ending = true;
            let (id, app) = (self.id, self.app());
            runtime.report(&format!(
                "a spare of app {app:?} could not be given its home, so its user waits for a new \
                 instance; see `ppce logs {id}`"
            ));
        }
        self.fail_start(kind, cause, runtime);
        machine.kill();
    }

    async fn until_time_to_kill(&self) {
        loop {
            let Some(Deadlines { kill, .. }) = self.lifetime.lock().deadlines else { return };
            tokio::select! {
                () = sleep_until(kill) => return,
                () = self.changed.notified() => {}
            }
        }
    }

    /// Replaces the instance once it keeps failing its health check. A spare is not checked, as it
    /// lacks the data and services that its health may depend on.
    async fn check_health(
        &self,
        machine: &R::Machine,
        runtime: &R,
        interval: Duration,
    ) -> Infallible {
        let mut failures = 0;
        while failures < MAX_FAILED_CHECKS {
            sleep(interval).await;
            let is_healthy = self.owner().is_none() || machine.is_healthy().await;
            failures = if is_healthy { 0 } else { failures + 1 };
            self.lifetime.lock().is_unhealthy = !is_healthy;
        }
        let id = self.id;
        let app = self.app();
        runtime.report(&format!(
            "instance {id} of app {app:?} has failed {MAX_FAILED_CHECKS} health checks, and is replaced; \
             its `health` path must give a status below 400 without a user"
        ));
        let drain = self.pool.state.lock().settings.stop_timeout;
        self.stop(Reason::Unhealthy, drain, None);
        std::future::pending().await
    }

    /// Returns when it is time to ask the instance to end.
    async fn due(&self) {
        while let Some(next) = self.check_deadlines() {
            tokio::select! {
                () = sleep_until(next) => {}
                () = self.changed.notified() => {}
            }
        }
    }

    /// Returns when to check the deadlines again. If the instance is due to end, this takes it out
    /// of service and returns `None`.
    fn check_deadlines(&self) -> Option<Instant> {
        let mut pool = self.pool.state.lock();
        let now = Instant::now();
        let settings = pool.settings;
        // No instance may outlive `max_age`, so draining and then SIGTERM come just before that.
        let margin = settings.stop_timeout.min(settings.max_age / 20);
        let mut kill_by = self.lifetime.lock().since + settings.max_age;
        let retire_at = kill_by - 2 * margin;
        if now >= retire_at && settings.is_max_age_soft {
            self.outdate(Reason::MaxAge);
        } else if now >= retire_at {
            pool.retire_for(self, Reason::MaxAge);
        }
        if settings.is_max_age_soft {
            kill_by = now + FOREVER;
        }
        let mut lifetime = self.lifetime.lock();
        let requested =
            lifetime.deadlines.unwrap_or(Deadlines { terminate: kill_by, kill: kill_by });
        let terminate_at = requested.terminate.min(kill_by - margin);
        let kill = requested.kill.min(kill_by);
        let may_idle = self.started.initialized() && (self.owner().is_some() || lifetime.extra);
        let unused_since = if lifetime.leases == 0 { lifetime.last_used } else { now };
        let is_reserved = self.owner().is_none() && self.reserved_for.get().is_some();
        let idle = if is_reserved { settings.idle.min(MAX_REWOUND_IDLE) } else { settings.idle };
        let idle = may_idle.then(|| unused_since + idle);
        let due = idle.map_or(terminate_at, |idle| idle.min(terminate_at));
        if now < due && !lifetime.is_done() {
            return Some(if now < retire_at { due.min(retire_at) } else { due });
        }
        lifetime.deadlines =
            Some(Deadlines { terminate: now, kill: kill.min(now + settings.stop_timeout) });
        lifetime.ending = true;
        let reason = match lifetime.outdated {
            Some(reason) => reason,
            None if lifetime.is_done() => Reason::Finished,
            None if now >= terminate_at => Reason::MaxAge,
            None => Reason::Idle,
        };
        lifetime.reason.get_or_insert(reason);
        drop(lifetime);
        pool.retire(self);
        None
    }

    fn reason(&self, ending: &Ending) -> Reason {
        let lifetime = self.lifetime.lock();
        match lifetime.reason {
            Some(reason) if lifetime.ending || reason == Reason::Revoked => reason,
            _ if ending.failure == Some(FailureKind::OutOfMemory) => Reason::OutOfMemory,
            _ if self.failure().is_some() => Reason::NotStarted,
            _ => Reason::Exited,
        }
    }

    fn fail_start(&self, kind: FailureKind, cause: Error, runtime: &R) {
        let diagnosis = self.machine().map(Machine::diagnosis).unwrap_or_default();
        let error = diagnosis.add_to(cause).prefixed(format!("app {:?} did not start", self.app()));
        let failure = StartFailure { kind, error };
        // The instance is retired first, so that no request is given one that is known to have
        // failed.
        let mut pool = self.pool.state.lock();
        pool.retire(self);
        if !self.lifetime.lock().ending {
            pool.fail(self, Failure::Start);
            drop(pool);
            if kind == FailureKind::Exhausted {
                self.pool.shortage.record();
            }
            runtime.report_failed_start(self.id(), &failure);
        }
        let _ = self.has_home.set(Err(failure.clone()));
        let _ = self.started.set(Err(failure));
    }

    /// Retires an instance that has exited, and counts an unexpected exit towards the backoff.
    fn record_exit(&self, ending: &Ending, runtime: &R) {
        // No claim may come between the check and the end.
        self.pool.state.lock().retire(self);
        let awaits_home = self.home_holders.initialized() && !self.has_home.initialized();
        if !self.started.initialized() || awaits_home {
            return self.fail_start(
                ending.failure.unwrap_or(FailureKind::Failed),
                ending.cause.clone(),
                runtime,
            );
        }
        let mut pool = self.pool.state.lock();
        let lifetime = self.lifetime.lock();
        let was_expected = lifetime.ending || self.failure().is_some();
        let is_young = lifetime.since.elapsed() < EARLY_CRASH_WINDOW;
        drop(lifetime);
        let counts_as_failure = match self.owner() {
            None => true,
            Some(_) if self.is_untried() => false,
            // An instance for one request would have been replaced anyway, so its crash costs
            // nothing.
            Some(key) => {
                ending.failure.is_some() && is_young && !matches!(key, InstanceKey::Fresh(_))
            }
        };
        pool.retire(self);
        if counts_as_failure && !was_expected {
            pool.fail(self, Failure::Crash);
            drop(pool);
            // The exit status may depend on a user's data, so it goes only to the instance's own
            // log.
            let id = self.id;
            let app = self.app();
            runtime.report(&format!(
                "instance {id} of app {app:?} ended unasked; see `ppce logs {id}`"
            ));
        }
    }
}
