//! Makes a sandbox's network namespace. That is its slowest step, so a helper does it on another
//! core while the root is being assembled.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::error::check;
use crate::spread;

const STACK: usize = 64 << 10;

/// The descriptor of a socket in the new namespace, or a negative error number.
static MADE: AtomicI32 = AtomicI32::new(-libc::ECHILD);

/// A network namespace in the making. A process makes one at most.
pub(super) struct Network {
    helper: Pid,
}

impl Network {
    pub fn begin() -> io::Result<Network> {
        // Never freed, as the helper may still run on it when an error ends this process.
        let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>()));
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the helper has a stack of its own. It shares this thread's allocator and `errno`,
        // and uses neither: rustix makes its system calls directly.
        let helper = unsafe {
            libc::clone(help, stack.as_mut_ptr_range().end.cast(), flags, std::ptr::null_mut())
        };
        let helper = Pid::from_raw(check(helper)?).ok_or(Errno::CHILD)?;
        spread::to_another_core(helper);
        Ok(Network { helper })
    }

    /// Waits for it, and moves this process in.
    pub fn enter(self) -> io::Result<()> {
        rustix::io::retry_on_intr(|| waitpid(Some(self.helper), WaitOptions::empty()))?;
        let socket = match MADE.load(Ordering::Acquire) {
            errno @ ..0 => return Err(io::Error::from_raw_os_error(-errno)),
            // SAFETY: the helper made it in the table that it shared with this process, and is gone.
            socket => unsafe { OwnedFd::from_raw_fd(socket) },
        };
        // SAFETY: this request takes no argument, and returns a new descriptor.
        let namespace = unsafe {
            OwnedFd::from_raw_fd(check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGSKNS))?)
        };
        Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

extern "C" fn help(_: *mut c_void) -> c_int {
    let made = with_loopback()
        .map_or_else(|errno| -errno.raw_os_error(), std::os::fd::IntoRawFd::into_raw_fd);
    MADE.store(made, Ordering::Release);
    0
}

fn with_loopback() -> rustix::io::Result<OwnedFd> {
    // SAFETY: the flag leaves the descriptor table alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all-zero is a valid `ifreq`, which is what this request reads.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
        request.ifr_ifru.ifru_flags =
            (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as i16;
        ioctl(&socket, Setter::<{ libc::SIOCSIFFLAGS as Opcode }, _>::new(request))?;
    }
    Ok(socket)
}
