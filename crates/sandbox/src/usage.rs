//! How much memory an instance takes.

use crate::procfs::{self, Fields};

/// More processes and threads than this are left out.
const MAX_TASKS: usize = 1024;

/// In bytes, for a process and all below it. A shared page counts in part for each that has it.
pub fn memory(first: u32) -> u64 {
    let (mut waiting, mut room, mut kib) = (vec![first], MAX_TASKS, 0);
    while let Some(pid) = waiting.pop() {
        kib += own(pid);
        let threads = procfs::numbers(&format!("/proc/{pid}/task")).unwrap_or_default();
        for thread in threads.iter().take(room) {
            let children =
                procfs::text(pid, format_args!("task/{thread}/children")).unwrap_or_default();
            waiting.extend(children.split_whitespace().filter_map(|it| it.parse::<u32>().ok()));
        }
        room = room.saturating_sub(threads.len());
    }
    kib << 10
}

/// Only root may read the shares of a process that keeps its memory to itself, as a tender does.
fn own(pid: u32) -> u64 {
    let sum = |file, names: &[&str]| {
        let fields = Fields::read(pid, file).ok()?;
        names
            .iter()
            .map(|name| fields.all(name).next()?.strip_suffix(" kB")?.parse::<u64>().ok())
            .sum::<Option<u64>>()
    };
    sum("smaps_rollup", &["Pss"]).or_else(|| sum("status", &["RssAnon", "RssShmem"])).unwrap_or(0)
}
