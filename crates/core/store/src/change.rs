//! Transactions on the main database, with their audit entries.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use audit::Entry;
use policy::UserId;

use crate::error::Error;
use crate::sql::{Connection, Durability, Values, values};
use crate::store::Store;
use crate::unlogged;

/// The bytes that a row counts as, besides its body. The migration to format 5 has the same number.
const ROW_OVERHEAD: i64 = 1024;

/// A transaction: changes that take effect together or not at all.
pub struct Change<'a> {
    pub(crate) db: &'a Connection,
    entries: Vec<Entry>,
    /// The revision that this transaction has made for [`Change::touch`].
    touch_revision: Cell<Option<i64>>,
    /// The files of new bodies.
    pub(crate) added: Vec<String>,
    /// The files of bodies that are no longer needed after the commit.
    pub(crate) obsolete: Vec<String>,
    /// The directory that holds the database, unless that is in PostgreSQL.
    pub(crate) state: Option<&'a Path>,
    /// The user whom new rows are charged to.
    pub(crate) owner: Option<UserId>,
    /// Changes to users' usage that have yet to be stored.
    pub(crate) usage: BTreeMap<UserId, i64>,
}

impl Store {
    /// Runs `work` in a transaction, and commits unless it fails. The audit entries are made
    /// durable first, so a crash can leave an entry without its change, but never a change without
    /// its entry.
    pub fn change<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Change<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.change_with(Durability::Now, work)
    }

    /// Like [`Store::change`]. A deferred transaction, with its entries, is durable after [`Store::sync`].
    pub(crate) fn change_with<T, E: From<Error>>(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Change<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut added = Vec::new();
        let mut obsolete = Vec::new();
        let mut committing = false;
        let mut sync = None;
        let result = self.db.write_with(durability, |db| {
            let mut change = Change::new(db, (!self.db.is_shared()).then_some(&*self.state));
            let result =
                work(&mut change).and_then(|value| Ok(change.save_usage().map(|()| value)?));
            added = change.added;
            obsolete = change.obsolete;
            let result = result?;
            match durability {
                Durability::Now => sync = Some(self.log_with_deferred(db, change.entries)?),
                Durability::Deferred => unlogged::add(db, &change.entries)?,
            }
            committing = true;
            Ok(result)
        });
        if let Some(sync) = sync {
            self.finish_sync(sync, result.is_ok());
        }
        match &result {
            // A crash could bring back the rows that name these files.
            Ok(_) if !obsolete.is_empty() && self.sync().is_err() => {}
            Ok(_) => self.remove_bodies(obsolete),
            Err(_) if !committing => self.remove_bodies(added),
            // A commit that reports failure may still have reached the disk, so a sweep decides.
            Err(_) => {}
        }
        result
    }
}

impl<'a> Change<'a> {
    fn new(db: &'a Connection, state: Option<&'a Path>) -> Change<'a> {
        Change {
            db,
            entries: Vec::new(),
            touch_revision: Cell::new(None),
            added: Vec::new(),
            obsolete: Vec::new(),
            state,
            owner: None,
            usage: BTreeMap::new(),
        }
    }

    /// Adds entries that are appended to the audit log before the transaction commits.
    pub fn log(&mut self, entries: impl IntoIterator<Item = Entry>) {
        self.entries.extend(entries);
    }

    /// Runs `work` under a savepoint. If it fails, its changes and audit entries are undone, and
    /// the rest of the transaction stands. The caller must end the whole transaction on the outer
    /// error.
    pub fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Change<'_>) -> Result<T, Error>,
    ) -> Result<Result<T, Error>, Error> {
        let db = self.db;
        let mut part = Change::new(self.db, self.state);
        db.batch("SAVEPOINT part")?;
        let result = work(&mut part).and_then(|value| part.save_usage().map(|()| value));
        self.added.extend_from_slice(&part.added);
        if result.is_ok() {
            self.entries.append(&mut part.entries);
            self.obsolete.append(&mut part.obsolete);
        } else if let Err(failure) = db.batch("ROLLBACK TO part") {
            // SQLite may abort the whole transaction, as on a full disk. That error is then the
            // cause.
            let cause =
                result.err().filter(|error| matches!(error, Error::Full | Error::Database(_)));
            return Err(cause.unwrap_or(failure));
        } else {
            self.obsolete.append(&mut part.added);
        }
        // In PostgreSQL a release would cost a round trip, and the commit does it anyway.
        if let Connection::Sqlite(_) = db {
            db.batch("RELEASE part")?;
        }
        Ok(result)
    }

    /// Runs a statement, and returns how many rows it changed.
    pub(crate) fn run(&self, sql: &str, values: Values<'_>) -> Result<usize, Error> {
        self.db.run(sql, values)
    }

    /// Raises the store's revision, which makes running servers reload what they have cached.
    pub(crate) fn revise(&self) -> Result<(), Error> {
        self.run("UPDATE revision SET n = n + 1", &[]).map(drop)
    }

    /// Makes running servers reload a user, and the facts about that user. The revision that this makes
    /// stands for nothing else, which [`Store::has_only_new_facts`] relies on.
    pub(crate) fn touch(&self, user: UserId) -> Result<(), Error> {
        let revision = match self.touch_revision.get() {
            Some(revision) => revision,
            None => self.db.number("UPDATE revision SET n = n + 1 RETURNING n", &[])?,
        };
        self.touch_revision.set(Some(revision));
        let sql = "INSERT INTO changed VALUES (?, ?)
                   ON CONFLICT (user) DO UPDATE SET revision = excluded.revision";
        self.run(sql, values![user, revision]).map(drop)
    }

    /// Counts a row that is added (`sign` is 1) or deleted (-1), and whose body has this size.
    pub(crate) fn count_row(&mut self, owner: Option<UserId>, size: i64, sign: i64) {
        if let Some(owner) = owner {
            *self.usage.entry(owner).or_default() += sign * (size + ROW_OVERHEAD);
        }
    }

    /// Stores the changes of usage that have been counted.
    fn save_usage(&mut self) -> Result<(), Error> {
        for (owner, bytes) in std::mem::take(&mut self.usage) {
            if bytes != 0 {
                self.add_usage(owner, bytes)?;
            }
        }
        Ok(())
    }

    /// Adds to a user's stored usage, and returns the new total.
    pub(crate) fn add_usage(&self, owner: UserId, bytes: i64) -> Result<i64, Error> {
        let sql = "INSERT INTO usage VALUES (?1, ?2)
            ON CONFLICT (owner) DO UPDATE SET bytes = usage.bytes + ?2 RETURNING bytes";
        self.db.number(sql, values![owner, bytes])
    }
}
