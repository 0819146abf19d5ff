//! Waits for the next message without sleeping, while messages follow each other closely.
//!
//! Waking a sleeping core takes longer than most file operations, and each small file needs several.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const MAX_SPIN: Duration = Duration::from_micros(150);

#[derive(Default)]
pub(crate) struct Spinner {
    was_quick: bool,
}

impl Spinner {
    /// Calls `receive`, which blocks until `source` has a message.
    pub fn receive<T>(&mut self, source: &OwnedFd, receive: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let is_empty =
            || poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&Timespec::default())) == Ok(0);
        while self.was_quick && is_empty() && began.elapsed() < MAX_SPIN {
            // The sender may be waiting for this core.
            std::thread::yield_now();
        }
        let received = receive();
        self.was_quick = began.elapsed() < MAX_SPIN;
        received
    }
}
