//! Behaves: copies the first block to the last, and exits with the status on its command line.

#![no_std]
#![no_main]

use guests::{BLOCK, PREAD, PWRITE, transfer};

ppce_guest::__image!([("disk", BLOCK)], {
    let mut block = [0; 512];
    assert_eq!(
        (transfer(PREAD, 1, &mut block, 0), transfer(PWRITE, 1, &mut block, 3584)),
        (512, 512)
    );
    ppce_guest::command_line().parse().unwrap_or(0)
});
