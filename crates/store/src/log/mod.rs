//! The audit log: appending to it, and finding entries.

mod index;
mod verify;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use audit::{Damage, Entry, Head, Row, Tree};
use rusqlite::{Connection, OptionalExtension, params};

pub use index::Filter;

use crate::database::Database;
use crate::{Error, schema};
use index::Page;

pub(crate) const FILE: &str = "audit.db";
pub(crate) const KEY_FILE: &str = "audit.key";
const KEY_PREFIX: &str = "ppce-audit-key-1:";
/// A commit rewrites a few pages whole, and small ones reach the disk sooner. It is made durable by
/// [`Log::sync`], as SQLite's own `fsync` would also wait for the file's times to be written.
const SETTINGS: &str = "PRAGMA page_size = 2048; PRAGMA synchronous = NORMAL";
const PAGE: usize = 1000;

pub struct Log {
    pub(crate) db: Database,
    /// SQLite keeps this file for as long as `db` is open, and holds no lock on it.
    wal: File,
    key: audit::Key,
}

impl Log {
    pub(crate) fn open(state: &Path) -> Result<Log, Error> {
        let (db, path) =
            (Database::open(state.join(FILE), SETTINGS, schema::LOG)?, state.join(KEY_FILE));
        let wal = File::open(state.join(format!("{FILE}-wal")))?;
        File::open(state)?.sync_all()?;
        let size = db.read(|db| {
            db.query_row("SELECT size FROM head", [], |row| row.get::<_, i64>(0)).optional()
        })?;
        let lost = |what: &str, other: &str| {
            let state = state.display();
            Error::Lost(format!(
                "{what} in {state} is missing or damaged\n  help: put it back from a backup; or move \
                 {other} to a safe place too, and a new log begins"
            ))
        };
        let secret = match (std::fs::read_to_string(&path), size) {
            (Ok(_), None) => return Err(lost("the audit log, audit.db,", KEY_FILE)),
            (Ok(text), Some(_)) => text
                .trim()
                .strip_prefix(KEY_PREFIX)
                .and_then(|it| hex::decode(it).ok()?.try_into().ok()),
            (Err(cause), _) if cause.kind() != ErrorKind::NotFound => {
                return Err(Error::Open { path, cause });
            }
            (Err(_), None | Some(0)) => Some(begin(&db, &wal, state)?),
            (Err(_), Some(_)) => None,
        };
        let secret = secret.ok_or_else(|| lost("the key of the audit log, audit.key,", FILE))?;
        Ok(Log { db, wal, key: audit::Key::new(&secret) })
    }

    /// When this returns, the entries are durable.
    pub fn append(&self, entries: &[Entry]) -> Result<(), Error> {
        if entries.is_empty() {
            return Ok(());
        }
        self.db.transact::<_, Error>(|db| {
            let mut tree = self.stored_tree(db)?;
            let mut add = db.prepare_cached("INSERT INTO entries VALUES (?, ?)")?;
            let before = tree.size();
            for entry in entries {
                let line = self.key.line(tree.size() + 1, entry)?;
                tree.push(line.as_bytes());
                add.execute(params![tree.size().cast_signed(), line])?;
            }
            store_tree(db, &tree, &self.key)?;
            Ok(index::keep_up(db, before, tree.size())?)
        })?;
        self.sync()
    }

    /// It is durable, so the log will always extend it.
    pub fn head(&self) -> Result<Head, Error> {
        let head = self.db.snapshot(|db| self.head_in(db))?;
        self.sync().map(|()| head)
    }

    pub fn key(&self) -> &audit::Key {
        &self.key
    }

    /// The newest entries before the one numbered `before`, newest first.
    pub fn newest(
        &self,
        filter: Filter,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<Row>, Error> {
        let before = before.and_then(|it| i64::try_from(it).ok()).unwrap_or(i64::MAX);
        let lines = self.find(filter, &Page { after: 0, before, newest_first: true, limit })?;
        lines.into_iter().map(|(seq, line)| parse(seq, &line)).collect()
    }

    /// Goes through the entries that are there now, oldest first, each as it is hashed.
    pub fn each_line<E: From<Error>>(
        &self,
        filter: Filter,
        mut visit: impl FnMut(u64, &str) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut after, end) = (0, self.head()?.size.cast_signed().saturating_add(1));
        loop {
            let lines =
                self.find(filter, &Page { after, before: end, newest_first: false, limit: PAGE })?;
            let Some((last, _)) = lines.last() else { return Ok(()) };
            after = last.cast_signed();
            lines.iter().try_for_each(|(seq, line)| visit(*seq, line))?;
        }
    }

    /// As [`Log::each_line`].
    pub fn each<E: From<Error>>(
        &self,
        filter: Filter,
        mut visit: impl FnMut(Row) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_line(filter, |seq, line| visit(parse(seq, line)?))
    }

    fn find(&self, filter: Filter, page: &Page) -> Result<Vec<(u64, String)>, Error> {
        self.db.snapshot(|db| Ok(index::find(db, filter, page)?))
    }

    /// Makes all commits so far durable. Those that are no longer in this file were synced by the
    /// checkpoint that moved them.
    fn sync(&self) -> Result<(), Error> {
        Ok(self.wal.sync_data()?)
    }

    fn head_in(&self, db: &Connection) -> Result<Head, Error> {
        Ok(self.key.head(&self.stored_tree(db)?))
    }

    /// Building on a tree that was tampered with, or signing it, would make the forgery good.
    fn stored_tree(&self, db: &Connection) -> Result<Tree, Error> {
        let mut query = db.prepare_cached("SELECT size, edge, seal FROM head")?;
        let row: Option<(i64, Vec<u8>, Vec<u8>)> =
            query.query_row([], |row| row.try_into()).optional()?;
        let sealed = row.and_then(|(size, edge, seal)| {
            Tree::resume(size.try_into().ok()?, &edge)
                .filter(|tree| self.key.seal_tree(tree) == seal)
        });
        Ok(sealed.ok_or(Damage::Unsealed)?)
    }
}

/// Begins an empty log with a new key. The key is saved last, so a crash leaves nothing half made.
fn begin(db: &Database, wal: &File, state: &Path) -> Result<[u8; 32], Error> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| Error::Database(error.to_string().into()))?;
    db.transact(|db| store_tree(db, &Tree::default(), &audit::Key::new(&secret)))?;
    wal.sync_data()?;
    let mut file = tempfile::NamedTempFile::new_in(state)?;
    writeln!(file, "{KEY_PREFIX}{}", hex::encode(secret))?;
    file.as_file().sync_all()?;
    file.persist(state.join(KEY_FILE)).map_err(|error| error.error)?;
    File::open(state)?.sync_all()?;
    Ok(secret)
}

fn store_tree(db: &Connection, tree: &Tree, key: &audit::Key) -> Result<(), Error> {
    let values = params![tree.size().cast_signed(), tree.edge(), key.seal_tree(tree)];
    Ok(db
        .prepare_cached("INSERT INTO head VALUES (1, ?1, ?2, ?3, 0) ON CONFLICT DO UPDATE SET size = ?1, edge = ?2, seal = ?3")?
        .execute(values)
        .map(drop)?)
}

fn parse(seq: u64, line: &str) -> Result<Row, Error> {
    serde_json::from_str(line).map_err(|_| Damage::Edited(seq).into())
}
