//! Fills its link with junk frames and its console with text, and never listens.

#![no_std]
#![no_main]

use guests::{NET, WRITE, transfer};

ppce_guest::__image!([("service", NET)], {
    let mut frame = [0; 80];
    loop {
        ppce_guest::fill_random(&mut frame);
        // Far enough like TCP to 10.0.0.1 for the stack to look at it.
        frame[12..24].copy_from_slice(&[8, 0, 0x45, 0, 0, 66, 0, 0, 0, 0, 64, 6]);
        frame[26..34].copy_from_slice(&[10, 0, 0, 2, 10, 0, 0, 1]);
        let len = 1 + ppce_guest::random() as usize % 160;
        if transfer(WRITE, 1, &mut frame[..len.min(80)], 0) > 0 && len == 1 {
            ppce_guest::log!("flooding");
        }
    }
});
