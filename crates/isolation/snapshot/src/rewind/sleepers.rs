//! Finds the threads and processes that have slept through a request, and so need no rewind. Stopping
//! them would cost more than all the rest of it.
//!
//! - A thread is *parked* while it sleeps in the very call in which the snapshot has it, as the idle
//!   threads of a pool do. Its registers are then those of the snapshot.
//! - A process is *dormant* while none of its threads has run since before the request arrived, as is usual
//!   for a master process. It holds nothing of the request, and has drawn no random number for it.
//!
//! A rewind checks again at its end that neither has woken.

use std::io;

use libc::{FUTEX_CLOCK_REALTIME, FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAIT_BITSET};
use privsep::procfs;

use super::thread_watch::{ThreadWatch, cpu_time};
use crate::format::{EndpointPair, OpenFileKind, Process, Snapshot, Thread};
use crate::ptrace::{self, ARGUMENTS, RAX, RIP};

/// How often the init process gives way to threads that are on their way back to sleep.
const MAX_YIELDS: usize = 20;

pub(super) struct Sleepers {
    snapshot: &'static Snapshot,
    /// The threads of each process.
    threads: Vec<Vec<Sleeper>>,
}

struct Sleeper {
    thread: &'static Thread,
    watch: ThreadWatch,
    can_park: bool,
    /// How often it had run when it was parked, and when its process became dormant.
    parked: Option<u64>,
    dormant: Option<u64>,
}

impl Sleepers {
    /// All threads must be stopped.
    pub fn new(snapshot: &'static Snapshot) -> io::Result<Sleepers> {
        let of_process = |process: &'static Process| {
            let sleeper = |thread: &'static Thread| {
                let watch = ThreadWatch::of_old(thread, process)?;
                // The main thread runs the steps of a rewind.
                let can_park = thread.id != process.pid && can_park(thread, process)?;
                Ok(Sleeper { thread, watch, can_park, parked: None, dormant: None })
            };
            process.threads.iter().map(sleeper).collect()
        };
        let threads = snapshot.processes.iter().map(of_process).collect::<io::Result<_>>()?;
        Ok(Sleepers { snapshot, threads })
    }

    /// Whether all threads were waiting for work at one instant. `new_threads` has the id and the
    /// process of each thread that is not in the snapshot.
    pub fn are_all_idle(&self, mut new_threads: impl Iterator<Item = (i32, usize)>) -> bool {
        let processes = &self.snapshot.processes;
        let is_waiting = |(id, process): (i32, usize)| {
            ThreadWatch::of_new(id, &processes[process]).is_ok_and(|new| new.is_waiting_for_work())
        };
        // If any thread runs during the check, it may wake one that has been seen waiting.
        let total = || processes.iter().map(cpu_time).sum::<i64>();
        let before = total();
        // A worker comes after its master process, and is more likely to be busy.
        self.threads.iter().rev().flatten().all(|old| old.watch.is_waiting_for_work())
            && new_threads.all(is_waiting)
            && total() == before
    }

    /// Notes that a process is dormant, if it can be. No request may have reached the copy yet.
    pub fn note_dormant(&mut self, index: usize) {
        let process = &self.snapshot.processes[index];
        if !can_be_dormant(self.snapshot, process) {
            return;
        }
        let threads = &mut self.threads[index];
        threads.iter_mut().for_each(|old| old.dormant = old.watch.asleep_after());
        let numbers = procfs::numeric_entries(&format!("/proc/{}/fd", process.pid));
        if numbers.map(|numbers| numbers.len()).ok() != Some(process.descriptors.len()) {
            threads.iter_mut().for_each(|old| old.dormant = None);
        }
    }

    /// Forgets each thread and process that has run since it was noted. With `is_thorough`, that includes
    /// any that has been woken and has not run yet. Returns whether there was any.
    pub fn forget_woken(&mut self, is_thorough: bool) -> bool {
        let mut has_woken = false;
        for threads in &mut self.threads {
            let mut is_dormant = true;
            for old in threads.iter_mut() {
                let is_noted = old.parked.or(old.dormant).is_some();
                let now = if is_thorough { ThreadWatch::asleep_after } else { ThreadWatch::runs };
                let runs = is_noted.then(|| now(&old.watch)).flatten();
                has_woken |= is_noted && runs != old.dormant.or(old.parked);
                old.parked = old.parked.filter(|_| old.parked == runs);
                is_dormant &= old.dormant.is_some() && old.dormant == runs;
            }
            threads.iter_mut().filter(|_| !is_dormant).for_each(|old| old.dormant = None);
        }
        has_woken
    }

    /// Has the next rewind leave no process out.
    pub fn forget_dormant(&mut self) {
        self.threads.iter_mut().flatten().for_each(|old| old.dormant = None);
    }

    /// Has the next rewind leave no thread out.
    pub fn forget_all(&mut self) {
        self.forget_dormant();
        self.threads.iter_mut().flatten().for_each(|old| old.parked = None);
    }

    pub fn is_dormant(&self, index: usize) -> bool {
        self.threads[index].iter().all(|old| old.dormant.is_some())
    }

    /// Lists the threads that a rewind must stop, each with the index of its process.
    pub fn awake(&self) -> impl Iterator<Item = (usize, &'static Thread)> {
        self.threads.iter().enumerate().flat_map(|(index, threads)| {
            let awake = threads.iter().filter(|old| old.parked.or(old.dormant).is_none());
            awake.map(move |old| (index, old.thread))
        })
    }

    /// Lets the stopped threads run, which must have the snapshot's registers. Those that can be parked go
    /// first, so that nothing can have changed what they wait for.
    pub fn resume(&mut self) -> io::Result<()> {
        let stopped =
            self.threads.iter_mut().flatten().filter(|old| old.parked.or(old.dormant).is_none());
        let (mut parking, others): (Vec<_>, Vec<_>) = stopped.partition(|old| old.can_park);
        let resume = |old: &&mut Sleeper| ptrace::request(libc::PTRACE_CONT, old.thread.id, 0);
        parking.iter().try_for_each(resume)?;
        for _ in 0..MAX_YIELDS {
            parking.retain_mut(|old| {
                old.parked = old.watch.asleep_after();
                old.parked.is_none()
            });
            if parking.is_empty() {
                break;
            }
            std::thread::yield_now();
        }
        others.iter().try_for_each(resume)
    }
}

/// Whether the snapshot has a thread in a wait that only another thread of its process can end, and that
/// the snapshot's memory does not end at once.
fn can_park(thread: &Thread, process: &Process) -> io::Result<bool> {
    const SYSCALL_INSTRUCTION: u16 = 0x050f;
    let registers = &thread.registers;
    let [address, operation, value, timeout, ..] = ARGUMENTS.map(|index| registers[index]);
    let waits = [FUTEX_WAIT, FUTEX_WAIT_BITSET].map(|wait| wait | FUTEX_PRIVATE_FLAG);
    // A timer's signal could become pending for the thread without waking it.
    Ok(process.self_reported.posix_timers.is_empty()
        && registers[RAX].cast_signed() == libc::SYS_futex
        && waits.contains(&(operation as i32 & !FUTEX_CLOCK_REALTIME))
        && timeout == 0
        && ptrace::read_word(thread.id, registers[RIP])? as u16 == SYSCALL_INSTRUCTION
        && ptrace::read_word(thread.id, address)? as u32 == value as u32)
}

/// Whether the other processes can be rewound without this one. It must have no timer or connection, and
/// must not have passed them anything through a pipe or the like, or have taken anything from one.
fn can_be_dormant(snapshot: &Snapshot, process: &Process) -> bool {
    let files = &snapshot.files;
    let others = snapshot.processes.iter().filter(|other| other.pid != process.pid);
    let others =
        || others.clone().flat_map(|other| &other.descriptors).map(|other| other.open_file);
    let is_independent = |index: usize| match &files.open_files[index].kind {
        OpenFileKind::End(pair, _) => {
            let is_empty = match &files.pairs[*pair] {
                EndpointPair::Pipe { content, .. } => content.is_empty(),
                EndpointPair::Sockets { unread, .. } => unread.iter().all(Vec::is_empty),
            };
            let is_its_end = |other: usize| matches!(files.open_files[other].kind, OpenFileKind::End(its, _) if its == *pair);
            is_empty && !others().any(is_its_end)
        }
        OpenFileKind::Event { count, .. } => *count == 0 && others().all(|other| other != index),
        OpenFileKind::Socket(socket) => socket.session.is_none(),
        OpenFileKind::Timer { .. } => false,
        _ => true,
    };
    let reported = &process.self_reported;
    reported.timers.is_empty()
        && reported.posix_timers.is_empty()
        && process.descriptors.iter().all(|own| is_independent(own.open_file))
}
