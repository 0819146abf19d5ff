use audit::Entry;
use labels::UserId;
use rusqlite::{Connection, Params};

use crate::{Error, Store};

/// Changes that take effect together or not at all.
pub struct Change<'a> {
    pub(crate) db: &'a Connection,
    entries: Vec<Entry>,
    /// The files of new bodies.
    pub(crate) added: Vec<String>,
    /// The files of bodies that are no longer needed after the commit.
    pub(crate) obsolete: Vec<String>,
}

impl Store {
    /// Commits what `work` does, unless it fails. Its entries are durable in the audit log first,
    /// so a crash can leave an entry without its change, but never a change without its entry.
    pub fn change<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Change<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (mut added, mut obsolete) = Default::default();
        let mut committing = false;
        let result = self.db.transact(|db| {
            let mut change =
                Change { db, entries: Vec::new(), added: Vec::new(), obsolete: Vec::new() };
            let result = work(&mut change);
            (added, obsolete) = (change.added, change.obsolete);
            let result = result?;
            self.log.append(&change.entries)?;
            committing = true;
            Ok(result)
        });
        match &result {
            Ok(_) => self.bodies.remove(obsolete),
            Err(_) if !committing => self.bodies.remove(added),
            // A commit that reports failure may yet have reached the disk. A sweep will tell.
            Err(_) => {}
        }
        result
    }
}

impl Change<'_> {
    pub fn log(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
    }

    /// How many rows it changed.
    pub(crate) fn run(&self, sql: &str, values: impl Params) -> Result<usize, Error> {
        Ok(self.db.prepare_cached(sql)?.execute(values)?)
    }

    /// Has running servers look again.
    pub(crate) fn revise(&self) -> Result<(), Error> {
        self.run("UPDATE revision SET n = n + 1", []).map(drop)
    }

    /// Has running servers read a user, and the facts about her, again.
    pub(crate) fn touch(&self, user: UserId) -> Result<(), Error> {
        self.revise()?;
        self.run("INSERT OR REPLACE INTO changed SELECT ?, n FROM revision", [user.0]).map(drop)
    }
}
