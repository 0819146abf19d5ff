//! Raw system calls and hypercalls for guests that misbehave.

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

pub fn hypercall_at(number: u16, block: usize) {
    // SAFETY: as above.
    unsafe { ppce_guest::__private::hypercall(number, block) }
}

/// Returns the last word of the block, which is mostly the result.
pub fn hypercall<const N: usize>(number: u16, mut block: [usize; N]) -> usize {
    hypercall_at(number, block.as_mut_ptr() as usize);
    block[N - 1]
}

/// Reads or writes `block` at `offset` of the device with this handle. Returns the length or an error.
pub fn transfer(number: usize, handle: usize, block: &mut [u8], offset: usize) -> isize {
    let (data, len) = (block.as_mut_ptr() as usize, block.len());
    let result = match number {
        _ if cfg!(not(feature = "hvt")) => {
            return call(number, [device(handle).0 as usize, data, len, offset]);
        }
        PWRITE => hypercall(4, [handle, offset, data, len, 0]),
        PREAD => hypercall(5, [handle, offset, data, len, 0]),
        _ => hypercall(6, [handle, data, len, 0]),
    };
    if result == 0 { len as isize } else { -(result as isize) }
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
