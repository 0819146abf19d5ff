//! The tender for hvt images. The guest runs in a KVM virtual machine with one processor and no
//! devices. Its only way to ask for anything is a hypercall, which this confined process handles.

mod exit;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod hypercall;
mod kvm;
mod paging;
mod reboot;
mod x86_64;

use std::convert::Infallible;
use std::os::fd::{AsRawFd, OwnedFd};

use kvm_ioctls::{VcpuExit, VcpuFd};
use privsep::seccomp::Action;
use privsep::seccomp::Condition::Int;
use privsep::{Context, Error};

use crate::filter;
use crate::guest::Guest;
use crate::memory::Memory;
use exit::GuestExit;
use hypercall::Hypercalls;
use reboot::Reboot;

pub(crate) use kvm::open_kvm;

const KVM_RUN: i32 = 0xae80;

pub(crate) fn run(guest: &Guest, image: OwnedFd, kvm: OwnedFd) -> Result<Infallible, Error> {
    let mut memory = Memory::load(&guest.request, image).context("map the image")?;
    let is_rewindable = guest.request.is_rewindable;
    let (mut processor, hertz) = x86_64::make_machine(kvm, &mut memory, is_rewindable)?;
    memory.write_boot_info(guest, |command_line, manifest| [hertz, command_line, manifest]);
    let reboot = is_rewindable.then(|| Reboot::new(guest, &memory, &processor)).transpose()?;
    let mut hypercalls = Hypercalls::new(guest, memory, reboot.as_ref().map(|it| &it.signal));

    let mut filter = filter::common(guest);
    filter.allow_if(libc::SYS_ioctl, &[Int(0, processor.as_raw_fd()), Int(1, KVM_RUN)]);
    filter.set(libc::SYS_ppoll, Action::Allow);
    reboot.iter().for_each(|reboot| reboot.allow(&mut filter, &processor));
    // Once the filter is installed, nothing may be allocated or freed, because that could need a
    // forbidden system call.
    let program = filter.compile();
    program.install().context("install the seccomp filter")?;
    let Err(exit) = run_until_exit(&mut processor, &mut hypercalls, reboot.as_ref());
    let (status, reason) = match exit {
        GuestExit::Halt(status) => (status, None),
        GuestExit::Fault(reason) => (128 + libc::SIGSEGV, Some(reason)),
        GuestExit::Forbidden(reason) => (128 + libc::SIGSYS, Some(reason)),
    };
    if let Some(reason) = reason {
        for text in ["tender: the guest ", reason, "\n"] {
            hypercall::print(text.as_bytes());
        }
    }
    // SAFETY: the call takes only a number, and does not return.
    unsafe { libc::_exit(status) }
}

fn run_until_exit(
    processor: &mut VcpuFd,
    hypercalls: &mut Hypercalls<'_>,
    reboot: Option<&Reboot<'_>>,
) -> Result<Infallible, GuestExit> {
    loop {
        match processor.run() {
            Ok(VcpuExit::IoOut(port, &[a, b, c, d])) => {
                hypercalls.handle(port, u32::from_le_bytes([a, b, c, d]).into())?;
            }
            Ok(VcpuExit::Intr) => {}
            Err(error) if error.errno() == libc::EINTR => {
                reboot.map_or(Ok(()), |it| it.if_asked(processor, &mut hypercalls.memory))?
            }
            Err(error) if error.errno() == libc::EAGAIN => {}
            Ok(VcpuExit::IoOut(..) | VcpuExit::IoIn(..)) => return Err(hypercall::UNKNOWN),
            Ok(VcpuExit::Hlt) => return Err(GuestExit::Forbidden("halted its processor")),
            Ok(VcpuExit::Shutdown) => {
                return Err(GuestExit::Fault("had a fault that it did not handle"));
            }
            Ok(VcpuExit::MmioRead(..) | VcpuExit::MmioWrite(..)) => {
                return Err(GuestExit::Fault("reached outside its memory"));
            }
            Err(error) if error.errno() == libc::EFAULT => {
                return Err(GuestExit::Fault("wrote to a read-only part of its image"));
            }
            Ok(_) | Err(_) => {
                return Err(GuestExit::Fault("did something that KVM cannot go on from"));
            }
        }
    }
}
