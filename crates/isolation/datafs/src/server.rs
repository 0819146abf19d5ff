//! The loop that handles the kernel's FUSE requests, one at a time.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;

use crate::device::Device;
use crate::draft::DraftSpace;
use crate::lock_waiters::{self, LockWaiters};
use crate::monitor::MonitorClient;
use crate::nodes::{self, Nodes};
use crate::protocol::Request;
use crate::spin::Spinner;
use crate::state::{Access, FlushCause, ServerState};
use crate::wire::{FuseRequest, IN_HEADER, MAX_TRANSFER, ROOT, Reader, Writer, op};

/// The shared memory that outlives a file server holds a page of settings, the current request, and
/// the nodes.
const SETTINGS: usize = 4096;
const REQUEST: usize = MAX_TRANSFER + 4096;
pub(crate) const MEMORY: usize = SETTINGS + REQUEST + nodes::MEMORY;
/// Offsets in the settings page.
const MAY_BYPASS: usize = 0;
const IS_UNUSED: usize = 1;
const IS_WRITING: usize = 2;
const GENERATION: Range<usize> = 4..8;
const EPOCH: Range<usize> = 8..12;
/// The length of the longest request so far.
const LONGEST: Range<usize> = 12..16;
const WAITING: usize = 16;

/// How long the kernel may cache an open file's attributes. They change only through this server,
/// which then tells the kernel.
const OPEN_FILE_SECONDS: u64 = 3600;

pub(crate) fn handshake(device: &OwnedFd, memory: &mut [u8]) -> io::Result<()> {
    let (settings, buffer) = memory.split_at_mut(SETTINGS);
    let length = rustix::io::read(device, &mut buffer[..REQUEST])?;
    let request = FuseRequest::parse(&buffer[..length])?;
    let (reply, may_bypass) = Writer::init(request.fields)?;
    Device::new(device).reply(request.unique, Ok(&reply.0));
    settings[MAY_BYPASS] = may_bypass.into();
    buffer[..IN_HEADER].fill(0);
    Ok(())
}

pub(crate) fn serve(device: &OwnedFd, memory: &mut [u8], channel: OwnedFd) -> io::Result<()> {
    let (settings, rest) = memory.split_at_mut(SETTINGS);
    let (buffer, table) = rest.split_at_mut(REQUEST);
    let generation = increment(&mut settings[GENERATION])?;
    let (settings, lock_waiters) = settings.split_at_mut(WAITING);
    let (lock_waiters, orphaned) =
        LockWaiters::new(&mut lock_waiters.as_chunks_mut().0[..lock_waiters::MAX_WAITERS]);
    let mut server = ServerState {
        device: Device::new(device),
        monitor: MonitorClient::new(channel),
        nodes: Nodes::new(table),
        listings: HashMap::new(),
        may_bypass: settings[MAY_BYPASS] != 0,
        generation,
        epoch: Reader(&settings[EPOCH]).u32()?,
        handles: 0,
        open_handles: 0,
        write_only: HashSet::new(),
        may_create: None,
        space: DraftSpace::default(),
        lock_waiters,
    };
    // Fail the request that the previous file server died with. Until it gets a reply, the process
    // that made it cannot even be killed.
    if let Some(request) = FuseRequest::parse(buffer).ok().filter(|request| request.unique != 0) {
        server.device.reply(request.unique, Err(Errno::IO));
    }
    for unique in orphaned {
        server.device.reply(unique, Err(Errno::IO));
    }
    server.lock_waiters.save();
    let mut spinner = Spinner::default();
    while !server.monitor.lost {
        buffer[..IN_HEADER].fill(0);
        server.retry_locks();
        if !server.lock_waiters.is_empty() && !server.device.wait(lock_waiters::RETRY_INTERVAL) {
            continue;
        }
        // The init process reads these flags, which the compiler cannot know.
        std::hint::black_box(&mut *settings)[IS_WRITING] = (!server.write_only.is_empty()).into();
        std::hint::black_box(&mut *settings)[IS_UNUSED] = (server.open_handles == 0).into();
        match spinner.receive(device, || rustix::io::read(device, &mut *buffer)) {
            Ok(length) => {
                let longest = Reader(&settings[LONGEST]).u32()?.max(length as u32);
                settings[LONGEST].copy_from_slice(&longest.to_ne_bytes());
                std::hint::black_box(&mut *settings)[IS_UNUSED] = 0;
                std::hint::black_box(&mut *settings)[IS_WRITING] = 1;
                server.handle(FuseRequest::parse(&buffer[..length])?)
            }
            Err(Errno::INTR | Errno::NOENT | Errno::AGAIN) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

pub(crate) fn is_unused(memory: &[u8]) -> bool {
    memory[IS_UNUSED] != 0
}

pub(crate) fn is_writing(memory: &[u8]) -> bool {
    memory[IS_WRITING] != 0
}

pub(crate) fn forget(device: &OwnedFd, memory: &mut [u8]) -> io::Result<()> {
    let (settings, rest) = memory.split_at_mut(SETTINGS);
    let (buffer, table) = rest.split_at_mut(REQUEST);
    let device = Device::new(device);
    let nodes = Nodes::new(table);
    nodes.names_in(ROOT).try_for_each(|collection| device.forget_entry(ROOT, collection))?;
    nodes.wipe();
    let mut longest = Reader(&settings[LONGEST]).u32()? as usize;
    // The kernel now reports the nodes that it has dropped. The next file server uses their ids again.
    while device.wait(Duration::ZERO) {
        let length = rustix::io::read(device.fd, &mut *buffer)?;
        longest = longest.max(length);
        let FuseRequest { opcode, unique, .. } = FuseRequest::parse(&buffer[..length])?;
        if ![op::FORGET, op::BATCH_FORGET].contains(&opcode) {
            device.reply(unique, Err(Errno::IO));
            return Err(io::ErrorKind::ResourceBusy.into());
        }
    }
    buffer[..longest.min(REQUEST)].fill(0);
    settings[LONGEST].fill(0);
    settings[IS_UNUSED] = 0;
    settings[IS_WRITING] = 0;
    increment(&mut settings[EPOCH]).map(drop)
}

/// Adds 1 to a setting, and returns its new value.
fn increment(setting: &mut [u8]) -> io::Result<u32> {
    let value = Reader(setting).u32()?.wrapping_add(1);
    setting.copy_from_slice(&value.to_ne_bytes());
    Ok(value)
}

impl ServerState<'_> {
    fn handle(&mut self, request: FuseRequest<'_>) {
        let unique = request.unique;
        match self.dispatch(request) {
            Ok(None) => {}
            Ok(Some(reply)) => self.device.reply(unique, Ok(&reply.0)),
            Err(errno) => self.device.reply(unique, Err(errno)),
        }
    }

    /// Runs one request. Returns `None` if the request needs no reply, has already had one, or is
    /// queued for a lock.
    fn dispatch(
        &mut self,
        FuseRequest { opcode, unique, node, owner, mut fields }: FuseRequest<'_>,
    ) -> Result<Option<Writer>, Errno> {
        let done = |()| Writer::default();
        Ok(Some(match opcode {
            op::LOOKUP => {
                self.may_create = None;
                let (id, is_fixed) = self.look_up(node, fields.name()?)?;
                self.entry(id, owner, is_fixed)?
            }
            op::FORGET => {
                self.nodes.forget(node, fields.u64()?);
                return Ok(None);
            }
            op::BATCH_FORGET => {
                for _ in 0..fields.u32().and_then(|count| fields.skip(4).map(|_| count))? {
                    self.nodes.forget(fields.u64()?, fields.u64()?);
                }
                return Ok(None);
            }
            op::GETATTR | op::SETATTR => {
                if opcode == op::SETATTR {
                    let change = fields.attribute_change()?;
                    if let Some(size) = change.size {
                        self.truncate(node, size, !change.has_handle)?;
                    }
                    self.set_attributes(node, change.attributes)?;
                }
                let known = self.nodes.get(node)?;
                let seconds = if known.open.is_used() { OPEN_FILE_SECONDS } else { 0 };
                Writer::attributes(node, &known.visible_stat(), owner, seconds)
            }
            op::ACCESS => self.access(node, fields.u32()?).map(done)?,
            op::MKDIR => self
                .make_directory(node, fields.skip(8)?.name()?)
                .and_then(|id| self.entry(id, owner, false))?,
            op::UNLINK | op::RMDIR => {
                self.remove(node, fields.name()?, opcode == op::RMDIR).map(done)?
            }
            op::RENAME | op::RENAME2 => {
                let to = fields.u64()?;
                let flags = if opcode == op::RENAME2 { fields.u64()? as u32 } else { 0 };
                self.rename((node, fields.name()?), (to, fields.name()?), flags).map(done)?
            }
            op::OPENDIR => Writer::default().opened(self.open_handle(Access::Read, 0), 0),
            op::READDIR => {
                self.read_directory(node, fields.u64()?, fields.u64()?, fields.u32()? as usize)?
            }
            op::RELEASEDIR => {
                let handle = self.count_release(fields.u64()?);
                self.listings.remove(&handle);
                Writer::default()
            }
            op::CREATE => {
                let flags = fields.u32()?.cast_signed();
                let mode = fields.u32()?;
                let (id, handle) = self.create(node, fields.skip(8)?.name()?, flags, mode)?;
                self.entry(id, owner, false)?.opened(handle, 0)
            }
            op::OPEN => self
                .open(node, fields.u32()?.cast_signed())
                .map(|(handle, flags)| Writer::default().opened(handle, flags))?,
            op::READ => {
                return self
                    .read(unique, node, fields.u64()?, fields.u64()?, fields.u32()?)
                    .map(|()| None);
            }
            op::WRITE => {
                let handle = fields.u64()?;
                let offset = fields.u64()?;
                let appends = fields.skip(16)?.u32()?.cast_signed() & libc::O_APPEND != 0;
                let bytes = fields.skip(4)?.0;
                self.write(node, handle, offset, bytes, appends)?;
                Writer::default().u32s([bytes.len() as u32, 0])
            }
            op::FSYNC | op::FSYNCDIR => {
                self.flush(node, fields.u64()?, FlushCause::Fsync)?;
                self.monitor.request(&Request::Sync).map(|_| Writer::default())?
            }
            op::FLUSH => {
                let handle = fields.u64()?;
                let lock_owner = fields.skip(8)?.u64()?;
                let saved = self.flush(node, handle, FlushCause::Close);
                saved.and(self.unlock_on_close(node, handle, lock_owner)).map(done)?
            }
            op::GETLK => self.test_lock(fields.lock(node)?).map(Writer::conflict)?,
            op::SETLK => self.set_lock(fields.lock(node)?).map(done)?,
            op::SETLKW => {
                return Ok(self.wait_for_lock(unique, fields.lock(node)?)?.then(Writer::default));
            }
            op::INTERRUPT => {
                self.interrupt(fields.u64()?);
                return Ok(None);
            }
            op::RELEASE => {
                let handle = self.count_release(fields.u64()?);
                self.release(node, handle).map(done)?
            }
            op::STATFS => Writer::statfs(),
            op::SYMLINK | op::LINK | op::MKNOD => return Err(Errno::PERM),
            // On `ENOSYS`, the kernel manages without the operation.
            _ => return Err(Errno::NOSYS),
        }))
    }

    fn count_release(&mut self, handle: u64) -> u64 {
        self.open_handles = self.open_handles.saturating_sub(self.is_own(handle).into());
        self.write_only.remove(&handle);
        handle
    }

    /// The kernel may cache the directory of a collection or a person for a second. All that is in it is
    /// looked up, and checked, each time.
    fn entry(&mut self, id: u64, owner: [u32; 2], is_fixed: bool) -> Result<Writer, Errno> {
        let seconds = u64::from(is_fixed);
        Ok(Writer::entry(
            id,
            self.epoch.into(),
            &self.nodes.get(id)?.visible_stat(),
            owner,
            seconds,
        ))
    }
}
