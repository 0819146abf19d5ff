//! The scheduler's core types, which refer to each other: a pool holds its instances, an instance
//! points back at its pool, and the runtime is handed each instance that it starts.
//!
//! Their methods are in `pool`, `spares`, `rewound`, `replicas`, `instance` and `lifecycle`.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use policy::{InstanceKey, UserId};
use telemetry::InstanceId;
use tokio::sync::{Notify, SetOnce};

use crate::backoff::Backoff;
use crate::lifetime::Lifetime;
use crate::{Balancer, Ending, Machine, Reason, Settings, Shortage, StartFailure};

/// Starts instances of one version of one app.
pub trait Runtime: Sized + Send + Sync + 'static {
    type Machine: Machine;

    /// The caller's state for each instance, which lives from before the launch until the instance
    /// is gone.
    type Context: Send + Sync + 'static;

    /// Creates the context of a new instance. `instance` can be upgraded once this has returned.
    fn new_context(&self, id: InstanceId, instance: Weak<Instance<Self>>) -> Self::Context;

    /// Launches an instance, either for the key that has claimed it or as a spare.
    fn launch(
        &self,
        context: &Self::Context,
        spare: bool,
    ) -> impl Future<Output = Result<Self::Machine, Ending>> + Send;

    /// Launches an instance on the machine of one that is gone. Returns `None` unless that has been rewound.
    fn take_over(&self, context: &Self::Context, rewound: &Self::Machine) -> Option<Self::Machine>;

    /// Called once when an instance is gone, even if it was never launched.
    fn ended(&self, context: &Self::Context, machine: Option<&Self::Machine>);

    /// Called after [`Runtime::ended`] for an instance that had an owner.
    fn report_end(&self, context: &Self::Context, owner: &InstanceKey, reason: Reason);

    /// Tells the operator that an instance did not start.
    fn report_failed_start(&self, instance: InstanceId, failure: &StartFailure);

    /// Called when a request has to wait for a start, because no spare was ready.
    fn report_spare_miss(&self);

    /// Tells the operator of a failure.
    fn report(&self, message: &str);
}

/// The instances of one app.
pub struct Pool<R: Runtime> {
    pub(crate) app: String,
    pub(crate) state: Mutex<PoolState<R>>,
    pub(crate) shortage: Arc<Shortage>,
    /// Notified whenever an instance is gone.
    pub(crate) freed: Notify,
}

pub(crate) struct PoolState<R: Runtime> {
    /// `None` once the app is no longer served.
    pub runtime: Option<Arc<R>>,
    pub settings: Settings,
    /// Every instance, including those that are ending.
    pub all: HashMap<InstanceId, Arc<Instance<R>>>,
    pub spares: Spares<R>,
    /// The instances that have no owner yet, and take over a machine of this key. Oldest first.
    pub rewound: HashMap<InstanceKey, Vec<Arc<Instance<R>>>>,
    pub classes: HashMap<InstanceKey, Replicas<R>>,
    /// The instances in service whose key belongs to one user.
    pub by_key: HashMap<InstanceKey, Arc<Instance<R>>>,
    /// The number of instances that each user has. Visitors count under `None`.
    pub per_user: HashMap<Option<UserId>, usize>,
    /// Backoffs are kept by key, so that one user's crashes neither block another user nor leak to
    /// one.
    pub backoffs: HashMap<InstanceKey, Backoff>,
    /// The keys whose home a spare could not be given. The next claim of each takes no spare.
    pub avoid_spares: HashSet<InstanceKey>,
}

/// The instances of a pool that no user has claimed yet.
pub(crate) struct Spares<R: Runtime> {
    /// Oldest first.
    pub queue: VecDeque<Arc<Instance<R>>>,
    pub backoff: Backoff,
    pub refill_planned: bool,
    /// How many spares demand has added to the app's `spares`. A scale-down task runs while this is
    /// not 0.
    pub added: usize,
    /// Whether a claim has found no spare ready during this scale-down interval.
    pub missed: bool,
}

/// The instances that serve one class.
pub(crate) struct Replicas<R: Runtime> {
    /// A vacant slot is refilled first, so that a successor gets the same clients.
    pub slots: Vec<Option<Arc<Instance<R>>>>,
    pub balancer: Balancer,
    /// The most requests in flight during this scale-down interval. `None` while no scale-down task
    /// runs.
    pub peak: Option<usize>,
    /// Lets the scale-down task tell these replicas from later ones of the same class.
    pub generation: Arc<()>,
}

/// One running copy of an app, from before its launch until it is gone.
pub struct Instance<R: Runtime> {
    pub(crate) id: InstanceId,
    pub(crate) pool: Arc<Pool<R>>,
    /// The key that the instance was claimed for. A spare has none.
    pub(crate) owner: OnceLock<InstanceKey>,
    /// The only key that may claim the instance, if it takes over a rewound machine.
    pub(crate) reserved_for: OnceLock<InstanceKey>,
    /// Set when it is clear that the instance's machine is not rewound.
    pub(crate) not_rewound: SetOnce<()>,
    /// Set at the claim if its owner has a home, with the instances that may still have that home.
    pub(crate) home_holders: SetOnce<Vec<Weak<Instance<R>>>>,
    /// Whether it has been given that home.
    pub(crate) has_home: SetOnce<Result<(), StartFailure>>,
    pub(crate) context: R::Context,
    pub(crate) machine: OnceLock<R::Machine>,
    pub(crate) started: SetOnce<Result<(), StartFailure>>,
    pub(crate) gone: SetOnce<Reason>,
    /// Whether the instance began as a spare and has not yet been reached by a request.
    pub(crate) untried: AtomicBool,
    /// Lock the pool's state first, if both locks are needed.
    pub(crate) lifetime: Mutex<Lifetime>,
    /// Wakes the lifecycle task, so that it reads `lifetime` again.
    pub(crate) changed: Notify,
    /// Tells the lifecycle task that `Lifetime::outdated` was set, so that it starts a new CPU
    /// sample.
    pub(crate) outdated: Notify,
}
