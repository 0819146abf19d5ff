//! Finds out whether an app has finished its work, so that a rewind does not cut any short.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::*;

use crate::format::{Process, Snapshot};
use crate::ptrace::RAX;

/// The calls in which a server waits for work.
#[rustfmt::skip]
const WAITING_FOR_WORK: &[i64] = &[
    SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6,
    SYS_accept, SYS_accept4, SYS_futex, SYS_futex_waitv, SYS_wait4, SYS_waitid, SYS_pause,
    SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
];
const READING: &[i64] = &[SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg];
const SLEEPING: &[i64] = &[SYS_nanosleep, SYS_clock_nanosleep];

pub(super) struct IdleCheck {
    snapshot: &'static Snapshot,
    threads: Vec<WatchedThread>,
}

struct WatchedThread {
    /// Its /proc/ID/syscall.
    call: File,
    process: &'static Process,
    /// Whether it was asleep in the snapshot, as a thread that does periodic work is.
    may_sleep: bool,
}

impl IdleCheck {
    pub fn new(snapshot: &'static Snapshot) -> io::Result<IdleCheck> {
        let mut threads = Vec::new();
        // A worker comes after its master process, and is more likely to be busy.
        for process in snapshot.processes.iter().rev() {
            for thread in &process.threads {
                let may_sleep = SLEEPING.contains(&thread.registers[RAX].cast_signed());
                threads.push(WatchedThread::new(thread.id, process, may_sleep)?);
            }
        }
        Ok(IdleCheck { snapshot, threads })
    }

    /// Whether all threads were waiting for work at one instant. `new_threads` has the id and the
    /// process of each thread that is not in the snapshot.
    pub fn is_idle(&self, mut new_threads: impl Iterator<Item = (i32, usize)>) -> bool {
        let is_waiting = |(id, process): (i32, usize)| {
            WatchedThread::new(id, &self.snapshot.processes[process], false)
                .is_ok_and(|thread| thread.is_waiting())
        };
        // If any thread runs during the check, it may wake one that has been seen waiting.
        let before = self.cpu_time();
        self.threads.iter().all(WatchedThread::is_waiting)
            && new_threads.all(is_waiting)
            && self.cpu_time() == before
    }

    fn cpu_time(&self) -> i64 {
        const WHOLE_PROCESS: i32 = 2;
        let nanoseconds = |process: &Process| {
            let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the kernel writes one `timespec`.
            unsafe { clock_gettime(!process.pid << 3 | WHOLE_PROCESS, &raw mut time) };
            time.tv_sec * 1_000_000_000 + time.tv_nsec
        };
        self.snapshot.processes.iter().map(nanoseconds).sum()
    }
}

impl WatchedThread {
    fn new(id: i32, process: &'static Process, may_sleep: bool) -> io::Result<WatchedThread> {
        let call = File::open(format!("/proc/{}/task/{id}/syscall", process.pid))?;
        Ok(WatchedThread { call, process, may_sleep })
    }

    fn is_waiting(&self) -> bool {
        // The file has "running", or the number of the call and its arguments, such as "0 0x3 0x7f…".
        let mut text = [0; 32];
        let length = self.call.read_at(&mut text, 0).unwrap_or(0);
        let mut words = str::from_utf8(&text[..length]).unwrap_or_default().split(" 0x");
        let Some(Ok(call)) = words.next().map(str::parse) else { return false };
        let first = words.next().and_then(|word| i32::from_str_radix(word, 16).ok());
        let is_old = || self.process.descriptors.iter().any(|old| Some(old.number) == first);
        WAITING_FOR_WORK.contains(&call)
            || READING.contains(&call) && is_old()
            || SLEEPING.contains(&call) && self.may_sleep
    }
}
