//! Starts a process's threads under their original ids, and holds them until all are confined.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use privsep::confine;
use privsep::syscall::check;
use rustix::thread::{CapabilitySet, futex};

use crate::format::{Process, Thread};
use crate::task::{self, CloneOptions, XsaveBlock};

/// The size of a thread's temporary stack. It must hold the few steps before the thread switches to
/// its own stack, and a signal handler during the last of them.
const STACK_SIZE: usize = 64 << 10;
const THREAD_FLAGS: i32 = libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM;

/// How many threads, besides the main thread, still have a capability.
static UNCONFINED: AtomicU32 = AtomicU32::new(0);
/// A futex that becomes 1 when the threads may resume.
static GO: AtomicU32 = AtomicU32::new(0);

pub(super) struct ThreadGroup<'a> {
    leader: &'a Thread,
    xsave: &'a [XsaveBlock],
}

/// Proof that every thread is confined. Only this type can resume the threads, so none of them runs
/// the app with a capability.
pub(super) struct ConfinedThreads<'a>(ThreadGroup<'a>);

impl<'a> ThreadGroup<'a> {
    pub fn start(
        process: &'a Process,
        xsave: &'a [Vec<XsaveBlock>],
    ) -> io::Result<ThreadGroup<'a>> {
        let mut threads = process.threads.iter().zip(xsave);
        let (leader, leader_xsave) = threads.next().ok_or(io::ErrorKind::NotFound)?;
        UNCONFINED.store(threads.len() as u32, Ordering::Release);
        let stacks =
            task::stack(STACK_SIZE * threads.len()).chunks_mut(STACK_SIZE / size_of::<u128>());
        for ((thread, xsave), stack) in threads.zip(stacks) {
            let work = Box::leak(Box::new(move || run_secondary_thread(thread, xsave)));
            let options = CloneOptions {
                flags: THREAD_FLAGS as u64,
                id: Some(thread.id),
                ..CloneOptions::default()
            };
            // SAFETY: nothing that the new thread uses is ever freed, and the thread does not
            // allocate.
            unsafe { options.start(stack, work) }?;
        }
        Ok(ThreadGroup { leader, xsave: leader_xsave })
    }

    pub fn confine(self) -> io::Result<ConfinedThreads<'a>> {
        restore_and_confine_thread(self.leader)?;
        while let left @ 1.. = UNCONFINED.load(Ordering::Acquire) {
            let _ = futex::wait(&UNCONFINED, futex::Flags::PRIVATE, left, None);
        }
        Ok(ConfinedThreads(self))
    }
}

impl ConfinedThreads<'_> {
    pub fn resume(self) -> ! {
        GO.store(1, Ordering::Release);
        let _ = futex::wake(&GO, futex::Flags::PRIVATE, i32::MAX.cast_unsigned());
        // SAFETY: every thread is confined, and the process holds only the app's descriptors.
        unsafe { task::resume(self.0.leader, self.0.xsave) }
    }
}

/// Confines a thread other than the main thread, and resumes it when the main thread says so. If
/// this function returns, the process exits and the copy fails.
fn run_secondary_thread(thread: &Thread, xsave: &[XsaveBlock]) {
    if restore_and_confine_thread(thread).is_err() {
        return;
    }
    if UNCONFINED.fetch_sub(1, Ordering::AcqRel) == 1 {
        let _ = futex::wake(&UNCONFINED, futex::Flags::PRIVATE, 1);
    }
    while GO.load(Ordering::Acquire) == 0 {
        let _ = futex::wait(&GO, futex::Flags::PRIVATE, 0, None);
    }
    // SAFETY: as in `ConfinedThreads::resume`, which has set `GO`.
    unsafe { task::resume(thread, xsave) }
}

/// Restores the kernel's state for the calling thread, and drops its last capability.
fn restore_and_confine_thread(thread: &Thread) -> io::Result<()> {
    let Thread { name, signal_stack, clear_on_exit, robust_list: [head, len], rseq, .. } = thread;
    let [base, flags, size] = *signal_stack;
    let flags = flags as i32 & !libc::SS_ONSTACK;
    // SAFETY: the kernel only reads the name and the stack's description. The addresses that it
    // keeps are in the app's memory, so their validity is the app's concern.
    unsafe {
        check(libc::prctl(libc::PR_SET_NAME, name.as_ptr()))?;
        libc::syscall(libc::SYS_set_tid_address, *clear_on_exit);
        // A thread that has no such stack must not keep the one that it inherits from ppce.
        let stack = [base, u64::from(flags.cast_unsigned()), size];
        check(libc::syscall(libc::SYS_sigaltstack, stack.as_ptr(), 0u64))?;
        if *head != 0 {
            check(libc::syscall(libc::SYS_set_robust_list, *head, *len))?;
        }
        if let [address @ (1..), len, signature] = *rseq {
            check(libc::syscall(libc::SYS_rseq, address, len, 0u64, signature))?;
        }
    }
    Ok(confine::keep_capabilities(CapabilitySet::empty())?)
}
