//! Raw system calls for guests that misbehave.

#![no_std]

pub use ppce_guest::__private::{BLOCK, NET, device, serve};

pub const READ: usize = 0;
pub const WRITE: usize = 1;
pub const PREAD: usize = 17;
pub const PWRITE: usize = 18;

pub fn call(number: usize, arguments: [usize; 4]) -> isize {
    // SAFETY: none is intended. The tender is to contain whatever happens.
    unsafe { ppce_guest::__private::syscall(number, arguments) }
}

/// Reads or writes `block` at `offset` of the device with this handle.
pub fn transfer(number: usize, handle: usize, block: &mut [u8], offset: usize) -> isize {
    call(number, [device(handle).0 as usize, block.as_mut_ptr() as usize, block.len(), offset])
}

/// A guest that says what it is about to do, does it, and exits with 0 if it is still alive.
#[macro_export]
macro_rules! attempt {
    ($deed:expr) => {
        $crate::attempt!([("", 0); 0], $deed);
    };
    ($devices:expr, $deed:expr) => {
        ppce_guest::__image!($devices, {
            ppce_guest::log!("trying");
            let _ = $deed;
            0
        });
    };
}
