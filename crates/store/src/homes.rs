//! Kept homes, and the label of each.

use std::path::PathBuf;

use labels::{Label, Tag, UserId};
use rusqlite::{Params, Row, params};

use crate::{Change, Error, Store, now};

pub(crate) const FOLDER: &str = "homes";

#[derive(Clone, Debug)]
pub struct Home {
    pub id: i64,
    pub app: String,
    pub user: UserId,
    pub folder: PathBuf,
    /// When, in seconds since 1970. None while it is the one that its user gets.
    pub set_aside: Option<i64>,
    pub label: Label,
}

impl Store {
    pub fn homes(&self) -> Result<Vec<Home>, Error> {
        self.homes_where("true", [])
    }

    /// The home that a user gets in an app. If she has none, a new one is named, but not made.
    pub fn home(&self, app: &str, user: UserId) -> Result<Home, Error> {
        loop {
            let hers = "app = ? AND user = ? AND set_aside IS NULL";
            if let Some(home) = self.homes_where(hers, params![app, user.0])?.pop() {
                return Ok(home);
            }
            // Her first is APP/USER, and each later one has a number too.
            let add = "INSERT INTO homes (app, user, folder) SELECT ?1, ?2, ?1 || '/' || ?2 || coalesce('-' || max(id), '')
                       FROM homes WHERE app = ?1 AND user = ?2 ON CONFLICT (app, user) WHERE set_aside IS NULL DO NOTHING";
            self.db.write(|db| db.execute(add, params![app, user.0]))?;
        }
    }

    pub fn homes_set_aside(&self) -> Result<Vec<i64>, Error> {
        let sql = "SELECT id FROM homes WHERE set_aside IS NOT NULL";
        self.db.read(|db| db.prepare_cached(sql)?.query_map([], |row| row.get(0))?.collect())
    }

    /// Joins `by` to a home's label, durably.
    pub fn raise_home(&self, home: i64, by: &Label) -> Result<(), Error> {
        self.db.write(|db| {
            let mut add = db.prepare_cached("INSERT OR IGNORE INTO home_tags VALUES (?, ?)")?;
            by.tags().try_for_each(|tag| add.execute(params![home, encode(tag)]).map(drop))
        })
    }

    fn homes_where(&self, condition: &str, values: impl Params) -> Result<Vec<Home>, Error> {
        let sql = format!(
            "SELECT id, app, user, folder, set_aside, (SELECT json_group_array(tag) FROM home_tags WHERE home = id)
             FROM homes WHERE {condition} ORDER BY id"
        );
        type Columns = (i64, String, i64, String, Option<i64>, String);
        let rows: Vec<Columns> = self.db.read(|db| {
            db.prepare_cached(&sql)?.query_map(values, |row: &Row<'_>| row.try_into())?.collect()
        })?;
        let home = |(id, app, user, folder, set_aside, tags): Columns| {
            let folder = self.state.join(FOLDER).join(folder);
            Ok(Home { id, app, user: UserId(user), folder, set_aside, label: decode_label(&tags)? })
        };
        rows.into_iter().map(home).collect()
    }
}

impl Change<'_> {
    /// Sets aside the home that a user gets in an app, if she has one.
    pub fn set_home_aside(&self, app: &str, user: UserId) -> Result<(), Error> {
        let sql = "UPDATE homes SET set_aside = ? WHERE app = ? AND user = ? AND set_aside IS NULL";
        self.run(sql, params![now(), app, user.0])?;
        self.revise()
    }

    /// Makes it the one that its user gets, and sets aside the one that she had.
    pub fn restore_home(&self, home: &Home) -> Result<(), Error> {
        self.set_home_aside(&home.app, home.user)?;
        self.run("UPDATE homes SET set_aside = NULL WHERE id = ?", [home.id]).map(drop)
    }
}

pub(crate) fn encode(tag: &Tag) -> String {
    match tag {
        Tag::Level(name) => format!("level:{name}"),
        Tag::Compartment(name) => format!("compartment:{name}"),
        Tag::Personal { category, person } => format!("person:{}:{category}", person.0),
    }
}

/// Reads a JSON array of encoded tags.
pub(crate) fn decode_label(json: &str) -> Result<Label, Error> {
    let decode = |text: &String| match text.split_once(':')? {
        ("level", name) => Some(Tag::Level(name.to_owned())),
        ("compartment", name) => Some(Tag::Compartment(name.to_owned())),
        ("person", rest) => {
            let (id, category) = rest.split_once(':')?;
            Some(Tag::Personal { category: category.to_owned(), person: UserId(id.parse().ok()?) })
        }
        _ => None,
    };
    let tags: Vec<String> = serde_json::from_str(json)?;
    tags.iter()
        .map(decode)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::Database("a stored tag is malformed".into()))
}
