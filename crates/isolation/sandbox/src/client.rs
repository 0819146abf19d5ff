//! The server's side of one sandbox.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use privsep::channel::{self, Channel};
use privsep::{Context, Error, Exit, Launcher, Process, SpawnOptions};
use rustix::net::SocketType;
use snapshot::{SnapshotHandle, Template};
use tokio::net::TcpStream;
use tokio::sync::{SetOnce, oneshot, watch};

use crate::protocol::{Inspection, Report, Request, StartRequest};
use crate::{
    AppSpec, BaseView, Endpoint, FreezeOptions, ImageRoot, RewindProgress, Streams, Usage,
    home_mount,
};

/// How long an early connection stays usable. An older one does not show that the app is still
/// alive.
const MAX_EARLY_AGE: Duration = Duration::from_millis(20);

/// The server's handle to a sandbox. Once the sandbox runs an app, one task must keep calling
/// [`Sandbox::next_event`].
pub struct Sandbox {
    process: Process,
    channel: Channel,
    /// A connection that came with the `Listening` report, and the time at which it arrived.
    early_connection: Mutex<Option<(OwnedFd, Instant)>>,
    ended: SetOnce<()>,
    /// How many health checks have been sent.
    checks: AtomicU64,
    /// How many health checks have passed. It becomes `u64::MAX` when the app exits with status 0.
    healthy_checks: watch::Sender<u64>,
    /// The callers that wait for a connection, at most one for each request in flight. It is `None`
    /// once the sandbox has ended.
    connect_waiters: Mutex<Option<VecDeque<oneshot::Sender<io::Result<OwnedFd>>>>>,
    /// The latest report of usage.
    usage: watch::Sender<Usage>,
    /// The caller that waits for a snapshot or a working set.
    inspector: Mutex<Option<oneshot::Sender<Inspected>>>,
}

type Inspected = Result<(Inspection, OwnedFd), Error>;

/// Something that has happened in a sandbox.
pub enum SandboxEvent {
    /// The sandbox is ready for any app, whose output will come through this pipe.
    Prepared(OwnedFd),
    /// The copy is complete, and no longer needs its template.
    Restored,
    /// The other end of the app's terminal.
    Terminal(OwnedFd),
    /// The kernel has killed a process of the app for lack of memory.
    OutOfMemory,
    /// The app is listening on its configured port.
    Listening,
    /// The app is listening on this port, which is not the configured one.
    ListeningElsewhere(u16),
    /// The instance has opened a connection to the server.
    InstanceConnection(Endpoint, OwnedFd),
    /// The response to [`Sandbox::rewind_when_idle`] or [`Sandbox::rewind`].
    Rewind(RewindProgress),
    /// The sandbox has ended, along with every process in it.
    Ended(Exit),
}

impl Sandbox {
    /// Starts building an empty sandbox, on `image` if one is given and otherwise on the host's
    /// system directories.
    pub fn prepare(
        launcher: &Launcher,
        base: &BaseView,
        image: Option<&ImageRoot>,
    ) -> Result<Sandbox, Error> {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET).context("make a channel")?;
        let channel = Channel::new(ours).context("watch a channel")?;
        channel.try_send(&base.root_spec(image), &[]).context("describe the sandbox")?;
        let process = launcher
            .spawn(theirs, SpawnOptions { cgroup: true, user: image.map(|image| image.user) })?;
        Ok(Sandbox {
            process,
            channel,
            early_connection: Mutex::default(),
            ended: SetOnce::new(),
            checks: AtomicU64::new(0),
            healthy_checks: watch::Sender::new(0),
            connect_waiters: Mutex::new(Some(VecDeque::new())),
            usage: watch::Sender::default(),
            inspector: Mutex::default(),
        })
    }

    /// Tells the sandbox to start an app as soon as it is prepared.
    ///
    /// Set `connect_early` if a request is already waiting for the app.
    pub async fn run(
        &self,
        spec: &AppSpec,
        connect_early: bool,
        streams: Streams<'_>,
    ) -> Result<(), Error> {
        let (fds, terminal) = match streams {
            Streams::Given(fds) => (fds, None),
            Streams::Terminal(size) => (&[][..], Some(size)),
        };
        self.send_start(&StartRequest { spec, connect_early, copy: None, terminal }, fds).await
    }

    /// Like [`Sandbox::run`], but the app is a copy of `template`.
    pub async fn copy(
        &self,
        spec: &AppSpec,
        connect_early: bool,
        template: &Template,
    ) -> Result<(), Error> {
        let request =
            StartRequest { spec, connect_early, copy: Some(template.info), terminal: None };
        self.send_start(&request, &[template.restore_socket()]).await
    }

    /// Takes a snapshot of the app, which keeps running.
    pub async fn freeze(&self, options: FreezeOptions) -> Result<SnapshotHandle, Error> {
        match self.inspect(&Request::Freeze(options)).await? {
            (Inspection::Snapshot(info), files_socket) => Ok(SnapshotHandle { info, files_socket }),
            _ => Err(Error::new("its sandbox spoke out of turn")),
        }
    }

    /// Measures which pages this copy has touched. Returns an estimate of the time that those page
    /// faults take, and the working set for [`Template::set_working_set`].
    pub async fn measure_working_set(&self) -> Result<(Duration, OwnedFd), Error> {
        match self.inspect(&Request::MeasureWorkingSet).await? {
            (Inspection::WorkingSet(cost), working_set) => Ok((cost, working_set)),
            _ => Err(Error::new("its sandbox spoke out of turn")),
        }
    }

    /// Fails if the app could not be given a persistent home, because it has files open in its own.
    pub async fn check_home(&self) -> Result<(), Error> {
        self.inspect(&Request::CheckHome).await.map(drop)
    }

    /// Gives a persistent home to an app that was started with [`AppSpec::late_home`].
    pub async fn attach_home(&self, spec: &AppSpec, home: &Path) -> Result<(), Error> {
        let (_, namespace) = self.inspect(&Request::CheckHome).await?;
        home_mount::mount(home, spec.plan.home_paths().collect(), namespace).await?;
        self.inspect(&Request::EnterHome).await.map(drop)
    }

    async fn inspect(&self, request: &Request) -> Inspected {
        let (sender, response) = oneshot::channel();
        *self.inspector.lock() = Some(sender);
        self.channel.send(request, &[]).await.context("reach its sandbox")?;
        response.await.map_err(|_| Error::new("it has ended"))?
    }

    async fn send_start(
        &self,
        request: &StartRequest<&AppSpec>,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        match self.channel.send(request, fds).await {
            // The sandbox has died, and `next_event` will report why.
            Err(error) if error.raw_os_error().is_some() => Ok(()),
            result => result.context("describe the app"),
        }
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Sends SIGTERM to each of the app's processes.
    pub async fn terminate(&self) {
        let _ = self.channel.send(&Request::Stop, &[]).await;
    }

    /// Kills each of the app's processes. The sandbox ends once their writes to /data are saved.
    pub async fn kill_app(&self) {
        let _ = self.channel.send(&Request::Kill, &[]).await;
    }

    /// Asks for a copy to be rewound once it is idle. [`SandboxEvent::Rewind`] follows. A copy that is
    /// still busy after `limit` is rewound only with `may_interrupt`.
    pub async fn rewind_when_idle(&self, limit: Duration, may_interrupt: bool) {
        self.early_connection.lock().take();
        let _ = self.channel.send(&Request::RewindWhenIdle { limit, may_interrupt }, &[]).await;
    }

    /// Has a copy rewound after [`RewindProgress::Idle`].
    pub async fn rewind(&self) {
        let _ = self.channel.send(&Request::Rewind, &[]).await;
    }

    /// Takes the connection that came with the `Listening` event, however old it is.
    pub fn take_early_connection(&self) -> Option<TcpStream> {
        TcpStream::from_std(self.early_connection.lock().take()?.0.into()).ok()
    }

    /// Connects to the app, with a socket that is created inside the sandbox's network namespace.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let early_connection =
            self.early_connection.lock().take().filter(|(_, made)| made.elapsed() < MAX_EARLY_AGE);
        let socket = match early_connection {
            Some((socket, _)) => socket,
            None => self.request_socket().await?,
        };
        let stream = TcpStream::from_std(socket.into())?;
        // On loopback the handshake has finished by now, unless the app's backlog is full.
        if stream.peer_addr().is_err() {
            stream.writable().await?;
            stream.take_error()?.map_or(Ok(()), Err)?;
        }
        Ok(stream)
    }

    /// Whether the app has ended, or is ending, with a failure.
    pub async fn has_crashed(&self) -> bool {
        let number = self.checks.fetch_add(1, Ordering::Relaxed);
        let mut healthy_checks = self.healthy_checks.subscribe();
        let _ = self.channel.send(&Request::CheckHealth, &[]).await;
        tokio::select! {
            biased;
            _ = healthy_checks.wait_for(|answered| *answered > number) => false,
            _ = self.ended.wait() => *self.healthy_checks.borrow() <= number,
        }
    }

    /// Has the sandbox measure its usage. Once it has ended, this returns the last report.
    pub async fn measure_usage(&self) -> Usage {
        let mut reports = self.usage.subscribe();
        let _ = self.channel.send(&Request::Usage, &[]).await;
        tokio::select! {
            _ = reports.changed() => {}
            _ = self.ended.wait() => {}
        }
        self.last_usage()
    }

    pub fn last_usage(&self) -> Usage {
        *self.usage.borrow()
    }

    /// Waits for the next event. Meanwhile it delivers sockets to the callers of
    /// [`Sandbox::connect`].
    pub async fn next_event(&self) -> SandboxEvent {
        let mut exit = None;
        while let Ok(Some((report, mut fds))) = self.next_report().await {
            let fd = fds.pop().ok_or_else(|| io::Error::from(rustix::io::Errno::MFILE));
            match report {
                Report::Prepared => match fd {
                    Ok(output) => return SandboxEvent::Prepared(output),
                    Err(_) => exit = fd.context("take its output").err().map(Exit::Failed),
                },
                Report::Restored => return SandboxEvent::Restored,
                Report::Terminal => match fd {
                    Ok(terminal) => return SandboxEvent::Terminal(terminal),
                    Err(_) => exit = fd.context("take its terminal").err().map(Exit::Failed),
                },
                Report::Usage(usage) => {
                    if self.usage.send_replace(usage).oom_kills < usage.oom_kills {
                        return SandboxEvent::OutOfMemory;
                    }
                }
                Report::Inspected(result) => {
                    let result = result
                        .and_then(|inspection| Ok((inspection, fd.context("take its answer")?)));
                    if let Some(sender) = self.inspector.lock().take() {
                        let _ = sender.send(result);
                    }
                }
                Report::Listening => {
                    *self.early_connection.lock() = fd.ok().map(|socket| (socket, Instant::now()));
                    return SandboxEvent::Listening;
                }
                Report::ListeningElsewhere(port) => return SandboxEvent::ListeningElsewhere(port),
                Report::Connected(Ok(())) => self.deliver(fd),
                Report::Connected(Err(errno)) => {
                    self.deliver(Err(io::Error::from_raw_os_error(errno)))
                }
                Report::InstanceConnection(endpoint) => {
                    if let Ok(socket) = fd {
                        return SandboxEvent::InstanceConnection(endpoint, socket);
                    }
                }
                Report::Healthy => self.healthy_checks.send_modify(|answered| *answered += 1),
                Report::Rewind(progress) => return SandboxEvent::Rewind(progress),
                Report::Exited(status) => exit = Some(status),
            }
            if exit.is_some() {
                break;
            }
        }
        self.connect_waiters.lock().take();
        self.inspector.lock().take();
        if exit == Some(Exit::Status(0)) {
            self.healthy_checks.send_replace(u64::MAX);
        }
        let _ = self.ended.set(());
        self.process.kill();
        let process_exit = self.process.exited().await;
        SandboxEvent::Ended(exit.unwrap_or(process_exit))
    }

    /// Receives the next report. If the launcher has died, this shuts the channel down: an init
    /// process that had not yet set its parent-death signal exits only when its channel closes.
    async fn next_report(&self) -> io::Result<Option<channel::Received<Report>>> {
        tokio::select! {
            biased;
            report = self.channel.receive() => report,
            Exit::Failed(_) = self.process.exited() => {
                self.channel.shut_down()?;
                self.channel.receive().await
            }
        }
    }

    async fn request_socket(&self) -> io::Result<OwnedFd> {
        let (sender, response) = oneshot::channel();
        self.connect_waiters.lock().as_mut().ok_or(io::ErrorKind::NotConnected)?.push_back(sender);
        self.channel.send(&Request::Connect, &[]).await?;
        response.await.map_err(|_| io::ErrorKind::NotConnected)?
    }

    /// Gives a socket to the first caller that is still waiting. Any socket serves any caller, so
    /// those that have given up are skipped.
    fn deliver(&self, mut socket: io::Result<OwnedFd>) {
        let mut connect_waiters = self.connect_waiters.lock();
        while let Some(sender) = connect_waiters.as_mut().and_then(VecDeque::pop_front) {
            match sender.send(socket) {
                Ok(()) => return,
                Err(unsent) => socket = unsent,
            }
        }
    }
}
