//! Makes kept homes. One for an image starts with what the image has in its user's home.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

type Owner = Option<(u32, u32)>;

/// Makes a home unless it is there, and copies `skeleton` into it once. It blocks.
pub(crate) fn make(home: &Path, skeleton: Option<&Path>, owner: Owner) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(home)?;
    give(home, owner)?;
    let (marker, staging) =
        (home.with_added_extension("seeded"), home.with_added_extension("seeding"));
    let Some(skeleton) = skeleton.filter(|it| it.is_dir() && !marker.exists()) else {
        return Ok(());
    };
    // The copy is made outside the home, where no app can have put a link in its way.
    fs::remove_dir_all(&staging)
        .or_else(|it| if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) })?;
    copy(skeleton, &staging, owner)?;
    rustix::fs::syncfs(File::open(&staging)?)?;
    for entry in fs::read_dir(&staging)? {
        let name = entry?.file_name();
        // What she has under that name stays. NFS does not take the flag.
        match renameat_with(CWD, staging.join(&name), CWD, home.join(&name), RenameFlags::NOREPLACE)
        {
            Err(Errno::INVAL) if home.join(&name).symlink_metadata().is_err() => {
                fs::rename(staging.join(&name), home.join(&name))?
            }
            Ok(()) | Err(Errno::EXIST | Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    fs::remove_dir_all(&staging)?;
    File::create(marker).map(drop)
}

/// Copies folders, files and links, and follows no link.
fn copy(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    let about = from.symlink_metadata()?;
    if about.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if about.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name), owner)?;
        }
        fs::set_permissions(to, Permissions::from_mode(about.mode() & 0o777 | 0o700))?;
    } else if about.is_file() {
        fs::copy(from, to)?;
        File::open(to)?.set_modified(about.modified()?)?;
    } else {
        return Ok(());
    }
    give(to, owner)
}

fn give(path: &Path, owner: Owner) -> io::Result<()> {
    owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))
}
