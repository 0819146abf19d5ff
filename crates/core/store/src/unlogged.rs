//! The audit entries of transactions that are committed without a sync.
//!
//! Two files reach the disk in no particular order. So such a transaction stores its entries in the main
//! database, where a crash keeps or loses them together with its changes.

use audit::Entry;
use telemetry::metrics::METRICS;

use crate::error::Error;
use crate::records::RecordSet;
use crate::sql::Connection;
use crate::store::Store;

/// The deferred work that a transaction makes durable by committing.
pub(crate) struct PendingSync {
    edits: u64,
    deferred: Vec<Entry>,
}

impl Store {
    /// Makes all transactions so far durable, and moves their entries to the audit log.
    pub fn sync(&self) -> Result<(), Error> {
        if self.db.is_shared() {
            return Ok(());
        }
        // The transaction that has emptied the table was a durable one.
        let is_needed = !self.unsynced.lock().record_sets.is_empty()
            || self.db.read(|db| db.exists("SELECT 1 FROM unlogged", &[]))?;
        let result = if is_needed { self.change(|_| Ok(())) } else { Ok(()) };
        METRICS.audit_failures.inc_by(result.is_err().into());
        self.unsynced.lock().is_failing = result.is_err();
        result
    }

    /// Whether the last [`Store::sync`] has failed.
    pub fn is_sync_failing(&self) -> bool {
        self.unsynced.lock().is_failing
    }

    /// Whether a read that has ended may have seen an edit that is not durable yet.
    pub fn has_unsynced(&self, record_set: &RecordSet) -> bool {
        self.unsynced.lock().record_sets.contains_key(record_set)
    }

    /// Call this in the transaction that defers an edit.
    pub(crate) fn note_unsynced(&self, record_sets: [RecordSet; 2]) {
        let mut unsynced = self.unsynced.lock();
        unsynced.edits += 1;
        let number = unsynced.edits;
        unsynced.record_sets.extend(record_sets.map(|record_set| (record_set, number)));
    }

    /// Appends the deferred entries to the log, and then those of the durable transaction that is about to
    /// commit.
    pub(crate) fn log_with_deferred(
        &self,
        db: &Connection,
        own: Vec<Entry>,
    ) -> Result<PendingSync, Error> {
        let deferred = take(db)?;
        let logged = self.unsynced.lock().logged.clone();
        let new = deferred.strip_prefix(&logged[..]).unwrap_or(&deferred);
        self.log.append(&Vec::from_iter(new.iter().cloned().chain(own)))?;
        let mut unsynced = self.unsynced.lock();
        unsynced.logged.clear();
        Ok(PendingSync { edits: unsynced.edits, deferred })
    }

    pub(crate) fn finish_sync(&self, pending: PendingSync, is_committed: bool) {
        let mut unsynced = self.unsynced.lock();
        if is_committed {
            unsynced.record_sets.retain(|_, last| *last > pending.edits);
        } else {
            unsynced.logged = pending.deferred;
        }
    }
}

pub(crate) fn add(db: &Connection, entries: &[Entry]) -> Result<(), Error> {
    let lines = entries.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    db.run_each("INSERT INTO unlogged (entry) VALUES (?)", &lines, |line| [line])
}

/// Removes the entries, and returns them, oldest first.
pub(crate) fn take(db: &Connection) -> Result<Vec<Entry>, Error> {
    if let Connection::Postgres(_) = db {
        return Ok(Vec::new());
    }
    let entries = db.all("SELECT entry FROM unlogged ORDER BY id", &[], |row| {
        Ok(serde_json::from_slice(row.bytes(0)?)?)
    })?;
    if !entries.is_empty() {
        db.run("DELETE FROM unlogged", &[])?;
    }
    Ok(entries)
}
