//! What ppce keeps: users, sessions, tokens and registered apps. All SQL is here.
//!
//! Calls block, and several processes may have one store open.

#![forbid(unsafe_code)]

mod apps;
mod credentials;
mod schema;
mod users;

use std::fs::{DirBuilder, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rusqlite::{Connection, Transaction, TransactionBehavior};

pub use credentials::{Digest, Session, Token};
pub use users::{Account, UserChange};

pub struct Store {
    writer: Mutex<Connection>,
    /// Apart from the writer, so that a look-up never waits for the disk.
    reader: Mutex<Connection>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open {path}: {cause}\n  help: `state` must name a folder that you may write to"
    )]
    Open { path: PathBuf, cause: std::io::Error },
    #[error("the database has format {0}, from a later ppce\n  help: use that version of ppce")]
    TooNew(usize),
    #[error("the database failed: {0}")]
    Database(Box<dyn std::error::Error + Send + Sync>),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Error {
        Error::Database(error.into())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Database(error.into())
    }
}

impl Store {
    /// Opens the store in the folder `state`, making both if need be.
    pub fn open(state: &Path) -> Result<Store, Error> {
        let path = state.join("ppce.db");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(state).and_then(|()| {
            // Only a new file is opened here: closing one that SQLite holds would drop its locks.
            match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
                _ => Ok(()),
            }
        });
        created.map_err(|cause| Error::Open { path: path.clone(), cause })?;
        // SQLite does not wait for a rival that is also switching a new file to WAL.
        let turn = std::fs::File::open(state).and_then(|folder| folder.lock().map(|()| folder));
        let _turn = turn.map_err(|cause| Error::Open { path: path.clone(), cause })?;
        let mut writer = connect(&path)?;
        schema::migrate(&mut writer)?;
        Ok(Store { writer: Mutex::new(writer), reader: Mutex::new(connect(&path)?) })
    }

    /// A number that rises with each change, by any process, that can take access away or alters
    /// the registered apps.
    pub fn revision(&self) -> Result<i64, Error> {
        self.read(|db| db.prepare_cached("SELECT n FROM revision")?.query_row([], |row| row.get(0)))
    }

    fn read<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        Ok(work(&self.reader.lock())?)
    }

    fn write<T>(
        &self,
        work: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let mut writer = self.writer.lock();
        let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let result = work(&transaction)?;
        transaction.commit()?;
        Ok(result)
    }
}

/// Seconds since 1970, the unit of each time in the store.
pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs().cast_signed())
}

fn connect(path: &Path) -> Result<Connection, Error> {
    let db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(10))?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;",
    )?;
    Ok(db)
}
