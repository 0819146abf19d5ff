//! Returns a guest's memory to what it was before the guest first ran.
//!
//! The parts that every boot uses are overwritten, which saves their page faults. All other writable pages
//! are discarded, so that they read as zeros or as the image again, even if they were in swap.

use std::ops::Range;

use privsep::seccomp::Condition::{Equals, Int};
use privsep::seccomp::Filter;
use rustix::mm::{Advice, madvise};

use crate::memory::{BOOT_INFO, Memory, pointer_to};

/// How much is overwritten at the start of the image's data, at the start of the heap and at the top of
/// the stack.
const KEPT: u64 = 64 << 10;

/// The addresses are those of the tender's process.
pub(crate) struct MemoryReset {
    /// Each range has its first bytes. The rest of it is zeros.
    overwritten: Vec<(Range<u64>, Vec<u8>)>,
    discarded: Vec<Range<u64>>,
}

impl MemoryReset {
    /// Records the memory of a guest that is ready to boot. `left_alone` is the range that follows its
    /// boot information, and that the tender takes care of.
    pub fn new(memory: &Memory<'_>, left_alone: Range<u64>) -> MemoryReset {
        let (segments, end) = (&memory.layout.segments, memory.layout.end);
        let mut kept = vec![BOOT_INFO];
        let writable = segments.iter().filter(|segment| segment.write);
        kept.extend(writable.map(|segment| segment.start..segment.end.min(segment.start + KEPT)));
        let heap = end.next_multiple_of(crate::layout::PAGE);
        let stack = memory.size.saturating_sub(KEPT).max(heap);
        kept.extend([heap..stack.min(heap + KEPT), stack..memory.size]);

        let read_only = segments.iter().filter(|segment| !segment.write);
        let mut others: Vec<_> = read_only.map(|segment| segment.start..segment.end).collect();
        others.extend(kept.iter().cloned().chain([left_alone]));
        others.sort_by_key(|range| (range.start, range.end));
        let between = others.windows(2).map(|pair| pair[0].end..pair[1].start);

        let in_tender = |range: Range<u64>| memory.base + range.start..memory.base + range.end;
        let record = |range: Range<u64>| {
            let bytes = memory.readable(range.start, range.end - range.start).unwrap_or_default();
            let length = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
            (in_tender(range), bytes[..length].to_vec())
        };
        MemoryReset {
            discarded: between.filter(|range| !range.is_empty()).map(in_tender).collect(),
            overwritten: kept.into_iter().map(record).collect(),
        }
    }

    /// Allows the system calls of [`MemoryReset::apply`].
    pub fn allow(&self, filter: &mut Filter) {
        for Range { start, end } in &self.discarded {
            let conditions =
                [Equals(0, *start), Equals(1, end - start), Int(2, libc::MADV_DONTNEED)];
            filter.allow_if(libc::SYS_madvise, &conditions);
        }
    }

    /// Returns whether it has worked. It neither allocates nor uses thread-local storage.
    ///
    /// # Safety
    ///
    /// The guest must not be running, and nothing may be borrowed from its memory.
    pub unsafe fn apply(&self) -> bool {
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        // SAFETY: each range is a writable part of the guest's memory.
        unsafe {
            for (range, bytes) in &self.overwritten {
                let start = pointer_to(range.start).cast::<u8>();
                start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                start.add(bytes.len()).write_bytes(0, length(range) - bytes.len());
            }
            let discard = |range: &Range<u64>| {
                madvise(pointer_to(range.start), length(range), Advice::LinuxDontNeed)
            };
            self.discarded.iter().try_for_each(discard).is_ok()
        }
    }
}
