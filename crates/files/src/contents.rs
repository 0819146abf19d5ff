//! Opening, reading and closing files.

use std::fs::File;
use std::time::SystemTime;

use rustix::io::Errno;

use crate::drafts::Draft;
use crate::nodes::Node;
use crate::protocol::{Ask, Replaces, Reply, Stat};
use crate::server::Server;
use crate::wire::FOPEN_DIRECT_IO;

/// A file of this size is read past the page cache, which saves a copy and the instance's memory.
const BYPASS_FROM: u64 = 32 << 20;
/// In a handle, the server's generation is above a count, whose lowest bit says that it may write.
pub(crate) const WRITES: u64 = 1;

/// What there is of a file while it is open.
#[derive(Default)]
pub(crate) struct Open {
    handles: usize,
    pub writers: usize,
    pub saved: Option<Saved>,
    pub draft: Option<Draft>,
    /// This instance has removed or replaced it, so what is written to it is not meant to be kept.
    pub is_removed: bool,
}

pub(crate) enum Saved {
    Bytes(Vec<u8>),
    File(File),
}

impl Open {
    pub fn is_used(&self) -> bool {
        self.handles > 0 || self.saved.is_some()
    }

    /// While it is, the instance sees its own copy, whatever others save.
    pub fn is_being_written(&self) -> bool {
        self.writers > 0
    }

    pub fn has_draft(&self) -> bool {
        self.draft.is_some()
    }

    pub fn is_new(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| draft.is_new)
    }
}

impl Node {
    /// As the instance sees it, with what it has written.
    pub fn shown(&self) -> Stat {
        Stat {
            size: self.open.draft.as_ref().map_or(self.stat.size, |draft| draft.size),
            ..self.stat
        }
    }
}

impl Server<'_> {
    pub fn new_handle(&mut self, writes: bool) -> u64 {
        self.handles = self.handles.wrapping_add(2);
        u64::from(self.generation) << 32 | u64::from(self.handles) | u64::from(writes)
    }

    /// The new node and its handle.
    pub fn create(&mut self, parent: u64, name: &str, flags: i32) -> Result<(u64, u64), Errno> {
        self.monitor
            .ask(&Ask::MayWrite { path: self.nodes.path_in(parent, name)?, means_to: true })?;
        let replaces = if flags & libc::O_TRUNC == 0 || flags & libc::O_EXCL != 0 {
            Replaces::Nothing
        } else {
            Replaces::Anything
        };
        let appended_from =
            (flags & (libc::O_APPEND | libc::O_EXCL) == libc::O_APPEND).then_some(0);
        let draft =
            Draft { is_new: true, ..Draft::new(self.scratch()?, 0, replaces, appended_from) };
        let modified = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        self.nodes.child(parent, name).into_iter().for_each(|stale| self.nodes.detach(stale));
        let id =
            self.nodes.found(parent, name, Stat { writable: true, modified, ..Stat::default() })?;
        self.nodes.get(id)?.open =
            Open { handles: 1, writers: 1, draft: Some(draft), ..Open::default() };
        Ok((id, self.new_handle(true)))
    }

    /// The handle, and flags for the kernel.
    pub fn open(&mut self, id: u64, flags: i32) -> Result<(u64, u32), Errno> {
        let truncates = flags & libc::O_TRUNC != 0;
        let writes = flags & libc::O_ACCMODE != libc::O_RDONLY || truncates;
        if writes {
            self.monitor.ask(&Ask::MayWrite { path: self.nodes.path(id)?, means_to: true })?;
        }
        if truncates {
            self.resize(id, 0)?;
        } else if !self.nodes.get(id)?.open.is_being_written() {
            self.load(id, false)?;
        }
        let node = self.nodes.get(id)?;
        node.open.handles += 1;
        node.open.writers += usize::from(writes);
        let bypass = self.may_bypass && node.open.writers == 0 && node.stat.size >= BYPASS_FROM;
        Ok((self.new_handle(writes), if bypass { FOPEN_DIRECT_IO } else { 0 }))
    }

    pub fn read(
        &mut self,
        unique: u64,
        id: u64,
        handle: u64,
        offset: u64,
        wanted: u32,
    ) -> Result<(), Errno> {
        self.check_survived(handle)?;
        let open = &self.nodes.get(id)?.open;
        // It was opened under an earlier server.
        if open.saved.is_none() && open.draft.is_none() {
            self.load(id, true)?;
        }
        let node = self.nodes.get(id)?;
        let size = node.shown().size;
        let (offset, length) =
            (offset.min(size), size.saturating_sub(offset).min(wanted.into()) as usize);
        match (&node.open.draft, &node.open.saved) {
            (Some(Draft { file, .. }), _) | (None, Some(Saved::File(file))) => {
                self.device.reply_from(unique, file, offset, length)
            }
            (None, Some(Saved::Bytes(bytes))) => {
                self.device.reply(
                    unique,
                    bytes.get(offset as usize..offset as usize + length).ok_or(Errno::IO),
                );
            }
            (None, None) => return Err(Errno::IO),
        }
        Ok(())
    }

    pub fn release(&mut self, id: u64, handle: u64) -> Result<(), Errno> {
        if self.is_own(handle) {
            let open = &mut self.nodes.get(id)?.open;
            open.handles -= 1;
            open.writers -= (handle & WRITES) as usize;
        }
        // A mapping may have been written to after the last close.
        let saved = if self.nodes.get(id)?.open.writers == 0 { self.save(id) } else { Ok(()) };
        saved.and(self.tidy(id))
    }

    /// Reads the record. If it has changed under somebody who has it open, `ESTALE` has the kernel
    /// look it up again, and find a new node.
    pub fn load(&mut self, id: u64, is_open: bool) -> Result<(), Errno> {
        let (stat, saved) = self.fetch(id)?;
        let node = self.nodes.get(id)?;
        if node.stat.version != stat.version && (is_open || node.open.is_used()) {
            return Err(Errno::STALE);
        }
        node.open.saved = Some(saved);
        self.nodes.set_stat(id, stat)
    }

    pub fn fetch(&mut self, id: u64) -> Result<(Stat, Saved), Errno> {
        match self.monitor.exchange(&Ask::Open(self.nodes.path(id)?), None)? {
            (Reply::Contents(stat, Some(bytes)), _) => Ok((stat, Saved::Bytes(bytes))),
            (Reply::Contents(stat, None), file) => {
                Ok((stat, Saved::File(file.ok_or(Errno::MFILE)?)))
            }
            _ => Err(Errno::IO),
        }
    }

    /// Lets go of what no handle needs. Readers keep a draft that was saved, as it is the record.
    pub fn tidy(&mut self, id: u64) -> Result<(), Errno> {
        let open = &mut self.nodes.get(id)?.open;
        let ended = open.draft.take_if(|_| open.writers == 0);
        let never_saved = ended.as_ref().is_some_and(|draft| draft.is_new);
        if let Some(draft) = ended.filter(|draft| !draft.is_dirty) {
            open.saved = Some(Saved::File(draft.file));
        }
        open.saved.take_if(|_| open.handles == 0);
        if never_saved {
            self.nodes.detach(id);
        }
        Ok(())
    }

    fn is_own(&self, handle: u64) -> bool {
        handle >> 32 == self.generation.into()
    }

    /// What was written and not saved has died with an earlier server, and its writer must know.
    pub fn check_survived(&self, handle: u64) -> Result<(), Errno> {
        if handle & WRITES == 0 || self.is_own(handle) { Ok(()) } else { Err(Errno::IO) }
    }
}
