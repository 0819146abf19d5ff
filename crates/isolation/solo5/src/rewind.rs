//! Rewinds a guest by booting it again in the same tender, with its memory and devices as they were at
//! first.
//!
//! 1. The server sends the tender a signal with a random number.
//! 2. The tender resets the guest, discards the frames that wait for it, and sends the number on the link.
//! 3. The server discards all frames up to that one. The guest cannot have known the number, so every
//!    later frame is from its next boot.
//! 4. The tender boots the guest when the server sends the next frame.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use privsep::syscall::check;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read, write};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A real-time signal, which is either queued with its value or refused.
pub(crate) const SIGNAL: i32 = 40;
/// The index of `si_value` among the 64-bit words of a `siginfo_t`.
pub(crate) const VALUE_WORD: usize = 3;

/// The server's means to rewind one tender.
pub struct RewindHandle(OwnedFd);

impl RewindHandle {
    /// `link` is the server's end of the tender's link.
    pub fn open(pid: u32, link: &OwnedFd) -> io::Result<RewindHandle> {
        let pid = Pid::from_raw(pid.cast_signed()).ok_or(Errno::SRCH)?;
        let tender = pidfd_open(pid, PidfdFlags::empty())?;
        // If the link is still open, the tender has not exited, so its pid has not been reused.
        match poll(&mut [PollFd::new(link, PollFlags::RDHUP)], Some(&Timespec::default()))? {
            0 => Ok(RewindHandle(tender)),
            _ => Err(Errno::SRCH.into()),
        }
    }

    /// Returns when the guest has been reset. Nothing else may use `link` meanwhile.
    pub async fn rewind(&self, link: &AsyncFd<OwnedFd>) -> io::Result<()> {
        let mut number = [0; 8];
        getrandom(&mut number, GetRandomFlags::empty())?;
        let mut info = [0u64; size_of::<libc::siginfo_t>() / 8];
        info[..2].copy_from_slice(&[SIGNAL as u64, libc::SI_QUEUE.cast_unsigned().into()]);
        info[VALUE_WORD] = u64::from_ne_bytes(number);
        // SAFETY: the kernel only reads the `siginfo_t`.
        check(unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), SIGNAL, info.as_ptr(), 0)
        })?;
        let mut frame = [0; 9];
        loop {
            match link.async_io(Interest::READABLE, |link| Ok(read(link, &mut frame)?)).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length if frame[..length] == number => return Ok(()),
                _ => {}
            }
        }
    }
}

/// The tender's part of step 2. It neither allocates nor uses thread-local storage.
pub(crate) fn confirm(link: BorrowedFd<'_>, number: u64) -> Result<(), Errno> {
    loop {
        match read(link, &mut [0]) {
            Ok(0) => return Err(Errno::PIPE),
            Err(Errno::AGAIN) => break,
            result => result?,
        };
    }
    loop {
        match write(link, &number.to_ne_bytes()) {
            // The guest has filled the socket, and the server is emptying it.
            Err(Errno::AGAIN) => {}
            result => return result.map(drop),
        }
    }
}
