//! `ppce home`.

use config::Config;
use errors::Error;
use http::Method;
use identity::{Accounts, UserDirectory};
use serde::Serialize;
use store::Home;
use test_server::pluralize;

use crate::cli::HomeCommand;
use crate::control::ControlClient;
use crate::registered_apps::add_registered;
use crate::{operator, print};

const LIST_HELP: &str = "`ppce home list` shows the ids";

#[derive(Serialize)]
struct HomeRow {
    id: i64,
    app: String,
    user: String,
    label: Vec<String>,
    /// When the home was set aside, in RFC 3339 format. Null for the user's current home.
    set_aside: Option<String>,
    path: String,
    /// Null unless the home is on one particular node of a cluster.
    node: Option<String>,
    /// The bytes on disk. Null if this process cannot read the home.
    size: Option<u64>,
}

pub async fn run(mut config: Config, command: HomeCommand) -> Result<(), Error> {
    let accounts = operator::accounts(&config)?;
    let homes = accounts.store.homes()?;
    let named = homes.iter().flat_map(|home| home.label.people().into_iter().chain([home.user]));
    let people = UserDirectory::load_some(&accounts.store, named)?;
    match command {
        HomeCommand::List(format) => list(homes, &people, format.json),
        HomeCommand::Delete { id } => {
            let unknown =
                || Error::not_found(format!("there is no home {id}")).with_help(LIST_HELP);
            let home = homes.iter().find(|home| home.id == id).ok_or_else(unknown)?;
            delete(&config, &accounts, home).await
        }
        HomeCommand::Adopt { node } => adopt(&config, &accounts, &node.to_ascii_lowercase()),
        HomeCommand::Restore { id } => {
            let unknown = || {
                Error::not_found(format!("no home {id} has been set aside")).with_help(LIST_HELP)
            };
            let home = homes
                .iter()
                .find(|home| home.id == id && home.set_aside.is_some())
                .ok_or_else(unknown)?;
            add_registered(&mut config, &accounts.store)?;
            admin::restore_home(&config, &accounts, &people, home)?;
            ControlClient::sync(&config).await
        }
    }
}

fn list(homes: Vec<Home>, people: &UserDirectory, json: bool) -> Result<(), Error> {
    let row = |home: Home| HomeRow {
        id: home.id,
        app: home.app,
        user: people.name_of(home.user),
        label: home.label.names(|id| people.name_of(id)),
        set_aside: home.set_aside.map(clock::rfc3339),
        path: home.directory.display().to_string(),
        size: store::directory_size(&home.directory).ok(),
        node: home.node,
    };
    let rows: Vec<HomeRow> = homes.into_iter().map(row).collect();
    print::list(&rows, json, ["ID", "APP", "USER", "SET ASIDE", "PATH", "SIZE", "LABEL"], |row| {
        let path = match &row.node {
            Some(node) => format!("{node}:{}", row.path),
            None => row.path.clone(),
        };
        [
            row.id.to_string(),
            row.app.clone(),
            row.user.clone(),
            row.set_aside.clone().unwrap_or_default(),
            path,
            row.size.map(print::size).unwrap_or_default(),
            row.label.join(", "),
        ]
    })
}

async fn delete(config: &Config, accounts: &Accounts, home: &Home) -> Result<(), Error> {
    admin::begin_home_deletion(config, accounts, home)?;
    // The instance that uses the home must have ended, or it could write to the directory again.
    if let Some(control) = ControlClient::connect_if_running(config).await? {
        control.send(Method::POST, "/control/settle", &()).await?;
    }
    Ok(accounts.store.delete_home(home)?)
}

fn adopt(config: &Config, accounts: &Accounts, node: &str) -> Result<(), Error> {
    if config.cluster.as_ref().is_none_or(|cluster| cluster.shared.is_some()) {
        return Err(Error::invalid(
            "only in a cluster without `shared` does a home belong to a node",
        ));
    }
    if cluster::serving_nodes(&accounts.store)?.iter().any(|serving| serving == node) {
        return Err(Error::conflict(format!("node {node:?} is serving"))
            .with_help("stop it, and then copy the directories"));
    }
    let (adopted, missing) = accounts.store.adopt_homes(node, &accounts.by)?;
    let summary =
        format!("adopted {}; {missing} of node {node:?} are not here", pluralize(adopted, "home"));
    if adopted == 0 {
        return Err(
            Error::not_found(summary).with_help("`ppce home list` shows the directories to copy")
        );
    }
    outln!("{summary}")
}
