//! Support for raw system calls.

/// Converts the negative result of a raw call into the error in `errno`.
pub fn check<T: Copy + Into<i64>>(result: T) -> std::io::Result<T> {
    if result.into() < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}

/// The backlog of every listening socket in a sandbox. Many first requests can arrive at once, and
/// a full backlog delays each of them by a second.
pub const LISTEN_BACKLOG: i32 = 4096;

/// How long a TCP connection has been silent. Returns `None` if this side has sent last, and so may be
/// waiting for a response.
pub fn tcp_idle_time(socket: std::os::fd::BorrowedFd<'_>) -> Option<std::time::Duration> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: all-zero is a valid `tcp_info`, and the kernel writes at most `length` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&socket);
        check(libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        ))
        .ok()?;
        info
    };
    let silent = info.tcpi_last_data_recv;
    (silent <= info.tcpi_last_data_sent).then(|| std::time::Duration::from_millis(silent.into()))
}
