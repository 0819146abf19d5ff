//! Tracks the connections that a rewindable sandbox makes to ppce.
//!
//! An app that waits for a response looks as idle as one that waits for a request. So it is rewound only
//! if ppce has sent last on each of its connections, and did so before the app was found idle.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;

use crate::Stream;

/// The connections of one instance. They must be served on the thread that checks them.
#[derive(Clone, Default)]
pub(crate) struct Traffic(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    sockets: Vec<Weak<UnixStream>>,
    /// On how many connections the instance has sent last.
    awaited: usize,
    /// When ppce last sent or closed anything, on the monotonic clock.
    last_sent: Duration,
}

/// A connection that is tracked. An empty write tells it that the instance expects no response.
struct TrackedStream {
    /// The socket may be of any family.
    socket: Arc<UnixStream>,
    traffic: Traffic,
    is_awaited: bool,
}

impl Traffic {
    pub fn track(&self, socket: OwnedFd) -> io::Result<Stream> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let socket = Arc::new(UnixStream::from_std(socket.into())?);
        let sockets = &mut self.0.lock().sockets;
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&socket));
        Ok(Stream::Other(Box::new(TrackedStream {
            socket,
            traffic: self.clone(),
            is_awaited: false,
        })))
    }

    /// Whether an instance that has been idle since this time has nothing to wait for or to react to.
    pub fn is_quiet(&self, idle_since: Duration) -> bool {
        let state = self.0.lock();
        let has_unread = |socket: Arc<UnixStream>| rustix::io::ioctl_fionread(&*socket) != Ok(0);
        state.awaited == 0
            && state.last_sent < idle_since
            && !state.sockets.iter().filter_map(Weak::upgrade).any(has_unread)
    }
}

impl TrackedStream {
    fn note_sent(&mut self) {
        let mut state = self.traffic.0.lock();
        state.awaited -= usize::from(std::mem::take(&mut self.is_awaited));
        state.last_sent = clock_gettime(ClockId::Monotonic).try_into().unwrap_or(Duration::MAX);
    }
}

impl AsyncRead for TrackedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            match self.socket.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(1..) if !self.is_awaited => {
                    self.is_awaited = true;
                    self.traffic.0.lock().awaited += 1;
                    return Poll::Ready(Ok(()));
                }
                result => return Poll::Ready(result.map(drop)),
            }
        }
    }
}

impl AsyncWrite for TrackedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket.poll_write_ready(cx))?;
            match self.socket.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => {
                    self.note_sent();
                    return Poll::Ready(result);
                }
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = shutdown(&*self.socket, Shutdown::Write);
        self.note_sent();
        Poll::Ready(result.map_err(io::Error::from))
    }
}

impl Drop for TrackedStream {
    fn drop(&mut self) {
        // The init process has a duplicate, so closing the socket would not be enough.
        let _ = shutdown(&*self.socket, Shutdown::Write);
        self.note_sent();
    }
}
