//! What an spt guest waits on.

use std::os::fd::OwnedFd;

use privsep::{Context, Error};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};

/// The epoll token that tells a guest that its timer has expired.
const TIMER_TOKEN: u64 = 0xffff_fffe;

/// The epoll set and the timer on which a guest waits.
pub(crate) struct PollSet {
    pub(super) set: OwnedFd,
    pub(super) timer: OwnedFd,
}

impl PollSet {
    pub fn new() -> Result<PollSet, Error> {
        let set = epoll::create(epoll::CreateFlags::empty()).context("make an epoll set")?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)
            .context("make a timer")?;
        let events = PollSet { set, timer };
        events.watch(&events.timer, TIMER_TOKEN).map(|()| events)
    }

    pub(super) fn watch(&self, fd: &OwnedFd, token: u64) -> Result<(), Error> {
        epoll::add(&self.set, fd, EventData::new_u64(token), EventFlags::IN)
            .context("watch a device")
    }
}
