//! A scratch copy of the declared tables, for a throwaway server with made-up users.
//!
//! It is a schema in the same database, so it needs no right that `ppce db apply` does not. It has its own
//! roles and policies, and no rows but those of tables that every user may read.

use std::collections::BTreeSet;
use std::sync::Arc;

use errors::Error;
use postgres_protocol::escape::escape_identifier as quote;
use rows::{Catalog, Relation, RelationKind, Table};

use crate::apply::random;
use crate::owner::Owner;

const MAX_COPIED_ROWS: usize = 10_000;

pub struct Scratch {
    /// It holds an advisory lock, which tells this copy from one that a killed process has left behind.
    pub(crate) owner: Owner,
    /// The tables as they are really declared, under their names in the copy.
    pub(crate) declared: rows::Database,
}

impl Scratch {
    /// Copies the tables that `real` declares, and applies `rules` to the copies.
    pub async fn create(
        real: &Arc<config::Database>,
        rules: &rows::Database,
    ) -> Result<Scratch, Error> {
        let original = Owner::connect(real).await?;
        let catalog = original.catalog().await?;
        let relations: Vec<&Relation> = original.schema(&catalog)?.relations().collect();
        let renamed = |rules: &rows::Database| {
            let rename = |(table, relation): (&Table, &&Relation)| Table {
                name: relation.name.clone(),
                ..table.clone()
            };
            rows::Database {
                tables: rules.tables.iter().zip(&relations).map(rename).collect(),
                ..rules.clone()
            }
        };
        let sql = "SELECT nspname::text FROM pg_namespace
            WHERE CASE WHEN nspname ~ '^ppce_scratch_[0-9a-f]+$' THEN pg_try_advisory_lock(hashtext(nspname)) END";
        for abandoned in original.query(sql, &[]).await? {
            remove(&connect(real, abandoned.get(0), rules.clone()).await?).await?;
        }

        let name = format!("ppce_scratch_{}", &random()?[..12]);
        let scratch = Scratch {
            owner: connect(real, name.clone(), renamed(rules)).await?,
            declared: renamed(&real.rules),
        };
        scratch.owner.query("SELECT pg_advisory_lock(hashtext($1))", &[&name]).await?;
        let fill = async {
            scratch.owner.run(&copy_script(&original, &catalog, &relations, &name).await?).await?;
            scratch.owner.apply_first().await
        };
        match fill.await {
            Ok(()) => Ok(scratch),
            Err(error) => {
                remove(&scratch.owner).await.and(Err(error.prefixed("cannot make a scratch copy")))
            }
        }
    }

    pub fn settings(&self) -> &Arc<config::Database> {
        &self.owner.settings
    }

    pub async fn remove_all(all: Vec<Scratch>) -> Result<(), Error> {
        for scratch in all {
            remove(&scratch.owner).await?;
        }
        Ok(())
    }
}

/// The relations that have a `person`, or a chain of foreign keys to one that has.
pub(crate) fn about_people(catalog: &Catalog, rules: &rows::Database) -> BTreeSet<u32> {
    let with_person = rules.tables.iter().filter(|table| !table.person.is_empty());
    let mut found: BTreeSet<u32> =
        with_person.filter_map(|table| Some(catalog.find(&table.name)?.oid)).collect();
    loop {
        let refers = |relation: &&Relation| {
            relation.foreign_keys.iter().any(|key| found.contains(&key.target))
        };
        let more: BTreeSet<u32> =
            catalog.relations.iter().filter(refers).map(|relation| relation.oid).collect();
        if more.is_subset(&found) {
            return found;
        }
        found.extend(more);
    }
}

async fn connect(
    real: &config::Database,
    name: String,
    rules: rows::Database,
) -> Result<Owner, Error> {
    let mut settings = real.clone();
    (settings.scratch, settings.rules) = (Some(name), rules);
    Owner::connect(&Arc::new(settings)).await
}

async fn remove(owner: &Owner) -> Result<(), Error> {
    let Some(name) = &owner.settings.scratch else { return Ok(()) };
    owner.remove(true).await?;
    owner.run(&format!("DROP SCHEMA IF EXISTS {name} CASCADE")).await
}

/// Triggers and check constraints are left out. A trigger could write to the real tables.
async fn copy_script(
    original: &Owner,
    catalog: &Catalog,
    relations: &[&Relation],
    schema: &str,
) -> Result<String, Error> {
    let rules = &original.settings.rules;
    let personal = about_people(catalog, rules);
    let copy_of = |relation: &Relation| format!("{schema}.{}", quote(&relation.name));
    let list =
        |names: &[String]| names.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
    let (mut tables, mut keys) = (format!("CREATE SCHEMA {schema};\n"), String::new());
    for (declared, relation) in
        rules.tables.iter().zip(relations).filter(|(_, it)| it.kind != RelationKind::View)
    {
        let (copy, source) = (copy_of(relation), relation.sql_name());
        tables +=
            &format!("CREATE TABLE {copy} (LIKE {source} INCLUDING ALL EXCLUDING CONSTRAINTS);\n");
        let is_copied = relation.kind == RelationKind::Table
            && !declared.is_filtered()
            && !personal.contains(&relation.oid);
        if is_copied {
            let stored: Vec<String> = relation
                .columns
                .iter()
                .filter(|it| !it.is_generated)
                .map(|it| it.name.clone())
                .collect();
            let stored = list(&stored);
            tables += &format!(
                "INSERT INTO {copy} ({stored}) OVERRIDING SYSTEM VALUE SELECT {stored} FROM {source} LIMIT {MAX_COPIED_ROWS};\n"
            );
        }
        // A default that calls a function of the app's could reach the real tables.
        let sql = "SELECT DISTINCT attname::text, attnum = ANY (conkey) IS TRUE FROM pg_attrdef AS d
            JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
            JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_proc'::regclass
            JOIN pg_proc AS f ON f.oid = refobjid AND provolatile <> 'i'
            LEFT JOIN pg_constraint ON conrelid = adrelid AND contype = 'p'
            WHERE adrelid = $1 AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = f.oid AND deptype = 'e')";
        for row in original.query(sql, &[&relation.oid]).await? {
            let alter = format!("ALTER TABLE {copy} ALTER {}", quote(row.get(0)));
            tables += &format!("{alter} DROP DEFAULT;\n");
            if !row.get::<_, bool>(1) {
                tables += &format!("{alter} DROP NOT NULL;\n");
            }
        }
        // A copied default would draw from the real sequence, so each such column gets a new one.
        let sql = "SELECT attname::text, attidentity <> '' FROM pg_attribute
            LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
            WHERE attrelid = $1 AND NOT attisdropped AND (attidentity <> '' OR pg_get_expr(adbin, adrelid) ~ 'nextval')";
        for (position, row) in original.query(sql, &[&relation.oid]).await?.iter().enumerate() {
            let (column, sequence) =
                (quote(row.get(0)), format!("{schema}.sequence_{}_{position}", relation.oid));
            let start = if is_copied { " START 1000000" } else { "" };
            tables += &format!(
                "CREATE SEQUENCE {sequence}{start};\nALTER TABLE {copy} ALTER {column} DROP IDENTITY IF EXISTS;\n\
                 ALTER TABLE {copy} ALTER {column} SET DEFAULT nextval('{sequence}');\n"
            );
        }
        for key in &relation.foreign_keys {
            let Some(target) = relations.iter().find(|target| target.oid == key.target) else {
                continue;
            };
            let action = if key.cascades { "ON DELETE CASCADE" } else { "" };
            keys += &format!(
                "ALTER TABLE {copy} ADD FOREIGN KEY ({}) REFERENCES {} ({}) {action} DEFERRABLE INITIALLY DEFERRED NOT VALID;\n",
                list(&key.columns),
                copy_of(target),
                list(&key.target_columns)
            );
        }
    }
    // A view's text leaves out the schemas of the search path, so under the copy's it names the copies.
    let mut views: Vec<&&Relation> =
        relations.iter().filter(|it| it.kind == RelationKind::View).collect();
    views.sort_by_key(|view| view.oid);
    for view in views {
        let definition = original.query_one("SELECT pg_get_viewdef($1::oid)", &[&view.oid]).await?;
        keys += &format!("CREATE VIEW {} AS {}\n", copy_of(view), definition.get::<_, &str>(0));
    }
    Ok(tables + &keys)
}
