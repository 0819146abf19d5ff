//! `ppce user`.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use config::Config;
use errors::{Error, Kind};
use identity::{Accounts, Fields, UserDirectory};
use serde::Serialize;
use store::Person;

use super::imports;
use crate::cli::{UserArgs, UserCommand};
use crate::control::ControlClient;
use crate::{operator, print};

#[derive(Serialize)]
struct UserRow {
    name: String,
    level: String,
    roles: Vec<String>,
    aliases: Vec<String>,
    subject: Option<String>,
    disabled: bool,
    /// The bytes that count against the user's `record_quota`.
    stored: u64,
}

pub async fn run(config: &Config, command: UserCommand) -> Result<(), Error> {
    let accounts = operator::accounts(config)?;
    let editor = operator::editor(&accounts, config);

    match command {
        UserCommand::Add(args) => {
            let fields = parse_fields(config, &args)?;
            let hint = if fields.password.is_none() && fields.subject.is_none() {
                ", with no password: create a token, or see `ppce user set --help`"
            } else {
                ""
            };
            errln!("added {}{hint}", editor.add_user(args.name, fields).await?.name);
        }
        UserCommand::Set { fields: args, no_roles, no_aliases } => {
            let mut fields = parse_fields(config, &args)?;
            if no_roles {
                fields.roles = Some(Default::default());
            }
            if no_aliases {
                fields.aliases = Some(Default::default());
            }
            if fields.level.is_none()
                && fields.aliases.is_none()
                && fields.roles.is_none()
                && fields.password.is_none()
                && fields.subject.is_none()
            {
                return Err(Error::invalid("there is nothing to set")
                    .with_help("see `ppce user set --help`"));
            }
            editor.set_user(args.name, fields).await?;
        }
        UserCommand::Disable { name } => {
            editor.set_user(name, Fields { disabled: Some(true), ..Fields::default() }).await?
        }
        UserCommand::Enable { name } => {
            editor.set_user(name, Fields { disabled: Some(false), ..Fields::default() }).await?
        }
        UserCommand::Remove { name } => {
            let id = editor.remove_user(name).await?.id;
            if !accounts.store.record_sets_of(id)?.is_empty() {
                errln!(
                    "the user's records stay, out of every app's reach; `ppce data erase --id {}` \
                     erases them",
                    id.0
                );
            }
        }
        UserCommand::Import(source) => {
            imports::users(config, &source)?;
            ControlClient::sync(config).await?;
        }
        UserCommand::List(format) => list(config, &accounts, format.json)?,
    }
    Ok(())
}

fn list(config: &Config, accounts: &Accounts, json: bool) -> Result<(), Error> {
    let mut subjects = HashMap::new();
    if let Some(oidc) = &config.oidc {
        subjects.extend(accounts.store.subjects(&oidc.issuer)?);
    }
    let usage = accounts.store.usage()?;
    let people = UserDirectory::load(&accounts.store)?;
    let rows = people.people(None).cloned().map(|Person { user, aliases, .. }| UserRow {
        aliases: aliases.into_iter().collect(),
        level: config.policy.effective_level(user.level.as_deref()).to_owned(),
        subject: subjects.remove(&user.id),
        disabled: user.disabled,
        stored: usage.get(&user.id).copied().unwrap_or(0),
        name: user.name,
        roles: user.roles.into_iter().collect(),
    });
    let rows: Vec<UserRow> = rows.collect();
    print::list(&rows, json, ["NAME", "LEVEL", "ROLES", "STORED", "STATE", "ALIASES"], |row| {
        let state = if row.disabled { "disabled" } else { "enabled" }.to_owned();
        [
            row.name.clone(),
            row.level.clone(),
            row.roles.join(", "),
            print::size(row.stored),
            state,
            row.aliases.join(", "),
        ]
    })
}

/// Collects the fields that the arguments set. This reads the password if a flag asks for that.
fn parse_fields(config: &Config, args: &UserArgs) -> Result<Fields, Error> {
    let subject = match (&args.subject, &config.oidc) {
        (Some(_), None) => {
            return Err(Error::invalid("--subject needs [oidc] in the configuration"));
        }
        (subject, oidc) => oidc.as_ref().map(|oidc| oidc.issuer.clone()).zip(subject.clone()),
    };
    let password = if args.password_stdin {
        Some(read_password()?)
    } else if args.ask_password {
        Some(ask_password()?)
    } else {
        None
    };
    let roles = (!args.roles.is_empty()).then(|| args.roles.iter().cloned().collect());
    let aliases = (!args.aliases.is_empty()).then(|| args.aliases.iter().cloned().collect());
    Ok(Fields { level: args.level.clone(), roles, aliases, password, subject, disabled: None })
}

fn read_password() -> Result<String, Error> {
    let mut line = String::new();
    let read = std::io::stdin().lock().take(64 << 10).read_line(&mut line);
    read.map_err(|error| Error::wrap(Kind::Invalid, error).prefixed("cannot read the password"))?;
    Ok(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

fn ask_password() -> Result<String, Error> {
    let ask = |prompt| {
        rpassword::prompt_password(prompt).map_err(|error| {
            Error::wrap(Kind::Invalid, error)
                .prefixed("cannot ask for the password")
                .with_help("use --password-stdin")
        })
    };
    let password = ask("Password: ")?;
    if ask("Again: ")? == password {
        Ok(password)
    } else {
        Err(Error::invalid("the two passwords differ"))
    }
}
