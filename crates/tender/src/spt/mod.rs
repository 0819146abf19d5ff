//! The tender process for spt images. The guest runs in this very process, under a filter that
//! leaves it a handful of system calls on its own descriptors.

mod filter;
mod memory;
mod x86_64;

use std::convert::Infallible;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use sandbox::{Child, Context, Error, Kind};

use crate::boot::Order;
use crate::manifest::{self, Properties};

/// What a guest finds in the epoll set when its timer has run out.
const TIMER_TOKEN: u64 = 0xffff_fffe;

/// Runs the launcher of tenders.
pub fn launcher_main() -> Result<(), Error> {
    // A huge page would cost each guest 2 MiB for the first byte that it touches.
    rustix::thread::disable_transparent_huge_pages(true).context("turn huge pages off")?;
    sandbox::serve(&Kind { namespaces: false, main })
}

fn main(mut child: Child<'_>) -> i32 {
    let Err(error) = run(&mut child);
    let _ = rustix::io::write(&child.channel, format!("tender: {error}\n").as_bytes());
    1
}

fn run(child: &mut Child<'_>) -> Result<Infallible, Error> {
    child.join_cgroup()?;
    rustix::stdio::dup2_stdout(&child.channel).context("attach the console")?;
    let events = epoll::create(epoll::CreateFlags::empty()).context("make an epoll set")?;
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)
        .context("make a timer")?;
    let watch = |fd: &OwnedFd, token| {
        epoll::add(&events, fd, EventData::new_u64(token), EventFlags::IN).context("watch a device")
    };
    watch(&timer, TIMER_TOKEN)?;

    // A prepared tender waits here.
    let (order, mut fds) = child.receive::<Order>()?;
    if fds.len() != order.devices.len() + 1 {
        return Err(Error::new("it ran out of descriptors"));
    }
    child.limit(order.limits)?;
    child.drop_root()?;
    memory::load(&order.layout, order.memory, &fds.remove(0)).context("map the image")?;

    let devices = || order.devices.iter().zip(&fds);
    for (((_, properties), fd), handle) in devices().zip(1..) {
        if let Properties::Net { .. } = properties {
            watch(fd, handle)?;
        }
    }
    let manifest =
        manifest::render(devices().map(|((name, it), fd)| (&**name, *it, fd.as_raw_fd())));
    let (events, timer) = (events.as_raw_fd(), timer.as_raw_fd());
    let boot_info = memory::write_boot_info(&order, &manifest, [events, timer]);

    let filter =
        filter::filter(events, timer, devices().map(|((_, it), fd)| (*it, fd.as_raw_fd())));
    // It is never dropped: freeing memory may take a system call that the filter forbids.
    let program = filter.compile();
    program.install().context("install the seccomp filter")?;
    // SAFETY: the image and its boot information are in place, and this process is confined.
    unsafe { x86_64::enter(order.layout.entry, order.memory, boot_info) }
}
