//! Writes just past the 16 MiB that it is given.

#![no_std]
#![no_main]

guests::attempt!(unsafe { ((16 << 20) as *mut u8).write_volatile(1) });
