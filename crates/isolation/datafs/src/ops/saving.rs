//! Saving drafts, and merging them with what others have saved meanwhile.

use rustix::io::Errno;

use crate::draft::Draft;
use crate::protocol::{Attributes, MAX_SIZE, Replaces, Reply, Request, Stat};
use crate::state::{FlushCause, OpenBy, ServerState, WRITES};

/// How many times a save is retried on top of what others have saved meanwhile.
const MAX_MERGES: usize = 100;

impl ServerState<'_> {
    /// Saves a file for `fsync`, and for each `close` of a descriptor.
    pub fn flush(&mut self, id: u64, handle: u64, cause: FlushCause) -> Result<(), Errno> {
        self.check_handle_survived(handle)?;
        if handle & WRITES == 0 {
            return Ok(());
        }
        // A shell that redirects output closes a duplicate of the descriptor before anything is
        // written. Saving then would leave the record empty if the write is later refused, so a
        // file that has only been truncated is saved at its last close.
        let open = &self.nodes.get(id)?.open;
        let is_only_emptied = |draft: &Draft| {
            draft.is_emptied && draft.size() == 0 && draft.base.is_some() && draft.failure.is_none()
        };
        let may_wait = cause == FlushCause::Close
            && open.writers == 1
            && open.draft.as_ref().is_some_and(is_only_emptied);
        if may_wait && self.is_still_open(id, OpenBy::Writers) { Ok(()) } else { self.save(id) }
    }

    /// Asks the monitor whether any process still has the file open. The kernel reports that a
    /// file's last descriptor is gone only after `close` has returned, which is too late to order
    /// anything by.
    pub fn is_still_open(&mut self, id: u64, by: OpenBy) -> bool {
        let for_writing = by == OpenBy::Writers;
        let request = self.nodes.path(id).map(|path| Request::IsOpen { path, for_writing });
        !matches!(
            request.and_then(|request| self.monitor.request(&request)),
            Ok(Reply::IsOpen(false))
        )
    }

    /// Saves a file's draft, if it has anything new and the file has not been removed.
    pub fn save(&mut self, id: u64) -> Result<(), Errno> {
        self.save_database_of(id)?;
        let path = self.nodes.path(id);
        let last_path = self.nodes.last_path(id);
        let open = &self.nodes.get(id)?.open;
        let Some(draft) = open.draft.as_ref().filter(|draft| draft.is_dirty && !open.is_removed)
        else {
            return Ok(());
        };
        draft.check()?;
        // Somebody else may have moved or removed the file. Appends still go to the name that it
        // had.
        let appends = draft.appended_from.is_some();
        let path = if appends { last_path } else { path }?;
        let replaces = match draft.base {
            None if draft.is_write_only && draft.is_rewrite => Replaces::Anything,
            None => Replaces::Nothing,
            Some(base) if appends && !draft.is_emptied => Replaces::Prefix(base.version),
            Some(base) => Replaces::Only(base.version),
        };
        let may_merge = (appends || draft.is_rewrite) && !draft.is_write_only;
        let mut stored = self.monitor.save(&path, replaces, open.attributes, &draft.contents);
        for _ in 0..MAX_MERGES {
            match stored {
                Err(Errno::STALE | Errno::EXIST) if may_merge => stored = self.merge(id, &path),
                _ => break,
            }
        }
        let stat = stored?;
        let node = self.nodes.get(id)?;
        node.open.attributes = Attributes::default();
        if let Some(draft) = &mut node.open.draft {
            draft.base = stat;
            draft.appended_from = Some(draft.size());
            draft.is_dirty = false;
            draft.is_emptied = false;
        }
        stat.map_or(Ok(()), |stat| self.nodes.set_stat(id, stat))
    }

    /// If this is SQLite's write-ahead log, saves its database. The log may be reset or removed
    /// only once a checkpoint is stored, and SQLite does not always ask for that.
    pub fn save_database_of(&mut self, id: u64) -> Result<(), Errno> {
        let node = self.nodes.get(id)?;
        let parent = node.parent;
        let name = node.name.strip_suffix("-wal").map(str::to_owned);
        name.and_then(|name| self.nodes.child(parent, &name)).map_or(Ok(()), |id| self.save(id))
    }

    /// Saves a draft's changes on top of the current record, and makes the result the new draft.
    /// The draft must either have only been appended to, or be a rewrite. Returns `None` if the
    /// record has been removed and there is nothing to write.
    fn merge(&mut self, id: u64, path: &str) -> Result<Option<Stat>, Errno> {
        let current = match self.fetch(id) {
            Err(Errno::NOENT) => None,
            fetched => Some(fetched?),
        };
        let stat = current.as_ref().map(|(stat, _)| *stat);
        let own = self.nodes.get(id)?.open.draft.as_ref().ok_or(Errno::IO)?;
        let appends = own.appended_from.is_some();
        let changed = own.appended_from.unwrap_or(0)..own.size();
        // A truncation or rewrite removes what the record held before, but keeps what others have
        // appended since.
        let others_from = match own.base.zip(stat) {
            _ if appends && !own.is_emptied => Some(0),
            Some((base, now)) if base.version.lineage == now.version.lineage => Some(base.size),
            _ => appends.then_some(0),
        };
        let others = current.as_ref().map(|(_, saved)| saved).zip(others_from);
        let size = stat.map_or(0, |stat| stat.size) + changed.end - changed.start;
        let mut merged = self.new_draft(stat, size)?;
        let open = &mut self.nodes.get(id)?.open;
        let own = open.draft.as_ref().ok_or(Errno::IO)?;
        let add_others = |to: &mut Draft| {
            others.map_or(Ok(()), |(saved, from)| to.extend(saved, from..MAX_SIZE))
        };
        if appends {
            add_others(&mut merged)?;
            merged.extend(&own.contents, changed.clone())?;
        } else {
            merged.extend(&own.contents, changed.clone())?;
            add_others(&mut merged)?;
        }
        let keeps_all = appends && others_from == Some(0);
        let replaces = match stat {
            None => Replaces::Nothing,
            Some(current) if keeps_all => Replaces::Prefix(current.version),
            Some(current) => Replaces::Only(current.version),
        };
        let stored = if keeps_all && changed.is_empty() {
            stat
        } else {
            self.monitor.save(path, replaces, open.attributes, &merged.contents)?
        };
        merged.is_rewrite = own.is_rewrite;
        open.draft = Some(merged);
        self.device.forget_attributes(id);
        Ok(stored)
    }
}
