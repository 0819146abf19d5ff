//! Writes backups.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use tar::{Builder, EntryType};

use super::archive::{CHECKSUM_ENTRY, FORMAT, FORMAT_ENTRY, HashingWriter, header};
use super::{homes, transfer};
use crate::error::Error;
use crate::layout::{
    BODIES, COPIES, LOG_FILE, LOG_KEY_FILE, MAIN_FILE, REPLACED_PREFIX, UNPACKED_PREFIX,
};
use crate::os::create_private_directory;
use crate::pieces;
use crate::sql::Connection;
use crate::store::Store;

impl Store {
    /// Writes a backup while the store stays in use, and returns what it had to leave out of homes.
    ///
    /// `spare` is a directory for working copies of the databases, in case the state's disk is too
    /// full.
    pub(crate) fn write_backup(&self, to: impl Write, spare: &Path) -> Result<Vec<String>, Error> {
        let mut archive = Builder::new(HashingWriter::new(BufWriter::with_capacity(1 << 20, to)));
        add(&mut archive, FORMAT_ENTRY, FORMAT.len() as u64, FORMAT.as_bytes())?;
        // The order matters: a home is copied before its label, and a change before its audit
        // entry, so that the later copy covers the earlier one.
        let mut left_out = homes::add(&mut archive, self.homes_root())?;
        let own = self.node_name();
        let nodes =
            self.homes()?.into_iter().filter_map(|home| home.node).filter(|node| Some(node) != own);
        left_out.extend(
            BTreeSet::from_iter(nodes).iter().map(|node| format!("the homes on node {node}")),
        );
        self.add_databases(&mut archive, spare)?;
        self.sweep()?;
        let sum = archive.get_ref().checksum();
        add(&mut archive, CHECKSUM_ENTRY, sum.len() as u64, sum.as_bytes())?;
        archive.into_inner()?.flush()?;
        Ok(left_out)
    }

    /// Lists the directories, and schemas in PostgreSQL, in which a restore has left another store.
    pub fn other_stores(&self) -> Result<Vec<String>, Error> {
        let is_other = |name: &str| {
            [UNPACKED_PREFIX, REPLACED_PREFIX].iter().any(|prefix| name.starts_with(prefix))
        };
        let mut others = Vec::new();
        for directory in BTreeSet::from([&*self.state, self.homes_root()]) {
            let entries = std::fs::read_dir(directory)?.flatten();
            let found = entries.filter(|entry| is_other(&entry.file_name().to_string_lossy()));
            others.extend(found.map(|entry| entry.path().display().to_string()));
        }
        if self.db.is_shared() {
            let sql = "SELECT 'the schema ' || nspname FROM pg_namespace \
                WHERE nspname LIKE 'ppce_replaced_%'";
            others.extend(self.db.read(|db| db.all(sql, &[], |row| row.get(0)))?);
        }
        Ok(others)
    }

    fn add_databases(&self, archive: &mut Builder<impl Write>, spare: &Path) -> Result<(), Error> {
        // The lock keeps bodies from being removed while the backup reads them.
        let bodies_lock = File::open(&self.bodies)?;
        bodies_lock.lock()?;
        self.remove_copies()?;
        let files = [MAIN_FILE, LOG_FILE]
            .into_iter()
            .flat_map(|file| [file.to_owned(), format!("{file}-wal")]);
        let needed: u64 = files
            .flat_map(|file| self.state.join(file).metadata())
            .map(|metadata| metadata.len())
            .sum();
        let elsewhere = (needed >= self.disk()?.free_for_users())
            .then(|| tempfile::Builder::new().prefix("ppce-backup.partial-").tempdir_in(spare))
            .transpose()?;
        let copies =
            elsewhere.as_ref().map_or(&*self.state, |temporary| temporary.path()).join(COPIES);
        create_private_directory(&copies)?;
        let result = self.copy_databases(archive, &copies).and_then(|()| {
            let key = self.log.key_text.as_bytes();
            add(archive, LOG_KEY_FILE, key.len() as u64, key)?;
            add_file(archive, LOG_FILE, File::open(copies.join(LOG_FILE))?)?;
            add_file(archive, MAIN_FILE, File::open(copies.join(MAIN_FILE))?)
        });
        self.remove_copies()?;
        result
    }

    /// Copies both databases to files in `copies`, and archives the long bodies that the main one
    /// names.
    fn copy_databases(
        &self,
        archive: &mut Builder<impl Write>,
        copies: &Path,
    ) -> Result<(), Error> {
        let main = copies.join(MAIN_FILE);
        let log = copies.join(LOG_FILE);
        let path = |name: &str| format!("{}/{name}", BODIES);
        let long = "SELECT file, size FROM records WHERE file IS NOT NULL";
        if self.db.is_shared() {
            self.db.snapshot(|db| {
                transfer::to_file(db, main, self.db.schema)?.read(|copy| {
                    copy.each(long, &[], |row| {
                        let name = row.get::<String>(0)?;
                        let size = row.get::<i64>(1)?.cast_unsigned();
                        add_file(archive, &path(&name), pieces::fetch(db, &name, size, copies)?)
                    })
                })
            })?;
            return self
                .log
                .db
                .snapshot(|db| transfer::to_file(db, log, self.log.db.schema).map(drop));
        }
        self.db.copy_to(&main)?;
        // The copy's unlogged entries must be in the log's copy. A restore would otherwise append them, and
        // so make that log differ from this one.
        self.sync()?;
        self.log.db.copy_to(&log)?;
        let main = Connection::Sqlite(rusqlite::Connection::open(main)?);
        crate::unlogged::take(&main)?;
        main.each(long, &[], |row| {
            let name = path(&row.get::<String>(0)?);
            add_file(archive, &name, File::open(self.state.join(&name))?)
        })
    }
}

fn add_file(archive: &mut Builder<impl Write>, name: &str, file: File) -> Result<(), Error> {
    Ok(add(archive, name, file.metadata()?.len(), file)?)
}

fn add(
    archive: &mut Builder<impl Write>,
    name: &str,
    size: u64,
    bytes: impl Read,
) -> io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, size, 0o600, clock::now()), name, bytes)
}

#[cfg(test)]
mod tests {
    use audit::{Entry, Event};

    use super::*;
    use crate::Durability;

    #[test]
    fn a_deferred_entry_is_in_the_copy_of_the_log_and_nowhere_else() {
        let [state, copies] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let store = Store::open(state.path()).unwrap();
        let logged = store.change_with(Durability::Deferred, |change| {
            change.log([Entry::new(Event::Write, "put")]);
            Ok::<_, Error>(())
        });
        logged.unwrap();
        store.copy_databases(&mut Builder::new(Vec::new()), copies.path()).unwrap();
        let count = |file, table| {
            let db =
                Connection::Sqlite(rusqlite::Connection::open(copies.path().join(file)).unwrap());
            db.number(&format!("SELECT count(*) FROM {table}"), &[]).unwrap()
        };
        assert_eq!([count(LOG_FILE, "entries"), count(MAIN_FILE, "unlogged")], [1, 0]);
    }
}
