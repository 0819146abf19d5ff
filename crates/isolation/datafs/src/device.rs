//! Sends replies to the kernel.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::wire::{OUT_HEADER, PAGE, Writer};

/// The smallest reply that is spliced. Below this size, two copies cost less than the extra system
/// calls.
const SPLICE_FROM: usize = 64 << 10;

pub(crate) struct Device<'a> {
    pub fd: &'a OwnedFd,
}

impl<'a> Device<'a> {
    pub fn new(fd: &'a OwnedFd) -> Device<'a> {
        Device { fd }
    }

    /// Sends a reply. The write fails harmlessly if the kernel has abandoned the request.
    pub fn reply(&self, unique: u64, result: Result<&[u8], Errno>) {
        let header = Writer::header(unique, result.map(<[u8]>::len));
        let _ = rustix::io::writev(
            self.fd,
            &[IoSlice::new(&header.0), IoSlice::new(result.unwrap_or_default())],
        );
    }

    /// Makes the kernel ask for a node's attributes before its next read, and drop its cached pages
    /// if the attributes have changed. Dropping the pages directly could deadlock, by waiting for a
    /// read that only this process can serve.
    pub fn forget_attributes(&self, node: u64) {
        let _ = rustix::io::write(self.fd, &Writer::invalidation(node).0);
    }

    /// Puts a whole file in the kernel's page cache, and returns whether that has worked. No read of the
    /// file may be under way, because this would wait for it.
    pub fn store(&self, node: u64, bytes: &[u8]) -> bool {
        let header = Writer::store(node, bytes.len());
        rustix::io::writev(self.fd, &[IoSlice::new(&header.0), IoSlice::new(bytes)]).is_ok()
    }

    /// Makes the kernel drop an entry, and all that it has cached of what is below that. This waits
    /// for any operation on `parent`.
    pub fn forget_entry(&self, parent: u64, name: &str) -> Result<(), Errno> {
        match rustix::io::write(self.fd, &Writer::entry_invalidation(parent, name).0) {
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Waits up to `limit` for a request, and returns whether one has come.
    pub fn wait(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        poll(&mut [PollFd::new(self.fd, PollFlags::IN)], Some(&limit)) == Ok(1)
    }

    /// Replies with a range of a file. The whole range must exist.
    pub fn reply_from(&self, unique: u64, file: &File, offset: u64, length: usize) {
        if length >= SPLICE_FROM && self.splice(unique, file, offset, length).is_ok() {
            return;
        }
        let mut bytes = vec![0; length];
        let read = file.read_exact_at(&mut bytes, offset).map_err(|_| Errno::IO);
        self.reply(unique, read.map(|()| &bytes[..]));
    }

    /// Replies through a pipe, so that the kernel copies straight from the file's cached pages.
    fn splice(
        &self,
        unique: u64,
        file: &File,
        mut offset: u64,
        length: usize,
    ) -> Result<(), Errno> {
        // The pipe is not kept, because instances may share one quota for pipe buffers. The seccomp
        // filter allows `pipe2`, but not `pipe`.
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // The header takes a page, and the range may begin in the middle of a page.
        fcntl_setpipe_size(&writer, length + 2 * PAGE)?;
        rustix::io::write(&writer, &Writer::header(unique, Ok(length)).0)?;
        let mut left = length;
        while left > 0 {
            match splice(file, Some(&mut offset), &writer, None, left, SpliceFlags::NONBLOCK)? {
                0 => return Err(Errno::IO),
                moved => left -= moved,
            }
        }
        splice(&reader, None, self.fd, None, OUT_HEADER + length, SpliceFlags::empty()).map(drop)
    }
}
