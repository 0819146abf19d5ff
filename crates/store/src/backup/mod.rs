//! A backup is a tar archive of the state, between a first entry that gives its format and a last
//! that gives the SHA-256 of all before it.

mod homes;
mod restore;
mod sparse;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub use restore::{Restored, restore};

use crate::{Error, MAIN_FILE, Store, bodies, log, now};

const FIRST: &str = "ppce-backup";
const FORMAT: &str = "1\n";
const LAST: &str = "sha256";
/// The folder in the state for copies of the databases.
const COPIES: &str = "backup";

/// Hashes what passes through.
struct Hashing<T>(T, Sha256);

/// Whether a file that starts with these bytes is a backup.
pub fn is_backup(start: &[u8]) -> bool {
    start.strip_prefix(FIRST.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
}

impl Store {
    /// Writes a backup, while the store stays in use. It says what it had to leave out of homes.
    pub fn backup(&self, to: impl Write) -> Result<Vec<String>, Error> {
        let mut archive =
            Builder::new(Hashing(BufWriter::with_capacity(1 << 20, to), Sha256::new()));
        add(&mut archive, FIRST, FORMAT.len() as u64, FORMAT.as_bytes())?;
        // Each part is copied after what it must cover: a home before its label, a change before
        // its entry in the log.
        let left_out = homes::add(&mut archive, &self.state)?;
        self.add_databases(&mut archive)?;
        self.sweep()?;
        let sum = hex::encode(archive.get_ref().1.clone().finalize());
        add(&mut archive, LAST, sum.len() as u64, sum.as_bytes())?;
        archive.into_inner()?.flush()?;
        Ok(left_out)
    }

    /// The folders in the state that hold another store, from a restore.
    pub fn other_stores(&self) -> Result<Vec<PathBuf>, Error> {
        let entries = std::fs::read_dir(&self.state)?.flatten();
        let is_other = |name: &str| {
            [restore::UNPACKED, restore::REPLACED].iter().any(|it| name.starts_with(it))
        };
        Ok(entries
            .filter(|it| is_other(&it.file_name().to_string_lossy()))
            .map(|it| it.path())
            .collect())
    }

    /// Hold a lock on the folder of bodies, so that they are those of a backup that was killed.
    pub(crate) fn remove_copies(&self) -> io::Result<()> {
        let removed = std::fs::remove_dir_all(self.state.join(COPIES));
        removed.or_else(
            |error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) },
        )
    }

    fn add_databases(&self, archive: &mut Builder<impl Write>) -> Result<(), Error> {
        let held = File::open(&self.bodies.0)?;
        held.lock()?;
        self.remove_copies()?;
        let copies = self.state.join(COPIES);
        crate::private_folder(&copies)?;
        let mut add_all = || {
            self.db.copy_to(&copies.join(MAIN_FILE))?;
            self.log.db.copy_to(&copies.join(log::FILE))?;
            let main = rusqlite::Connection::open(copies.join(MAIN_FILE))?;
            let mut query = main.prepare("SELECT file FROM records WHERE file IS NOT NULL")?;
            let mut add_file = |folder: &std::path::Path, name: &str| {
                let file = File::open(folder.join(name))?;
                add(archive, name, file.metadata()?.len(), file)
            };
            for name in query.query_map([], |row| row.get::<_, String>(0))? {
                add_file(&self.state, &format!("{}/{}", bodies::FOLDER, name?))?;
            }
            add_file(&self.state, log::KEY_FILE)?;
            add_file(&copies, log::FILE)?;
            Ok(add_file(&copies, MAIN_FILE)?)
        };
        let result = add_all();
        self.remove_copies()?;
        result
    }
}

fn add(
    archive: &mut Builder<impl Write>,
    name: &str,
    size: u64,
    bytes: impl Read,
) -> io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, size, 0o600, now()), name, bytes)
}

fn header(kind: EntryType, size: u64, mode: u32, modified: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_mtime(modified.max(0).cast_unsigned());
    header
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|length| self.1.update(&bytes[..*length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
