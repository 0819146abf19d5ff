//! The event loop of a sandbox's init process while the app runs.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use privsep::cgroup::OomCounter;
use privsep::launcher::clear_child_signal;
use privsep::{Child, Context, Error, Exit, procfs};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use snapshot::{FreezeTarget, RestoredCopy, freeze, measure_working_set};

use super::app::AppProcess;
use super::files::{self, DataMount};
use super::late_home::LateHome;
use super::listen_call::ListenCall;
use super::network;
use super::report::send_report;
use super::rewind::{ForwardedPorts, RewindableCopy};
use crate::Endpoint;
use crate::paths::{DATA, SCRATCH_DIRS};
use crate::protocol::{FreezeOptions, Inspection, Report, Request, RewindProgress, Usage};

/// The init process connects early only if the app listens within this time. For a slower app, the
/// gain is too small to matter.
const EARLY_CONNECT_WINDOW: Duration = Duration::from_millis(10);

/// The descriptors that the event loop polls, besides the channel to the server.
pub(super) struct WatchedFds<'a> {
    pub start: StartKind<'a>,
    pub exits: &'a OwnedFd,
    /// Each forwarded address, with its listening socket.
    pub forwarded_ports: Vec<(SocketAddr, OwnedFd)>,
    pub files: Option<DataMount>,
    pub oom_counter: Option<OomCounter>,
    pub late_home: Option<LateHome>,
}

/// How the app was started, which decides how the init process learns that it is ready.
pub(super) enum StartKind<'a> {
    /// The app was executed. The descriptor is the seccomp listener that reports its calls to
    /// `listen`.
    Cold(&'a OwnedFd),
    /// The app was restored from a snapshot, and is ready when its hooks have run.
    Copy(RestoredCopy),
}

struct Supervisor {
    port: u16,
    address: Option<SocketAddr>,
    /// If the app listens before this time, the `Listening` report carries a connection to it.
    connect_until: Option<Instant>,
    reported_other_port: bool,
    stopping: bool,
    /// The app's processes are being killed, while the file server lives on.
    killing: bool,
    has_drained: bool,
    exit: Option<Exit>,
    oom_counter: Option<OomCounter>,
    /// Set until the app has been given its persistent home, if that comes after its start.
    late_home: Option<LateHome>,
    /// Set for a copy with `rewind`, which is ready each time that its hooks have run.
    rewindable: Option<RewindableCopy>,
}

/// Supervises the app. Returns when its main process has exited or, after a `Stop` request, when
/// all its processes have.
pub(super) fn run(
    child: &mut Child<'_>,
    app: &AppProcess,
    WatchedFds { start, exits, forwarded_ports, mut files, oom_counter, late_home }: WatchedFds<'_>,
    port: u16,
    connect_early: bool,
) -> Result<Exit, Error> {
    let connect_until = connect_early.then(|| Instant::now() + EARLY_CONNECT_WINDOW);
    let mut state = Supervisor {
        port,
        address: None,
        connect_until,
        reported_other_port: false,
        stopping: false,
        killing: false,
        has_drained: false,
        exit: None,
        oom_counter,
        late_home,
        rewindable: None,
    };
    let mut start = match start {
        StartKind::Copy(restored) if restored.is_rewindable() => {
            state.rewindable = Some(RewindableCopy::start(restored)?);
            send_report(child, &Report::Restored, None)?;
            None
        }
        StartKind::Copy(restored) => {
            restored.release()?;
            send_report(child, &Report::Restored, None)?;
            state.announce_if_reseeded(child, &restored)?;
            Some(StartKind::Copy(restored))
        }
        cold => Some(cold),
    };
    loop {
        state.continue_rewind(child, &forwarded_ports, files.as_mut())?;
        let starting = match &start {
            Some(StartKind::Cold(listener)) => Some(listener.as_fd()),
            Some(StartKind::Copy(restored)) => restored.watched(),
            None => None,
        };
        let others = forwarded_ports
            .iter()
            .map(|(_, socket)| socket)
            .chain(files.as_ref().map(DataMount::watched));
        let all =
            [&child.channel, exits].into_iter().chain(others).map(AsFd::as_fd).chain(starting);
        let mut fds: Vec<PollFd<'_>> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = state.rewindable.as_ref().and_then(RewindableCopy::time_to_check);
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref())).context("wait")?;
        let events: Vec<PollFlags> = fds.iter().map(PollFd::revents).collect();
        let has_request = events[0];
        let exited = events[1];
        let called = starting.and(events.last().copied());
        for ((address, listener), _) in
            forwarded_ports.iter().zip(&events[2..]).filter(|(_, flags)| !flags.is_empty())
        {
            if let Ok(socket) = accept_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
            {
                state.rewindable.iter_mut().for_each(|copy| copy.track_outgoing(&socket));
                send_report(
                    child,
                    &Report::InstanceConnection(Endpoint::Address(*address)),
                    Some(socket),
                )?;
            }
        }
        let wanted = files.as_mut().filter(|_| !events[2 + forwarded_ports.len()].is_empty());
        if let Some(channel) = wanted.and_then(DataMount::start_server) {
            send_report(child, &Report::InstanceConnection(Endpoint::FileServer), Some(channel))?;
        }
        if !exited.is_empty() {
            clear_child_signal(exits);
            if let Some(exit) = state.reap(app, files.as_ref().and_then(DataMount::server))? {
                if exit.code() != 0 {
                    send_report(child, &Report::Usage(state.usage()), None)?;
                }
                return app.failure().map_or(Ok(exit), Err);
            }
        }
        match &mut start {
            _ if called.is_none_or(|events| !events.contains(PollFlags::IN)) => {}
            None => {}
            Some(StartKind::Cold(listener)) => {
                ListenCall::receive(listener).map_or(Ok(()), |call| state.listen(child, call))?;
            }
            Some(StartKind::Copy(restored)) => {
                restored.read_hook_report()?;
                state.announce_if_reseeded(child, restored)?;
            }
        }
        if !has_request.is_empty() {
            let request = child.receive()?.0;
            state.handle_request(child, app, &forwarded_ports, files.as_mut(), &request)?;
        }
    }
}

impl Supervisor {
    /// Reaps the processes that have exited, and returns the app's exit once the sandbox should
    /// end.
    ///
    /// Processes that outlive the app's main process are killed here if they could have unsaved
    /// files in /data. Otherwise they die with the sandbox.
    fn reap(&mut self, app: &AppProcess, file_server: Option<Pid>) -> Result<Option<Exit>, Error> {
        loop {
            let found = wait(WaitOptions::NOHANG);
            if let (Ok(Some((pid, status))), Some(copy)) = (found, &mut self.rewindable) {
                copy.rewinder.handle(pid, status)?;
            }
            match found {
                Ok(Some((pid, status))) if pid == app.pid && !status.stopped() => {
                    self.exit = Some(Exit::from_wait_status(status))
                }
                Ok(Some(_)) => {}
                Ok(None) if self.has_drained => return Ok(None),
                Ok(None)
                    if self.killing
                        || !self.stopping && self.exit.is_some() && file_server.is_some() =>
                {
                    self.kill_all_but(file_server);
                    return Ok(None);
                }
                Ok(None) if self.stopping => return Ok(None),
                Err(_) if file_server.is_some() && !self.has_drained && files::drain() => {
                    self.has_drained = true
                }
                Ok(None) => return Ok(self.exit.take()),
                // A rewind that has failed may have reaped the main process.
                Err(_) => return Ok(self.exit.take().or(Some(Exit::Signal(libc::SIGKILL)))),
            }
        }
    }

    /// Goes on with a rewind that waits for the app, and reports when a rewindable copy is ready.
    fn continue_rewind(
        &mut self,
        child: &Child<'_>,
        ports: &ForwardedPorts,
        mut files: Option<&mut DataMount>,
    ) -> Result<(), Error> {
        let progress =
            self.rewindable.as_mut().and_then(|copy| copy.check(ports, files.as_deref_mut()));
        if let Some(progress) = progress {
            self.report_rewind(child, progress, files.as_deref())?;
        }
        let starting = self.rewindable.as_mut().filter(|_| self.address.is_none());
        let ready = starting.and_then(|copy| copy.has_become_ready().then_some(copy.address));
        ready.map_or(Ok(()), |address| self.announce(child, address))
    }

    fn report_rewind(
        &mut self,
        child: &Child<'_>,
        progress: RewindProgress,
        files: Option<&DataMount>,
    ) -> Result<(), Error> {
        match progress {
            RewindProgress::Done => self.address = None,
            RewindProgress::Failed(_) => self.kill_all_but(files.and_then(DataMount::server)),
            RewindProgress::Idle(_) | RewindProgress::Refused(_) => {}
        }
        send_report(child, &Report::Rewind(progress), None)
    }

    fn connect(&mut self) -> Result<OwnedFd, Errno> {
        let socket = network::connect(self.address.ok_or(Errno::NOTCONN)?)?;
        self.rewindable.iter_mut().for_each(|copy| copy.track(&socket));
        Ok(socket)
    }

    /// Kills every process except init and the file server. A child that is forked meanwhile is
    /// killed when its parent is reaped.
    fn kill_all_but(&mut self, file_server: Option<Pid>) {
        self.killing = true;
        let all = procfs::numeric_entries("/proc")
            .unwrap_or_default()
            .into_iter()
            .filter_map(Pid::from_raw);
        for pid in all.filter(|pid| !pid.is_init() && Some(*pid) != file_server) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    fn usage(&self) -> Usage {
        let stage = rustix::fs::statvfs("/dev/shm");
        Usage {
            scratch: stage.map_or(0, |stage| (stage.f_blocks - stage.f_bfree) * stage.f_bsize),
            oom_kills: self.oom_counter.as_ref().map_or(0, OomCounter::read),
        }
    }

    fn listen(&mut self, child: &Child<'_>, call: ListenCall<'_>) -> Result<(), Error> {
        let socket = match call.socket() {
            Err(error)
                if self.address.is_none() && Errno::from_io_error(&error) == Some(Errno::PERM) =>
            {
                let error = Err(error).context("see the app's socket");
                return error
                    .map_err(|error| error.help("kernel.yama.ptrace_scope must be 2 or less"));
            }
            result => result.ok(),
        };
        let name = socket.as_ref().and_then(|socket| rustix::net::getsockname(socket).ok());
        match socket.zip(name.and_then(|name| SocketAddr::try_from(name).ok())) {
            Some((socket, address)) if address.port() == self.port => {
                if call.perform(socket) {
                    self.announce(child, address)?;
                }
            }
            Some((_, address)) if !self.reported_other_port => {
                call.allow();
                self.reported_other_port = true;
                send_report(child, &Report::ListeningElsewhere(address.port()), None)?;
            }
            _ => call.allow(),
        }
        Ok(())
    }

    /// Reports that a copy is listening, once all its hooks have reseeded. No connection is made to
    /// a copy before then.
    fn announce_if_reseeded(
        &mut self,
        child: &Child<'_>,
        restored: &RestoredCopy,
    ) -> Result<(), Error> {
        restored.address().map_or(Ok(()), |address| self.announce(child, address))
    }

    fn announce(&mut self, child: &Child<'_>, address: SocketAddr) -> Result<(), Error> {
        self.address = Some(address);
        let is_awaited = self.connect_until.take().is_some_and(|until| Instant::now() < until);
        let is_rewound = self.rewindable.as_ref().is_some_and(|copy| copy.is_rewound);
        let early = (is_awaited || is_rewound).then(|| self.connect().ok()).flatten();
        send_report(child, &Report::Listening, early)
    }

    fn handle_request(
        &mut self,
        child: &Child<'_>,
        app: &AppProcess,
        ports: &ForwardedPorts,
        mut files: Option<&mut DataMount>,
        request: &Request,
    ) -> Result<(), Error> {
        let send_inspection = |result: Result<(Inspection, OwnedFd), Error>| match result {
            Ok((inspection, fd)) => {
                send_report(child, &Report::Inspected(Ok(inspection)), Some(fd))
            }
            Err(error) => send_report(child, &Report::Inspected(Err(error.truncated())), None),
        };
        let file_server = files.as_deref().and_then(DataMount::server);
        if matches!(request, Request::Kill | Request::Stop) {
            self.rewindable.iter_mut().for_each(RewindableCopy::cancel);
        }
        match request {
            Request::RewindWhenIdle { limit, may_interrupt } => {
                self.rewindable
                    .iter_mut()
                    .for_each(|copy| copy.wait_until_idle(*limit, *may_interrupt));
                Ok(())
            }
            Request::Rewind => match &mut self.rewindable {
                Some(copy) => {
                    let progress = copy.rewind(ports, files.as_deref_mut());
                    self.report_rewind(child, progress, files.as_deref())
                }
                None => Ok(()),
            },
            Request::Freeze(FreezeOptions { needs_hooks, is_rewindable, databases }) => {
                let target = FreezeTarget {
                    pid: app.pid.as_raw_pid(),
                    address: self.address.ok_or_else(|| Error::new("it does not listen"))?,
                    data_dir: files.map(|_| DATA),
                    scratch_dirs: &SCRATCH_DIRS,
                    file_server: file_server.map(Pid::as_raw_pid),
                    needs_hooks: *needs_hooks,
                    is_rewindable: *is_rewindable,
                    databases: databases.clone(),
                };
                send_inspection(
                    freeze(&target)
                        .map(|(info, files_socket)| (Inspection::Snapshot(info), files_socket)),
                )
            }
            Request::MeasureWorkingSet => send_inspection(
                measure_working_set()
                    .context("read its page maps")
                    .map(|(cost, working_set)| (Inspection::WorkingSet(cost), working_set)),
            ),
            Request::CheckHome | Request::EnterHome => {
                let file_server = file_server.map(Pid::as_raw_pid);
                let namespace = match request {
                    Request::CheckHome => self.late_home.as_ref().map(|it| it.check(file_server)),
                    _ => self.late_home.take().map(|it| it.enter(file_server)),
                };
                let namespace = namespace.unwrap_or_else(|| Err(Error::new("it awaits no home")));
                send_inspection(namespace.map(|fd| (Inspection::MountNamespace, fd)))
            }
            Request::Connect => match self.connect() {
                Ok(socket) => send_report(child, &Report::Connected(Ok(())), Some(socket)),
                Err(errno) => {
                    send_report(child, &Report::Connected(Err(errno.raw_os_error())), None)
                }
            },
            Request::CheckHealth
                if self.exit.as_ref().map_or_else(|| is_crashing(app), |exit| exit.code() != 0) =>
            {
                Ok(())
            }
            Request::CheckHealth => send_report(child, &Report::Healthy, None),
            Request::Usage => send_report(child, &Report::Usage(self.usage()), None),
            Request::Kill if self.has_drained => Ok(()),
            Request::Kill => {
                self.kill_all_but(file_server);
                Ok(())
            }
            Request::Stop => {
                self.stopping = true;
                // SAFETY: the call touches no memory. From the init process of a pid namespace, -1
                // means every other process in that namespace.
                unsafe { libc::kill(-1, libc::SIGTERM) };
                Ok(())
            }
        }
    }
}

/// Whether the app is exiting with a failure. A dying process shows its exit code in /proc before
/// its sockets close, and long before it can be reaped.
fn is_crashing(app: &AppProcess) -> bool {
    const EXIT_CODE: usize = 52 - 3;
    let stat = std::fs::read(format!("/proc/{}/stat", app.pid.as_raw_pid())).unwrap_or_default();
    // The third field and all later ones follow the process name, which may contain any bytes.
    let fields = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    let fields = String::from_utf8_lossy(fields);
    // A thread that its tracer has stopped shows the cause of that stop in place of an exit code.
    !fields.starts_with(" t")
        && fields.split_whitespace().nth(EXIT_CODE).is_some_and(|code| code != "0")
}
