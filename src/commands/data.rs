//! `ppce data`.

use std::io;

use admin::{DataSubject, ListedRecord};
use config::Config;
use errors::Error;
use http::Method;
use import::Address;
use policy::UserId;
use serde::Serialize;
use test_server::pluralize;

use super::{imports, person_rows};
use crate::cli::{DataCommand, PersonArgs};
use crate::control::ControlClient;
use crate::input::stdin_file;
use crate::operator::{self, Records};
use crate::print::{self, Listing};

#[derive(Serialize)]
struct RecordRow<'a> {
    address: String,
    collection: &'a str,
    person: Option<&'a str>,
    key: &'a str,
    size: u64,
    content_type: &'a str,
    etag: String,
    author: Option<&'a str>,
    /// In RFC 3339 format.
    modified: String,
}

pub async fn run(config: &Config, command: DataCommand) -> Result<(), Error> {
    let records = operator::records(config)?;
    match command {
        DataCommand::Put { address, content_type } => {
            records.put(&address, content_type, stdin_file()?).await
        }
        DataCommand::Get { address } => {
            let mut body = records.get(&address)?.body.into_reader();
            print::stream(|out| Ok(io::copy(&mut body, out).map(drop)?))
        }
        DataCommand::Delete { address, recursive: true, author } => {
            let count = records.delete_all(&address, author.as_deref())?;
            outln!("deleted {}", pluralize(count, "record"))
        }
        DataCommand::Delete { address, .. } => records.delete(&address),
        DataCommand::List { address, format } => {
            let mut listing =
                Listing::new(format.json, ["ADDRESS", "SIZE", "TYPE", "AUTHOR", "MODIFIED"]);
            records.list(address.as_deref(), |record| push_row(&mut listing, &record))?;
            listing.finish()
        }
        DataCommand::Import { source, collection, decimal_mark } => {
            imports::records(config, &records, &source, collection, decimal_mark).await
        }
        DataCommand::Export(person) => {
            let subject = find_subject(&records, &person)?;
            let owners = person_rows::connect(config, &subject).await?;
            print::stream(records.export(&subject)?)?;
            person_rows::export(config, &owners, &subject).await
        }
        DataCommand::Erase { person, databases } => {
            erase(config, &records, &find_subject(&records, &person)?, databases).await
        }
        DataCommand::Relabel { collection } => {
            records.confirm_label(&collection)?;
            errln!("confirmed; a server that runs needs `ppce reload`");
            ControlClient::sync(config).await
        }
    }
}

fn push_row(listing: &mut Listing<5>, record: &ListedRecord<'_>) -> Result<(), Error> {
    let ListedRecord { collection, person, key, meta } = record;
    let row = RecordRow {
        address: Address::format(collection, *person, key.as_str()),
        collection,
        person: *person,
        key: key.as_str(),
        size: meta.size,
        content_type: &meta.content_type,
        etag: format!("\"{}\"", meta.version),
        author: meta.author.as_deref(),
        modified: clock::rfc3339(meta.modified / 1000),
    };
    listing.push(&row, || {
        let author = row.author.unwrap_or_default();
        [&row.address, &row.size.to_string(), row.content_type, author, &row.modified]
            .map(str::to_owned)
    })
}

fn find_subject(records: &Records<'_>, args: &PersonArgs) -> Result<DataSubject, Error> {
    match args.id {
        Some(id) => records.subject_by_id(UserId(id)),
        None => records.subject_by_name(args.person.as_deref().unwrap_or_default()),
    }
}

async fn erase(
    config: &Config,
    records: &Records<'_>,
    subject: &DataSubject,
    with_rows: bool,
) -> Result<(), Error> {
    let stop_instances = async || match ControlClient::connect_if_running(config).await? {
        Some(control) => {
            let path = format!("/control/forget/{}", subject.id.0);
            control.send(Method::POST, &path, &()).await.map(drop)
        }
        None if config.cluster.is_none() || cluster::serving_nodes(records.store())?.is_empty() => {
            Ok(())
        }
        None => Err(Error::conflict("other nodes may have instances that hold this person's data")
            .with_help("run this on a node that serves")),
    };
    let owners = person_rows::connect(config, subject).await?;
    // Rows go first, because a foreign key may refuse that, and the instances are stopped again afterwards.
    if with_rows {
        stop_instances().await?;
        person_rows::erase(config, &owners, subject).await?;
    }
    let count = records.erase(subject, stop_instances).await?;
    outln!("erased {} of {}", pluralize(count, "record"), subject.name)?;
    person_rows::report_remaining(&owners, subject).await?;

    let copies = records.remaining_copies(subject)?;
    for (home, user) in &copies.homes {
        let node = home.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
        outln!(
            "the home of {user} in app {} may hold copies: {}{node}",
            home.app,
            home.directory.display()
        )?;
    }
    for other in &copies.other_stores {
        outln!("what a restore has left may hold copies: {other}")?;
    }
    if config.cluster.is_some() {
        outln!("PostgreSQL's write-ahead log, standbys and backups may hold copies")?;
    }
    for UserId(id) in copies.namesakes {
        errln!(
            "warning: a removed user of the same name has records too; \
             `ppce data erase --id {id}` erases those"
        );
    }
    Ok(())
}
