//! The launcher process. It stays single-threaded, which makes it safe to run any code in a forked
//! child, and ties the children's parent-death signal to the whole process.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, Signal, getpid, kill_process};
use std::time::Duration;

use super::child::{Child, SetupEvents};
use super::parent::{clear_child_signal, prepare_parent};
use super::{Command, Event, Exit, NAMESPACE_HELP, Setup, SpawnOptions};
use crate::syscall::check;
use crate::{Cgroups, Context, Error, affinity, channel};

/// The libc crate does not define this flag as a 64-bit value.
pub const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Describes the children of one launcher.
pub struct ChildKind {
    /// Whether each child gets new user and pid namespaces.
    pub namespaces: bool,
    /// The child's main function. If it returns, the child exits with the returned status.
    pub main: fn(Child<'_>) -> i32,
}

struct ChildRecord {
    id: u64,
    has_cgroup: bool,
}

struct LauncherState<'a> {
    kind: &'a ChildKind,
    setup: Setup,
    server: BorrowedFd<'static>,
    pids: HashMap<u64, Pid>,
    children: HashMap<Pid, ChildRecord>,
    /// The ids of children whose cgroups could not be removed yet.
    stale_cgroups: Vec<u64>,
}

/// Runs a launcher that takes commands on standard input. When the server closes that channel, the
/// launcher kills all its children and returns.
pub fn run_launcher(kind: &ChildKind) -> Result<(), Error> {
    let server = rustix::stdio::stdin();
    let first = channel::receive::<Setup>(server, &mut vec![0; 16 << 10]);
    let Some((mut setup, _)) = first.context("hear from the server")? else { return Ok(()) };
    let exits = prepare_parent(c"ppce-launcher").context("prepare the launcher")?;
    setup.cgroups.remove_stale();
    setup.cgroups = setup.cgroups.child(&format!("ppce-{}", std::process::id()));

    let mut state = LauncherState {
        kind,
        setup,
        server,
        pids: HashMap::new(),
        children: HashMap::new(),
        stale_cgroups: Vec::new(),
    };
    let result = state.run(&exits);
    state.kill_all_children();
    result.context("serve the server")
}

impl LauncherState<'_> {
    fn run(&mut self, exits: &OwnedFd) -> io::Result<()> {
        let mut child_buffer = vec![0; channel::MAX_MESSAGE];
        loop {
            let mut fds =
                [self.server, exits.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let retry_delay = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
            let timeout = (!self.stale_cgroups.is_empty()).then_some(&retry_delay);
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout))?;
            let [has_command, exited] = fds.map(|fd| !fd.revents().is_empty());
            if has_command {
                match channel::receive(self.server, &mut [0; 64])? {
                    None => return Ok(()),
                    Some((command, mut fds)) => {
                        self.handle_command(&command, fds.pop(), &mut child_buffer)
                    }
                }
            }
            if exited {
                clear_child_signal(exits);
                while self.reap(libc::WNOHANG) {}
            }
            self.remove_stale_cgroups();
        }
    }

    fn handle_command(&mut self, command: &Command, channel: Option<OwnedFd>, buffer: &mut [u8]) {
        match *command {
            Command::Spawn { id, options } => match self.spawn(id, options, channel, buffer) {
                Ok(pid) => {
                    self.pids.insert(id, pid);
                    self.children.insert(pid, ChildRecord { id, has_cgroup: options.cgroup });
                    self.send_event(&Event::Spawned { id, pid: pid.as_raw_pid().cast_unsigned() });
                }
                Err(error) => {
                    if options.cgroup {
                        self.stale_cgroups.push(id);
                    }
                    self.send_event(&Event::Exited {
                        id,
                        exit: Exit::Failed(error),
                        cpu_time: Duration::ZERO,
                    });
                }
            },
            Command::Kill { id } => {
                // Only this process reaps its children, so the pid cannot have been reused.
                if let Some(pid) = self.pids.get(&id) {
                    let _ = kill_process(*pid, Signal::KILL);
                }
            }
        }
    }

    fn spawn(
        &self,
        id: u64,
        SpawnOptions { cgroup: has_cgroup, user }: SpawnOptions,
        channel: Option<OwnedFd>,
        buffer: &mut [u8],
    ) -> Result<Pid, Error> {
        let channel = channel.ok_or(rustix::io::Errno::MFILE).context("pass a channel")?;
        let ids = self.setup.ids.with_inner_user(user);
        let cgroup = if has_cgroup { self.cgroup(id) } else { Cgroups::default() };
        let create = || {
            cgroup.create().or_else(|_| {
                self.setup.cgroups.create()?;
                self.setup.cgroups.delegate()?;
                cgroup.create()
            })
        };
        let cgroup_directory = cgroup
            .unified_directory()
            .map(|directory| create().and_then(|()| File::open(directory)));
        let cgroup_directory = cgroup_directory.transpose().context("make a cgroup")?;
        let event = |needed: bool| {
            needed.then(|| eventfd(0, EventfdFlags::CLOEXEC)).transpose().context("make an event")
        };
        let setup_events = SetupEvents {
            ids_mapped: event(self.kind.namespaces)?,
            cgroup_created: event(has_cgroup && cgroup_directory.is_none())?,
        };

        let launcher = (!self.kind.namespaces).then(getpid);
        let Some(pid) = self.fork(cgroup_directory.as_ref())? else {
            let child = Child::new(channel, setup_events, launcher, &ids, cgroup, buffer);
            let main = std::panic::AssertUnwindSafe(|| child.map_or(1, self.kind.main));
            let status = std::panic::catch_unwind(main).unwrap_or(1);
            // SAFETY: this ends the child, which must not return into the launcher's loop.
            unsafe { libc::_exit(status) }
        };
        let signal =
            |event| rustix::io::write(event, &1u64.to_ne_bytes()).context("wake the child");
        let finish = || {
            if let Some(event) = &setup_events.ids_mapped {
                affinity::move_to_another_core(pid);
                let mapped = ids.write_maps(pid.as_raw_pid()).context("map user ids");
                mapped.map_err(|error| error.help(NAMESPACE_HELP))?;
                signal(event)?;
            }
            if let Some(event) = &setup_events.cgroup_created {
                create().context("make a cgroup")?;
                signal(event)?;
            }
            Ok(())
        };
        if let Err(error) = finish() {
            let _ = kill_process(pid, Signal::KILL);
            return Err(error);
        }
        Ok(pid)
    }

    /// Forks, directly into `cgroup` if one is given. Returns the child's pid in the parent, and
    /// `None` in the child.
    fn fork(&self, cgroup: Option<&File>) -> Result<Option<Pid>, Error> {
        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWPID;
        let flags = if self.kind.namespaces { namespaces as u64 } else { 0 };
        // SAFETY: with no shared memory and no stack given, both calls behave like `fork`, and this
        // process has one thread. All-zero is a valid `clone_args`.
        let pid = unsafe {
            if let Some(cgroup) = cgroup {
                let mut args: libc::clone_args = std::mem::zeroed();
                args.flags = flags | CLONE_INTO_CGROUP;
                args.exit_signal = libc::SIGCHLD as u64;
                args.cgroup = cgroup.as_raw_fd() as u64;
                libc::syscall(libc::SYS_clone3, &raw mut args, size_of::<libc::clone_args>())
            } else {
                // Plain `clone` is used where possible, because container runtimes commonly forbid
                // `clone3`.
                libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0u64, 0u64, 0u64, 0u64)
            }
        };
        let step = if self.kind.namespaces { "make a user namespace" } else { "fork" };
        match check(pid).context(step) {
            Ok(pid) => Ok(Pid::from_raw(pid as i32)),
            Err(error) if self.kind.namespaces && !error.exhausted => {
                Err(error.help(NAMESPACE_HELP))
            }
            Err(error) => Err(error),
        }
    }

    /// Reaps one child and reports its exit. Returns false if there is none to reap.
    fn reap(&mut self, flags: i32) -> bool {
        let mut status = 0;
        // SAFETY: all-zero is a valid `rusage`, and the call writes only to the two variables.
        let (pid, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::wait4(-1, &raw mut status, flags, &raw mut usage), usage)
        };
        let Some(pid) = Pid::from_raw(pid.max(0)) else { return false };
        let exit = if libc::WIFSIGNALED(status) {
            Exit::Signal(libc::WTERMSIG(status))
        } else {
            Exit::Status(libc::WEXITSTATUS(status))
        };
        let duration =
            |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let cpu_time = duration(usage.ru_utime) + duration(usage.ru_stime);
        if let Some(ChildRecord { id, has_cgroup }) = self.children.remove(&pid) {
            self.pids.remove(&id);
            if has_cgroup {
                self.stale_cgroups.push(id);
            }
            self.send_event(&Event::Exited { id, exit, cpu_time });
        }
        true
    }

    fn remove_stale_cgroups(&mut self) {
        let cgroups = &self.setup.cgroups;
        self.stale_cgroups.retain(|id| !cgroups.child(&id.to_string()).remove());
    }

    fn kill_all_children(&mut self) {
        for pid in self.children.keys() {
            let _ = kill_process(*pid, Signal::KILL);
        }
        while self.reap(0) {}
        // The kernel takes a moment to notice that a cgroup is empty.
        for _ in 0..100 {
            self.remove_stale_cgroups();
            if self.setup.cgroups.remove() {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn cgroup(&self, id: u64) -> Cgroups {
        self.setup.cgroups.child(&id.to_string())
    }

    /// Sends an event to the server. Errors are ignored: if the server has exited, the next read
    /// shows that.
    fn send_event(&self, event: &Event) {
        let _ = channel::send(self.server, event, &[]);
    }
}
