//! Takes a snapshot of the app in this sandbox, and leaves the app running.
//!
//! This code runs in the sandbox's init process, with the app's user id. It refuses any state that
//! `restore` could not rebuild.

mod content_store;
mod descriptors;
mod gate;
mod inotify;
mod memory;
mod process;
mod scratch;
pub(crate) mod sockets;
pub(crate) mod target;
mod timers;
pub(crate) mod trace;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use privsep::{Context, Error, channel, procfs};
use rustix::net::SocketType;
use rustix::time::{ClockId, clock_gettime};

use crate::format::{SharedFiles, Snapshot, SnapshotInfo};
use crate::memfd;
use descriptors::OpenFileTable;
pub(crate) use descriptors::duplicate_from;
use gate::Gate;
use memory::MemoryCollector;
use scratch::WritableFiles;
use target::FreezeTarget;
use trace::StoppedThreads;

/// How long a refused snapshot is retried. The cause, such as a connection or a pending signal, may
/// be about to go away.
const RETRY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const DESCRIPTORS_PER_MESSAGE: usize = 64;

/// Takes a snapshot. Returns its summary, and a socket from which the template receives the
/// snapshot's files.
pub fn freeze(target: &FreezeTarget) -> Result<(SnapshotInfo, OwnedFd), Error> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    loop {
        match attempt(target) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(RETRY_DELAY),
            result => return result,
        }
    }
}

fn attempt(target: &FreezeTarget) -> Result<(SnapshotInfo, OwnedFd), Error> {
    target.wait_until_idle();
    // `stopped` is dropped before `gate`, so the threads run again first, and then pass the gate.
    let gate = Gate::call_hooks(target)?;
    target.wait_until_idle();
    let stopped = StoppedThreads::all(target)?;
    let clock = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();

    refuse_system_v()?;
    let pids = target.order_parents_first()?;
    let hooks = gate.count(&pids, target.needs_hooks)?;
    let mut scratch = WritableFiles::walk(target.scratch_dirs)?;
    let mut table = OpenFileTable::new(target, &gate)?;
    // Descriptors come before mappings, because a descriptor gives access to a whole file, of which
    // a mapping may show only a part.
    let descriptors_by_process =
        pids.iter().map(|pid| table.add(*pid, &mut scratch).map_err(in_process(*pid)));
    let descriptors_by_process = descriptors_by_process.collect::<Result<Vec<_>, _>>()?;
    let mut memory_collector = MemoryCollector::new(target)?;
    let mut processes = Vec::new();
    for (pid, descriptors) in pids.iter().copied().zip(descriptors_by_process) {
        let memory = memory_collector.add(pid, &mut scratch).map_err(in_process(pid))?;
        let process = process::describe(target, pid, &stopped, memory, descriptors);
        processes.push(process.map_err(in_process(pid))?);
    }

    let FreezeTarget { address, is_rewindable, .. } = *target;
    let info = SnapshotInfo { processes: processes.len(), hooks, clock, address, is_rewindable };
    let WritableFiles { entries, blobs, store, .. } = scratch;
    let OpenFileTable { pairs, open_files, .. } = table;
    let snapshot = Snapshot { processes, files: SharedFiles { entries, blobs, pairs, open_files } };
    let hand_over = || {
        let snapshot = memfd::pack(&snapshot)?;
        let first = [snapshot.as_fd(), memory_collector.store.as_fd(), store.as_fd()];
        queue_on_socket(
            first.into_iter().chain(memory_collector.files.iter().map(AsFd::as_fd)).collect(),
        )
    };
    let files_socket = hand_over().context("hand its image over")?;
    drop(stopped);
    gate.open(&pids).map(|()| (info, files_socket))
}

fn in_process(pid: i32) -> impl Fn(Error) -> Error {
    move |error| Error {
        message: format!("in {}, {}", procfs::describe_process(pid), error.message),
        ..error
    }
}

fn refuse_system_v() -> Result<(), Error> {
    for (table, what) in
        [("shm", "shared memory"), ("sem", "semaphores"), ("msg", "message queues")]
    {
        // A kernel without System V IPC has no such tables.
        if procfs::text("sysvipc", table).is_ok_and(|rows| rows.lines().count() > 1) {
            return Err(Error::new(format!("it has System V {what}"))
                .help("use the POSIX kind, or make them after the copy"));
        }
    }
    Ok(())
}

fn queue_on_socket(files: Vec<BorrowedFd<'_>>) -> std::io::Result<OwnedFd> {
    let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    for batch in files.chunks(DESCRIPTORS_PER_MESSAGE) {
        channel::send(&ours, &batch.len(), batch)?;
    }
    Ok(theirs)
}
