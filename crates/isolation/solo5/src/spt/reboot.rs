//! Boots an spt guest again, from a signal handler in the guest's own process.
//!
//! The guest can write to all writable memory of its process. So before it first runs, all memory but its
//! own is made read-only. It cannot change that, or the signal's action or mask, so it cannot affect the
//! handler. The handler writes only to the guest's memory, and does not use thread-local storage.

use std::convert::Infallible;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::sync::OnceLock;

use privsep::seccomp::Condition::{Equals, Int};
use privsep::seccomp::{Filter, Program};
use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::fs::{Mode, OFlags};

use super::poll_set::PollSet;
use super::x86_64::{self, ARCH_SET_FS, ARCH_SET_GS, SignalHandler, raw_call};
use crate::guest::Guest;
use crate::memory::{BOOT_INFO, Memory};
use crate::memory_reset::MemoryReset;
use crate::rewind::{self, SIGNAL};

/// The stack of the handler, which is in the guest's memory and is wiped last.
const STACK: Range<u64> = BOOT_INFO.end..BOOT_INFO.end + 0x8000;

static PLAN: OnceLock<Plan> = OnceLock::new();

struct Plan {
    memory: MemoryReset,
    entry: u64,
    memory_size: u64,
    link: RawFd,
    set: RawFd,
    timer: RawFd,
    filter: Program,
}

/// Confines the tender under `filter`, and boots the guest for the first time.
pub(super) fn run(
    guest: &Guest,
    memory: &Memory<'_>,
    events: &PollSet,
    mut filter: Filter,
) -> Result<Infallible, Error> {
    let (link, _) = guest.nets().next().ok_or_else(|| Error::new("it has no net device"))?;
    let reset = MemoryReset::new(memory, STACK);
    reset.allow(&mut filter);
    filter.allow_if(libc::SYS_arch_prctl, &[Int(0, ARCH_SET_GS)]);
    // With a signal mask, a wait that the handler interrupts would leave that mask in force.
    filter.allow_if(libc::SYS_epoll_pwait, &[Int(0, events.set.as_raw_fd()), Equals(4, 0)]);
    let filter = filter.compile();
    handle_signal().context("handle the signal for a rewind")?;
    PLAN.get_or_init(|| Plan {
        memory: reset,
        entry: memory.layout.entry,
        memory_size: memory.size,
        link: link.as_raw_fd(),
        set: events.set.as_raw_fd(),
        timer: events.timer.as_raw_fd(),
        filter,
    });
    // SAFETY: the stack is mapped and unused, and nothing on the present one is needed again.
    unsafe { x86_64::switch_stack(STACK.end, first_boot) }
}

fn handle_signal() -> std::io::Result<()> {
    let size = (STACK.end - STACK.start) as usize;
    let start = std::ptr::with_exposed_provenance_mut(STACK.start as usize);
    let stack = libc::stack_t { ss_sp: start, ss_flags: 0, ss_size: size };
    // SAFETY: all-zero is a valid `sigaction`, the stack is mapped, and the handler never returns.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = x86_64::on_signal::<Plan> as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        check(libc::sigaltstack(&raw const stack, std::ptr::null_mut()))?;
        check(libc::sigaction(SIGNAL, &raw const action, std::ptr::null_mut())).map(drop)
    }
}

extern "C" fn first_boot() -> ! {
    let Some(plan) = PLAN.get() else { fail() };
    if seal(plan.memory_size).is_none() || plan.filter.install().is_err() {
        fail();
    }
    plan.boot()
}

/// Makes all memory above the guest's read-only. It must not allocate, or a new mapping could stay writable.
fn seal(memory_size: u64) -> Option<()> {
    let maps = rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY, Mode::empty()).ok()?;
    let mut text = [0; 16 << 10];
    let mut length = 0;
    while let count @ 1.. = rustix::io::read(&maps, &mut text[length..]).ok()? {
        length = Some(length + count).filter(|length| *length < text.len())?;
    }
    // A line begins like "7f12c000-7f12d000 rw-p".
    for line in text[..length].split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        let mut words = line.split(|byte| b"- ".contains(byte));
        let mut address = || u64::from_str_radix(str::from_utf8(words.next()?).ok()?, 16).ok();
        let (start, end) = (address()?, address()?);
        if start >= memory_size && words.next()?.starts_with(b"rw") {
            let arguments = [start, end - start, libc::PROT_READ as u64, 0];
            // SAFETY: from here on, this process writes only to the guest's memory.
            (unsafe { raw_call(libc::SYS_mprotect, arguments) } == 0).then_some(())?;
        }
    }
    // Closing the file would call the C library.
    // SAFETY: the descriptor has no other owner.
    (unsafe { raw_call(libc::SYS_close, [maps.into_raw_fd() as u64, 0, 0, 0]) } == 0).then_some(())
}

impl SignalHandler for Plan {
    const STACK_TOP: u64 = STACK.end;

    extern "C" fn handle(number: u64) -> ! {
        let Some(plan) = PLAN.get() else { fail() };
        let disarmed = [0u64; 4];
        let mut event = [0u64; 2];
        // SAFETY: the guest is not running, and never continues. The tender never closes the descriptors. The
        // kernel reads one `itimerspec`, and writes one `epoll_event`.
        let is_reset = unsafe {
            plan.memory.apply()
                && raw_call(
                    libc::SYS_timerfd_settime,
                    [plan.timer as u64, 0, disarmed.as_ptr().expose_provenance() as u64, 0],
                ) == 0
                && rewind::confirm(BorrowedFd::borrow_raw(plan.link), number).is_ok()
                && raw_call(
                    libc::SYS_epoll_pwait,
                    [plan.set as u64, event.as_mut_ptr().expose_provenance() as u64, 1, u64::MAX],
                ) == 1
        };
        if is_reset { plan.boot() } else { fail() }
    }
}

impl Plan {
    fn boot(&self) -> ! {
        // SAFETY: nothing uses thread-local storage any more. The image and its boot information are in
        // place, and this process is confined.
        unsafe {
            for base in [ARCH_SET_FS, ARCH_SET_GS] {
                raw_call(libc::SYS_arch_prctl, [base as u64, 0, 0, 0]);
            }
            x86_64::enter(self.entry, self.memory_size, BOOT_INFO.start, STACK)
        }
    }
}

fn fail() -> ! {
    loop {
        // SAFETY: the call takes only a number.
        unsafe { raw_call(libc::SYS_exit_group, [1, 0, 0, 0]) };
    }
}
