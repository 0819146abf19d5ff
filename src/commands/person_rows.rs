//! The part of `ppce data export` and `ppce data erase` that concerns the apps' databases.

use admin::DataSubject;
use audit::{Entry, Event};
use config::Config;
use databases::Owner;
use errors::Error;
use policy::Label;
use test_server::pluralize;

use crate::operator;

/// Connects to each database, so that none is left out of a result without an error.
pub async fn connect(config: &Config, subject: &DataSubject) -> Result<Vec<Owner>, Error> {
    let mut owners = Vec::new();
    for database in config.databases.values() {
        let (owner, accounts) = (Owner::connect(database).await?, operator::accounts(config)?);
        owner.verify().await?;
        owner.check_links(&accounts).await?;
        owner.link_waiting(&accounts).await?;
        owner.check_is_linked(&subject.name).await?;
        owners.push(owner);
    }
    Ok(owners)
}

pub async fn export(config: &Config, owners: &[Owner], subject: &DataSubject) -> Result<(), Error> {
    for owner in owners {
        log(config, owner, subject, (Event::Read, "data export"))?;
        owner.export((subject.id, &subject.name), None, |line| outln!("{line}")).await?;
    }
    Ok(())
}

pub async fn erase(config: &Config, owners: &[Owner], subject: &DataSubject) -> Result<(), Error> {
    for owner in owners {
        log(config, owner, subject, (Event::Write, "data erase"))?;
        let name = &owner.settings.name;
        outln!("erased {} from database {name}", describe(&owner.erase(subject.id).await?))?;
        outln!(
            "the files, write-ahead log, standbys and backups of database {name} may hold copies"
        )?;
    }
    Ok(())
}

pub async fn report_remaining(owners: &[Owner], subject: &DataSubject) -> Result<(), Error> {
    for owner in owners {
        let counts = owner.count(subject.id).await?;
        if !counts.is_empty() {
            outln!(
                "database {} still has {}, which --databases deletes",
                owner.settings.name,
                describe(&counts)
            )?;
        }
    }
    Ok(())
}

fn describe(counts: &[(String, i64)]) -> String {
    let total = pluralize(counts.iter().map(|(_, count)| *count as usize).sum(), "row");
    let tables: Vec<String> =
        counts.iter().map(|(table, count)| format!("{count} in {table}")).collect();
    if tables.is_empty() { total } else { format!("{total} ({})", tables.join(", ")) }
}

fn log(
    config: &Config,
    owner: &Owner,
    subject: &DataSubject,
    (event, action): (Event, &str),
) -> Result<(), Error> {
    let accounts = operator::accounts(config)?;
    let personal = owner.settings.rules.tables.iter().filter(|table| table.is_personal());
    let label =
        personal.fold(Label::default(), |label, table| label.join(&table.label_for([&subject.id])));
    let entry =
        accounts.by.entry(event, action).on(format!("{} in {}", subject.name, owner.settings.name));
    let entries = entry.tagged(&label, |_| subject.name.clone()).into_iter();
    let entries: Vec<Entry> =
        entries.map(|entry| Entry { people: vec![subject.id.0], ..entry }).collect();
    Ok(accounts.store.log().append(&entries).map(drop)?)
}
