//! Forks the template into a sandbox, copying its address space only once.
//!
//! Joining a namespace cannot be undone, and an orphan is adopted by the init process of its
//! parent's pid namespace. The fork therefore goes through two intermediate tasks, which share the
//! template's memory while it is suspended. The outer task joins the sandbox's namespaces. The
//! inner task starts inside them, forks the copy and exits, so that the sandbox's init process
//! adopts the copy.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use privsep::launcher::CLONE_INTO_CGROUP;
use privsep::{Context, Error};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{ThreadNameSpaceType as Namespace, move_into_thread_name_spaces};

use crate::loaded::LoadedSnapshot;
use crate::restore;
use crate::sandbox_fds::{SandboxFds, send_status};
use crate::task::{self, CloneOptions, Stack};

const HELP: &str = "a container must allow clone3";

/// The step that failed, and its error. An intermediate task can be killed at any moment, so it
/// must not allocate.
type ForkError = (&'static str, io::Error);

/// The stacks of the outer and the inner task. A copy continues on the inner task's stack.
pub(super) struct Stacks([&'static mut Stack; 2]);

impl Stacks {
    pub fn new() -> Stacks {
        Stacks([128 << 10, 4 << 20].map(task::stack))
    }
}

/// Blocks all signals, because a copy gets the app's signal handlers long before it may run them.
pub(super) fn block_signals() {
    let all = u64::MAX;
    // SAFETY: the kernel only reads the set.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            i64::from(libc::SIG_SETMASK),
            &raw const all,
            0u64,
            8u64,
        )
    };
}

/// Forks the template into the sandbox, and reports the result on the status socket.
pub(super) fn fork_into(
    loaded: &LoadedSnapshot,
    sandbox_fds: &SandboxFds,
    Stacks([outer, inner]): &mut Stacks,
) {
    let inner_task = || {
        // SAFETY: the template and the outer task are suspended.
        if unsafe { task::fork_as(loaded.snapshot.processes[0].pid) }
            .map_err(|cause| ("fork its template", cause))?
        {
            restore::become_copy(loaded, sandbox_fds);
        }
        Ok(())
    };
    let outer_task = || {
        join(sandbox_fds)?;
        let threads = loaded.snapshot.processes.iter().flat_map(|process| &process.threads);
        let unused_pid = (2..).find(|id| threads.clone().all(|thread| thread.id != *id));
        run_task(CloneOptions { id: unused_pid, ..CloneOptions::default() }, inner, inner_task)
    };
    let options = match sandbox_fds.cgroup.first().filter(|_| sandbox_fds.unified) {
        Some(directory) => {
            CloneOptions { flags: CLONE_INTO_CGROUP, id: None, cgroup: directory.as_raw_fd() }
        }
        None => CloneOptions::default(),
    };
    let result =
        run_task(options, outer, outer_task).or_else(|(step, cause)| Err(cause).context(step));
    let result =
        result.map_err(|error: Error| if error.exhausted { error } else { error.help(HELP) });
    send_status(&sandbox_fds.status, result);
}

fn join(sandbox_fds: &SandboxFds) -> Result<(), ForkError> {
    for tasks in sandbox_fds.cgroup.iter().filter(|_| !sandbox_fds.unified) {
        rustix::io::write(tasks, b"0").map_err(|errno| ("join its cgroup", errno.into()))?;
    }
    let namespaces = Namespace::USER
        | Namespace::MOUNT
        | Namespace::PROCESS_ID
        | Namespace::NETWORK
        | Namespace::INTER_PROCESS_COMMUNICATION
        | Namespace::HOST_NAME_AND_NIS_DOMAIN_NAME;
    move_into_thread_name_spaces(sandbox_fds.init_pidfd.as_fd(), namespaces)
        .map_err(|errno| ("join its namespaces", errno.into()))
}

/// Runs `work` in an intermediate task, and waits for that task to exit.
fn run_task(
    options: CloneOptions,
    stack: &mut Stack,
    mut work: impl FnMut() -> Result<(), ForkError>,
) -> Result<(), ForkError> {
    let options = CloneOptions { flags: options.flags | libc::CLONE_VFORK as u64, ..options };
    let mut result = Err(("finish the copy", Errno::INTR.into()));
    // SAFETY: this task is suspended until the new task has exited.
    let pid = unsafe { options.start(stack, &mut || result = work()) }
        .map_err(|cause| ("start a helper", cause))?;
    waitpid(Pid::from_raw(pid), WaitOptions::empty())
        .map_err(|cause| ("wait for a helper", cause.into()))?;
    result
}
