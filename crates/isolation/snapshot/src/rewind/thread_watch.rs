//! Reads from /proc what a thread of the app is doing, without stopping it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::*;

use crate::format::{Process, Thread};
use crate::ptrace::{ARGUMENTS, RAX};

/// The calls in which a server waits for work.
#[rustfmt::skip]
const WAITING_FOR_WORK: &[i64] = &[
    SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6,
    SYS_accept, SYS_accept4, SYS_futex, SYS_futex_waitv, SYS_wait4, SYS_waitid, SYS_pause,
    SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
];
const READING: &[i64] = &[SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg];
const SLEEPING: &[i64] = &[SYS_nanosleep, SYS_clock_nanosleep];

pub(super) struct ThreadWatch {
    /// Has "running", or the number of the thread's system call and its arguments.
    call: File,
    /// Has how often the thread has been scheduled, if the kernel counts that.
    schedule: Option<File>,
    process: &'static Process,
    is_new: bool,
    /// Whether it was asleep in the snapshot, as a thread that does periodic work is.
    may_sleep: bool,
    /// Whether it was waiting there for another thread, with no timeout, as an idle thread of a pool does.
    is_pooled: bool,
}

impl ThreadWatch {
    pub fn of_old(thread: &Thread, process: &'static Process) -> io::Result<ThreadWatch> {
        let call = thread.registers[RAX].cast_signed();
        let arguments = ARGUMENTS.map(|index| thread.registers[index]);
        Ok(ThreadWatch {
            schedule: open(process, thread.id, "schedstat").ok(),
            is_new: false,
            may_sleep: SLEEPING.contains(&call),
            is_pooled: call == SYS_futex && !has_timeout(call, arguments),
            ..ThreadWatch::of_new(thread.id, process)?
        })
    }

    pub fn of_new(id: i32, process: &'static Process) -> io::Result<ThreadWatch> {
        let call = open(process, id, "syscall")?;
        Ok(ThreadWatch {
            call,
            schedule: None,
            process,
            is_new: true,
            may_sleep: false,
            is_pooled: false,
        })
    }

    pub fn is_waiting_for_work(&self) -> bool {
        // The text begins like "0 0x3 0x7f".
        let mut text = [0; 160];
        let mut words = read(&self.call, &mut text).split(" 0x");
        let Some(Ok(call)) = words.next().map(str::parse) else { return false };
        let mut next = || words.next().and_then(|word| u64::from_str_radix(word, 16).ok());
        let arguments = std::array::from_fn(|_| next().unwrap_or(0));
        let is_old =
            || self.process.descriptors.iter().any(|old| old.number == arguments[0] as i32);
        // A thread that the request has started, or one of a pool, goes on with its work after a timeout. An
        // event loop or a master process has timeouts all the time.
        let has_put_off_work =
            has_timeout(call, arguments) && (self.is_new || call == SYS_futex && self.is_pooled);
        WAITING_FOR_WORK.contains(&call) && !has_put_off_work
            || READING.contains(&call) && is_old()
            || SLEEPING.contains(&call) && self.may_sleep
    }

    /// If the thread is waiting for work, returns how often it has run. So if two calls return the same
    /// number, it has been asleep all the while.
    pub fn asleep_after(&self) -> Option<u64> {
        self.is_waiting_for_work().then(|| self.runs())?
    }

    /// How often the thread has run.
    pub fn runs(&self) -> Option<u64> {
        let mut text = [0; 64];
        let count = read(self.schedule.as_ref()?, &mut text).trim_end().rsplit(' ').next()?;
        count.parse().ok().filter(|count| *count > 0)
    }
}

/// Whether a system call is a wait that ends by itself.
#[allow(non_upper_case_globals)]
fn has_timeout(call: i64, arguments: [u64; 6]) -> bool {
    match call {
        SYS_poll => arguments[2] as i32 >= 0,
        SYS_epoll_wait | SYS_epoll_pwait => arguments[3] as i32 >= 0,
        SYS_ppoll | SYS_rt_sigtimedwait => arguments[2] != 0,
        SYS_futex | SYS_futex_waitv | SYS_epoll_pwait2 => arguments[3] != 0,
        SYS_select | SYS_pselect6 => arguments[4] != 0,
        _ => SLEEPING.contains(&call),
    }
}

/// Returns the CPU time of a process in nanoseconds, as of when each of its threads last stopped running.
pub(super) fn cpu_time(process: &Process) -> i64 {
    const WHOLE_PROCESS: i32 = 2;
    let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec`.
    unsafe { clock_gettime(!process.pid << 3 | WHOLE_PROCESS, &raw mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

fn open(process: &Process, id: i32, name: &str) -> io::Result<File> {
    File::open(format!("/proc/{}/task/{id}/{name}", process.pid))
}

fn read<'a>(file: &File, buffer: &'a mut [u8]) -> &'a str {
    let length = file.read_at(buffer, 0).unwrap_or(0);
    str::from_utf8(&buffer[..length]).unwrap_or_default()
}
