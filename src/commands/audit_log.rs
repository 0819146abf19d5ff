//! `ppce audit`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use audit::{Head, Query, Row, Verifier};
use config::Config;
use errors::{Error, Kind};
use identity::Accounts;
use import::CsvWriter;
use store::Filter;

use crate::cli::{AuditCommand, AuditFilter, ExportFormat};
use crate::control::ControlClient;
use crate::input::unreadable;
use crate::operator;
use crate::print::{self, Listing};

const MAX_HEAD_BYTES: u64 = 1 << 16;
/// This is far above the length of the longest entry.
const MAX_LINE_BYTES: u64 = 16 << 20;

pub async fn run(config_file: &Path, command: AuditCommand) -> Result<(), Error> {
    if let AuditCommand::Verify { head, export: Some(export) } = &command {
        return verify_export(config_file, export, &read_heads(head)?);
    }
    let config = Config::load(config_file)?;
    // A server buffers the entries that no request waits for, and this flushes them. If that fails, the
    // stored entries can still be read.
    if let Err(error) = ControlClient::sync(&config).await {
        errln!("warning: {error}");
    }
    let accounts = operator::accounts(&config)?;
    let log = accounts.store.log();
    match command {
        AuditCommand::List { filter, last, format } => {
            let titles =
                ["SEQ", "TIME", "EVENT", "ACTION", "USER", "APP", "PURPOSE", "TAGS", "DETAIL"];
            let mut listing = Listing::new(format.json, titles);
            let filter = resolve_filter(&accounts, &filter)?;
            let show = |row: Row| listing.push(&row, || cells(&row));
            match last {
                Some(count) => {
                    let newest = log.newest(filter, None, count as usize)?;
                    newest.into_iter().rev().try_for_each(show)?
                }
                None => log.each((filter, &Query::default()), show)?,
            }
            listing.finish()
        }
        AuditCommand::Head => outln!("{}", print::json(&log.head()?)?),
        AuditCommand::Verify { head, .. } => {
            let current = log.verify(&read_heads(&head)?, print::progress_bar("verifying"))?;
            outln!("the log is intact: {} entries, with the root {}", current.size, current.root)
        }
        AuditCommand::Export { filter, format } => {
            let filter = resolve_filter(&accounts, &filter)?;
            print::stream(|out| match format {
                ExportFormat::Jsonl => {
                    log.each_line(filter, |_, line| Ok(writeln!(out, "{line}")?))
                }
                ExportFormat::Csv => {
                    let mut csv = CsvWriter::new(out, import::LOG_COLUMNS)?;
                    log.each((filter, &Query::default()), |row| {
                        csv.push(&row).map_err(Error::from)
                    })?;
                    Ok(csv.finish()?)
                }
            })
        }
    }
}

fn resolve_filter(accounts: &Accounts, filter: &AuditFilter) -> Result<Filter, Error> {
    let id_of = |name: &Option<String>| {
        name.as_ref().map(|name| accounts.find_ever(name).map(|(id, _)| id)).transpose()
    };
    Ok(Filter { person: id_of(&filter.person)?, user: id_of(&filter.user)? })
}

fn read_heads(paths: &[PathBuf]) -> Result<Vec<Head>, Error> {
    let read = |path: &PathBuf| {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_HEAD_BYTES).read_to_end(&mut bytes))
            .map_err(|error| unreadable(path, error))?;
        // A byte-order mark overrides UTF-8 here, so a head that was saved as UTF-16 is read too.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        serde_json::from_str(&text).map_err(|error| {
            Error::wrap(Kind::Internal, error)
                .prefixed(format_args!("{} is not a head", path.display()))
                .with_help("`ppce audit head` prints one")
        })
    };
    paths.iter().map(read).collect()
}

/// Verifies an export against signed heads. This needs no installation, but if the one that signed the
/// heads is available, its key also shows which entry was edited.
fn verify_export(config_file: &Path, export: &Path, heads: &[Head]) -> Result<(), Error> {
    let store = Config::load(config_file)
        .ok()
        .and_then(|config| server::storage::open_existing(&config).ok()?);
    let key = store
        .as_ref()
        .map(|store| store.log().key())
        .filter(|key| heads.iter().all(|head| head.key == key.public()));
    let damaged = |damage| {
        Error::wrap(Kind::Internal, damage)
            .prefixed(format_args!("{} is damaged", export.display()))
    };
    let mut reader = BufReader::new(File::open(export).map_err(|error| unreadable(export, error))?);
    let mut verifier = Verifier::new(heads, key).map_err(damaged)?;
    let mut line = Vec::new();
    while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        verifier.push(line.trim_ascii_end()).map_err(damaged)?;
        line.clear();
    }
    let size = verifier.finish().map_err(damaged)?;
    let signed = heads.iter().map(|head| head.size).max().unwrap_or(0);
    if size > signed {
        errln!(
            "warning: entries {} to {size} are later than the head, which does not vouch for them",
            signed + 1
        );
    }
    outln!("the export is intact: {signed} entries are as they were signed")
}

fn cells(Row { seq, entry }: &Row) -> [String; 9] {
    let operator = entry.operator.as_ref().map(|name| format!("operator {name}"));
    let count = entry.count.map(|count| format!("{count} times"));
    let detail = [
        entry.emergency.then_some("EMERGENCY"),
        count.as_deref(),
        entry.target.as_deref(),
        entry.reason.as_deref(),
    ];
    let detail = detail.into_iter().flatten().collect::<Vec<_>>().join(": ");

    [
        seq.to_string(),
        entry.time.clone(),
        entry.event.name(),
        entry.action.clone(),
        operator.into_iter().chain(entry.user.clone()).collect::<Vec<_>>().join(" as "),
        entry.app.clone().unwrap_or_default(),
        entry.purpose.clone().unwrap_or_default(),
        entry.tags.join(", "),
        detail,
    ]
}
