//! Jumps into its heap.

#![no_std]
#![no_main]

guests::attempt!({
    let returns = ppce_guest::vec![0xc3u8];
    unsafe { core::arch::asm!("call {}", in(reg) returns.as_ptr(), clobber_abi("C")) }
});
