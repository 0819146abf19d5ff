//! One SQLite file, and the connections to it.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rusqlite::Connection;

use crate::{Error, schema};

/// How long a change waits for others.
const PATIENCE: Duration = Duration::from_secs(10);
/// More readers at once each open a connection for the occasion.
const KEPT_READERS: usize = 32;

pub(crate) struct Database {
    path: PathBuf,
    writer: Mutex<Connection>,
    /// Apart from the writer, so that a look-up never waits for the disk to be written.
    readers: Mutex<Vec<Connection>>,
}

/// Rolls back what has not been committed when it is dropped.
struct Undone<'a>(MutexGuard<'a, Connection>);

impl Drop for Undone<'_> {
    fn drop(&mut self) {
        if !self.0.is_autocommit() {
            let _ = self.0.execute_batch("ROLLBACK");
        }
    }
}

impl Database {
    /// `settings` are pragmas for the writer, which come first.
    pub fn open(path: PathBuf, settings: &str, steps: &[&str]) -> Result<Database, Error> {
        // Only a new file is opened here: closing one that SQLite holds would drop its locks.
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                return Err(Error::Open { path, cause });
            }
            _ => {}
        }
        let mut writer = connect(&path)?;
        writer.execute_batch(settings)?;
        writer.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON;
             PRAGMA journal_size_limit = 16777216;",
        )?;
        schema::migrate(&mut writer, steps)?;
        Ok(Database {
            readers: Mutex::new(vec![connect(&path)?]),
            writer: Mutex::new(writer),
            path,
        })
    }

    pub fn read<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        self.with_reader(|db| Ok(work(db)?))
    }

    /// Reads with several statements, which all see one moment.
    pub fn snapshot<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        self.with_reader(|db| work(&*db.unchecked_transaction().map_err(Error::from)?))
    }

    pub fn write<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        self.transact(|db| Ok(work(db)?))
    }

    /// For what cannot be done within a transaction.
    pub fn writer(&self) -> Result<MutexGuard<'_, Connection>, Error> {
        let writer = self.writer.lock();
        writer.busy_timeout(PATIENCE)?;
        Ok(writer)
    }

    /// Commits unless `work` fails.
    pub fn transact<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let deadline = Instant::now() + PATIENCE;
        let writer = Undone(self.writer.try_lock_until(deadline).ok_or(Error::Busy)?);
        writer
            .0
            .busy_timeout(deadline.saturating_duration_since(Instant::now()))
            .map_err(Error::from)?;
        // rusqlite's own transactions would parse these statements anew each time.
        let run = |sql| {
            writer.0.prepare_cached(sql).and_then(|mut it| it.execute([])).map_err(Error::from)
        };
        run("BEGIN IMMEDIATE")?;
        let result = work(&writer.0)?;
        run("COMMIT")?;
        Ok(result)
    }

    /// Writes a copy of one moment to a new file, while changes go on.
    pub fn copy_to(&self, file: &Path) -> Result<(), Error> {
        let file = file.to_str().ok_or_else(|| Error::Unfit("the path is not UTF-8".into()))?;
        self.read(|db| db.execute("VACUUM INTO ?", [file]).map(drop))
    }

    fn with_reader<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let kept = self.readers.lock().pop();
        let reader = kept.map_or_else(|| connect(&self.path), Ok)?;
        let result = work(&reader);
        let mut readers = self.readers.lock();
        if readers.len() < KEPT_READERS {
            readers.push(reader);
        }
        result
    }
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let db = Connection::open(path)?;
    db.busy_timeout(PATIENCE)?;
    db.set_prepared_statement_cache_capacity(64);
    Ok(db)
}
