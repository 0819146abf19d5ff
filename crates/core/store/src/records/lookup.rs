//! Finds and lists records by their record set. Nothing here asks for a proof, so nothing that
//! returns a record is public.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::LazyLock;

use policy::UserId;

use super::key::RecordKey;
use super::types::{KeyTarget, Meta, Record, RecordSet};
use crate::bodies::Body;
use crate::error::Error;
use crate::pieces;
use crate::sql::{Connection, Row, values};
use crate::store::Store;
use crate::version::Version;

/// The columns that [`meta`] reads.
const META: &str = "content_type, size, version, author, modified, lineage, executable, file_time";
pub(super) const AT: &str = "collection = ?1 AND person = ?2 AND key = ?3";
/// Matches the rows whose keys lie strictly between two bounds.
pub(super) const BETWEEN: &str = "collection = ?1 AND person = ?2 AND key > ?3 AND key < ?4";
pub(super) const NOT_DIRECTORY: &str = "key NOT LIKE '%/'";
/// Sorts after every character that a key can have.
pub(super) const LAST: &str = "\u{10ffff}";
const PAGE: usize = 256;

impl Store {
    pub(crate) fn record_in(
        &self,
        record_set: &RecordSet,
        key: &RecordKey,
    ) -> Result<Option<Record>, Error> {
        static SQL: LazyLock<String> =
            LazyLock::new(|| format!("SELECT {META}, file, bytes FROM records WHERE {AT}"));
        let row = |row: &Row<'_>| {
            Ok((meta(row)?, row.get::<Option<String>>(8)?, row.get::<Option<Vec<u8>>>(9)?))
        };
        let mut missed = None;
        let values = values![record_set.collection, record_set.id(), key.0];
        loop {
            let Some((meta, file, bytes)) = self.db.read(|db| db.find(&SQL, values, row))? else {
                return Ok(None);
            };
            if file.is_some() && self.db.is_shared() {
                return self.db.long_snapshot(|db| {
                    let Some((meta, file, bytes)) = db.find(&SQL, values, row)? else {
                        return Ok(None);
                    };
                    let file = file.map(|name| pieces::fetch(db, &name, meta.size, &self.bodies));
                    let body = file
                        .transpose()?
                        .map_or(Body::Bytes(bytes.unwrap_or_default()), Body::File);
                    Ok(Some(Record { meta, body }))
                });
            }
            let body = match file.as_ref().map(|name| File::open(self.bodies.join(name))) {
                None => Body::Bytes(bytes.unwrap_or_default()),
                // The record has been replaced since its row was read.
                Some(Err(error)) if error.kind() == ErrorKind::NotFound && file != missed => {
                    missed = file;
                    continue;
                }
                Some(opened) => Body::File(opened?),
            };
            return Ok(Some(Record { meta, body }));
        }
    }

    /// Lists the records under a key, or all in the record set, sorted by the rest of their keys.
    pub(crate) fn keys_in(
        &self,
        record_set: &RecordSet,
        under: Option<&RecordKey>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, Meta)>, Error> {
        let prefix = under.map(RecordKey::as_directory).unwrap_or_default();
        let sql = format!(
            "SELECT {META}, key FROM records WHERE {BETWEEN} AND {NOT_DIRECTORY} \
             ORDER BY key LIMIT ?5"
        );
        let values = values![
            record_set.collection,
            record_set.id(),
            prefix.clone() + after,
            prefix.clone() + LAST,
            limit as i64
        ];
        let row = |row: &Row<'_>| Ok((row.get::<String>(8)?.split_off(prefix.len()), meta(row)?));
        self.db.read(|db| db.all(&sql, values, row))
    }

    /// Lists the names directly under a key. The name of a directory ends in a slash.
    pub(super) fn children_in(
        &self,
        record_set: &RecordSet,
        under: Option<&RecordKey>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>, Error> {
        let prefix = under.map(RecordKey::as_directory).unwrap_or_default();
        let sql = format!("SELECT key FROM records WHERE {BETWEEN} ORDER BY key LIMIT 1");
        self.db.snapshot(|db| {
            let mut names = Vec::<String>::new();
            while names.len() < limit {
                let last = names.last().map_or(after, String::as_str);
                let past = format!("{prefix}{last}{}", if last.ends_with('/') { LAST } else { "" });
                let values =
                    values![record_set.collection, record_set.id(), past, prefix.clone() + LAST];
                let Some(mut key) = db.find(&sql, values, |row| row.get::<String>(0))? else {
                    break;
                };
                names.push(key.split_off(prefix.len()));
            }
            Ok(names)
        })
    }

    /// Visits the keys of a record set in order, and holds few of them at a time.
    pub(crate) fn each_key_in<E: From<Error>>(
        &self,
        record_set: &RecordSet,
        mut visit: impl FnMut(RecordKey, Meta) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut after = String::new();
        loop {
            let page = self.keys_in(record_set, None, &after, PAGE)?;
            let more = page.last().filter(|_| page.len() == PAGE).map(|(key, _)| key.clone());
            page.into_iter().try_for_each(|(key, meta)| visit(RecordKey(key), meta))?;
            let Some(last) = more else { return Ok(()) };
            after = last;
        }
    }

    /// Visits the records of a record set in order, with one open at a time.
    pub(crate) fn each_record_in<E: From<Error>>(
        &self,
        record_set: &RecordSet,
        mut visit: impl FnMut(RecordKey, Record) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_key_in(record_set, |key, _| {
            self.record_in(record_set, &key)?.map_or(Ok(()), |record| visit(key, record))
        })
    }

    /// A person's record sets that are not empty, including those in collections that are no longer
    /// declared.
    pub fn record_sets_of(&self, person: UserId) -> Result<Vec<RecordSet>, Error> {
        let sql = "SELECT name FROM collections WHERE EXISTS
                   (SELECT 1 FROM records WHERE collection = name AND person = ?) ORDER BY name";
        let record_set =
            |row: &Row<'_>| Ok(RecordSet { collection: row.get(0)?, person: Some(person) });
        self.db.read(|db| db.all(sql, &[&person], record_set))
    }

    /// The people who have anything in a collection.
    pub fn people_in(&self, collection: &str) -> Result<Vec<UserId>, Error> {
        let sql = "SELECT DISTINCT person FROM records WHERE collection = ? AND person > 0 \
            ORDER BY person";
        self.db.read(|db| db.all(sql, &[&collection], |row| row.user(0)))
    }
}

/// Finds out whether a key names a record, a directory or nothing.
pub(super) fn look(
    db: &Connection,
    record_set: &RecordSet,
    key: &RecordKey,
) -> Result<Option<KeyTarget>, Error> {
    static SQL: LazyLock<String> =
        LazyLock::new(|| format!("SELECT {META} FROM records WHERE {AT}"));
    let at = |key: &str| db.find(&SQL, values![record_set.collection, record_set.id(), key], meta);
    Ok(match at(&key.0)? {
        Some(meta) => Some(KeyTarget::Record(meta)),
        None => at(&key.as_directory())?.map(|_| KeyTarget::Directory),
    })
}

fn meta(row: &Row<'_>) -> Result<Meta, Error> {
    Ok(Meta {
        content_type: row.get(0)?,
        size: row.get::<i64>(1)?.cast_unsigned(),
        version: Version(row.get(2)?),
        author: row.get(3)?,
        modified: row.get(4)?,
        lineage: row.get(5)?,
        is_executable: row.get(6)?,
        file_time: row.get(7)?,
    })
}
