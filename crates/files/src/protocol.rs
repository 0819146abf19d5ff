//! What a file server asks of the monitor. Paths are relative to /data.

use serde::{Deserialize, Serialize};

/// The largest file.
pub const MAX_SIZE: u64 = 4 << 30;

/// Tells the contents of a file from others.
pub type Version = [u8; 16];

/// A reply, or an error number.
pub type Answer = Result<Reply, i32>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    /// Answered with `Found` or `Unseen`.
    Look(String),
    /// Answered with `Names`.
    List {
        path: String,
        after: Option<String>,
    },
    /// Answered with `Contents`.
    Open(String),
    /// Whether a write would be allowed now. A refusal is on record if she really means to.
    MayWrite {
        path: String,
        means_to: bool,
    },
    /// Asks for an empty file to collect writes in.
    Scratch,
    /// Comes with the file to copy, and is answered with `Found`.
    Save {
        path: String,
        replaces: Replaces,
    },
    MakeFolder(String),
    RemoveFolder(String),
    Remove(String),
    Rename {
        from: String,
        to: String,
        replace: bool,
    },
}

/// What a save may find in its place. Anything else fails with `ESTALE` or `EEXIST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Replaces {
    Anything,
    Nothing,
    Only(Version),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Found(Stat),
    /// The app may write here, but not see what there is.
    Unseen,
    /// Each name, and whether it is a folder; then what to ask for the next of them after.
    Names(Vec<(String, bool)>, Option<String>),
    /// The bytes, or else a file comes with it.
    Contents(Stat, Option<Vec<u8>>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub is_folder: bool,
    /// Whether its collection is in the app's `writes`.
    pub writable: bool,
    pub size: u64,
    /// Milliseconds since 1970.
    pub modified: u64,
    pub version: Version,
}
