use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use mimalloc::MiMalloc;

use super::EXECUTABLE;

/// The program's allocator: mimalloc, which makes the gateway faster, but libc's in a launcher,
/// where mimalloc's many pages would have to be copied at each fork.
pub struct Allocator;

/// Decided at the first allocation, which comes before `main`, and so without allocating.
static IN_LAUNCHER: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the kernel gives the path that the program was executed by as a string, or null.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        !path.is_null() && CStr::from_ptr(path).to_bytes() == EXECUTABLE.as_bytes()
    }
});

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        unsafe fn $name(&self, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: the caller's promise is passed on.
            unsafe { if *IN_LAUNCHER { System.$name($($argument),*) } else { MiMalloc.$name($($argument),*) } }
        }
    )*};
}

// SAFETY: one of two sound allocators serves every call in a process.
unsafe impl GlobalAlloc for Allocator {
    pass_on! {
        fn alloc(layout: Layout) -> *mut u8;
        fn alloc_zeroed(layout: Layout) -> *mut u8;
        fn realloc(pointer: *mut u8, layout: Layout, size: usize) -> *mut u8;
        fn dealloc(pointer: *mut u8, layout: Layout);
    }
}
