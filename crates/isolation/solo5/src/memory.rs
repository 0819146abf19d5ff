//! A guest's memory. An spt guest's addresses are this process's own, below every other mapping. An
//! hvt guest's addresses are offsets in a mapping, and each one that the guest passes to the tender
//! is checked here.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::Target;
use crate::guest::Guest;
use crate::layout::{LOWEST_ADDRESS, Layout};
use crate::protocol::BootRequest;

/// Where the boot information is, which takes at most 15 KiB. A guest has nothing below this range,
/// so a null pointer faults.
pub(crate) const BOOT_INFO: Range<u64> = 0x1_0000..0x1_8000;
/// The boot information has five fields. The rest are zeros, for newer guests that look for more.
const BOOT_FIELDS: usize = 16;

/// A guest's memory, which stays mapped until the process exits.
pub(crate) struct Memory<'a> {
    /// Where the guest's address 0 is in this process.
    pub base: u64,
    pub size: u64,
    pub layout: &'a Layout,
}

impl Memory<'_> {
    /// Maps the memory with the image in it. Guests share the image's pages until they write.
    pub fn load(request: &BootRequest, image: OwnedFd) -> rustix::io::Result<Memory<'_>> {
        let layout = &request.layout;
        let size = request.memory;
        let data = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let (start, placing) = match layout.target {
            Target::Spt => (BOOT_INFO.start, MapFlags::FIXED_NOREPLACE),
            Target::Hvt => (0, MapFlags::empty()),
        };
        // SAFETY: neither set of flags lets the call replace an existing mapping.
        let mapped = unsafe {
            mmap_anonymous(pointer_to(start), (size - start) as usize, data, flags | placing)
        }?;
        let base = mapped.expose_provenance() as u64 - start;
        for segment in &layout.segments {
            // The code of an hvt guest is only data to this process, so it is not mapped
            // executable.
            let is_spt = layout.target == Target::Spt;
            let mut access = ProtFlags::empty();
            access.set(ProtFlags::READ, segment.read || !is_spt);
            access.set(ProtFlags::WRITE, segment.write);
            access.set(ProtFlags::EXEC, segment.execute && is_spt);
            let filled = segment.filled - segment.start;
            let zero = segment.end - segment.filled;
            let flags = flags | MapFlags::FIXED;
            // SAFETY: the server has checked that each segment lies within the range just mapped.
            unsafe {
                let start = segment.start;
                mmap(pointer_to(base + start), filled as usize, access, flags, &image, start)?;
                if zero > 0 && access != data {
                    mmap_anonymous(
                        pointer_to(base + segment.filled),
                        zero as usize,
                        access,
                        flags,
                    )?;
                }
            }
        }
        Ok(Memory { base, size, layout })
    }

    /// Writes the boot information: the memory size, the end of the image, and three more fields.
    /// `rest` builds those three from the addresses of the command line and the manifest.
    pub fn write_boot_info(&mut self, guest: &Guest, rest: impl Fn(u64, u64) -> [u64; 3]) {
        let manifest = guest.manifest();
        let mut fields = [0; BOOT_FIELDS];
        let manifest_at = BOOT_INFO.start + size_of_val(&fields) as u64;
        let [a, b, c] = rest(manifest_at + manifest.len() as u64, manifest_at);
        fields[..5].copy_from_slice(&[self.size, self.layout.end, a, b, c]);
        let fields = fields.map(u64::to_le_bytes);
        let parts = [fields.as_flattened(), &manifest, guest.request.command_line.as_bytes()];
        let bytes = parts.concat();
        self.reserved_area(BOOT_INFO)[..bytes.len()].copy_from_slice(&bytes);
    }

    /// Returns a part of the memory between the start of the boot information and the image, for
    /// the tender's own use.
    pub fn reserved_area(&mut self, range: Range<u64>) -> &mut [u8] {
        assert!(
            BOOT_INFO.start <= range.start
                && range.start <= range.end
                && range.end <= LOWEST_ADDRESS
        );
        let start = pointer_to(self.base + range.start);
        let len = (range.end - range.start) as usize;
        // SAFETY: this range is always mapped writable, and the guest is not running.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), len) }
    }

    /// Returns a range of the guest's memory, or `None` unless the guest itself could read all of
    /// it.
    pub fn readable(&self, address: u64, len: u64) -> Option<&[u8]> {
        if len == 0 {
            return Some(&[]);
        }
        let end = address.checked_add(len)?;
        let within = |range: Range<u64>| range.start <= address && end <= range.end;
        // SAFETY: the range is mapped. The guest runs on this thread, so it cannot run while the
        // slice is borrowed.
        (within(BOOT_INFO) || within(LOWEST_ADDRESS..self.size)).then(|| unsafe {
            std::slice::from_raw_parts(pointer_to(self.base + address).cast(), len as usize)
        })
    }

    /// Returns a range of the guest's memory, or `None` unless the guest itself could write all of
    /// it.
    pub fn writable(&mut self, address: u64, len: u64) -> Option<&mut [u8]> {
        if len == 0 {
            return Some(&mut []);
        }
        let end = address
            .checked_add(len)
            .filter(|end| LOWEST_ADDRESS <= address && *end <= self.size)?;
        let mut read_only = self.layout.segments.iter().filter(|segment| !segment.write);
        // SAFETY: as in `readable`, and none of the range is mapped read-only.
        read_only.all(|segment| end <= segment.start || segment.end <= address).then(|| unsafe {
            std::slice::from_raw_parts_mut(pointer_to(self.base + address).cast(), len as usize)
        })
    }
}

pub(crate) fn pointer_to(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}
