use sandbox::seccomp::Test::{AtMost, Equals, Int};
use sandbox::seccomp::{Action, Filter};

use super::x86_64::ARCH_SET_FS;
use crate::manifest::Properties;

const CONSOLE: i32 = 1;

/// All that a guest may ask of the kernel. Any other call kills it.
pub(super) fn filter(
    events: i32,
    timer: i32,
    devices: impl Iterator<Item = (Properties, i32)>,
) -> Filter {
    let mut filter = Filter::new(Action::Kill);
    filter.set(libc::SYS_exit_group, Action::Allow);
    filter.allow_if(libc::SYS_write, &[Int(0, CONSOLE)]);
    filter.allow_if(libc::SYS_epoll_pwait, &[Int(0, events)]);
    filter.allow_if(libc::SYS_timerfd_settime, &[Int(0, timer)]);
    // Other clocks would show how much CPU other processes use.
    filter.allow_if(libc::SYS_clock_gettime, &[Int(0, libc::CLOCK_MONOTONIC)]);
    filter.allow_if(libc::SYS_clock_gettime, &[Int(0, libc::CLOCK_REALTIME)]);
    // For thread-local storage.
    filter.allow_if(libc::SYS_arch_prctl, &[Int(0, ARCH_SET_FS)]);
    for (properties, fd) in devices {
        match properties {
            Properties::Net { .. } => {
                filter.allow_if(libc::SYS_read, &[Int(0, fd)]);
                filter.allow_if(libc::SYS_write, &[Int(0, fd)]);
            }
            // One block at a time and within the capacity, so that it cannot grow the file.
            Properties::Block { capacity, block_size } => {
                let size = u64::from(block_size);
                let tests = [Int(0, fd), Equals(2, size), AtMost(3, capacity - size)];
                filter.allow_if(libc::SYS_pread64, &tests);
                filter.allow_if(libc::SYS_pwrite64, &tests);
            }
        }
    }
    filter
}
