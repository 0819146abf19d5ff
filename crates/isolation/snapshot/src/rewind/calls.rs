//! The system calls that a request may make unobserved, and why a rewind can do without seeing them.
//! Seccomp stops every other call for the init process.

use libc::*;
use privsep::seccomp::Condition::{self, BitsClear, Equals, Int, Within};
use privsep::seccomp::{Action, Filter};

use crate::format::Process;

/// A descriptor in a further gap between those of the snapshot is traced as they are.
const MAX_GAPS: usize = 16;

/// These calls change nothing except the caller's memory and registers, its signal mask, and counters.
#[rustfmt::skip]
const WITHOUT_EFFECT: &[i64] = &[
    SYS_stat, SYS_fstat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_access,
    SYS_faccessat, SYS_faccessat2, SYS_getcwd, SYS_readlink, SYS_readlinkat, SYS_getxattr,
    SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_fsync,
    SYS_fdatasync, SYS_sync_file_range, SYS_fadvise64, SYS_readahead, SYS_msync, SYS_get_mempolicy,
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgid, SYS_getpgrp, SYS_getsid, SYS_getrlimit,
    SYS_getrusage, SYS_times, SYS_getpriority, SYS_ioprio_get, SYS_getcpu, SYS_sched_yield,
    SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_get_priority_max,
    SYS_sched_get_priority_min, SYS_sched_rr_get_interval, SYS_sched_getaffinity, SYS_sched_getattr,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups,
    SYS_capget, SYS_rt_sigprocmask, SYS_rt_sigpending, SYS_time, SYS_gettimeofday,
    SYS_clock_gettime, SYS_clock_getres, SYS_getitimer, SYS_timer_gettime, SYS_timer_getoverrun,
    SYS_timerfd_gettime, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_uname, SYS_sysinfo,
    SYS_getrandom,
];

/// These calls wait. A rewind interrupts every wait that a request has begun.
#[rustfmt::skip]
const WAITING: &[i64] = &[
    SYS_futex_waitv, SYS_nanosleep, SYS_clock_nanosleep, SYS_pause, SYS_rt_sigsuspend,
    SYS_rt_sigtimedwait, SYS_wait4, SYS_waitid, SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6,
    SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2,
];

/// These calls open a descriptor, or change an offset, a buffer, a lock or a setting that /proc
/// shows. `descriptors` closes the new descriptors, and compares those of the snapshot.
#[rustfmt::skip]
const ON_DESCRIPTORS: &[i64] = &[
    SYS_pipe, SYS_pipe2, SYS_pidfd_open, SYS_accept, SYS_accept4, SYS_eventfd,
    SYS_eventfd2, SYS_epoll_create, SYS_epoll_create1, SYS_epoll_ctl, SYS_timerfd_create,
    SYS_timerfd_settime, SYS_signalfd, SYS_signalfd4, SYS_inotify_init, SYS_inotify_init1,
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_lseek, SYS_getdents,
    SYS_getdents64, SYS_flock, SYS_tee, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg,
];

/// These calls can also change a file. `scratch` compares all that the app can write to, except
/// /data, whose files are meant to last.
#[rustfmt::skip]
const ON_FILES: &[i64] = &[
    SYS_open, SYS_openat, SYS_openat2, SYS_creat, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev,
    SYS_pwritev2, SYS_sendfile, SYS_copy_file_range, SYS_splice, SYS_truncate, SYS_ftruncate,
    SYS_rename, SYS_renameat, SYS_renameat2, SYS_mkdir, SYS_mkdirat, SYS_rmdir, SYS_link, SYS_linkat,
    SYS_unlink, SYS_unlinkat, SYS_symlink, SYS_symlinkat, SYS_mknod, SYS_mknodat, SYS_chmod,
    SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_chown, SYS_fchown, SYS_lchown, SYS_fchownat,
    SYS_utime, SYS_utimes, SYS_futimesat, SYS_utimensat,
];

/// The flags that every thread library passes to `clone`.
const THREAD: i32 =
    CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
const PTHREAD: i32 = THREAD | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;

/// Returns the filter for one process of a copy.
pub(super) fn filter(process: &Process) -> Filter {
    let mut filter = Filter::new(Action::Trace);
    // ptrace reports each exit by itself.
    let exits = [SYS_exit, SYS_exit_group];
    for call in [WITHOUT_EFFECT, WAITING, ON_DESCRIPTORS, ON_FILES, &exits].concat() {
        filter.set(call, Action::Allow);
    }
    // The kernel keeps the arguments of a thread's last sleep for this call, which could reveal them.
    filter.set(SYS_restart_syscall, Action::Fail(EINTR));

    let mut allow_values = |call, position, values: &[i32]| {
        values.iter().for_each(|value| filter.allow_if(call, &[Int(position, *value)]));
    };
    // ptrace reports each new thread by itself. The flags are those of glibc, musl and Go.
    allow_values(SYS_clone, 0, &[PTHREAD, PTHREAD | CLONE_DETACHED, THREAD, THREAD | CLONE_SETTLS]);
    allow_values(SYS_socket, 0, &[AF_INET, AF_INET6, AF_NETLINK]);
    allow_values(SYS_fcntl, 1, &[F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GET_SEALS, F_GETPIPE_SZ]);
    allow_values(
        SYS_fcntl,
        1,
        &[F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW],
    );
    let requests = [FIONBIO, FIONREAD, FIOCLEX, FIONCLEX, TIOCOUTQ, TCGETS, TCGETS2, TIOCGWINSZ];
    allow_values(SYS_ioctl, 1, &requests.map(|request| request as i32));
    allow_values(SYS_prctl, 0, &[PR_GET_NAME, PR_GET_DUMPABLE, PR_CAPBSET_READ]);
    // These set and get the bases of FS and GS, which are registers.
    allow_values(SYS_arch_prctl, 0, &[0x1001, 0x1002, 0x1003, 0x1004]);
    allow_values(SYS_membarrier, 0, &[MEMBARRIER_CMD_QUERY, MEMBARRIER_CMD_PRIVATE_EXPEDITED]);
    // Other operations can make a sleeping thread wait for another address.
    let plain = [FUTEX_WAIT, FUTEX_WAKE, FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP];
    for flags in
        [FUTEX_PRIVATE_FLAG, FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME, 0, FUTEX_CLOCK_REALTIME]
    {
        allow_values(SYS_futex, 1, &plain.map(|operation| operation | flags));
    }
    // This advice moves pages into or out of memory, and leaves their contents alone.
    let paging = [MADV_WILLNEED, MADV_COLD, MADV_PAGEOUT, MADV_POPULATE_READ, MADV_POPULATE_WRITE];
    allow_values(SYS_madvise, 2, &paging);

    // Without `MAP_FIXED`, a new mapping can only fill a gap. `memory` empties the gaps. A later call on
    // huge pages would change more memory than it names.
    filter.allow_if(SYS_mmap, &[BitsClear(3, (MAP_FIXED | MAP_HUGETLB).cast_unsigned())]);
    filter.allow_if(SYS_memfd_create, &[BitsClear(1, MFD_HUGETLB)]);
    // With this flag, a send would also connect the socket.
    filter.allow_if(SYS_sendto, &[BitsClear(3, MSG_FASTOPEN.cast_unsigned())]);
    // Without a new value, these calls only report the present one.
    for (call, position) in [(SYS_rt_sigaction, 1), (SYS_sigaltstack, 0), (SYS_prlimit64, 2)] {
        filter.allow_if(call, &[Equals(position, 0)]);
    }

    // What these calls do to a new descriptor ends when that is closed.
    let gaps = descriptor_gaps(process);
    for (first, last) in
        gaps.iter().take(MAX_GAPS).chain(gaps.last().filter(|_| gaps.len() > MAX_GAPS))
    {
        let is_new = |position| -> Condition { Within(position, *first, *last) };
        for call in [SYS_close, SYS_connect, SYS_bind, SYS_listen, SYS_shutdown] {
            filter.allow_if(call, &[is_new(0)]);
        }
        filter.allow_if(SYS_close_range, &[is_new(0), is_new(1), Int(2, 0)]);
        for level in [SOL_SOCKET, IPPROTO_TCP] {
            filter.allow_if(SYS_setsockopt, &[is_new(0), Int(1, level)]);
        }
    }
    filter
}

/// Returns the first and last number of each run of descriptors that the snapshot does not use.
pub(super) fn descriptor_gaps(process: &Process) -> Vec<(u32, u32)> {
    let mut gaps = Vec::new();
    let mut next = 0;
    for number in process.descriptors.iter().map(|descriptor| descriptor.number.cast_unsigned()) {
        if number > next {
            gaps.push((next, number - 1));
        }
        next = number + 1;
    }
    gaps.push((next, u32::MAX));
    gaps
}
