//! The messages between the server and a sandbox's init process.
//!
//! The server sends a `RootSpec`, then a [`StartRequest`], and then any number of [`Request`]s. The
//! init process sends [`Report`]s.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use privsep::{Error, Exit, Limits};
use rustix::termios::Winsize;
use serde::{Deserialize, Serialize};
use snapshot::{Obstacle, SnapshotInfo};

/// Everything that turns a prepared sandbox into an instance of one app.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppSpec {
    pub plan: crate::ViewPlan,
    pub arguments: Vec<OsString>,
    /// The environment variables, each as `NAME=value`.
    pub environment: Vec<OsString>,
    pub port: u16,
    /// The addresses on the sandbox's loopback whose connections are passed to the server.
    pub forwarded: Vec<SocketAddr>,
    /// The directory on the host that is mounted as `$HOME`, if the home is persistent.
    pub home: Option<PathBuf>,
    /// Set if a persistent home is mounted only once the app runs. The files of the app's image are older
    /// than this time.
    pub late_home: Option<SystemTime>,
    /// How many bytes /tmp, /dev/shm and a non-persistent `$HOME` may hold together.
    pub scratch: u64,
    pub limits: Limits,
}

/// What an app's standard input, output and error are connected to.
#[derive(Clone, Copy)]
pub enum Streams<'a> {
    /// The first this many of the three. Otherwise input is empty, and the server collects the output.
    Given(&'a [BorrowedFd<'a>]),
    /// A new terminal.
    Terminal(TerminalSize),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// What only the init process can find out about a sandbox's use of resources.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The bytes in /tmp and in the other scratch directories.
    pub scratch: u64,
    /// How many processes the kernel has killed for lack of memory.
    pub oom_kills: u64,
}

/// How an app is to be frozen.
#[derive(Serialize, Deserialize)]
pub struct FreezeOptions {
    /// Whether its processes must have hooks that reseed their random number generators.
    pub needs_hooks: bool,
    /// Whether its copies are to be rewound.
    pub is_rewindable: bool,
    /// The addresses of the PostgreSQL endpoint.
    pub databases: Vec<SocketAddr>,
}

impl Default for Streams<'_> {
    fn default() -> Self {
        Streams::Given(&[])
    }
}

impl From<TerminalSize> for Winsize {
    fn from(size: TerminalSize) -> Winsize {
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
    }
}

/// The source of a connection from an instance to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Endpoint {
    /// The app has connected to this forwarded address.
    Address(SocketAddr),
    /// A file server has started, and the socket is its channel.
    FileServer,
}

/// Starts the app. The message may carry the app's standard streams or, for a copy, the
/// template's restore socket.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartRequest<R = AppSpec> {
    pub spec: R,
    /// Whether a request is already waiting. If so, the init process connects to a fast-starting
    /// app as soon as it listens.
    pub connect_early: bool,
    /// If this is set, the app is copied from a template instead of being executed.
    pub copy: Option<SnapshotInfo>,
    pub terminal: Option<TerminalSize>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Asks for a connection to the app.
    Connect,
    /// Asks whether the app is healthy. If the app is exiting with a failure, there is no `Healthy`
    /// report, and `Exited` follows instead.
    CheckHealth,
    /// Sends SIGTERM to each process. The sandbox ends when they have all exited.
    Stop,
    /// Like `Stop`, but with SIGKILL. Unlike killing the sandbox, this lets the file server save
    /// the app's open files.
    Kill,
    /// Asks for a snapshot of the app.
    Freeze(FreezeOptions),
    /// Asks for a [`Usage`].
    Usage,
    /// Asks which pages a copy has touched.
    MeasureWorkingSet,
    /// Asks whether the app could be given a persistent home.
    CheckHome,
    /// Says that the home has been mounted.
    EnterHome,
    /// Waits until a copy is idle, for at most `limit`, and then rewinds it. If it has connected to the
    /// server, the response is `Idle` instead. With `may_interrupt`, the copy is rewound in any case.
    RewindWhenIdle { limit: Duration, may_interrupt: bool },
    /// Follows `Idle`, once the server has found the copy's connections quiet.
    Rewind,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// The sandbox is ready for an app. The message carries the pipe that the app's output will go
    /// to.
    Prepared,
    /// The copy is complete, and no longer needs its template.
    Restored,
    /// The app is listening. The message may carry a connection to it, if `connect_early` was set.
    Listening,
    ListeningElsewhere(u16),
    /// The response to `Connect`: either a socket, or an error number.
    Connected(Result<(), i32>),
    /// The instance has connected to the server. The message carries the socket.
    InstanceConnection(Endpoint),
    Healthy,
    /// The message carries the other end of the app's terminal.
    Terminal,
    /// The response to `Usage`. It also comes unasked if the app fails.
    Usage(Usage),
    /// The response to `Freeze`, `MeasureWorkingSet`, `CheckHome` or `EnterHome`. On success it carries a
    /// descriptor.
    Inspected(Result<Inspection, Error>),
    Rewind(RewindProgress),
    Exited(Exit),
}

/// The response to a request for a rewind.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RewindProgress {
    /// The app has done nothing since this time on the monotonic clock.
    Idle(Duration),
    /// All later reports are about the next instance.
    Done,
    /// The app is still running, and can be asked to end.
    Refused(Obstacle),
    /// The app is being killed.
    Failed(Obstacle),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Inspection {
    Snapshot(SnapshotInfo),
    /// Holds an estimate of the time that it takes to fault in the working set.
    WorkingSet(Duration),
    MountNamespace,
}
