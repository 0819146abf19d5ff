//! Creates a copy's own scratch files, shared memory, pipes and sockets.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use privsep::syscall::{LISTEN_BACKLOG, check};
use privsep::{Context, Error, channel};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{
    AtFlags, CWD, FileType, MemfdFlags, Mode, OFlags, SealFlags, SeekFrom, Timespec, Timestamps,
    chmod, fchmod, fcntl_add_seals, fcntl_setfl, ftruncate, futimens, inotify, memfd_create,
    mknodat, open, seek, sendfile, utimensat,
};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketType, bind, listen, send};
use rustix::pipe::{fcntl_setpipe_size, pipe};

use crate::format::{
    Address, Attributes, Blob, BlobLocation, EndpointPair, FileIdentity, OpenFile, OpenFileKind,
    ScratchEntry, ScratchEntryKind, SharedFiles, Socket, Watch,
};
use crate::freeze::sockets::set_option;
use crate::loaded::LoadedSnapshot;
use crate::sandbox_fds::SandboxFds;

const OWNER_ONLY: Mode = Mode::RUSR.union(Mode::WUSR);
const DEFAULT_PIPE_CAPACITY: usize = 64 << 10;

/// Every file that the copy's processes will have open. The descriptors in `open_files`, `status`
/// and `gate` are numbered above any that the app uses.
pub(super) struct RestoredFds {
    pub open_files: Vec<OwnedFd>,
    /// A descriptor for each blob that is mapped or has no name.
    pub blobs: Vec<Option<OwnedFd>>,
    pub status: OwnedFd,
    /// Has a higher number than `status`.
    pub gate: OwnedFd,
}

impl RestoredFds {
    pub fn rebuild(
        LoadedSnapshot { snapshot, contents, .. }: &LoadedSnapshot,
        sandbox_fds: &SandboxFds,
    ) -> Result<RestoredFds, Error> {
        let SharedFiles { entries, blobs, pairs, open_files } = &snapshot.files;
        let mut made = Vec::new();
        for entry in entries {
            let is_new = make_entry(entry, blobs, contents)
                .context(format_args!("make {:?}", entry.path))?;
            if is_new {
                made.push(entry);
            }
        }
        let shared_mappings =
            || snapshot.processes.iter().flat_map(|process| &process.memory.shared);
        let open_blob = |(index, blob): (usize, &Blob)| match &blob.location {
            BlobLocation::Named(_) if shared_mappings().all(|mapping| mapping.blob != index) => {
                Ok(None)
            }
            BlobLocation::Named(path) => Ok(Some(open(path, OFlags::RDWR, Mode::empty())?)),
            _ => make_blob(blob, contents).map(Some),
        };
        let blob_fds = blobs.iter().enumerate().map(open_blob).collect::<io::Result<Vec<_>>>();
        let blob_fds = blob_fds.context("make its deleted files and shared memory")?;
        let ends = pairs
            .iter()
            .map(make_pair)
            .collect::<io::Result<Vec<_>>>()
            .context("make its pipes")?;

        let descriptors = snapshot.processes.iter().flat_map(|process| &process.descriptors);
        let min_fd = descriptors.map(|descriptor| descriptor.number + 1).max().unwrap_or(0);
        let reopener =
            FileReopener { blobs, blob_fds: &blob_fds, ends: &ends, sandbox_fds, min_fd };
        let open_files = open_files
            .iter()
            .map(|open_file| reopener.make(open_file))
            .collect::<Result<Vec<_>, _>>()?;
        // Modes and times are set last, because a mode may make a file inaccessible, and a new
        // entry changes its directory's time.
        for ScratchEntry { path, attributes, .. } in made.into_iter().rev() {
            let set = chmod(path, Mode::from_raw_mode(attributes.mode));
            set.and_then(|()| utimensat(CWD, path, &times(attributes), AtFlags::empty()))
                .context(format_args!("set the mode of {path:?}"))?;
        }
        for (blob, file) in blobs.iter().zip(&blob_fds) {
            if let (BlobLocation::Deleted(attributes), Some(file)) = (&blob.location, file) {
                let set = fchmod(file, Mode::from_raw_mode(attributes.mode));
                set.and_then(|()| futimens(file, &times(attributes)))
                    .context("set a deleted file's mode")?;
            }
        }
        // Watches come after everything else, so that making the copy's files causes no event.
        for (open_file, file) in snapshot.files.open_files.iter().zip(&open_files) {
            if let OpenFileKind::Inotify(watches) = &open_file.kind {
                add_watches(file, watches).context("watch its files")?;
            }
        }
        let status = fcntl_dupfd_cloexec(&sandbox_fds.status, min_fd).context("keep its line")?;
        let gate =
            fcntl_dupfd_cloexec(&sandbox_fds.gate, status.as_raw_fd()).context("keep its gate")?;
        Ok(RestoredFds { open_files, blobs: blob_fds, status, gate })
    }
}

struct FileReopener<'a> {
    blobs: &'a [Blob],
    blob_fds: &'a [Option<OwnedFd>],
    ends: &'a [[OwnedFd; 2]],
    sandbox_fds: &'a SandboxFds,
    min_fd: i32,
}

impl FileReopener<'_> {
    fn make(&self, open_file: &OpenFile) -> Result<OwnedFd, Error> {
        let OpenFileKind::Path(path, identity) = &open_file.kind else {
            return self.open(open_file).context("make one of its descriptors");
        };
        let file = self.open(open_file).context(format_args!("open {path:?}"))?;
        match identity {
            Some(old) if FileIdentity::of(&file).ok().as_ref() != Some(old) => {
                Err(Error::new(format!("{path:?} has been replaced since the freeze")))
            }
            _ => Ok(file),
        }
    }

    fn open(&self, OpenFile { kind, flags, position }: &OpenFile) -> io::Result<OwnedFd> {
        let flags = OFlags::from_bits_retain(*flags);
        let duplicate = |file: &dyn AsFd| fcntl_dupfd_cloexec(file, self.min_fd);
        // The recorded flags include some that only applied to creating or finding the original
        // file.
        let reopen = |path: &OsStr| {
            duplicate(&open(path, flags - OFlags::TMPFILE - OFlags::NOFOLLOW, Mode::empty())?)
        };
        let file = match kind {
            OpenFileKind::Path(path, _) => reopen(path)?,
            OpenFileKind::Blob(index) => {
                match (&self.blobs[*index].location, &self.blob_fds[*index]) {
                    (BlobLocation::Named(path), _) => reopen(path)?,
                    (_, Some(file)) => {
                        reopen(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?
                    }
                    (_, None) => return Err(ErrorKind::NotFound.into()),
                }
            }
            OpenFileKind::End(pair, end) => duplicate(&self.ends[*pair][*end])?,
            OpenFileKind::Socket(socket) => duplicate(&make_socket(socket)?)?,
            OpenFileKind::Epoll => duplicate(&epoll::create(epoll::CreateFlags::empty())?)?,
            OpenFileKind::Event { count, semaphore } => {
                let kind = if *semaphore { EventfdFlags::SEMAPHORE } else { EventfdFlags::empty() };
                let event = eventfd(0, kind)?;
                rustix::io::write(&event, &count.to_ne_bytes())?;
                duplicate(&event)?
            }
            OpenFileKind::Timer { clock, setting } => duplicate(&make_timer(*clock, setting)?)?,
            OpenFileKind::Signals(set) => duplicate(&make_signals(*set)?)?,
            OpenFileKind::Inotify(_) => duplicate(&inotify::init(inotify::CreateFlags::empty())?)?,
            OpenFileKind::Output => duplicate(&self.sandbox_fds.output)?,
            OpenFileKind::Gate => return Ok(duplicate(&self.sandbox_fds.gate)?),
        };
        match kind {
            OpenFileKind::Path(..) | OpenFileKind::Blob(_) if *position > 0 => {
                _ = seek(&file, SeekFrom::Start(*position))?
            }
            OpenFileKind::Path(..) | OpenFileKind::Blob(_) => {}
            _ if flags.intersects(OFlags::NONBLOCK | OFlags::DIRECT) => fcntl_setfl(&file, flags)?,
            _ => {}
        }
        Ok(file)
    }
}

/// Creates a scratch entry, and returns whether its mode and time must be set. An entry may exist
/// already, because each sandbox has the directories and symlinks that lead to its mounts under
/// /tmp.
fn make_entry(
    ScratchEntry { path, kind, .. }: &ScratchEntry,
    blobs: &[Blob],
    contents: &File,
) -> io::Result<bool> {
    let made = match kind {
        ScratchEntryKind::Directory => fs::create_dir(path).map(|()| true),
        ScratchEntryKind::Symlink(to) => std::os::unix::fs::symlink(to, path).map(|()| false),
        ScratchEntryKind::Fifo => {
            return Ok(mknodat(CWD, path, FileType::Fifo, OWNER_ONLY, 0).map(|()| true)?);
        }
        ScratchEntryKind::File(blob) => {
            return match &blobs[*blob].location {
                BlobLocation::Named(first) if first != path => {
                    fs::hard_link(first, path).map(|()| false)
                }
                _ => make_blob(&blobs[*blob], contents).map(|_| true),
            };
        }
    };
    made.or_else(
        |error| if error.kind() == ErrorKind::AlreadyExists { Ok(false) } else { Err(error) },
    )
}

fn make_blob(Blob { location, size, extents }: &Blob, contents: &File) -> io::Result<OwnedFd> {
    let file = match location {
        BlobLocation::Named(path) => {
            open(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, OWNER_ONLY)
        }
        BlobLocation::Deleted(_) => open("/tmp", OFlags::RDWR | OFlags::TMPFILE, OWNER_ONLY),
        BlobLocation::Memory { .. } => memfd_create("copy", MemfdFlags::ALLOW_SEALING),
    }?;
    ftruncate(&file, *size)?;
    for extent in extents {
        seek(&file, SeekFrom::Start(extent.at))?;
        let mut stored_at = extent.stored_at;
        let end = extent.stored_at + extent.len;
        while stored_at < end {
            let left = (end - stored_at) as usize;
            if sendfile(&file, contents, Some(&mut stored_at), left)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }
    if let BlobLocation::Memory { seals: seals @ 1.. } = location {
        fcntl_add_seals(&file, SealFlags::from_bits_retain(*seals))?;
    }
    Ok(file)
}

fn make_pair(pair: &EndpointPair) -> io::Result<[OwnedFd; 2]> {
    match pair {
        EndpointPair::Sockets { kind, unread } => {
            let ends: [OwnedFd; 2] = channel::pair(SocketType::from_raw(*kind as u32))?.into();
            for (sender, messages) in ends.iter().rev().zip(unread) {
                for message in messages {
                    if send(sender, message, SendFlags::DONTWAIT)? < message.len() {
                        return Err(rustix::io::Errno::AGAIN.into());
                    }
                }
            }
            Ok(ends)
        }
        EndpointPair::Pipe { capacity, content } => {
            let (out, into) = pipe()?;
            if *capacity != DEFAULT_PIPE_CAPACITY {
                fcntl_setpipe_size(&into, *capacity)?;
            }
            // If the user is over the kernel's pipe quota, a new pipe is smaller than usual, so a
            // blocking write could wait forever.
            if !content.is_empty() {
                fcntl_setfl(&into, OFlags::NONBLOCK)?;
                if rustix::io::write(&into, content)? < content.len() {
                    return Err(rustix::io::Errno::AGAIN.into());
                }
                fcntl_setfl(&into, OFlags::empty())?;
            }
            Ok([out, into])
        }
    }
}

fn make_socket(
    Socket { family, kind, options, address, listens, session }: &Socket,
) -> io::Result<OwnedFd> {
    let family = AddressFamily::from_raw(*family as u16);
    let kind = SocketType::from_raw(*kind as u32);
    let socket = rustix::net::socket(family, kind, None)?;
    for (level, name, value) in options {
        set_option(socket.as_fd(), *level, *name, *value)?;
    }
    match address {
        Some(Address::Internet(address)) => bind(&socket, address)?,
        Some(Address::Path(path)) => bind(&socket, &SocketAddrUnix::new(&path[..])?)?,
        Some(Address::Abstract(name)) => bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?,
        None => {}
    }
    if *listens {
        listen(&socket, LISTEN_BACKLOG)?;
    }
    if let Some((endpoint, packet)) = session {
        crate::sql_session::resume(&socket, endpoint, packet)?;
    }
    Ok(socket)
}

/// Gives each watch its old number. A watch that can have no event is left out, and its number stays unused.
fn add_watches(instance: &OwnedFd, watches: &[Watch]) -> io::Result<()> {
    const INOTIFY_IOC_SETNEXTWD: libc::Ioctl = 0x4004_4900;
    let set_next = |number: i32| {
        // SAFETY: this request takes only a number.
        check(unsafe {
            libc::ioctl(instance.as_raw_fd(), INOTIFY_IOC_SETNEXTWD, libc::c_long::from(number))
        })
    };
    for Watch { number, mask, path } in watches {
        if let Some(path) = path {
            set_next(*number)?;
            let flags =
                inotify::WatchFlags::from_bits_retain(*mask) | inotify::WatchFlags::DONT_FOLLOW;
            inotify::add_watch(instance, path, flags)?;
        }
    }
    watches.last().map_or(Ok(()), |last| set_next(last.number.saturating_add(1)).map(drop))
}

fn make_timer(clock: i32, setting: &[i64; 4]) -> io::Result<OwnedFd> {
    // SAFETY: the new descriptor has no other owner.
    let timer = unsafe { OwnedFd::from_raw_fd(check(libc::timerfd_create(clock, 0))?) };
    set_timer(&timer, setting).map(|()| timer)
}

pub(crate) fn set_timer(timer: &OwnedFd, setting: &[i64; 4]) -> io::Result<()> {
    let (setting, old) = (setting.as_ptr().cast(), std::ptr::null_mut());
    // SAFETY: the kernel only reads the setting, which is a `struct itimerspec`.
    check(unsafe { libc::timerfd_settime(timer.as_raw_fd(), 0, setting, old) }).map(drop)
}

fn make_signals(set: u64) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads the set, and the new descriptor has no other owner.
    unsafe {
        let made = check(libc::syscall(libc::SYS_signalfd4, -1i64, &raw const set, 8u64, 0u64))?;
        Ok(OwnedFd::from_raw_fd(made as i32))
    }
}

fn times(Attributes { modified: (tv_sec, tv_nsec), .. }: &Attributes) -> Timestamps {
    let time = Timespec { tv_sec: *tv_sec, tv_nsec: *tv_nsec };
    Timestamps { last_access: time, last_modification: time }
}
