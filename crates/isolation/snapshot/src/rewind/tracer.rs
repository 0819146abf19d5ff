//! Traces every thread of a copy: it notes the calls that seccomp stops, and stops all threads for a
//! rewind.

use std::collections::BTreeMap;
use std::io;

use rustix::process::{WaitOptions, WaitStatus, wait};

use super::changes::{Call, Changes, may_have_passed_descriptor};
use super::obstacle::Obstacle;
use crate::format::{OpenFileKind, Snapshot};
use crate::ptrace::{self, ARGUMENTS, ORIG_RAX, RAX};

const OPTIONS: i32 = libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;

pub(super) struct Tracer {
    snapshot: &'static Snapshot,
    threads: BTreeMap<i32, TracedThread>,
    /// One entry for each process of the snapshot.
    pub changes: Vec<Changes>,
    /// Once this is set, the copy is only kept running.
    pub obstacle: Option<Obstacle>,
    /// How many hooks have yet to close the gate.
    pub pending_hooks: usize,
    /// How often a hook has closed the gate, since the caller last took this count.
    pub gate_closings: usize,
}

struct TracedThread {
    /// The index of its process in the snapshot.
    process: usize,
    is_new: bool,
    must_stop: bool,
    is_stopped: bool,
}

impl TracedThread {
    fn new(process: usize, is_new: bool) -> TracedThread {
        TracedThread { process, is_new, must_stop: is_new, is_stopped: false }
    }

    fn is_awaited(&self) -> bool {
        self.must_stop && !self.is_stopped
    }
}

impl Tracer {
    pub fn attach(snapshot: &'static Snapshot) -> io::Result<Tracer> {
        let mut threads = BTreeMap::new();
        for (process, frozen) in snapshot.processes.iter().enumerate() {
            for thread in &frozen.threads {
                ptrace::request(libc::PTRACE_SEIZE, thread.id, OPTIONS)?;
                threads.insert(thread.id, TracedThread::new(process, false));
            }
        }
        let changes = snapshot.processes.iter().map(|_| Changes::default()).collect();
        Ok(Tracer {
            snapshot,
            threads,
            changes,
            obstacle: None,
            pending_hooks: 0,
            gate_closings: 0,
        })
    }

    /// Lists the threads that the request has started, each with the index of its process.
    pub fn new_threads(&self) -> impl Iterator<Item = (i32, usize)> {
        let new = self.threads.iter().filter(|(_, thread)| thread.is_new);
        new.map(|(id, thread)| (*id, thread.process))
    }

    /// Handles what `wait` has reported of a thread, and lets it go on if it has stopped.
    pub fn handle(&mut self, id: i32, status: WaitStatus) {
        let Some(signal) = status.stopping_signal() else {
            if self.threads.remove(&id).is_some_and(|thread| !thread.is_new) {
                self.obstacle.get_or_insert(Obstacle::Exited);
            }
            return;
        };
        let event = status.as_raw() >> 16;
        // A copy that cannot be rewound must still become ready for its request.
        if self.obstacle.is_none() || self.pending_hooks > 0 {
            let found = self.note(id, event, signal).err();
            self.obstacle = self.obstacle.or(found);
        }
        // A request fails only if the thread has been killed, which `wait` reports next.
        let _ = match event {
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => {
                ptrace::request(libc::PTRACE_LISTEN, id, 0)
            }
            0 => ptrace::request(libc::PTRACE_CONT, id, signal),
            _ => ptrace::request(libc::PTRACE_CONT, id, 0),
        };
    }

    /// Stops these threads and all new ones, each where it is about to return from the kernel.
    pub fn stop(&mut self, ids: impl Iterator<Item = i32>) -> Result<(), Obstacle> {
        for id in ids {
            self.threads.get_mut(&id).ok_or(Obstacle::Exited)?.must_stop = true;
        }
        for (id, _) in self.threads.iter().filter(|(_, thread)| thread.is_awaited()) {
            let _ = ptrace::request(libc::PTRACE_INTERRUPT, *id, 0);
        }
        while self.threads.values().any(TracedThread::is_awaited) {
            let found = rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))?;
            let (id, status) = found.ok_or(Obstacle::Failed)?;
            let id = id.as_raw_pid();
            if self.threads.get(&id).is_some_and(|thread| !thread.must_stop) {
                self.handle(id, status);
            } else if status.as_raw() >> 8 == libc::PTRACE_EVENT_STOP << 8 | libc::SIGTRAP {
                self.find(id)?.is_stopped = true;
            } else {
                // Any other stop may have used the interrupt up.
                let _ = ptrace::request(libc::PTRACE_INTERRUPT, id, 0);
                self.handle(id, status);
            }
            self.obstacle.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Forgets the new threads, which must have exited.
    pub fn forget_new_threads(&mut self) {
        self.threads.retain(|_, thread| !thread.is_new);
    }

    /// Notes that all threads are about to run.
    pub fn note_resumed(&mut self) {
        self.threads
            .values_mut()
            .for_each(|thread| *thread = TracedThread::new(thread.process, false));
    }

    fn note(&mut self, id: i32, event: i32, signal: i32) -> Result<(), Obstacle> {
        let index = self.find(id)?.process;
        match event {
            libc::PTRACE_EVENT_SECCOMP => {
                let mut registers = ptrace::registers(id)?;
                let call = Call {
                    number: i64::from(registers[ORIG_RAX] as i32),
                    arguments: ARGUMENTS.map(|register| registers[register]),
                    thread: id,
                    process: &self.snapshot.processes[index],
                    files: &self.snapshot.files,
                };
                let is_gate = matches!(call.old_file(0), Some(OpenFileKind::Gate));
                if call.number != libc::SYS_close || !is_gate {
                    self.changes[index].note(&call)?;
                    return Obstacle::Descriptor.unless(!may_have_passed_descriptor(&self.changes));
                }
                if self.pending_hooks > 0 {
                    self.pending_hooks -= 1;
                    self.gate_closings += 1;
                }
                // The hook needs the gate again after each rewind, so the call only seems to succeed.
                registers[ORIG_RAX] = u64::MAX;
                registers[RAX] = 0;
                ptrace::set_registers(id, &registers)?;
            }
            // The new thread may have come and gone already.
            libc::PTRACE_EVENT_CLONE => _ = self.find(ptrace::new_task(id)?),
            libc::PTRACE_EVENT_STOP => Obstacle::Signal.unless(signal == libc::SIGTRAP)?,
            0 => self.changes[index].note_signal(signal),
            _ => return Err(Obstacle::ChildProcess),
        }
        Ok(())
    }

    /// Returns a thread's entry. A thread that has none is added as a new one.
    fn find(&mut self, id: i32) -> Result<&mut TracedThread, Obstacle> {
        if !self.threads.contains_key(&id) {
            let mut processes = self.snapshot.processes.iter();
            // SAFETY: with signal 0, the call only checks that the thread is in the process.
            let has_thread = |pid: i32| unsafe { libc::tgkill(pid, id, 0) } == 0;
            let process = processes.position(|process| has_thread(process.pid));
            let process = process.ok_or(Obstacle::ChildProcess)?;
            self.threads.insert(id, TracedThread::new(process, true));
        }
        self.threads.get_mut(&id).ok_or(Obstacle::Failed)
    }
}
