//! The part of a sandbox's init process that receives a copy from a template, instead of executing
//! an app.

use std::fs::{self, File};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use privsep::{Cgroups, Context, Error, channel};
use rustix::net::SocketType;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use rustix::time::{ClockId, clock_gettime};

use crate::format::SnapshotInfo;
use crate::rewind::{Handover, Rewinder};
use crate::sandbox_fds::Status;

/// A sandbox that is about to receive a copy. It holds the descriptors that must be opened while
/// the host's files are still visible.
pub struct RestoreTarget {
    info: SnapshotInfo,
    time: File,
    cgroup: Vec<OwnedFd>,
    unified: bool,
}

/// A copy whose processes are all confined. They do not run until [`RestoredCopy::release`].
pub struct RestoredCopy {
    gate: UnixStream,
    /// How many hooks have not yet reported that they have reseeded.
    pending_hooks: usize,
    address: SocketAddr,
    /// Set if the copy is to be rewound, with the files that came with it.
    handover: Option<(Handover, Vec<OwnedFd>)>,
}

impl RestoreTarget {
    pub fn new(info: SnapshotInfo, cgroup: &Cgroups) -> Result<RestoreTarget, Error> {
        let time = resume_clock(info.clock).context("make a time namespace")?;
        let unified = cgroup.version() == Some(2);
        let cgroup = cgroup.open_join_fds().context("open its cgroup")?;
        Ok(RestoreTarget { info, time, cgroup, unified })
    }

    /// Asks the template to fork into this sandbox, and waits until every process of the copy is
    /// confined. Call this after entering the root. It closes `template`, the template's restore
    /// socket.
    pub fn restore(self, template: OwnedFd, landlock: OwnedFd) -> Result<RestoredCopy, Error> {
        let send_request = || {
            let (status, theirs) = channel::pair(SocketType::SEQPACKET)?;
            let (gate, hooks) = channel::pair(SocketType::SEQPACKET)?;
            let init_pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
            let output = rustix::stdio::stderr();
            let fixed = [
                init_pidfd.as_fd(),
                self.time.as_fd(),
                landlock.as_fd(),
                output,
                theirs.as_fd(),
                hooks.as_fd(),
            ];
            let fds: Vec<BorrowedFd<'_>> =
                fixed.into_iter().chain(self.cgroup.iter().map(AsFd::as_fd)).collect();
            channel::send(template, &(self.unified, fds.len()), &fds).map(|()| (status, gate))
        };
        let (status, gate) = send_request().context("reach its template")?;
        let mut buffer = [0; 8 << 10];
        let mut handover = None;
        let mut files = Vec::new();
        let mut awaited = 1 + self.info.processes;
        while awaited > 0 {
            let report =
                channel::receive::<Status>(&status, &mut buffer).context("hear from it")?;
            let (report, fds) = report
                .ok_or_else(|| Error::new("it was killed as it was copied, or its template was"))?;
            files.extend(fds);
            match report? {
                Some(first) => awaited += handover.insert(first).blobs,
                None => awaited -= 1,
            }
        }
        Ok(RestoredCopy {
            gate: gate.into(),
            pending_hooks: self.info.hooks,
            address: self.info.address,
            handover: handover.map(|handover| (handover, files)),
        })
    }
}

impl RestoredCopy {
    pub fn is_rewindable(&self) -> bool {
        self.handover.is_some()
    }

    /// Lets a rewindable app run. Returns its address too. The caller must have the app's user id.
    pub fn into_rewinder(self, scratch_dirs: &[&str]) -> Result<(Rewinder, SocketAddr), Error> {
        let (handover, files) = self.handover.ok_or_else(|| Error::new("it cannot be rewound"))?;
        let rewinder = Rewinder::start(handover, files, self.gate, scratch_dirs)?;
        Ok((rewinder, self.address))
    }

    /// Lets any other app run.
    pub fn release(&self) -> Result<(), Error> {
        self.gate.shutdown(Shutdown::Write).context("release it")
    }

    /// Returns a descriptor that is readable when a hook has reported or failed, or `None` once all
    /// hooks have run.
    pub fn watched(&self) -> Option<BorrowedFd<'_>> {
        (self.pending_hooks > 0).then(|| self.gate.as_fd())
    }

    /// The address on which the copy listens, or `None` until all hooks have run.
    pub fn address(&self) -> Option<SocketAddr> {
        (self.pending_hooks == 0).then_some(self.address)
    }

    pub fn read_hook_report(&mut self) -> Result<(), Error> {
        match rustix::io::read(&self.gate, &mut [0]) {
            Ok(1) => self.pending_hooks -= 1,
            _ => return Err(Error::new("a hook failed after the copy")),
        }
        Ok(())
    }
}

/// Creates a time namespace whose monotonic clock continues from the snapshot, so that none of the
/// app's timers is overdue.
fn resume_clock(frozen: Duration) -> io::Result<File> {
    const OFFSETS: &str = "/proc/self/timens_offsets";
    const SECOND: i128 = 1_000_000_000;
    // SAFETY: the flag leaves the descriptor table alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWTIME) }?;
    // Offsets are relative to the host's clock, and ppce may itself be in a time namespace.
    let offsets = fs::read_to_string(OFFSETS)?;
    let offsets: Vec<i128> =
        offsets.split_whitespace().skip(1).map_while(|word| word.parse().ok()).collect();
    let [seconds, nanoseconds] = offsets[..] else { return Err(io::ErrorKind::InvalidData.into()) };
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).map_err(io::Error::other)?;
    let offset =
        seconds * SECOND + nanoseconds - now.saturating_sub(frozen).as_nanos().cast_signed();
    fs::write(
        OFFSETS,
        format!("monotonic {} {}", offset.div_euclid(SECOND), offset.rem_euclid(SECOND)),
    )?;
    File::open("/proc/self/ns/time_for_children")
}
