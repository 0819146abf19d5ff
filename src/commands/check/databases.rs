//! Describes a database, and compares it with what `ppce db apply` would create.

use std::sync::Arc;

use config::Database;
use databases::Owner;
use errors::Error;
use identity::Accounts;
use policy::Rule;
use rows::{Advice, Private, Schema, Table};
use store::Store;

use super::policy::describe_label;
use crate::{operator, print};

/// Returns whether instances can use the database.
pub async fn check(database: &Arc<Database>, store: Option<Arc<Store>>) -> Result<bool, Error> {
    let place = database
        .url
        .as_ref()
        .map(|url| format!(" at {url}{}", if url.uses_tls() { ", over TLS" } else { "" }));
    outln!("database {}{}", database.name, place.unwrap_or_default())?;
    for table in &database.rules.tables {
        outln!("  table      {}: {}", table.name, describe_table(table))?;
    }
    for table in
        database.rules.tables.iter().filter(|table| table.private == Some(Private::Unlabelled))
    {
        outln!(
            "  trust      the rows of {} carry no label, so apps are trusted to keep personal data out of them",
            table.name
        )?;
    }
    for function in &database.rules.functions {
        outln!(
            "  trust      any user may run the function {function}, which ppce does not look into"
        )?;
    }
    let checked = compare(database, store).await;
    if let Err(error) = &checked {
        errln!("error: {error}");
    }
    Ok(checked.is_ok())
}

pub fn warn_of_schema(schema: &Schema<'_>) {
    for Advice { message, help } in schema.advice() {
        print::warn_with_help(message, help);
    }
}

async fn compare(database: &Arc<Database>, store: Option<Arc<Store>>) -> Result<(), Error> {
    let name = &database.name;
    let owner = Owner::connect(database).await?;
    let catalog = owner.catalog().await?;
    warn_of_schema(&owner.schema(&catalog)?);
    let verified = owner.verify().await?;
    owner.try_login(&verified).await?;
    let lacking = owner.roles_without_policy(&catalog).await?;
    if !lacking.is_empty() {
        print::warn_with_help(
            format_args!(
                "in database {name:?}, these roles have a grant but no policy, and see no rows: {}",
                lacking.join(", ")
            ),
            format_args!("run `ppce db apply {name}`"),
        );
    }
    let Some(store) = store else { return Ok(()) };
    let closed = owner.closed_links(&store).await?.len();
    owner.check_links(&Accounts { store, by: operator::actor() }).await?;
    if closed > 0 {
        print::warn_with_help(
            format_args!(
                "in database {name:?}, the rows of {closed} people are hidden, because they have no user"
            ),
            format_args!("`ppce db link {name}` says why"),
        );
    }
    Ok(())
}

fn describe_table(table: &Table) -> String {
    if table.private.is_some() {
        return "each user sees and writes their own rows".to_owned();
    }
    let personal = table.rules.categories.iter().map(|category| format!("{category}:PERSON"));
    let mut text = describe_label(&table.rules.label, personal);
    if !table.person.is_empty() {
        text += &format!(", by {}", table.person.join(" and "));
    }
    if let Some(column) = &table.except {
        text += &format!(", except where {column}");
    }
    format!("{text}; written by {}", Rule::either(&table.rules.write))
}
