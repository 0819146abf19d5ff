//! The descriptors that a sandbox sends to a template, so that the template can fork into it.

use std::os::fd::OwnedFd;

use privsep::{Error, channel};

use crate::rewind::Handover;

/// A message on the status socket.
pub(crate) type Status = Result<Option<Handover>, Error>;

/// The descriptors, in the order in which they are sent.
pub(crate) struct SandboxFds {
    /// A pidfd of the sandbox's init process, through which its namespaces are joined.
    pub init_pidfd: OwnedFd,
    /// The time namespace.
    pub time: OwnedFd,
    pub landlock: OwnedFd,
    pub output: OwnedFd,
    /// The status socket. The template and each new process send their result on it, and close it.
    pub status: OwnedFd,
    /// The copy's gate. The app may run once this socket reaches end-of-file, and its hooks then
    /// report on it.
    pub gate: OwnedFd,
    /// The cgroup's directory under cgroup v2, or the `tasks` file of each hierarchy under v1.
    pub cgroup: Vec<OwnedFd>,
    /// Whether the cgroup is version 2.
    pub unified: bool,
}

impl SandboxFds {
    pub fn new(unified: bool, fds: Vec<OwnedFd>) -> Option<SandboxFds> {
        let mut fds = fds.into_iter();
        let mut next = || fds.next();
        let init_pidfd = next()?;
        let time = next()?;
        let landlock = next()?;
        let output = next()?;
        let status = next()?;
        let gate = next()?;
        Some(SandboxFds {
            init_pidfd,
            time,
            landlock,
            output,
            status,
            gate,
            cgroup: fds.collect(),
            unified,
        })
    }
}

/// Reports a result. If that fails, the sandbox has gone or will find the socket closed.
pub(crate) fn send_status(socket: &OwnedFd, result: Result<(), Error>) {
    let status: Status = result.map(|()| None).map_err(Error::truncated);
    let _ = channel::send(socket, &status, &[]);
}
