//! The app's process, from the start of the sandbox until it executes the app.
//!
//! This process confines itself on another core while the init process assembles the root. To start
//! fast, it shares the init process's memory and descriptor table, until `execve` ends the sharing.
//! Its code must therefore never allocate: it only makes system calls, on values that the init
//! process has prepared.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use privsep::cgroup::CgroupJoiner;
use privsep::launcher::NAMESPACE_HELP;
use privsep::seccomp::Program;
use privsep::seccomp::profiles::home_quota;
use privsep::syscall::check;
use privsep::{Child, Context, Error, Ids, affinity, confine};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, move_into_link_name_space};

use super::network;
use crate::AppSpec;
use crate::paths::DATA;

const STACK_SIZE: usize = 64 << 10;

pub(super) struct AppProcess {
    pub pid: Pid,
    handoff: &'static Handoff,
}

/// The state that the init process shares with the app's process. It is never freed, because the
/// app's process may use it for as long as the init process lives.
struct Handoff {
    ids: Ids,
    filter: &'static Program,
    cgroup: CgroupJoiner,
    /// An eventfd that is readable once `confined` is set.
    confined_event: OwnedFd,
    confined: OnceLock<ConfinedFds>,
    /// An eventfd that is readable once `launch` is set.
    launch_event: OwnedFd,
    launch: OnceLock<ExecSpec>,
    failure: OnceLock<StepError>,
}

struct ConfinedFds {
    /// A socket in the new network namespace, through which the init process finds that namespace.
    socket: OwnedFd,
    /// The seccomp listener that reports the app's calls to `listen`.
    listener: OwnedFd,
}

struct ExecSpec {
    dir: CString,
    program: CString,
    arguments: CStringArray,
    environment: CStringArray,
    landlock: OwnedFd,
    persistent_home: Option<PersistentHome>,
    /// Whether standard input is to be the controlling terminal.
    has_terminal: bool,
}

struct PersistentHome {
    /// The fallback working directory, for when the app's own is inside the home and the user has
    /// removed it.
    path: CString,
    filter: Program,
}

/// The step that failed, and its error. The error holds only an error number, so it needs no
/// allocation.
type StepError = (AppStep, io::Error);

#[derive(Clone, Copy)]
enum AppStep {
    Network,
    Cgroup,
    Seccomp,
    Privileges,
    Directory,
    Landlock,
    Execute,
}

impl AppProcess {
    /// Starts the app's process, which creates the network namespace, confines itself, and then
    /// waits for [`AppProcess::launch`].
    pub fn spawn(child: &mut Child<'_>, filter: &'static Program) -> io::Result<AppProcess> {
        let event = || eventfd(0, EventfdFlags::CLOEXEC);

        let ids = child.ids.clone();
        let cgroup = child.cgroup_joiner()?;
        let handoff = Handoff {
            ids,
            filter,
            cgroup,
            confined_event: event()?,
            confined: OnceLock::new(),
            launch_event: event()?,
            launch: OnceLock::new(),
            failure: OnceLock::new(),
        };
        let handoff: &'static Handoff = Box::leak(Box::new(handoff));
        let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK_SIZE / size_of::<u128>()));
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the new process has a stack of its own, and neither that stack nor `handoff` is
        // ever freed. The process does not allocate. It shares `errno`, which can at worst garble
        // the cause of a failure.
        let pid = unsafe {
            libc::clone(
                main,
                stack.as_mut_ptr_range().end.cast(),
                flags,
                std::ptr::from_ref(handoff).cast_mut().cast(),
            )
        };
        let pid = Pid::from_raw(check(pid)?).ok_or(io::ErrorKind::Other)?;
        affinity::move_to_another_core(pid);
        Ok(AppProcess { pid, handoff })
    }

    /// Waits until the app's process is confined, and joins its network namespace. `exits` becomes
    /// readable if that process dies first. Returns the seccomp listener that reports the app's
    /// calls to `listen`.
    pub fn join_network(&self, exits: &OwnedFd) -> Result<&'static OwnedFd, Error> {
        let mut fds =
            [&self.handoff.confined_event, exits].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut fds, None)).context("wait for the app's process")?;
        let killed = || self.failure().unwrap_or_else(|| Error::new("it was killed as it started"));
        let ConfinedFds { socket, listener } = self.handoff.confined.get().ok_or_else(killed)?;
        let join = || {
            // SAFETY: this request takes no argument, and returns a new descriptor.
            let network = unsafe {
                OwnedFd::from_raw_fd(check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGSKNS))?)
            };
            io::Result::Ok(move_into_link_name_space(
                network.as_fd(),
                Some(LinkNameSpaceType::Network),
            )?)
        };
        join().context("join its network").map(|()| listener)
    }

    /// Waits until the launcher has created the app's cgroup.
    pub fn wait_for_cgroup(&self, child: &Child<'_>) -> Result<(), Error> {
        child.wait_for_launcher(self.handoff.cgroup.created())
    }

    /// Moves the init process into the app's cgroup, so that the file servers that it forks are
    /// under the app's limits.
    pub fn join_app_cgroup(&self) -> Result<(), Error> {
        self.handoff.cgroup.join().context("join its cgroup")
    }

    /// Tells the app's process to drop its privileges, apply the Landlock rules and execute the
    /// app.
    pub fn launch(
        &self,
        spec: &AppSpec,
        landlock: OwnedFd,
        has_terminal: bool,
    ) -> Result<(), Error> {
        let program = find_program(spec)?;
        // Interpreters locate their libraries from `argv[0]`, so it must be the full path.
        let program_name = program.clone().into_os_string();
        let launch = || {
            let dir = c_string(&spec.plan.dir)?;
            let program = c_string(&program)?;
            let arguments = CStringArray::new(&[&[program_name], &spec.arguments[1..]].concat())?;
            let environment = CStringArray::new(&spec.environment)?;
            let path = c_string(
                spec.plan
                    .image_home
                    .as_ref()
                    .filter(|home| spec.plan.dir.starts_with(home))
                    .unwrap_or(&spec.plan.dir),
            )?;
            let persistent_home =
                spec.home.as_ref().map(|_| PersistentHome { path, filter: home_quota().compile() });
            let _ = self.handoff.launch.set(ExecSpec {
                dir,
                program,
                arguments,
                environment,
                landlock,
                persistent_home,
                has_terminal,
            });
            signal(&self.handoff.launch_event)
        };
        launch().context("launch the app")
    }

    /// Ends the app's process, so that a copy can take its pid.
    pub fn kill_and_reap(&self) -> Result<(), Error> {
        kill_process(self.pid, Signal::KILL).context("end the app's process")?;
        rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()))
            .context("end the app's process")
            .map(drop)
    }

    /// If the process exited before it could execute the app, returns why.
    pub fn failure(&self) -> Option<Error> {
        let (step, cause) = self.handoff.failure.get()?;
        let name = |part: fn(&ExecSpec) -> &CString| {
            self.handoff
                .launch
                .get()
                .map(|launch| part(launch).to_string_lossy())
                .unwrap_or_default()
        };
        let unreadable = "when ppce runs as root, instances read only what all may: use chmod o+rX";
        let no_interpreter =
            "its interpreter or loader is not in the sandbox; add it to `mounts`, or to the image";
        let (step, help) = match step {
            AppStep::Network => ("make its network".into(), Some(NAMESPACE_HELP)),
            AppStep::Cgroup => ("join its cgroup".into(), None),
            AppStep::Seccomp => ("install a seccomp filter".into(), None),
            AppStep::Privileges => ("give up its privileges".into(), None),
            AppStep::Directory => {
                (format!("enter {}", name(|launch| &launch.dir)), Some(unreadable))
            }
            AppStep::Landlock => ("apply Landlock".into(), None),
            AppStep::Execute => (
                format!("run {}", name(|launch| &launch.program)),
                Some(match cause.kind() {
                    io::ErrorKind::NotFound => no_interpreter,
                    io::ErrorKind::PermissionDenied => unreadable,
                    _ => "it must be a program for this machine, or a script with a #! line",
                }),
            ),
        };
        let cause = io::Error::from_raw_os_error(cause.raw_os_error().unwrap_or(libc::EIO));
        let error = Err::<(), _>(cause).context(step).err()?;
        Some(Error { help: help.map(str::to_owned), ..error })
    }
}

extern "C" fn main(handoff: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `Handoff` that is never freed.
    let handoff = unsafe { &*handoff.cast::<Handoff>() };
    let Err(failure) = handoff.become_app();
    let _ = handoff.failure.set(failure);
    127
}

impl Handoff {
    fn become_app(&self) -> Result<Infallible, StepError> {
        fn step<T>(step: AppStep, result: Result<T, impl Into<io::Error>>) -> Result<T, StepError> {
            result.map_err(|cause| (step, cause.into()))
        }

        // Creating the network namespace is the slowest step of all, so it comes first.
        let socket = step(AppStep::Network, network::make())?;
        step(AppStep::Cgroup, self.cgroup.join())?;
        // A new session takes the app out of the launcher's process group.
        step(AppStep::Privileges, rustix::process::setsid())?;
        step(AppStep::Privileges, confine::empty_bounding_set())?;
        let listener = step(AppStep::Seccomp, self.filter.install_with_listener())?;
        let _ = self.confined.set(ConfinedFds { socket, listener });
        step(AppStep::Seccomp, signal(&self.confined_event))?;

        // A prepared sandbox waits here. When the wait ends, the init process has already pivoted
        // to the sandbox's root.
        step(
            AppStep::Execute,
            rustix::io::retry_on_intr(|| rustix::io::read(&self.launch_event, &mut [0; 8])),
        )?;
        let launch = step(AppStep::Execute, self.launch.get().ok_or(rustix::io::Errno::INVAL))?;
        if launch.has_terminal {
            step(AppStep::Execute, rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?;
        }
        step(AppStep::Privileges, self.ids.assume())?;
        step(AppStep::Privileges, confine::keep_capabilities(CapabilitySet::empty()))?;
        let entered = rustix::process::chdir(&*launch.dir);
        match &launch.persistent_home {
            None => step(AppStep::Directory, entered)?,
            Some(home) => {
                step(AppStep::Directory, entered.or_else(|_| rustix::process::chdir(&*home.path)))?;
                step(AppStep::Seccomp, home.filter.install())?;
                // SAFETY: an ignored signal runs no code. A write to a full home then fails,
                // instead of killing the app.
                unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
            }
        }
        step(AppStep::Landlock, confine::apply_landlock(&launch.landlock))?;
        // SAFETY: all-zero is the empty signal set, and each array holds C strings and ends with a
        // null pointer.
        unsafe {
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            libc::execve(
                launch.program.as_ptr(),
                launch.arguments.pointers.as_ptr(),
                launch.environment.pointers.as_ptr(),
            );
        }
        Err((AppStep::Execute, io::Error::last_os_error()))
    }
}

/// An app's program has been found already. That of a command is looked up on the sandbox's `PATH`.
fn find_program(spec: &AppSpec) -> Result<PathBuf, Error> {
    let program = &spec.plan.program;
    if program.as_os_str().as_bytes().contains(&b'/') {
        return Ok(spec.plan.dir.join(program));
    }
    let search =
        spec.environment.iter().find_map(|variable| variable.as_bytes().strip_prefix(b"PATH="));
    let search = OsStr::from_bytes(search.unwrap_or_default());
    // No file server runs yet, so a look at /data would block.
    let mut candidates =
        std::env::split_paths(search).map(|directory| spec.plan.dir.join(directory).join(program));
    candidates.find(|path| !path.starts_with(DATA) && path.is_file()).ok_or_else(|| {
        Error::new(format!("the sandbox has no program {program:?}"))
            .help(format!("it is looked for in {}; `mounts` can add files", search.display()))
    })
}

fn signal(event: &OwnedFd) -> io::Result<()> {
    Ok(rustix::io::write(event, &1u64.to_ne_bytes()).map(drop)?)
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// A null-terminated array of C strings, as `execve` takes it.
struct CStringArray {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    fn new(items: &[impl AsRef<OsStr>]) -> io::Result<CStringArray> {
        let owned = items.iter().map(c_string).collect::<io::Result<Vec<_>>>()?;
        let pointers =
            owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(CStringArray { _owned: owned, pointers })
    }
}
