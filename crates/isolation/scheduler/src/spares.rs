//! Keeps spares: instances that have started but have not seen any user.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use telemetry::InstanceId;
use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::lifecycle::Origin;
use crate::types::{PoolState, Spares};
use crate::{ClaimError, Instance, Pool, Reason, Runtime, Settings, lifecycle};

/// Lets the request that took a spare finish before the replacement competes for a core.
const REFILL_DELAY: Duration = Duration::from_millis(1);
/// Starting more spares at once would only slow each down, and push them past their
/// `start_timeout`.
const MAX_STARTING: usize = 8;
/// After each interval in which every claim found a spare, the number that demand has added is
/// halved.
const SCALE_DOWN_INTERVAL: Duration = Duration::from_secs(10);

#[derive(PartialEq)]
enum SpareKind {
    Regular,
    /// A spare beyond the number that the app keeps, which ends when idle.
    Extra,
}

impl<R: Runtime> Spares<R> {
    pub fn new() -> Self {
        Spares {
            queue: VecDeque::new(),
            backoff: Backoff::default(),
            refill_planned: false,
            added: 0,
            missed: false,
        }
    }

    fn wanted(&self, settings: &Settings) -> usize {
        (settings.spares + self.added).min(settings.max_spares.max(settings.spares))
    }

    /// Takes the newest spare that is ready, or else the one that has been starting longest. An old one could
    /// not be rewound.
    pub fn take(&mut self) -> Option<Arc<Instance<R>>> {
        let ready = self.queue.iter().rposition(|spare| spare.started.initialized());
        self.queue.remove(ready.unwrap_or(0))
    }

    pub fn has_ready(&self) -> bool {
        self.queue.iter().any(|spare| spare.started.initialized())
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn remove(&mut self, id: InstanceId) {
        self.queue.retain(|spare| spare.id != id);
    }

    /// Returns the spares that count towards the app's number, which leaves out the extra ones.
    fn kept(&self) -> impl Iterator<Item = &Arc<Instance<R>>> {
        self.queue.iter().filter(|spare| !spare.lifetime.lock().extra)
    }
}

impl<R: Runtime> Pool<R> {
    /// Starts an extra spare, beyond those that the app keeps. If nobody claims it, it ends when
    /// idle.
    pub fn start_spare(self: &Arc<Self>) -> Result<Arc<Instance<R>>, ClaimError> {
        self.launch_spare(&mut self.state.lock(), SpareKind::Extra)
    }

    /// Starts an extra spare if the app has no instance that could take a request, and is not
    /// backing off. If there is a spare already, this restarts its idle timeout.
    pub fn wake(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if let Some(spare) = state.spares.queue.front() {
            spare.lifetime.lock().last_used = Instant::now();
        } else if !state.has_owned() && state.spares.backoff.wait(Instant::now()).is_none() {
            let _ = self.launch_spare(&mut state, SpareKind::Extra);
        }
    }

    /// Ends the spares and the rewound instances. New spares take their place.
    pub fn replace_spares(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let all = state.spares.queue.iter().chain(state.rewound.values().flatten());
        for spare in Vec::from_iter(all.cloned()) {
            state.stop(&spare, Reason::Replaced, Duration::ZERO, None);
        }
    }

    /// Records that a claim has found no spare ready, and keeps one more spare from now on.
    pub(crate) fn record_miss(self: &Arc<Self>, state: &mut PoolState<R>) {
        let capacity = state.settings.max_spares.saturating_sub(state.settings.spares);
        let spares = &mut state.spares;
        spares.missed = true;
        if spares.added < capacity {
            spares.added += 1;
            if spares.added == 1 {
                tokio::spawn(self.clone().scale_down_spares());
            }
        }
    }

    async fn scale_down_spares(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SCALE_DOWN_INTERVAL).await;
            let mut state = self.state.lock();
            if !std::mem::take(&mut state.spares.missed) {
                state.spares.added /= 2;
                self.refill(&mut state);
            }
            if state.spares.added == 0 {
                return;
            }
        }
    }

    /// Schedules a refill if spares are missing, after a short pause or the current backoff.
    pub(crate) fn refill_soon(self: &Arc<Self>, state: &mut PoolState<R>) {
        let short = state.runtime.is_some()
            && state.spares.kept().count() < state.spares.wanted(&state.settings);
        if !short || std::mem::replace(&mut state.spares.refill_planned, true) {
            return;
        }
        let pool = self.clone();
        let wait = state.spares.backoff.wait(Instant::now());
        tokio::spawn(async move {
            tokio::time::sleep(wait.unwrap_or(REFILL_DELAY)).await;
            let mut state = pool.state.lock();
            state.spares.refill_planned = false;
            pool.refill(&mut state);
        });
    }

    /// Starts or stops spares to approach the wanted number. This runs again whenever an instance
    /// is ready or gone.
    pub(crate) fn refill(self: &Arc<Self>, state: &mut PoolState<R>) {
        let wanted = state.spares.wanted(&state.settings);
        for surplus in state.spares.kept().skip(wanted).cloned().collect::<Vec<_>>() {
            state.stop(&surplus, Reason::Surplus, Duration::ZERO, None);
        }
        if state.spares.backoff.wait(Instant::now()).is_some() {
            return self.refill_soon(state);
        }
        let starting = state.spares.kept().filter(|spare| !spare.started.initialized()).count();
        let missing = wanted - state.spares.kept().count();
        for _ in 0..missing.min(MAX_STARTING.saturating_sub(starting)) {
            if self.launch_spare(state, SpareKind::Regular).is_err() {
                return;
            }
        }
    }

    fn launch_spare(
        self: &Arc<Self>,
        state: &mut PoolState<R>,
        kind: SpareKind,
    ) -> Result<Arc<Instance<R>>, ClaimError> {
        let runtime = state.runtime.clone().ok_or(ClaimError::Closed)?;
        let spare = state.add(self, &runtime)?;
        spare.lifetime.lock().extra = kind == SpareKind::Extra;
        spare.untried.store(true, Ordering::Relaxed);
        state.spares.queue.push_back(spare.clone());
        lifecycle::spawn(spare.clone(), runtime, Origin::After(Vec::new()));
        Ok(spare)
    }
}
