//! Writing, moving and deleting records.

use std::hash::{BuildHasher, RandomState};

use policy::UserId;

use super::key::{MAX_KEY, RecordKey};
use super::lookup::{AT, BETWEEN, LAST, NOT_DIRECTORY, look};
use super::types::{Attributes, KeyTarget, Meta, RecordSet};
use crate::bodies::Content;
use crate::change::Change;
use crate::error::{Conflict, Error};
use crate::sql::{Values, values};
use crate::version::Version;

pub const CONTENT_TYPE_RULE: &str = "a content type has 1 to 255 characters of ASCII";
const ANY_BYTES: &str = "application/octet-stream";

pub struct NewRecord {
    pub content: Content,
    /// Without a content type, the record keeps its old one, or else gets the one that its key
    /// suggests.
    pub content_type: Option<String>,
    pub author: Option<String>,
}

/// What must be at a key for a change to go ahead.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Expect {
    Anything,
    Nothing,
    Something,
    OneOf(Vec<Version>),
    /// This version and lineage: nobody has written the record since, even with the same bytes.
    Unchanged(Version, i64),
    /// Like `Unchanged`, and the new body is the old one with more bytes at its end.
    PrefixOfNew(Version, i64),
}

pub fn is_content_type(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
}

impl Expect {
    pub fn check(&self, found: Option<&Meta>) -> Result<(), Conflict> {
        match (self, found) {
            (Expect::Anything, _) | (Expect::Nothing, None) | (Expect::Something, Some(_)) => {
                Ok(())
            }
            (Expect::OneOf(versions), Some(meta)) if versions.contains(&meta.version) => Ok(()),
            (
                Expect::Unchanged(version, lineage) | Expect::PrefixOfNew(version, lineage),
                Some(meta),
            ) if (*version, *lineage) == (meta.version, meta.lineage) => Ok(()),
            (Expect::Nothing, Some(_)) => Err(Conflict::Exists),
            _ => Err(Conflict::Changed),
        }
    }
}

impl Change<'_> {
    pub fn meta(&self, record_set: &RecordSet, key: &RecordKey) -> Result<Option<Meta>, Error> {
        Ok(if let Some(KeyTarget::Record(meta)) = look(self.db, record_set, key)? {
            Some(meta)
        } else {
            None
        })
    }

    pub fn put(
        &mut self,
        record_set: &RecordSet,
        key: &RecordKey,
        mut new: NewRecord,
        expect: &Expect,
    ) -> Result<Meta, Error> {
        let old = match look(self.db, record_set, key)? {
            Some(KeyTarget::Record(meta)) => Some(meta),
            Some(KeyTarget::Directory) => self.clear_directory(record_set, key).map(|()| None)?,
            None => None,
        };
        expect.check(old.as_ref())?;
        match old {
            Some(_) => self.delete_at(record_set, &key.0)?,
            None => self.make_parents(record_set, key)?,
        }
        let is_executable = old.as_ref().is_some_and(|old| old.is_executable);
        let content_type = new.content_type.or(old.map(|old| old.content_type));
        let meta = Meta {
            content_type: content_type.unwrap_or_else(|| suggested_type(key).to_owned()),
            size: new.content.size,
            version: new.content.version,
            author: new.author,
            modified: clock::now_ms(),
            lineage: match expect {
                Expect::PrefixOfNew(_, lineage) => *lineage,
                _ => RandomState::new().hash_one(()).cast_signed(),
            },
            is_executable,
            file_time: None,
        };
        let file = new.content.transfer(self.db)?;
        self.added.extend(file.clone());
        self.insert(record_set, &key.0, &meta, file.as_deref(), &new.content.bytes)?;
        Ok(meta)
    }

    pub fn set_attributes(
        &mut self,
        record_set: &RecordSet,
        key: &RecordKey,
        new: Attributes,
    ) -> Result<Meta, Error> {
        let old = self.meta(record_set, key)?.ok_or(Conflict::Missing)?;
        let is_executable = new.is_executable.unwrap_or(old.is_executable);
        let file_time = new.file_time.or(old.file_time);
        let sql = format!("UPDATE records SET executable = ?4, file_time = ?5 WHERE {AT}");
        self.run(
            &sql,
            values![
                record_set.collection,
                record_set.id(),
                key.0,
                i64::from(is_executable),
                file_time
            ],
        )?;
        Ok(Meta { is_executable, file_time, ..old })
    }

    pub fn delete(
        &mut self,
        record_set: &RecordSet,
        key: &RecordKey,
        expect: &Expect,
    ) -> Result<(), Error> {
        match look(self.db, record_set, key)? {
            Some(KeyTarget::Record(meta)) => expect.check(Some(&meta))?,
            _ => expect.check(None).and(Err(Conflict::Missing))?,
        }
        self.delete_at(record_set, &key.0)
    }

    pub fn make_directory(&mut self, record_set: &RecordSet, key: &RecordKey) -> Result<(), Error> {
        if look(self.db, record_set, key)?.is_some() {
            return Err(Conflict::Exists.into());
        }
        self.make_parents(record_set, key)?;
        self.insert_directory(record_set, key)
    }

    pub fn remove_directory(
        &mut self,
        record_set: &RecordSet,
        key: &RecordKey,
    ) -> Result<(), Error> {
        match look(self.db, record_set, key)? {
            None => Err(Conflict::Missing.into()),
            Some(KeyTarget::Record(_)) => Err(Conflict::NotDirectory.into()),
            Some(KeyTarget::Directory) if self.any_under(record_set, key, "true")? => {
                Err(Conflict::NotEmpty.into())
            }
            Some(KeyTarget::Directory) => self.delete_at(record_set, &key.as_directory()),
        }
    }

    /// Moves a record, or a key with all that lies under it, as rename(2) would.
    pub fn rename(
        &mut self,
        (from, old): (&RecordSet, &RecordKey),
        (to, new): (&RecordSet, &RecordKey),
        replace: bool,
    ) -> Result<(), Error> {
        let source = look(self.db, from, old)?.ok_or(Conflict::Missing)?;
        if from == to && new.0.starts_with(&old.as_directory()) {
            return Err(Conflict::NotEmpty.into());
        }
        match (&source, look(self.db, to, new)?) {
            (_, None) => self.make_parents(to, new)?,
            (_, Some(_)) if !replace => return Err(Conflict::Exists.into()),
            _ if (from, old) == (to, new) => return Ok(()),
            (KeyTarget::Record(_), Some(KeyTarget::Record(_))) => self.delete_at(to, &new.0)?,
            (KeyTarget::Record(_), Some(KeyTarget::Directory)) => {
                return Err(Conflict::IsDirectory.into());
            }
            (KeyTarget::Directory, Some(_)) => self.remove_directory(to, new)?,
        }
        let KeyTarget::Record(meta) = source else {
            return self.move_directory((from, old), (to, new));
        };
        // Editors save under a temporary name, which says nothing about the content type.
        let follows = meta.content_type == suggested_type(old) && suggested_type(new) != ANY_BYTES;
        let content_type = if follows { suggested_type(new) } else { &meta.content_type };
        let sql = format!(
            "UPDATE records SET collection = ?4, person = ?5, key = ?6, content_type = ?7 \
             WHERE {AT}"
        );
        self.run(
            &sql,
            values![from.collection, from.id(), old.0, to.collection, to.id(), new.0, content_type],
        )
        .map(drop)
    }

    /// Deletes all of a person's records, and returns their number.
    pub fn erase(&mut self, person: UserId) -> Result<usize, Error> {
        let of_person = "collection IN (SELECT name FROM collections) AND person = ?";
        let count = self.delete_where(&format!("{of_person} AND {NOT_DIRECTORY}"), &[&person])?;
        self.delete_where(of_person, &[&person]).map(|_| count)
    }

    /// Deletes the records under a key, or all in the record set, and returns their number. With
    /// `owner`, this deletes only the records that count against that user's quota.
    pub fn delete_all(
        &mut self,
        record_set: &RecordSet,
        under: Option<&RecordKey>,
        owner: Option<UserId>,
    ) -> Result<usize, Error> {
        let prefix = under.map(RecordKey::as_directory).unwrap_or_default();
        let wanted = "collection = ?1 AND person = ?2 AND key >= ?3 AND key < ?4 AND (?5 IS NULL \
            OR owner = ?5)";
        let values =
            values![record_set.collection, record_set.id(), prefix, prefix.clone() + LAST, owner];
        let count = self.delete_where(&format!("{wanted} AND {NOT_DIRECTORY}"), values)?;
        let is_empty = format!(
            "NOT EXISTS (SELECT 1 FROM records AS below
             WHERE below.collection = ?1 AND below.person = ?2
             AND below.key > records.key AND below.key < (records.key || '{LAST}')
             AND ?5 IS NOT NULL AND below.owner IS DISTINCT FROM ?5)"
        );
        self.delete_where(&format!("{wanted} AND {is_empty}"), values).map(|_| count)
    }

    fn move_directory(
        &self,
        (from, old): (&RecordSet, &RecordKey),
        (to, new): (&RecordSet, &RecordKey),
    ) -> Result<(), Error> {
        let max_old_length = MAX_KEY + old.0.len() - new.0.len();
        if self.any_under(
            from,
            old,
            &format!("octet_length(rtrim(key, '/')) > {max_old_length}"),
        )? {
            return Err(Conflict::TooLong.into());
        }
        let sql = "UPDATE records SET collection = ?5, person = ?6, key = ?7 || substr(key, length(?3) + 1)
                   WHERE collection = ?1 AND person = ?2 AND key >= ?3 AND key < ?4";
        let old = old.as_directory();
        let new = new.as_directory();
        self.run(
            sql,
            values![
                from.collection,
                from.id(),
                old,
                old.clone() + LAST,
                to.collection,
                to.id(),
                new
            ],
        )
        .map(drop)
    }

    /// Creates the directories above a key.
    fn make_parents(&mut self, record_set: &RecordSet, key: &RecordKey) -> Result<(), Error> {
        key.ancestors().try_for_each(|ancestors| match look(self.db, record_set, &ancestors)? {
            Some(KeyTarget::Record(_)) => Err(Conflict::NotDirectory.into()),
            Some(KeyTarget::Directory) => Ok(()),
            None => self.insert_directory(record_set, &ancestors),
        })
    }

    /// Removes a directory that holds no record, so that a record can take its key. The instance
    /// API does not show such directories.
    fn clear_directory(&mut self, record_set: &RecordSet, key: &RecordKey) -> Result<(), Error> {
        if self.any_under(record_set, key, NOT_DIRECTORY)? {
            return Err(Conflict::IsDirectory.into());
        }
        let prefix = key.as_directory();
        self.delete_where(
            BETWEEN,
            values![record_set.collection, record_set.id(), prefix, prefix.clone() + LAST],
        )?;
        self.delete_at(record_set, &prefix)
    }

    fn any_under(
        &self,
        record_set: &RecordSet,
        key: &RecordKey,
        condition: &str,
    ) -> Result<bool, Error> {
        let sql = format!("SELECT 1 FROM records WHERE {BETWEEN} AND {condition}");
        let prefix = key.as_directory();
        self.db.exists(
            &sql,
            values![record_set.collection, record_set.id(), prefix, prefix.clone() + LAST],
        )
    }

    fn insert_directory(&mut self, record_set: &RecordSet, key: &RecordKey) -> Result<(), Error> {
        let meta = Meta {
            content_type: String::new(),
            size: 0,
            version: Version::default(),
            author: None,
            modified: clock::now_ms(),
            lineage: 0,
            is_executable: false,
            file_time: None,
        };
        self.insert(record_set, &key.as_directory(), &meta, None, &[])
    }

    fn insert(
        &mut self,
        record_set: &RecordSet,
        key: &str,
        meta: &Meta,
        file: Option<&str>,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let Meta {
            content_type,
            size,
            version,
            author,
            modified,
            lineage,
            is_executable,
            file_time,
        } = meta;
        let size = size.cast_signed();
        let bytes = file.is_none().then_some(bytes);
        self.count_row(self.owner, size, 1);
        let values = values![
            record_set.collection,
            record_set.id(),
            key,
            content_type,
            size,
            version.0,
            *author,
            *modified,
            file,
            bytes,
            self.owner,
            *lineage,
            i64::from(*is_executable),
            *file_time
        ];
        self.run("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
            .map(drop)
    }

    fn delete_at(&mut self, record_set: &RecordSet, key: &str) -> Result<(), Error> {
        self.delete_where(AT, values![record_set.collection, record_set.id(), key]).map(drop)
    }

    pub(crate) fn delete_where(
        &mut self,
        condition: &str,
        values: Values<'_>,
    ) -> Result<usize, Error> {
        let sql = format!("DELETE FROM records WHERE {condition} RETURNING file, owner, size");
        let db = self.db;
        let mut count = 0;
        db.each(&sql, values, |row| {
            self.obsolete.extend(row.get::<Option<String>>(0)?);
            self.count_row(row.get::<Option<i64>>(1)?.map(UserId), row.get(2)?, -1);
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }
}

fn suggested_type(key: &RecordKey) -> &'static str {
    mime_guess::from_path(&key.0).first_raw().unwrap_or(ANY_BYTES)
}
