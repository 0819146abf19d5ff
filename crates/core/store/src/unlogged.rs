//! The audit entries of transactions that are committed without a sync.
//!
//! Two files reach the disk in no particular order. So such a transaction stores its entries in the main
//! database, where a crash keeps or loses them together with its changes.

use audit::Entry;

use crate::error::Error;
use crate::sql::Connection;
use crate::store::Store;

impl Store {
    /// Makes all transactions so far durable, and moves their entries to the audit log.
    pub fn sync(&self) -> Result<(), Error> {
        // The transaction that has emptied the table was a durable one.
        if self.db.is_shared() || !self.db.read(|db| db.exists("SELECT 1 FROM unlogged", &[]))? {
            return Ok(());
        }
        self.change(|_| Ok(()))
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
