//! The jumps into and out of an spt guest, on x86-64.

use std::arch::{asm, naked_asm};
use std::ops::Range;

use crate::rewind::VALUE_WORD;

pub(super) const ARCH_SET_GS: i32 = 0x1001;
pub(super) const ARCH_SET_FS: i32 = 0x1002;
/// Only the interrupt flag, and the bit that is always set.
const PLAIN_FLAGS: u32 = 0x202;

/// Jumps into a guest as if it had been called, on a stack that ends at `memory_size`. The range `wiped`
/// is filled with zeros first, and so are the general registers.
///
/// # Safety
///
/// The guest takes over the process, which must be confined and hold nothing of value.
pub(super) unsafe fn enter(entry: u64, memory_size: u64, boot_info: u64, wiped: Range<u64>) -> ! {
    // SAFETY: the jump never returns, so no state of this program matters afterwards.
    unsafe {
        asm!(
            "mov rsp, r8; rep stosb; mov rdi, rsi",
            "mov ds, eax; mov es, eax",
            ".irp register, ebx, edx, esi, ebp, r8d, r10d, r11d, r12d, r13d, r14d, r15d",
            "xor \\register, \\register",
            ".endr",
            "jmp r9",
            in("r8") memory_size - 8,
            in("r9") entry,
            in("rsi") boot_info,
            in("rdi") wiped.start,
            in("rcx") wiped.end - wiped.start,
            in("rax") 0,
            options(noreturn),
        )
    }
}

/// # Safety
///
/// `top` must be the aligned end of an unused stack.
pub(super) unsafe fn switch_stack(top: u64, then: extern "C" fn() -> !) -> ! {
    // SAFETY: the caller guarantees the stack, and the call never returns.
    unsafe { asm!("mov rsp, {}", "call {}", in(reg) top, in(reg) then, options(noreturn)) }
}

/// The handler of the signal for a rewind. The kernel has reset the vector registers, and the guest may have set any flag.
#[unsafe(naked)]
pub(super) extern "C" fn on_signal<H: SignalHandler>() -> ! {
    naked_asm!(
        "mov rdi, [rsi + {value}]; mov rsp, {top}; push {flags}; popfq; call {handler}",
        value = const 8 * VALUE_WORD,
        top = const H::STACK_TOP,
        flags = const PLAIN_FLAGS,
        handler = sym H::handle,
    )
}

/// What [`on_signal`] goes on to.
pub(super) trait SignalHandler {
    const STACK_TOP: u64;

    /// `value` is the signal's value.
    extern "C" fn handle(value: u64) -> !;
}

/// Makes a system call without the C library, whose `errno` is thread-local. The last two arguments are 0.
///
/// # Safety
///
/// The arguments must be valid for the call.
pub(super) unsafe fn raw_call(number: i64, [a, b, c, d]: [u64; 4]) -> i64 {
    let result;
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") 0, in("r9") 0,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
