//! Writes to a descriptor that is not its own.

#![no_std]
#![no_main]

guests::attempt!(guests::call(guests::WRITE, [2, c"x".as_ptr() as usize, 1, 0]));
