//! Records, and how they are read.

mod change;

use std::fmt;
use std::fs::File;
use std::io::ErrorKind;
use std::sync::LazyLock;

use labels::{Address, UserId};
use rusqlite::{Connection, OptionalExtension, Row, params};

pub use change::{CONTENT_TYPE_RULE, Expect, NewRecord, is_content_type};

use crate::{Body, Error, Key, Store};

/// The columns that [`meta`] reads.
const META: &str = "content_type, size, version, author, modified";
const AT: &str = "collection = ?1 AND person = ?2 AND key = ?3";
/// The rows from one key up to another.
const BETWEEN: &str = "collection = ?1 AND person = ?2 AND key > ?3 AND key < ?4";
const NOT_FOLDER: &str = "substr(key, -1) <> '/'";
/// Sorts after each character of a key.
const LAST: &str = "\u{10ffff}";
const PAGE: usize = 256;

/// The records that share a label: one person's in a collection, or else a whole collection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Folder {
    pub collection: String,
    pub person: Option<UserId>,
}

/// Names a body by its hash. A counter would tell a reader how much others have written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version(pub [u8; 16]);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meta {
    pub content_type: String,
    pub size: u64,
    pub version: Version,
    /// The name of the user who wrote it. None for an operator or a release.
    pub author: Option<String>,
    /// Milliseconds since 1970.
    pub modified: i64,
}

pub struct Record {
    pub meta: Meta,
    pub body: Body,
}

/// What a key stands for.
#[derive(Debug)]
pub enum Found {
    Record(Meta),
    /// Other keys may lie under it.
    Folder,
}

impl Folder {
    pub fn address(&self) -> Address<'_> {
        Address { collection: &self.collection, person: self.person }
    }

    fn id(&self) -> i64 {
        self.person.map_or(0, |person| person.0)
    }
}

impl Version {
    pub(crate) fn of(sha256: &[u8; 32]) -> Version {
        Version(std::array::from_fn(|index| sha256[index]))
    }

    pub fn parse(text: &str) -> Option<Version> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Version(bytes))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Store {
    pub fn record(&self, folder: &Folder, key: &Key) -> Result<Option<Record>, Error> {
        static SQL: LazyLock<String> =
            LazyLock::new(|| format!("SELECT {META}, file, bytes FROM records WHERE {AT}"));
        let row = |row: &Row<'_>| {
            Ok((meta(row)?, row.get::<_, Option<String>>(5)?, row.get::<_, Option<Vec<u8>>>(6)?))
        };
        let mut missed = None;
        loop {
            let values = params![folder.collection, folder.id(), key.0];
            let found =
                self.db.read(|db| db.prepare_cached(&SQL)?.query_row(values, row).optional())?;
            let Some((meta, file, bytes)) = found else { return Ok(None) };
            let body = match file.as_ref().map(|name| File::open(self.bodies.0.join(name))) {
                None => Body::Bytes(bytes.unwrap_or_default()),
                // It has been replaced since the row was read.
                Some(Err(error)) if error.kind() == ErrorKind::NotFound && file != missed => {
                    missed = file;
                    continue;
                }
                Some(opened) => Body::File(opened?),
            };
            return Ok(Some(Record { meta, body }));
        }
    }

    pub fn look(&self, folder: &Folder, key: &Key) -> Result<Option<Found>, Error> {
        self.db.read(|db| look(db, folder, key))
    }

    /// The records under a key, or all of a folder's, in order and by the rest of their keys.
    pub fn keys(
        &self,
        folder: &Folder,
        under: Option<&Key>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, Meta)>, Error> {
        let prefix = under.map(Key::as_folder).unwrap_or_default();
        let sql = format!(
            "SELECT {META}, key FROM records WHERE {BETWEEN} AND {NOT_FOLDER} ORDER BY key LIMIT ?5"
        );
        let values = params![
            folder.collection,
            folder.id(),
            prefix.clone() + after,
            prefix.clone() + LAST,
            limit as i64
        ];
        let row =
            |row: &Row<'_>| Ok((row.get::<_, String>(5)?.split_off(prefix.len()), meta(row)?));
        self.db.read(|db| db.prepare_cached(&sql)?.query_map(values, row)?.collect())
    }

    /// As [`Store::keys`], but one level only. The name of a folder ends in a slash.
    pub fn children(
        &self,
        folder: &Folder,
        under: Option<&Key>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>, Error> {
        let prefix = under.map(Key::as_folder).unwrap_or_default();
        let sql = format!("SELECT key FROM records WHERE {BETWEEN} ORDER BY key LIMIT 1");
        self.db.snapshot(|db| {
            let (mut query, mut names) = (db.prepare_cached(&sql)?, Vec::<String>::new());
            while names.len() < limit {
                let last = names.last().map_or(after, String::as_str);
                let past = format!("{prefix}{last}{}", if last.ends_with('/') { LAST } else { "" });
                let values = params![folder.collection, folder.id(), past, prefix.clone() + LAST];
                let Some(mut key) =
                    query.query_row(values, |row| row.get::<_, String>(0)).optional()?
                else {
                    break;
                };
                names.push(key.split_off(prefix.len()));
            }
            Ok(names)
        })
    }

    /// Goes through a folder's keys in order, holding few at a time.
    pub fn each_key<E: From<Error>>(
        &self,
        folder: &Folder,
        mut visit: impl FnMut(Key, Meta) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut after = String::new();
        loop {
            let page = self.keys(folder, None, &after, PAGE)?;
            let more = page.last().filter(|_| page.len() == PAGE).map(|(key, _)| key.clone());
            page.into_iter().try_for_each(|(key, meta)| visit(Key(key), meta))?;
            let Some(last) = more else { return Ok(()) };
            after = last;
        }
    }

    /// Goes through a folder's records in order, with one open at a time.
    pub fn each_record<E: From<Error>>(
        &self,
        folder: &Folder,
        mut visit: impl FnMut(Key, Record) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_key(folder, |key, _| {
            self.record(folder, &key)?.map_or(Ok(()), |record| visit(key, record))
        })
    }

    /// A person's folders that are not empty, also in collections that are no longer declared.
    pub fn folders_of(&self, person: UserId) -> Result<Vec<Folder>, Error> {
        let sql = "SELECT name FROM collections WHERE EXISTS
                   (SELECT 1 FROM records WHERE collection = name AND person = ?) ORDER BY name";
        let folder = |row: &Row<'_>| Ok(Folder { collection: row.get(0)?, person: Some(person) });
        self.db.read(|db| db.prepare(sql)?.query_map([person.0], folder)?.collect())
    }

    /// The people who have anything in a collection.
    pub fn people_in(&self, collection: &str) -> Result<Vec<UserId>, Error> {
        let sql = "SELECT DISTINCT person FROM records WHERE collection = ? AND person > 0";
        self.db.read(|db| {
            db.prepare(sql)?.query_map([collection], |row| row.get(0).map(UserId))?.collect()
        })
    }

    /// Leaves no trace of deleted records in any file of the store. SQLite's `secure_delete` would
    /// not do: it leaves the copies that it makes when it moves rows between pages.
    pub fn scrub(&self) -> Result<(), Error> {
        {
            let db = self.db.writer()?;
            // Otherwise the working copy would go to /var/tmp.
            db.pragma_update(None, "temp_store_directory", self.state.to_string_lossy())?;
            db.execute_batch("VACUUM")?;
            let hindered: bool =
                db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
            if hindered {
                return Err(Error::Busy);
            }
        }
        self.sweep()
    }
}

fn look(db: &Connection, folder: &Folder, key: &Key) -> rusqlite::Result<Option<Found>> {
    let mut query = db.prepare_cached(&format!("SELECT {META} FROM records WHERE {AT}"))?;
    let mut at =
        |key: &str| query.query_row(params![folder.collection, folder.id(), key], meta).optional();
    Ok(match at(&key.0)? {
        Some(meta) => Some(Found::Record(meta)),
        None => at(&key.as_folder())?.map(|_| Found::Folder),
    })
}

fn meta(row: &Row<'_>) -> rusqlite::Result<Meta> {
    Ok(Meta {
        content_type: row.get(0)?,
        size: row.get::<_, i64>(1)?.cast_unsigned(),
        version: Version(row.get(2)?),
        author: row.get(3)?,
        modified: row.get(4)?,
    })
}
