//! Starts another process.

#![no_std]
#![no_main]

guests::attempt!(guests::call(57, [0; 4]));
