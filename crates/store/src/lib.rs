//! What ppce keeps: users, records and the audit log. All SQL is here.
//!
//! Calls block, and several processes may have one store open.

#![forbid(unsafe_code)]

mod apps;
mod backup;
mod bodies;
mod budgets;
mod change;
mod collections;
mod credentials;
mod database;
mod error;
mod homes;
mod key;
mod log;
mod people;
mod records;
mod schema;
mod users;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use backup::{Restored, is_backup, restore};
pub use bodies::{Body, Content, Draft, MAX_RECORD};
pub use change::Change;
pub use credentials::{Digest, Session, Token};
pub use error::{Conflict, Error};
pub use homes::Home;
pub use key::Key;
pub use log::{Filter, Log};
pub use people::Person;
pub use records::{
    CONTENT_TYPE_RULE, Expect, Folder, Found, Meta, NewRecord, Record, Version, is_content_type,
};
pub use users::{Account, UserChange};

use bodies::Bodies;
use database::Database;

const MAIN_FILE: &str = "ppce.db";

pub struct Store {
    state: PathBuf,
    db: Database,
    /// A database of its own, so that no import or erasure holds up an audited read.
    log: Log,
    bodies: Bodies,
}

impl Store {
    /// Opens the store in the folder `state`, making both if need be.
    pub fn open(state: &Path) -> Result<Store, Error> {
        // SQLite does not wait for a rival that is also switching a new file to WAL.
        let take_turn = || {
            private_folder(state)?;
            File::open(state).and_then(|folder| folder.lock().map(|()| folder))
        };
        let _turn = take_turn().map_err(|cause| Error::Open { path: state.to_owned(), cause })?;
        Ok(Store {
            db: Database::open(state.join(MAIN_FILE), "PRAGMA synchronous = FULL", schema::MAIN)?,
            log: Log::open(state)?,
            bodies: Bodies::open(state)?,
            state: state.to_owned(),
        })
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Whether it has never had a user, and has no record or registered app.
    pub fn is_unused(&self) -> Result<bool, Error> {
        let any =
            "SELECT 1 FROM changed UNION ALL SELECT 1 FROM records UNION ALL SELECT 1 FROM apps";
        self.db.read(|db| Ok(!db.prepare(any)?.exists([])?))
    }

    /// A number that rises with each change, by any process, to users and the facts about them, to
    /// the registered apps, to the labels of collections or to which homes are in use.
    pub fn revision(&self) -> Result<i64, Error> {
        self.db.read(revision)
    }
}

/// Seconds since 1970.
pub fn now() -> i64 {
    now_ms() / 1000
}

/// Milliseconds since 1970.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

fn revision(db: &rusqlite::Connection) -> rusqlite::Result<i64> {
    db.prepare_cached("SELECT n FROM revision")?.query_row([], |row| row.get(0))
}

fn private_folder(path: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
