//! Runs a command in a new instance of an app, for `ppce exec` or for a job.

use std::os::fd::OwnedFd;
use std::time::Duration;

use audit::{Actor, Event};
use errors::{Error, Kind};
use monitor::{Administration, Admitted, CommandRequest};
use parking_lot::Mutex;
use scheduler::{Lease, Reason};
use telemetry::InstanceId;
use telemetry::metrics::METRICS;

use crate::app_version::AppVersion;
use crate::command::{Command, CommandLaunch};
use crate::dispatcher::Dispatcher;
use crate::instances::at_limit;
use crate::node::{Call, Choice, Locality, Located};
use crate::snapshot::UpstreamSource;

/// A command is cut to this many characters in the audit log.
const MAX_LOGGED: usize = 2000;
/// How the error for a command that only another node can run begins. Only its text crosses between nodes.
const NOT_HERE: &str = "this node cannot run it";

/// A command that has been launched. Dropping this ends it.
pub struct RunningCommand(Lease<AppVersion>);

impl RunningCommand {
    pub fn id(&self) -> InstanceId {
        self.0.id()
    }

    /// The other end of the command's terminal. Returns None if the command has ended without one.
    pub async fn terminal(&self) -> Option<&OwnedFd> {
        tokio::select! {
            biased;
            terminal = self.0.machine()?.machine.terminal() => Some(terminal),
            () = self.0.gone() => None,
        }
    }

    /// Waits for the command's exit status. It is an error if the command did not end by itself.
    pub async fn wait(&self) -> Result<i32, Error> {
        self.0.gone().await;
        let machine = self.0.machine().map(|running| &running.machine);
        if let Some(error) = machine.and_then(|machine| machine.setup_error()) {
            return Err(error.clone());
        }
        match (self.0.end_reason(), machine.and_then(|machine| machine.exit_code())) {
            (Some(Reason::Exited), Some(code)) => Ok(code),
            (reason, _) => Err(Error::new(
                Kind::Upstream,
                format!("the command was ended: {}", reason.map_or("", Reason::text)),
            )),
        }
    }
}

impl Dispatcher {
    /// Runs the operator's command. `streams` is empty for a terminal, and otherwise has all three.
    ///
    /// Asking for the monitor's handle keeps the portal, which has a dispatcher, from calling this.
    pub async fn exec(
        &self,
        _: &Administration,
        command: Command,
        streams: Vec<OwnedFd>,
        operator: &str,
    ) -> Result<RunningCommand, Error> {
        let words = serde_json::to_string(&command.words).unwrap_or_default();
        let running = self
            .launch_command(command, streams, operator, ("exec", &format!("{words:.MAX_LOGGED$}")))
            .await?;
        // The audit log has each of its later reads, and this covers the label that it starts with.
        let monitor = &running.0.context().monitor;
        self.monitor
            .authorize_output(
                &Actor::Operator(operator.to_owned()),
                monitor.app(),
                monitor.id(),
                &monitor.label(),
            )
            .await?;
        Ok(running)
    }

    /// Runs a job once, on this node if it can, and reports the result.
    pub async fn run_job(&self, _: &Administration, name: &str) {
        let mut result = self.run_job_here(name).await;
        for peer in self.active_peers() {
            if result.as_ref().is_err_and(|error| {
                error.kind() == Kind::Conflict && error.message().starts_with(NOT_HERE)
            }) {
                result = self.call_peer(&peer, &Call::Job(name.to_owned())).await;
            }
        }
        let outcome = if result.is_ok() { "succeeded" } else { "failed" };
        METRICS.count_job_run(name, outcome);
        let mut entry = Actor::System.entry(Event::Manage, "job end").on(name).because(outcome);
        entry.app = self.snapshot().config.jobs.get(name).map(|job| job.app.clone());
        self.store.recorder().note(entry);
        match result {
            Ok(()) => tracing::info!("job {name:?} has succeeded"),
            Err(error) => tracing::error!("job {name:?} has failed: {error}"),
        }
    }

    pub(crate) async fn run_job_here(&self, name: &str) -> Result<(), Error> {
        let job = self.snapshot().config.jobs.get(name).cloned();
        let job = job.ok_or_else(|| Error::not_found("it is no longer in the configuration"))?;
        let command = Command {
            app: job.app,
            user: job.user,
            words: job.command,
            with_home: job.home,
            terminal: None,
        };
        let running =
            self.launch_command(command, Vec::new(), &format!("job {name}"), ("job", name)).await?;
        // An exit status can carry data, so it is only in the instance's own output.
        let failed = |why: &str| {
            Error::new(Kind::Upstream, why).with_help(format!("see `ppce logs {}`", running.id()))
        };
        match tokio::time::timeout(job.timeout.unwrap_or(Duration::MAX), running.wait()).await {
            Ok(result) => result.and_then(|code| {
                if code == 0 { Ok(()) } else { Err(failed("its exit status is not 0")) }
            }),
            Err(_) => {
                running.0.stop(Reason::Stopped, Duration::ZERO, None);
                running.0.gone().await;
                Err(failed("it took longer than its `timeout`"))
            }
        }
    }

    /// `logged` is the action and the target of the audit entry that comes before the launch.
    async fn launch_command(
        &self,
        command: Command,
        streams: Vec<OwnedFd>,
        operator: &str,
        logged: (&str, &str),
    ) -> Result<RunningCommand, Error> {
        self.monitor.refresh().await?;
        let snapshot = self.snapshot();
        let name = &*command.app;
        let served = snapshot.served(name).ok_or_else(|| snapshot.config.no_such_app(name))?;
        let source =
            served.source.as_ref().map_err(|error| error.clone().with_kind(Kind::Unavailable))?;
        let (UpstreamSource::Instances(_, pool), Some(_)) = (source, served.app.workload.server())
        else {
            return Err(Error::invalid(format!("app {name:?} has no sandbox to run a command in"))
                .with_help("name an app with a `command` or an `image`"));
        };
        if command.with_home && !served.app.keeps_home() {
            return Err(Error::invalid(format!("app {name:?} keeps no homes")));
        }
        if command.words.first().is_none_or(String::is_empty) {
            return Err(Error::invalid("the command is empty"));
        }
        let not_here = || {
            Error::conflict(format!(
                "{NOT_HERE}, because of its `ceiling` or because another has the user's home"
            ))
            .with_help("run it on another node")
        };
        let request = CommandRequest {
            app: name,
            user: &command.user,
            operator,
            with_home: command.with_home,
        };
        let (key, level) = self.monitor.admit_user(name, &command.user, |admitted| {
            (admitted.admission().key().clone(), admitted.level().to_owned())
        })?;
        let key = if command.with_home { key } else { policy::InstanceKey::Fresh(key.user()) };
        let _held = match self.locality(&snapshot, name, &key, &level) {
            Locality::Here(ownership) => Located::Here(ownership),
            Locality::Unknown => {
                match self.locate(&served.app, &key, &level, Choice::Made, &[]).await? {
                    here @ Located::Here(_) => here,
                    _ => return Err(not_here()),
                }
            }
        };
        let launch = CommandLaunch { command: command.clone(), streams: Mutex::new(streams) };
        let start = |admitted: &Admitted<'_>| {
            let key = admitted.admission().key();
            let Locality::Here(ownership) =
                self.locality(&self.snapshot(), name, key, admitted.level())
            else {
                return Err(not_here());
            };
            let lease = pool.start_command(key, |context| {
                let _ = context.command.set(launch);
                context.bind(admitted, &ownership);
            });
            lease.map_err(|why| at_limit(name, why))
        };
        let lease = self.monitor.admit_command(&request, logged, start).await??;
        lease.ready().await?;
        Ok(RunningCommand(lease))
    }
}
