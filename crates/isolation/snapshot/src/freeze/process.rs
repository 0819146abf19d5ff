//! Describes the state of a process and its threads, apart from memory and descriptors.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use privsep::procfs::{self, Fields, PAGE};
use privsep::syscall::check;
use privsep::{Context, Error};

use super::target::FreezeTarget;
use super::timers;
use super::trace::{StoppedThreads, Tracee, find_syscall};
use crate::format::{
    Descriptor, Leadership, Memory, PosixTimer, Process, SelfReportedState, Thread,
};
use crate::ptrace;
use crate::task::{ARCH_GET_XCOMP_PERM, XFEATURE_AMX_TILE_DATA};

const RESOURCES: u64 = 16;
const PROTECTION_KEYS: u64 = 16;

/// Makes system calls inside a stopped process, to read state that the kernel reports only to that
/// process.
struct SyscallInjector<'a> {
    leader: &'a Tracee,
    memory: File,
    /// The address of a `syscall` instruction in the process's vDSO.
    syscall_address: u64,
    /// A page in the stopped process that receives the results. It is unmapped when this value is
    /// dropped.
    page: u64,
}

pub(super) fn describe(
    target: &FreezeTarget,
    pid: i32,
    stopped: &StoppedThreads,
    memory: Memory,
    descriptors: Vec<Descriptor>,
) -> Result<Process, Error> {
    let mut ids =
        procfs::numeric_entries(&format!("/proc/{pid}/task")).context("list its threads")?;
    ids.sort_by_key(|id| *id != pid);
    ids.iter().try_for_each(|id| refuse_lost_state(*id))?;
    let stat = procfs::stat(pid).context("read its state")?;
    let leadership = leadership(pid, &stat)?;
    let directory = procfs::link(pid, "cwd").context("find its working directory")?;
    target.refuse_data(&directory)?;

    let posix_timers = timers::list(pid)?;
    let describe = || {
        let tracee = |id: &i32| stopped.0.get(id).ok_or(io::ErrorKind::NotFound);
        let injector = SyscallInjector::new(pid, tracee(&pid)?, &memory)?;
        let threads = ids.iter().map(|id| injector.thread(*id, tracee(id)?));
        let threads = threads.collect::<io::Result<_>>()?;
        let limit = |resource| {
            injector.query(injector.leader, libc::SYS_getrlimit, &[resource, injector.page])
        };
        let self_reported = injector.self_reported(posix_timers)?;
        let [code, data, rest] = [&stat[26..28], &stat[45..48], &stat[48..52]];
        let mm_addresses = [code, data, &[self_reported.heap_end, stat[28]], rest].concat();
        io::Result::Ok(Process {
            pid,
            parent: stat[4] as i32,
            leadership,
            threads,
            limits: (0..RESOURCES).map(limit).collect::<io::Result<_>>()?,
            memory,
            descriptors,
            program: procfs::link(pid, "exe")?,
            directory,
            umask: Fields::read(pid, "status")?.number("Umask", 8)? as u32,
            auxv: fs::read(format!("/proc/{pid}/auxv"))?,
            mm_addresses: mm_addresses.try_into().map_err(|_| io::ErrorKind::InvalidData)?,
            self_reported,
        })
    };
    describe().context("read its state")
}

/// Fails if a thread has state that a copy would lose.
fn refuse_lost_state(id: i32) -> Result<(), Error> {
    let read = || {
        let status = Fields::read(id, "status")?;
        let own = Fields::read("self", "status")?;
        let pending = status.number("SigPnd", 16)? | status.number("ShdPnd", 16)?;
        let filters = status.number("Seccomp_filters", 10)?;
        let has_own_filter = filters != own.number("Seccomp_filters", 10)? + 1;
        io::Result::Ok((pending & !(1 << (libc::SIGURG - 1)), has_own_filter))
    };
    let (pending, has_own_filter) = read().context("read its state")?;
    if pending != 0 {
        let signal = pending.trailing_zeros() + 1;
        Err(Error::new(format!("signal {signal} is pending")).help("have the app take the signal"))
    } else if has_own_filter {
        Err(Error::new("the app has a seccomp filter of its own").help("install it after the copy"))
    } else {
        Ok(())
    }
}

fn leadership(pid: i32, stat: &[u64; 52]) -> Result<Leadership, Error> {
    let parent = procfs::stat(stat[4] as i32).context("read its parent's state")?;
    let own = pid as u64;
    let [group, session] = [stat[5], stat[6]];
    if session == own {
        Ok(Leadership::Session)
    } else if session == parent[6] && group == own {
        Ok(Leadership::Group)
    } else if session == parent[6] && group == parent[5] {
        Ok(Leadership::Nothing)
    } else {
        Err(Error::new("the process group is neither its own nor its parent's")
            .help("start the app without job control"))
    }
}

impl<'a> SyscallInjector<'a> {
    fn new(pid: i32, leader: &'a Tracee, layout: &Memory) -> io::Result<SyscallInjector<'a>> {
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        let vdso = layout.kernel.iter().find(|(name, _)| name == "[vdso]");
        let syscall_address = find_syscall(&memory, vdso.map(|(_, range)| range))?;
        let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let page = leader.call(
            syscall_address,
            libc::SYS_mmap,
            &[0, PAGE, WRITABLE, kind, u64::MAX, 0],
        )?;
        Ok(SyscallInjector { leader, memory, syscall_address, page })
    }

    /// Makes a system call that writes its result to `page`, and returns the first `N` words of
    /// that page.
    fn query<const N: usize>(
        &self,
        thread: &Tracee,
        call: i64,
        arguments: &[u64],
    ) -> io::Result<[u64; N]> {
        thread.call(self.syscall_address, call, arguments)?;
        let mut words = [[0; 8]; N];
        self.memory.read_exact_at(words.as_flattened_mut(), self.page)?;
        Ok(words.map(u64::from_ne_bytes))
    }

    fn setting(&self, thread: &Tracee, option: i32) -> io::Result<u64> {
        self.query(thread, libc::SYS_prctl, &[option as u64, self.page]).map(|[word]| word)
    }

    fn thread(&self, id: i32, tracee: &Tracee) -> io::Result<Thread> {
        let page = self.page;
        let name: [u64; 2] =
            self.query(tracee, libc::SYS_prctl, &[libc::PR_GET_NAME as u64, page])?;
        Ok(Thread {
            id,
            name: (u128::from(name[1]) << 64 | u128::from(name[0])).to_le_bytes(),
            registers: tracee.registers,
            xsave: ptrace::xsave(id)?,
            blocked: tracee.blocked,
            signal_stack: self.query(tracee, libc::SYS_sigaltstack, &[0, page])?,
            clear_on_exit: self.setting(tracee, libc::PR_GET_TID_ADDRESS)?,
            robust_list: robust_list(id)?,
            rseq: ptrace::rseq(id)?,
        })
    }

    fn self_reported(&self, posix_timers: Vec<PosixTimer>) -> io::Result<SelfReportedState> {
        let leader = self.leader;
        let page = self.page;
        let mut self_reported = SelfReportedState { posix_timers, ..SelfReportedState::default() };
        for timer in &mut self_reported.posix_timers {
            timer.setting =
                self.query(leader, libc::SYS_timer_gettime, &[timer.id as u64, page])?;
        }
        for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
            let action =
                self.query(leader, libc::SYS_rt_sigaction, &[signal as u64, 0, page, 8])?;
            // The flags of SIGCHLD matter even without a handler.
            if action[0] != libc::SIG_DFL as u64 || signal == libc::SIGCHLD {
                self_reported.handlers.push((signal, action));
            }
        }
        for which in [libc::ITIMER_REAL, libc::ITIMER_VIRTUAL, libc::ITIMER_PROF] {
            let timer = self.query(leader, libc::SYS_getitimer, &[which as u64, page])?;
            if timer != [0; 4] {
                self_reported.timers.push((which, timer));
            }
        }
        self_reported.heap_end = leader.call(self.syscall_address, libc::SYS_brk, &[0])?;
        self_reported.subreaper = self.setting(leader, libc::PR_GET_CHILD_SUBREAPER)? as i32 != 0;
        self_reported.death_signal = self.setting(leader, libc::PR_GET_PDEATHSIG)? as i32;
        let permitted = self.query(leader, libc::SYS_arch_prctl, &[ARCH_GET_XCOMP_PERM, page]);
        self_reported.may_use_amx =
            permitted.is_ok_and(|[features]| features >> XFEATURE_AMX_TILE_DATA & 1 == 1);
        // Only an allocated key can be put on a page, so trying each key shows which are allocated.
        // This comes last, because a key may make the page inaccessible.
        let fits = |key: &u64| {
            leader
                .call(self.syscall_address, libc::SYS_pkey_mprotect, &[page, PAGE, WRITABLE, *key])
                .is_ok()
        };
        self_reported.keys = (1..PROTECTION_KEYS).filter(fits).map(|key| key as i32).collect();
        fits(&0);
        Ok(self_reported)
    }
}

const WRITABLE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;

impl Drop for SyscallInjector<'_> {
    fn drop(&mut self) {
        let _ = self.leader.call(self.syscall_address, libc::SYS_munmap, &[self.page, PAGE]);
    }
}

fn robust_list(id: i32) -> io::Result<[u64; 2]> {
    let mut head = 0u64;
    let mut len = 0u64;
    // SAFETY: the kernel writes one word through each pointer.
    check(unsafe {
        libc::syscall(libc::SYS_get_robust_list, i64::from(id), &raw mut head, &raw mut len)
    })?;
    Ok([head, len])
}
