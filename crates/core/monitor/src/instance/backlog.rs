//! Counts the operations of an instance that are not yet durable.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Default)]
pub(super) struct Deferral {
    pub is_output_held: AtomicBool,
    pub reads: Backlog,
    pub writes: Backlog,
}

/// How many operations have been deferred, and how many of those are known to be durable.
#[derive(Default)]
pub(super) struct Backlog(AtomicU64, AtomicU64);

impl Backlog {
    /// Call this after the operation has been queued, and before the instance learns its result.
    pub fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn waiting(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|deferred| *deferred > self.1.load(SeqCst))
    }

    pub fn confirm(&self, count: u64) {
        self.1.fetch_max(count, SeqCst);
    }
}
