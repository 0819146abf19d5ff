//! A draft, which collects an open file's writes until they are saved.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use rustix::io::Errno;

use crate::contents::Contents;
use crate::protocol::Stat;

/// The disk space that is charged for an empty draft.
pub(crate) const OVERHEAD: u64 = 4096;

pub(crate) struct Draft {
    pub contents: Contents,
    pub size: u64,
    /// The record on which the unsaved changes are based, or `None` if there was no such record.
    pub base: Option<Stat>,
    pub is_dirty: bool,
    /// Whether the file has been truncated to zero since it was last saved.
    pub is_emptied: bool,
    /// Whether the file has ever been truncated to zero. If so, writes other than appends replace
    /// what others have written.
    pub is_rewrite: bool,
    /// Whether the app is not allowed to see what is stored under the file's name.
    pub is_write_only: bool,
    /// The offset at which the unsaved part begins, if the draft has only been appended to.
    pub appended_from: Option<u64>,
    /// Why a change to the draft has failed. The draft then does not hold what its writer intended,
    /// and is not saved.
    pub failure: Option<Errno>,
    pub space: Rc<Cell<u64>>,
}

/// The disk space that all drafts use, and how much the monitor has reserved for them.
#[derive(Default)]
pub(crate) struct DraftSpace {
    pub used: Rc<Cell<u64>>,
    pub reserved: u64,
}

impl Draft {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the contents of a saved draft, for the handles that are still reading it.
    pub fn into_contents(mut self) -> Contents {
        std::mem::replace(&mut self.contents, Contents::Bytes(Vec::new()))
    }

    /// Appends a range of other contents. The space must have been reserved.
    pub fn extend(&mut self, from: &Contents, part: Range<u64>) -> Result<(), Errno> {
        let added = self.contents.append(self.size, from, part).map_err(errno)?;
        self.set_size(self.size + added);
        Ok(())
    }

    pub fn check(&self) -> Result<(), Errno> {
        self.failure.map_or(Ok(()), Err)
    }

    pub fn set_size(&mut self, size: u64) {
        self.space.set(self.space.get() - self.size + size);
        self.size = size;
    }

    /// Records a failed write, and returns its error. A failed append is simply undone, because it
    /// has not damaged the earlier contents.
    pub fn fail(&mut self, errno: Errno) -> Errno {
        if self.appended_from.is_none() || self.contents.set_len(self.size).is_err() {
            self.failure = Some(errno);
            self.is_dirty = true;
        }
        errno
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.space.set(self.space.get() - self.size - OVERHEAD);
    }
}

pub(crate) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
