//! Writing files. Writes collect in a draft, which is saved as one whole record.

use rustix::io::Errno;

use crate::contents::Contents;
use crate::draft::{Draft, DraftSpace, OVERHEAD, errno};
use crate::protocol::{MAX_SHORT, MAX_SIZE, Reply, Request, Stat};
use crate::sqlite;
use crate::state::ServerState;

/// The disk space that an instance's drafts may use without a reservation.
const UNRESERVED: u64 = 128 << 10;

impl ServerState<'_> {
    /// Creates an empty draft that has no changes, with space reserved for `size` bytes.
    pub fn new_draft(&mut self, base: Option<Stat>, size: u64) -> Result<Draft, Errno> {
        self.reserve(size + OVERHEAD)?;
        let contents =
            if size > MAX_SHORT { self.new_file()? } else { Contents::Bytes(Vec::new()) };
        self.space.used.set(self.space.used.get() + OVERHEAD);
        Ok(Draft {
            contents,
            size: 0,
            base,
            is_dirty: false,
            is_emptied: false,
            is_rewrite: false,
            is_write_only: false,
            appended_from: Some(size),
            failure: None,
            space: self.space.used.clone(),
        })
    }

    pub fn write(
        &mut self,
        id: u64,
        handle: u64,
        offset: u64,
        bytes: &[u8],
        appends: bool,
    ) -> Result<(), Errno> {
        self.check_handle_survived(handle)?;
        if !appends && self.nodes.get(id)?.open.is_outdated(handle) {
            return Err(Errno::STALE);
        }
        self.check_write_rule(id)?;
        self.nodes.get(id)?.open.attributes.modified = None;
        let draft = self.draft(id)?;
        draft.check()?;
        // An append ignores the kernel's offset, which does not reflect what others have appended.
        let offset = if appends { draft.size } else { offset };
        if !appends {
            draft.appended_from = None;
        }
        let end = offset.saturating_add(bytes.len() as u64);
        let capacity = if end > MAX_SIZE { Err(Errno::FBIG) } else { self.make_room(id, end) };
        let draft = self.draft(id)?;
        let written = capacity.and_then(|()| draft.contents.write_at(bytes, offset).map_err(errno));
        written.map_err(|errno| draft.fail(errno))?;
        draft.set_size(draft.size.max(end));
        draft.is_dirty = true;
        if sqlite::ends_commit(self.nodes.get(id)?, end) { self.save(id) } else { Ok(()) }
    }

    /// Changes a file's size. `by_name` is set for `truncate` as opposed to `ftruncate`: no `close`
    /// will follow, so the file is saved at once.
    pub fn truncate(&mut self, id: u64, size: u64, by_name: bool) -> Result<(), Errno> {
        self.check_write_rule(id)?;
        let result = self.resize(id, size);
        if self.nodes.get(id)?.open.writers > 0 && !by_name {
            return result;
        }
        result.and_then(|()| self.save(id)).and(self.release_unused(id))
    }

    /// Changes the size of a file's draft. If the size is refused, nothing changes.
    pub fn resize(&mut self, id: u64, size: u64) -> Result<(), Errno> {
        self.nodes.get(id)?.open.attributes.modified = None;
        if size > MAX_SIZE {
            return Err(Errno::FBIG);
        } else if size == 0 {
            return self.empty(id);
        }
        self.make_room(id, size)?;
        let draft = self.draft(id)?;
        draft.contents.set_len(size).map_err(errno)?;
        draft.set_size(size);
        draft.is_dirty = true;
        draft.appended_from = None;
        Ok(())
    }

    /// Gives back reserved space that the drafts no longer need.
    pub fn release_space(&mut self) {
        let DraftSpace { used, reserved } = &mut self.space;
        if *reserved > 2 * used.get() && self.monitor.request(&Request::Reserve(used.get())).is_ok()
        {
            *reserved = used.get();
        }
    }

    /// Truncates a file to zero. That removes what the record holds at this moment, but nothing
    /// that others write later.
    fn empty(&mut self, id: u64) -> Result<(), Errno> {
        let node = self.nodes.get(id)?;
        let is_write_only = node.open.draft.as_ref().is_some_and(|draft| draft.is_write_only);
        // A file without writers has just been looked up, so its attributes are current.
        let base = if node.open.writers == 0 || node.open.is_removed {
            Some(node.stat)
        } else {
            match self.monitor.request(&Request::Lookup(self.nodes.last_path(id)?)) {
                Ok(Reply::Found(stat)) => Some(stat),
                Ok(_) | Err(Errno::NOENT) => None,
                Err(errno) => return Err(errno),
            }
        };
        let mut draft = self.new_draft(base, 0)?;
        draft.is_dirty = true;
        draft.is_emptied = true;
        draft.is_rewrite = true;
        draft.is_write_only = is_write_only;
        let open = &mut self.nodes.get(id)?.open;
        open.draft = Some(draft);
        open.outdated_up_to = 0;
        Ok(())
    }

    /// Checks the write rule again at the first change after a save, because the instance's label
    /// may have risen since the file was opened. Refusing only the save would be too late: a
    /// program may never learn of a save that fails when a lock is released.
    fn check_write_rule(&mut self, id: u64) -> Result<(), Errno> {
        let open = &self.nodes.get(id)?.open;
        if !open.has_unsaved() && !open.is_removed {
            self.monitor.request(&Request::MayWrite {
                path: self.nodes.last_path(id)?,
                audit_refusal: true,
            })?;
        }
        Ok(())
    }

    /// Lets a file's draft grow to `size`, and moves it from memory to a file if that is too long.
    fn make_room(&mut self, id: u64, size: u64) -> Result<(), Errno> {
        let growth = size.saturating_sub(self.draft(id)?.size);
        self.reserve(growth)?;
        if size > MAX_SHORT && matches!(self.draft(id)?.contents, Contents::Bytes(_)) {
            let mut file = self.new_file()?;
            let draft = self.draft(id)?;
            file.append(0, &draft.contents, 0..draft.size).map_err(errno)?;
            draft.contents = file;
        }
        Ok(())
    }

    fn new_file(&mut self) -> Result<Contents, Errno> {
        self.monitor
            .exchange(&Request::NewDraftFile, None)?
            .1
            .map(Contents::File)
            .ok_or(Errno::MFILE)
    }

    fn reserve(&mut self, more: u64) -> Result<(), Errno> {
        let needed = self.space.used.get() + more;
        if needed > self.space.reserved.max(UNRESERVED) {
            let wanted = needed + needed / 8;
            self.monitor.request(&Request::Reserve(wanted))?;
            self.space.reserved = wanted;
        }
        Ok(())
    }

    /// Returns a file's draft. If there is none yet, it starts as a copy of the saved contents.
    fn draft(&mut self, id: u64) -> Result<&mut Draft, Errno> {
        if self.nodes.get(id)?.open.draft.is_none() {
            if self.nodes.get(id)?.open.saved.is_none() {
                self.load(id)?;
            }
            let stat = self.nodes.get(id)?.stat;
            let mut draft = self.new_draft(Some(stat), stat.size)?;
            let open = &mut self.nodes.get(id)?.open;
            if let Some(saved) = &open.saved {
                draft.extend(saved, 0..MAX_SIZE)?;
            }
            open.draft = Some(draft);
        }
        self.nodes.get(id)?.open.draft.as_mut().ok_or(Errno::IO)
    }
}
