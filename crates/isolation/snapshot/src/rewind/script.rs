//! Has a stopped thread of the app run a list of system calls and memory copies.
//!
//! Some state can be changed only from inside a process, and a thread copies its own memory several
//! times as fast as `process_vm_writev` does. The list and the code that runs it are in a memory
//! file, which the app maps read-only. A change to that mapping ends the copy, and all other threads
//! are stopped while a list runs, so the app cannot interfere.

use std::arch::global_asm;
use std::fs::File;
use std::io;
use std::ops::Range;

use privsep::procfs::PAGE;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

use super::obstacle::Obstacle;
use crate::format::Thread;
use crate::ptrace::{self, EFLAGS, ORIG_RAX, RAX, RBX, RIP};

/// The memory file has a page of code, then the data that steps point to, and then the steps.
pub(super) const SIZE: u64 = 1 << 20;
const DATA: Range<usize> = PAGE as usize / 8..(128 << 10) / 8;
const STEPS: Range<usize> = DATA.end..SIZE as usize / 8;

/// A step is an operation, six arguments and the expected result. An operation that is not negative
/// is the number of a system call.
pub(super) type Step = [u64; 8];
const COPY: i64 = -1;
const ZERO: i64 = -2;
const OPEN_KEYS: i64 = -3;
const END: i64 = -4;
/// As an expected result, this accepts any. No system call returns it.
pub(super) const ANY_RESULT: u64 = (-4096i64).cast_unsigned();
/// Only the interrupt flag, and the bit that is always set.
const PLAIN_FLAGS: u64 = 0x202;

// Runs the steps at rbx. It stops at the first that fails, or at `END`, with a system call that is
// traced. It uses no stack, as the app's stack is among the memory that it overwrites.
global_asm!(
    ".section .rodata",
    ".globl ppce_script_code, ppce_script_end",
    ".hidden ppce_script_code, ppce_script_end",
    "ppce_script_code:",
    "2: mov rax, [rbx]; mov rdi, [rbx + 8]; mov rsi, [rbx + 16]; mov rcx, [rbx + 24]",
    "cmp rax, {copy}; jne 3f; rep movsb; jmp 6f",
    "3: cmp rax, {zero}; jne 4f; xor eax, eax; rep stosb; jmp 6f",
    "4: cmp rax, {open_keys}; jne 5f; xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; jmp 6f",
    "5: cmp rax, {end}; je 7f",
    "mov rdx, rcx; mov r10, [rbx + 32]; mov r8, [rbx + 40]; mov r9, [rbx + 48]; syscall",
    "cmp rax, [rbx + 56]; je 6f; cmp qword ptr [rbx + 56], {any}; jne 7f",
    "6: add rbx, 64; jmp 2b",
    "7: mov eax, {last_call}; xor edi, edi; xor esi, esi; syscall; ud2",
    "ppce_script_end:",
    ".previous",
    copy = const COPY,
    zero = const ZERO,
    open_keys = const OPEN_KEYS,
    end = const END,
    any = const ANY_RESULT.cast_signed(),
    last_call = const libc::SYS_sched_setparam,
);

/// Returns the machine code that runs a script.
pub(super) fn code() -> &'static [u8] {
    unsafe extern "C" {
        static ppce_script_code: u8;
        static ppce_script_end: u8;
    }
    let (start, end) = (&raw const ppce_script_code, &raw const ppce_script_end);
    // SAFETY: the two labels enclose read-only bytes.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// The steps that a thread is to run.
pub(super) struct Script {
    /// Where the app has mapped the memory file.
    address: u64,
    words: &'static mut [u64],
    steps: Vec<Step>,
    data: Vec<u64>,
}

impl Script {
    pub fn new(file: &File, address: u64) -> io::Result<Script> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is never unmapped. This process only writes to it, so it
        // does not matter what the app has done to its own mapping.
        let words = unsafe {
            let start =
                mmap(std::ptr::null_mut(), SIZE as usize, access, MapFlags::SHARED, file, 0)?;
            // The file server is a fork of this process, and is trusted no more than the app.
            madvise(start, SIZE as usize, Advice::LinuxDontFork)?;
            std::slice::from_raw_parts_mut(start.cast(), STEPS.end)
        };
        Ok(Script { address, words, steps: Vec::new(), data: Vec::new() })
    }

    /// Adds a system call that must return `expected`.
    pub fn expect(&mut self, expected: u64, call: i64, arguments: &[u64]) {
        let mut step = [call.cast_unsigned(), 0, 0, 0, 0, 0, 0, expected];
        step[1..][..arguments.len()].copy_from_slice(arguments);
        self.steps.push(step);
    }

    /// Adds a system call that must return 0.
    pub fn call(&mut self, call: i64, arguments: &[u64]) {
        self.expect(0, call, arguments);
    }

    pub fn copy(&mut self, to: Range<u64>, from: u64) {
        self.call(COPY, &[to.start, from, to.end - to.start]);
    }

    pub fn zero(&mut self, range: Range<u64>) {
        self.call(ZERO, &[range.start, 0, range.end - range.start]);
    }

    /// Lets the later steps write to pages that have a memory protection key.
    pub fn open_keys(&mut self) {
        self.call(OPEN_KEYS, &[]);
    }

    /// Stores words for a step to point to, and returns their address in the app.
    pub fn store(&mut self, words: &[u64]) -> u64 {
        let address = self.address + 8 * (DATA.start + self.data.len()) as u64;
        self.data.extend(words);
        address
    }

    /// Stores bytes and a final zero.
    pub fn store_text(&mut self, text: &[u8]) -> u64 {
        let padded = [text, &[0; 8]].concat();
        self.store(&Vec::from_iter(padded.as_chunks().0.iter().copied().map(u64::from_ne_bytes)))
    }

    /// The steps that have yet to run.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Adds steps that point to no stored data.
    pub fn extend(&mut self, steps: &[Step]) {
        self.steps.extend_from_slice(steps);
    }

    /// Has a stopped thread run the steps, if there are any, and then forgets them.
    pub fn run(&mut self, thread: &Thread) -> Result<(), Obstacle> {
        if self.steps.is_empty() {
            return Ok(());
        }
        Obstacle::Failed.unless(self.data.len() <= DATA.len())?;
        prepare(thread.id, thread.rseq[0])?;
        self.words[DATA][..self.data.len()].copy_from_slice(&self.data);
        let per_run = STEPS.len() / 8 - 1;
        for steps in self.steps.chunks(per_run) {
            let words = steps.as_flattened();
            self.words[STEPS][..words.len()].copy_from_slice(words);
            self.words[STEPS][words.len()] = END.cast_unsigned();
            let first = self.address + 8 * STEPS.start as u64;
            let reached = self.run_from(thread, first)?;
            Obstacle::Failed.unless(reached == first + 8 * words.len() as u64)?;
        }
        // The app can read the file, and the steps would tell it what the last request did.
        self.words[DATA][..self.data.len()].fill(0);
        self.words[STEPS][..=8 * self.steps.len().min(per_run)].fill(0);
        self.steps.clear();
        self.data.clear();
        Ok(())
    }

    /// Has a stopped thread that the request has started exit, and waits until it has. `model` is a
    /// thread of the snapshot in the same process.
    pub fn end_thread(&self, id: i32, model: &Thread) -> Result<(), Obstacle> {
        prepare(id, ptrace::rseq(id)?[0])?;
        let mut registers = model.registers;
        registers[RIP] = self.after_last_call() - 2;
        registers[RAX] = libc::SYS_exit.cast_unsigned();
        registers[EFLAGS] = PLAIN_FLAGS;
        ptrace::set_registers(id, &registers)?;
        loop {
            ptrace::request(libc::PTRACE_CONT, id, 0)?;
            let status = ptrace::wait(id)?;
            if status.as_raw() >> 16 != libc::PTRACE_EVENT_STOP {
                return Obstacle::Failed.unless(status.exited());
            }
        }
    }

    /// Returns the address of the step at which the thread has stopped.
    fn run_from(&self, thread: &Thread, first: u64) -> Result<u64, Obstacle> {
        let mut registers = thread.registers;
        registers[RIP] = self.address;
        registers[RBX] = first;
        registers[EFLAGS] = PLAIN_FLAGS;
        registers[ORIG_RAX] = u64::MAX;
        ptrace::set_registers(thread.id, &registers)?;
        loop {
            ptrace::request(libc::PTRACE_CONT, thread.id, 0)?;
            let status = ptrace::wait(thread.id)?;
            match (status.as_raw() >> 16, status.stopping_signal()) {
                (libc::PTRACE_EVENT_SECCOMP, _) => {
                    let registers = ptrace::registers(thread.id)?;
                    if registers[RIP] == self.after_last_call() {
                        return Ok(registers[RBX]);
                    }
                }
                // An interrupt was still pending.
                (libc::PTRACE_EVENT_STOP, Some(libc::SIGTRAP)) => {}
                _ => return Err(Obstacle::Failed),
            }
        }
    }

    fn after_last_call(&self) -> u64 {
        self.address + code().len() as u64 - 2
    }
}

/// Makes sure that a thread runs none of the app's code when it is given other registers. A signal
/// would run a handler, and so would a restartable sequence that claims to cover the script's code.
fn prepare(id: i32, rseq_area: u64) -> io::Result<()> {
    const CURRENT_SEQUENCE: u64 = 8;
    ptrace::set_signal_mask(id, u64::MAX)?;
    if rseq_area != 0 { ptrace::write_word(id, rseq_area + CURRENT_SEQUENCE, 0) } else { Ok(()) }
}
