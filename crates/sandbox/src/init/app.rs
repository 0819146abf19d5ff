//! Starts the app's own process.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use landlock::RulesetCreated;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use rustix::thread::CapabilitySet;

use super::confine;
use crate::error::check;
use crate::seccomp::Program;
use crate::{Context, Error, Run};

const STACK: usize = 64 << 10;

pub(super) struct App {
    pub pid: Pid,
    /// Reports the app's calls to `listen`.
    pub listener: OwnedFd,
}

/// Shared with the child, which runs in this process's memory until it executes the app.
struct Launch<'a> {
    run: &'a Run,
    filter: &'a Program,
    rules: Option<RulesetCreated>,
    listener: Option<OwnedFd>,
    error: Option<Error>,
}

/// Returns the pipe that carries the app's output, and the app.
pub(super) fn start(run: &Run, filter: &Program) -> Result<(OwnedFd, App), Error> {
    // Made under the app's own user id, so that it can open /dev/stdout.
    let (output, writer) = pipe_with(PipeFlags::CLOEXEC).context("make a pipe")?;
    let null = std::fs::File::open("/dev/null").context("open /dev/null")?;
    rustix::stdio::dup2_stdin(null).context("set its input")?;
    rustix::stdio::dup2_stdout(&writer).context("set its output")?;
    rustix::stdio::dup2_stderr(writer).context("set its output")?;
    std::env::set_current_dir(&run.plan.dir)
        .context(format_args!("enter {}", run.plan.dir.display()))?;

    let rules = Some(confine::landlock()?);
    let mut launch = Launch { run, filter, rules, listener: None, error: None };
    let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
    // Sharing memory spares a copy of the page tables, and sharing descriptors leaves the
    // listener with this process. Executing a program ends both.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: this process has one thread, which stands still until the child has executed or
    // exited, so the child alone uses `launch` and the allocator. Its stack is its own, and aligned.
    let pid = unsafe {
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        libc::clone(become_app, top.cast(), flags, (&raw mut launch).cast())
    };
    let pid = Pid::from_raw(check(pid).context("start a process")?);
    match (launch.error, pid.zip(launch.listener)) {
        (None, Some((pid, listener))) => Ok((output, App { pid, listener })),
        (error, _) => Err(error.unwrap_or_else(|| Error::new("it was killed as it started"))),
    }
}

extern "C" fn become_app(launch: *mut c_void) -> c_int {
    // SAFETY: `start` passes a `Launch`, and does not touch it while this runs.
    let launch = unsafe { &mut *launch.cast::<Launch<'_>>() };
    let Err(error) = launch.execute();
    launch.error = Some(error);
    127
}

impl Launch<'_> {
    fn execute(&mut self) -> Result<Infallible, Error> {
        let Run { plan, arguments, environment, .. } = self.run;
        let program = Strings::new([&plan.program])?;
        let (arguments, environment) = (Strings::new(arguments)?, Strings::new(environment)?);
        // A session of its own keeps it out of the launcher's process group.
        rustix::process::setsid().context("start a session")?;
        confine::keep_only(CapabilitySet::empty())?;
        confine::restrict(
            self.rules.take().ok_or_else(|| Error::new("it has no Landlock rules"))?,
        )?;
        self.listener =
            Some(self.filter.install_with_listener().context("install a seccomp filter")?);
        // SAFETY: all-zero is the empty signal set, and each list is of strings and ends in null.
        unsafe {
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            libc::execve(
                program.pointers[0],
                arguments.pointers.as_ptr(),
                environment.pointers.as_ptr(),
            );
        }
        let cause = io::Error::last_os_error();
        let help = match cause.kind() {
            io::ErrorKind::NotFound => {
                "its interpreter or loader is not in the sandbox; add it to `mounts`"
            }
            io::ErrorKind::PermissionDenied => {
                "when ppce runs as root, instances run as nobody in particular: use chmod o+rX"
            }
            _ => "it must be a program for this machine, or a script with a #! line",
        };
        Err(cause)
            .context(format_args!("run {}", plan.program.display()))
            .map_err(|it| it.help(help))
    }
}

/// A list as `execve` takes it.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(items: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Strings, Error> {
        let owned = items.into_iter().map(|item| CString::new(item.as_ref().as_bytes()));
        let owned = owned.collect::<Result<Vec<_>, _>>().context("pass an argument")?;
        let pointers = owned.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Strings { _owned: owned, pointers })
    }
}
