use std::fs::File;
use std::io::Read;
use std::path::Path;

use config::Config;
use sandbox::Ids;
use store::Store;

use super::{accounts, operator};
use crate::control::Control;
use crate::{Error, server};

pub async fn backup(config: &Config, path: &Path) -> Result<(), Error> {
    let unwritable = |error: std::io::Error| {
        Error::failed(format!("cannot write {}: {}", path.display(), error.kind()))
    };
    let mut start = Vec::new();
    let is_other = path.exists() && {
        let read = path
            .is_file()
            .then(|| File::open(path).and_then(|it| it.take(64).read_to_end(&mut start)));
        !matches!(read, Some(Ok(_))) || !(start.is_empty() || store::is_backup(&start))
    };
    if is_other {
        return Err(Error::usage(format!(
            "{} is there, and is not a backup\n  help: name another file",
            path.display()
        )));
    }
    let absolute = std::path::absolute(path)?;
    let folder = absolute.parent().unwrap_or(Path::new("/"));
    // An earlier backup stays until this one is whole.
    let mut partial = absolute.file_name().unwrap_or_default().to_owned();
    partial.push(".partial-");
    let file = tempfile::Builder::new().prefix(&partial).tempfile_in(folder).map_err(unwritable)?;
    Control::sync(config).await?;
    let accounts = accounts(config)?;
    accounts.store.log().append(&[accounts.by.manages("backup", absolute.to_string_lossy())])?;
    let left_out = accounts.store.backup(file.as_file()).map_err(|error| match error {
        store::Error::Full => {
            Error::failed(format!("the disk of {}, or of the state, is full", path.display()))
        }
        other => Error::failed(other),
    })?;
    file.as_file().sync_all().map_err(unwritable)?;
    file.persist(path).map_err(|error| unwritable(error.error))?;
    File::open(folder)?.sync_all()?;
    left_out.iter().for_each(|what| note!("warning: left out {what}"));
    note!(
        "wrote {}; it holds every record and the key of the audit log, so guard it as you do the state",
        path.display()
    );
    Ok(())
}

pub fn restore(config: &Config, path: &Path, replace: bool) -> Result<(), Error> {
    let file = File::open(path)
        .map_err(|error| Error::usage(format!("cannot read {}: {error}", path.display())))?;
    let opened = Store::open(&config.state);
    let _lock = server::lock(config)?;
    let is_unused = opened.and_then(|store| store.is_unused()).unwrap_or(false);
    if !is_unused && !replace {
        return Err(Error::failed(format!(
            "{} is in use, and a restore would undo all since the backup, erasures and withdrawn consents too\n  \
             help: --replace moves it aside; or give the configuration another `state`",
            config.state.display()
        )));
    }
    let ids = Ids::of_instances(false)?;
    let restored =
        store::restore(file, &config.state, ids.switch.then_some((ids.uid, ids.gid)), &operator());
    let restored = restored
        .map_err(|error| Error::failed(format!("cannot restore {}: {error}", path.display())))?;
    match restored.replaced {
        Some(folder) if is_unused => std::fs::remove_dir_all(folder)?,
        Some(folder) => note!(
            "what was there is now in {}; delete it when you no longer need it",
            folder.display()
        ),
        None => {}
    }
    note!("restored; its audit log of {} entries is intact", restored.entries);
    Ok(())
}
