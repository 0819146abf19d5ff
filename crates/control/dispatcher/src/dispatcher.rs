//! The dispatcher's state. Its methods are in the files that are named for their jobs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cluster::Node;
use identity::Sessions;
use monitor::{Administration, RequestGate};
use parking_lot::RwLock;
use scheduler::Scheduler;
use store::AsyncStore;
use telemetry::RequestMetrics;
use tokio::sync::{Semaphore, watch};

use crate::app_version::{AppVersion, InstanceServices};
use crate::applied::Applied;
use crate::fair_rate::FairRate;
use crate::locks::LockTable;
use crate::node::Hosting;
use crate::outputs::LoggedReads;
use crate::pending_starts::PendingStarts;
use crate::service_slots::ServiceSlots;
use crate::snapshot::ConfigSnapshot;

/// Runs the apps of one server. None of its public methods leads to a record or to the store.
pub struct Dispatcher {
    pub(crate) monitor: Administration,
    pub(crate) gate: RequestGate,
    pub(crate) store: AsyncStore,
    pub(crate) sessions: Arc<Sessions>,
    /// None on a single machine.
    pub(crate) node: Option<Arc<Node>>,
    pub(crate) hosting: Hosting,
    pub(crate) scheduler: Scheduler<AppVersion>,
    pub(crate) services: Arc<InstanceServices>,
    pub(crate) locks: Arc<LockTable>,
    pub(crate) pending_starts: PendingStarts,
    pub(crate) fair_rate: FairRate,
    pub(crate) service_slots: ServiceSlots,
    pub(crate) databases: postgres::Databases,
    pub(crate) logged_reads: LoggedReads,
    pub(crate) request_metrics: RequestMetrics,
    /// Has a permit for each connection to an app with `tcp`.
    pub(crate) tcp_capacity: Arc<Semaphore>,
    /// It is replaced under the monitor's lock, so an admission sees the snapshot of its own configuration.
    pub(crate) snapshot: RwLock<Arc<ConfigSnapshot>>,
    pub(crate) snapshot_changed: watch::Sender<()>,
    /// Whoever changes the apps holds this lock throughout.
    pub(crate) applied: tokio::sync::Mutex<Applied>,
    pub(crate) has_started: AtomicBool,
}

impl Dispatcher {
    /// The configuration in force.
    pub fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.snapshot.read().clone()
    }

    /// Signals each change of [`Dispatcher::snapshot`].
    pub fn watch_snapshot(&self) -> watch::Receiver<()> {
        self.snapshot_changed.subscribe()
    }

    pub fn request_metrics(&self) -> &RequestMetrics {
        &self.request_metrics
    }

    /// Why the server cannot serve anybody at present, if that is so.
    pub fn outage(&self) -> Option<&'static str> {
        if let Some(reason) = self.node.as_ref().and_then(|node| node.unavailable_reason()) {
            return Some(reason);
        }
        if self.monitor.is_store_down() {
            return Some("the database cannot be read");
        }
        self.store.recorder().is_failing().then_some("the audit log cannot be written")
    }
}
