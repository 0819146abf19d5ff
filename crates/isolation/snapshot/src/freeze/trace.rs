//! Stops the app's threads with ptrace, and makes system calls in them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use privsep::{Context, Error, procfs};

use super::target::FreezeTarget;
use crate::ptrace::{self, ARGUMENTS, ORIG_RAX, RAX, RIP, Registers};

const MAX_THREADS: usize = 4096;

/// All of the app's threads, by id.
pub(super) struct StoppedThreads(pub BTreeMap<i32, Tracee>);

/// A stopped thread. It runs again when this value is dropped.
pub(crate) struct Tracee {
    id: i32,
    /// The thread's registers, adjusted so that an interrupted system call is restarted.
    pub registers: Registers,
    pub blocked: u64,
}

impl StoppedThreads {
    pub fn all(target: &FreezeTarget) -> Result<StoppedThreads, Error> {
        let mut stopped = BTreeMap::new();
        // Repeat until no new thread appears, because a thread may start another before it is
        // stopped.
        loop {
            let mut new = target.threads()?;
            new.retain(|id| !stopped.contains_key(id));
            if new.is_empty() {
                return Ok(StoppedThreads(stopped));
            }
            if stopped.len() + new.len() > MAX_THREADS {
                return Err(Error::new(format!("it has more than {MAX_THREADS} threads"))
                    .help("start fewer workers: each copy serves one user"));
            }
            for id in new {
                let tracee =
                    Tracee::stop(id).context(format_args!("stop {}", procfs::describe_process(id)));
                let help = "the app must reap its children that have ended, and not forbid tracing";
                stopped.insert(id, tracee.map_err(|error| error.help(help))?);
            }
        }
    }
}

impl Tracee {
    pub fn stop(id: i32) -> io::Result<Tracee> {
        ptrace::request(libc::PTRACE_SEIZE, id, libc::PTRACE_O_TRACESYSGOOD)?;
        ptrace::request(libc::PTRACE_INTERRUPT, id, 0)?;
        loop {
            let status = ptrace::wait(id)?;
            match status.stopping_signal() {
                _ if status.as_raw() >> 16 == libc::PTRACE_EVENT_STOP => break,
                // A signal arrived before the interrupt, and is passed on to the thread.
                Some(signal) => {
                    ptrace::request(libc::PTRACE_INTERRUPT, id, 0)?;
                    ptrace::request(libc::PTRACE_CONT, id, signal)?;
                }
                None => return Err(io::Error::other("it has ended")),
            }
        }
        let registers = restart_interrupted_call(ptrace::registers(id)?);
        let tracee = Tracee { id, registers, blocked: ptrace::signal_mask(id)? };
        // Block all signals, so that no handler runs in the middle of an injected system call.
        ptrace::set_signal_mask(id, u64::MAX).map(|()| tracee)
    }

    /// Makes the thread run a system call, through the `syscall` instruction at `syscall_address`.
    pub fn call(&self, syscall_address: u64, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let mut registers = self.registers;
        registers[RIP] = syscall_address;
        registers[RAX] = number.cast_unsigned();
        for (register, value) in ARGUMENTS.iter().zip(arguments) {
            registers[*register] = *value;
        }
        ptrace::set_registers(self.id, &registers)?;
        for _entry_and_exit in 0..2 {
            ptrace::request(libc::PTRACE_SYSCALL, self.id, 0)?;
            if ptrace::wait(self.id)?.stopping_signal() != Some(libc::SIGTRAP | 0x80) {
                return Err(io::Error::other("it was disturbed"));
            }
        }
        let registers = ptrace::registers(self.id)?;
        match registers[RAX].cast_signed() {
            errno @ -4095..0 => Err(io::Error::from_raw_os_error(-errno as i32)),
            _ => Ok(registers[RAX]),
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let _ = ptrace::set_registers(self.id, &self.registers);
        let _ = ptrace::set_signal_mask(self.id, self.blocked);
        let _ = ptrace::request(libc::PTRACE_DETACH, self.id, 0);
    }
}

/// Returns the address of a `syscall` instruction in a process's vDSO. `memory` is its /proc/PID/mem.
pub(crate) fn find_syscall(memory: &File, vdso: Option<&Range<u64>>) -> io::Result<u64> {
    let absent = || io::Error::other("it has no vDSO");
    let vdso = vdso.ok_or_else(absent)?;
    let mut code = vec![0; (vdso.end - vdso.start) as usize];
    memory.read_exact_at(&mut code, vdso.start)?;
    let found = code.windows(2).position(|bytes| bytes == [0x0f, 0x05]).ok_or_else(absent)?;
    Ok(vdso.start + found as u64)
}

/// Adjusts the registers to restart an interrupted system call, as the kernel does when there is no
/// signal handler to run.
fn restart_interrupted_call(mut registers: Registers) -> Registers {
    let call = std::mem::replace(&mut registers[ORIG_RAX], u64::MAX).cast_signed();
    // These are ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND and ERESTART_RESTARTBLOCK.
    if call >= 0 && matches!(-registers[RAX].cast_signed().max(-4095), 512..=514 | 516) {
        if call == libc::SYS_restart_syscall {
            // Only the kernel knows which call `restart_syscall` would restart, so the call fails
            // with `EINTR` instead.
            registers[RAX] = (-i64::from(libc::EINTR)).cast_unsigned();
        } else {
            registers[RAX] = call.cast_unsigned();
            registers[RIP] = registers[RIP].wrapping_sub(2);
        }
    }
    registers
}
