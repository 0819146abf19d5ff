//! What a sandbox's first process does while the app runs.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{WaitOptions, wait};

use super::app::App;
use super::files::Files;
use super::network::{self, Call};
use super::tell;
use crate::launcher::child_signals;
use crate::protocol::{Report, Request};
use crate::{Child, Context, Door, Error, Exit};

/// For an app that is slower to start, connecting early gains nothing worth having.
const EARLY: Duration = Duration::from_millis(10);

/// What it waits on, besides the server.
pub(super) struct Watched<'a> {
    /// Reports the app's calls to `listen`.
    pub listener: &'a OwnedFd,
    pub exits: &'a OwnedFd,
    /// Listening sockets, by their ports.
    pub doors: Vec<(u16, OwnedFd)>,
    pub files: Option<Files>,
}

struct Supervisor {
    port: u16,
    address: Option<SocketAddr>,
    /// If the app listens before this, a connection goes along with the news.
    connect_until: Option<Instant>,
    told_elsewhere: bool,
    stopping: bool,
    exit: Option<Exit>,
}

/// Returns when the app has exited or, once it was asked to stop, when all its processes have.
pub(super) fn run(
    child: &mut Child<'_>,
    app: &App,
    Watched { listener, exits, doors, mut files }: Watched<'_>,
    port: u16,
    connect_early: bool,
) -> Result<Exit, Error> {
    let connect_until = connect_early.then(|| Instant::now() + EARLY);
    let mut state = Supervisor {
        port,
        address: None,
        connect_until,
        told_elsewhere: false,
        stopping: false,
        exit: None,
    };
    loop {
        let others =
            doors.iter().map(|(_, socket)| socket).chain(files.as_ref().map(Files::watched));
        let all = [&child.channel, listener, exits].into_iter().chain(others);
        let mut fds: Vec<PollFd<'_>> = all.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, None)).context("wait")?;
        let events: Vec<PollFlags> = fds.iter().map(PollFd::revents).collect();
        let [asked, called, exited] = [0, 1, 2].map(|index| events[index]);
        for ((port, door), _) in doors.iter().zip(&events[3..]).filter(|(_, it)| !it.is_empty()) {
            if let Ok(socket) = accept_with(door, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
                tell(child, &Report::Knock(Door::Port(*port)), Some(socket))?;
            }
        }
        let wanted = files.as_mut().filter(|_| !events[3 + doors.len()].is_empty());
        if let Some(channel) = wanted.and_then(Files::start_server) {
            tell(child, &Report::Knock(Door::Files), Some(channel))?;
        }
        if !exited.is_empty() {
            child_signals(exits);
            if let Some(exit) = state.reap(app) {
                return app.failure().map_or(Ok(exit), Err);
            }
        }
        if let Some(call) =
            called.contains(PollFlags::IN).then(|| Call::receive(listener)).flatten()
        {
            state.listen(child, call)?;
        }
        if !asked.is_empty() {
            let request = child.receive()?.0;
            state.obey(child, app, &request)?;
        }
    }
}

impl Supervisor {
    fn reap(&mut self, app: &App) -> Option<Exit> {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == app.pid => self.exit = Some(Exit::of(status)),
                Ok(Some(_)) => {}
                Ok(None) if self.stopping => return None,
                Ok(None) | Err(_) => return self.exit.take(),
            }
        }
    }

    fn listen(&mut self, child: &Child<'_>, call: Call<'_>) -> Result<(), Error> {
        let socket = match call.socket() {
            Err(error)
                if self.address.is_none() && Errno::from_io_error(&error) == Some(Errno::PERM) =>
            {
                let error = Err(error).context("see the app's socket");
                return error.map_err(|it| it.help("kernel.yama.ptrace_scope must be 2 or less"));
            }
            result => result.ok(),
        };
        let name = socket.as_ref().and_then(|socket| rustix::net::getsockname(socket).ok());
        match socket.zip(name.and_then(|name| SocketAddr::try_from(name).ok())) {
            Some((socket, address)) if address.port() == self.port => {
                if call.perform(socket) {
                    self.address = Some(address);
                    let early = self.connect_until.take().filter(|until| Instant::now() < *until);
                    tell(
                        child,
                        &Report::Listening,
                        early.and_then(|_| network::connect(address).ok()),
                    )?;
                }
            }
            Some((_, address)) if !self.told_elsewhere => {
                call.allow();
                self.told_elsewhere = true;
                tell(child, &Report::ListeningElsewhere(address.port()), None)?;
            }
            _ => call.allow(),
        }
        Ok(())
    }

    fn obey(&mut self, child: &Child<'_>, app: &App, request: &Request) -> Result<(), Error> {
        match request {
            Request::Connect => match self.address.ok_or(Errno::NOTCONN).and_then(network::connect)
            {
                Ok(socket) => tell(child, &Report::Connected(Ok(())), Some(socket)),
                Err(errno) => tell(child, &Report::Connected(Err(errno.raw_os_error())), None),
            },
            Request::Check
                if self.exit.as_ref().map_or_else(|| is_crashing(app), |it| it.code() != 0) =>
            {
                Ok(())
            }
            Request::Check => tell(child, &Report::Sound, None),
            Request::Stop => {
                self.stopping = true;
                // SAFETY: it touches no memory. From the first process of a pid namespace, -1
                // means each other process in that namespace.
                unsafe { libc::kill(-1, libc::SIGTERM) };
                Ok(())
            }
        }
    }
}

/// A dying process has its exit code before its sockets close, and long before it can be reaped.
fn is_crashing(app: &App) -> bool {
    const EXIT_CODE: usize = 52 - 3;
    let stat = std::fs::read(format!("/proc/{}/stat", app.pid.as_raw_pid())).unwrap_or_default();
    // The fields from the third on follow its name, which may hold anything.
    let fields = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(fields)
        .split_whitespace()
        .nth(EXIT_CODE)
        .is_some_and(|code| code != "0")
}
