//! Handles a guest's hypercalls. Each hypercall passes the address of a block of 64-bit words in
//! the guest's memory, which holds its arguments and receives its results. Nothing here allocates.

use std::os::fd::OwnedFd;
use std::time::{Duration, UNIX_EPOCH};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, pread, pwrite, read, write};

use super::exit::GuestExit;
use crate::guest::Guest;
use crate::manifest::DeviceProperties;
use crate::memory::Memory;

const WALL_TIME: u16 = 0x501;
const CONSOLE: u16 = 0x502;
const POLL: u16 = 0x503;
const BLOCK_WRITE: u16 = 0x504;
const BLOCK_READ: u16 = 0x505;
const NET_WRITE: u16 = 0x506;
const NET_READ: u16 = 0x507;
const HALT: u16 = 0x508;

// The result codes of a transfer.
const DONE: u64 = 0;
const AGAIN: u64 = 1;
const INVALID: u64 = 2;
const FAILED: u64 = 3;

pub(super) const UNKNOWN: GuestExit = GuestExit::Forbidden("used a port that is no hypercall");
const BAD_ADDRESS: GuestExit =
    GuestExit::Forbidden("gave a hypercall an address that it may not use");

pub(super) struct Hypercalls<'a> {
    guest: &'a Guest,
    pub memory: Memory<'a>,
    /// The network devices, and last whatever else ends a wait.
    watched: Vec<PollFd<'a>>,
}

impl<'a> Hypercalls<'a> {
    /// A guest's wait ends early when `interrupt` is readable.
    pub fn new(
        guest: &'a Guest,
        memory: Memory<'a>,
        interrupt: Option<&'a OwnedFd>,
    ) -> Hypercalls<'a> {
        let watched = guest.nets().map(|(fd, _)| fd).chain(interrupt);
        let watched = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        Hypercalls { guest, memory, watched }
    }

    pub fn handle(&mut self, port: u16, block: u64) -> Result<(), GuestExit> {
        match port {
            WALL_TIME => {
                // This uses std's clock, because the first use of rustix's would look for the vDSO
                // with forbidden system calls.
                let now = UNIX_EPOCH.elapsed().unwrap_or_default();
                self.write_words(block, 0, [now.as_nanos() as u64])
            }
            CONSOLE => {
                let [data, len] = self.read_words(block)?;
                self.memory.readable(data, len).map(print).ok_or(BAD_ADDRESS)
            }
            POLL => {
                let [nanoseconds] = self.read_words(block)?;
                let ready = self.wait(Duration::from_nanos(nanoseconds));
                self.write_words(block, 1, [ready, ready.count_ones().into()])
            }
            BLOCK_WRITE | BLOCK_READ => {
                let result = self.transfer_blocks(port == BLOCK_WRITE, self.read_words(block)?)?;
                self.write_words(block, 4, [result])
            }
            NET_WRITE => {
                let [handle, data, len] = self.read_words(block)?;
                let frame = self.memory.readable(data, len).ok_or(BAD_ADDRESS)?;
                let result = self.net(handle).map_or(INVALID, |fd| send(fd, frame));
                self.write_words(block, 3, [result])
            }
            NET_READ => {
                let [handle, data, len] = self.read_words(block)?;
                let net = self.net(handle).filter(|_| len > 0);
                let buffer = self.memory.writable(data, len).ok_or(BAD_ADDRESS)?;
                let results = match net.map(|fd| read(fd, buffer)) {
                    None => [len, INVALID],
                    // The other end of the link has closed, so the guest can never get another
                    // request.
                    Some(Ok(0)) => return Err(GuestExit::Halt(0)),
                    Some(Ok(read)) => [read as u64, DONE],
                    Some(Err(Errno::AGAIN | Errno::INTR)) => [len, AGAIN],
                    Some(Err(_)) => [len, FAILED],
                };
                self.write_words(block, 2, results)
            }
            // The first word is a pointer for debuggers, which the tender never follows.
            HALT => {
                self.read_words(block).and_then(|[_, status]| Err(GuestExit::Halt(status as i32)))
            }
            _ => Err(UNKNOWN),
        }
    }

    fn read_words<const N: usize>(&self, block: u64) -> Result<[u64; N], GuestExit> {
        let words = self.memory.readable(block, 8 * N as u64).ok_or(BAD_ADDRESS)?.as_chunks().0;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }

    /// Writes results into an argument block, from its word `first` on. A result code is an `int`
    /// at the end of its block, and the padding after it fills the word.
    fn write_words<const N: usize>(
        &mut self,
        block: u64,
        first: u64,
        words: [u64; N],
    ) -> Result<(), GuestExit> {
        let destination =
            self.memory.writable(block + 8 * first, 8 * N as u64).ok_or(BAD_ADDRESS)?;
        destination.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        Ok(())
    }

    fn device(&self, handle: u64) -> Option<&'a (DeviceProperties, OwnedFd)> {
        self.guest.devices.get(usize::try_from(handle.checked_sub(1)?).ok()?)
    }

    fn net(&self, handle: u64) -> Option<&'a OwnedFd> {
        self.device(handle).and_then(|(properties, fd)| {
            matches!(properties, DeviceProperties::Net { .. }).then_some(fd)
        })
    }

    /// Waits for a frame. Returns a bit set with the handle of each network device that has one.
    fn wait(&mut self, timeout: Duration) -> u64 {
        let timeout = Timespec::try_from(timeout).ok();
        if poll(&mut self.watched, timeout.as_ref()).is_err() {
            return 0;
        }
        let ready =
            self.watched.iter().zip(self.guest.nets()).filter(|(net, _)| !net.revents().is_empty());
        ready.map(|(_, (_, handle))| 1 << handle).sum()
    }

    /// Reads or writes a block device, one block at a time, because the seccomp filter allows no
    /// more.
    fn transfer_blocks(&mut self, writes: bool, arguments: [u64; 4]) -> Result<u64, GuestExit> {
        let [handle, offset, data, len] = arguments;
        let Some(&(DeviceProperties::Block { capacity, block_size }, ref fd)) = self.device(handle)
        else {
            return Ok(INVALID);
        };
        let size = usize::from(block_size);
        let whole = (offset | len).is_multiple_of(block_size.into());
        if !whole || offset.checked_add(len).is_none_or(|end| end > capacity) {
            return Ok(INVALID);
        }
        let offsets = (offset..).step_by(size);
        let done = if writes {
            let blocks = self.memory.readable(data, len).ok_or(BAD_ADDRESS)?.chunks(size);
            blocks.zip(offsets).all(|(block, offset)| pwrite(fd, block, offset) == Ok(size))
        } else {
            let blocks = self.memory.writable(data, len).ok_or(BAD_ADDRESS)?.chunks_mut(size);
            blocks.zip(offsets).all(|(block, offset)| pread(fd, block, offset) == Ok(size))
        };
        Ok(if done { DONE } else { FAILED })
    }
}

/// Writes to the console.
pub(super) fn print(mut bytes: &[u8]) {
    while !bytes.is_empty()
        && let Ok(len @ 1..) = write(rustix::stdio::stdout(), bytes)
    {
        bytes = &bytes[len..];
    }
}

/// Sends a frame. This waits for buffer space, because Solo5 guests do not expect a write to fail.
fn send(net: &OwnedFd, frame: &[u8]) -> u64 {
    loop {
        match write(net, frame) {
            Ok(_) => return DONE,
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(net, PollFlags::OUT)], None),
            Err(Errno::MSGSIZE | Errno::INVAL) => return INVALID,
            Err(_) => return FAILED,
        }
    }
}
