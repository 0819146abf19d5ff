//! The seccomp filters of sandboxes, file servers and helpers, for x86-64.

use libc::*;

use super::{Action, Condition, Filter};

/// The calls that an app may make. Any other call fails with `ENOSYS`, as if the kernel were too
/// old to have it, which programs know how to handle.
#[rustfmt::skip]
const APP_CALLS: &[i64] = &[
    // Files and directories. The mounts and Landlock decide which of them the app can reach.
    SYS_read, SYS_write, SYS_open, SYS_openat, SYS_openat2, SYS_creat, SYS_close, SYS_close_range,
    SYS_stat, SYS_fstat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_lseek,
    SYS_pread64, SYS_pwrite64, SYS_readv, SYS_writev, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_access, SYS_faccessat, SYS_faccessat2, SYS_dup, SYS_dup2, SYS_dup3, SYS_fcntl,
    SYS_flock, SYS_ioctl, SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_truncate,
    SYS_ftruncate, SYS_fallocate, SYS_fadvise64, SYS_readahead, SYS_getdents, SYS_getdents64,
    SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_rename, SYS_renameat, SYS_renameat2, SYS_mkdir,
    SYS_mkdirat, SYS_rmdir, SYS_link, SYS_linkat, SYS_unlink, SYS_unlinkat, SYS_symlink,
    SYS_symlinkat, SYS_readlink, SYS_readlinkat, SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2,
    SYS_chown, SYS_fchown, SYS_lchown, SYS_fchownat, SYS_umask, SYS_utime, SYS_utimes,
    SYS_futimesat, SYS_utimensat, SYS_mknod, SYS_mknodat, SYS_sendfile, SYS_copy_file_range,
    SYS_splice, SYS_tee, SYS_pipe, SYS_pipe2, SYS_memfd_create,
    // Extended attributes, which copying a file preserves.
    SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_removexattr, SYS_lremovexattr,
    SYS_fremovexattr,
    // The app's own memory. `mincore` is left out, because it shows what others have read into the
    // page cache.
    SYS_mmap, SYS_mprotect, SYS_munmap, SYS_brk, SYS_mremap, SYS_msync, SYS_madvise, SYS_mlock,
    SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_membarrier, SYS_get_mempolicy,
    SYS_set_mempolicy, SYS_mbind, SYS_pkey_mprotect, SYS_pkey_alloc, SYS_pkey_free,
    // Processes and threads, within the pid namespace.
    SYS_clone, SYS_fork, SYS_vfork, SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4,
    SYS_waitid, SYS_getpid, SYS_getppid, SYS_gettid, SYS_setpgid, SYS_getpgid, SYS_getpgrp,
    SYS_setsid, SYS_getsid, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_futex,
    SYS_futex_waitv, SYS_prctl, SYS_arch_prctl, SYS_pidfd_open, SYS_getrlimit, SYS_setrlimit,
    SYS_prlimit64, SYS_getrusage, SYS_times, SYS_getpriority, SYS_setpriority, SYS_ioprio_get,
    SYS_getcpu, SYS_sched_yield, SYS_sched_getparam, SYS_sched_setparam, SYS_sched_getscheduler,
    SYS_sched_setscheduler, SYS_sched_get_priority_max, SYS_sched_get_priority_min,
    SYS_sched_rr_get_interval, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getattr,
    // User and group ids. Without capabilities, the app cannot change them.
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups,
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setfsuid,
    SYS_setfsgid, SYS_setgroups, SYS_capget, SYS_capset,
    // Signals.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait,
    SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_rt_sigsuspend, SYS_sigaltstack, SYS_kill,
    SYS_tkill, SYS_tgkill, SYS_pidfd_send_signal, SYS_pause, SYS_restart_syscall, SYS_signalfd,
    SYS_signalfd4,
    // Clocks and timers. The app can read the time, but not set it.
    SYS_time, SYS_gettimeofday, SYS_clock_gettime, SYS_clock_getres, SYS_nanosleep,
    SYS_clock_nanosleep, SYS_alarm, SYS_getitimer, SYS_setitimer, SYS_timer_create,
    SYS_timer_settime, SYS_timer_gettime, SYS_timer_getoverrun, SYS_timer_delete,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_timerfd_gettime,
    // Waiting for events. io_uring is left out: its operations bypass seccomp.
    SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6, SYS_epoll_create, SYS_epoll_create1,
    SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd, SYS_eventfd2,
    SYS_inotify_init, SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    // Sockets, within the network namespace. `sandbox_allow_list` has the rules for creating one.
    SYS_connect, SYS_accept, SYS_accept4, SYS_bind, SYS_listen, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_setsockopt, SYS_getsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg,
    SYS_recvmsg, SYS_sendmmsg, SYS_recvmmsg,
    // System V objects, within the IPC namespace.
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl,
    SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl,
    // Facts about the machine, and random numbers.
    SYS_uname, SYS_sysinfo, SYS_getrandom,
    // Calls with which the app can confine itself further.
    SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self,
];

/// The additional calls that the launcher and a sandbox's init process need. The app's filter
/// denies them.
const SETUP_CALLS: [i64; 8] = [
    SYS_unshare,
    SYS_setns,
    SYS_mount,
    SYS_umount2,
    SYS_pivot_root,
    SYS_sethostname,
    SYS_pidfd_getfd,
    SYS_clone3,
];

/// The calls that an init process needs to freeze its app. The app's filter denies these too.
const FREEZE_CALLS: [i64; 3] = [SYS_ptrace, SYS_kcmp, SYS_get_robust_list];

/// The only calls that a file server may make. It can open nothing, so it has only the descriptors
/// that it is given.
#[rustfmt::skip]
const FILE_SERVER_CALLS: &[i64] = &[
    // The kernel's FUSE requests, the monitor's responses, and the files that come with those
    // responses.
    SYS_read, SYS_write, SYS_writev, SYS_sendmsg, SYS_recvmsg, SYS_pread64, SYS_pwrite64, SYS_lseek,
    SYS_ftruncate, SYS_copy_file_range, SYS_statx, SYS_fstat, SYS_pipe2, SYS_splice, SYS_fcntl, SYS_close,
    // Polling for the next message.
    SYS_poll, SYS_ppoll, SYS_sched_yield,
    // What Rust's standard library needs.
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_madvise, SYS_getrandom, SYS_clock_gettime,
    SYS_exit_group,
];

pub fn file_server() -> Filter {
    let mut filter = Filter::new(Action::Fail(ENOSYS));
    for call in FILE_SERVER_CALLS {
        filter.set(*call, Action::Allow);
    }
    filter
}

/// The calls that a helper may make with any arguments. A helper can neither open a file, nor
/// create or connect a socket.
#[rustfmt::skip]
const HELPER_CALLS: &[i64] = &[
    // The sockets and files that the helper is given, and memory files for long messages.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_close,
    SYS_pread64, SYS_pwrite64, SYS_fstat, SYS_memfd_create,
    // The event loop.
    SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_poll, SYS_ppoll, SYS_futex,
    // What Rust's standard library needs.
    SYS_brk, SYS_mremap, SYS_munmap, SYS_madvise, SYS_getrandom, SYS_clock_gettime, SYS_exit_group,
];

pub fn helper() -> Filter {
    let mut filter = Filter::new(Action::Fail(ENOSYS));
    for call in HELPER_CALLS {
        filter.set(*call, Action::Allow);
    }
    filter.allow_if(SYS_mmap, &[Condition::BitsClear(2, PROT_EXEC.cast_unsigned())]);
    // With `MSG_FASTOPEN`, a send would also connect the socket.
    filter.allow_if(SYS_sendto, &[Condition::BitsClear(3, MSG_FASTOPEN.cast_unsigned())]);
    filter.allow_if(SYS_sendmsg, &[Condition::BitsClear(2, MSG_FASTOPEN.cast_unsigned())]);
    for request in [FIONBIO, FIONREAD] {
        filter.allow_if(SYS_ioctl, &[Condition::Int(1, request as i32)]);
    }
    filter.allow_if(SYS_setsockopt, &[Condition::Int(1, SOL_SOCKET), Condition::Int(2, SO_LINGER)]);
    for command in [F_GETFD, F_GETFL, F_GET_SEALS, F_DUPFD_CLOEXEC] {
        filter.allow_if(SYS_fcntl, &[Condition::Int(1, command)]);
    }
    filter
}

/// The allow-list for everything in a sandbox. The launcher installs it once, and each sandbox
/// inherits it at no cost.
pub fn sandbox_allow_list() -> Filter {
    let mut filter = Filter::new(Action::Fail(ENOSYS));
    for call in APP_CALLS.iter().chain(&SETUP_CALLS).chain(&FREEZE_CALLS) {
        filter.set(*call, Action::Allow);
    }
    // Other address families are denied, because a network namespace does not confine them all:
    // vsock reaches the hypervisor.
    for call in [SYS_socket, SYS_socketpair] {
        filter.set(call, Action::Fail(EAFNOSUPPORT));
        filter.allow_if(call, &[Condition::Int(0, AF_UNIX)]);
    }
    for family in [AF_INET, AF_INET6] {
        for protocol in [0, IPPROTO_TCP, IPPROTO_UDP] {
            filter.allow_if(SYS_socket, &[Condition::Int(0, family), Condition::Int(2, protocol)]);
        }
    }
    // Programs use netlink to list their network interfaces.
    filter.allow_if(SYS_socket, &[Condition::Int(0, AF_NETLINK), Condition::Int(2, NETLINK_ROUTE)]);
    filter
}

/// The filter that is stacked on the allow-list before an app is executed. It denies the calls that
/// only the init process needs, and reports calls to `listen`.
pub fn started_app() -> Filter {
    let mut filter = copied_app();
    // This is how ppce learns that the app is ready, without polling.
    filter.set(SYS_listen, Action::Notify);
    filter
}

/// An additional filter for an app with a persistent home, so that the app cannot get around its
/// quota.
pub fn home_quota() -> Filter {
    let mut filter = Filter::new(Action::Allow);
    // One `fallocate` could take the whole disk. Programs fall back to writing, as they do on NFS.
    filter.set(SYS_fallocate, Action::Fail(EOPNOTSUPP));
    filter
        .allow_if(SYS_fallocate, &[Condition::Int(1, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)]);
    // ppce stops writes to a full home by lowering `RLIMIT_FSIZE`, so the app must not change that
    // limit.
    filter.set(SYS_setrlimit, Action::Fail(EPERM));
    filter.set(SYS_prlimit64, Action::Fail(EPERM));
    filter.allow_if(SYS_prlimit64, &[Condition::Equals(2, 0)]);
    for resource in (0..=RLIMIT_RTTIME).filter(|resource| *resource != RLIMIT_FSIZE) {
        filter.allow_if(SYS_setrlimit, &[Condition::Int(0, resource as i32)]);
        filter.allow_if(SYS_prlimit64, &[Condition::Int(1, resource as i32)]);
    }
    filter
}

/// Like [`started_app`], but for a copy. A copy is already listening, so `listen` is not reported.
pub fn copied_app() -> Filter {
    let mut filter = Filter::new(Action::Allow);
    for call in SETUP_CALLS {
        filter.set(call, Action::Fail(EPERM));
    }
    for call in FREEZE_CALLS {
        filter.set(call, Action::Fail(ENOSYS));
    }
    // Seccomp cannot read the flags of clone3. On ENOSYS, libc falls back to clone.
    filter.set(SYS_clone3, Action::Fail(ENOSYS));
    let namespaces = CLONE_NEWUSER
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWNET
        | CLONE_NEWIPC
        | CLONE_NEWUTS
        | CLONE_NEWCGROUP;
    filter.set(SYS_clone, Action::Fail(EPERM));
    filter.allow_if(SYS_clone, &[Condition::BitsClear(0, namespaces.cast_unsigned())]);
    filter
}
