//! The facts about people that rules refer to: relations, consents and emergencies.

use std::collections::{BTreeMap, BTreeSet};

use policy::{User, UserId};

use crate::change::Change;
use crate::error::Error;
use crate::sql::{Row, values};
use crate::store::{Store, revision};
use crate::users::{USER, user};

type Visit<'a> = dyn FnMut(UserId, &Row<'_>) -> Result<(), Error> + 'a;

/// A user, with the facts about them.
#[derive(Clone, Debug)]
pub struct Person {
    pub user: User,
    /// The user's name, normalized by [`policy::fold`].
    pub folded: String,
    /// Further names by which the paths of apps name this person.
    pub aliases: BTreeSet<String>,
    /// The user's relations to each of these people.
    pub relations: BTreeMap<UserId, BTreeSet<String>>,
    pub consents: BTreeSet<String>,
    /// The people whose data the user has opened in an emergency, and until when, in milliseconds
    /// since 1970.
    pub emergencies: BTreeMap<UserId, i64>,
}

impl Store {
    /// Returns the current revision, and the people who have changed since an earlier one. None
    /// stands for a person who has been removed.
    pub fn people(
        &self,
        since: Option<i64>,
    ) -> Result<(i64, BTreeMap<UserId, Option<Person>>), Error> {
        self.people_where(since.map(|since| ("revision > ?", since)))
    }

    pub fn person(&self, id: UserId) -> Result<Option<Person>, Error> {
        Ok(self.people_where(Some(("user = ?", id.0)))?.1.remove(&id).flatten())
    }

    /// The users who have a relation or an emergency with this one, in either direction.
    pub fn linked_to(&self, id: UserId) -> Result<Vec<UserId>, Error> {
        let sql = "SELECT user FROM relations WHERE person = ?1 UNION SELECT person FROM relations WHERE user = ?1
            UNION SELECT user FROM emergencies WHERE person = ?1 UNION SELECT person FROM emergencies WHERE user = ?1";
        self.db.read(|db| db.all(sql, &[&id], |row| row.user(0)))
    }

    /// The users at either end of an emergency, which may have expired.
    pub fn in_emergencies(&self) -> Result<Vec<UserId>, Error> {
        let sql = "SELECT user FROM emergencies UNION SELECT person FROM emergencies";
        self.db.read(|db| db.all(sql, &[], |row| row.user(0)))
    }

    /// Whether all that has changed between two revisions is new users, relations, consents, aliases and
    /// emergencies. No credential then stands for another identity than before.
    pub fn has_only_new_facts(&self, from: i64, to: i64) -> Result<bool, Error> {
        let sql =
            "SELECT count(DISTINCT revision) FROM changed WHERE revision > ? AND revision <= ?";
        Ok(self.db.read(|db| db.number(sql, values![from, to]))? == to - from)
    }

    /// `choice` is a condition on the table `changed`, with its parameter. Without one, this loads everybody.
    fn people_where(
        &self,
        choice: Option<(&str, i64)>,
    ) -> Result<(i64, BTreeMap<UserId, Option<Person>>), Error> {
        self.db.snapshot(|db| {
            let mut people = BTreeMap::new();
            // `column` has the id of the user whom a row belongs to.
            let each = |sql: &str, column: &str, visit: &mut Visit<'_>| {
                let visit = |row: &Row<'_>| visit(row.user(0)?, row);
                let Some((condition, value)) = choice else { return db.each(sql, &[], visit) };
                let chosen =
                    format!("{sql} WHERE {column} IN (SELECT user FROM changed WHERE {condition})");
                db.each(&chosen, &[&value], visit)
            };
            each("SELECT user FROM changed", "user", &mut |id, _| {
                people.insert(id, None);
                Ok(())
            })?;
            each(&format!("SELECT {USER}, folded FROM users"), "id", &mut |id, row| {
                let person = Person {
                    user: user(row)?,
                    folded: row.get(5)?,
                    aliases: BTreeSet::new(),
                    relations: BTreeMap::new(),
                    consents: BTreeSet::new(),
                    emergencies: BTreeMap::new(),
                };
                people.insert(id, Some(person));
                Ok(())
            })?;
            let mut add =
                |sql: &str, column: &str, add: fn(&mut Person, &Row<'_>) -> Result<(), Error>| {
                    each(sql, column, &mut |id, row| {
                        people
                            .get_mut(&id)
                            .and_then(Option::as_mut)
                            .map_or(Ok(()), |person| add(person, row))
                    })
                };
            add("SELECT user, person, relation FROM relations", "user", |person, row| {
                person.relations.entry(UserId(row.get(1)?)).or_default().insert(row.get(2)?);
                Ok(())
            })?;
            add("SELECT user, alias FROM aliases", "user", |person, row| {
                person.aliases.insert(row.get(1)?);
                Ok(())
            })?;
            add("SELECT person, purpose FROM consents", "person", |person, row| {
                person.consents.insert(row.get(1)?);
                Ok(())
            })?;
            add("SELECT user, person, expires FROM emergencies", "user", |person, row| {
                person.emergencies.insert(UserId(row.get(1)?), row.get(2)?);
                Ok(())
            })?;
            Ok((revision(db)?, people))
        })
    }

    /// The removed users who had this name, latest first.
    pub fn removed_users(&self, folded: &str) -> Result<Vec<(UserId, String)>, Error> {
        let sql = "SELECT id, name FROM departed WHERE folded = ? ORDER BY id DESC";
        let row = |row: &Row<'_>| Ok((UserId(row.get(0)?), row.get(1)?));
        self.db.read(|db| db.all(sql, &[&folded], row))
    }

    /// The name that a user has, or had when they were removed.
    pub fn name_of(&self, id: UserId) -> Result<Option<String>, Error> {
        let sql = "SELECT name FROM users WHERE id = ?1 UNION ALL SELECT name FROM departed \
            WHERE id = ?1";
        self.db.read(|db| db.find(sql, &[&id], |row| row.get(0)))
    }
}

impl Change<'_> {
    /// Adds or removes a relation. Returns whether that changed anything.
    pub fn set_relation(
        &self,
        user: UserId,
        relation: &str,
        person: UserId,
        holds: bool,
    ) -> Result<bool, Error> {
        let sql = if holds {
            "INSERT INTO relations VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM relations WHERE user = ? AND relation = ? AND person = ?"
        };
        self.touch(user)?;
        Ok(self.run(sql, values![user.0, relation, person.0])? > 0)
    }

    /// Replaces a user's aliases. Returns one that is another user's name or alias, if there is any, in
    /// which case the change must be abandoned.
    pub fn set_aliases<'a>(
        &self,
        user: UserId,
        aliases: &'a BTreeSet<String>,
    ) -> Result<Option<&'a str>, Error> {
        self.touch(user)?;
        self.run("DELETE FROM aliases WHERE user = ?", &[&user])?;
        for alias in aliases {
            let folded = policy::fold(alias);
            let is_taken = "SELECT 1 FROM users WHERE folded = ?1 AND id <> ?2 \
                UNION ALL SELECT 1 FROM aliases WHERE folded = ?1 AND user <> ?2";
            if self.db.exists(is_taken, values![folded, user.0])? {
                return Ok(Some(alias));
            }
            self.run(
                "INSERT INTO aliases VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                values![folded, alias.as_str(), user.0],
            )?;
        }
        Ok(None)
    }

    /// Whether some user has this alias, which is normalized by [`policy::fold`].
    pub fn is_alias(&self, folded: &str) -> Result<bool, Error> {
        self.db.exists("SELECT 1 FROM aliases WHERE folded = ?", &[&folded])
    }

    /// Gives or withdraws a consent. Returns whether that changed anything.
    pub fn set_consent(&self, person: UserId, purpose: &str, given: bool) -> Result<bool, Error> {
        let sql = if given {
            "INSERT INTO consents VALUES (?, ?) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM consents WHERE person = ? AND purpose = ?"
        };
        self.touch(person)?;
        Ok(self.run(sql, values![person.0, purpose])? > 0)
    }

    /// Opens a person's data to a user until a time, or with None closes it. Returns whether it was
    /// open.
    pub fn set_emergency(
        &self,
        user: UserId,
        person: UserId,
        until: Option<i64>,
    ) -> Result<bool, Error> {
        self.touch(user)?;
        self.run(
            "DELETE FROM emergencies WHERE user = ? AND expires <= ?",
            values![user.0, clock::now_ms()],
        )?;
        let was = self.run(
            "DELETE FROM emergencies WHERE user = ? AND person = ?",
            values![user.0, person.0],
        )?;
        if let Some(until) = until {
            self.run("INSERT INTO emergencies VALUES (?, ?, ?)", values![user.0, person.0, until])?;
        }
        Ok(was > 0)
    }
}
