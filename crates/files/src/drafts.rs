//! Writing files. Writes collect in a draft, which is saved as one whole record at each close or
//! fsync, so that is where a refusal shows.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::contents::{Saved, WRITES};
use crate::nodes::Node;
use crate::protocol::{Ask, MAX_SIZE, Replaces, Reply, Stat};
use crate::server::Server;

/// How often an append is tried again on top of what others have saved meanwhile.
const MAX_REBASES: usize = 100;

pub(crate) struct Draft {
    pub file: File,
    pub size: u64,
    pub replaces: Replaces,
    /// There is no record yet that it stands for.
    pub is_new: bool,
    pub is_dirty: bool,
    /// Its writers began from nothing, so what they write, other than by appending, replaces anything.
    pub was_emptied: bool,
    /// Where its unsaved part begins, if it has only been appended to.
    pub appended_from: Option<u64>,
    /// Why a change to it has failed. It is then not what its writer meant, and is not saved.
    pub failure: Option<Errno>,
}

impl Draft {
    pub fn new(file: File, size: u64, replaces: Replaces, appended_from: Option<u64>) -> Self {
        let (is_new, is_dirty, was_emptied) = (false, true, replaces == Replaces::Anything);
        Self { file, size, replaces, is_new, is_dirty, was_emptied, appended_from, failure: None }
    }

    /// Takes note of a change that has failed. An append is only undone, as it spoils nothing.
    fn fail(&mut self, errno: Errno) -> Errno {
        if self.appended_from.is_none() || self.file.set_len(self.size).is_err() {
            (self.failure, self.is_dirty) = (Some(errno), true);
        }
        errno
    }

    fn check(&self) -> Result<(), Errno> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl Server<'_> {
    pub fn write(
        &mut self,
        id: u64,
        handle: u64,
        offset: u64,
        bytes: &[u8],
        appends: bool,
    ) -> Result<(), Errno> {
        self.check_survived(handle)?;
        let draft = self.draft(id)?;
        draft.check()?;
        // The kernel's idea of where the file ends is older than what others have appended.
        let offset = if appends { draft.size } else { offset };
        draft.appended_from.take_if(|_| !appends);
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|end| *end <= MAX_SIZE)
            .ok_or_else(|| draft.fail(Errno::FBIG))?;
        draft.file.write_all_at(bytes, offset).map_err(|it| draft.fail(errno(it)))?;
        (draft.size, draft.is_dirty) = (draft.size.max(end), true);
        Ok(())
    }

    pub fn truncate(&mut self, id: u64, size: u64) -> Result<(), Errno> {
        let result = self.resize(id, size);
        if self.nodes.get(id)?.open.writers > 0 {
            result
        } else {
            result.and_then(|()| self.save(id)).and(self.tidy(id))
        }
    }

    pub fn flush(&mut self, id: u64, handle: u64, is_sync: bool) -> Result<(), Errno> {
        self.check_survived(handle)?;
        // A shell closes a copy of the descriptor before anything is written. Saving then would
        // leave the record empty if the write is refused, so that waits for the last close.
        let is_emptied =
            |draft: &Draft| draft.size == 0 && !draft.is_new && draft.failure.is_none();
        let waits = !is_sync && self.nodes.get(id)?.open.draft.as_ref().is_some_and(is_emptied);
        if handle & WRITES == 0 || waits { Ok(()) } else { self.save(id) }
    }

    /// Saves a file's draft, if it has anything new and the file has not been removed.
    pub fn save(&mut self, id: u64) -> Result<(), Errno> {
        for _ in 0..MAX_REBASES {
            let path = self.nodes.path(id);
            let open = &mut self.nodes.get(id)?.open;
            let Some(draft) =
                open.draft.as_mut().filter(|draft| draft.is_dirty && !open.is_removed)
            else {
                return Ok(());
            };
            draft.check()?;
            // Somebody else may have moved or removed a folder above it.
            let path = path?;
            let overwrites = draft.was_emptied && draft.appended_from.is_none();
            let replaces = if overwrites { Replaces::Anything } else { draft.replaces };
            match self.monitor.exchange(&Ask::Save { path, replaces }, Some(&draft.file)) {
                Ok((Reply::Found(stat), _)) => {
                    (draft.replaces, draft.appended_from) =
                        (Replaces::Only(stat.version), Some(draft.size));
                    (draft.is_new, draft.is_dirty) = (false, false);
                    return self.nodes.set_stat(id, stat);
                }
                Ok(_) => return Err(Errno::IO),
                Err(Errno::STALE | Errno::EXIST) if draft.appended_from.is_some() => {
                    self.rebase(id)?
                }
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::STALE)
    }

    /// Moves what was appended to the end of the record as it is now.
    fn rebase(&mut self, id: u64) -> Result<(), Errno> {
        let (stat, saved) = self.fetch(id)?;
        let mut file = self.scratch()?;
        saved.copy_to(&mut file)?;
        let draft = self.draft(id)?;
        let from = draft.appended_from.unwrap_or(draft.size);
        draft.file.seek(SeekFrom::Start(from)).map_err(errno)?;
        let added =
            io::copy(&mut (&draft.file).take(draft.size - from), &mut file).map_err(errno)?;
        *draft = Draft::new(file, stat.size + added, Replaces::Only(stat.version), Some(stat.size));
        Ok(())
    }

    pub fn resize(&mut self, id: u64, size: u64) -> Result<(), Errno> {
        if size > MAX_SIZE {
            let draft = self.nodes.get(id)?.open.draft.as_mut();
            return Err(draft.map_or(Errno::FBIG, |draft| draft.fail(Errno::FBIG)));
        }
        if size == 0 && !self.nodes.get(id)?.open.has_draft() {
            let draft = Draft::new(self.scratch()?, 0, Replaces::Anything, None);
            self.nodes.get(id)?.open.draft = Some(draft);
        }
        let draft = self.draft(id)?;
        draft.file.set_len(size).map_err(|it| draft.fail(errno(it)))?;
        draft.failure.take_if(|_| size == 0);
        // A new one may have been opened with O_EXCL.
        draft.was_emptied |= size == 0 && !draft.is_new;
        (draft.size, draft.is_dirty, draft.appended_from) = (size, true, None);
        Ok(())
    }

    /// A file's draft, which begins as a copy of what is saved.
    fn draft(&mut self, id: u64) -> Result<&mut Draft, Errno> {
        if !self.nodes.get(id)?.open.has_draft() {
            if self.nodes.get(id)?.open.saved.is_none() {
                self.load(id, false)?;
            }
            let mut file = self.scratch()?;
            let Node { stat: Stat { size, version, .. }, open, .. } = self.nodes.get(id)?;
            open.saved.iter().try_for_each(|saved| saved.copy_to(&mut file))?;
            let copy = Draft::new(file, *size, Replaces::Only(*version), Some(*size));
            open.draft = Some(Draft { is_dirty: false, ..copy });
        }
        self.nodes.get(id)?.open.draft.as_mut().ok_or(Errno::IO)
    }

    pub fn scratch(&mut self) -> Result<File, Errno> {
        self.monitor.exchange(&Ask::Scratch, None)?.1.ok_or(Errno::MFILE)
    }
}

impl Saved {
    fn copy_to(&self, to: &mut File) -> Result<(), Errno> {
        let copied = match self {
            Saved::Bytes(bytes) => to.write_all(bytes),
            Saved::File(file) => {
                let mut file = file;
                file.rewind().and_then(|()| io::copy(&mut file, to)).map(drop)
            }
        };
        copied.map_err(errno)
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
