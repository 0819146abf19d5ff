//! Echoes a request's body, unless its path asks for a spin or a panic.

#![no_std]
#![no_main]

use ppce_guest::{Response, serve};

serve!(|request| match request.path() {
    "/spin" => loop {
        core::hint::spin_loop();
    },
    "/panic" => panic!("as asked"),
    _ => Response::new("application/octet-stream", request.body()),
});
