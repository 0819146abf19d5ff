//! Copies homes while apps change them. It goes by descriptors and follows no link, so that an app
//! cannot have it read a file of the host.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;
use tar::{Builder, EntryType};

use super::{header, sparse};
use crate::Error;
use crate::homes::FOLDER;

/// Beyond this a path could not be made again.
const MAX_PATH: usize = 3072;
const MAX_DEPTH: usize = 256;
const MAX_NAMED: usize = 100;

/// Names the first things that it could not read. One user's home must not fail everybody's backup.
pub(super) fn add(archive: &mut Builder<impl Write>, root: &Path) -> Result<Vec<String>, Error> {
    let mut left_out = Vec::new();
    add_entry(archive, File::open(root)?.as_fd(), Path::new(FOLDER), &mut left_out)?;
    Ok(left_out)
}

fn add_entry(
    archive: &mut Builder<impl Write>,
    parent: BorrowedFd<'_>,
    path: &Path,
    left_out: &mut Vec<String>,
) -> Result<(), Error> {
    let mut leave_out = |cause: Errno| {
        left_out.extend((left_out.len() < MAX_NAMED).then(|| format!("{path:?}: {cause}")));
        Ok(())
    };
    if path.as_os_str().len() > MAX_PATH || path.components().count() > MAX_DEPTH {
        return leave_out(Errno::NAMETOOLONG);
    }
    let name = path.file_name().unwrap_or_default();
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match openat(parent, name, flags, Mode::empty()) {
        Ok(file) => File::from(file),
        Err(Errno::LOOP) => {
            let Ok(to) = readlinkat(parent, name, Vec::new()) else { return Ok(()) };
            let mut link = header(EntryType::Symlink, 0, 0o777, 0);
            return Ok(archive.append_link(&mut link, path, OsStr::from_bytes(to.as_bytes()))?);
        }
        // It has gone, or it is a socket.
        Err(Errno::NOENT | Errno::NXIO) => return Ok(()),
        Err(Errno::ACCESS) => return leave_out(Errno::ACCESS),
        Err(cause) => return Err(io::Error::from(cause).into()),
    };
    let about = file.metadata()?;
    let header = |kind, size| {
        let mut header = header(kind, size, about.mode() & 0o777, about.mtime());
        header.set_uid(about.uid().into());
        header.set_gid(about.gid().into());
        header
    };
    if about.is_file() && about.len() > about.blocks() * 512 + (64 << 10) {
        sparse::add(archive, header(EntryType::GNUSparse, about.len()), path, &file)?;
    } else if about.is_file() {
        // It may shrink or grow meanwhile, and the entry must have the size that it says.
        let bytes = file.chain(io::repeat(0)).take(about.len());
        archive.append_data(&mut header(EntryType::Regular, about.len()), path, bytes)?;
    } else if about.is_dir() {
        archive.append_data(&mut header(EntryType::Directory, 0), path, io::empty())?;
        let names: Result<Vec<_>, Errno> = Dir::read_from(&file)
            .and_then(|dir| dir.map(|it| Ok(it?.file_name().to_owned())).collect());
        let names = match names {
            Ok(names) => names,
            Err(cause) => return leave_out(cause),
        };
        for name in names.iter().filter(|name| ![c".", c".."].contains(&name.as_c_str())) {
            add_entry(
                archive,
                file.as_fd(),
                &path.join(OsStr::from_bytes(name.as_bytes())),
                left_out,
            )?;
        }
    }
    Ok(())
}
