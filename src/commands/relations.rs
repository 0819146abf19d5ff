//! `ppce relation`, `ppce consent` and `ppce emergency`.

use config::Config;
use errors::Error;
use identity::UserDirectory;
use policy::UserId;
use serde::Serialize;
use store::Store;

use crate::cli::{
    ConsentArgs, ConsentCommand, EmergencyCommand, ListFilter, RelationArgs, RelationCommand,
};
use crate::operator::{accounts, editor};
use crate::print;

#[derive(Serialize)]
struct RelationRow<'a> {
    user: &'a str,
    relation: &'a str,
    person: &'a str,
}

#[derive(Serialize)]
struct ConsentRow<'a> {
    person: &'a str,
    purpose: &'a str,
}

#[derive(Serialize)]
struct EmergencyRow<'a> {
    user: &'a str,
    person: &'a str,
    /// In RFC 3339 format.
    expires: String,
}

pub async fn relation(config: &Config, command: RelationCommand) -> Result<(), Error> {
    let (RelationArgs { user, relation, person }, holds) = match command {
        RelationCommand::Add(args) => (args, true),
        RelationCommand::Remove(args) => (args, false),
        RelationCommand::List(filter) => return list_relations(config, &filter),
    };
    let editor = editor(&accounts(config)?, config);
    let has_changed =
        editor.set_relation(user.clone(), relation.clone(), person.clone(), holds).await?;
    if !holds && !has_changed {
        return Err(Error::not_found(format!("{user:?} is not {relation:?} of {person:?}"))
            .with_help("`ppce relation list` shows who is"));
    }
    if holds && !config.policy.relations().contains(&*relation) {
        errln!("warning: no rule about data says \"relation:{relation}\"");
    }
    Ok(())
}

pub async fn consent(config: &Config, command: ConsentCommand) -> Result<(), Error> {
    let (ConsentArgs { person, purpose }, is_given) = match command {
        ConsentCommand::Give(args) => (args, true),
        ConsentCommand::Withdraw(args) => (args, false),
        ConsentCommand::List(filter) => return list_consents(config, &filter),
    };
    let accounts = accounts(config)?;
    let person = accounts.find(&person)?;
    if !editor(&accounts, config).set_consent(person, purpose.clone(), is_given).await? {
        let known = config.policy.purposes_by_consent();
        let how = format!("a category asks for it with purposes = {{ {purpose:?} = \"consent\" }}");
        let help = config::did_you_mean(&purpose, known.iter().copied(), &how);
        return Err(
            Error::invalid(format!("no category needs consent for {purpose:?}")).with_help(help)
        );
    }
    Ok(())
}

pub async fn emergency(config: &Config, command: EmergencyCommand) -> Result<(), Error> {
    match command {
        EmergencyCommand::List(filter) => list_emergencies(config, &filter),
        EmergencyCommand::End { user, person } => {
            if editor(&accounts(config)?, config).end_emergency(user, person).await? {
                return Ok(());
            }
            Err(Error::not_found("there is no such emergency")
                .with_help("`ppce emergency list` shows those that are open"))
        }
    }
}

fn list_relations(config: &Config, filter: &ListFilter) -> Result<(), Error> {
    let (people, is_wanted) = load_people(config, filter, UserDirectory::load)?;
    let rows: Vec<_> = people
        .relations()
        .filter(|(user, _, person)| is_wanted(user.id) || is_wanted(person.id))
        .map(|(user, relation, person)| RelationRow {
            user: &user.name,
            relation,
            person: &person.name,
        })
        .collect();
    print::list(&rows, filter.format.json, ["USER", "RELATION", "PERSON"], |row| {
        [row.user, row.relation, row.person].map(str::to_owned)
    })
}

fn list_consents(config: &Config, filter: &ListFilter) -> Result<(), Error> {
    let (people, is_wanted) = load_people(config, filter, UserDirectory::load)?;
    let mut rows = Vec::new();
    for person in people.people(None).filter(|person| is_wanted(person.user.id)) {
        let name = &person.user.name;
        rows.extend(person.consents.iter().map(|purpose| ConsentRow { person: name, purpose }));
    }
    print::list(&rows, filter.format.json, ["PERSON", "PURPOSE"], |row| {
        [row.person, row.purpose].map(str::to_owned)
    })
}

fn list_emergencies(config: &Config, filter: &ListFilter) -> Result<(), Error> {
    let load_all = |store: &Store| UserDirectory::load_some(store, store.in_emergencies()?);
    let (people, is_wanted) = load_people(config, filter, load_all)?;
    let mut rows = Vec::new();
    for holder in people.people(None) {
        for (person, until) in &holder.emergencies {
            if *until > clock::now_ms()
                && (is_wanted(holder.user.id) || is_wanted(*person))
                && let Some(person) = people.user(*person)
            {
                let expires = clock::rfc3339(until / 1000);
                rows.push(EmergencyRow { user: &holder.user.name, person: &person.name, expires });
            }
        }
    }
    print::list(&rows, filter.format.json, ["USER", "PERSON", "EXPIRES"], |row| {
        [row.user, row.person, &row.expires].map(str::to_owned)
    })
}

/// Returns the users who may be listed, and a predicate that says whether the filter selects a user.
fn load_people(
    config: &Config,
    filter: &ListFilter,
    load_all: fn(&Store) -> Result<UserDirectory, store::Error>,
) -> Result<(UserDirectory, impl Fn(UserId) -> bool + use<>), Error> {
    let accounts = accounts(config)?;
    let only =
        filter.name.as_ref().map(|name| accounts.find(name)).transpose()?.map(|user| user.id);
    let people = match only {
        Some(id) => UserDirectory::load_around(&accounts.store, id)?,
        None => load_all(&accounts.store)?,
    };
    Ok((people, move |id| only.is_none_or(|only| only == id)))
}
