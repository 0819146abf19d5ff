//! Writes to its own code.

#![no_std]
#![no_main]

guests::attempt!(unsafe { (0x10_0000 as *mut u8).write_volatile(0) });
