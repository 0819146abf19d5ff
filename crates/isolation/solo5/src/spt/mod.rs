//! The tender for spt images. The guest runs in the tender's own process, under a seccomp filter
//! that allows only a handful of system calls on the guest's own descriptors.

mod poll_set;
mod reboot;
mod x86_64;

use std::convert::Infallible;
use std::os::fd::{AsRawFd, OwnedFd};

use privsep::seccomp::Condition::Int;
use privsep::{Context, Error};

use crate::filter;
use crate::guest::Guest;
use crate::memory::{BOOT_INFO, Memory};
pub(crate) use poll_set::PollSet;

pub(crate) fn run(guest: &Guest, image: OwnedFd, events: &PollSet) -> Result<Infallible, Error> {
    let request = &guest.request;
    let mut memory = Memory::load(request, image).context("map the image")?;
    guest.nets().try_for_each(|(fd, handle)| events.watch(fd, handle))?;
    let set = events.set.as_raw_fd();
    let timer = events.timer.as_raw_fd();
    let descriptors = u64::from(set.cast_unsigned()) | u64::from(timer.cast_unsigned()) << 32;
    memory.write_boot_info(guest, |command_line, manifest| [command_line, manifest, descriptors]);

    let mut filter = filter::common(guest);
    filter.allow_if(libc::SYS_timerfd_settime, &[Int(0, timer)]);
    // Guests need this call for thread-local storage.
    filter.allow_if(libc::SYS_arch_prctl, &[Int(0, x86_64::ARCH_SET_FS)]);
    if request.is_rewindable {
        return reboot::run(guest, &memory, events, filter);
    }
    filter.allow_if(libc::SYS_epoll_pwait, &[Int(0, set)]);
    // The program is never dropped, because freeing memory may need a system call that the filter
    // forbids.
    let program = filter.compile();
    program.install().context("install the seccomp filter")?;
    // SAFETY: the image and its boot information are in place, and this process is confined.
    unsafe { x86_64::enter(request.layout.entry, request.memory, BOOT_INFO.start, 0..0) }
}
