//! `ppce db`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use config::{Config, Database};
use databases::{Linked, Owner, Plan, Removed};
use errors::{Error, Kind};
use identity::Accounts;
use test_server::pluralize;

use super::check::warn_of_schema;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::DbCommand;
use crate::control::ControlClient;
use crate::{operator, print};

/// Returns the exit status, which for `migrate` is that of its command.
pub async fn run(config: &Config, command: DbCommand) -> Result<u8, Error> {
    let database = config.database(command.database())?;
    let owner = Owner::connect(database).await?;
    let name = &database.name;
    match command {
        DbCommand::Init { .. } => init(config, &owner).await?,
        DbCommand::Plan { .. } => plan(&owner).await?,
        DbCommand::Apply { relink, .. } => apply(config, &owner, relink).await?,
        DbCommand::Migrate { command, .. } => return migrate(config, owner, &command).await,
        DbCommand::Remove { purge, .. } => {
            log(&operator::accounts(config)?, "db remove", name)?;
            match owner.remove(purge).await? {
                Removed::Nothing => outln!("database {name} has nothing of ppce's")?,
                Removed::Everything => {
                    outln!("removed the roles, grants and policies from database {name}")?
                }
                Removed::AllButState => outln!(
                    "removed the roles, grants and policies from database {name}\n\
                     kept the schema ppce_rls, which has labels or links that `apply` could not make again; \
                     --purge drops it"
                )?,
            }
        }
        DbCommand::Link { person: Some(person), user: Some(user), row, .. } => {
            let accounts = operator::accounts(config)?;
            let user = accounts.find(&user)?;
            owner.verify().await?;
            let entry =
                accounts.by.manages("db link", format!("{person} in {name} to {}", user.name));
            accounts.store.log().append(&[entry.about(user.id)])?;
            owner.link(&person, row.as_deref(), &user).await?;
            outln!("the rows of {person:?} are now about the user {}", user.name)?;
        }
        DbCommand::Link { format, .. } => {
            let accounts = operator::accounts(config)?;
            owner.verify().await?;
            link_waiting(config, &owner, &accounts).await?;
            let closed = owner.closed_links(&accounts.store).await?;
            print::list(&closed, format.json, ["NAME", "ROW", "REASON"], |link| {
                [link.name.clone(), link.row.clone().unwrap_or_default(), link.reason.to_owned()]
            })?;
        }
    }
    Ok(0)
}

async fn init(config: &Config, owner: &Owner) -> Result<(), Error> {
    let catalog = owner.catalog().await?;
    let proposal = databases::propose(&owner.settings, &catalog, &config.policy);
    outln!("{}", proposal.toml.trim_end())?;
    if let Ok(schema) = rows::Schema::new(&proposal.rules, &catalog) {
        warn_of_schema(&schema);
    }
    Ok(())
}

async fn plan(owner: &Owner) -> Result<(), Error> {
    let Plan { catalog, steps, login_role, replaces } = owner.plan().await?;
    let name = &owner.settings.name;
    outln!(
        "-- `ppce db apply {name}` runs this in one transaction, and gives {login_role} a random password."
    )?;
    outln!(
        "-- pg_hba.conf must let that role in. Other roles keep their access through policies that name them,"
    )?;
    outln!(
        "-- but pg_dump must run as the owner from now on, because it refuses a table with row-level security."
    )?;
    outln!("\n{}", rows::STATE_SQL)?;
    if replaces {
        outln!("{}", rows::TEARDOWN_SQL)?;
    }
    for step in steps {
        outln!("-- {}\n{}", step.subject.escape_debug(), step.sql)?;
    }
    warn_of_schema(&owner.schema(&catalog)?);
    Ok(())
}

async fn apply(config: &Config, owner: &Owner, relink: bool) -> Result<(), Error> {
    let Database { name, rules, .. } = &*owner.settings;
    if rules.tables.is_empty() {
        return Err(Error::invalid(format!("database {name:?} has no `tables`"))
            .with_help(format!("`ppce db init {name}` proposes them")));
    }
    let accounts = operator::accounts(config)?;
    // The settings must fit the schema before anything is changed.
    owner.plan().await?;
    log(&accounts, if relink { "db relink" } else { "db apply" }, name)?;
    owner.apply(&accounts, relink).await?;
    outln!(
        "applied the policies for {} of database {name}",
        pluralize(rules.tables.len(), "table")
    )?;
    let Linked { linked, added, .. } = link_waiting(config, owner, &accounts).await?;
    if linked > 0 {
        outln!(
            "linked {linked} of its people to users, of whom {added} are new and cannot sign in"
        )?;
    }
    let closed = owner.closed_links(&accounts.store).await?.len();
    if closed > 0 {
        print::warn_with_help(
            format_args!(
                "the rows of {closed} of its people are hidden, because they have no user"
            ),
            format_args!("`ppce db link {name}` says why"),
        );
    }
    Ok(())
}

async fn link_waiting(
    config: &Config,
    owner: &Owner,
    accounts: &Accounts,
) -> Result<Linked, Error> {
    let linked = owner.link_waiting(accounts).await?;
    ControlClient::sync(config).await.map(|()| linked)
}

/// The policies are applied again even if the command fails, so that the app can go on.
async fn migrate(config: &Config, owner: Owner, command: &[String]) -> Result<u8, Error> {
    let database: Arc<Database> = owner.settings.clone();
    let name = &database.name;
    log(&operator::accounts(config)?, "db migrate", name)?;
    let stays_closed = |error: Error| {
        let help = error.help().map(|help| format!("{help}; then ")).unwrap_or_default();
        error.with_help(format!("{help}`ppce db apply {name}` opens the database, which is closed to instances until then"))
    };
    owner.close_for_migration().await.map_err(stays_closed)?;
    drop(owner);
    let mut child = std::process::Command::new(&command[0]);
    child.args(&command[1..]).env_remove("PGHOSTADDR").env_remove("PGSERVICE");
    for (name, value) in database.url.iter().flat_map(|url| url.variables(database.ca.as_deref())) {
        child.env(name, OsStr::from_bytes(&value));
    }
    // Ctrl-C then ends only the command.
    let _signals = signal(SignalKind::interrupt())?;
    let status = tasks::blocking(move || child.status()).await;
    if database.rules.tables.is_empty() {
        errln!("database {name} has no `tables` yet; `ppce db init {name}` proposes them");
    } else {
        let reopen = async { apply(config, &Owner::connect(&database).await?, false).await };
        reopen.await.map_err(stays_closed)?;
    }
    let status = status.map_err(|error| {
        Error::wrap(Kind::NotFound, error).prefixed(format_args!("cannot run {:?}", command[0]))
    })?;
    if !status.success() {
        errln!("error: the command has failed ({status})");
    }
    Ok(status.code().map_or(1, |code| code as u8))
}

fn log(accounts: &Accounts, action: &str, name: &str) -> Result<(), Error> {
    Ok(accounts.store.log().append(&[accounts.by.manages(action, name)]).map(drop)?)
}
