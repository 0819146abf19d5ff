//! One version of an app, from which its instances are launched.

use std::path::PathBuf;
use std::sync::Arc;

use config::{App, Invalid, Lifetimes, Program};
use errors::Error;
use parking_lot::Mutex;
use privsep::{Cgroups, Limits};
use scheduler::Ending;
use tokio::task::AbortHandle;

use crate::connection::ServiceListeners;
use crate::error::failed_ending;
use crate::machine::RunningProgram;
use crate::server::ServerSpec;
use crate::spec::{InstanceIdentity, ProgramSpec, VersionSpec};
use crate::template_slot::TemplateSlot;
use crate::unikernel::UnikernelSpec;
use crate::{Host, InstanceConnection, Launch, Machine, TrialStart, template};

/// One version of one app, ready to be started any number of times.
pub struct Version {
    spec: Arc<VersionSpec>,
    /// The task that keeps the app's template up to date.
    template_task: Mutex<Option<AbortHandle>>,
}

impl Version {
    pub(crate) fn new(host: &Arc<Host>, app: &App) -> Result<Version, Invalid> {
        let workload = app.workload.clone();
        let limits = Limits {
            memory: Some(workload.memory.value),
            millicores: workload.cpu.map(|cores| (cores * 1000.0).round() as u32),
            processes: None,
        };
        let need = |key: &str, written: bool| {
            let message =
                format!("this host gives ppce no {key} cgroup, so the limit cannot be enforced");
            let lacking =
                Invalid::new(key, message).help(format!("{}; or remove the key", Cgroups::HELP));
            if written && !host.cgroups.has(key) { Err(lacking) } else { Ok(()) }
        };
        need("cpu", workload.cpu.is_some())?;
        let authority =
            workload.server().map(|_| host.authorities.for_services(&workload.services));
        let authority = authority.transpose()?.flatten();
        let listeners = ServiceListeners::new(
            &workload.services,
            authority.as_ref().map(|authority| &authority.identity),
        );
        let program =
            match &workload.program {
                Program::Server(server) => {
                    need("memory", workload.memory.written)?;
                    ProgramSpec::Server(Box::new(ServerSpec::new(
                        host,
                        server,
                        &workload,
                        limits,
                        authority.as_deref(),
                    )?))
                }
                Program::Unikernel(unikernel) => ProgramSpec::Unikernel(Box::new(
                    UnikernelSpec::new(host, unikernel, &workload, limits, listeners.clone())?,
                )),
                Program::Backends(_) => {
                    return Err(Invalid::new("backends", "ppce runs nothing for this app"));
                }
            };
        let spec = Arc::new(VersionSpec {
            host: host.clone(),
            app: app.name.clone(),
            template_slot: TemplateSlot::default(),
            authority: app.route.inner_host().to_owned(),
            workload,
            listeners,
            program,
            identity: InstanceIdentity {
                per: app.policy.per,
                label: app.policy.label.clone(),
                is_tcp: app.route.tcp.is_some(),
                has_local_host: app.route.local_host.is_some(),
            },
        });
        Ok(Version { spec, template_task: Mutex::default() })
    }

    /// Starts the task that builds templates, if the app is cloned. A running task is restarted
    /// only if `rebuild` is set.
    ///
    /// `handler` serves the app's connections to ppce until it is frozen. `on_replaced` is called
    /// whenever a template has replaced an earlier one.
    pub fn keep_template(
        &self,
        rebuild: bool,
        lifetimes: Lifetimes,
        handler: impl Fn(InstanceConnection) + Send + Sync + 'static,
        on_replaced: impl Fn() + Send + Sync + 'static,
    ) {
        let mut template_task = self.template_task.lock();
        if self.spec.workload.cloning().is_some() && (rebuild || template_task.is_none()) {
            if let Some(task) = template_task.take() {
                task.abort();
            }
            self.spec.template_slot.expect_new();
            let keep = template::keep(self.spec.clone(), lifetimes, Box::new(handler), on_replaced);
            *template_task = Some(tokio::spawn(keep).abort_handle());
        }
    }

    /// Waits for the template that is being built, if there is one.
    pub async fn template_made(&self) {
        if self.template_task.lock().is_some() {
            self.spec.template_slot.until_outcome().await;
        }
    }

    /// Returns why the last attempt to build a template failed, if it did.
    pub fn template_failure(&self) -> Option<Error> {
        self.spec.template_slot.failure()
    }

    pub fn is_cloned(&self) -> bool {
        self.spec.workload.cloning().is_some()
    }

    /// Starts an instance without a user, and ends it once it is ready.
    ///
    /// Returns false if the trial shows nothing, because the app has failed after requesting something that
    /// needs a user. For a spare, that is an error.
    pub async fn try_start(
        &self,
        TrialStart { timeout, as_spare, private_relay }: TrialStart,
        handler: impl Fn(InstanceConnection),
    ) -> Result<bool, Error> {
        let awaits_home = as_spare && self.spec.workload.server().is_some_and(|it| it.home);
        let launch = Launch { private_relay, awaits_home, ..Launch::default() };
        let machine = self.launch(launch).await.map_err(|ending| ending.cause)?;
        let result = tokio::select! {
            biased;
            ending = machine.run(handler) => Err(ending.cause),
            ready = machine.ready_within(timeout, as_spare) => ready,
        };
        let has_user = false;
        match result {
            Err(cause) if as_spare || !machine.needs_user() => {
                Err(machine.diagnosis(has_user).add_to(cause))
            }
            result => Ok(result.is_ok()),
        }
    }

    /// Whether the instances of the two versions are interchangeable.
    pub fn same_as(&self, other: &Version) -> bool {
        self.spec.workload == other.spec.workload
            && self.spec.program == other.spec.program
            && self.spec.identity == other.spec.identity
    }

    pub(crate) fn copied_directories(&self) -> Vec<PathBuf> {
        let ProgramSpec::Server(server) = &self.spec.program else { return Vec::new() };
        server.copied_directories()
    }

    /// Returns the host paths that a sandbox sees besides the system's, or `None` for a unikernel.
    pub fn visible(&self) -> Option<&[PathBuf]> {
        match &self.spec.program {
            ProgramSpec::Server(server) => Some(server.visible()),
            ProgramSpec::Unikernel(_) => None,
        }
    }

    /// The port on which the app listens inside an instance.
    pub fn port(&self) -> u16 {
        match &self.spec.program {
            ProgramSpec::Server(server) => server.port(),
            ProgramSpec::Unikernel(unikernel) => unikernel.port(),
        }
    }

    pub(crate) fn spec(&self) -> Arc<VersionSpec> {
        self.spec.clone()
    }

    pub fn has_image(&self) -> bool {
        self.spec.workload.image().is_some()
    }

    /// Whether each instance is a virtual machine.
    pub fn is_vm(&self) -> bool {
        matches!(&self.spec.program, ProgramSpec::Unikernel(unikernel) if unikernel.is_vm())
    }

    pub async fn launch(&self, launch: Launch<'_>) -> Result<Machine, Ending> {
        let VersionSpec { app, host, program, workload, template_slot, .. } = &*self.spec;
        let private_relay = launch.private_relay;
        let running_program = match program {
            ProgramSpec::Server(server)
                if workload.cloning().is_some() && launch.command.is_none() =>
            {
                Box::pin(template_slot.copy(app, host, server, launch.awaited))
                    .await
                    .map(RunningProgram::Server)
            }
            ProgramSpec::Server(server) => {
                server.launch(host, launch).await.map(RunningProgram::Server)
            }
            ProgramSpec::Unikernel(unikernel) => {
                unikernel.launch(host, private_relay).await.map(RunningProgram::Unikernel)
            }
        };
        match running_program {
            Ok(running_program) => {
                Ok(Machine::new(self.spec.clone(), running_program, private_relay))
            }
            Err(error) => Err(failed_ending(error)),
        }
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        if let Some(task) = self.template_task.lock().take() {
            task.abort();
        }
    }
}
