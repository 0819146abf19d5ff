//! Reads through a pointer that is nearly null.

#![no_std]
#![no_main]

guests::attempt!(unsafe { (8 as *const u8).read_volatile() });
