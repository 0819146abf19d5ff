//! Setting a file's executable bit and modification time.

use rustix::io::Errno;

use crate::protocol::{Attributes, Request, Stat};
use crate::state::ServerState;

impl ServerState<'_> {
    /// The attributes of a directory are accepted but not stored, so that `cp -a` works.
    pub fn set_attributes(&mut self, id: u64, new: Attributes) -> Result<(), Errno> {
        let node = self.nodes.get(id)?;
        let old = node.visible_stat();
        let is_executable = new.is_executable.filter(|new| *new != old.is_executable);
        let attributes = Attributes { is_executable, ..new };
        if old.is_directory || attributes == Attributes::default() {
            return Ok(());
        }
        if node.open.has_unsaved() || node.open.is_removed {
            let waiting = &mut node.open.attributes;
            waiting.is_executable = is_executable.or(waiting.is_executable);
            waiting.modified = new.modified.or(waiting.modified);
            return Ok(());
        }
        self.monitor.request(&Request::SetAttributes { path: self.nodes.path(id)?, attributes })?;
        let is_executable = is_executable.unwrap_or(old.is_executable);
        self.nodes.set_stat(
            id,
            Stat { is_executable, modified: new.modified.unwrap_or(old.modified), ..old },
        )
    }
}
