//! Boots an hvt guest again in the same virtual machine.
//!
//! The machine has no devices, and its guest may use only four model-specific registers. So its memory
//! and the registers in [`FirstState`] are all the state that a guest can change.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use kvm_ioctls::VcpuFd;
use privsep::seccomp::Condition::Int;
use privsep::seccomp::Filter;
use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::event::{PollFd, PollFlags, poll};

use super::exit::GuestExit;
use super::paging;
use super::x86_64::FirstState;
use crate::guest::Guest;
use crate::memory::Memory;
use crate::memory_reset::MemoryReset;
use crate::rewind::{self, SIGNAL};

const KVM_SET_SIGNAL_MASK: libc::Ioctl = 0x4004_ae8b;
const FAILED: GuestExit = GuestExit::Fault("could not be rewound");

pub(super) struct Reboot<'a> {
    /// Readable while the server's signal is pending. That signal also ends a run of the processor.
    pub signal: OwnedFd,
    link: &'a OwnedFd,
    memory: MemoryReset,
    processor: FirstState,
}

impl<'a> Reboot<'a> {
    /// Records the state of a machine that has not run yet.
    pub fn new(
        guest: &'a Guest,
        memory: &Memory<'_>,
        processor: &VcpuFd,
    ) -> Result<Reboot<'a>, Error> {
        Ok(Reboot {
            signal: watch_signal(processor).context("watch the signal for a rewind")?,
            link: guest.nets().next().ok_or_else(|| Error::new("it has no net device"))?.0,
            memory: MemoryReset::new(memory, 0..0),
            processor: FirstState::of(processor).context("read the processor's state")?,
        })
    }

    pub fn allow(&self, filter: &mut Filter, processor: &VcpuFd) {
        self.memory.allow(filter);
        filter.allow_if(libc::SYS_read, &[Int(0, self.signal.as_raw_fd())]);
        for request in FirstState::REQUESTS {
            let conditions = [Int(0, processor.as_raw_fd()), Int(1, request.cast_signed())];
            filter.allow_if(libc::SYS_ioctl, &conditions);
        }
    }

    /// If the server has asked for it, resets the machine and waits for the next frame. The processor's
    /// last run must have been interrupted, because only then has KVM finished the last hypercall.
    pub fn if_asked(
        &self,
        processor: &mut VcpuFd,
        memory: &mut Memory<'_>,
    ) -> Result<(), GuestExit> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        if rustix::io::read(&self.signal, &mut info).is_err() {
            return Ok(());
        }
        let number = info[std::mem::offset_of!(libc::signalfd_siginfo, ssi_ptr)..].first_chunk();
        // SAFETY: the guest runs on this thread, and `memory` is borrowed mutably.
        unsafe { self.memory.apply() }.then_some(()).ok_or(FAILED)?;
        paging::write(memory);
        self.processor.restore(processor).or(Err(FAILED))?;
        let number = u64::from_ne_bytes(*number.ok_or(FAILED)?);
        rewind::confirm(self.link.as_fd(), number).or(Err(FAILED))?;
        poll(&mut [PollFd::new(self.link, PollFlags::IN)], None).map(drop).or(Err(FAILED))
    }
}

/// Blocks the signal, except while the processor runs, and returns a signalfd for it.
fn watch_signal(processor: &VcpuFd) -> std::io::Result<OwnedFd> {
    // `struct kvm_signal_mask` has the size of a mask, and then the mask.
    let nothing_blocked = [8u32, 0, 0];
    // SAFETY: all-zero is a valid `sigset_t`, the kernel only reads the masks, and the descriptor is new.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&raw mut set, SIGNAL);
        check(libc::sigprocmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut()))?;
        check(libc::ioctl(processor.as_raw_fd(), KVM_SET_SIGNAL_MASK, nothing_blocked.as_ptr()))?;
        let fd = libc::signalfd(-1, &raw const set, libc::SFD_NONBLOCK);
        check(fd).map(|_| OwnedFd::from_raw_fd(fd))
    }
}
