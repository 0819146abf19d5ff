//! All that the instance API can do for one instance.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use config::{App, DatabaseTarget};
use monitor::{CallPermit, CallTicket, InstanceError, InstanceMonitor, Principal};
use policy::Per;
use runtime::{Duplex, Stream};
use scheduler::{Lease, Reason, State};
use store::{Draft, Reservation};
use telemetry::InstanceId;

use crate::app_version::{AppVersion, CONNECT_TIMEOUT, InstanceContext};
use crate::callees::CallCounts;
use crate::connections::ConnectionLimit;
use crate::denied::{Cause, Denied};
use crate::dispatcher::Dispatcher;
use crate::locks::Locks;
use crate::snapshot::ServedApp;

/// One instance's monitor, with the resources that the instance may use: disk space for writes, file
/// locks and callees. It leads to no other instance and to no record, except through the monitor.
#[derive(Clone)]
pub struct InstanceHandle {
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) context: Arc<InstanceContext>,
}

/// The right to make one call, and the instance that takes it.
pub struct Callee {
    permit: CallPermit,
    lease: Arc<Lease<AppVersion>>,
    pub counts: Arc<CallCounts>,
}

impl InstanceHandle {
    pub(crate) fn new(
        dispatcher: Arc<Dispatcher>,
        context: Arc<InstanceContext>,
    ) -> InstanceHandle {
        InstanceHandle { dispatcher, context }
    }

    pub fn monitor(&self) -> &Arc<InstanceMonitor> {
        &self.context.monitor
    }

    pub fn connections(&self) -> &ConnectionLimit {
        &self.context.connections
    }

    /// Serves a connection to the address that has these databases, until it ends.
    pub async fn serve_postgres(&self, targets: &[DatabaseTarget], stream: Box<dyn Duplex>) {
        let InstanceContext { monitor, sql_sessions, .. } = &*self.context;
        postgres::serve(&self.dispatcher.databases, monitor, sql_sessions, targets, stream).await;
    }

    /// The size that no file of the app can exceed, while its home is over its quota.
    pub fn file_limit(&self) -> Option<u64> {
        self.context.file_limit.get()
    }

    /// An empty set of file locks for this instance's file server.
    pub fn locks(&self) -> Locks {
        Locks::new(
            self.monitor().clone(),
            self.dispatcher.locks.clone(),
            self.dispatcher.node.clone(),
        )
    }

    /// An empty body for a record, which counts against the user's quota as it grows.
    pub fn draft(&self) -> Result<Draft, InstanceError> {
        Ok(self.dispatcher.store.blocking().draft().within(self.reservation()?))
    }

    /// An empty reservation of disk space, for what is to be written to a scratch file.
    pub fn reservation(&self) -> Result<Reservation, InstanceError> {
        let (user, configured) = self.monitor().quota()?;
        let store = self.dispatcher.store.blocking();
        Ok(store.reserve(store.quota(user, configured)))
    }

    /// An empty file without a name, for writes that have yet to be decided.
    pub async fn scratch_file(&self) -> Result<File, InstanceError> {
        self.monitor().check_writes_anything()?;
        Ok(self.dispatcher.store.run(|store| store.scratch_file()).await?)
    }

    /// Has the monitor decide a call to `app`, which will receive `path`, and starts the callee if need be.
    pub async fn call(&self, app: &str, path: &str) -> Result<Callee, InstanceError> {
        let find = |ticket: &CallTicket<'_>| {
            let (lease, counts) = self.find_callee(ticket)?;
            Ok((lease.context().monitor.clone(), (lease, counts)))
        };
        let (permit, (lease, counts)) = self.monitor().call(app, path, find).await?;
        Ok(Callee { permit, lease, counts })
    }

    fn find_callee(
        &self,
        ticket: &CallTicket<'_>,
    ) -> Result<(Arc<Lease<AppVersion>>, Arc<CallCounts>), InstanceError> {
        let name = &ticket.app().name;
        let snapshot = self.dispatcher.snapshot();
        let (version, pool) = (snapshot.served(name).and_then(ServedApp::instances))
            .ok_or_else(|| InstanceError::Unreachable(format!("app {name:?} cannot be started")))?;
        let mut callees = self.context.callees.0.lock();
        let called = callees.entry(name.clone()).or_default();
        let still_serves = |(lease, its_version): &(Arc<Lease<AppVersion>>, Weak<AppVersion>)| {
            its_version.as_ptr() == Arc::as_ptr(version)
                && !lease.context().monitor.has_ended()
                && lease.state() != State::Ending
        };
        let lease = match called.instance.take().filter(still_serves) {
            Some((lease, _)) => lease,
            None => {
                ticket.check_capacity()?;
                let lease =
                    pool.start_on_demand(ticket.key(), |context| ticket.bind(&context.monitor));
                let at_limit = |error| {
                    Denied::from(error).cause().report(name, 503, None);
                    InstanceError::Unavailable(format!(
                        "app {name:?} is at a limit, or keeps failing"
                    ))
                };
                Arc::new(lease.map_err(at_limit)?)
            }
        };
        if ticket.app().policy.per != Per::Request {
            called.instance = Some((lease.clone(), Arc::downgrade(version)));
        }
        called.counts.calls.fetch_add(1, Relaxed);
        Ok((lease, called.counts.clone()))
    }
}

impl Callee {
    pub fn instance(&self) -> InstanceId {
        self.lease.id()
    }

    pub fn app(&self) -> &App {
        self.permit.app()
    }

    /// The identity to tell the callee in the request's headers.
    pub fn principal(&self) -> &Principal {
        self.permit.principal()
    }

    pub async fn connect(&self) -> Result<Stream, InstanceError> {
        let failed = |cause: Cause, what| {
            cause.report(&self.app().name, 502, Some(self.instance()));
            InstanceError::Unreachable(format!("app {:?} {what}", self.app().name))
        };
        let running = self.lease.ready().await;
        let running =
            running.map_err(|failure| failed(Cause::of_start(failure.kind), "did not start"))?;
        self.lease.mark_reached();
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, running.machine.connect()).await;
        connected.ok().and_then(Result::ok).ok_or_else(|| {
            self.lease.stop(Reason::Unreachable, Duration::ZERO, None);
            failed(Cause::ConnectFailed, "takes no connection")
        })
    }
}
