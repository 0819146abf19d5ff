//! Copies a directory of the host, so that instances own the files and can change them.

use std::fs::{self, File, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use privsep::Ids;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_BYTES: u64 = 16 << 30;

/// The part of a directory that an instance could read if it were mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    /// The directory, with no symlink in its path.
    pub path: PathBuf,
    pub(super) hidden: Vec<PathBuf>,
    /// Whether instances are a user who reads only what all may.
    pub(super) is_foreign: bool,
}

impl Tree {
    /// A hash that changes with any file's name, size, mode or time.
    pub(super) fn fingerprint(&self) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.path.hash(&mut hasher);
        for (path, metadata) in self.entries()? {
            let stamp = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
            (path, metadata.mode(), (!metadata.is_dir()).then_some(stamp)).hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    /// Copies the files into the empty directory `to`. This blocks.
    pub fn copy_into(&self, to: &Path, ids: &Ids) -> io::Result<()> {
        for (path, metadata) in self.entries()? {
            let from = self.path.join(&path);
            let to = to.join(path);
            if metadata.is_symlink() {
                symlink(from.read_link()?, &to)?;
            } else if metadata.is_dir() {
                fs::create_dir(&to)?;
                fs::set_permissions(&to, Permissions::from_mode(metadata.mode() & 0o777 | 0o700))?;
            } else {
                self.copy_file(&from, &to)?;
            }
            ids.file_owner().map_or(Ok(()), |(uid, gid)| lchown(to, Some(uid), Some(gid)))?;
        }
        Ok(())
    }

    fn copy_file(&self, from: &Path, to: &Path) -> io::Result<()> {
        // Whoever can write to the directory may have replaced the file since it was listed.
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut source =
            File::from(openat2(CWD, from, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        let metadata = source.metadata()?;
        if !metadata.is_file() || !self.is_readable(from, &metadata) {
            return Err(io::Error::other(format!("{} has changed meanwhile", from.display())));
        }
        let mut copy = File::create_new(to)?;
        io::copy(&mut source, &mut copy)?;
        copy.set_permissions(Permissions::from_mode(metadata.mode() & 0o777 | 0o600))?;
        copy.set_modified(metadata.modified()?)
    }

    /// Lists the entries by their relative paths, with each directory before what is in it.
    fn entries(&self) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let mut entries = Vec::new();
        let mut bytes = 0;
        let mut directories = vec![PathBuf::new()];
        while let Some(directory) = directories.pop() {
            let names =
                fs::read_dir(self.path.join(&directory))?.map(|entry| Ok(entry?.file_name()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.sort();
            for path in names.into_iter().map(|name| directory.join(name)) {
                let whole = self.path.join(&path);
                let Ok(metadata) = whole.symlink_metadata() else { continue };
                if self.hidden.contains(&whole) || !self.is_readable(&whole, &metadata) {
                    continue;
                }
                bytes += metadata.len();
                if entries.len() >= MAX_ENTRIES || bytes > MAX_BYTES {
                    return Err(io::Error::other("it has more than a million files, or 16 GiB"));
                }
                directories.extend(metadata.is_dir().then(|| path.clone()));
                entries.push((path, metadata));
            }
        }
        Ok(entries)
    }

    fn is_readable(&self, path: &Path, metadata: &Metadata) -> bool {
        use rustix::fs::{Access, access};
        let (bits, wanted) = match metadata.file_type() {
            kind if kind.is_symlink() => return true,
            kind if kind.is_dir() => (0o005, Access::READ_OK | Access::EXEC_OK),
            kind if kind.is_file() => (0o004, Access::READ_OK),
            _ => return false,
        };
        if self.is_foreign { metadata.mode() & bits == bits } else { access(path, wanted).is_ok() }
    }
}
