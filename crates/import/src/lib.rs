//! Users and records from CSV and JSON Lines, as people save them, and records back to JSON Lines.
//! An import is one change to the store: all of it, or nothing.

#![forbid(unsafe_code)]

mod address;
mod delimited;
mod export;
mod json;
mod number;
mod records;
mod row;
mod sheet;
mod text;
mod users;

pub use address::Address;
pub use export::write_line;
pub use number::Mark;
pub use records::{RecordOptions, records};
pub use sheet::{LOG_COLUMNS, Sheet};
pub use users::users;

/// Hears how much is done, and of how much.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// What an import has done.
#[derive(Debug, Default)]
pub struct Imported {
    pub count: usize,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is wrong or ambiguous.
    #[error("line {line}: {cause}")]
    At { line: u64, cause: String },
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Error {
    fn at(line: u64, cause: impl ToString) -> Error {
        Error::At { line, cause: cause.to_string() }
    }
}
