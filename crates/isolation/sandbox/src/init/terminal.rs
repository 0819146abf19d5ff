//! Gives a command a terminal of the sandbox's own. The operator's terminal never enters a sandbox,
//! because a process could type into it.

use std::io;
use std::os::fd::OwnedFd;

use privsep::Ids;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::tcsetwinsize;

use crate::protocol::TerminalSize;

/// Makes a new terminal the standard streams, and returns its other end. Call this inside the root.
pub(super) fn open(size: TerminalSize, ids: &Ids) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = openpt(flags)?;
    unlockpt(&controller)?;
    tcsetwinsize(&controller, size.into())?;
    let terminal = ioctl_tiocgptpeer(&controller, flags)?;
    std::os::unix::fs::fchown(&terminal, Some(ids.uid), Some(ids.gid))?;
    rustix::stdio::dup2_stdin(&terminal)?;
    rustix::stdio::dup2_stdout(&terminal)?;
    rustix::stdio::dup2_stderr(&terminal)?;
    Ok(controller)
}
