//! Makes its own code writable.

#![no_std]
#![no_main]

guests::attempt!(guests::call(10, [0x10_0000, 4096, 7, 0]));
