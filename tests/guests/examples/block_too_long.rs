//! Writes two blocks at once, from the last of a 4,096-byte device.

#![no_std]
#![no_main]

use guests::{BLOCK, PWRITE, transfer};

guests::attempt!([("disk", BLOCK)], transfer(PWRITE, 1, &mut [1; 1024], 3584));
