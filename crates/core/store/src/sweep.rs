//! Removes the bodies that no record names any more, and a backup's working copies.

use std::fs::{self, File};
use std::io;

use crate::error::Error;
use crate::layout::COPIES;
use crate::os::ignore_not_found;
use crate::pieces;
use crate::sql::Connection;
use crate::store::Store;

impl Store {
    /// Removes the bodies and copies that a crash or a backup has left behind. Waits for a running
    /// backup.
    pub fn sweep(&self) -> Result<(), Error> {
        let directory = File::open(&self.bodies)?;
        directory.lock_shared()?;
        self.remove_copies()?;
        if self.db.is_shared() {
            self.db.read(pieces::sweep)?;
        }
        for entry in fs::read_dir(&self.bodies)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let named =
                |db: &Connection| db.exists("SELECT 1 FROM records WHERE file = ?", &[&name]);
            if self.db.read(named)? {
                continue;
            }
            // A transaction may have taken the file just before this gets the lock. Asking again as
            // a writer waits for that transaction, and makes the removal of the file's row durable.
            let unlocked = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok());
            if unlocked.is_some() && !self.change(|change| named(change.db))? {
                ignore_not_found(fs::remove_file(entry.path()))?;
            }
        }
        Ok(directory.sync_all()?)
    }

    /// Removes bodies that no row names. Any that cannot be removed now are left for the next
    /// sweep.
    pub(crate) fn remove_bodies(&self, names: Vec<String>) {
        let directory = &self.bodies;
        if names.is_empty() {
            return;
        }
        if self.db.is_shared() {
            let _ = self.db.read(|db| pieces::remove(db, &names));
        } else if let Ok(lock) = File::open(directory)
            && lock.try_lock_shared().is_ok()
        {
            for name in &names {
                let _ = fs::remove_file(directory.join(name));
            }
        }
    }

    /// Removes the working copies of the databases. The caller must hold a lock on the directory of
    /// bodies, which shows that no other backup is using them.
    pub(crate) fn remove_copies(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_dir_all(self.state.join(COPIES))).map(drop)
    }
}
