//! The state of a file while the instance has it open.

use crate::contents::Contents;
use crate::draft::Draft;
use crate::protocol::Attributes;

/// The handles, contents and lock state of one file.
#[derive(Default)]
pub(crate) struct OpenFile {
    pub handles: usize,
    pub writers: usize,
    pub saved: Option<Contents>,
    pub draft: Option<Draft>,
    /// Attributes that have been set while the draft had unsaved changes, and that are saved with those.
    pub attributes: Attributes,
    /// Whether this instance has removed or replaced the file. Writes to it are then not meant to
    /// be kept.
    pub is_removed: bool,
    /// The path that the file had, if it is no longer known to be there.
    pub former_path: Option<String>,
    pub is_locked: bool,
    pub was_ever_locked: bool,
    /// Whether this instance holds the [`LockFamily::Instance`](crate::protocol::LockFamily) lock
    /// on the file.
    pub is_exclusive_to_instance: bool,
    /// Handles up to this value were opened before somebody else changed the file, and may only
    /// append.
    pub outdated_up_to: u64,
}

impl OpenFile {
    pub fn is_used(&self) -> bool {
        self.handles > 0 || self.saved.is_some()
    }

    /// Whether the file keeps its node when others change it, so that its handles see the change.
    pub fn follows_changes(&self) -> bool {
        self.writers > 0 || self.was_ever_locked && self.handles > 0
    }

    pub fn has_unsaved(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| draft.is_dirty)
    }

    /// Whether this instance has created the file, and no record exists for it yet.
    pub fn is_new(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| draft.base.is_none() && draft.is_dirty)
    }

    pub fn is_outdated(&self, handle: u64) -> bool {
        handle <= self.outdated_up_to
    }

    /// The contents as the instance sees them, if they have been loaded.
    pub fn contents(&self) -> Option<&Contents> {
        self.draft.as_ref().map(|draft| &draft.contents).or(self.saved.as_ref())
    }
}
