//! One instance's sandbox or tender, behind an interface that is the same for both.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use config::{Health, format_size};
use errors::{Error, Kind};
use parking_lot::Mutex;
use privsep::{Exit, Process};
use sandbox::{Endpoint, Sandbox, Usage};
use scheduler::{Diagnosis, Ending, FailureKind};
use snapshot::Obstacle;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::connection::loopback;
use crate::error::failed_ending;
use crate::helper::InstanceHelper;
use crate::output::Output;
use crate::server::RunningServer;
use crate::spec::{ProgramSpec, VersionSpec};
use crate::traffic::Traffic;
use crate::unikernel::RunningUnikernel;
use crate::{InstanceConnection, Stream};

/// An instance helper that does not take a connection within this time is replaced.
const HELPER_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the file server has to save an app's open files when the app is killed.
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the init process may take to report its usage. It shares the app's CPU limit.
const USAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// For this long after a kill for lack of memory, that is taken to be the cause of a failure.
const OUT_OF_MEMORY_WINDOW: Duration = Duration::from_secs(5);

/// What one instance runs on.
pub struct Machine {
    pub(crate) spec: Arc<VersionSpec>,
    pub(crate) running_program: RunningProgram,
    output: Arc<Output>,
    private_relay: bool,
    pub(crate) is_successor: bool,
    /// Set once it is being rewound. It has the cause if that is known to have failed.
    pub(crate) rewind: Mutex<Option<Result<(), Obstacle>>>,
    /// Whether its sandbox or tender has been rewound, and so is no longer its own.
    pub(crate) is_rewound: AtomicBool,
    /// With `rewind`, the connections that a sandbox has made to the server.
    pub(crate) traffic: Traffic,
    /// A sandbox's instance helper, which is started when the sandbox first connects to ppce.
    pub(crate) helper: tokio::sync::Mutex<Option<InstanceHelper>>,
    pub(crate) asked_to_end: AtomicBool,
    exit_code: OnceLock<i32>,
    setup_error: OnceLock<Error>,
    /// When the kernel was last found to have killed a process for lack of memory.
    out_of_memory: watch::Sender<Option<Instant>>,
    has_file_server: AtomicBool,
    killed: Notify,
    /// The first thing that the instance has requested from ppce, such as a service.
    first_request: OnceLock<String>,
    /// Describes the request that the app is not ready for yet, and what to do about it.
    pub(crate) not_ready: Mutex<Option<String>>,
}

pub(crate) enum RunningProgram {
    Server(RunningServer),
    Unikernel(RunningUnikernel),
}

impl Machine {
    pub(crate) fn new(
        spec: Arc<VersionSpec>,
        running_program: RunningProgram,
        private_relay: bool,
    ) -> Machine {
        Machine {
            private_relay,
            is_successor: false,
            rewind: Mutex::default(),
            is_rewound: false.into(),
            traffic: Traffic::default(),
            helper: tokio::sync::Mutex::default(),
            output: Arc::default(),
            spec,
            running_program,
            asked_to_end: false.into(),
            exit_code: OnceLock::new(),
            setup_error: OnceLock::new(),
            out_of_memory: watch::Sender::default(),
            has_file_server: false.into(),
            killed: Notify::new(),
            first_request: OnceLock::new(),
            not_ready: Mutex::default(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.process().pid()
    }

    /// Opens a new connection to the app. This succeeds only if the instance is still alive.
    pub async fn connect(&self) -> io::Result<Stream> {
        match &self.running_program {
            RunningProgram::Server(running) => running.connect().await,
            RunningProgram::Unikernel(running) => running.connect().await,
        }
    }

    /// Takes the connection that a spare opened ahead of time. Unlike a new connection, it does not
    /// show that the instance is still alive.
    pub fn take_preopened(&self) -> Option<Stream> {
        match &self.running_program {
            RunningProgram::Server(running) => running.take_preopened(),
            RunningProgram::Unikernel(running) => running.take_preopened(),
        }
    }

    /// Whether a connection has ended because the app died, and not because the app closed it.
    pub async fn has_crashed(&self) -> bool {
        match &self.running_program {
            RunningProgram::Server(running) => running.sandbox.has_crashed().await,
            RunningProgram::Unikernel(running) => running.has_crashed().await,
        }
    }

    /// Returns the instance's recent output, which may contain a user's data.
    pub fn output(&self) -> &Arc<Output> {
        &self.output
    }

    /// Waits for the other end of a command's terminal.
    pub async fn terminal(&self) -> &OwnedFd {
        match &self.running_program {
            RunningProgram::Server(running) => running.terminal.wait().await,
            RunningProgram::Unikernel(_) => std::future::pending().await,
        }
    }

    /// Asks a sandbox how much scratch space it uses, and whether it has run out of memory.
    pub async fn measure_usage(&self) -> Usage {
        let Some(sandbox) = self.sandbox() else { return Usage::default() };
        timeout(USAGE_TIMEOUT, sandbox.measure_usage())
            .await
            .unwrap_or_else(|_| sandbox.last_usage())
    }

    /// How many of its processes are known to have been killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        self.sandbox().map_or(0, |sandbox| sandbox.last_usage().oom_kills)
    }

    /// Signals each new kill for lack of memory, with the time at which it was found.
    pub fn watch_out_of_memory(&self) -> watch::Receiver<Option<Instant>> {
        self.out_of_memory.subscribe()
    }

    /// Whether a process has been killed for lack of memory just now.
    pub fn is_out_of_memory(&self) -> bool {
        self.out_of_memory.borrow().is_some_and(|time| time.elapsed() < OUT_OF_MEMORY_WINDOW)
    }

    /// The CPU time of all its processes, once it has ended.
    pub fn final_cpu_time(&self) -> Option<Duration> {
        self.process().final_cpu_time()
    }

    /// How it ended, as a shell would show it.
    pub fn exit_code(&self) -> Option<i32> {
        self.exit_code.get().copied()
    }

    /// Why its program could not be run, if that is how it ended.
    pub fn setup_error(&self) -> Option<&Error> {
        self.setup_error.get()
    }

    /// Describes a kill for lack of memory.
    pub fn out_of_memory_text(&self) -> String {
        format!(
            "ran out of memory: its `memory` is {}",
            format_size(self.spec.workload.memory.value)
        )
    }

    /// Does the instance's background work, and returns when the instance is gone. `handler` serves
    /// each connection that the instance makes to ppce.
    pub async fn run(&self, handler: impl Fn(InstanceConnection)) -> Ending {
        let connected = |address, stream| {
            self.record_request(Endpoint::Address(address));
            handler(match self.spec.listeners.at(address) {
                Some(listener) => InstanceConnection::Service(listener.clone(), stream),
                None => InstanceConnection::Api(stream),
            });
        };
        let on_out_of_memory = || {
            self.output.note(format_args!(
                "a process was killed, as the instance {}",
                self.out_of_memory_text()
            ));
            self.output.note_failure();
            self.out_of_memory.send_replace(Some(Instant::now()));
        };
        let exit = match &self.running_program {
            RunningProgram::Server(running) => {
                let on_connection = async |door, socket: OwnedFd| match door {
                    Endpoint::FileServer => {
                        self.record_request(door);
                        self.has_file_server.store(true, Ordering::Relaxed);
                        handler(InstanceConnection::Files(socket, self.pid()))
                    }
                    Endpoint::Address(address) if self.private_relay => {
                        self.record_request(door);
                        Box::pin(self.pass_to_helper(address, socket, &handler)).await
                    }
                    Endpoint::Address(address) => {
                        let stream = if self.spec.workload.rewinds {
                            self.traffic.track(socket)
                        } else {
                            TcpStream::from_std(socket.into()).map(Stream::Socket)
                        };
                        if let Ok(stream) = stream {
                            connected(address, stream);
                        }
                    }
                };
                let kill_after_saving = async {
                    self.killed.notified().await;
                    let _ = Box::pin(timeout(SAVE_TIMEOUT, async {
                        running.sandbox.kill_app().await;
                        std::future::pending::<()>().await
                    }))
                    .await;
                    self.process().kill();
                    std::future::pending().await
                };
                tokio::select! {
                biased;
                exit = running.run(&self.output, on_connection, on_out_of_memory) => exit,
                never = kill_after_saving => never,
                }
            }
            RunningProgram::Unikernel(running) => {
                running
                    .run(&self.output, |port, stream| connected(loopback(port), stream), &handler)
                    .await
            }
        };
        let Some(exit) = exit else {
            self.is_rewound.store(true, Ordering::Relaxed);
            let _ = self.exit_code.set(0);
            return Ending { cause: Error::new(Kind::Upstream, "it was rewound"), failure: None };
        };
        let name = match &self.spec.program {
            ProgramSpec::Server(_) if self.is_command() => "the command",
            ProgramSpec::Server(server) => server.name(),
            ProgramSpec::Unikernel(_) => "the unikernel",
        };
        let _ = self.exit_code.set(exit.code());
        let ending = match exit {
            Exit::Failed(error) => {
                let ending = failed_ending(error);
                let _ = self.setup_error.set(ending.cause.clone());
                ending
            }
            exit if exit.code() != 0 && self.is_out_of_memory() => Ending {
                cause: Error::new(Kind::Upstream, format!("it {}", self.out_of_memory_text())),
                failure: Some(FailureKind::OutOfMemory),
            },
            exit => Ending {
                cause: Error::new(Kind::Upstream, format!("{name} {exit}")),
                failure: (exit.code() != 0).then_some(FailureKind::Failed),
            },
        };
        if !self.asked_to_end.load(Ordering::Relaxed) {
            self.output.note(&ending.cause);
            if ending.failure.is_some() {
                self.output.note_failure();
            }
        }
        ending
    }

    /// Returns when the app accepts connections. With `preopen`, a unikernel's first one is kept for later.
    pub(crate) async fn until_listening(&self, preopen: bool) {
        match &self.running_program {
            RunningProgram::Server(running) => running.ready().await,
            RunningProgram::Unikernel(running) => running.ready(preopen).await,
        }
    }

    pub fn health(&self) -> &Health {
        &self.spec.workload.health
    }

    async fn pass_to_helper(
        &self,
        address: SocketAddr,
        socket: OwnedFd,
        handler: &impl Fn(InstanceConnection),
    ) {
        let mut helper = self.helper.lock().await;
        if helper.as_ref().is_none_or(InstanceHelper::has_died) {
            let started = InstanceHelper::start(
                &self.spec.host,
                &self.spec.listeners,
                None,
                self.spec.workload.rewinds,
            );
            *helper = match started {
                Ok((helper, channel)) => {
                    handler(InstanceConnection::Helper(channel));
                    Some(helper)
                }
                Err(_) => None,
            };
        }
        if let Some(serving) = &*helper
            && timeout(HELPER_TIMEOUT, serving.pass(address, socket)).await.is_err()
        {
            *helper = None;
        }
    }

    fn record_request(&self, door: Endpoint) {
        if self.needs_user() {
            return;
        }
        let wanted = match door {
            Endpoint::Address(address) => match self.spec.listeners.at(address) {
                Some(listener) if listener.endpoint.admits_spares => return,
                Some(listener) => format!("service {:?}", listener.endpoint.service()),
                None => "the instance API".to_owned(),
            },
            Endpoint::FileServer => sandbox::DATA.to_owned(),
        };
        let _ = self.first_request.set(wanted);
    }

    /// Whether the instance has requested data, a call, or a service that a spare may not use.
    pub(crate) fn needs_user(&self) -> bool {
        self.first_request.get().is_some()
    }

    pub(crate) fn sandbox(&self) -> Option<&Sandbox> {
        match &self.running_program {
            RunningProgram::Server(running) => Some(&running.sandbox),
            RunningProgram::Unikernel(_) => None,
        }
    }

    fn is_command(&self) -> bool {
        matches!(&self.running_program, RunningProgram::Server(running) if running.is_command)
    }

    pub(crate) fn is_copy(&self) -> bool {
        matches!(&self.running_program, RunningProgram::Server(running) if running.is_copy)
    }

    pub async fn terminate(&self) {
        self.asked_to_end.store(true, Ordering::Relaxed);
        match &self.running_program {
            // The init process reaps the app, so that its CPU time is counted.
            RunningProgram::Server(running)
                if running.is_copy
                    && self
                        .spec
                        .workload
                        .cloning()
                        .is_some_and(|cloning| cloning.ends_abruptly) =>
            {
                running.sandbox.kill_app().await
            }
            RunningProgram::Server(running) => running.sandbox.terminate().await,
            // Solo5 has no way to ask a guest to end.
            RunningProgram::Unikernel(running) => running.tender.process.kill(),
        }
    }

    /// Kills the instance, after saving what the app has written to files under /data.
    pub fn kill(&self) {
        if self.has_file_server.load(Ordering::Relaxed) {
            self.killed.notify_one()
        } else {
            self.process().kill()
        }
    }

    /// Returns what to add to the error about a failed start. It includes the instance's last
    /// output.
    pub fn diagnosis(&self, has_user: bool) -> Diagnosis {
        let detail = self.output.tail().map(|tail| format!("its last output: {tail}"));
        let help = match (self.first_request.get(), &*self.not_ready.lock()) {
            _ if self.is_out_of_memory() => "raise `memory`".to_owned(),
            (_, Some(response)) => response.clone(),
            (Some(wanted), _) if !has_user => format!(
                "it asked for {wanted} as it started, when it had no user; a spare or a template gets no data, and \
                 only a service that `holds` nothing and has the app's own `label`; \
                 have it wait for its first request, or do without `spares` and `clone`"
            ),
            (Some(wanted), _) => format!(
                "it asked for {wanted} as it started; `ppce audit list` shows whether that was refused"
            ),

            (None, None) => self.help(),
        };
        Diagnosis { detail, help: Some(help) }
    }

    fn help(&self) -> String {
        match (&self.spec.program, &self.running_program) {
            (ProgramSpec::Server(server), RunningProgram::Server(running)) => {
                let has_exited = self.exit_code().is_some();
                server.help(running, &self.spec.host, has_exited)
            }
            (ProgramSpec::Unikernel(unikernel), _) => unikernel.help(),
            (ProgramSpec::Server(_), RunningProgram::Unikernel(_)) => String::new(),
        }
    }

    fn process(&self) -> &Process {
        match &self.running_program {
            RunningProgram::Server(running) => running.sandbox.process(),
            RunningProgram::Unikernel(running) => &running.tender.process,
        }
    }
}
