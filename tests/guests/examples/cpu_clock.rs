//! Reads a clock that measures the use of the processor.

#![no_std]
#![no_main]

guests::attempt!(guests::call(228, [2, [0u64; 2].as_mut_ptr() as usize, 0, 0]));
