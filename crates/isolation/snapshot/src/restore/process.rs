//! Restores the state of a process, apart from its private memory, descriptors and threads.

use std::io;
use std::os::fd::AsRawFd;

use privsep::procfs::PAGE;
use privsep::syscall::check;
use rustix::fs::{Mode, OFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use rustix::process::{chdir, getpid, set_child_subreaper, setpgid, setsid, umask};

use super::files::RestoredFds;
use crate::format::{Leadership, Process, SelfReportedState, SharedMapping};
use crate::layout::{len, start};
use crate::task::{ARCH_REQ_XCOMP_PERM, XFEATURE_AMX_TILE_DATA};
use crate::working_set::TouchedPages;

/// `struct prctl_mm_map`.
#[repr(C)]
struct PrctlMmMap {
    mm_addresses: [u64; 11],
    auxv: *const u8,
    auxv_len: u32,
    program: i32,
}

pub(super) fn restore_leadership(process: &Process) -> rustix::io::Result<()> {
    match process.leadership {
        Leadership::Session => setsid().map(drop),
        Leadership::Group => setpgid(None, None),
        Leadership::Nothing => Ok(()),
    }
}

/// Faults in the pages that a request would touch.
pub(super) fn prefault(TouchedPages { read, written }: &TouchedPages) {
    // The written ranges are many and short, so touching each page costs less than a system call
    // for each range.
    for page in written.iter().flat_map(|run| run.clone().step_by(PAGE as usize)) {
        // SAFETY: the page belongs to the app and is writable, and the instruction leaves its
        // contents unchanged.
        unsafe { std::arch::asm!("or byte ptr [{}], 0", in(reg) page, options(nostack)) };
    }
    for run in read {
        // SAFETY: this advice changes no memory. If it fails, the first request is only slower.
        let _ = unsafe { madvise(start(run), len(run), Advice::LinuxPopulateRead) };
    }
}

pub(super) fn map_shared(process: &Process, restored_fds: &RestoredFds) -> io::Result<()> {
    for SharedMapping { range, access, blob, offset } in &process.memory.shared {
        let file = restored_fds.blobs[*blob].as_ref().ok_or(io::ErrorKind::NotFound)?;
        let access = ProtFlags::from_bits_retain(*access);
        let kind = MapFlags::SHARED | MapFlags::FIXED_NOREPLACE;
        // SAFETY: with `FIXED_NOREPLACE`, the call cannot replace an existing mapping.
        unsafe { mmap(start(range), len(range), access, kind, file, *offset) }?;
    }
    Ok(())
}

/// Restores the process's heap bounds, its command line and /proc/self/exe.
pub(super) fn restore_mm_map(process: &Process) -> io::Result<()> {
    keep_malloc_off_brk()?;
    let program = rustix::fs::open(&process.program, OFlags::RDONLY, Mode::empty())?;
    let map = PrctlMmMap {
        mm_addresses: process.mm_addresses,
        auxv: process.auxv.as_ptr(),
        auxv_len: process.auxv.len() as u32,
        program: program.as_raw_fd(),
    };
    // SAFETY: the kernel only reads the map, and the vector that it points to.
    check(unsafe {
        libc::prctl(
            libc::PR_SET_MM,
            libc::PR_SET_MM_MAP as u64,
            &raw const map,
            size_of::<PrctlMmMap>(),
            0u64,
        )
    })
    .map(drop)
}

/// Stops malloc from using `brk`, because the program break is about to become the app's while ppce
/// still allocates.
///
/// A failed `brk` returns the current break, which glibc takes for success if it is higher than the
/// requested one. glibc would then write to unmapped memory, or carry on in the app's heap.
fn keep_malloc_off_brk() -> io::Result<()> {
    // SAFETY: these options change only how later blocks are obtained and released.
    let is_set = unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 0) == 1
            && libc::mallopt(libc::M_TRIM_THRESHOLD, -1) == 1
    };
    if is_set { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
}

pub(super) fn restore_settings(process: &Process) -> io::Result<()> {
    let SelfReportedState { handlers, timers, subreaper, keys, may_use_amx, .. } =
        &process.self_reported;
    chdir(&process.directory)?;
    umask(Mode::from_raw_mode(process.umask));
    if *subreaper {
        set_child_subreaper(Some(getpid()))?;
    }
    // SAFETY: the kernel only reads each value, and each has the layout in which the kernel
    // reported it. All signals are blocked, so no handler runs. Protection keys are put only on the
    // app's regions.
    unsafe {
        for (signal, action) in handlers {
            check(libc::syscall(
                libc::SYS_rt_sigaction,
                i64::from(*signal),
                action.as_ptr(),
                0u64,
                8u64,
            ))?;
        }
        for (which, timer) in timers {
            check(libc::syscall(libc::SYS_setitimer, i64::from(*which), timer.as_ptr(), 0u64))?;
        }
        for (resource, limit) in process.limits.iter().enumerate() {
            check(libc::syscall(libc::SYS_setrlimit, resource, limit.as_ptr()))?;
        }
        if *may_use_amx {
            check(libc::syscall(
                libc::SYS_arch_prctl,
                ARCH_REQ_XCOMP_PERM,
                XFEATURE_AMX_TILE_DATA,
            ))?;
        }
        // The kernel allocates keys from 1 upwards.
        for _ in 0..keys.last().copied().unwrap_or(0) {
            check(libc::syscall(libc::SYS_pkey_alloc, 0u64, 0u64))?;
        }
        let specs = process.memory.private.iter().map(|region| &region.spec);
        for spec in specs.filter(|spec| keys.contains(&spec.key)) {
            let access = u64::from(spec.access);
            let key = i64::from(spec.key);
            check(libc::syscall(
                libc::SYS_pkey_mprotect,
                start(&spec.range),
                len(&spec.range),
                access,
                key,
            ))?;
        }
    }
    Ok(())
}

/// Restores the timers from `timer_create`. Call this once the threads exist, because a timer may signal one of them.
pub(super) fn restore_posix_timers(process: &Process) -> io::Result<()> {
    for timer in &process.self_reported.posix_timers {
        let mut id = -1i32;
        // SAFETY: all-zero is a valid `sigevent`. The kernel reads it and the setting, and writes one int.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            event.sigev_value.sival_ptr = std::ptr::without_provenance_mut(timer.value as usize);
            event.sigev_signo = timer.signal;
            event.sigev_notify = timer.notify;
            event.sigev_notify_thread_id = timer.thread;
            // The kernel counts the ids up from 0 in each process, and does not reuse that of a deleted timer.
            loop {
                check(libc::syscall(
                    libc::SYS_timer_create,
                    i64::from(timer.clock),
                    &raw const event,
                    &raw mut id,
                ))?;
                if id >= timer.id {
                    break;
                }
                check(libc::syscall(libc::SYS_timer_delete, i64::from(id)))?;
            }
            check(libc::syscall(
                libc::SYS_timer_settime,
                i64::from(timer.id),
                0u64,
                timer.setting.as_ptr(),
                0u64,
            ))?;
        }
    }
    Ok(())
}

/// Restores the parent-death signal. Call this only once the process has its final parent.
pub(super) fn restore_death_signal(process: &Process) {
    if process.self_reported.death_signal != 0 {
        // SAFETY: the call takes only a signal number, which came from the kernel.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, process.self_reported.death_signal as u64) };
    }
}
