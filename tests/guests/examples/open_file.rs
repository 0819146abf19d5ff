//! Opens a file of the host.

#![no_std]
#![no_main]

guests::attempt!(guests::call(2, [c"/etc/passwd".as_ptr() as usize, 0, 0, 0]));
