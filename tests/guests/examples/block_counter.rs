//! Behaves: counts its requests on its block device.

#![no_std]
#![no_main]

use guests::{BLOCK, NET, PREAD, PWRITE, serve, transfer};
use ppce_guest::{Response, format};

ppce_guest::__image!(
    [("service", NET), ("disk", BLOCK)],
    serve(|_| {
        let mut block = [0; 512];
        transfer(PREAD, 2, &mut block, 0);
        block[0] += 1;
        transfer(PWRITE, 2, &mut block, 0);
        Response::text(format!("{}", block[0]))
    })
);
