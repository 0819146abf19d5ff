//! Looking up, listing, creating, renaming and removing directory entries.

use rustix::io::Errno;

use crate::protocol::{LockSelector, Reply, Request, Stat};
use crate::state::{Access, ServerState};
use crate::wire::Writer;

/// How many entries the listings of all open directories may hold together.
const MAX_LISTED: usize = 4_000_000;

impl ServerState<'_> {
    /// Returns the node, and whether the kernel may cache its entry.
    pub fn look_up(&mut self, parent: u64, name: &str) -> Result<(u64, bool), Errno> {
        let known = self.nodes.child(parent, name);
        let own = known.map(|id| self.nodes.get(id)).transpose()?;
        // The instance sees its own copy while it has unsaved changes or a lock.
        if let Some(node) = own.filter(|node| node.open.has_unsaved() || node.open.is_locked) {
            let stat = node.stat;
            return Ok((self.nodes.record_lookup(parent, name, stat)?, false));
        }
        let path = self.nodes.path_in(parent, name)?;
        let reply = match self.monitor.request(&Request::Lookup(path.clone())) {
            Ok(Reply::Fixed(stat)) => {
                return Ok((self.nodes.record_lookup(parent, name, stat)?, true));
            }
            Ok(Reply::Missing) => {
                self.may_create = Some(path);
                Err(Errno::NOENT)
            }
            reply => reply,
        };
        let stat = match (reply, known) {
            (Ok(Reply::Found(stat)), Some(id))
                if !stat.is_directory && self.nodes.get(id)?.open.follows_changes() =>
            {
                if self.apply_remote_change(id, stat)? && !self.nodes.get(id)?.open.was_ever_locked
                {
                    self.nodes.get(id)?.open.outdated_up_to = self.new_handle(Access::Write);
                }
                self.nodes.get(id)?.stat
            }
            (Ok(Reply::Found(stat)), _) => stat,
            (Ok(_), _) => self.nodes.get(known.ok_or(Errno::NOENT)?)?.stat,
            (Err(Errno::NOENT), Some(id)) => {
                self.nodes.detach(id);
                return Err(Errno::NOENT);
            }
            (Err(errno), _) => return Err(errno),
        };
        Ok((self.nodes.record_lookup(parent, name, stat)?, false))
    }

    pub fn access(&mut self, id: u64, mode: u32) -> Result<(), Errno> {
        let stat = self.nodes.get(id)?.visible_stat();
        if mode.cast_signed() & libc::X_OK != 0 && !stat.is_directory && !stat.is_executable {
            return Err(Errno::ACCESS);
        }
        if mode.cast_signed() & libc::W_OK != 0 {
            self.monitor
                .request(&Request::MayWrite { path: self.nodes.path(id)?, audit_refusal: false })?;
        }
        Ok(())
    }

    pub fn read_directory(
        &mut self,
        id: u64,
        handle: u64,
        offset: u64,
        capacity: usize,
    ) -> Result<Writer, Errno> {
        if offset == 0 || !self.listings.contains_key(&handle) {
            let listing = self.list(id)?;
            self.listings.insert(handle, listing);
        }
        let mut reply = Writer::default();
        for (index, (name, is_directory)) in
            self.listings[&handle].iter().enumerate().skip(offset as usize)
        {
            let entry = Writer::dirent(name, *is_directory, index as u64 + 1);
            if reply.0.len() + entry.0.len() > capacity {
                break;
            }
            reply = reply.bytes(&entry.0);
        }
        Ok(reply)
    }

    pub fn make_directory(&mut self, parent: u64, name: &str) -> Result<u64, Errno> {
        self.monitor.request(&Request::MakeDirectory(self.nodes.path_in(parent, name)?))?;
        self.nodes.record_lookup(
            parent,
            name,
            Stat { is_directory: true, writable: true, ..Stat::default() },
        )
    }

    pub fn remove(&mut self, parent: u64, name: &str, is_directory: bool) -> Result<(), Errno> {
        let path = self.nodes.path_in(parent, name)?;
        let id = self.nodes.child(parent, name).ok_or(Errno::NOENT)?;
        if is_directory && !self.nodes.unsaved(id).is_empty() {
            return Err(Errno::NOTEMPTY);
        }
        self.save_database_of(id)?;
        if !self.nodes.get(id)?.open.is_new() {
            self.monitor.request(&if is_directory {
                Request::RemoveDirectory(path)
            } else {
                Request::Remove(path)
            })?;
        }
        self.note_removed(id)?;
        self.nodes.detach(id);
        Ok(())
    }

    /// Marks a file as removed, and releases its locks, because a lock belongs to a name.
    fn note_removed(&mut self, id: u64) -> Result<(), Errno> {
        self.nodes.get(id)?.open.is_removed = true;
        self.unlock(id, LockSelector::All)
    }

    pub fn rename(
        &mut self,
        (parent, name): (u64, &str),
        (new_parent, new_name): (u64, &str),
        flags: u32,
    ) -> Result<(), Errno> {
        if flags & !libc::RENAME_NOREPLACE != 0 {
            return Err(Errno::INVAL);
        }
        let from = self.nodes.path_in(parent, name)?;
        let to = self.nodes.path_in(new_parent, new_name)?;
        let id = self.nodes.child(parent, name).ok_or(Errno::NOENT)?;
        self.save(id)?;
        self.monitor.request(&Request::Rename { from, to, replace: flags == 0 })?;
        if let Some(replaced) = self.nodes.child(new_parent, new_name).filter(|other| *other != id)
        {
            self.note_removed(replaced)?;
        }
        self.nodes.attach(id, new_parent, new_name)
    }

    fn list(&mut self, id: u64) -> Result<Vec<(String, bool)>, Errno> {
        let path = self.nodes.path(id)?;
        let mut after = None;
        let mut listing = vec![(".".to_owned(), true), ("..".to_owned(), true)];
        let others: usize = self.listings.values().map(Vec::len).sum();
        loop {
            let Reply::Names(names, next) =
                self.monitor.request(&Request::List { path: path.clone(), after })?
            else {
                return Err(Errno::IO);
            };
            listing.extend(names);
            match next {
                None => break,
                Some(_) if others + listing.len() > MAX_LISTED => return Err(Errno::NOMEM),
                Some(_) => after = next,
            }
        }
        let mut unsaved = self.nodes.unsaved(id);
        unsaved.retain(|(name, _)| !listing.iter().any(|(listed, _)| listed == name));
        listing.extend(unsaved.into_iter().map(|(name, _)| (name, false)));
        Ok(listing)
    }
}
