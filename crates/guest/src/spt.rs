//! Solo5's spt interface: the boot information, and the few system calls that a guest may make.

use core::ffi::{CStr, c_char};
use core::fmt::{self, Write};
use core::sync::atomic::{AtomicPtr, Ordering};
use core::time::Duration;

use crate::heap;
use crate::image::Entry;
pub use crate::x86_64::syscall;
use crate::x86_64::{CLOCK_GETTIME, EPOLL_PWAIT, EXIT_GROUP, READ, TIMERFD_SETTIME, WRITE};

pub(crate) const REALTIME: usize = 0;
pub(crate) const MONOTONIC: usize = 1;
const CONSOLE: i32 = 1;
const TIMER_ABSOLUTE: usize = 1;

#[repr(C)]
struct BootInfo {
    memory_size: usize,
    kernel_end: usize,
    command_line: *const c_char,
    /// A version and a count, and then the entries.
    manifest: *const u32,
    events: i32,
    timer: i32,
}

static BOOT: AtomicPtr<BootInfo> = AtomicPtr::new(core::ptr::null_mut());

/// Takes over the memory that the tender gave.
///
/// # Safety
///
/// Call it once, first of all, with the tender's boot information.
pub unsafe fn boot(boot_info: *const u8) {
    BOOT.store(boot_info.cast_mut().cast(), Ordering::Relaxed);
    // SAFETY: the memory between the image and the end is zero, and only the stack uses it.
    unsafe { heap::claim(info().kernel_end, info().memory_size) };
}

fn info() -> &'static BootInfo {
    // SAFETY: it is null, or points at what the tender wrote and never changes.
    unsafe { BOOT.load(Ordering::Relaxed).as_ref() }.expect("this only works in a unikernel")
}

/// Panics in a program on the host, such as a test, which may have threads.
pub(crate) fn assert_guest() {
    info();
}

pub(crate) fn command_line() -> &'static str {
    // SAFETY: the tender ends it with a NUL.
    unsafe { CStr::from_ptr(info().command_line) }.to_str().unwrap_or_default()
}

/// The descriptor and the properties of the device with this handle, counted from 1.
pub fn device(handle: usize) -> (i32, [u8; 16]) {
    let manifest = info().manifest;
    // SAFETY: the manifest has as many entries as its count says.
    let entry = unsafe {
        assert!(handle < *manifest.add(1) as usize, "there is no such device");
        &*manifest.add(2).cast::<Entry>().add(handle)
    };
    (entry.descriptor, entry.properties)
}

/// Ends the instance.
pub fn exit(status: i32) -> ! {
    loop {
        // SAFETY: it takes a number, and does not return.
        unsafe { syscall(EXIT_GROUP, [status as usize, 0, 0, 0]) };
    }
}

pub(crate) fn clock(which: usize) -> Duration {
    let mut time = [0u64; 2];
    // SAFETY: it writes two 64-bit numbers.
    unsafe { syscall(CLOCK_GETTIME, [which, time.as_mut_ptr() as usize, 0, 0]) };
    Duration::new(time[0], time[1] as u32)
}

/// The length read, or a negative error number.
pub(crate) fn read(fd: i32, buffer: &mut [u8]) -> isize {
    // SAFETY: it writes at most the buffer.
    unsafe { syscall(READ, [fd as usize, buffer.as_mut_ptr() as usize, buffer.len(), 0]) }
}

/// The length written, or a negative error number.
pub(crate) fn write(fd: i32, bytes: &[u8]) -> isize {
    // SAFETY: it only reads the bytes.
    unsafe { syscall(WRITE, [fd as usize, bytes.as_ptr() as usize, bytes.len(), 0]) }
}

/// Sets the timer to a monotonic time, or turns it off.
pub(crate) fn set_timer(deadline: Option<Duration>) {
    // Zero means off, so a time is never quite zero.
    let (seconds, nanos) =
        deadline.map_or((0, 0), |it| (it.as_secs(), u64::from(it.subsec_nanos() | 1)));
    let setting = [0, 0, seconds, nanos];
    // SAFETY: it only reads the setting.
    unsafe {
        syscall(
            TIMERFD_SETTIME,
            [info().timer as usize, TIMER_ABSOLUTE, setting.as_ptr() as usize, 0],
        )
    };
}

/// Sleeps until a net device has a frame or the timer has run out.
pub(crate) fn wait() {
    let mut event = [0u8; 12];
    let forever = usize::MAX;
    // SAFETY: it writes at most one event, of 12 bytes.
    unsafe {
        syscall(EPOLL_PWAIT, [info().events as usize, event.as_mut_ptr() as usize, 1, forever])
    };
}

/// Writes a line to the console. It needs no heap, so it works when memory has run out.
pub fn print(arguments: fmt::Arguments<'_>) {
    struct Console;

    impl Write for Console {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                rest = &rest[usize::try_from(write(CONSOLE, rest)).map_err(|_| fmt::Error)?..];
            }
            Ok(())
        }
    }

    let _ = writeln!(Console, "{arguments}");
}
