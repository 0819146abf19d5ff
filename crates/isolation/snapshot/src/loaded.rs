//! A snapshot that a template has loaded, ready to be forked.

use std::fs::File;

use privsep::Ids;
use privsep::seccomp::Program;

use crate::format::Snapshot;
use crate::layout::Layout;
use crate::rewind::SnapshotFiles;
use crate::task::XsaveBlock;
use crate::working_set::TouchedPages;

/// Everything that a copy is made from.
pub(crate) struct LoadedSnapshot {
    pub snapshot: Snapshot,
    /// The contents of the snapshot's blobs.
    pub contents: File,
    pub layout: Layout,
    /// Set if copies are rewound.
    pub for_rewind: Option<SnapshotFiles>,
    pub ids: Ids,
    pub filter: Program,
    /// For each process, the pages that it faults in ahead of time.
    pub touched: Vec<TouchedPages>,
    /// For each thread of each process, its aligned XSAVE area.
    pub xsave: Vec<Vec<Vec<XsaveBlock>>>,
}
