//! The ptrace requests that freezing and rewinding use. Each takes the id of a thread.

use std::ffi::c_void;
use std::io;

use privsep::syscall::check;
use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};

const NT_X86_XSTATE: usize = 0x202;
/// More than the size of any processor's XSAVE area.
const MAX_XSAVE: usize = 32 << 10;

/// `struct user_regs_struct`.
pub(crate) type Registers = [u64; 27];

// Indices in `Registers`.
pub(crate) const RBX: usize = 5;
pub(crate) const RAX: usize = 10;
pub(crate) const ORIG_RAX: usize = 15;
pub(crate) const RIP: usize = 16;
pub(crate) const EFLAGS: usize = 18;
/// The registers for system call arguments: rdi, rsi, rdx, r10, r8 and r9.
pub(crate) const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];

/// Waits until a thread stops or exits.
pub(crate) fn wait(id: i32) -> io::Result<WaitStatus> {
    let any_thread = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let found = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(id), any_thread))?;
    found.map(|(_, status)| status).ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// Makes a request whose data is a number.
pub(crate) fn request(request: u32, id: i32, data: i32) -> io::Result<()> {
    // SAFETY: none of the requests that callers pass reads or writes this process's memory.
    unsafe { ptrace(request, id, 0, std::ptr::without_provenance_mut(data as usize)) }.map(drop)
}

pub(crate) fn registers(id: i32) -> io::Result<Registers> {
    with_words(libc::PTRACE_GETREGS, id, [0; 27])
}

pub(crate) fn set_registers(id: i32, registers: &Registers) -> io::Result<()> {
    with_words(libc::PTRACE_SETREGS, id, *registers).map(drop)
}

pub(crate) fn signal_mask(id: i32) -> io::Result<u64> {
    with_words(libc::PTRACE_GETSIGMASK, id, [0]).map(|[mask]| mask)
}

pub(crate) fn set_signal_mask(id: i32, mask: u64) -> io::Result<()> {
    with_words(libc::PTRACE_SETSIGMASK, id, [mask]).map(drop)
}

/// Returns the id of the thread or process that a thread has just created.
pub(crate) fn new_task(id: i32) -> io::Result<i32> {
    with_words(libc::PTRACE_GETEVENTMSG, id, [0]).map(|[task]| task as i32)
}

/// Returns the floating-point and vector registers.
pub(crate) fn xsave(id: i32) -> io::Result<Vec<u8>> {
    let mut area = vec![0u8; MAX_XSAVE];
    let mut vector = libc::iovec { iov_base: area.as_mut_ptr().cast(), iov_len: area.len() };
    // SAFETY: the kernel writes at most `iov_len` bytes, and then sets `iov_len` to the number
    // written.
    unsafe { ptrace(libc::PTRACE_GETREGSET, id, NT_X86_XSTATE, (&raw mut vector).cast()) }?;
    area.truncate(vector.iov_len);
    Ok(area)
}

pub(crate) fn set_xsave(id: i32, area: &[u8]) -> io::Result<()> {
    let mut vector = libc::iovec { iov_base: area.as_ptr().cast_mut().cast(), iov_len: area.len() };
    // SAFETY: the kernel only reads the area, and writes `iov_len`.
    unsafe { ptrace(libc::PTRACE_SETREGSET, id, NT_X86_XSTATE, (&raw mut vector).cast()) }.map(drop)
}

/// Returns the address, length and signature of the restartable sequences area.
pub(crate) fn rseq(id: i32) -> io::Result<[u64; 3]> {
    match with_words(libc::PTRACE_GET_RSEQ_CONFIGURATION, id, [0; 3]) {
        // This kernel has no restartable sequences.
        Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok([0; 3]),
        result => result.map(|[address, rest, _]| [address, rest & 0xffff_ffff, rest >> 32]),
    }
}

pub(crate) fn read_word(id: i32, address: u64) -> io::Result<u64> {
    let mut word = 0u64;
    // SAFETY: the kernel writes one word through the data pointer.
    unsafe { ptrace(libc::PTRACE_PEEKDATA, id, address as usize, (&raw mut word).cast()) }
        .map(|_| word)
}

pub(crate) fn write_word(id: i32, address: u64, word: u64) -> io::Result<()> {
    let word = std::ptr::without_provenance_mut(word as usize);
    // SAFETY: the data is the value to store, and the address is in the other process.
    unsafe { ptrace(libc::PTRACE_POKEDATA, id, address as usize, word) }.map(drop)
}

/// Whether a signal is queued for the thread or, with `of_process`, for its process.
pub(crate) fn has_queued_signal(id: i32, of_process: bool) -> io::Result<bool> {
    let flags = if of_process { libc::PTRACE_PEEKSIGINFO_SHARED } else { 0 };
    let wanted = libc::ptrace_peeksiginfo_args { off: 0, flags, nr: 1 };
    let mut info = [0u8; size_of::<libc::siginfo_t>()];
    let wanted = (&raw const wanted).expose_provenance();
    // SAFETY: the kernel reads the arguments, and writes at most one `siginfo_t`.
    Ok(unsafe { ptrace(libc::PTRACE_PEEKSIGINFO, id, wanted, info.as_mut_ptr().cast()) }? > 0)
}

/// Makes a request that reads or fills `words`, and returns them.
fn with_words<const N: usize>(request: u32, id: i32, mut words: [u64; N]) -> io::Result<[u64; N]> {
    // SAFETY: each caller passes as many words as its request takes, or the request is told the size.
    unsafe { ptrace(request, id, 8 * N, words.as_mut_ptr().cast()) }.map(|_| words)
}

/// # Safety
///
/// `address` and `data` must be valid for `request`.
unsafe fn ptrace(request: u32, id: i32, address: usize, data: *mut c_void) -> io::Result<i64> {
    // SAFETY: the caller guarantees that both are valid.
    check(unsafe {
        libc::syscall(libc::SYS_ptrace, u64::from(request), i64::from(id), address, data)
    })
}
