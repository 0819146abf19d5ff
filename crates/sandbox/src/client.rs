//! The server's side of one sandbox.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::channel::{self, Channel};
use crate::protocol::{Report, Request};
use crate::{Base, Context, Error, Exit, Launcher, Process, Run};

/// A sandbox. One task must keep calling [`Sandbox::hear`] once it runs an app.
pub struct Sandbox {
    process: Process,
    channel: Channel,
    /// Who waits for a connection, at most one for each request in flight. None once it has ended.
    waiting: Mutex<Option<VecDeque<oneshot::Sender<io::Result<OwnedFd>>>>>,
}

pub enum Heard {
    /// It is ready for any app.
    Prepared,
    /// The pipe that carries the app's output.
    Output(OwnedFd),
    Listening,
    ListeningElsewhere(u16),
    /// It is gone, with all that it started.
    Ended(Exit),
}

impl Sandbox {
    /// Starts making an empty sandbox.
    pub fn prepare(launcher: &Launcher, base: &Base) -> Result<Sandbox, Error> {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET).context("make a channel")?;
        let channel = Channel::new(ours).context("watch a channel")?;
        channel.try_send(base.prepare(), &[]).context("describe the sandbox")?;
        let process = launcher.spawn(theirs, true)?;
        Ok(Sandbox { process, channel, waiting: Mutex::new(Some(VecDeque::new())) })
    }

    /// Has it start an app, as soon as it is prepared.
    pub async fn run(&self, run: &Run) -> Result<(), Error> {
        match self.channel.send(run, &[]).await {
            // It has died, and `hear` will say why.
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

    /// Connects to the app, with a socket that is made inside the sandbox's network.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().as_mut().ok_or(io::ErrorKind::NotConnected)?.push_back(sender);
        self.channel.send(&Request::Connect, &[]).await?;
        let socket = answer.await.map_err(|_| io::ErrorKind::NotConnected)??;
        let stream = TcpStream::from_std(socket.into())?;
        // On loopback the handshake is over by now, unless the app's backlog is full.
        if stream.peer_addr().is_err() {
            stream.writable().await?;
            stream.take_error()?.map_or(Ok(()), Err)?;
        }
        Ok(stream)
    }

    /// The next thing that happens. Connections are handed out meanwhile.
    pub async fn hear(&self) -> Heard {
        let mut exit = None;
        while let Ok(Some((report, mut fds))) = self.channel.receive().await {
            let fd = fds.pop().ok_or_else(|| io::Error::from(rustix::io::Errno::MFILE));
            match report {
                Report::Prepared => return Heard::Prepared,
                Report::Started => match fd {
                    Ok(output) => return Heard::Output(output),
                    Err(_) => exit = fd.context("take its output").err().map(Exit::Failed),
                },
                Report::Listening => return Heard::Listening,
                Report::ListeningElsewhere(port) => return Heard::ListeningElsewhere(port),
                Report::Connected(Ok(())) => self.deliver(fd),
                Report::Connected(Err(errno)) => {
                    self.deliver(Err(io::Error::from_raw_os_error(errno)))
                }
                Report::Exited(how) => exit = Some(how),
            }
            if exit.is_some() {
                break;
            }
        }
        self.waiting.lock().take();
        self.process.kill();
        let outer = self.process.exited().await;
        Heard::Ended(exit.unwrap_or(outer))
    }

    /// Any socket serves any waiter, so one who has given up is passed over.
    fn deliver(&self, mut socket: io::Result<OwnedFd>) {
        let mut waiting = self.waiting.lock();
        while let Some(sender) = waiting.as_mut().and_then(VecDeque::pop_front) {
            match sender.send(socket) {
                Ok(()) => return,
                Err(unsent) => socket = unsent,
            }
        }
    }
}
