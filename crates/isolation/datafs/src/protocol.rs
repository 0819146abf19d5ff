//! The requests that a file server sends to the monitor, and their responses. Paths are relative to
//! /data.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The size limit for a file.
pub const MAX_SIZE: u64 = 4 << 30;

/// The longest contents that fit in a request. Longer ones are collected in a file.
pub const MAX_SHORT: u64 = 12 << 10;

/// A reply, or an error number.
pub type Response = Result<Reply, i32>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Looks up a path. The reply is `Found`, `Fixed`, `Missing` or `WriteOnly`.
    Lookup(String),
    /// Lists one page of a directory. The reply is `Names`.
    List {
        path: String,
        after: Option<String>,
    },
    /// Reads a file. The reply is `Contents`.
    Open(String),
    /// Asks whether a write would be allowed now. A refusal is audit-logged if `audit_refusal` is
    /// set, which it is when the app is really trying to write. The reply is `Done` or `WriteOnly`.
    MayWrite {
        path: String,
        audit_refusal: bool,
    },
    /// Asks for an empty file to collect writes in.
    NewDraftFile,
    /// Reserves this much disk space for all draft files together.
    Reserve(u64),
    /// Stores a record. Without `bytes`, the request carries a file to copy. The reply is `Found`.
    Save {
        path: String,
        bytes: Option<Bytes>,
        replaces: Replaces,
        attributes: Attributes,
    },
    /// Makes all changes so far durable.
    Sync,
    /// Changes the attributes of a record.
    SetAttributes {
        path: String,
        attributes: Attributes,
    },
    MakeDirectory(String),
    RemoveDirectory(String),
    Remove(String),
    Rename {
        from: String,
        to: String,
        replace: bool,
    },
    /// Takes, changes or releases a lock. The reply is `IsLocked`, or the error `EAGAIN`.
    Lock {
        path: String,
        lock: Lock,
    },
    /// Asks which lock, if any, conflicts with this one. The reply is `Conflict`.
    TestLock {
        path: String,
        lock: Lock,
    },
    /// Releases locks. The reply is `IsLocked`.
    Unlock {
        node: u64,
        selector: LockSelector,
    },
    /// Asks whether any process of the instance has a descriptor for a file. The reply is `IsOpen`.
    IsOpen {
        path: String,
        for_writing: bool,
    },
}

/// Identifies one version of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub hash: [u8; 16],
    /// An append keeps this value, and every other write changes it.
    pub lineage: i64,
}

/// What a save may replace. If it finds anything else, it fails with `ESTALE` or `EEXIST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Replaces {
    Anything,
    Nothing,
    Only(Version),
    /// Only this version, to which the save appends.
    Prefix(Version),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Found(Stat),
    /// The directory of a collection or a person, which no app can create or remove.
    Fixed(Stat),
    /// There is no such key, and the app may write it.
    Missing,
    /// The app may write to this path, but may not see what is there.
    WriteOnly,
    /// Each name with whether it is a directory, and the `after` value for the next page if there
    /// is one.
    Names(Vec<(String, bool)>, Option<String>),
    /// A file's attributes and bytes. If the bytes are `None`, the message carries a file instead.
    Contents(Stat, Option<Bytes>),
    /// Whether the instance now holds any lock on the node.
    IsLocked(bool),
    Conflict(Option<Lock>),
    IsOpen(bool),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub is_directory: bool,
    /// Whether the file's collection is in the app's `writes` setting.
    pub writable: bool,
    pub is_executable: bool,
    pub size: u64,
    /// Nanoseconds since 1970.
    pub modified: i64,
    pub version: Version,
}

/// New values for fields of a [`Stat`]. `None` leaves a field as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub is_executable: Option<bool>,
    pub modified: Option<i64>,
}

/// A lock on the bytes from `start` to `end`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub family: LockFamily,
    pub mode: LockMode,
    pub start: u64,
    pub end: u64,
    /// The kernel's id for the process or the open file that holds the lock.
    pub owner: u64,
    /// The node and the handle through which the lock was taken.
    pub node: u64,
    pub handle: u64,
}

/// Locks of different families do not conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockFamily {
    Fcntl,
    Flock,
    /// The file server's own lock, which restricts a file to one instance. It is released with the
    /// last other lock on the node.
    Instance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlocked,
}

/// Selects some of the locks on a node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum LockSelector {
    OfOwner(u64),
    OfHandle(u64),
    All,
}
