//! Limits the memory that one instance's sessions take in the server.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::SqlError;

/// The limit for long messages and rows that are under way, prepared statements and portals together.
const MAX_BYTES: usize = 256 << 20;
/// What an entry in a table costs, on top of its text.
const OVERHEAD: usize = 512;

#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

/// Memory that counts against a budget until this is dropped.
pub(crate) struct Charge(Budget, usize);

impl Budget {
    pub fn charge(&self, bytes: usize) -> Result<Charge, SqlError> {
        let charge = Charge(self.clone(), bytes + OVERHEAD);
        let is_within = self.0.fetch_add(charge.1, Relaxed) + charge.1 <= MAX_BYTES;
        is_within.then_some(charge).ok_or_else(|| {
            SqlError::new(
                "53200",
                "an instance's SQL messages, long rows and prepared statements may take 256 MiB together",
            )
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}
