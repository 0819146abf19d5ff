//! Rewinds the files that an app can write to: its scratch directories, its deleted files and its
//! shared memory.
//!
//! Each is compared with what it was in the new copy. Modification times cannot serve as a shortcut,
//! because they are coarse, and a write through a mapping does not set them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use privsep::procfs::PAGE;
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Stat, Timespec, Timestamps,
    chmodat, fchmod, fstat, futimens, openat, openat2, seek, statat, unlinkat, utimensat,
};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::obstacle::Obstacle;

/// A copy with more new files than this, or with deeper new directories, is cheaper to replace.
const MAX_REMOVED: usize = 2000;
const MAX_DEPTH: usize = 32;
const CHUNK: usize = 64 << 10;

pub(super) struct Scratch {
    /// A directory comes before its entries.
    entries: Vec<Entry>,
    /// The files that are mapped or have no name.
    blobs: Vec<(File, Attributes, Contents)>,
    buffer: Vec<u8>,
}

struct Entry {
    path: CString,
    attributes: Attributes,
    kind: EntryKind,
}

enum EntryKind {
    /// Has the names and inodes in the order in which they are listed.
    Directory(Vec<(CString, u64)>),
    File(Contents),
    Other,
}

/// The parts of a file that are not holes, each with its offset.
struct Contents(Vec<(u64, Vec<u8>)>);

/// What the owner of a file can set.
pub(super) struct Attributes(Stat);

impl Scratch {
    pub fn record(directories: &[&str], blobs: Vec<OwnedFd>) -> io::Result<Scratch> {
        let mut entries = Vec::new();
        for directory in directories {
            let directory = CString::new(*directory)?;
            let root = openat(CWD, &directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            record_entry(root.as_fd(), c".", directory, &mut entries)?;
        }
        let record = |blob: OwnedFd| {
            let file = File::from(blob);
            let contents = Contents::read(&file)?;
            Attributes::of(&file).map(|attributes| (file, attributes, contents))
        };
        let blobs = blobs.into_iter().map(record).collect::<io::Result<_>>()?;
        Ok(Scratch { entries, blobs, buffer: vec![0; CHUNK] })
    }

    /// Returns whether it has changed more than times. The app must not be running, so that no path changes
    /// between a check and its use.
    pub fn reset(&mut self) -> Result<bool, Obstacle> {
        let mut budget = MAX_REMOVED;
        let mut is_changed = false;
        for Entry { path, attributes, kind } in &self.entries {
            let stat = || statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW);
            let found = stat().map_err(|_| Obstacle::ScratchFile)?;
            if attributes.has_other_mode(&found)? {
                is_changed = true;
                chmodat(CWD, path, attributes.mode(), AtFlags::empty())?;
            }
            match kind {
                EntryKind::Directory(names) => remove_new(path, names, &mut budget)?,
                EntryKind::File(contents) => {
                    let open = |flags| open_at(CWD, path, flags).map(File::from);
                    let file = open(OFlags::RDONLY)?;
                    if !contents.is_in(&file, attributes.size(), &mut self.buffer)? {
                        is_changed = true;
                        chmodat(CWD, path, Mode::WUSR, AtFlags::empty())?;
                        contents.write(&open(OFlags::WRONLY)?, attributes.size())?;
                        chmodat(CWD, path, attributes.mode(), AtFlags::empty())?;
                    }
                }
                EntryKind::Other => {}
            }
            if let Some(times) = attributes.changed_times(&stat()?) {
                utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
        }
        for (file, attributes, contents) in &self.blobs {
            if !contents.is_in(file, attributes.size(), &mut self.buffer)? {
                is_changed = true;
                contents.write(file, attributes.size())?;
            }
            attributes.restore(file)?;
        }
        Ok(is_changed || budget < MAX_REMOVED)
    }
}

fn record_entry(
    parent: BorrowedFd<'_>,
    name: &CStr,
    path: CString,
    entries: &mut Vec<Entry>,
) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let found = match openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        // The app's own directory may be mounted under /tmp.
        Err(Errno::XDEV) => return Ok(()),
        result => result?,
    };
    let attributes = Attributes::of(&found)?;
    let kind = match FileType::from_raw_mode(attributes.0.st_mode) {
        FileType::Directory => EntryKind::Directory(list(&mut open_directory(CWD, &path)?)?),
        FileType::RegularFile => {
            EntryKind::File(Contents::read(&open_at(CWD, &path, OFlags::RDONLY)?.into())?)
        }
        _ => EntryKind::Other,
    };
    let names = if let EntryKind::Directory(names) = &kind { names.clone() } else { Vec::new() };
    entries.push(Entry { path: path.clone(), attributes, kind });
    for (name, _) in names {
        let path = CString::new([path.as_bytes(), b"/", name.as_bytes()].concat())?;
        record_entry(found.as_fd(), &name, path, entries)?;
    }
    Ok(())
}

/// Removes the entries of a directory that are not among `old`, and checks that the rest is as it was.
fn remove_new(path: &CStr, old: &[(CString, u64)], budget: &mut usize) -> Result<(), Obstacle> {
    let mut directory = open_directory(CWD, path)?;
    let mut old = old.iter().peekable();
    for entry in list(&mut directory)? {
        if old.next_if_eq(&&entry).is_none() {
            remove(directory.fd()?, &entry.0, budget, 0).map_err(|_| Obstacle::ScratchFile)?;
        }
    }
    Obstacle::ScratchFile.unless(old.peek().is_none())
}

fn remove(parent: BorrowedFd<'_>, name: &CStr, budget: &mut usize, depth: usize) -> io::Result<()> {
    *budget = budget.checked_sub(1).filter(|_| depth < MAX_DEPTH).ok_or(Errno::LOOP)?;
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        result => return Ok(result?),
    }
    chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
    let mut directory = open_directory(parent, name)?;
    for (name, _) in list(&mut directory)? {
        remove(directory.fd()?, &name, budget, depth + 1)?;
    }
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

fn open_at(parent: BorrowedFd<'_>, name: &CStr, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

fn open_directory(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<Dir> {
    Ok(Dir::new(open_at(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)?)?)
}

fn list(directory: &mut Dir) -> io::Result<Vec<(CString, u64)>> {
    let mut names = Vec::new();
    for entry in directory {
        let entry = entry?;
        if ![c".", c".."].contains(&entry.file_name()) {
            names.push((entry.file_name().to_owned(), entry.ino()));
        }
    }
    Ok(names)
}

/// Returns the next part of a file that is not a hole.
fn next_data(file: &File, from: u64) -> io::Result<Option<(u64, u64)>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        start => Ok(Some((start?, seek(file, SeekFrom::Hole(start?))?))),
    }
}

/// Whether the rest of a file's last page is zero. Only a mapping can write to it, or read it.
fn ends_in_zeros(file: &File, size: u64) -> io::Result<bool> {
    let (used, length) = (size % PAGE, PAGE as usize);
    if used == 0 {
        return Ok(true);
    }
    // SAFETY: the mapping is new, the file has this page, and the app that could change it is stopped.
    unsafe {
        let page = mmap(null_mut(), length, ProtFlags::READ, MapFlags::SHARED, file, size - used)?;
        let bytes = std::slice::from_raw_parts(page.cast::<u8>(), length);
        let is_zero = bytes[used as usize..].iter().fold(0, |all, byte| all | byte) == 0;
        munmap(page, length)?;
        Ok(is_zero)
    }
}

impl Contents {
    fn read(file: &File) -> io::Result<Contents> {
        let mut parts = Vec::new();
        let mut done = 0;
        while let Some((start, end)) = next_data(file, done)? {
            let mut bytes = vec![0; (end - start) as usize];
            file.read_exact_at(&mut bytes, start)?;
            parts.push((start, bytes));
            done = end;
        }
        Ok(Contents(parts))
    }

    /// Whether a file has this size, these contents and the same holes.
    fn is_in(&self, file: &File, size: u64, buffer: &mut [u8]) -> io::Result<bool> {
        if fstat(file)?.st_size.cast_unsigned() != size {
            return Ok(false);
        }
        let mut done = 0;
        for (start, bytes) in &self.0 {
            let end = start + bytes.len() as u64;
            if next_data(file, done)? != Some((*start, end)) {
                return Ok(false);
            }
            for (offset, expected) in (*start..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
                let found = &mut buffer[..expected.len()];
                file.read_exact_at(found, offset)?;
                if found != expected {
                    return Ok(false);
                }
            }
            done = end;
        }
        if done == size { ends_in_zeros(file, size) } else { Ok(next_data(file, done)?.is_none()) }
    }

    fn write(&self, file: &File, size: u64) -> io::Result<()> {
        file.set_len(0)?;
        file.set_len(size)?;
        self.0.iter().try_for_each(|(start, bytes)| file.write_all_at(bytes, *start))
    }
}

impl Attributes {
    pub fn of(file: impl AsFd) -> io::Result<Attributes> {
        Ok(Attributes(fstat(file)?))
    }

    /// Gives an open file these attributes again.
    pub fn restore(&self, file: impl AsFd) -> Result<(), Obstacle> {
        let found = fstat(&file)?;
        if self.has_other_mode(&found)? {
            fchmod(&file, self.mode())?;
        }
        Ok(self.changed_times(&found).map_or(Ok(()), |times| futimens(&file, &times))?)
    }

    fn size(&self) -> u64 {
        self.0.st_size.cast_unsigned()
    }

    fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.0.st_mode)
    }

    /// Fails if `found` is another file, or has another owner.
    fn has_other_mode(&self, found: &Stat) -> Result<bool, Obstacle> {
        let identity = |stat: &Stat| (stat.st_ino, stat.st_uid, stat.st_gid);
        Obstacle::ScratchFile.unless(identity(found) == identity(&self.0))?;
        Ok(found.st_mode != self.0.st_mode)
    }

    /// Returns the old times if `found` has others. Only the owner can set them, so the times of
    /// another owner's file say no more than when it was last used.
    fn changed_times(&self, found: &Stat) -> Option<Timestamps> {
        let times = |stat: &Stat| {
            [(stat.st_atime, stat.st_atime_nsec), (stat.st_mtime, stat.st_mtime_nsec)]
                .map(|(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds as i64 })
        };
        let [last_access, last_modification] = times(&self.0);
        (times(found) != times(&self.0) && found.st_uid == rustix::process::geteuid().as_raw())
            .then_some(Timestamps { last_access, last_modification })
    }
}
