//! The init process's part in a rewind: it waits until the app is idle, has `snapshot` reset the app,
//! and then resets what belongs to the sandbox, which is /data and the loopback interface.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use privsep::procfs::{self, OpenText};
use privsep::{Context, Error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use rustix::time::{ClockId, clock_gettime};
use snapshot::{Obstacle, RestoredCopy, Rewinder};

use super::files::DataMount;
use crate::paths::SCRATCH_DIRS;
use crate::protocol::RewindProgress;

/// The pause between two checks doubles from the first to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
/// How long a copy's processes get to go idle after their hooks, so that the next rewind can leave them out.
const STARTING_TIMEOUT: Duration = Duration::from_millis(2);
/// How long the kernel and the file server may take to finish what closing a descriptor has begun.
const CLOSING_TIMEOUT: Duration = Duration::from_millis(50);
const MAX_OUTGOING: usize = 256;

pub(super) type ForwardedPorts = [(SocketAddr, OwnedFd)];

/// A copy that is rewound after each request.
pub(super) struct RewindableCopy {
    pub rewinder: Rewinder,
    pub address: SocketAddr,
    /// A duplicate of the server's end of the latest connection to the app.
    request_socket: Option<OwnedFd>,
    /// A duplicate of the server's end of each open connection from the app.
    outgoing: Vec<OwnedFd>,
    /// Whether there has been any such connection since the last rewind.
    has_connected: bool,
    pub is_rewound: bool,
    /// A rewind that waits for the app to go idle, and whether it may interrupt the app in the end.
    waiting: Option<(Wait, bool)>,
    /// Set while a copy with several processes has reseeded, and is given time to go idle.
    starting: Option<Wait>,
    /// /proc/net/sockstat, and sockstat6 if the kernel has IPv6.
    socket_counts: Vec<OpenText>,
}

/// A wait for a condition that must be polled.
struct Wait {
    next_check: Instant,
    pause: Duration,
    deadline: Instant,
}

impl Wait {
    fn new(limit: Duration) -> Wait {
        let now = Instant::now();
        Wait { next_check: now, pause: FIRST_PAUSE, deadline: now + limit }
    }

    fn time_to_check(&self) -> Duration {
        self.next_check.saturating_duration_since(Instant::now())
    }

    /// Plans the next check. Returns false if the time is up.
    fn go_on(&mut self) -> bool {
        let now = Instant::now();
        self.next_check = self.deadline.min(now + self.pause);
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        now < self.deadline
    }
}

impl RewindableCopy {
    pub fn start(restored: RestoredCopy) -> Result<RewindableCopy, Error> {
        let first = OpenText::open("net", "sockstat").context("count its sockets")?;
        // Without root, the app owns /dev/pts/ptmx, and can set its mode and times.
        let directories = [&SCRATCH_DIRS[..], &["/dev/pts"]].concat();
        let (rewinder, address) = restored.into_rewinder(&directories)?;
        Ok(RewindableCopy {
            rewinder,
            address,
            request_socket: None,
            outgoing: Vec::new(),
            has_connected: false,
            is_rewound: false,
            waiting: None,
            starting: None,
            socket_counts: [first].into_iter().chain(OpenText::open("net", "sockstat6")).collect(),
        })
    }

    /// Notes a new connection to the app. The server is done with any earlier one.
    pub fn track(&mut self, socket: &OwnedFd) {
        self.request_socket = socket.try_clone().ok();
    }

    /// Notes a connection from the app. If it cannot be kept, it is found open after the rewind.
    pub fn track_outgoing(&mut self, socket: &OwnedFd) {
        self.has_connected = true;
        self.outgoing.retain(|socket| !is_closed(socket));
        if self.outgoing.len() < MAX_OUTGOING {
            self.outgoing.extend(socket.try_clone());
        }
    }

    /// Closes the request's connection, even if the server still has it open.
    pub fn end_request(&mut self) {
        if let Some(socket) = self.request_socket.take() {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }

    pub fn wait_until_idle(&mut self, limit: Duration, may_interrupt: bool) {
        self.end_request();
        self.waiting = Some((Wait::new(limit), may_interrupt));
    }

    /// Whether a copy that has been started or rewound can take its request.
    pub fn has_become_ready(&mut self) -> bool {
        if !self.rewinder.is_reseeded() {
            return false;
        }
        if self.rewinder.may_have_dormant() {
            let wait = self.starting.get_or_insert_with(|| Wait::new(STARTING_TIMEOUT));
            if !self.rewinder.is_idle() && wait.go_on() {
                return false;
            }
            self.starting = None;
            self.rewinder.note_dormant();
        }
        true
    }

    /// Gives up a rewind that is waiting, because the app is being stopped.
    pub fn cancel(&mut self) {
        self.end_request();
        self.waiting = None;
    }

    /// How long the event loop may sleep before it must call [`RewindableCopy::check`].
    pub fn time_to_check(&self) -> Option<Timespec> {
        let wait = self.waiting.as_ref().map(|(wait, _)| wait).or(self.starting.as_ref())?;
        wait.time_to_check().try_into().ok()
    }

    /// Goes on with a rewind that is waiting. Returns what to report, if there is news.
    pub fn check(
        &mut self,
        ports: &ForwardedPorts,
        files: Option<&mut DataMount>,
    ) -> Option<RewindProgress> {
        let (mut wait, may_interrupt) =
            self.waiting.take_if(|(wait, _)| wait.time_to_check().is_zero())?;
        if let Some(obstacle) = self.rewinder.obstacle() {
            return Some(RewindProgress::Refused(obstacle));
        }
        let since = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let is_idle = self.rewinder.is_idle()
            && !has_new_connection(ports)
            && !files.as_deref().is_some_and(DataMount::is_being_written);
        if !is_idle && wait.go_on() {
            self.waiting = Some((wait, may_interrupt));
            return None;
        }
        Some(match is_idle || may_interrupt {
            false => RewindProgress::Refused(Obstacle::Busy),
            true if self.has_connected && !may_interrupt => RewindProgress::Idle(since),
            true => self.rewind(ports, files),
        })
    }

    pub fn rewind(
        &mut self,
        ports: &ForwardedPorts,
        files: Option<&mut DataMount>,
    ) -> RewindProgress {
        if let Some(obstacle) = self.rewinder.obstacle() {
            return RewindProgress::Refused(obstacle);
        }
        self.try_rewind(ports, files).map_or_else(RewindProgress::Failed, |()| RewindProgress::Done)
    }

    fn try_rewind(
        &mut self,
        ports: &ForwardedPorts,
        files: Option<&mut DataMount>,
    ) -> Result<(), Obstacle> {
        let listeners = self.rewinder.reset()? + ports.len() as u64;
        // An app that was still running would close its end, and a pool's descriptor cannot be restored.
        self.outgoing.drain(..).for_each(|socket| _ = shutdown(socket, Shutdown::Both));
        if let Some(files) = files {
            Obstacle::Busy.unless(soon(|| files.is_unused()))?;
            files.forget()?;
        }
        // A connection whose handshake or data is delayed could otherwise reach the next instance, as a
        // request or as a connection from it.
        Obstacle::Connection.unless(soon(|| {
            for (_, listener) in ports.iter().filter(|_| has_new_connection(ports)) {
                while accept_with(listener, SocketFlags::CLOEXEC).is_ok() {}
            }
            self.tcp_sockets() == Some(listeners)
        }))?;
        self.has_connected = false;
        self.is_rewound = true;
        self.rewinder.resume()
    }

    /// Counts the TCP sockets that listen, or have anything left of a connection.
    fn tcp_sockets(&mut self) -> Option<u64> {
        let mut total = 0;
        for file in &mut self.socket_counts {
            // The line looks like "TCP: inuse 2 orphan 0 tw 0 alloc 9 mem 1", or "TCP6: inuse 0".
            let line = file.read().ok()?.lines().find(|line| line.starts_with("TCP"))?;
            let words: Vec<&str> = line.split(' ').collect();
            for pair in words.windows(2).filter(|pair| ["inuse", "tw"].contains(&pair[0])) {
                total += procfs::number(Some(pair[1]), 10).ok()?;
            }
        }
        Some(total)
    }
}

/// Whether both ends have closed a connection.
fn is_closed(socket: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

fn has_new_connection(ports: &ForwardedPorts) -> bool {
    let mut fds: Vec<_> = ports.iter().map(|(_, port)| PollFd::new(port, PollFlags::IN)).collect();
    poll(&mut fds, Some(&Timespec::default())) != Ok(0)
}

/// Whether a condition holds now or within [`CLOSING_TIMEOUT`].
fn soon(mut holds: impl FnMut() -> bool) -> bool {
    let mut wait = Wait::new(CLOSING_TIMEOUT);
    while !holds() {
        if !wait.go_on() {
            return false;
        }
        std::thread::sleep(wait.time_to_check());
    }
    true
}
