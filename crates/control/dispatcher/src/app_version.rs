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
use runtime::{Host, InstanceConnection, Launch, Machine, TrialStart, Version};
use sandbox::Streams;
use scheduler::{Diagnosis, Ending, FailureKind, Instance, Pool, Reason, Runtime, StartFailure};
use store::Recorder;
use telemetry::InstanceId;
use telemetry::metrics::METRICS;

use crate::callees::Callees;
use crate::command::CommandLaunch;
use crate::connections::ConnectionLimit;
use crate::denied::Cause;
use crate::home_quota::{FileLimit, FullHomes, QuotaWatch};
use crate::meter::Meter;
use crate::outputs::{InstanceOutput, Outputs};
use crate::refusals;
use crate::sampler::Sampler;
use crate::start_queue::StartQueue;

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
    monitor: Administration,
    factory: InstanceFactory,
    recorder: Recorder,
    /// Serves a connection that an instance has made.
    on_connection: OnConnection,
    pub outputs: Outputs,
    pub sampler: Sampler,
    full_homes: FullHomes,
    /// Each instance takes this for reading before it is asked to end.
    pub stops: Arc<tokio::sync::RwLock<()>>,
}

pub(crate) struct AppVersion {
    services: Arc<InstanceServices>,
    app: Arc<str>,
    pub version: Version,
    keeps_home: bool,
    pub start_queue: StartQueue,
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
    pub callees: Callees<AppVersion>,
    pub file_limit: FileLimit,
}

/// An instance that has been launched.
pub(crate) struct Running {
    pub machine: Machine,
    services: Arc<InstanceServices>,
    context: Arc<InstanceContext>,
    launched: Instant,
    home: Option<PathBuf>,
    failure: Arc<Mutex<Option<Error>>>,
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
        AppVersion {
            services,
            app: app.name.as_str().into(),
            version,
            keeps_home: app.keeps_home(),
            start_queue: StartQueue::default(),
            pool: Arc::default(),
            failure: Arc::default(),
            needs_trial: needs_trial.into(),
        }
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
    pub async fn try_start(&self) {
        if self.version.is_cloned() {
            return self.version.template_made().await;
        }
        if !self.needs_trial.swap(false, Relaxed) && self.failure.lock().is_none() {
            return;
        }
        let settings = self.services.monitor.view(|config, _| {
            config.apps.get(&*self.app).map(|app| (app.lifetimes, config.private_relay))
        });
        let Some((Lifetimes { start_timeout, spares, .. }, private_relay)) = settings else {
            return;
        };
        let context = self.new_context(InstanceId::random(), Weak::new());
        let serve = |connection| (self.services.on_connection)(context.clone(), connection);
        let trial = TrialStart { timeout: start_timeout, as_spare: spares > 0, private_relay };
        let tried = self.version.try_start(trial, serve).await;
        self.ended(&context, None);
        let failure = tried
            .err()
            .map(|error| error.prefixed(format_args!("app {:?} did not start", self.app)));
        if let Some(error) = &failure {
            tracing::error!("{error}");
        }
        *self.failure.lock() = failure;
    }

    /// See [`Version::keep_template`]. A template is never bound, so its monitor refuses it all data.
    pub fn keep_template(&self, renew: bool, lifetimes: Lifetimes) {
        let context = self.new_context(InstanceId::random(), Weak::new());
        let services = self.services.clone();
        let serve = move |connection| (services.on_connection)(context.clone(), connection);
        let pool = self.pool.clone();
        let replace_spares = move || {
            let pool = pool.lock().upgrade();
            if let Some(pool) = pool {
                pool.replace_spares();
            }
        };
        self.version.keep_template(renew, lifetimes, serve, replace_spares);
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
        Arc::new(InstanceContext {
            monitor: self.services.factory.create(
                id,
                self.app.clone(),
                Box::new(Stopper(instance.clone())),
            ),
            instance,
            command: OnceLock::new(),
            meter: Meter::default(),
            ownership: Mutex::default(),
            connections: ConnectionLimit::default(),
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
        if self.keeps_home && command.is_none_or(|command| command.with_home) {
            let failed = |error| Ending {
                cause: Error::wrap(Kind::Unavailable, error).prefixed("cannot open its home"),
                failure: Some(FailureKind::Exhausted),
            };
            launch.home = Some(Box::pin(context.monitor.open_home()).await.map_err(failed)?);
        }
        let home = launch.home.clone();
        Ok(Running {
            machine: self.version.launch(launch).await?,
            services: self.services.clone(),
            context: context.clone(),
            launched,
            home,
            failure: self.failure.clone(),
        })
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

impl Running {
    async fn enforce_quota(&self) -> std::convert::Infallible {
        if let Some(home) = &self.home {
            // The launcher reports the pid a moment after the launch.
            let pid = loop {
                match self.machine.pid() {
                    Some(pid) => break pid,
                    None => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            };
            let watch = QuotaWatch {
                monitor: &self.services.monitor,
                instance: &self.context.monitor,
                file_limit: &self.context.file_limit,
                full_homes: &self.services.full_homes,
                home,
                pid,
            };
            Box::pin(watch.run()).await;
            if let Some(instance) = self.context.instance.upgrade() {
                instance.stop(Reason::OverQuota, Duration::ZERO, Some(Duration::ZERO));
            }
        }
        std::future::pending().await
    }
}

impl Running {
    fn is_command(&self) -> bool {
        self.context.command.get().is_some()
    }

    async fn watch_memory(&self) -> std::convert::Infallible {
        let mut kills = self.machine.watch_out_of_memory();
        while kills.changed().await.is_ok() {
            self.report_oom_kills();
        }
        std::future::pending().await
    }

    fn report_oom_kills(&self) {
        let monitor = &self.context.monitor;
        if self.context.meter.count_oom_kills(monitor.app(), self.machine.oom_kills())
            && tasks::may_log("out_of_memory")
        {
            let text = self.machine.out_of_memory_text();
            tracing::warn!(
                "a process was killed, as instance {} of app {:?} {text}",
                monitor.id(),
                monitor.app()
            );
        }
    }
}

impl scheduler::Machine for Running {
    async fn run(&self) -> Ending {
        let serve = |connection| (self.services.on_connection)(self.context.clone(), connection);
        let ending = tokio::select! {
            biased;
            ending = self.machine.run(serve) => ending,
            never = self.enforce_quota() => match never {},
            never = self.watch_memory() => match never {},
        };
        self.report_oom_kills();
        if ending.failure == Some(FailureKind::OutOfMemory) {
            return ending;
        }
        // A command's failure says nothing about whether the app starts.
        let ending = Ending { failure: ending.failure.filter(|_| !self.is_command()), ..ending };
        // An exit status can carry data too.
        if self.context.monitor.has_had_data() {
            Ending { cause: Error::new(Kind::Upstream, "it ended"), ..ending }
        } else {
            ending
        }
    }

    async fn ready(&self, is_spare: bool) -> Result<(), Error> {
        if self.is_command() {
            return Ok(());
        }
        let monitor = &self.context.monitor;
        let hide = |why| {
            if monitor.has_had_data() {
                Error::new(Kind::Upstream, "a request of ppce's own failed")
            } else {
                why
            }
        };
        self.machine.ready(is_spare).await.map_err(hide)?;
        self.failure.lock().take();
        let took = self.launched.elapsed();
        self.services.sampler.count_start(monitor.app(), took);
        METRICS.count_start(monitor.app(), took.as_secs_f64());
        Ok(())
    }

    fn health_interval(&self) -> Option<Duration> {
        let health = self.machine.health();
        health.path.as_ref().filter(|_| !self.is_command()).map(|_| health.interval)
    }

    async fn is_healthy(&self) -> bool {
        self.machine.is_healthy().await
    }

    async fn cpu_time(&self) -> Duration {
        let Some(pid) = self.machine.pid() else { return Duration::ZERO };
        tasks::blocking(move || sandbox::cpu_time(pid)).await
    }

    async fn terminate(&self) {
        drop(self.services.stops.read().await);
        self.machine.terminate().await;
    }

    fn kill(&self) {
        self.machine.kill();
    }

    fn diagnosis(&self) -> Diagnosis {
        let monitor = &self.context.monitor;
        // The output is taken before the check, because data may reach the instance at any moment.
        let diagnosis = self.machine.diagnosis(monitor.is_bound());
        let cause = refusals::by_label(monitor).map(|(what, refusal)| {
            format!(
                "{what} was refused as it started: {}; `ppce audit list` has the whole entry",
                refusals::describe_for_log(&refusal)
            )
        });
        if !monitor.has_had_data() {
            return Diagnosis { help: cause.or(diagnosis.help), ..diagnosis };
        }
        let detail = format!("its output may hold a user's data: see `ppce logs {}`", monitor.id());
        Diagnosis { detail: Some(detail), help: cause }
    }
}
