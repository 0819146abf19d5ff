//! Plants rows for made-up people in a scratch copy.

use std::collections::{BTreeSet, HashMap};

use errors::Error;
use postgres_protocol::escape::{escape_identifier as quote, escape_literal};
use rows::{Catalog, Column, Relation, RelationKind, Table};

use crate::scratch::{Scratch, about_people};

pub struct TrialPerson<'a> {
    pub name: &'a str,
    /// Goes into each text column of the person's rows that is long enough.
    pub marker: &'a str,
}

/// The rows that have been planted for one person, as JSON, by table.
type Planted = HashMap<u32, serde_json::Value>;

impl Scratch {
    /// Gives each person a row in every table that leads to a person, whether or not it is declared as
    /// personal. The first person's rows get the id 1. Returns why some tables have no such rows.
    pub async fn plant(&self, people: &[TrialPerson<'_>]) -> Result<BTreeSet<String>, Error> {
        let catalog = self.owner.catalog().await?;
        let personal = about_people(&catalog, &self.declared);
        let tables = self.declared.tables.iter().filter(|table| table.private.is_none());
        let tables = tables.filter_map(|table| Some((table, catalog.find(&table.name)?)));
        let ordered =
            parents_first(tables.filter(|(_, it)| it.kind == RelationKind::Table).collect());
        let mut problems = BTreeSet::new();
        for (number, person) in (1..).zip(people) {
            let mut planted = Planted::new();
            for (table, relation) in &ordered {
                // Another table gets a row only if it is empty, for required foreign keys to refer to.
                let filler = TrialPerson { name: "filler", marker: "filler" };
                let is_personal = personal.contains(&relation.oid);
                let person = if is_personal { person } else { &filler };
                let inserted = self
                    .insert(&catalog, (table, relation), (person, number), &planted, is_personal)
                    .await;
                match inserted {
                    Ok(row) => {
                        planted.extend(row.filter(|_| is_personal).map(|row| (relation.oid, row)))
                    }
                    Err(error) if is_personal => {
                        _ = problems.insert(format!(
                            "no row was planted in {}: {}",
                            table.name,
                            error.message()
                        ))
                    }
                    Err(_) => {}
                }
            }
        }
        Ok(problems)
    }

    async fn insert(
        &self,
        catalog: &Catalog,
        (table, relation): (&Table, &Relation),
        (person, number): (&TrialPerson<'_>, usize),
        planted: &Planted,
        is_personal: bool,
    ) -> Result<Option<serde_json::Value>, Error> {
        let sql = "SELECT attname::text FROM pg_attribute WHERE attrelid = $1 AND atttypmod - 4 BETWEEN 0 AND $2";
        let short = self.owner.query(sql, &[&relation.oid, &(person.marker.len() as i32)]).await?;
        let value = |column: &Column| {
            let typed = |text: &str| Some(format!("{}::{}", escape_literal(text), column.sql_type));
            let mut keys = relation.foreign_keys.iter();
            let referred = keys.find_map(|key| {
                Some((key, key.columns.iter().position(|name| *name == column.name)?))
            });
            if let Some((key, position)) = referred {
                let name = &key.target_columns[position];
                return match planted.get(&key.target).map(|row| &row[name]) {
                    Some(serde_json::Value::String(text)) => typed(text),
                    Some(other) => typed(&other.to_string()),
                    None => (catalog.relation(key.target).filter(|_| column.is_required)).map(
                        |target| {
                            format!("(SELECT {} FROM {} LIMIT 1)", quote(name), target.sql_name())
                        },
                    ),
                };
            }
            match column {
                _ if table.person.contains(&column.name) => typed(person.name),
                _ if table.except.as_ref() == Some(&column.name) => typed("false"),
                Column { is_generated: true, .. } | Column { has_default: true, .. }
                    if !column.is_text() || column.is_generated =>
                {
                    None
                }
                _ if column.is_text()
                    && short.iter().all(|row| row.get::<_, &str>(0) != column.name) =>
                {
                    typed(person.marker)
                }
                _ => column.is_required.then(|| any_value(column, person.marker, number)),
            }
        };
        let (names, values): (Vec<String>, Vec<String>) = relation
            .columns
            .iter()
            .filter_map(|column| Some((quote(&column.name), value(column)?)))
            .unzip();
        let name = relation.sql_name();
        let columns =
            if names.is_empty() { String::new() } else { format!("({})", names.join(", ")) };
        let sql = format!(
            "INSERT INTO {name} AS ppce_row {columns} SELECT {} WHERE {is_personal} OR NOT EXISTS (SELECT FROM {name})
             RETURNING to_jsonb(ppce_row)::text",
            values.join(", ")
        );
        Ok(self
            .owner
            .query(&sql, &[])
            .await?
            .first()
            .and_then(|row| serde_json::from_str(row.get(0)).ok()))
    }
}

fn any_value(column: &Column, marker: &str, number: usize) -> String {
    let text = match &*column.base_type {
        // An app would refuse a user who is not active, and treat an admin differently.
        "bool" => ["active", "enabled"].iter().any(|word| column.name.contains(word)).to_string(),
        "date" | "timestamp" | "timestamptz" => format!("2020-01-0{number}"),
        "time" | "timetz" | "interval" => format!("0{number}:00"),
        "uuid" => format!("{number:032}"),
        "json" | "jsonb" => format!("{{\"text\": \"{marker}\"}}"),
        "inet" => format!("192.0.2.{number}"),
        "bytea" | "tsvector" => marker.to_owned(),
        array if array.starts_with('_') => "{}".to_owned(),
        "numeric" | "float4" | "float8" | "money" => number.to_string(),
        _ if column.is_integer() || column.is_text() => number.to_string(),
        _ => return format!("enum_first(NULL::{})", column.sql_type),
    };
    format!("{}::{}", escape_literal(&text), column.sql_type)
}

/// In a cycle of foreign keys, a table with an optional one goes first.
fn parents_first<'a>(mut left: Vec<(&'a Table, &'a Relation)>) -> Vec<(&'a Table, &'a Relation)> {
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let waits = |relation: &Relation, only_required: bool| {
            relation.foreign_keys.iter().any(|key| {
                let is_required = key
                    .columns
                    .iter()
                    .filter_map(|name| relation.column(name))
                    .any(|it| it.is_required);
                key.target != relation.oid
                    && (is_required || !only_required)
                    && left.iter().any(|(_, it)| it.oid == key.target)
            })
        };
        let next = [false, true]
            .into_iter()
            .find_map(|only_required| left.iter().position(|(_, it)| !waits(it, only_required)));
        ordered.push(left.remove(next.unwrap_or(0)));
    }
    ordered
}
