//! Rewinds the descriptors of a copy: it closes the new ones, and resets those of the snapshot.
//!
//! The init process has a duplicate of each open file of the snapshot. It resets the file through
//! that, and then checks that the file polls as it did and that /proc describes it as it did.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use privsep::procfs::OpenText;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, SeekFrom, fcntl_getfl, fcntl_setfl, seek};
use rustix::io::{Errno, ioctl_fionread};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{RecvFlags, SocketAddrAny, SocketFlags, accept_with, connect_unspec};
use rustix::net::{getsockname, recv};

use super::calls::descriptor_gaps;
use super::obstacle::Obstacle;
use super::scratch::Attributes;
use super::script::{ANY_RESULT, Script};
use crate::format::{Descriptor, EndpointPair, OpenFile, OpenFileKind, Snapshot, Socket};
use crate::freeze::duplicate_from;
use crate::{restore, sql_session};

/// The most messages or connections that are discarded from one socket.
const MAX_DISCARDED: usize = 4096;

pub(super) struct Descriptors {
    snapshot: &'static Snapshot,
    /// One entry for each open file of the snapshot.
    files: Vec<HeldFile>,
    /// For each process, an entry for each of its descriptors.
    descriptions: Vec<Vec<Description>>,
}

struct HeldFile {
    frozen: &'static OpenFile,
    fd: OwnedFd,
    flags: OFlags,
    /// How it polled in the new copy.
    events: PollFlags,
    /// Set for a pipe or a socket, whose owner can change its mode and times.
    attributes: Option<Attributes>,
    /// Set for a socket that sending would bind to a port.
    address: Option<SocketAddrAny>,
}

/// The entry of a descriptor in /proc/PID/fdinfo: its offset, flags and locks, and what its kind adds.
struct Description {
    frozen: &'static Descriptor,
    file: OpenText,
    old: String,
}

impl Descriptors {
    pub fn record(snapshot: &'static Snapshot) -> io::Result<Descriptors> {
        let mut files = Vec::new();
        let mut descriptions = Vec::new();
        for process in &snapshot.processes {
            let mut own = Vec::new();
            for frozen in &process.descriptors {
                // Open files are numbered in the order of their first descriptors.
                if frozen.open_file == files.len() {
                    let fd = duplicate_from(process.pid, frozen.number)?;
                    files.push(HeldFile::new(&snapshot.files.open_files[frozen.open_file], fd)?);
                }
                let mut file =
                    OpenText::open(process.pid, format_args!("fdinfo/{}", frozen.number))?;
                let old = lasting_part(file.read()?).to_owned();
                own.push(Description { frozen, file, old });
            }
            descriptions.push(own);
        }
        let mut descriptors = Descriptors { snapshot, files, descriptions };
        let events = descriptors.poll()?;
        descriptors.files.iter_mut().zip(events).for_each(|(file, events)| file.events = events);
        Ok(descriptors)
    }

    /// Adds the steps that close the new descriptors of the process at `index`.
    pub fn plan_closing(&self, index: usize, script: &mut Script) {
        for (first, last) in descriptor_gaps(&self.snapshot.processes[index]) {
            script.call(libc::SYS_close_range, &[first.into(), last.into(), 0]);
        }
    }

    /// Resets the buffers of all files, and returns which of them it has changed. The new descriptors must
    /// be closed by now.
    pub fn reset_files(&self) -> Result<Vec<bool>, Obstacle> {
        let events = self.poll()?;
        let mut changed = Vec::with_capacity(self.files.len());
        let mut pairs = vec![[None, None]; self.snapshot.files.pairs.len()];
        for (file, events) in self.files.iter().zip(&events) {
            let is_readable = events.contains(PollFlags::IN);
            if let OpenFileKind::End(pair, end) = file.frozen.kind {
                pairs[pair][end] = Some((file, is_readable));
            }
            changed.push(file.reset(is_readable)?);
        }
        let pairs = self.snapshot.files.pairs.iter().zip(pairs);
        let pairs =
            pairs.map(|(pair, ends)| reset_pair(pair, ends)).collect::<Result<Vec<_>, _>>()?;
        for (file, is_changed) in self.files.iter().zip(&mut changed) {
            *is_changed |= matches!(file.frozen.kind, OpenFileKind::End(pair, _) if pairs[pair]);
        }
        let events = if changed.contains(&true) { self.poll()? } else { events };
        for (file, events) in self.files.iter().zip(events) {
            Obstacle::Descriptor.unless(events == file.events)?;
            file.attributes.iter().try_for_each(|attributes| attributes.restore(&file.fd))?;
        }
        Ok(changed)
    }

    /// Whether /proc describes each descriptor of the process at `index` as in the new copy.
    pub fn are_unchanged(&mut self, index: usize) -> bool {
        let mut descriptions = self.descriptions[index].iter_mut();
        descriptions.all(|own| own.file.read().is_ok_and(|new| lasting_part(new) == own.old))
    }

    /// Resets the offsets and flags of the descriptors of the process at `index`, and adds the steps
    /// that only the process can take. Returns whether all descriptors were as in the snapshot.
    pub fn repair(&mut self, index: usize, script: &mut Script) -> Result<bool, Obstacle> {
        let mut is_same = true;
        for Description { frozen, file, old } in &mut self.descriptions[index] {
            let new = lasting_part(file.read()?);
            if new == old {
                continue;
            }
            is_same = false;
            let HeldFile { frozen: OpenFile { kind, position, .. }, fd, flags, .. } =
                &self.files[frozen.open_file];
            fcntl_setfl(fd, *flags)?;
            let number = frozen.number as u64;
            script.call(
                libc::SYS_fcntl,
                &[number, libc::F_SETFD as u64, frozen.closes_on_exec.into()],
            );
            match kind {
                OpenFileKind::Path(..) | OpenFileKind::Blob(_) => {
                    seek(fd, SeekFrom::Start(*position))?;
                }
                OpenFileKind::Epoll if holds_watches(self.snapshot, index, frozen) => {
                    let watched = new.lines().filter_map(|line| line.strip_prefix("tfd:"));
                    for target in
                        watched.filter_map(|line| line.split_whitespace().next()?.parse().ok())
                    {
                        let arguments = [number, libc::EPOLL_CTL_DEL as u64, target, 0];
                        script.expect(ANY_RESULT, libc::SYS_epoll_ctl, &arguments);
                    }
                    plan_watches(frozen, libc::EPOLL_CTL_ADD, |_| true, script);
                }
                _ => {}
            }
        }
        Ok(is_same)
    }

    /// Adds the steps that rearm the edge-triggered watches of the process at `index`. /proc does not
    /// show whether such a watch has reported its file.
    pub fn plan_rearming(&self, index: usize, script: &mut Script) {
        let is_edge_triggered = |events| events & libc::EPOLLET.cast_unsigned() != 0;
        for frozen in &self.snapshot.processes[index].descriptors {
            plan_watches(frozen, libc::EPOLL_CTL_MOD, is_edge_triggered, script);
        }
    }

    /// The number of the app's TCP sockets that listen.
    pub fn tcp_listeners(&self) -> u64 {
        let listens = |socket: &Socket| socket.listens && socket.family != libc::AF_UNIX;
        self.sockets().filter(|(socket, _)| listens(socket)).count() as u64
    }

    /// Starts the timers, and connects each database session again.
    pub fn restart(&self) -> io::Result<()> {
        for HeldFile { frozen, fd, .. } in &self.files {
            if let OpenFileKind::Timer { setting, .. } = &frozen.kind {
                restore::set_timer(fd, setting)?;
            }
        }
        for (socket, file) in self.sockets() {
            if let Some((endpoint, packet)) = &socket.session {
                file.with_flags(file.flags - OFlags::NONBLOCK, || {
                    sql_session::resume(&file.fd, endpoint, packet)
                })?;
            }
        }
        Ok(())
    }

    fn sockets(&self) -> impl Iterator<Item = (&Socket, &HeldFile)> {
        self.files.iter().filter_map(|file| match &file.frozen.kind {
            OpenFileKind::Socket(socket) => Some((socket, file)),
            _ => None,
        })
    }

    /// Returns the events of each file whose events depend on nothing but its own buffers.
    fn poll(&self) -> io::Result<Vec<PollFlags>> {
        let wanted = PollFlags::IN | PollFlags::OUT | PollFlags::PRI | PollFlags::RDHUP;
        let polled = self.files.iter().filter(|file| file.is_polled());
        let mut fds: Vec<_> = polled.map(|file| PollFd::new(&file.fd, wanted)).collect();
        poll(&mut fds, Some(&Timespec::default()))?;
        let mut events = fds.iter().map(PollFd::revents);
        let next = |file: &HeldFile| file.is_polled().then(|| events.next()).flatten();
        Ok(self.files.iter().map(next).map(|events| events.unwrap_or(PollFlags::empty())).collect())
    }
}

impl HeldFile {
    fn new(frozen: &'static OpenFile, fd: OwnedFd) -> io::Result<HeldFile> {
        use OpenFileKind::{End, Gate, Output, Socket};
        let has_own_inode = matches!(frozen.kind, End(..) | Socket(_) | Output | Gate);
        let is_unbound = matches!(&frozen.kind, Socket(socket) if socket.address.is_none() && socket.session.is_none());
        Ok(HeldFile {
            frozen,
            flags: fcntl_getfl(&fd)?,
            events: PollFlags::empty(),
            attributes: has_own_inode.then(|| Attributes::of(&fd)).transpose()?,
            address: is_unbound.then(|| getsockname(&fd)).transpose()?,
            fd,
        })
    }

    fn is_polled(&self) -> bool {
        match &self.frozen.kind {
            OpenFileKind::Socket(socket) => socket.session.is_none(),
            OpenFileKind::End(..) | OpenFileKind::Event { .. } | OpenFileKind::Inotify(_) => true,
            _ => false,
        }
    }

    /// Discards what waits to be read from a file that is not one of a pair. Returns whether it has
    /// changed how the file polls.
    fn reset(&self, is_readable: bool) -> Result<bool, Obstacle> {
        if let Some(old) = &self.address {
            Obstacle::Descriptor.unless(getsockname(&self.fd)? == *old)?;
        }
        // After `MSG_MORE`, a UDP socket holds the start of its next datagram.
        if let OpenFileKind::Socket(Socket { family, kind: libc::SOCK_DGRAM, .. }) =
            self.frozen.kind
            && matches!(family, libc::AF_INET | libc::AF_INET6)
        {
            // SAFETY: this request writes one integer.
            let unsent =
                unsafe { ioctl(&self.fd, Getter::<{ libc::TIOCOUTQ as Opcode }, i32>::new()) }?;
            Obstacle::Descriptor.unless(unsent == 0)?;
        }
        match &self.frozen.kind {
            OpenFileKind::Socket(Socket { session: Some(_), .. }) => connect_unspec(&self.fd)?,
            OpenFileKind::Socket(Socket { listens: true, .. }) if is_readable => {
                self.discard(|| accept_with(&self.fd, SocketFlags::CLOEXEC).map(|_| 1))?
            }
            OpenFileKind::Socket(_) if is_readable => self.discard_messages()?,
            OpenFileKind::Inotify(_) if is_readable => self.discard_bytes()?,
            OpenFileKind::Event { count, .. } if is_readable || *count > 0 => {
                self.discard_bytes()?;
                rustix::io::write(&self.fd, &count.to_ne_bytes())?;
                return Ok(true);
            }
            _ => return Ok(false),
        }
        Ok(is_readable)
    }

    fn discard_bytes(&self) -> io::Result<()> {
        self.discard(|| rustix::io::read(&self.fd, &mut [0; 16 << 10]))
    }

    /// Unlike in a stream, a length of 0 here is not the end.
    fn discard_messages(&self) -> io::Result<()> {
        self.discard(|| recv(&self.fd, &mut [0; 16 << 10], RecvFlags::empty()).map(|_| 1))
    }

    /// Calls `take` until it would block or returns 0. If anything is left then, a later check fails.
    fn discard(&self, take: impl Fn() -> Result<usize, Errno>) -> io::Result<()> {
        self.with_flags(self.flags | OFlags::NONBLOCK, || {
            let mut results = std::iter::repeat_with(&take).take(MAX_DISCARDED);
            match results.find(|result| !matches!(result, Ok(1..))) {
                Some(Ok(_) | Err(Errno::AGAIN)) => Ok(()),
                Some(Err(errno)) => Err(errno.into()),
                None => Err(io::ErrorKind::QuotaExceeded.into()),
            }
        })
    }

    fn with_flags(&self, flags: OFlags, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        fcntl_setfl(&self.fd, flags)?;
        work().and(fcntl_setfl(&self.fd, self.flags).map_err(io::Error::from))
    }
}

/// Gives a pipe or a socket pair the unread data of the snapshot. Each end that is open comes with
/// whether it is readable. Returns whether anything had to be done.
fn reset_pair(pair: &EndpointPair, ends: [Option<(&HeldFile, bool)>; 2]) -> Result<bool, Obstacle> {
    // A request can open the missing end through /proc.
    if let (EndpointPair::Pipe { .. }, [None, Some((writer, _))]) = (pair, ends) {
        Obstacle::Descriptor.unless(ioctl_fionread(&writer.fd)? == 0)?;
    }
    let mut is_changed = false;
    for (index, end) in ends.iter().enumerate() {
        let Some((reader, is_readable)) = end else { continue };
        let (unread, is_stream) = match pair {
            EndpointPair::Pipe { content, .. } if index == 0 && !content.is_empty() => {
                (std::slice::from_ref(content), true)
            }
            EndpointPair::Pipe { .. } => (&[][..], true),
            EndpointPair::Sockets { kind, unread } => {
                (&unread[index][..], *kind == libc::SOCK_STREAM)
            }
        };
        let writer = ends[1 - index].map(|(writer, _)| writer);
        let has_lost_peer = writer.is_none() && matches!(pair, EndpointPair::Sockets { .. });
        if unread.is_empty() && (!is_readable || has_lost_peer) {
            continue;
        }
        is_changed = true;
        if is_stream { reader.discard_bytes() } else { reader.discard_messages() }?;
        for message in unread {
            let writer = writer.ok_or(Obstacle::Descriptor)?;
            writer.with_flags(writer.flags | OFlags::NONBLOCK, || {
                let written = rustix::io::write(writer.fd.as_fd(), message)?;
                (written == message.len()).then_some(()).ok_or(io::ErrorKind::WriteZero.into())
            })?;
        }
    }
    Ok(is_changed)
}

/// Whether this is the first descriptor of an epoll instance, whose process has added the watches.
fn holds_watches(snapshot: &Snapshot, index: usize, descriptor: &Descriptor) -> bool {
    let mut all = snapshot.processes[..=index].iter().flat_map(|process| &process.descriptors);
    all.find(|other| other.open_file == descriptor.open_file)
        .is_some_and(|first| std::ptr::eq(first, descriptor))
}

fn plan_watches(
    epoll: &Descriptor,
    operation: i32,
    is_wanted: fn(u32) -> bool,
    script: &mut Script,
) {
    for (target, events, data) in epoll.watches.iter().filter(|(_, events, _)| is_wanted(*events)) {
        // `struct epoll_event` is packed.
        let event = script.store(&[u64::from(*events) | data << 32, data >> 32]);
        let arguments = [epoll.number as u64, operation as u64, *target as u64, event];
        // An exclusive watch cannot be modified. The check of /proc finds any other failure.
        script.expect(ANY_RESULT, libc::SYS_epoll_ctl, &arguments);
    }
}

/// Leaves out the state of a timerfd, which changes by itself and is set again in any case.
fn lasting_part(description: &str) -> &str {
    description.split_once("ticks:").map_or(description, |(lasting, _)| lasting)
}
