//! Rewinds the private memory and the mappings of one process.
//!
//! A page that the process has written is its own, while all others are shared with the template, and
//! /proc/PID/pagemap shows which is which. The snapshot's mappings change only through traced calls.
//! All other mappings lie in the gaps between those, and are removed.

use std::fs::File;
use std::io;
use std::ops::Range;

use libc::*;
use privsep::procfs::{self, OpenText, PAGE, Page};

use super::changes::Changes;
use super::obstacle::Obstacle;
use super::script::{Script, Step};
use crate::format::{Process, Region};

/// The end of the address space, unless a program asks for addresses beyond it.
const LAST_ADDRESS: u64 = (1 << 47) - PAGE;
/// Regions that are at most this far apart are looked up in the page map together.
const MAX_SCAN_GAP: u64 = 64 * PAGE;
/// A longer run of pages that must be zero is released, instead of being kept for the next request.
const MAX_ZEROED: u64 = 4 << 20;
// Indices in /proc/PID/stat.
const MINOR_FAULTS: usize = 10;
const MAJOR_FAULTS: usize = 12;
const THREADS: usize = 20;
const SIZE: usize = 23;
const WRITABLE: u32 = (PROT_READ | PROT_WRITE).cast_unsigned();

pub(super) struct Memory {
    process: &'static Process,
    /// Where the process has the snapshot's pages.
    pages: u64,
    /// The mappings that cannot be rebuilt: shared memory, the vDSO, and those of ppce.
    fixed: Vec<Range<u64>>,
    /// The ranges in which the snapshot has no mapping.
    gaps: Vec<Range<u64>>,
    /// The size of all mappings in bytes.
    size: u64,
    /// Ranges that cover the writable regions.
    scanned: Vec<Range<u64>>,
    /// The gaps that have had mappings after an earlier request, and are likely to have some again.
    used_gaps: Vec<Range<u64>>,
    page_map: File,
    stat: OpenText,
    /// The steps that overwrite the pages that were last found written, and the number of page faults that
    /// the process had had before. It takes another fault to write to any other page.
    last_scan: Option<(u64, Vec<Step>)>,
}

impl Memory {
    /// `pages` and `script` are ppce's mappings in the process.
    pub fn new(
        process: &'static Process,
        pages: Range<u64>,
        script: Range<u64>,
    ) -> io::Result<Memory> {
        let memory = &process.memory;
        let shared = memory.shared.iter().map(|mapping| mapping.range.clone());
        let kernel = memory.kernel.iter().map(|(_, range)| range.clone());
        let fixed: Vec<_> = shared.chain(kernel).chain([pages.clone(), script]).collect();
        let private = memory.private.iter().map(|region| region.spec.range.clone());
        let mapped = merge(private.chain(fixed.clone()).collect(), 0);
        let ends = [0].into_iter().chain(mapped.iter().map(|range| range.end));
        let starts = mapped.iter().map(|range| range.start).chain([LAST_ADDRESS]);
        let writable = memory.private.iter().filter(|region| is_writable(region));
        Ok(Memory {
            process,
            pages: pages.start,
            fixed,
            gaps: ends
                .zip(starts)
                .map(|(from, to)| from..to)
                .filter(|gap| !gap.is_empty())
                .collect(),
            size: mapped.iter().map(|range| range.end - range.start).sum(),
            scanned: merge(
                writable.map(|region| region.spec.range.clone()).collect(),
                MAX_SCAN_GAP,
            ),
            used_gaps: Vec::new(),
            page_map: File::open(format!("/proc/{}/pagemap", process.pid))?,
            stat: OpenText::open(process.pid, "stat")?,
            last_scan: None,
        })
    }

    /// Adds the steps that unmap ppce's own program from a new copy, where a request could write to it.
    pub fn plan_first(&mut self, script: &mut Script) -> Result<(), Obstacle> {
        self.find_used_gaps()?.iter().for_each(|gap| unmap(gap, script));
        Ok(())
    }

    /// Adds the steps that rebuild the changed mappings, and overwrite the changed pages.
    pub fn plan(&mut self, changes: &Changes, script: &mut Script) -> Result<(), Obstacle> {
        let mut remapped = changes.remapped.clone();
        if let Some(lowest) = changes.lowest_break {
            let old = self.process.self_reported.heap_end;
            script.expect(old, SYS_brk, &[old]);
            remapped.push(lowest.min(old).next_multiple_of(PAGE)..old.next_multiple_of(PAGE));
        }
        if !self.process.self_reported.keys.is_empty() {
            script.open_keys();
        }
        let stat = procfs::parse_stat(self.stat.read()?);
        Obstacle::Failed.unless(stat[THREADS] == self.process.threads.len() as u64)?;
        if stat[SIZE] != self.size {
            self.used_gaps.iter().for_each(|gap| unmap(gap, script));
        }
        let (remapped, discarded) = (merge(remapped, 0), merge(changes.discarded.clone(), 0));
        let mut changed = remapped.iter().chain(&discarded);
        let is_fixed = |range| self.fixed.iter().any(|fixed| !overlap(fixed, range).is_empty());
        Obstacle::Mapping.unless(!changed.any(is_fixed))?;
        for (region, part) in remapped.iter().flat_map(|range| self.regions_in(range)) {
            self.rebuild(region, &part, script)?;
        }
        for (region, part) in discarded.iter().flat_map(|range| self.regions_in(range)) {
            if is_writable(region) {
                self.copy_stored(region, &part, script, |_, _| {});
            } else {
                self.rebuild(region, &part, script)?;
            }
        }
        let faults = stat[MINOR_FAULTS] + stat[MAJOR_FAULTS];
        match &self.last_scan {
            Some((before, steps)) if *before == faults => script.extend(steps),
            _ => {
                let first = script.steps().len();
                self.plan_written(script)?;
                self.last_scan = Some((faults, script.steps()[first..].to_vec()));
            }
        }
        Ok(())
    }

    fn plan_written(&self, script: &mut Script) -> io::Result<()> {
        // The init process writes to these pages, and its faults do not count as the app's.
        let areas = self.process.threads.iter().map(|thread| thread.rseq[0] / PAGE * PAGE);
        let mut runs: Vec<_> = areas.map(|page| page..page + PAGE).collect();
        for range in &self.scanned {
            runs.extend(procfs::page_runs(&self.page_map, range, Page::may_be_written)?);
        }
        for run in merge(runs, 0) {
            for (region, part) in self.regions_in(&run).filter(|(region, _)| is_writable(region)) {
                self.copy_stored(region, &part, script, |rest, script| reset(region, rest, script));
            }
        }
        Ok(())
    }

    /// Removes any new mappings that are left once the steps of [`Memory::plan`] have run.
    pub fn remove_leftovers(&mut self, script: &mut Script) -> Result<(), Obstacle> {
        if self.has_its_size()? {
            return Ok(());
        }
        self.used_gaps = self.find_used_gaps()?;
        self.used_gaps.iter().for_each(|gap| unmap(gap, script));
        script.run(&self.process.threads[0])?;
        Obstacle::Mapping.unless(self.has_its_size()?)
    }

    /// Once the snapshot's mappings are all in place, this shows that there is no other.
    pub fn has_its_size(&mut self) -> io::Result<bool> {
        Ok(procfs::parse_stat(self.stat.read()?)[SIZE] == self.size)
    }

    fn find_used_gaps(&self) -> io::Result<Vec<Range<u64>>> {
        let mapped = procfs::mapped_ranges(self.process.pid)?;
        let is_used = |gap: &&Range<u64>| {
            let next = mapped.get(mapped.partition_point(|range| range.end <= gap.start));
            next.is_some_and(|range| range.start < gap.end)
        };
        Ok(self.gaps.iter().filter(is_used).cloned().collect())
    }

    /// Lists the regions that overlap `range`, each with the part that does.
    fn regions_in(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = (&'static Region, Range<u64>)> {
        let regions = &self.process.memory.private;
        let later =
            &regions[regions.partition_point(|region| region.spec.range.end <= range.start)..];
        let parts = later.iter().map(|region| (region, overlap(&region.spec.range, range)));
        parts.take_while(|(_, part)| !part.is_empty())
    }

    /// Adds the steps that map a part of an anonymous region anew.
    fn rebuild(
        &self,
        region: &Region,
        part: &Range<u64>,
        script: &mut Script,
    ) -> Result<(), Obstacle> {
        let spec = &region.spec;
        Obstacle::Mapping.unless(spec.file.is_none())?;
        let [start, length] = [part.start, part.end - part.start];
        let kind = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED).cast_unsigned() | spec.flags;
        let first = if region.extents.is_empty() { spec.access } else { WRITABLE };
        script.expect(start, SYS_mmap, &[start, length, first.into(), kind.into(), u64::MAX, 0]);
        self.copy_stored(region, part, script, |_, _| {});
        if self.process.self_reported.keys.contains(&spec.key) {
            script.call(SYS_pkey_mprotect, &[start, length, spec.access.into(), spec.key as u64]);
        } else if first != spec.access {
            script.call(SYS_mprotect, &[start, length, spec.access.into()]);
        }
        if spec.wiped_on_fork {
            script.call(SYS_madvise, &[start, length, MADV_WIPEONFORK as u64]);
        }
        Ok(())
    }

    /// Adds the steps that copy what the snapshot has stored for a part of a region. `on_rest` gets
    /// each range for which it has nothing.
    fn copy_stored(
        &self,
        region: &Region,
        part: &Range<u64>,
        script: &mut Script,
        on_rest: impl Fn(Range<u64>, &mut Script),
    ) {
        let base = region.spec.range.start;
        let first =
            region.extents.partition_point(|extent| base + extent.at + extent.len <= part.start);
        let mut done = part.start;
        for extent in
            region.extents[first..].iter().take_while(|extent| base + extent.at < part.end)
        {
            let start = base + extent.at;
            let stored = overlap(&(start..start + extent.len), part);
            if done < stored.start {
                on_rest(done..stored.start, script);
            }
            done = stored.end;
            script.copy(stored.clone(), self.pages + extent.stored_at + (stored.start - start));
        }
        if done < part.end {
            on_rest(done..part.end, script);
        }
    }
}

/// Adds the step that gives pages the contents of their file or, if they have none, zeros.
fn reset(region: &Region, pages: Range<u64>, script: &mut Script) {
    let length = pages.end - pages.start;
    if region.spec.file.is_none() && length <= MAX_ZEROED {
        script.zero(pages);
    } else {
        script.call(SYS_madvise, &[pages.start, length, MADV_DONTNEED as u64]);
    }
}

fn unmap(range: &Range<u64>, script: &mut Script) {
    script.call(SYS_munmap, &[range.start, range.end - range.start]);
}

fn is_writable(region: &Region) -> bool {
    region.spec.access & PROT_WRITE.cast_unsigned() != 0
}

fn overlap(first: &Range<u64>, second: &Range<u64>) -> Range<u64> {
    first.start.max(second.start)..first.end.min(second.end)
}

/// Sorts ranges, and joins those that are at most `distance` apart.
fn merge(mut ranges: Vec<Range<u64>>, distance: u64) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, before| {
        let is_near = next.start <= before.end.saturating_add(distance);
        before.end = if is_near { before.end.max(next.end) } else { before.end };
        is_near
    });
    ranges
}
