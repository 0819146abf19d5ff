//! What this process knows of the transactions that are not durable yet.

use std::collections::HashMap;

use audit::Entry;

use crate::records::RecordSet;

#[derive(Default)]
pub(crate) struct Unsynced {
    /// How many edits have been deferred.
    pub(crate) edits: u64,
    /// The number of the last such edit in each record set.
    pub(crate) record_sets: HashMap<RecordSet, u64>,
    /// Entries that are in the log, but still in the table too, because a commit has failed.
    pub(crate) logged: Vec<Entry>,
    pub(crate) is_failing: bool,
}
