//! The settings of an app's own PostgreSQL database, and of its tables.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use policy::Policy;
use rows::{PeopleColumn, Private, Table};

use crate::context::{Context, DatabaseAddress, Databases};
use crate::database_url::DatabaseUrl;
use crate::error::Invalid;
use crate::policy_tables::{self, Guarded};
use crate::spec::{Columns, DatabaseSpec, Switch, TableSpec, Text};
use crate::values::number;
use crate::{names, units};

const MAX_TABLES: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Database {
    pub name: String,
    pub url_file: PathBuf,
    /// The error is kept until the URL is needed, so that other commands work without the file.
    pub url: Result<DatabaseUrl, Invalid>,
    /// The certificate authorities for the server, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The most connections from one node, the owner's included.
    pub max_connections: u32,
    /// How long the server may be silent during a statement.
    pub timeout: Duration,
    /// The table and the column in `people`, whether or not that table is declared yet.
    pub people: Option<(String, String)>,
    pub rules: rows::Database,
    /// The schema with a scratch copy of the tables, which is used in their place. No key sets this; only a
    /// throwaway server does.
    pub scratch: Option<String>,
    address: DatabaseAddress,
}

impl Database {
    pub(crate) fn new(
        name: &str,
        spec: &DatabaseSpec,
        context: &Context<'_>,
    ) -> Result<Database, Invalid> {
        names::plain(name)?;
        let is_table =
            |other: &&String| other.split_once('.').is_some_and(|(start, _)| start == name);
        if name.contains('.') || context.policy.collections.keys().any(|other| is_table(&other)) {
            return Err(Invalid::new(
                "url_file",
                "a table is named DATABASE.TABLE, which would be ambiguous",
            )
            .help("choose a name that has no dot, and that no collection's name starts with"));
        }
        if context.policy.services.contains_key(name) {
            return Err(Invalid::new("url_file", format!("{name:?} is also a service"))
                .help("`uses` names both kinds, so give one of them another name"));
        }
        let help = "name a file that holds the URL of the database's owner";
        let url_file =
            context.path(spec.url_file.as_ref().ok_or_else(|| Invalid::missing("url_file", help))?);
        let url = DatabaseUrl::read(&url_file).map_err(|invalid| invalid.within("databases", name));
        if spec.port == Some(0) {
            return Err(Invalid::new("port", "0 is not a port").help("leave it out"));
        }
        let example = "write people = \"TABLE.COLUMN\", such as \"auth_user.username\"";
        let people = spec.people.as_deref().map(|text| {
            text.rsplit_once('.')
                .ok_or_else(|| Invalid::new("people", "it names no column").help(example))
        });
        let people = people.transpose()?;
        let known = url.as_ref().ok();
        let ca = spec.ca.as_deref().or_else(|| known?.ca.as_ref()?.to_str());
        Ok(Database {
            name: name.to_owned(),
            url_file,
            ca: ca.map(|file| context.path(file)),
            max_connections: number("max_connections", spec.max_connections, 20, 2..=10_000)?,
            timeout: units::duration("timeout", spec.timeout.as_ref(), 300)?,
            people: people.map(|(table, column)| (table.to_owned(), column.to_owned())),
            rules: rules(spec, people, context.policy)?,
            scratch: None,
            address: DatabaseAddress {
                host: known.and_then(DatabaseUrl::remote_host),
                port: spec.port.or(known.map(DatabaseUrl::port)).unwrap_or(5432),
                has_port: spec.port.is_some(),
                name: known.map_or(name, DatabaseUrl::database).to_owned(),
            },
            url,
        })
    }

    /// Adapts ppce's own SQL to a scratch copy, which has its own two schemas for ppce's objects.
    pub fn localize<'a>(&self, sql: &'a str) -> Cow<'a, str> {
        let Some(scratch) = &self.scratch else { return sql.into() };
        sql.replace("ppce_rls", &format!("{scratch}_rls"))
            .replace("ppce_commit", &format!("{scratch}_commit"))
            .into()
    }
}

impl Databases for BTreeMap<String, Arc<Database>> {
    fn names(&self) -> Vec<&str> {
        self.keys().map(String::as_str).collect()
    }

    fn address_of(&self, name: &str) -> Option<&DatabaseAddress> {
        Some(&self.get(name)?.address)
    }
}

fn rules(
    spec: &DatabaseSpec,
    people: Option<(&str, &str)>,
    policy: &Policy,
) -> Result<rows::Database, Invalid> {
    if spec.tables.len() > MAX_TABLES {
        return Err(Invalid::new("tables", format!("there are more than {MAX_TABLES} tables")));
    }
    let mut database = rows::Database {
        functions: spec.functions.iter().cloned().collect(),
        ..Default::default()
    };
    for (name, spec) in &spec.tables {
        let column = people.filter(|(table, _)| table == name).map(|(_, column)| column);
        if let Some(column) = column {
            database.people =
                Some(PeopleColumn { table: database.tables.len(), column: column.to_owned() });
        }
        let table =
            table(name, spec, column, policy).map_err(|invalid| invalid.within("tables", name))?;
        database.tables.push(table);
    }
    // Without any table, `ppce db init` has yet to be run.
    match people {
        Some((table, _)) if database.people.is_none() && !database.tables.is_empty() => {
            Err(Invalid::new("people", format!("the table {table:?} is not declared"))
                .help("add it to `tables`, under the same name"))
        }
        _ => Ok(database),
    }
}

/// `name_column` is set for the `people` table.
fn table(
    name: &str,
    spec: &TableSpec,
    name_column: Option<&str>,
    policy: &Policy,
) -> Result<Table, Invalid> {
    let private = match &spec.private {
        None | Some(Switch::Flag(false)) => None,
        Some(Switch::Flag(true)) => Some(Private::Labelled),
        Some(Switch::Set(Text(word))) if word == "unlabelled" => Some(Private::Unlabelled),
        Some(Switch::Set(Text(word))) => {
            return Err(Invalid::new("private", format!("unknown value {word:?}"))
                .help("write true or \"unlabelled\""));
        }
    };
    if private.is_some() {
        let has_more = spec.label.is_some()
            || spec.person.is_some()
            || spec.except.is_some()
            || !spec.write.is_empty();
        if has_more || name_column.is_some() {
            return Err(Invalid::new("private", "each row of a private table belongs to the user who wrote it")
                .help("remove `label`, `person`, `except` and `write`; the `people` table cannot be private"));
        }
        return Ok(Table { name: name.to_owned(), private, ..Table::default() });
    }
    let person = match &spec.person {
        Some(Columns::One(column)) => vec![column.clone()],
        Some(Columns::Many(columns)) => columns.clone(),
        None => name_column.map(str::to_owned).into_iter().collect(),
    };
    if let Some(column) = name_column.filter(|column| person != [*column]) {
        return Err(Invalid::new(
            "person",
            "each row of the `people` table is about the person whom it names",
        )
        .help(format!("write person = {column:?}")));
    }
    let mut rules = policy_tables::labelled(policy, spec.label.as_ref())?;
    rules.write =
        policy_tables::rules("write", &spec.write, Guarded::personal_if(!person.is_empty()))?;
    if !rules.categories.is_empty() && person.is_empty() {
        return Err(Invalid::missing(
            "person",
            "the label has a category, so name the column that says whose row it is",
        ));
    }
    if rules.categories.is_empty() && spec.except.is_some() {
        return Err(Invalid::new("except", "the label has no category to make an exception to")
            .help("remove it"));
    }
    Ok(Table { name: name.to_owned(), rules, person, except: spec.except.clone(), private: None })
}
