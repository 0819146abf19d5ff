//! Creates persistent homes.
//!
//! If the app has an image, a home is seeded with the image's own home directory, the skeleton. A
//! seeded file follows later versions of the image until the user changes it, because it may be
//! part of the app's code.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use privsep::Ids;
use sandbox::{KEPT, KeptDirectory};

/// The user id and group id for new files, if instances do not run as the server's user.
type Owner = Option<(u32, u32)>;
/// The size and modification time of each file when it was copied, by its path in the home. A
/// directory has `None`.
type CopiedFiles = BTreeMap<String, Option<(u64, i64)>>;

/// One update of a home from its skeleton. No instance uses the home meanwhile, so a directory that
/// has been checked cannot turn into a symbolic link.
struct HomeUpdate<'a> {
    home: &'a Path,
    skeleton: &'a Path,
    /// Where each file is written before it is moved into the home.
    partial: PathBuf,
    owner: Owner,
    old: CopiedFiles,
    new: CopiedFiles,
}

/// Creates a home if it is missing, and brings it up to date with `skeleton`. This blocks.
pub(crate) fn make(home: &Path, skeleton: Option<&Path>, owner: Owner) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(home)?;
    set_owner(home, owner)?;
    let Some(skeleton) = skeleton.filter(|path| path.is_dir()) else { return Ok(()) };
    // The marker's first line is the skeleton's path, which contains the image's digest. The second
    // line lists the copied files.
    let marker = home.with_added_extension("seeded");
    let source = format!("{skeleton:?}");
    let mut lines = File::open(&marker).into_iter().flat_map(|file| BufReader::new(file).lines());
    if lines.next().transpose()?.as_ref() == Some(&source) {
        return Ok(());
    }
    let old = lines
        .next()
        .transpose()?
        .and_then(|line| serde_json::from_str(&line).ok())
        .unwrap_or_default();
    let partial = home.with_added_extension("seeding");
    // A crash may have left this file behind, and it may be a symbolic link.
    ignore(fs::remove_file(&partial), ErrorKind::NotFound)?;
    let mut update = HomeUpdate { home, skeleton, partial, owner, old, new: CopiedFiles::new() };
    update.update(Path::new(""))?;
    fs::write(&update.partial, format!("{source}\n{}\n", serde_json::to_string(&update.new)?))?;
    rustix::fs::syncfs(File::open(home)?)?;
    fs::rename(&update.partial, marker)
}

/// Creates each kept directory that a home lacks, with a copy of what the app would see there. This blocks.
pub(crate) fn seed_kept(home: &Path, kept: &[KeptDirectory], ids: &Ids) -> io::Result<()> {
    // No instance has the home now, but an earlier one may have left anything at these paths.
    let is_directory =
        |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    let make = |path: &Path| {
        ignore(fs::remove_file(path), ErrorKind::NotFound)?;
        DirBuilder::new().mode(0o755).create(path).and_then(|()| set_owner(path, ids.file_owner()))
    };
    let all = home.join(KEPT);
    for KeptDirectory { name, seed, .. } in kept {
        if !is_directory(&all) {
            make(&all)?;
        }
        let directory = all.join(name);
        if is_directory(&directory) {
            continue;
        }
        let partial = all.join("partial");
        if is_directory(&partial) {
            fs::remove_dir_all(&partial)?;
        }
        make(&partial)?;
        if seed.path.is_dir() {
            seed.copy_into(&partial, ids)?;
            rustix::fs::syncfs(File::open(home)?)?;
        }
        ignore(fs::remove_file(&directory), ErrorKind::NotFound)?;
        fs::rename(partial, directory)?;
    }
    Ok(())
}

impl HomeUpdate<'_> {
    /// Updates one directory recursively. Files that the user has created, changed or deleted are
    /// left alone.
    fn update(&mut self, directory: &Path) -> io::Result<()> {
        for entry in fs::read_dir(self.home.join(directory))? {
            let path = directory.join(entry?.file_name());
            if self.skeleton.join(&path).symlink_metadata().is_err() && self.is_untouched(&path) {
                fs::remove_file(self.home.join(path))?;
            }
        }
        for entry in fs::read_dir(self.skeleton.join(directory))? {
            let path = directory.join(entry?.file_name());
            let name = path.to_string_lossy().into_owned();
            let to = self.home.join(&path);
            let metadata = self.skeleton.join(&path).symlink_metadata()?;
            let old = self.old.get(&name).copied();
            let is_new = old.is_none() && to.symlink_metadata().is_err();
            if metadata.is_dir() {
                if is_new {
                    DirBuilder::new().mode(metadata.mode() & 0o777 | 0o700).create(&to)?;
                    set_owner(&to, self.owner)?;
                }
                self.new.insert(name, None);
                if to.symlink_metadata().is_ok_and(|target| target.is_dir()) {
                    // Without root, ppce cannot enter a directory that the user has made
                    // unreadable.
                    ignore(self.update(&path), ErrorKind::PermissionDenied)?;
                }
            } else if (is_new || self.is_untouched(&path))
                && (metadata.is_file() || metadata.is_symlink())
            {
                self.copy(&path, &metadata)?;
                self.new.insert(name, Some(stamp(&to.symlink_metadata()?)));
            } else {
                self.new.extend(old.map(|old| (name, old)));
            }
        }
        Ok(())
    }

    /// Whether the file is still as it was when it was copied.
    fn is_untouched(&self, path: &Path) -> bool {
        let now =
            self.home.join(path).symlink_metadata().ok().filter(|metadata| !metadata.is_dir());
        now.is_some_and(|now| self.old.get(&*path.to_string_lossy()) == Some(&Some(stamp(&now))))
    }

    fn copy(&self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let from = self.skeleton.join(path);
        let partial = &self.partial;
        if metadata.is_symlink() {
            symlink(fs::read_link(from)?, partial)?;
        } else {
            fs::copy(from, partial)?;
            File::open(partial)?.set_modified(metadata.modified()?)?;
        }
        set_owner(partial, self.owner)?;
        fs::rename(partial, self.home.join(path)).inspect_err(|_| _ = fs::remove_file(partial))
    }
}

fn stamp(metadata: &Metadata) -> (u64, i64) {
    (metadata.len(), metadata.mtime())
}

fn ignore(result: io::Result<()>, kind: ErrorKind) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

fn set_owner(path: &Path, owner: Owner) -> io::Result<()> {
    owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))
}
