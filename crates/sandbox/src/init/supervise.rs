//! What a sandbox's first process does while the app runs.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};

use super::app::App;
use super::network::{self, Call};
use super::tell;
use crate::launcher::{child_signals, watch_children};
use crate::protocol::{Report, Request};
use crate::{Child, Context, Error, Exit, channel};

struct Supervisor<'a> {
    child: &'a Child<'a>,
    port: u16,
    address: Option<SocketAddr>,
    told_elsewhere: bool,
    stopping: bool,
    exit: Option<Exit>,
}

/// Returns when the app has exited or, once it was asked to stop, when all its processes have.
pub(super) fn run(child: &Child<'_>, app: &App, port: u16) -> Result<Exit, Error> {
    let exits = watch_children().context("watch its processes")?;
    let mut state = Supervisor {
        child,
        port,
        address: None,
        told_elsewhere: false,
        stopping: false,
        exit: None,
    };
    loop {
        let watched = [child.channel.as_fd(), app.listener.as_fd(), exits.as_fd()];
        let mut fds = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut fds, None)).context("wait")?;
        let [asked, called, exited] = fds.map(|fd| fd.revents());
        if !exited.is_empty() {
            child_signals(&exits);
            if let Some(exit) = state.reap(app) {
                return Ok(exit);
            }
        }
        if let Some(call) =
            called.contains(PollFlags::IN).then(|| Call::receive(&app.listener)).flatten()
        {
            state.listen(call)?;
        }
        if !asked.is_empty() {
            state.obey(&super::next(child, &mut [0; 16])?)?;
        }
    }
}

impl Supervisor<'_> {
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

    fn listen(&mut self, call: Call<'_>) -> Result<(), Error> {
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
                    tell(self.child, &Report::Listening)?;
                }
            }
            Some((_, address)) if !self.told_elsewhere => {
                call.allow();
                self.told_elsewhere = true;
                tell(self.child, &Report::ListeningElsewhere(address.port()))?;
            }
            _ => call.allow(),
        }
        Ok(())
    }

    fn obey(&mut self, request: &Request) -> Result<(), Error> {
        match request {
            Request::Connect => {
                let address = self.address.ok_or(Errno::NOTCONN);
                match address.and_then(network::connect) {
                    Ok(socket) => {
                        let report = Report::Connected(Ok(()));
                        channel::send(&self.child.channel, &report, &[socket.as_fd()])
                            .context("report")
                    }
                    Err(errno) => tell(self.child, &Report::Connected(Err(errno.raw_os_error()))),
                }
            }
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
