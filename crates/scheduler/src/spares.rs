//! Instances that have started and have seen no user.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::pool::Members;
use crate::{Id, Instance, Pool, Refused, Runtime, life};

/// Lets the request that took a spare be answered before its successor competes for a core.
const PAUSE: Duration = Duration::from_millis(1);
/// More at once would only make each slower, and push them past their `start_timeout`.
const MAX_STARTING: usize = 8;

pub(crate) struct Spares<R: Runtime> {
    /// Oldest first.
    queue: VecDeque<Arc<Instance<R>>>,
    pub backoff: Backoff,
    refill_planned: bool,
}

impl<R: Runtime> Spares<R> {
    pub fn new() -> Self {
        Spares { queue: VecDeque::new(), backoff: Backoff::default(), refill_planned: false }
    }

    /// One that is ready, or else the one that is furthest on.
    pub fn take(&mut self) -> Option<Arc<Instance<R>>> {
        let ready = self.queue.iter().position(|spare| spare.started.initialized());
        self.queue.remove(ready.unwrap_or(0))
    }

    pub fn remove(&mut self, id: Id) {
        self.queue.retain(|spare| spare.id != id);
    }

    fn kept(&self) -> impl Iterator<Item = &Arc<Instance<R>>> {
        self.queue.iter().filter(|spare| !spare.clock.lock().extra)
    }
}

impl<R: Runtime> Pool<R> {
    /// Starts one spare more than the app keeps. If nobody claims it, it ends when idle.
    pub fn start_spare(self: &Arc<Self>) -> Result<Arc<Instance<R>>, Refused> {
        self.launch_spare(&mut self.state.lock(), true)
    }

    pub(crate) fn refill_soon(self: &Arc<Self>, state: &mut Members<R>) {
        let short = state.runtime.is_some() && state.spares.kept().count() < state.settings.spares;
        if !short || std::mem::replace(&mut state.spares.refill_planned, true) {
            return;
        }
        let (pool, wait) = (self.clone(), state.spares.backoff.wait(Instant::now()));
        tokio::spawn(async move {
            tokio::time::sleep(wait.unwrap_or(PAUSE)).await;
            let mut state = pool.state.lock();
            state.spares.refill_planned = false;
            pool.refill(&mut state);
        });
    }

    /// Brings the spares towards their number. It runs again whenever an instance is ready or gone.
    pub(crate) fn refill(self: &Arc<Self>, state: &mut Members<R>) {
        let wanted = state.settings.spares;
        for surplus in state.spares.kept().skip(wanted).cloned().collect::<Vec<_>>() {
            state.stop(&surplus, Duration::ZERO, None);
        }
        if state.spares.backoff.wait(Instant::now()).is_some() {
            return self.refill_soon(state);
        }
        let starting = state.spares.kept().filter(|spare| !spare.started.initialized()).count();
        let missing = wanted - state.spares.kept().count();
        for _ in 0..missing.min(MAX_STARTING.saturating_sub(starting)) {
            if self.launch_spare(state, false).is_err() {
                return;
            }
        }
    }

    fn launch_spare(
        self: &Arc<Self>,
        state: &mut Members<R>,
        extra: bool,
    ) -> Result<Arc<Instance<R>>, Refused> {
        let runtime = state.runtime.clone().ok_or(Refused::Closed)?;
        let spare = state.add(self, &runtime)?;
        spare.clock.lock().extra = extra;
        spare.untried.store(true, Ordering::Relaxed);
        state.spares.queue.push_back(spare.clone());
        life::begin(spare.clone(), runtime, Vec::new());
        Ok(spare)
    }
}
