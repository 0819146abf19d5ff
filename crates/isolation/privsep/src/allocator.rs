//! The global memory allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use mimalloc::MiMalloc;

use crate::launcher::EXECUTABLE;

/// The program's allocator. It uses mimalloc for small blocks, which makes the gateway faster, and
/// libc's allocator for the rest. A launcher uses only libc's, because each fork would have to copy
/// mimalloc's many pages.
pub struct Allocator;

/// The largest block that goes to mimalloc. mimalloc puts small blocks on pages that large blocks
/// have left dirty, and can then never release those pages. If it handled all sizes, a busy
/// server's memory would creep up to several times its live data.
const MAX_SMALL: usize = 8 << 10;

/// Whether this process was started by [`execute`](crate::launcher::execute). This is evaluated at
/// the first allocation, before `main`, so it must not allocate.
static IN_LAUNCHER: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: `AT_EXECFN` is either null or a C string, the path by which the program was executed.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        !path.is_null() && CStr::from_ptr(path).to_bytes() == EXECUTABLE.as_bytes()
    }
});

#[inline(always)]
fn is_small(size: usize) -> bool {
    size <= MAX_SMALL && !*IN_LAUNCHER
}

macro_rules! by_size {
    ($size:expr, $name:ident($($argument:expr),*)) => {
        if is_small($size) { MiMalloc.$name($($argument),*) } else { System.$name($($argument),*) }
    };
}

// SAFETY: a block's size decides which of two sound allocators owns it, and a caller must give the
// same size to free it. The callers' other guarantees are passed on to that allocator.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { by_size!(layout.size(), alloc(layout)) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { by_size!(layout.size(), alloc_zeroed(layout)) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { by_size!(layout.size(), dealloc(pointer, layout)) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. The caller promises that `size` makes a layout with the old alignment.
        unsafe {
            if is_small(layout.size()) == is_small(size) {
                return by_size!(size, realloc(pointer, layout, size));
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(pointer, size.min(layout.size()));
                self.dealloc(pointer, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_and_alignment_as_it_moves_between_the_allocators() {
        let layout = |size| Layout::from_size_align(size, 64).unwrap();
        // SAFETY: each call is given the block's current layout, and no size is under 100.
        unsafe {
            let mut block = Allocator.alloc_zeroed(layout(100));
            let mut size = 100;
            block.add(99).write(7);
            for next in [MAX_SMALL, MAX_SMALL + 1, 1 << 20, MAX_SMALL, 100] {
                block = Allocator.realloc(block, layout(size), next);
                size = next;
                assert_eq!((block.read(), block.add(99).read(), block.addr() % 64), (0, 7, 0));
            }
            Allocator.dealloc(block, layout(size));
        }
    }
}
