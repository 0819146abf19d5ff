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
use super::idle::IdleCheck;
use super::memory::Memory;
use super::obstacle::Obstacle;
use super::scratch::Scratch;
use super::script::{self, ANY_RESULT, Script};
use super::tracer::Tracer;
use super::{calls, settings};
use crate::format::{Process, Snapshot};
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
    idle_check: IdleCheck,
    gate: UnixStream,
    hooks: usize,
    /// How many hooks have not yet reported that they have reseeded.
    pending_hooks: usize,
}

impl Rewinder {
    /// Takes over a copy whose threads have not been released yet, records its state, and starts it.
    pub(crate) fn start(
        handover: Handover,
        mut files: Vec<OwnedFd>,
        gate: UnixStream,
        hooks: usize,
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
            io::Result::Ok(Rewinder {
                snapshot,
                tracer: Tracer::attach(snapshot)?,
                script: Script::new(&File::from(script), handover.script)?,
                memories: snapshot.processes.iter().map(memory).collect::<io::Result<_>>()?,
                descriptors: Some(Descriptors::record(snapshot)?),
                scratch: Scratch::record(scratch_dirs, blobs)?,
                idle_check: IdleCheck::new(snapshot)?,
                gate,
                hooks,
                pending_hooks: hooks,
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
        for _ in 0..std::mem::take(&mut self.tracer.gate_closings).min(self.pending_hooks) {
            match recv(&self.gate, &mut [0], RecvFlags::DONTWAIT) {
                Ok((1, _)) => self.pending_hooks -= 1,
                _ => return Err(Error::new("a hook failed after the copy")),
            }
        }
        Ok(())
    }

    /// Whether all hooks have run since the copy was started or rewound.
    pub fn is_reseeded(&self) -> bool {
        self.pending_hooks == 0
    }

    /// What already rules out a rewind, if anything does.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.tracer.obstacle
    }

    /// Whether every thread is waiting for work.
    pub fn is_idle(&self) -> bool {
        self.idle_check.is_idle(self.tracer.new_threads())
    }

    /// Stops the copy, and returns it to the snapshot. Returns the number of its TCP sockets, all of
    /// which only listen. After a failure, the copy must be killed.
    pub fn reset(&mut self) -> Result<u64, Obstacle> {
        let Rewinder { snapshot, tracer, script, memories, scratch, .. } = self;
        let processes = || snapshot.processes.iter().enumerate();
        tracer.stop_all()?;
        let descriptors = self.descriptors.as_mut().ok_or(Obstacle::Failed)?;

        // The exit of a thread writes to memory, so it comes first.
        for (id, index) in tracer.new_threads() {
            script.end_thread(id, &snapshot.processes[index].threads[0])?;
        }
        for (index, process) in processes() {
            let changes = &tracer.changes[index];
            descriptors.plan_closing(index, script);
            memories[index].plan(changes, script)?;
            settings::plan(process, changes, script);
            descriptors.plan_rearming(index, script);
            for thread in &process.threads {
                if changes.signal_stacks.contains(&thread.id) {
                    settings::plan_signal_stack(thread, script);
                }
                script.run(thread)?;
            }
            memories[index].plan_leftovers(script)?;
            if script.is_due() {
                script.run(&process.threads[0])?;
                Obstacle::Mapping.unless(memories[index].has_its_size()?)?;
            }
        }

        // No process has a new descriptor or mapping any more, so nothing else can change a file.
        scratch.reset()?;
        descriptors.reset_files()?;
        for (index, process) in processes() {
            if !descriptors.repair(index, script)? {
                script.run(&process.threads[0])?;
                Obstacle::Descriptor.unless(descriptors.repair(index, script)?)?;
            }
        }
        let was_any_sent = tracer.changes.iter().any(|changes| changes.has_sent_signal);
        processes()
            .try_for_each(|(_, process)| settings::check_no_signal(process, was_any_sent))?;
        let mut reports =
            std::iter::repeat_with(|| recv(&self.gate, &mut [0], RecvFlags::DONTWAIT));
        Obstacle::Descriptor
            .unless(reports.by_ref().take(MAX_GATE_MESSAGES).any(|report| report.is_err()))?;
        Ok(descriptors.tcp_listeners())
    }

    /// Lets a copy that has been reset run from the snapshot's registers. Its hooks then reseed it.
    pub fn resume(&mut self) -> Result<(), Obstacle> {
        self.descriptors.as_ref().ok_or(Obstacle::Failed)?.restart()?;
        self.run_from_snapshot()
    }

    /// Removes what is left of ppce from the new copy, and has seccomp trace its calls.
    fn confine_and_run(&mut self) -> Result<(), Obstacle> {
        self.tracer.stop_all()?;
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
        let threads = || self.snapshot.processes.iter().flat_map(|process| &process.threads);
        for thread in threads() {
            let flags = ptrace::registers(thread.id)?[EFLAGS];
            Obstacle::Failed.unless(flags & CPUID_FLAG == 0)?;
            ptrace::set_registers(thread.id, &thread.registers)?;
            ptrace::set_xsave(thread.id, &thread.xsave)?;
            ptrace::set_signal_mask(thread.id, thread.blocked)?;
        }
        self.tracer.clear();
        self.pending_hooks = self.hooks;
        Ok(threads().try_for_each(|thread| ptrace::request(libc::PTRACE_CONT, thread.id, 0))?)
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
