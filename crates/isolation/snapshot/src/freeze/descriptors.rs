//! Describes the file behind each of the app's descriptors, so that a copy can create its own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use privsep::procfs::{self, Fields};
use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::fs::OFlags;
use rustix::pipe::{
    PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, tee,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::time::timerfd_gettime;

use super::gate::Gate;
use super::scratch::{WritableFiles, is_host_file, is_read_only};
use super::target::FreezeTarget;
use super::{inotify, sockets};
use crate::format::{Descriptor, EndpointPair, FileIdentity, Lock, OpenFile, OpenFileKind};

const MAX_DESCRIPTORS: usize = 1000;
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
const CLOSE_HELP: &str = "close it before the app goes idle, or open it after the copy";
const KCMP_FILE: u64 = 0;
const KCMP_EPOLL_TFD: u64 = 7;

/// The open files of all processes.
pub(super) struct OpenFileTable<'a> {
    target: &'a FreezeTarget,
    gate: (u64, u64),
    output: (u64, u64),
    pub open_files: Vec<OpenFile>,
    /// For each open file, a pid and a descriptor number that refer to it.
    holders: Vec<(i32, i32)>,
    pub pairs: Vec<EndpointPair>,
    /// Indices in `pairs`, by the device and inode of a pipe, or of a socket whose peer has already
    /// been seen.
    pair_by_inode: HashMap<(u64, u64), usize>,
}

/// A descriptor that has been duplicated from one of the app's processes, with what /proc says
/// about it.
struct InspectedFd {
    file: File,
    metadata: Metadata,
    name: OsString,
    info: Fields,
    flags: OFlags,
}

impl<'a> OpenFileTable<'a> {
    pub fn new(target: &'a FreezeTarget, gate: &Gate) -> Result<OpenFileTable<'a>, Error> {
        let output = rustix::fs::fstat(rustix::stdio::stderr()).context("find its output")?;

        let output = (output.st_dev, output.st_ino);
        Ok(OpenFileTable {
            target,
            gate: gate.file,
            output,
            open_files: Vec::new(),
            holders: Vec::new(),
            pairs: Vec::new(),
            pair_by_inode: HashMap::new(),
        })
    }

    pub fn add(&mut self, pid: i32, scratch: &mut WritableFiles) -> Result<Vec<Descriptor>, Error> {
        let numbers =
            procfs::numeric_entries(&format!("/proc/{pid}/fd")).context("list its descriptors")?;
        if numbers.len() > MAX_DESCRIPTORS {
            return Err(Error::new("more than 1,000 descriptors are open").help(CLOSE_HELP));
        }
        let describe = |number| {
            self.descriptor(pid, number, scratch).map_err(|error| Error {
                message: format!("descriptor {number}: {}", error.message),
                help: error.help.or(Some(CLOSE_HELP.to_owned())),
                ..error
            })
        };
        numbers.into_iter().map(describe).collect()
    }

    fn descriptor(
        &mut self,
        pid: i32,
        number: i32,
        scratch: &mut WritableFiles,
    ) -> Result<Descriptor, Error> {
        let name = procfs::link(pid, format_args!("fd/{number}")).context("name it")?;
        self.target.refuse_data(&name)?;
        let inspected = InspectedFd::new(pid, number, name).context("look at it")?;
        let mut open_file = self.open_files.len();
        let mut watches = Vec::new();
        for (index, (holder, other)) in self.holders.iter().enumerate() {
            if is_same_file(pid, *holder, KCMP_FILE, number, *other as u64).context("compare it")? {
                open_file = index;
            }
        }
        if open_file == self.open_files.len() {
            let kind = self.kind(&inspected, scratch)?;
            if matches!(kind, OpenFileKind::Epoll) {
                watches = inspected.watches(pid, number)?;
            }
            let position = inspected.info.number("pos", 10).unwrap_or(0);
            self.open_files.push(OpenFile {
                kind,
                flags: (inspected.flags - OFlags::CLOEXEC).bits(),
                position,
            });
            self.holders.push((pid, number));
        }
        let locks = inspected
            .info
            .all("lock")
            .map(|line| parse_lock(line).ok_or_else(|| inspected.refusal("has a lease")));
        let locks = locks.collect::<Result<_, _>>()?;
        let closes_on_exec = inspected.flags.contains(OFlags::CLOEXEC);
        Ok(Descriptor { number, open_file, closes_on_exec, locks, watches })
    }

    fn kind(
        &mut self,
        inspected: &InspectedFd,
        scratch: &mut WritableFiles,
    ) -> Result<OpenFileKind, Error> {
        let InspectedFd { file, metadata, name, flags, .. } = inspected;
        let id = (metadata.dev(), metadata.ino());
        let kind = metadata.file_type();
        let text = name.to_string_lossy();
        let path = |identity| OpenFileKind::Path(name.clone(), identity);
        if flags.contains(OFlags::ASYNC) {
            Err(inspected.refusal("sends SIGIO"))
        } else if id == self.gate {
            Ok(OpenFileKind::Gate)
        } else if id == self.output {
            Ok(OpenFileKind::Output)
        } else if text == "anon_inode:inotify" {
            inotify::watches(file, &inspected.info, scratch).map(OpenFileKind::Inotify)
        } else if let Some(anon_kind) = text.strip_prefix("anon_inode:") {
            inspected
                .anonymous(anon_kind)
                .context("look at it")?
                .ok_or_else(|| inspected.refusal("cannot be copied"))
        } else if kind.is_socket() && !flags.contains(OFlags::PATH) {
            self.socket(inspected)
        } else if text.starts_with("pipe:") && !flags.contains(OFlags::RDWR) {
            if !self.pair_by_inode.contains_key(&id) {
                self.pairs.push(inspected.pipe().context("look into its pipe")?);
                self.pair_by_inode.insert(id, self.pairs.len() - 1);
            }
            Ok(OpenFileKind::End(
                self.pair_by_inode[&id],
                usize::from(flags.contains(OFlags::WRONLY)),
            ))
        } else if kind.is_char_device() && DEVICES.contains(&&*text)
            || kind.is_dir() && metadata.nlink() > 0
        {
            Ok(path(None))
        } else if !kind.is_file() {
            Err(inspected.refusal("cannot be copied"))
        } else if is_host_file(file).context("look at it")? {
            Ok(path(Some(FileIdentity::of(file).context("look at it")?)))
        } else if is_read_only(file).context("look at it")? {
            Ok(path(None))
        } else {
            scratch.add_open_file(file, Path::new(name)).map(OpenFileKind::Blob)
        }
    }

    fn socket(&mut self, inspected: &InspectedFd) -> Result<OpenFileKind, Error> {
        if let Some(pair) =
            self.pair_by_inode.get(&(inspected.metadata.dev(), inspected.metadata.ino()))
        {
            return Ok(OpenFileKind::End(*pair, 1));
        }
        if let Some(socket) = sockets::single(inspected.file.as_fd(), &self.target.databases)? {
            return Ok(OpenFileKind::Socket(socket));
        }
        let mut all = Vec::new();
        for pid in self.target.pids()? {
            for number in
                procfs::numeric_entries(&format!("/proc/{pid}/fd")).context("list sockets")?
            {
                let name =
                    procfs::link(pid, format_args!("fd/{number}")).context("list sockets")?;
                if name.as_encoded_bytes().starts_with(b"socket:") && name != inspected.name {
                    all.push(duplicate_from(pid, number).context("list sockets")?);
                }
            }
        }
        let (pair, peer) = sockets::pair(inspected.file.as_fd(), &all)?;
        if let Some(peer) = peer {
            self.pair_by_inode.insert(peer, self.pairs.len());
        }
        self.pairs.push(pair);
        Ok(OpenFileKind::End(self.pairs.len() - 1, 0))
    }
}

impl InspectedFd {
    fn new(pid: i32, number: i32, name: OsString) -> io::Result<InspectedFd> {
        let file = File::from(duplicate_from(pid, number)?);
        let info = Fields::read(pid, format_args!("fdinfo/{number}"))?;
        let flags = OFlags::from_bits_retain(info.number("flags", 8)? as u32);
        Ok(InspectedFd { metadata: file.metadata()?, file, name, info, flags })
    }

    fn refusal(&self, why: &str) -> Error {
        Error::new(format!("{:?} {why}", self.name))
    }

    fn anonymous(&self, anon_kind: &str) -> io::Result<Option<OpenFileKind>> {
        let info = &self.info;
        Ok(Some(match anon_kind {
            "[eventpoll]" => OpenFileKind::Epoll,
            "[eventfd]" => OpenFileKind::Event {
                count: info.number("eventfd-count", 16)?,
                semaphore: match info.number("eventfd-semaphore", 10) {
                    Ok(shown) => shown == 1,
                    Err(_) => self.is_semaphore()?,
                },
            },
            "[timerfd]" => {
                let timer = timerfd_gettime(&self.file)?;
                let every = timer.it_interval;
                let mut next = timer.it_value;
                if info.number("ticks", 10)? > 0 {
                    next.tv_sec = 0;
                    next.tv_nsec = 1;
                }
                let setting = [every.tv_sec, every.tv_nsec, next.tv_sec, next.tv_nsec];
                OpenFileKind::Timer { clock: info.number("clockid", 10)? as i32, setting }
            }
            "[signalfd]" => OpenFileKind::Signals(info.number("sigmask", 16)?),
            _ => return Ok(None),
        }))
    }

    /// Finds out whether an eventfd is a semaphore, which /proc shows only from Linux 6.5 on. A
    /// read takes the whole count from a plain eventfd, but only 1 from a semaphore. The count is
    /// restored afterwards.
    fn is_semaphore(&self) -> io::Result<bool> {
        let count = self.info.number("eventfd-count", 16)?;
        let mut taken = [0; 8];
        if count > u64::MAX / 2 {
            return Err(io::Error::other("its count is too high"));
        }
        let add = |count: u64| rustix::io::write(&self.file, &count.to_ne_bytes());
        add(2)?;
        rustix::io::read(&self.file, &mut taken)?;
        let semaphore = u64::from_ne_bytes(taken) == 1;
        if semaphore { rustix::io::read(&self.file, &mut taken) } else { add(count) }?;
        Ok(semaphore)
    }

    fn pipe(&self) -> io::Result<EndpointPair> {
        let capacity = fcntl_getpipe_size(&self.file)?;
        let (out, into) = pipe_with(PipeFlags::CLOEXEC)?;
        let mut content = Vec::new();
        if rustix::io::ioctl_fionread(&self.file)? > 0 {
            let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
            fcntl_setpipe_size(&into, capacity)?;
            tee(reader, into, capacity, SpliceFlags::NONBLOCK)?;
            File::from(out).read_to_end(&mut content)?;
        }
        Ok(EndpointPair::Pipe { capacity, content })
    }

    fn watches(&self, pid: i32, epoll: i32) -> Result<Vec<(i32, u32, u64)>, Error> {
        let watch = |line: &str| {
            let words: Vec<&str> = line.split_whitespace().collect();
            let word = |index: usize, radix| procfs::number(words.get(index).copied(), radix);
            let target = word(0, 10)? as i32;
            let slot = [epoll, target, 0];
            let current =
                is_same_file(pid, pid, KCMP_EPOLL_TFD, target, (&raw const slot).addr() as u64);
            let entry = (target, word(2, 16)? as u32, word(4, 16)?);
            io::Result::Ok(current.unwrap_or(false).then_some(entry))
        };
        let stale = || self.refusal("watches a descriptor that the process has closed");
        self.info
            .all("tfd")
            .map(|line| watch(line).context("look at it")?.ok_or_else(stale))
            .collect()
    }
}

pub(crate) fn duplicate_from(pid: i32, number: i32) -> io::Result<OwnedFd> {
    let process =
        pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, number, PidfdGetfdFlags::empty())?)
}

/// Compares open files of two processes with `kcmp`.
fn is_same_file(first: i32, second: i32, kind: u64, number: i32, other: u64) -> io::Result<bool> {
    let [first, second, number] = [first, second, number].map(i64::from);
    // SAFETY: the kernel reads at most three words at `other`, and fails if they are not mapped.
    Ok(check(unsafe { libc::syscall(libc::SYS_kcmp, first, second, kind, number, other) })? == 0)
}

/// Parses a lock from fdinfo, such as "1: POSIX ADVISORY READ 2 00:2f:123 10 EOF".
fn parse_lock(line: &str) -> Option<Lock> {
    let [_, kind, _, mode, _, _, start, end] = line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let command = match kind {
        "POSIX" => Some(libc::F_SETLK),
        "OFDLCK" => Some(libc::F_OFD_SETLK),
        "FLOCK" => None,
        _ => return None,
    };
    let start: i64 = start.parse().ok()?;
    let len = if end == "EOF" { 0 } else { end.parse::<i64>().ok()? - start + 1 };
    Some(Lock { command, exclusive: mode == "WRITE", start, len })
}
