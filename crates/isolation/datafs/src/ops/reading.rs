//! Opening, reading and closing files.

use rustix::io::Errno;

use crate::contents::Contents;
use crate::open_file::OpenFile;
use crate::protocol::{Attributes, LockSelector, Replaces, Reply, Request, Stat};
use crate::state::{Access, ServerState, WRITES};
use crate::wire::{FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, is_executable, now};

/// A file of at least this size bypasses the page cache, which saves a copy and the instance's
/// memory.
const BYPASS_FROM: u64 = 32 << 20;

impl ServerState<'_> {
    /// Returns the handle for a file or directory that has been opened with `flags`.
    pub fn open_handle(&mut self, access: Access, flags: i32) -> u64 {
        let handle = self.new_handle(access);
        self.open_handles += 1;
        self.write_only.extend((flags & libc::O_ACCMODE == libc::O_WRONLY).then_some(handle));
        handle
    }

    pub fn new_handle(&mut self, access: Access) -> u64 {
        self.handles = self.handles.wrapping_add(2);
        u64::from(self.generation) << 32
            | u64::from(self.handles)
            | u64::from(access == Access::Write)
    }

    /// Creates and opens a file. Returns its node id and the new handle.
    pub fn create(
        &mut self,
        parent: u64,
        name: &str,
        flags: i32,
        mode: u32,
    ) -> Result<(u64, u64), Errno> {
        let attributes =
            Attributes { is_executable: is_executable(mode).then_some(true), modified: None };
        let path = self.nodes.path_in(parent, name)?;
        let allowed = if self.may_create.take().as_ref() == Some(&path) {
            Reply::Done
        } else {
            self.monitor.request(&Request::MayWrite { path: path.clone(), audit_refusal: true })?
        };
        let mut draft = self.new_draft(None, 0)?;
        draft.is_write_only = matches!(allowed, Reply::WriteOnly);
        draft.is_rewrite = flags & libc::O_TRUNC != 0;
        // An exclusive create is saved at once, because only the store can decide which instance
        // was first.
        if flags & libc::O_EXCL != 0 {
            draft.base =
                self.monitor.save(&path, Replaces::Nothing, attributes, &draft.contents)?;
        }
        draft.is_dirty = draft.base.is_none();
        let attributes = if draft.is_dirty { attributes } else { Attributes::default() };
        let stat =
            draft.base.unwrap_or(Stat { writable: true, modified: now(), ..Stat::default() });
        if let Some(stale) = self.nodes.child(parent, name) {
            self.nodes.detach(stale);
        }
        let id = self.nodes.record_lookup(parent, name, stat)?;
        self.nodes.get(id)?.open = OpenFile {
            handles: 1,
            writers: 1,
            draft: Some(draft),
            attributes,
            ..OpenFile::default()
        };
        Ok((id, self.open_handle(Access::Write, flags)))
    }

    /// Opens a file. Returns the new handle, and the `FOPEN_*` flags for the kernel.
    pub fn open(&mut self, id: u64, flags: i32) -> Result<(u64, u32), Errno> {
        let truncates = flags & libc::O_TRUNC != 0;
        let writes = flags & libc::O_ACCMODE != libc::O_RDONLY || truncates;
        if writes {
            self.monitor
                .request(&Request::MayWrite { path: self.nodes.path(id)?, audit_refusal: true })?;
        }
        let node = self.nodes.get(id)?;
        let (open, looked_up) = (&node.open, node.stat);
        let is_only_reader = !writes && !open.is_used() && !node.is_inherited();
        if truncates {
            self.resize(id, 0)?;
        } else if !open.follows_changes() {
            self.load(id)?;
        } else if !open.has_unsaved() && !open.is_locked {
            // Fetch the record even so, because each `open` counts as a read and is audit-logged.
            match self.fetch(id) {
                Ok(_) => {}
                Err(Errno::ACCESS) if writes => {}
                Err(errno) => return Err(errno),
            }
        }
        let node = self.nodes.get(id)?;
        node.open.handles += 1;
        node.open.writers += usize::from(writes);
        let caching = match node.open.contents() {
            _ if self.may_bypass && node.open.writers == 0 && node.stat.size >= BYPASS_FROM => {
                FOPEN_DIRECT_IO
            }
            // This saves the request for the first read.
            Some(Contents::Bytes(bytes))
                if is_only_reader && node.stat == looked_up && self.device.store(id, bytes) =>
            {
                FOPEN_KEEP_CACHE
            }
            _ => 0,
        };
        if node.stat != looked_up {
            self.device.forget_attributes(id);
        }
        Ok((self.open_handle(if writes { Access::Write } else { Access::Read }, flags), caching))
    }

    pub fn read(
        &mut self,
        unique: u64,
        id: u64,
        handle: u64,
        offset: u64,
        wanted: u32,
    ) -> Result<(), Errno> {
        self.check_handle_survived(handle)?;
        // A file without loaded contents was opened under an earlier file server.
        if self.nodes.get(id)?.open.contents().is_none() {
            self.load_for_inherited_handle(id)?;
        }
        let node = self.nodes.get(id)?;
        let size = node.visible_stat().size;
        let length = size.saturating_sub(offset).min(wanted.into()) as usize;
        let offset = offset.min(size);
        match node.open.contents().ok_or(Errno::IO)? {
            Contents::File(file) => self.device.reply_from(unique, file, offset, length),
            Contents::Bytes(bytes) => {
                self.device.reply(
                    unique,
                    bytes.get(offset as usize..offset as usize + length).ok_or(Errno::IO),
                );
            }
        }
        Ok(())
    }

    pub fn release(&mut self, id: u64, handle: u64) -> Result<(), Errno> {
        if self.is_own(handle) {
            let open = &mut self.nodes.get(id)?.open;
            open.handles -= 1;
            open.writers -= (handle & WRITES) as usize;
        }
        // The file may have been written through a memory mapping after its last `close`.
        let saved = if self.nodes.get(id)?.open.writers == 0 { self.save(id) } else { Ok(()) };
        let unlocked = self.unlock(id, LockSelector::OfHandle(handle));
        saved.and(unlocked).and(self.release_unused(id))
    }

    /// Brings an open file that has no unsaved changes up to date, for all its handles.
    pub fn refresh(&mut self, id: u64) -> Result<(), Errno> {
        if self.nodes.get(id)?.open.is_removed {
            return Ok(());
        }
        match self.monitor.request(&Request::Lookup(self.nodes.last_path(id)?)) {
            Ok(Reply::Found(stat)) if !stat.is_directory => {
                self.apply_remote_change(id, stat).map(drop)
            }
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Like [`ServerState::refresh`], after a lookup that has found `stat`. Returns false if
    /// nothing has changed.
    pub fn apply_remote_change(&mut self, id: u64, stat: Stat) -> Result<bool, Errno> {
        let old = self.nodes.get(id)?.stat;
        if old.version == stat.version {
            return Ok(false);
        }
        let (mut stat, saved) = self.fetch(id)?;
        // The writer may have put the old time back, and the kernel would then keep its cached pages.
        stat.modified = stat.modified.wrapping_add(i64::from(stat.modified == old.modified));
        let open = &mut self.nodes.get(id)?.open;
        open.saved = Some(saved);
        open.draft = None;
        self.device.forget_attributes(id);
        self.nodes.set_stat(id, stat).map(|()| true)
    }

    /// Loads the record's contents. If the record has changed while the file is open, this fails
    /// with `ESTALE`, so that the kernel looks the name up again and gets a new node.
    pub fn load(&mut self, id: u64) -> Result<(), Errno> {
        self.load_unless_stale(id, OpenFile::is_used)
    }

    /// Like [`ServerState::load`], for a handle from an earlier file server. This server has not
    /// counted that handle, but the file is in use all the same.
    fn load_for_inherited_handle(&mut self, id: u64) -> Result<(), Errno> {
        self.load_unless_stale(id, |_| true)
    }

    fn load_unless_stale(
        &mut self,
        id: u64,
        is_in_use: fn(&OpenFile) -> bool,
    ) -> Result<(), Errno> {
        let (stat, saved) = self.fetch(id)?;
        let node = self.nodes.get(id)?;
        if node.stat.version != stat.version && is_in_use(&node.open) {
            return Err(Errno::STALE);
        }
        node.open.saved = Some(saved);
        self.nodes.set_stat(id, stat)
    }

    pub fn fetch(&mut self, id: u64) -> Result<(Stat, Contents), Errno> {
        match self.monitor.exchange(&Request::Open(self.nodes.last_path(id)?), None)? {
            (Reply::Contents(stat, Some(bytes)), _) => Ok((stat, Contents::Bytes(bytes.into()))),
            (Reply::Contents(stat, None), file) => {
                Ok((stat, Contents::File(file.ok_or(Errno::MFILE)?)))
            }
            _ => Err(Errno::IO),
        }
    }

    /// Frees the contents that no handle needs. Remaining readers keep a saved draft, because it
    /// equals the record.
    pub fn release_unused(&mut self, id: u64) -> Result<(), Errno> {
        let open = &mut self.nodes.get(id)?.open;
        let ended = open.draft.take_if(|_| open.writers == 0);
        if ended.is_some() {
            open.attributes = Attributes::default();
        }
        let never_saved = ended.as_ref().is_some_and(|draft| draft.base.is_none());
        match ended {
            Some(draft) if draft.is_dirty => self.device.forget_attributes(id),
            Some(draft) if open.handles > 0 => open.saved = Some(draft.into_contents()),
            _ => {}
        }
        if open.handles == 0 {
            open.saved = None;
        }
        open.was_ever_locked &= open.handles > 0;
        if never_saved {
            self.nodes.detach(id);
        }
        self.release_space();
        Ok(())
    }

    pub fn is_own(&self, handle: u64) -> bool {
        handle >> 32 == self.generation.into()
    }

    /// Fails for a write handle from an earlier file server. Its unsaved writes were lost with that
    /// server, and the writer must find out.
    pub fn check_handle_survived(&self, handle: u64) -> Result<(), Errno> {
        if handle & WRITES == 0 || self.is_own(handle) { Ok(()) } else { Err(Errno::IO) }
    }
}
