//! The part of a leak test that concerns the app's databases: it plants rows for the made-up users, and
//! reads every table as the second of them.

use std::sync::Arc;

use config::Config;
use databases::TrialPerson;
use errors::{Context, Error};
use policy::{Collection, Label, Rule};
use rows::Table;
use test_server::TestServer;
use tokio_postgres::NoTls;

use crate::findings::LeakFindings;
use crate::users::TestUsers;

/// Which policies a test server's databases have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Policies {
    AsConfigured,
    /// Every made-up user reads and writes every row, as behind an ordinary server.
    None,
}

pub(crate) fn open_all(config: &mut Config, label: &Label, users: &TestUsers) {
    let everybody = users.all().map(|user| Rule::User(user.name.clone())).to_vec();
    for database in config.databases.values_mut() {
        let rules = &mut Arc::make_mut(database).rules;
        rules.people = None;
        for table in &mut rules.tables {
            let open = Collection {
                label: label.clone(),
                write: everybody.clone(),
                ..Collection::default()
            };
            let rules = if table.is_writable() { open } else { Collection::default() };
            *table = Table { name: table.name.clone(), rules, ..Table::default() };
        }
    }
}

/// Returns why some tables have no rows of the users.
pub(crate) async fn plant(server: &TestServer, users: &TestUsers) -> Result<Vec<String>, Error> {
    let people = users.all().map(|user| TrialPerson { name: &user.name, marker: &user.marker });
    let mut problems = Vec::new();
    for scratch in &server.scratches {
        problems.extend(scratch.plant(&people).await?);
    }
    Ok(problems)
}

/// This is the most that an SQL injection in the app could get at.
pub(crate) async fn search(
    server: &TestServer,
    config: &Config,
    users: &TestUsers,
    findings: &mut LeakFindings,
) -> Result<(), Error> {
    for name in &server.app.policy.databases {
        let stream = server.server.dispatcher.open_database_as(
            &server.app.name,
            &users.second.name,
            name,
        )?;
        let connected = tokio_postgres::Config::new().user("app").connect_raw(stream, NoTls).await;
        let (client, connection) =
            connected.context(format_args!("connect to the copy of database {name:?}"))?;
        tokio::spawn(connection);
        for table in &config.database(name)?.rules.tables {
            let sql = format!(
                "SELECT FROM \"{}\" AS found WHERE strpos(found::text, $1) > 0",
                table.name.replace('"', "\"\"")
            );
            let rows = client
                .query(&sql, &[&users.first.marker])
                .await
                .context(format_args!("read the table {}", table.name))?;
            findings.tables += 1;
            findings.in_tables.extend((!rows.is_empty()).then(|| format!("{name}.{}", table.name)));
        }
    }
    Ok(())
}
