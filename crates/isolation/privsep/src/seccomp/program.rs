//! A compiled filter, and the ways to install it.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use crate::syscall::check;

/// A compiled filter.
pub struct Program(pub(super) Vec<libc::sock_filter>);

impl Program {
    /// Confines this thread, and every thread and process that it starts. The thread must have
    /// `no_new_privs` set.
    pub fn install(&self) -> io::Result<()> {
        self.install_with(0).map(drop)
    }

    pub fn install_in_all_threads(&self) -> io::Result<()> {
        // Without `TSYNC_ESRCH`, the kernel would report a failure by returning a thread's id.
        self.install_with(libc::SECCOMP_FILTER_FLAG_TSYNC | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH)
            .map(drop)
    }

    pub fn install_with_listener(&self) -> io::Result<OwnedFd> {
        let fd = self.install_with(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
        // SAFETY: with that flag the call returns a new descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }

    /// Returns the instructions as an array of `struct sock_filter`, for another process to install.
    pub fn to_words(&self) -> Vec<u64> {
        let word = |&libc::sock_filter { code, jt, jf, k }| {
            u64::from(code) | u64::from(jt) << 16 | u64::from(jf) << 24 | u64::from(k) << 32
        };
        self.0.iter().map(word).collect()
    }

    fn install_with(&self, flags: u64) -> io::Result<i64> {
        let len = u16::try_from(self.0.len()).map_err(io::Error::other)?;
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        check(unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        })
    }
}
