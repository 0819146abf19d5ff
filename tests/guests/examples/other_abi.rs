//! Makes a 32-bit call, where the number of `exit_group` stands for `fgetxattr`.

#![no_std]
#![no_main]

guests::attempt!(unsafe { core::arch::asm!("int 0x80", inout("eax") 231 => _) });
