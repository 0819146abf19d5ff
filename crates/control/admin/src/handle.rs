//! All that the portal and the API can do.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use audit::Actor;
use config::{App, Config};
use dispatcher::{Command, ConfigSnapshot, Denied, Dispatcher, LogPage, LogQuery, RunningCommand};
use errors::Error;
use identity::{Credential, Sessions, UserDirectory};
use monitor::{Administration, Authenticated};
use policy::{Evaluator, User, UserId};
use store::AsyncStore;
use tokio::sync::Semaphore;

use crate::editor::{Editor, Enforcer};

/// The portal's handle. The only records that it can read are those of [`PortalHandle::download`], for
/// which the monitor gives the proofs.
///
/// ```
/// fn list(portal: &ppce_admin::PortalHandle) {
///     let _ = portal.snapshot();
/// }
/// ```
///
/// It leads neither to the store nor to the monitor:
///
/// ```compile_fail,E0624
/// fn read(portal: &ppce_admin::PortalHandle) {
///     let _ = portal.store();
/// }
/// ```
///
/// ```compile_fail,E0616
/// fn read(portal: &ppce_admin::PortalHandle) {
///     let _ = &portal.dispatcher().store;
/// }
/// ```
///
/// ```compile_fail,E0624
/// fn read(portal: &ppce_admin::PortalHandle) {
///     let _ = portal.monitor();
/// }
/// ```
#[derive(Clone)]
pub struct PortalHandle(Arc<Parts>);

struct Parts {
    dispatcher: Arc<Dispatcher>,
    monitor: Administration,
    store: AsyncStore,
    sessions: Arc<Sessions>,
    /// One verification of the audit log runs at a time, because each reads all of it.
    verifying: Arc<Semaphore>,
}

impl PortalHandle {
    pub fn new(
        dispatcher: Arc<Dispatcher>,
        monitor: Administration,
        store: AsyncStore,
        sessions: Arc<Sessions>,
    ) -> PortalHandle {
        PortalHandle(Arc::new(Parts {
            dispatcher,
            monitor,
            store,
            sessions,
            verifying: Arc::new(Semaphore::new(1)),
        }))
    }

    /// Manages apps, instances, backends and nodes.
    pub fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.dispatcher
    }

    /// The configuration in force.
    pub fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.0.dispatcher.snapshot()
    }

    pub fn sessions(&self) -> &Sessions {
        &self.0.sessions
    }

    /// Makes changes in the name of `by`.
    pub fn editor(&self, by: Actor) -> Editor<impl Enforcer + use<>> {
        Editor::new(
            self.store().blocking().clone(),
            self.snapshot().config.clone(),
            by,
            InServer(self.clone()),
        )
    }

    /// Finds whom a credential stands for.
    pub async fn identify(&self, credential: &Credential) -> Result<Authenticated, Denied> {
        self.0.dispatcher.proxy_handle().identify(credential).await
    }

    /// Calls `view` with the configuration and the users. Changes wait until it returns.
    pub fn view<T>(&self, view: impl FnOnce(&Config, &UserDirectory) -> T) -> T {
        self.0.monitor.view(view)
    }

    /// See [`UserDirectory::load_around`]. A search of all users in memory would hold up other requests.
    pub async fn people_around(&self, id: policy::UserId) -> Result<UserDirectory, Error> {
        Ok(self.store().search(move |store| UserDirectory::load_around(store, id)).await?)
    }

    /// Whether a user may use an app, on a path that names nobody or that names the user.
    pub fn admits(&self, app: &App, user: &User) -> bool {
        self.view(|config, facts| {
            let evaluator = Evaluator { policy: &config.policy, facts };
            let mut named = [None].into_iter().chain(app.policy.subjects(user.id).map(Some));
            named.any(|subject| evaluator.admit(&app.policy, Some(user), subject.as_ref()).is_ok())
        })
    }

    /// Refuses a user who has added their share of entries to the audit log for today.
    pub fn check_log_share(&self, user: UserId) -> Result<(), Denied> {
        if self.0.monitor.has_log_share(user) { Ok(()) } else { Err(Denied::LogShareUsed) }
    }

    pub(crate) fn store(&self) -> &AsyncStore {
        &self.0.store
    }

    pub(crate) fn monitor(&self) -> &Administration {
        &self.0.monitor
    }

    pub(crate) fn verifying(&self) -> &Arc<Semaphore> {
        &self.0.verifying
    }
}

/// What only the control socket can do, beyond what a [`PortalHandle`] can.
#[derive(Clone)]
pub struct OperatorHandle {
    dispatcher: Arc<Dispatcher>,
    monitor: Administration,
}

impl OperatorHandle {
    pub fn new(dispatcher: Arc<Dispatcher>, monitor: Administration) -> OperatorHandle {
        OperatorHandle { dispatcher, monitor }
    }

    /// What instances have written to their standard output and error.
    pub async fn logs(&self, query: LogQuery, by: &Actor) -> Result<LogPage, Error> {
        self.dispatcher.logs(&self.monitor, query, by).await
    }

    /// See [`Dispatcher::exec`].
    pub async fn exec(
        &self,
        command: Command,
        streams: Vec<OwnedFd>,
        operator: &str,
    ) -> Result<RunningCommand, Error> {
        self.dispatcher.exec(&self.monitor, command, streams, operator).await
    }

    pub async fn run_job(&self, name: &str) {
        self.dispatcher.run_job(&self.monitor, name).await;
    }
}

struct InServer(PortalHandle);

impl Enforcer for InServer {
    async fn write<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.0.store().write(|_| work()).await
    }

    async fn enforce(&self) -> Result<(), Error> {
        self.0.dispatcher().enforce_rights().await
    }
}
