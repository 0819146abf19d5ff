//! The state of a running file server, on which the operations in `ops` work.

use std::collections::{HashMap, HashSet};

use crate::device::Device;
use crate::draft::DraftSpace;
use crate::lock_waiters::LockWaiters;
use crate::monitor::MonitorClient;
use crate::nodes::Nodes;

/// The bit that marks a write handle. A handle has the file server's generation in its upper 32
/// bits, and a counter and this bit in the lower.
pub(crate) const WRITES: u64 = 1;

/// What a handle may do with its file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Which descriptors count when asking whether a file is still open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenBy {
    Anyone,
    Writers,
}

/// Which system call has caused a flush.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FlushCause {
    Fsync,
    Close,
}

pub(crate) struct ServerState<'a> {
    pub device: Device<'a>,
    pub monitor: MonitorClient,
    pub nodes: Nodes<'a>,
    /// For each open directory handle, the entries that the directory had when it was first read.
    pub listings: HashMap<u64, Vec<(String, bool)>>,
    /// Whether a file may bypass the page cache.
    pub may_bypass: bool,
    /// How many file servers this mount has had, including this one.
    pub generation: u32,
    /// How often the instance has been rewound. The kernel never takes a node for one of another epoch.
    pub epoch: u32,
    pub handles: u32,
    /// How many of this server's handles have not been released.
    pub open_handles: usize,
    /// Those of them that are open only for writing.
    pub write_only: HashSet<u64>,
    /// The path that the last lookup has found missing and writable. The kernel looks a name up within the
    /// `open` that creates it, so that `open` needs no second check.
    pub may_create: Option<String>,
    pub space: DraftSpace,
    pub lock_waiters: LockWaiters<'a>,
}
