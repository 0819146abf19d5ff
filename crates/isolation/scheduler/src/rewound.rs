//! Keeps the instances that take over a rewound machine. Each is a spare for one user only.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use policy::InstanceKey;
use telemetry::InstanceId;

use crate::lifecycle::{self, Origin};
use crate::types::PoolState;
use crate::{Instance, Pool, Reason, Runtime};

/// A request waits for a rewind that has not yet taken this long, even if a spare is ready. Replacing the
/// spare would cost ten times as much.
const USUAL_REWIND: Duration = Duration::from_millis(10);

impl<R: Runtime> Pool<R> {
    /// Adds the instance that will take over the machine of one that has served its request. Returns false
    /// if the machine is not to be rewound.
    pub(crate) fn add_successor(
        self: &Arc<Self>,
        finished: &Arc<Instance<R>>,
        runtime: &Arc<R>,
    ) -> bool {
        let mut state = self.state.lock();
        let is_finished = {
            let lifetime = finished.lifetime.lock();
            lifetime.may_rewind && lifetime.reason == Some(Reason::Finished)
        };
        let is_current =
            state.runtime.as_ref().is_some_and(|current| Arc::ptr_eq(current, runtime));
        let Some(key) = finished.owner().filter(|_| is_finished && is_current) else {
            return false;
        };
        if state.rewound.get(key).is_some_and(|kept| kept.len() >= state.settings.max_per_user) {
            return false;
        }
        // The limit on instances does not apply, because the two share one machine.
        let successor = Instance::new(self.clone(), runtime);
        successor.reserved_for.get_or_init(|| key.clone());
        successor.lifetime.lock().extra = true;
        successor.untried.store(true, Ordering::Relaxed);
        state.all.insert(successor.id, successor.clone());
        state.rewound.entry(key.clone()).or_default().push(successor.clone());
        lifecycle::spawn(successor, runtime.clone(), Origin::Rewound(finished.clone()));
        true
    }

    /// Whether an instance is reserved for `key`. Its machine may still be being rewound.
    pub fn has_rewound(&self, key: &InstanceKey) -> bool {
        self.state.lock().rewound.contains_key(key)
    }

    /// Takes an instance that is reserved for `key`, unless a spare would serve the request sooner.
    pub(crate) fn take_rewound(
        &self,
        state: &mut PoolState<R>,
        key: &InstanceKey,
    ) -> Option<Arc<Instance<R>>> {
        let kept = state.rewound.get(key)?;
        // The newest is the most likely to be in the processor's caches, and the others can then expire.
        let ready = kept.iter().rfind(|instance| instance.started.initialized());
        let is_recent = |it: &&Arc<Instance<R>>| it.lifetime.lock().since.elapsed() < USUAL_REWIND;
        let slow = || kept.first().filter(|_| !state.spares.has_ready());
        let taken = ready.or_else(|| kept.iter().find(is_recent)).or_else(slow)?.clone();
        state.remove_rewound(key, taken.id);
        Some(taken)
    }
}

impl<R: Runtime> PoolState<R> {
    pub fn remove_rewound(&mut self, key: &InstanceKey, id: InstanceId) {
        let Some(kept) = self.rewound.get_mut(key) else { return };
        kept.retain(|instance| instance.id != id);
        if kept.is_empty() {
            self.rewound.remove(key);
        }
    }

    /// Stops the reserved instance that has waited longest, so that another user can have its place.
    pub fn evict_rewound(&mut self) {
        let firsts = self.rewound.values().filter_map(|kept| kept.first());
        if let Some(oldest) = firsts.min_by_key(|instance| instance.lifetime.lock().since).cloned()
        {
            self.stop(&oldest, Reason::Surplus, Duration::ZERO, None);
            // The request that needs its place waits only for an instance that is ending.
            oldest.lifetime.lock().ending = true;
        }
    }
}
