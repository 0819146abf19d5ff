//! Mounts /data, a FUSE file system for one sandbox, and runs the process that serves it.
//!
//! The init process holds the FUSE device, so the mount outlives a file server. The init process
//! starts a file server when the first request comes, and a new one whenever the file server dies.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use privsep::launcher::close_all_but;
use privsep::seccomp::profiles;
use privsep::syscall::check;
use privsep::{Context, Error, Ids, channel, confine};
use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::mount::{MountFlags, mount};
use rustix::net::SocketType;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};
use rustix::thread::CapabilitySet;

use super::root::staged_path;
use crate::paths::DATA;

const DEVICE: &str = "/dev/fuse";
const HELP: &str = "install fuse3 or run `sudo modprobe fuse`, and let ppce's user open it: `sudo chmod 666 /dev/fuse`; \
                      a container needs `--device /dev/fuse`; or use $PPCE_URL in place of files";
/// Prevents a file server that keeps failing to start from using up a core.
const RESTART_DELAY: Duration = Duration::from_millis(10);

/// The entry points of a file server. The functions get the FUSE device, and a block of shared
/// memory that outlives each file server process.
pub struct FileServer {
    /// The size of the shared memory in bytes. It starts as zeros, and costs nothing until it is
    /// used.
    pub memory: usize,
    /// Responds to the kernel's `FUSE_INIT` request. This runs in the init process.
    pub handshake: fn(&OwnedFd, &mut [u8]) -> io::Result<()>,
    /// Serves requests. The last argument is the file server's channel to the ppce server.
    pub serve: fn(&OwnedFd, &mut [u8], OwnedFd) -> io::Result<()>,
    /// Whether the running file server has no open file, and has handled all requests that it has read.
    pub is_unused: fn(&[u8]) -> bool,
    /// Whether it is handling a request, or a file is open only for writing.
    pub is_writing: fn(&[u8]) -> bool,
    /// Has the kernel drop all that it has cached, and wipes the shared memory. This runs in the init
    /// process, while there is no file server.
    pub forget: fn(&OwnedFd, &mut [u8]) -> io::Result<()>,
}

pub(super) struct DataMount {
    code: &'static FileServer,
    device: OwnedFd,
    memory: &'static mut [u8],
    /// The current file server, with a pidfd that is readable once it has died.
    server: Option<(Pid, OwnedFd)>,
}

/// Checks that sandboxes can be given /data on this host.
pub fn check_fuse() -> Result<(), Error> {
    open_device().map(drop)
}

impl DataMount {
    /// Mounts /data in the staged root. Call this before the root is entered.
    pub fn mount(code: &'static FileServer, ids: &Ids) -> Result<DataMount, Error> {
        let device = open_device()?;
        let mount = || {
            let fd = device.as_raw_fd();
            let Ids { uid, gid, .. } = ids;
            let options =
                CString::new(format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid}"))?;
            std::fs::create_dir_all(staged_path(DATA))?;
            mount(
                "ppce",
                staged_path(DATA),
                "fuse",
                MountFlags::NOSUID | MountFlags::NODEV,
                &*options,
            )?;
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let kind = MapFlags::SHARED | MapFlags::NORESERVE;
            // SAFETY: the mapping is new, zeroed and never unmapped. Only one process at a time writes
            // to it: the file server, or the init process while there is none.
            let memory = unsafe {
                let start = mmap_anonymous(std::ptr::null_mut(), code.memory, access, kind)?;
                std::slice::from_raw_parts_mut(start.cast(), code.memory)
            };
            (code.handshake)(&device, memory).map(|()| memory)
        };
        let memory = mount().context("mount /data").map_err(|error| error.help(HELP))?;
        Ok(DataMount { code, device, memory, server: None })
    }

    pub fn server(&self) -> Option<Pid> {
        self.server.as_ref().map(|(pid, _)| *pid)
    }

    /// Returns a descriptor that is readable when a file server should be started.
    pub fn watched(&self) -> &OwnedFd {
        self.server.as_ref().map_or(&self.device, |(_, died)| died)
    }

    /// Starts a file server, and returns the ppce server's end of its channel.
    pub fn start_server(&mut self) -> Option<OwnedFd> {
        if let Some((pid, _)) = &self.server {
            reap(*pid);
            std::thread::sleep(RESTART_DELAY);
        }
        // After a failure the watched descriptor stays readable, so the caller tries again.
        let channel = self.fork().ok();
        if channel.is_none() {
            std::thread::sleep(RESTART_DELAY);
        }
        channel
    }

    /// Whether no file is open or has yet to be saved.
    pub fn is_unused(&self) -> bool {
        self.server.is_none() || (self.code.is_unused)(self.memory)
    }

    /// Whether the app may be in the middle of writing a file, or have some of it in a buffer. A file that
    /// is open for reading too does not count, because a database stays open that way.
    pub fn is_being_written(&self) -> bool {
        self.server.is_some() && (self.code.is_writing)(self.memory)
    }

    /// Ends the file server, and leaves /data as if it had never been used. No file may be open.
    pub fn forget(&mut self) -> io::Result<()> {
        let Some((pid, _)) = self.server.take() else { return Ok(()) };
        kill_process(pid, Signal::KILL)?;
        reap(pid);
        (self.code.forget)(&self.device, self.memory)
    }

    fn fork(&mut self) -> io::Result<OwnedFd> {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
        // SAFETY: this is a fork, and this process has one thread. The child has no exit signal, so
        // the `wait` that checks whether the app has any process left ignores it.
        let pid = check(unsafe { libc::syscall(libc::SYS_clone, 0u64, 0u64, 0u64, 0u64, 0u64) })?;
        let Some(pid) = Pid::from_raw(pid as i32) else {
            let serve = std::panic::AssertUnwindSafe(|| self.become_server(theirs));
            let _ = std::panic::catch_unwind(serve);
            // SAFETY: this ends the child, which must not return into its parent's loop.
            unsafe { libc::_exit(1) }
        };
        let died = match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(pidfd) => pidfd,
            Err(errno) => {
                let _ = kill_process(pid, Signal::KILL);
                reap(pid);
                return Err(errno.into());
            }
        };
        self.server = Some((pid, died));
        Ok(ours)
    }

    fn become_server(&mut self, channel: OwnedFd) -> io::Result<()> {
        rustix::thread::set_name(c"ppce-files")?;
        // SAFETY: the owners of the other descriptors are in stack frames that this process never
        // returns to. An ignored signal runs no code. SIGTERM is ignored because an app may save
        // files when it gets that signal.
        unsafe {
            close_all_but([Some(&self.device), Some(&channel)])?;
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
        }
        confine::keep_capabilities(CapabilitySet::empty())?;
        profiles::file_server().compile().install()?;
        (self.code.serve)(&self.device, self.memory, channel)
    }
}

/// Forks a child that exits once the file server has handled all earlier requests, and returns
/// whether the fork worked.
///
/// The kernel does not wait for the `RELEASE` request that follows a file's last use, and a
/// memory-mapped file is saved only by that request.
pub(super) fn drain() -> bool {
    // SAFETY: this process has one thread. The child makes one system call, and never returns.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            let _ = rustix::fs::statfs(DATA);
            libc::_exit(0);
        }
        pid > 0
    }
}

fn reap(pid: Pid) {
    let _ = waitpid(Some(pid), WaitOptions::from_bits_retain(libc::__WCLONE.cast_unsigned()));
}

fn open_device() -> Result<OwnedFd, Error> {
    let device = rustix::fs::open(DEVICE, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    let is_fuse = |device: &OwnedFd| {
        rustix::fs::fstat(device).is_ok_and(|stat| stat.st_rdev == rustix::fs::makedev(10, 229))
    };
    let device =
        device.and_then(|fd| if is_fuse(&fd) { Ok(fd) } else { Err(rustix::io::Errno::NODEV) });
    device.context("use FUSE through /dev/fuse").map_err(|error| error.help(HELP))
}
