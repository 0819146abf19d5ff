//! `builtin:hello`: counts the requests that this instance has served.

#![no_std]
#![no_main]

use ppce_guest::{Response, format, serve};

serve!({
    let mut served = 0u64;
    move |_| {
        served += 1;
        Response::text(format!("hello {served}"))
    }
});
