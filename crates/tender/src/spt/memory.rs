//! A guest's memory. Its addresses are this process's own, below anything else that is mapped.

use std::ffi::c_void;
use std::os::fd::OwnedFd;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::boot::Order;
use crate::image::Layout;

/// Below this nothing is mapped, so a null pointer faults.
const BASE: u64 = 0x1_0000;
const BOOT_INFO: u64 = 0x1_1000;
/// Four 64-bit fields and two descriptors.
const BOOT_INFO_SIZE: u64 = 40;

/// Maps `size` bytes with the image in them. Guests share the image's pages until they write.
pub(super) fn load(layout: &Layout, size: u64, image: &OwnedFd) -> rustix::io::Result<()> {
    let data = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the call fails if anything is mapped in that range already.
    unsafe {
        mmap_anonymous(at(BASE), (size - BASE) as usize, data, flags | MapFlags::FIXED_NOREPLACE)
    }?;
    for segment in &layout.segments {
        let mut access = ProtFlags::empty();
        access.set(ProtFlags::READ, segment.read);
        access.set(ProtFlags::WRITE, segment.write);
        access.set(ProtFlags::EXEC, segment.execute);
        let (filled, zero) = (segment.filled - segment.start, segment.end - segment.filled);
        // SAFETY: the server has checked that each segment lies within the range just mapped.
        unsafe {
            mmap(
                at(segment.start),
                filled as usize,
                access,
                flags | MapFlags::FIXED,
                image,
                segment.start,
            )?;
            if zero > 0 && access != data {
                mmap_anonymous(at(segment.filled), zero as usize, access, flags | MapFlags::FIXED)?;
            }
        }
    }
    Ok(())
}

/// Writes what a guest learns at boot, after [`load`], and returns its address.
pub(super) fn write_boot_info(order: &Order, manifest: &[u8], fds: [i32; 2]) -> u64 {
    let manifest_at = BOOT_INFO + BOOT_INFO_SIZE;
    let command_line_at = manifest_at + manifest.len() as u64;
    let fields = [order.memory, order.layout.end, command_line_at, manifest_at];
    let bytes = [
        fields.map(u64::to_le_bytes).as_flattened(),
        fds.map(i32::to_le_bytes).as_flattened(),
        manifest,
        order.command_line.as_bytes(),
        &[0],
    ]
    .concat();
    // SAFETY: it is at most 15 KiB, and memory is mapped writable from here up to the image at 1 MiB.
    unsafe { at(BOOT_INFO).cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    BOOT_INFO
}

fn at(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}
