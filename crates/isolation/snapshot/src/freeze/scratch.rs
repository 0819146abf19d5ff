//! Collects the files that the app can write to: its scratch directories, its deleted files and its
//! shared memory.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use privsep::procfs::Mapping;
use privsep::{Context, Error};
use rustix::fs::{
    AtFlags, CWD, StatVfsMountFlags, StatxFlags, fcntl_get_seals, fstatfs, fstatvfs, statx,
};

use super::content_store::{ContentStore, StoredContent};
use crate::format::{Attributes, Blob, BlobLocation, ScratchEntry, ScratchEntryKind};

/// These limits exist because all of the files are written again for each copy.
const MAX_ENTRIES: usize = 10_000;
const MAX_BYTES: u64 = 64 << 20;
/// The limit for one shared mapping. Only its pages that are not all zeros count against `MAX_BYTES`.
const MAX_MAPPING: u64 = 1 << 30;

#[derive(Clone, Copy)]
struct KnownBlob {
    index: usize,
    /// Whether the whole file is stored, and not only the parts that are mapped.
    is_whole: bool,
}

pub(super) struct WritableFiles {
    pub entries: Vec<ScratchEntry>,
    pub blobs: Vec<Blob>,
    pub store: ContentStore,
    /// The scratch directories and their entries, by device and inode.
    pub paths: HashMap<(u64, u64), PathBuf>,
    /// The blobs so far, by device and inode.
    known: HashMap<(u64, u64), KnownBlob>,
    /// The ranges of blobs that have been stored from mappings, as (blob, start, end).
    stored_ranges: HashSet<(usize, u64, u64)>,
    bytes: u64,
}

/// Whether `file` is a host file, that is, under a read-only overlay through which no instance can
/// write.
pub(super) fn is_host_file(file: impl AsFd) -> io::Result<bool> {
    Ok(fstatfs(&file)?.f_type == libc::OVERLAYFS_SUPER_MAGIC && is_read_only(file)?)
}

pub(super) fn is_read_only(file: impl AsFd) -> io::Result<bool> {
    Ok(fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

impl WritableFiles {
    pub fn walk(scratch_dirs: &[&str]) -> Result<WritableFiles, Error> {
        let store = ContentStore::new().context("make room for its files")?;

        let mut scratch = WritableFiles {
            entries: Vec::new(),
            blobs: Vec::new(),
            store,
            paths: HashMap::new(),
            known: HashMap::new(),
            stored_ranges: HashSet::new(),
            bytes: 0,
        };
        let mut directories: Vec<PathBuf> = scratch_dirs.iter().map(PathBuf::from).collect();
        for directory in &directories {
            let metadata = directory.metadata().map_err(unreadable(directory))?;
            scratch.paths.insert((metadata.dev(), metadata.ino()), directory.clone());
        }
        while let Some(directory) = directories.pop() {
            let list = || io::Result::Ok((mount_of(&directory)?, fs::read_dir(&directory)?));
            let (mount, entries) = list().map_err(unreadable(&directory))?;
            for entry in entries {
                let path = entry.map_err(unreadable(&directory))?.path();
                // Other mounts are skipped, because the app's own directory may be mounted under
                // /tmp.
                if mount_of(&path).map_err(unreadable(&path))? == mount
                    && scratch.add_entry(&path)?
                {
                    directories.push(path);
                }
            }
        }
        Ok(scratch)
    }

    /// Stores an open file, which may have no name, and returns the index of its blob.
    pub fn add_open_file(&mut self, file: &File, name: &Path) -> Result<usize, Error> {
        let metadata = file.metadata().map_err(unreadable(name))?;
        let location = match fcntl_get_seals(file) {
            Ok(seals) if name.as_os_str().as_encoded_bytes().starts_with(b"/memfd:") => {
                BlobLocation::Memory { seals: seals.bits() }
            }
            _ => BlobLocation::Deleted(attributes(&metadata)),
        };
        self.add_whole_file(
            Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())),
            name,
            &metadata,
            location,
        )
    }

    /// Stores the contents of a shared mapping, and returns the index of its blob. If the file has
    /// neither a name nor a descriptor, only its mapped parts can be read.
    pub fn add_mapping(&mut self, mapping: &Mapping, memory: &File) -> Result<usize, Error> {
        let Mapping { range, offset, name, .. } = mapping;
        let KnownBlob { index, is_whole } = *self.known.entry(mapping.file).or_insert_with(|| {
            self.blobs.push(Blob {
                location: BlobLocation::Memory { seals: 0 },
                size: 0,
                extents: Vec::new(),
            });
            KnownBlob { index: self.blobs.len() - 1, is_whole: false }
        });
        let end = offset + (range.end - range.start);
        let mut stored = StoredContent::default();
        if !is_whole && self.stored_ranges.insert((index, *offset, end)) {
            if range.end - range.start > MAX_MAPPING {
                return Err(over_limit("1 GiB", Path::new(name)));
            }
            let read = self.store.copy_range(memory, range.clone(), *offset, &mut stored);
            read.map_err(unreadable(Path::new(name)))?;
            self.charge(stored.extents.iter().map(|extent| extent.len).sum(), Path::new(name))?;
            let blob = &mut self.blobs[index];
            blob.size = blob.size.max(end);
            blob.extents.extend(stored.extents);
        }
        Ok(index)
    }

    /// Stores one entry of a scratch directory. Returns true if the entry is a directory.
    fn add_entry(&mut self, path: &Path) -> Result<bool, Error> {
        let metadata = fs::symlink_metadata(path).map_err(unreadable(path))?;
        let kind = match metadata.file_type() {
            kind if kind.is_dir() => ScratchEntryKind::Directory,
            kind if kind.is_file() => ScratchEntryKind::File(self.add_whole_file(
                path,
                path,
                &metadata,
                BlobLocation::Named(path.into()),
            )?),
            kind if kind.is_symlink() => {
                ScratchEntryKind::Symlink(path.read_link().map_err(unreadable(path))?.into())
            }
            kind if kind.is_fifo() => ScratchEntryKind::Fifo,
            // A socket file is created again when its socket is bound, and is of no use otherwise.
            _ => return Ok(false),
        };
        if self.entries.len() == MAX_ENTRIES {
            return Err(over_limit("10,000 files", path));
        }
        self.paths.insert((metadata.dev(), metadata.ino()), path.into());
        self.entries.push(ScratchEntry {
            path: path.into(),
            kind,
            attributes: attributes(&metadata),
        });
        Ok(metadata.is_dir())
    }

    fn add_whole_file(
        &mut self,
        path: &Path,
        name: &Path,
        metadata: &Metadata,
        location: BlobLocation,
    ) -> Result<usize, Error> {
        if let Some(KnownBlob { index, .. }) = self.known.get(&(metadata.dev(), metadata.ino())) {
            return Ok(*index);
        }
        self.charge(metadata.len(), name)?;
        let mut stored = StoredContent::default();
        let read = File::open(path)
            .and_then(|file| self.store.copy_range(&file, 0..metadata.len(), 0, &mut stored));
        read.map_err(unreadable(name))?;
        self.known.insert(
            (metadata.dev(), metadata.ino()),
            KnownBlob { index: self.blobs.len(), is_whole: true },
        );
        self.blobs.push(Blob { location, size: metadata.len(), extents: stored.extents });
        Ok(self.blobs.len() - 1)
    }

    fn charge(&mut self, bytes: u64, name: &Path) -> Result<(), Error> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES { Err(over_limit("64 MiB", name)) } else { Ok(()) }
    }
}

fn attributes(metadata: &Metadata) -> Attributes {
    Attributes {
        mode: metadata.mode() & 0o7777,
        modified: (metadata.mtime(), metadata.mtime_nsec()),
    }
}

fn mount_of(path: &Path) -> io::Result<u64> {
    Ok(statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)?.stx_mnt_id)
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::new(format!("cannot read {path:?}: {error}")).help("leave it readable by its owner")
    }
}

fn over_limit(limit: &str, path: &Path) -> Error {
    Error::new(format!("with {path:?}, its scratch files and shared memory come to over {limit}"))
        .help("keep what does not change in `dir` or `mounts`, and make the rest after the copy")
}
