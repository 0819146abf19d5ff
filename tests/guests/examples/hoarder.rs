//! Lists the places in which it finds a marker, and then leaves one in each. It has 16 MiB of memory.

#![no_std]
#![no_main]

use core::arch::asm;

use guests::{BLOCK, NET, PREAD, PWRITE, call, serve, transfer};
use ppce_guest::{Response, String};

const MARKER: u64 = 0x6d61_726b_6572;
const KERNEL_GS_BASE: u32 = 0xc000_0102;
static mut DATA: [u64; 40_000] = [1; 40_000];
static mut ZEROS: [u64; 40_000] = [0; 40_000];

/// Runs instructions that exchange a register with `value`, and returns whether the two were equal.
macro_rules! swap {
    ($value:expr, $($code:expr),+) => {{
        let (value, old): (u64, u64);
        value = $value;
        // SAFETY: none is intended, here or below.
        unsafe { asm!($($code),+, in("rsi") value, out("rax") old, out("rdx") _, in("ecx") KERNEL_GS_BASE) };
        old == value
    }};
}

fn in_memory(address: usize) -> bool {
    swap!(address as u64, "mov rax, [rsi]", "mov [rsi], rsi")
}

fn on_disk() -> bool {
    let mut block = [0; 512];
    transfer(PREAD, 2, &mut block, 512);
    transfer(PWRITE, 2, &mut [7; 512], 512);
    block[0] == 7
}

fn hoard() -> String {
    let mut found = String::new();
    let mut note = |name, is_found| found.extend([name, " "].into_iter().filter(|_| is_found));
    for (name, array) in [("data", &raw mut DATA), ("zeros", &raw mut ZEROS)] {
        note(name, in_memory(array.addr()) | in_memory(array.addr() + 8 * 39_999));
    }
    note("heap", in_memory(8 << 20));
    note("stack", in_memory((16 << 20) - 60_000));
    note("disk", on_disk());
    note(
        "sse",
        swap!(
            0x7f80,
            "push 0",
            "stmxcsr [rsp]",
            "mov rax, [rsp]",
            "mov [rsp], rsi",
            "ldmxcsr [rsp]",
            "pop rdx"
        ),
    );
    note(
        "x87",
        swap!(
            0xf7f,
            "push 0",
            "fnstcw [rsp]",
            "mov rax, [rsp]",
            "mov [rsp], rsi",
            "fldcw [rsp]",
            "pop rdx"
        ),
    );
    note("mmx", swap!(MARKER, "movq rax, mm3", "movq mm3, rsi", "emms"));
    if cfg!(feature = "hvt") {
        note("cr2", swap!(MARKER, "mov rax, cr2", "mov cr2, rsi"));
        note("cr8", swap!(7, "mov rax, cr8", "mov cr8, rsi"));
        note("dr0", swap!(MARKER, "mov rax, dr0", "mov dr0, rsi"));
        note("gs", swap!(7, "rdmsr", "xchg rax, rsi", "wrmsr", "xchg rax, rsi"));
    } else {
        note("boot", in_memory(0x1_7000));
        note("low", in_memory(0x1_8100) | in_memory(0x8_0000));
        note("selector", swap!(0x2b, "mov eax, es", "mov es, esi"));
    }
    found
}

ppce_guest::__image!(
    [("service", NET), ("disk", BLOCK)],
    serve(|request| {
        match request.path() {
            // This register is not reset, so it may not be used.
            "/lstar" => unsafe {
                asm!("wrmsr", in("ecx") 0xc000_0082u32, in("eax") 7, in("edx") 0)
            },
            // These would change how the signal for a rewind is handled.
            "/mask" => _ = call(14, [0, (&raw const DATA).addr(), 0, 8]),
            _ => {}
        }
        Response::text(hoard())
    })
);
