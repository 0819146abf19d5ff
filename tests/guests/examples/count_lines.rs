//! Certified code for a release: counts the lines that are posted to it, and says what else it reaches.

#![no_std]
#![no_main]

use ppce_guest::{Response, json, label, serve};

serve!(|request| {
    let lines = request.body().iter().filter(|byte| **byte == b'\n').count();
    Response::json(&json!({ "lines": lines, "has an API": label().is_ok() }))
});
