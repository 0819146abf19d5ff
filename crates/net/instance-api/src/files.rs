//! Handles the requests of an instance's file server, which is trusted no more than the instance.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use datafs::protocol::{Attributes, Replaces, Reply, Request, Response, Stat};
use dispatcher::{InstanceHandle, Locks};
use monitor::{CollectionAccess, InstanceError, Location, WriteIntent};
use policy::Refusal;
use privsep::channel::Channel;
use rustix::io::Errno;
use store::Durability::Deferred;
use store::{
    Body, Conflict, Edit, Expect, KeyTarget, Meta, Record, RecordKey, Reservation, Version,
};

use crate::address;
use crate::address::DataPath;
use crate::bodies::copy_of;

/// The number of names in one listing. This many names of the maximum length fit in one message.
const PAGE: usize = 200;

/// How long a search of the sandbox's open descriptors may take.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(1);

/// The errno that the file server is to return.
struct FileError(Errno);

/// The resources that one file server holds. They are released when its channel closes.
struct Session {
    locks: Locks,
    space: Option<Reservation>,
    /// The pid of the sandbox's first process.
    sandbox: Option<u32>,
}

pub(crate) async fn serve(instance: InstanceHandle, channel: OwnedFd, sandbox: Option<u32>) {
    let Ok(channel) = Channel::new(channel) else { return };
    let mut session = Session { locks: instance.locks(), space: None, sandbox };
    while let Ok(Some((request, mut files))) = channel.receive().await {
        let (response, file): (Response, _) =
            match handle(&instance, &mut session, request, files.pop().map(File::from)).await {
                Ok((reply, file)) => (Ok(reply), file),
                Err(FileError(errno)) => (Err(errno.raw_os_error()), None),
            };
        if channel.send(&response, file.as_ref().map(AsFd::as_fd).as_slice()).await.is_err() {
            return;
        }
    }
}

async fn handle(
    instance: &InstanceHandle,
    session: &mut Session,
    request: Request,
    file: Option<File>,
) -> Result<(Reply, Option<File>), FileError> {
    let edit = async |path: &str, edit| {
        let (location, key, _) = record_at(instance, path)?;
        Ok::<_, FileError>(
            instance
                .monitor()
                .edit(&location, key, edit, None, Deferred)
                .await
                .map(|_| Reply::Done)?,
        )
    };
    // Other instances can see a lock.
    if matches!(request, Request::Lock { .. } | Request::Unlock { .. }) {
        instance.monitor().settle_reads().await?;
    }
    let reply = match request {
        Request::Sync => instance.monitor().settle().await.map(|()| Reply::Done)?,
        Request::Lookup(path) => lookup(instance, &path).await?,
        Request::List { path, after } => list(instance, &path, after).await?,
        Request::Open(path) => {
            let (location, key, access) = record_at(instance, &path)?;
            let Record { meta, body } = instance
                .monitor()
                .read(&location, key, Deferred)
                .await?
                .ok_or(FileError(Errno::NOENT))?;
            return Ok(match body {
                Body::Bytes(bytes) => {
                    (Reply::Contents(stat(&meta, access), Some(bytes.into())), None)
                }
                Body::File(file) => (Reply::Contents(stat(&meta, access), None), Some(file)),
            });
        }
        Request::MayWrite { path, audit_refusal } => match resolve(instance, &path)? {
            (DataPath::Key(location, key), access) => {
                let intent = if audit_refusal { WriteIntent::Write } else { WriteIntent::Probe };
                instance.monitor().check_write(&location, Some(&key), intent).await?;
                if access.reads { Reply::Done } else { Reply::WriteOnly }
            }
            (DataPath::Directory(location), _) if !audit_refusal => instance
                .monitor()
                .check_write(&location, None, WriteIntent::Probe)
                .await
                .map(|()| Reply::Done)?,
            _ => return Err(FileError(Errno::ACCESS)),
        },
        Request::NewDraftFile => return Ok((Reply::Done, Some(instance.scratch_file().await?))),
        Request::Reserve(bytes) => {
            let space = match &mut session.space {
                Some(space) => space,
                none => none.insert(instance.reservation()?),
            };
            space.resize(bytes).map(|()| Reply::Done).map_err(InstanceError::from)?
        }
        Request::Lock { path, lock } => {
            let (location, key, _) = record_at(instance, &path)?;
            let granted = session.locks.set(&location, key, lock).await?;
            Reply::IsLocked(granted.ok_or(FileError(Errno::AGAIN))?)
        }
        Request::TestLock { path, lock } => {
            let (location, key, _) = record_at(instance, &path)?;
            Reply::Conflict(session.locks.test(&location, key, lock).await?)
        }
        Request::Unlock { node, selector } => {
            Reply::IsLocked(session.locks.release(node, selector))
        }
        Request::IsOpen { path, for_writing } => {
            Reply::IsOpen(is_open(session.sandbox, path, for_writing).await)
        }
        Request::SetAttributes { path, attributes } => {
            edit(&path, Edit::SetAttributes(stored(attributes))).await?
        }
        Request::Save { path, replaces, attributes, bytes } => {
            let body = bytes.map(|bytes| Body::Bytes(bytes.into())).or(file.map(Body::File));
            save(instance, &path, replaces, attributes, body.ok_or(FileError(Errno::MFILE))?)
                .await?
        }
        Request::MakeDirectory(path) => edit(&path, Edit::MakeDirectory).await?,
        Request::RemoveDirectory(path) => edit(&path, Edit::RemoveDirectory).await?,
        Request::Remove(path) => edit(&path, Edit::Delete(Expect::Anything)).await?,
        Request::Rename { from, to, replace } => {
            let (destination, to, _) = record_at(instance, &to)?;
            let (location, key, _) = record_at(instance, &from)?;
            instance
                .monitor()
                .edit(&location, key, Edit::Rename { to, replace }, Some(&destination), Deferred)
                .await?;
            Reply::Done
        }
    };
    Ok((reply, None))
}

/// Whether a process in the sandbox has the file open. A process that is in `execve` can block the
/// search until this very request has its response, so on a timeout the file counts as open.
async fn is_open(sandbox: Option<u32>, path: String, for_writing: bool) -> bool {
    let search = tasks::blocking(move || {
        let path = std::path::Path::new(sandbox::DATA).join(path);
        sandbox.is_some_and(|root_pid| sandbox::has_open(root_pid, &path, for_writing))
    });
    !matches!(tokio::time::timeout(SEARCH_TIMEOUT, search).await, Ok(false))
}

async fn lookup(instance: &InstanceHandle, path: &str) -> Result<Reply, FileError> {
    let (target, access) = resolve(instance, path)?;
    let directory = |writable| Stat { is_directory: true, writable, ..Stat::default() };
    let monitor = instance.monitor();
    Ok(match target {
        DataPath::Collections => Reply::Fixed(directory(false)),
        _ if !access.reads && !access.writes => return Err(FileError(Errno::NOENT)),
        DataPath::People(_) => Reply::Fixed(directory(false)),
        DataPath::Directory(location) => {
            monitor.check_reachable(&location).await?;
            Reply::Fixed(directory(access.writes))
        }
        DataPath::Key(..) if !access.reads => Reply::WriteOnly,
        DataPath::Key(location, key) => match monitor.look(&location, key).await? {
            Some(KeyTarget::Record(meta)) => Reply::Found(stat(&meta, access)),
            Some(KeyTarget::Directory) => Reply::Found(directory(access.writes)),
            None if monitor.check_write(&location, None, WriteIntent::Probe).await.is_ok() => {
                Reply::Missing
            }
            None => return Err(FileError(Errno::NOENT)),
        },
    })
}

async fn list(
    instance: &InstanceHandle,
    path: &str,
    after: Option<String>,
) -> Result<Reply, FileError> {
    let (location, under) = match resolve(instance, path)?.0 {
        DataPath::Collections => {
            let names = instance
                .monitor()
                .collections()?
                .into_iter()
                .filter(|name| Some(name) > after.as_ref());
            return Ok(page(names.take(PAGE).collect(), |name| (name.to_owned(), true)));
        }
        DataPath::People(collection) => {
            return Ok(page(instance.monitor().people(&collection, after, PAGE).await?, |name| {
                (identity::escape(name), true)
            }));
        }
        DataPath::Directory(location) => (location, None),
        DataPath::Key(location, key) => (location, Some(key)),
    };
    let names =
        instance.monitor().children(&location, under, after.unwrap_or_default(), PAGE).await?;
    Ok(page(names, |name| (name.trim_end_matches('/').to_owned(), name.ends_with('/'))))
}

/// Builds one page of a listing. `entry` returns a name as it is shown, and whether it is a
/// directory. A full page also carries the name to continue after.
fn page(names: Vec<String>, entry: impl Fn(&str) -> (String, bool)) -> Reply {
    Reply::Names(names.iter().map(|name| entry(name)).collect(), names.get(PAGE - 1).cloned())
}

async fn save(
    instance: &InstanceHandle,
    path: &str,
    replaces: Replaces,
    attributes: Attributes,
    body: Body,
) -> Result<Reply, FileError> {
    let (location, key, access) = record_at(instance, path)?;
    instance.monitor().check_write(&location, Some(&key), WriteIntent::Write).await?;
    // The kernel truncates writes at this limit without telling the file server, so a file of that
    // size may be incomplete.
    let size = || match &body {
        Body::Bytes(bytes) => bytes.len() as u64,
        Body::File(file) => file.metadata().map_or(u64::MAX, |metadata| metadata.len()),
    };
    if instance.file_limit().is_some_and(|limit| size() >= limit) {
        return Err(FileError(Errno::DQUOT));
    }
    let expect = match replaces {
        Replaces::Anything => Expect::Anything,
        Replaces::Nothing => Expect::Nothing,
        Replaces::Only(old) => Expect::Unchanged(Version(old.hash), old.lineage),
        Replaces::Prefix(old) => Expect::PrefixOfNew(Version(old.hash), old.lineage),
    };
    let mut draft = instance.draft()?;
    let content = match body {
        // A message is too short for its bytes to go to the disk here.
        Body::Bytes(bytes) => {
            draft.append(&bytes).and_then(|()| draft.finish()).map_err(InstanceError::from)?
        }
        Body::File(file) => copy_of(file, draft).await?,
    };
    let edit = Edit::Put { content, content_type: None, expect, attributes: stored(attributes) };
    let meta = instance
        .monitor()
        .edit(&location, key, edit, None, Deferred)
        .await?
        .ok_or(FileError(Errno::IO))?;
    Ok(Reply::Found(stat(&meta, access)))
}

fn stored(Attributes { is_executable, modified }: Attributes) -> store::Attributes {
    store::Attributes { is_executable, file_time: modified }
}

fn resolve(
    instance: &InstanceHandle,
    path: &str,
) -> Result<(DataPath, CollectionAccess), InstanceError> {
    let parts: Vec<&str> = path.split('/').filter(|_| !path.is_empty()).collect();
    let access = parts
        .first()
        .map(|collection| instance.monitor().collection_access(collection))
        .transpose()?
        .unwrap_or_default();
    Ok((address::resolve(&parts, access, identity::unescape)?, access))
}

/// Resolves a path that must name a key. An app may not create or change collections or people's
/// directories.
fn record_at(
    instance: &InstanceHandle,
    path: &str,
) -> Result<(Location, RecordKey, CollectionAccess), FileError> {
    match resolve(instance, path)? {
        (DataPath::Key(location, key), access) => Ok((location, key, access)),
        _ => Err(FileError(Errno::ACCESS)),
    }
}

fn stat(meta: &Meta, access: CollectionAccess) -> Stat {
    // The kernel drops its cached pages when the modification time changes, so two writes within one millisecond must get different times.
    let below_millis = meta.lineage.wrapping_add_unsigned(meta.size).rem_euclid(1_000_000);
    let written = meta.modified.saturating_mul(1_000_000).saturating_add(below_millis);
    Stat {
        is_directory: false,
        writable: access.writes,
        is_executable: meta.is_executable,
        size: meta.size,
        modified: meta.file_time.unwrap_or(written),
        version: datafs::protocol::Version { hash: meta.version.0, lineage: meta.lineage },
    }
}

impl From<InstanceError> for FileError {
    fn from(error: InstanceError) -> FileError {
        FileError(match error {
            InstanceError::Refused(Refusal::WrongAddress) | InstanceError::Invalid(_) => {
                Errno::INVAL
            }
            InstanceError::Refused(_) | InstanceError::Unclaimed | InstanceError::Ended => {
                Errno::ACCESS
            }
            InstanceError::Conflict(Conflict::Missing) => Errno::NOENT,
            InstanceError::Conflict(Conflict::Exists) => Errno::EXIST,
            InstanceError::Conflict(Conflict::Changed) => Errno::STALE,
            InstanceError::Conflict(Conflict::IsDirectory) => Errno::ISDIR,
            InstanceError::Conflict(Conflict::NotDirectory) => Errno::NOTDIR,
            InstanceError::Conflict(Conflict::NotEmpty) => Errno::NOTEMPTY,
            InstanceError::Conflict(Conflict::TooLong) => Errno::NAMETOOLONG,
            InstanceError::TooLarge => Errno::FBIG,
            InstanceError::DiskFull(_) => Errno::NOSPC,
            InstanceError::OverQuota => Errno::DQUOT,
            InstanceError::NoSuchApp
            | InstanceError::Loop(_)
            | InstanceError::Unreachable(_)
            | InstanceError::Unavailable(_) => Errno::IO,
        })
    }
}
