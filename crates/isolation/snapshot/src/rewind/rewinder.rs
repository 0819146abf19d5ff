//! The ordered steps of a rewind.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use privsep::{Context, Error};
use rustix::net::{RecvFlags, recv};
use rustix::process::{Pid, WaitStatus};

use super::descriptors::Descriptors;
use super::handover::Handover;
use super::memory::Memory;
use super::obstacle::Obstacle;
use super::scratch::Scratch;
use super::script::{self, ANY_RESULT, Script};
use super::sleepers::Sleepers;
use super::tracer::Tracer;
use super::{calls, settings};
use crate::format::{OpenFileKind, Process, Snapshot};
use crate::memfd;
use crate::ptrace::{self, EFLAGS};

/// The one flag that a thread can change and ptrace cannot.
const CPUID_FLAG: u64 = 1 << 21;
/// More messages than this on the gate do not come from hooks.
const MAX_GATE_MESSAGES: usize = 1024;

/// A copy that can be rewound, in the init process of its sandbox.
pub struct Rewinder {
    snapshot: &'static Snapshot,
    tracer: Tracer,
    script: Script,
    /// One entry for each process.
    memories: Vec<Memory>,
    /// None once the copy cannot be rewound, so that closing a descriptor has its usual effect.
    descriptors: Option<Descriptors>,
    scratch: Scratch,
    sleepers: Sleepers,
    gate: UnixStream,
}

impl Rewinder {
    /// Takes over a copy whose threads have not been released yet, records its state, and starts it.
    pub(crate) fn start(
        handover: Handover,
        mut files: Vec<OwnedFd>,
        gate: UnixStream,
        scratch_dirs: &[&str],
    ) -> Result<Rewinder, Error> {
        let record = || {
            let blobs = files.split_off(files.len().min(2));
            let [description, script] = files
                .try_into()
                .ok()
                .filter(|_| blobs.len() == handover.blobs)
                .ok_or(rustix::io::Errno::MFILE)?;
            let snapshot: &'static Snapshot = Box::leak(Box::new(memfd::unpack(&description)?));
            let script_range = handover.script..handover.script + script::SIZE;
            let memory =
                |process| Memory::new(process, handover.pages.clone(), script_range.clone());
            let mut tracer = Tracer::attach(snapshot)?;
            let threads = snapshot.processes.iter().flat_map(|process| &process.threads);
            tracer.stop(threads.map(|thread| thread.id)).map_err(|_| io::ErrorKind::Interrupted)?;
            io::Result::Ok(Rewinder {
                snapshot,
                tracer,
                script: Script::new(&File::from(script), handover.script)?,
                memories: snapshot.processes.iter().map(memory).collect::<io::Result<_>>()?,
                descriptors: Some(Descriptors::record(snapshot)?),
                scratch: Scratch::record(scratch_dirs, blobs)?,
                sleepers: Sleepers::new(snapshot)?,
                gate,
            })
        };
        let mut rewinder = record().context("prepare it for `rewind`")?;
        rewinder.confine_and_run().map_err(|_| Error::new("cannot prepare it for `rewind`"))?;
        Ok(rewinder)
    }

    /// Handles what `wait` has reported of any process or thread. Fails if a hook has failed.
    pub fn handle(&mut self, id: Pid, status: WaitStatus) -> Result<(), Error> {
        self.tracer.handle(id.as_raw_pid(), status);
        if self.tracer.obstacle.is_some() {
            self.descriptors = None;
        }
        for _ in 0..std::mem::take(&mut self.tracer.gate_closings) {
            if !matches!(recv(&self.gate, &mut [0], RecvFlags::DONTWAIT), Ok((1, _))) {
                return Err(Error::new("a hook failed after the copy"));
            }
        }
        Ok(())
    }

    /// Whether all hooks have run since the copy was started or rewound.
    pub fn is_reseeded(&self) -> bool {
        self.tracer.pending_hooks == 0 && self.tracer.gate_closings == 0
    }

    /// What already rules out a rewind, if anything does.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.tracer.obstacle
    }

    /// Whether every thread is waiting for work.
    pub fn is_idle(&self) -> bool {
        self.sleepers.are_all_idle(self.tracer.new_threads())
    }

    /// Whether [`Rewinder::note_dormant`] is worth waiting for the copy to go idle.
    pub fn may_have_dormant(&self) -> bool {
        self.running_processes().count() > 1
    }

    /// Notes which processes the next rewind can leave out, unless they run until then. Call this before a
    /// request can reach the copy.
    pub fn note_dormant(&mut self) {
        for index in Vec::from_iter(self.running_processes()) {
            let is_as_frozen = self.tracer.new_threads().all(|(_, process)| process != index)
                && !self.tracer.changes[index].has_set_timer
                && self.memories[index].has_its_size().unwrap_or(false);
            if is_as_frozen {
                self.sleepers.note_dormant(index);
            }
        }
    }

    /// Stops the copy, and returns it to the snapshot. Returns the number of its TCP sockets, all of
    /// which only listen. After a failure, the copy must be killed.
    pub fn reset(&mut self) -> Result<u64, Obstacle> {
        let processes = &self.snapshot.processes;
        self.sleepers.forget_woken(false);
        let mut is_reset = vec![false; processes.len()];
        loop {
            let was_any_signal_sent = self.stop()?;
            for index in Vec::from_iter(self.running_processes()) {
                if !std::mem::replace(&mut is_reset[index], true) {
                    self.reset_process(index)?;
                }
            }
            // Nothing that can change a file has a new descriptor or mapping any more.
            if !self.reset_files()? {
                self.sleepers.forget_dormant();
                continue;
            }
            for (index, thread) in self.sleepers.awake() {
                let is_main = thread.id == processes[index].pid;
                settings::check_no_signal(thread.id, is_main, was_any_signal_sent)?;
            }
            Obstacle::Busy.unless(!self.sleepers.forget_woken(true))?;
            return Ok(self.descriptors.as_ref().ok_or(Obstacle::Failed)?.tcp_listeners());
        }
    }

    /// Lists the processes that are not dormant.
    fn running_processes(&self) -> impl Iterator<Item = usize> {
        (0..self.snapshot.processes.len()).filter(|index| !self.sleepers.is_dormant(*index))
    }

    /// Stops the threads that need a rewind, and ends the new ones. Returns whether any has sent a signal.
    fn stop(&mut self) -> Result<bool, Obstacle> {
        let Rewinder { snapshot, tracer, sleepers, script, .. } = self;
        // Each thread that is stopped may have affected another just before.
        let was_any_sent = loop {
            let stopped = sleepers.awake().count();
            tracer.stop(sleepers.awake().map(|(_, thread)| thread.id))?;
            let was_any_sent = tracer.changes.iter().any(|changes| changes.has_sent_signal);
            // These can change a thread that goes on sleeping, and the exit of a thread can wake any other.
            let may_have_changed = was_any_sent
                || tracer.changes.iter().any(|changes| changes.has_moved_waiters)
                || tracer.new_threads().next().is_some();
            if may_have_changed {
                sleepers.forget_all();
            } else {
                sleepers.forget_woken(true);
            }
            if sleepers.awake().count() == stopped {
                break was_any_sent;
            }
        };
        // The exit of a thread writes to memory, so it comes before that is reset.
        for (id, index) in tracer.new_threads() {
            script.end_thread(id, &snapshot.processes[index].threads[0])?;
        }
        tracer.forget_new_threads();
        Ok(was_any_sent)
    }

    /// Resets what only the process itself can: its memory and its settings.
    fn reset_process(&mut self, index: usize) -> Result<(), Obstacle> {
        let Rewinder { snapshot, tracer, script, memories, descriptors, .. } = self;
        let descriptors = descriptors.as_ref().ok_or(Obstacle::Failed)?;
        let process = &snapshot.processes[index];
        let changes = std::mem::take(&mut tracer.changes[index]);
        descriptors.plan_closing(index, script);
        memories[index].plan(&changes, script)?;
        settings::plan(process, &changes, script);
        descriptors.plan_rearming(index, script);
        for thread in &process.threads {
            if changes.signal_stacks.contains(&thread.id) {
                settings::plan_signal_stack(thread, script);
            }
            script.run(thread)?;
        }
        memories[index].remove_leftovers(script)
    }

    /// Resets the scratch files and all open files. Returns false if a dormant process may depend on what
    /// had changed, and must be rewound too.
    fn reset_files(&mut self) -> Result<bool, Obstacle> {
        let Rewinder { snapshot, sleepers, script, scratch, descriptors, gate, .. } = self;
        let descriptors = descriptors.as_mut().ok_or(Obstacle::Failed)?;
        let has_scratch_changed = scratch.reset()?;
        let changed = descriptors.reset_files()?;
        for (index, process) in snapshot.processes.iter().enumerate() {
            if sleepers.is_dormant(index) {
                let has_changed = process.descriptors.iter().any(|own| changed[own.open_file]);
                if has_scratch_changed || has_changed || !descriptors.are_unchanged(index) {
                    return Ok(false);
                }
            } else if !descriptors.repair(index, script)? {
                script.run(&process.threads[0])?;
                Obstacle::Descriptor.unless(descriptors.are_unchanged(index))?;
            }
        }
        let is_empty = |_| recv(&*gate, &mut [0], RecvFlags::DONTWAIT).is_err();
        Obstacle::Descriptor.unless((0..MAX_GATE_MESSAGES).any(is_empty)).map(|()| true)
    }

    /// Lets a copy that has been reset run from the snapshot's registers. Its hooks then reseed it.
    pub fn resume(&mut self) -> Result<(), Obstacle> {
        self.descriptors.as_ref().ok_or(Obstacle::Failed)?.restart()?;
        self.run_from_snapshot()
    }

    /// Removes what is left of ppce from the new copy, and has seccomp trace its calls.
    fn confine_and_run(&mut self) -> Result<(), Obstacle> {
        for (index, process) in self.snapshot.processes.iter().enumerate() {
            let script = &mut self.script;
            self.descriptors.as_ref().ok_or(Obstacle::Failed)?.plan_closing(index, script);
            self.memories[index].plan_first(script)?;
            plan_confinement(process, script);
            script.run(&process.threads[0])?;
            Obstacle::Mapping.unless(self.memories[index].has_its_size()?)?;
        }
        self.gate.shutdown(std::net::Shutdown::Write)?;
        self.run_from_snapshot()
    }

    fn run_from_snapshot(&mut self) -> Result<(), Obstacle> {
        for (_, thread) in self.sleepers.awake() {
            let flags = ptrace::registers(thread.id)?[EFLAGS];
            Obstacle::Failed.unless(flags & CPUID_FLAG == 0)?;
            ptrace::set_registers(thread.id, &thread.registers)?;
            ptrace::set_xsave(thread.id, &thread.xsave)?;
            ptrace::set_signal_mask(thread.id, thread.blocked)?;
        }
        let has_hook = |index: &usize| {
            let mut files =
                self.snapshot.processes[*index].descriptors.iter().map(|own| own.open_file);
            files
                .any(|file| matches!(self.snapshot.files.open_files[file].kind, OpenFileKind::Gate))
        };
        self.tracer.pending_hooks = self.running_processes().filter(has_hook).count();
        self.tracer.note_resumed();
        Ok(self.sleepers.resume()?)
    }
}

fn plan_confinement(process: &Process, script: &mut Script) {
    let death_signal = process.self_reported.death_signal as u64;
    script.call(libc::SYS_prctl, &[libc::PR_SET_PDEATHSIG as u64, death_signal]);
    // A written page that the kernel has merged with another would look unchanged. Before Linux 6.4
    // the call fails, and no page is merged without a call that is traced.
    script.expect(ANY_RESULT, libc::SYS_prctl, &[libc::PR_SET_MEMORY_MERGE as u64, 0]);
    let instructions = calls::filter(process).compile().to_words();
    let program = [instructions.len() as u64, script.store(&instructions)];
    let program = script.store(&program);
    let mode = libc::SECCOMP_SET_MODE_FILTER.into();
    script.call(libc::SYS_seccomp, &[mode, libc::SECCOMP_FILTER_FLAG_TSYNC, program]);
}
