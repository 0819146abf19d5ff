//! Sets up a process that forks children: the state that they inherit, and how it learns of their
//! exits.

use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::syscall::check;

/// Sets the process state that all children inherit. Returns a descriptor that is readable when a
/// child has exited.
pub fn prepare_parent(name: &CStr) -> io::Result<OwnedFd> {
    // A new session does not receive the terminal's signals, so this process survives to clean up
    // after the server.
    rustix::process::setsid()?;
    rustix::thread::set_name(name)?;
    rustix::thread::set_no_new_privs(true)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // A core dump would put a user's data on the host. A limit of 0 does not stop a dump that is
    // piped to a program, but a limit of exactly 1 does.
    let core =
        |size| setrlimit(Resource::Core, Rlimit { current: Some(size), maximum: Some(size) });
    core(1).or_else(|_| core(0))?;
    // The C library would add an address in this program, which a copy of an app could read.
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: this restores the default action, so that no Rust signal handler runs in a guest
        // and no app inherits an ignored signal. SIGPIPE is no risk, because this process sends
        // with MSG_NOSIGNAL.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0, 8) };
    }
    watch_children()
}

/// Blocks SIGCHLD, and returns a descriptor that is readable while one is pending.
pub fn watch_children() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and the new descriptor has no other owner.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_SETMASK, &raw const set, std::ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Consumes the pending SIGCHLD from a descriptor that [`watch_children`] returned.
pub fn clear_child_signal(exits: &OwnedFd) {
    let _ = rustix::io::read(exits, &mut [0; size_of::<libc::signalfd_siginfo>()]);
}
