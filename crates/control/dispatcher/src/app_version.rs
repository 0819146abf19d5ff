//! What the scheduler runs: a version of an app, with an instance monitor for each of its instances.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use audit::{Entry, Event};
use cluster::KeyOwnership;
use config::{App, Lifetimes};
use errors::{Error, Kind};
use monitor::{
    Administration, Admitted, EndReason, InstanceControl, InstanceFactory, InstanceMonitor,
};
use parking_lot::Mutex;
use policy::InstanceKey;
use runtime::{Host, InstanceConnection, Launch, Machine, Obstacle, TrialStart, Version};
use sandbox::Streams;
use scheduler::{Ending, FailureKind, Instance, Pool, Reason, Runtime, StartFailure};
use store::Recorder;
use telemetry::InstanceId;
use telemetry::metrics::METRICS;
use tokio::sync::SetOnce;

use crate::asset_cache::{AssetCache, new_cache};
use crate::callees::Callees;
use crate::command::CommandLaunch;
use crate::connections::ConnectionLimit;
use crate::denied::Cause;
use crate::home_quota::{FileLimit, FullHomes};
use crate::meter::Meter;
use crate::outputs::{InstanceOutput, Outputs};
use crate::sampler::Sampler;
use crate::start_queue::{STARTS_PER_CORE, StartQueue};
use crate::turns::Turns;

/// How long a running instance may take to accept a connection.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// An instance that has lost its right to run gets this long between SIGTERM and SIGKILL.
const REVOKED_GRACE: Duration = Duration::from_millis(500);

/// While this is held, ppce ends no instance that has started.
pub type PausedStops = tokio::sync::OwnedRwLockWriteGuard<()>;

type OnConnection = Box<dyn Fn(Arc<InstanceContext>, InstanceConnection) + Send + Sync>;

/// What the instances of all apps share.
pub(crate) struct InstanceServices {
    pub host: Arc<Host>,
    pub monitor: Administration,
    factory: InstanceFactory,
    recorder: Recorder,
    /// Serves a connection that an instance has made.
    pub on_connection: OnConnection,
    pub outputs: Outputs,
    pub sampler: Sampler,
    pub full_homes: FullHomes,
    /// Each instance takes this for reading before it is asked to end.
    pub stops: Arc<tokio::sync::RwLock<()>>,
}

pub(crate) struct AppVersion {
    services: Arc<InstanceServices>,
    app: Arc<str>,
    pub version: Version,
    keeps_home: bool,
    /// Set for an app with `/data`, unless private relays get the sockets to its instances.
    holds_output: bool,
    pub start_queue: StartQueue,
    pub turns: Turns,
    pub assets: Arc<AssetCache>,
    pool: Arc<Mutex<Weak<Pool<AppVersion>>>>,
    /// Why the last start failed, unless one has succeeded since.
    failure: Arc<Mutex<Option<Error>>>,
    /// Whether the next reload must try a start even if none has failed.
    needs_trial: AtomicBool,
}

/// What is kept beside an instance, from before its launch until it is gone.
pub(crate) struct InstanceContext {
    pub monitor: Arc<InstanceMonitor>,
    pub instance: Weak<Instance<AppVersion>>,
    /// Set before the launch if the instance runs a command.
    pub command: OnceLock<CommandLaunch>,
    pub meter: Meter,
    /// In a cluster, this keeps the instance's key on this node until the instance is gone.
    pub ownership: Mutex<Option<Arc<KeyOwnership>>>,
    pub connections: ConnectionLimit,
    pub sql_sessions: postgres::InstanceSessions,
    pub callees: Callees<AppVersion>,
    pub file_limit: FileLimit,
}

/// An instance that has been launched.
pub(crate) struct Running {
    pub machine: Machine,
    pub services: Arc<InstanceServices>,
    pub context: Arc<InstanceContext>,
    pub launched: Instant,
    pub home: SetOnce<PathBuf>,
    pub failure: Arc<Mutex<Option<Error>>>,
}

/// Lets the monitor stop an instance. A template or a trial start has no instance in the scheduler.
struct Stopper(Weak<Instance<AppVersion>>);

impl InstanceServices {
    pub fn new(
        host: Arc<Host>,
        monitor: Administration,
        recorder: Recorder,
        on_connection: OnConnection,
    ) -> InstanceServices {
        InstanceServices {
            host,
            factory: monitor.instance_factory(),
            monitor,
            recorder,
            on_connection,
            outputs: Outputs::default(),
            sampler: Sampler::default(),
            full_homes: FullHomes::default(),
            stops: Arc::default(),
        }
    }
}

impl AppVersion {
    pub fn new(
        services: Arc<InstanceServices>,
        app: &App,
        version: Version,
        needs_trial: bool,
    ) -> AppVersion {
        let private_relay = services.monitor.view(|config, _| config.private_relay);
        AppVersion {
            holds_output: !private_relay
                && app.workload.server().is_some_and(|server| server.files),
            services,
            app: app.name.as_str().into(),
            version,
            keeps_home: app.keeps_home(),
            start_queue: StartQueue::per_core(STARTS_PER_CORE),
            turns: Turns::default(),
            assets: Arc::new(new_cache()),
            pool: Arc::default(),
            failure: Arc::default(),
            needs_trial: needs_trial.into(),
        }
    }

    fn running(
        &self,
        machine: Machine,
        context: &Arc<InstanceContext>,
        launched: Instant,
        home: Option<PathBuf>,
    ) -> Running {
        let (services, failure) = (self.services.clone(), self.failure.clone());
        let home = SetOnce::new_with(home);
        Running { machine, services, context: context.clone(), launched, home, failure }
    }

    /// Names the pool whose spares are replaced when the template is.
    pub fn set_pool(&self, pool: &Arc<Pool<AppVersion>>) {
        *self.pool.lock() = Arc::downgrade(pool);
    }

    /// Why the app cannot be cloned or started, as far as is known.
    pub fn failure(&self) -> Option<Error> {
        self.version.template_failure().or_else(|| self.failure.lock().clone())
    }

    /// Waits for the app's template. An app without one is started once, if it is new or has been failing.
    /// Returns false if the app could not be tried, because it needs a user in order to start.
    pub async fn try_start(&self) -> bool {
        if self.version.is_cloned() {
            self.version.template_made().await;
            return true;
        }
        if !self.needs_trial.swap(false, Relaxed) && self.failure.lock().is_none() {
            return true;
        }
        let settings = self.services.monitor.view(|config, _| {
            config.apps.get(&*self.app).map(|app| (app.lifetimes, config.private_relay))
        });
        let Some((Lifetimes { start_timeout, spares, .. }, private_relay)) = settings else {
            return true;
        };
        let context = self.new_context(InstanceId::random(), Weak::new());
        let serve = |connection| (self.services.on_connection)(context.clone(), connection);
        let trial = TrialStart { timeout: start_timeout, as_spare: spares > 0, private_relay };
        let tried = self.version.try_start(trial, serve).await;
        self.ended(&context, None);
        let was_tried = !matches!(tried, Ok(false));
        let failure = tried
            .err()
            .map(|error| error.prefixed(format_args!("app {:?} did not start", self.app)));
        if let Some(error) = &failure {
            tracing::error!("{error}");
        }
        *self.failure.lock() = failure;
        was_tried
    }

    /// See [`Version::keep_template`]. A template is never bound, so its monitor refuses it all data.
    pub fn keep_template(&self, renew: bool, app: &App) {
        let context = self.new_context(InstanceId::random(), Weak::new());
        let services = self.services.clone();
        let serve = move |connection| (services.on_connection)(context.clone(), connection);
        let pool = self.pool.clone();
        let assets = self.assets.clone();
        let replace_spares = move || {
            let pool = pool.lock().upgrade();
            if let Some(pool) = pool {
                pool.replace_spares();
            }
            assets.clear();
        };
        if renew && !self.version.is_cloned() && !app.route.static_paths.is_empty() {
            // A spare from before the reload would fill the cache with the old files again.
            replace_spares();
        } else if renew {
            self.assets.clear();
        }
        self.version.keep_template(renew, app.lifetimes, serve, replace_spares);
    }
}

impl Runtime for AppVersion {
    type Machine = Running;
    type Context = Arc<InstanceContext>;

    fn new_context(
        &self,
        id: InstanceId,
        instance: Weak<Instance<AppVersion>>,
    ) -> Arc<InstanceContext> {
        let stopper = Box::new(Stopper(instance.clone()));
        let monitor = self.services.factory.create(id, self.app.clone(), stopper);
        if self.holds_output {
            monitor.note_output_is_held();
        }
        Arc::new(InstanceContext {
            monitor,
            instance,
            command: OnceLock::new(),
            meter: Meter::default(),
            ownership: Mutex::default(),
            connections: ConnectionLimit::default(),
            sql_sessions: Default::default(),
            callees: Callees::default(),
            file_limit: FileLimit::default(),
        })
    }

    async fn launch(
        &self,
        context: &Arc<InstanceContext>,
        is_spare: bool,
    ) -> Result<Running, Ending> {
        let launched = Instant::now();
        let private_relay = self.services.monitor.view(|config, _| config.private_relay);
        let mut launch = Launch { awaited: !is_spare, private_relay, ..Launch::default() };
        let command = context.command.get().map(|launch| &launch.command);
        let streams = context
            .command
            .get()
            .map(|launch| std::mem::take(&mut *launch.streams.lock()))
            .unwrap_or_default();
        let streams: Vec<_> = streams.iter().map(AsFd::as_fd).collect();
        if let Some(command) = command {
            launch.awaited = false;
            launch.command = Some(&command.words);
            launch.term = command.terminal.as_ref().map(|(_, term)| &**term);
            launch.streams = command
                .terminal
                .as_ref()
                .map_or(Streams::Given(&streams), |(size, _)| Streams::Terminal(*size));
        }
        let wants_home = self.keeps_home && command.is_none_or(|command| command.with_home);
        if wants_home && command.is_none() && (is_spare || self.version.is_cloned()) {
            launch.awaits_home = true;
        } else if wants_home && context.monitor.is_bound() {
            launch.home = Some(Box::pin(context.open_home()).await?);
        }
        let home = launch.home.clone();
        Ok(self.running(self.version.launch(launch).await?, context, launched, home))
    }

    fn take_over(&self, context: &Arc<InstanceContext>, rewound: &Running) -> Option<Running> {
        if !rewound.context.monitor.pass_on_to(&context.monitor) {
            return None;
        }
        let private_relay = self.services.monitor.view(|config, _| config.private_relay);
        let machine = rewound.machine.successor(private_relay)?;
        context.meter.continue_from(&rewound.context.meter);
        Some(self.running(machine, context, Instant::now(), None))
    }

    fn ended(&self, context: &Arc<InstanceContext>, running: Option<&Running>) {
        context.monitor.end();
        context.callees.release();
        context.ownership.lock().take();
        // The output is kept first, so that an erasure that waits for this instance finds it.
        if let Some(running) = running {
            let user = context.instance.upgrade().and_then(|instance| instance.owner()?.user());
            self.services.outputs.keep(InstanceOutput::new(
                &context.monitor,
                user,
                &running.machine,
            ));
            context
                .meter
                .count_cpu_time(&self.app, running.machine.final_cpu_time().unwrap_or_default());
            if let Some(result) = running.machine.rewind_result() {
                METRICS.count_rewind(&self.app, result.map_err(Obstacle::name));
            }
        }
        context.monitor.mark_gone();
    }

    fn report_end(&self, context: &Arc<InstanceContext>, owner: &InstanceKey, reason: Reason) {
        // An app that cannot write is likely to have failed for that reason.
        let has_failed = matches!(reason, Reason::Exited | Reason::NotStarted);
        let reason = if has_failed && context.file_limit.get().is_some() {
            Reason::OverQuota
        } else {
            reason
        };
        // This happens once for each request, whose `use` entry says all that there is to say. The same holds for a command.
        if reason == Reason::Finished || reason == Reason::Exited && context.command.get().is_some()
        {
            return;
        }
        let id = context.monitor.id();
        tracing::info!("instance {id} of app {:?} has ended: {}", self.app, reason.text());
        let user = self.services.monitor.view(|_, people| people.user(owner.user()?).cloned());
        // A visitor's instance gets no entry, or anybody could fill the log.
        if user.is_some() || matches!(owner, InstanceKey::Class(Some(_))) {
            let mut entry =
                Entry::new(Event::End, "instance").by(user.as_ref()).because(reason.text());
            entry.app = Some(self.app.to_string());
            entry.instance = Some(id.to_string());
            self.services.recorder.note(entry);
        }
    }

    fn report_failed_start(&self, instance: InstanceId, failure: &StartFailure) {
        METRICS.count_start_failure(&self.app, Cause::of_start(failure.kind).name());
        // The failure begins with `app "NAME"`.
        tracing::error!("instance {instance} of {failure}");
        // Admins see the app's failure. One user's home may be the cause, and the lines after the first
        // may hold that user's data.
        if failure.kind != FailureKind::Exhausted && !self.keeps_home {
            let cause = failure.error.message().lines().next().unwrap_or_default();
            let error =
                Error::new(failure.kind.into(), cause).with_help("the server's log says more");
            self.failure.lock().get_or_insert(error);
        }
    }

    fn report_spare_miss(&self) {
        METRICS.count_spare_miss(&self.app);
    }

    fn report(&self, message: &str) {
        tracing::error!("{message}");
    }
}

impl InstanceContext {
    pub async fn open_home(&self) -> Result<PathBuf, Ending> {
        self.monitor.open_home().await.map_err(|error| Ending {
            cause: Error::wrap(Kind::Unavailable, error).prefixed("cannot open its home"),
            failure: Some(FailureKind::Exhausted),
        })
    }

    /// Binds the instance to whom it was claimed for.
    pub fn bind(&self, admitted: &Admitted<'_>, ownership: &Option<Arc<KeyOwnership>>) {
        self.ownership.lock().clone_from(ownership);
        self.monitor.bind(admitted);
    }
}

impl InstanceControl for Stopper {
    fn stop(&self, reason: EndReason) {
        let reason = match reason {
            EndReason::Revoked => Reason::Revoked,
            EndReason::Erased => Reason::Erased,
            EndReason::CallerEnded => Reason::Finished,
        };
        if let Some(instance) = self.0.upgrade() {
            instance.stop(reason, Duration::ZERO, Some(REVOKED_GRACE));
        }
    }
}
