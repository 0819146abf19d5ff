use std::io::{self, ErrorKind};
use std::path::PathBuf;

use rusqlite::ErrorCode;
use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open {path}: {cause}\n  help: `state` must name a folder that you may write to"
    )]
    Open { path: PathBuf, cause: io::Error },
    #[error("the database has format {0}, from a later ppce\n  help: use that version of ppce")]
    TooNew(usize),
    #[error("cannot reach PostgreSQL at {0}: {1}")]
    Unreachable(String, String),
    #[error("the disk that holds ppce's state is full")]
    Full,
    #[error("the database is busy with a long change, such as an import")]
    Busy,
    #[error("a record holds at most 4 GiB")]
    TooLarge,
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error("the audit log is damaged: {0}")]
    Damaged(#[from] audit::Damage),
    /// A part of the store is missing.
    #[error("{0}")]
    Lost(String),
    /// What was asked for does not fit what is stored.
    #[error("{0}")]
    Unfit(String),
    #[error("the database failed: {0}")]
    Database(Box<dyn std::error::Error + Send + Sync>),
}

/// Why a change to a record does not fit what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("there is no such record")]
    Missing,
    #[error("there is such a record already")]
    Exists,
    #[error("the record has changed since it was read")]
    Changed,
    #[error("other records lie under this key, so it is a folder")]
    IsFolder,
    #[error("a part of this key is a record, so it cannot be a folder")]
    NotFolder,
    #[error("the folder is not empty")]
    NotEmpty,
    #[error("a key under the folder would become too long")]
    TooLong,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Error {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Error::Full,
            Some(ErrorCode::DatabaseBusy) => Error::Busy,
            _ => Error::Database(error.into()),
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        match error.code() {
            Some(&SqlState::DISK_FULL) => Error::Full,
            Some(&SqlState::LOCK_NOT_AVAILABLE) => Error::Busy,
            _ => Error::Database(crate::sql::postgres::describe(&error).into()),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::Full,
            _ => Error::Database(error.into()),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Database(error.into())
    }
}
