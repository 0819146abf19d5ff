use std::fs::File;
use std::io::Read;
use std::path::Path;

use config::Config;
use import::{Imported, Mark, RecordOptions};

use super::data::Desk;
use crate::cli::{DecimalMark, Source};
use crate::{Error, print};

const MAX_FILE: u64 = 8 << 30;

pub fn users(config: &Config, source: &Source) -> Result<(), Error> {
    let (file, accounts) = (read(&source.file)?, super::accounts(config)?);
    let imported = import::users(
        &accounts,
        &config.policy,
        &file,
        source.replace,
        &mut print::progress("reading users"),
    );
    report(source, imported, "user")
}

pub async fn records(
    desk: &Desk<'_>,
    source: &Source,
    collection: Option<String>,
    mark: Option<DecimalMark>,
) -> Result<(), Error> {
    let decimal_mark = mark.map(|mark| match mark {
        DecimalMark::Point => Mark::Point,
        DecimalMark::Comma => Mark::Comma,
    });
    let (file, options) =
        (read(&source.file)?, RecordOptions { collection, replace: source.replace, decimal_mark });
    desk.adopt_policy().await?;
    let (store, by) = (&desk.accounts.store, &desk.accounts.by);
    let imported = import::records(
        store,
        &desk.config.policy,
        by,
        &file,
        &options,
        &mut print::progress("storing records"),
    );
    report(source, imported, "record")
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let opened = if path == Path::new("-") { super::input() } else { File::open(path) };
    let length = opened.and_then(|file| match file.metadata()?.len() {
        length @ MAX_FILE.. => Ok(length),
        _ => Ok(file.take(MAX_FILE).read_to_end(&mut bytes)? as u64),
    });
    match length
        .map_err(|error| Error::usage(format!("cannot read {}: {error}", path.display())))?
    {
        MAX_FILE.. => {
            Err(Error::usage(format!("{} is 8 GiB or more\n  help: split it", path.display())))
        }
        _ => Ok(bytes),
    }
}

fn report(
    source: &Source,
    imported: Result<Imported, import::Error>,
    what: &str,
) -> Result<(), Error> {
    let Imported { count, warnings } = imported.map_err(|error| match error {
        import::Error::Store(error) => Error::from(error),
        at_line => {
            Error::failed(format!("nothing was imported from {}: {at_line}", source.file.display()))
        }
    })?;
    warnings.iter().for_each(|warning| note!("warning: {warning}"));
    note!("imported {}", print::count(count, what));
    Ok(())
}
