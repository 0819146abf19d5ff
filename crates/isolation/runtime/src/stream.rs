//! One stream type for all the ways in which ppce connects to an app.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

/// A connection with the app in one instance.
pub enum Stream {
    Socket(TcpStream),
    Link(solo5::Stream),
    /// A socket of any family that was received from another process, or that leads to an instance
    /// helper.
    Passed(UnixStream),
    /// Any other, such as a stream through the cluster node that runs the instance.
    Other(Box<dyn Duplex>),
}

/// Any bidirectional stream.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

impl Stream {
    pub fn passed(socket: OwnedFd) -> io::Result<Stream> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        UnixStream::from_std(socket.into()).map(Stream::Passed)
    }

    /// Connects to a server on the network.
    pub async fn dial(address: &str) -> io::Result<Stream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true).map(|()| Stream::Socket(stream))
    }

    /// Returns the underlying socket, so that it can be passed to another process.
    pub fn into_socket(self) -> io::Result<OwnedFd> {
        match self {
            Stream::Socket(stream) => stream.into_std().map(OwnedFd::from),
            Stream::Passed(stream) => stream.into_std().map(OwnedFd::from),
            Stream::Link(_) | Stream::Other(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Returns the raw stream, whose writes fail once the app stops reading. `Stream` itself hides
    /// that error, which suits only HTTP.
    pub fn into_raw(self) -> Box<dyn Duplex> {
        match self {
            Stream::Socket(stream) => Box::new(stream),
            Stream::Passed(stream) => Box::new(stream),
            Stream::Link(stream) => Box::new(stream),
            Stream::Other(stream) => stream,
        }
    }

    /// Returns false once the app has closed the connection.
    pub(crate) fn is_open(&self) -> bool {
        let socket = match self {
            Stream::Link(stream) => return stream.is_open(),
            Stream::Other(_) => return true,
            Stream::Socket(stream) => stream.as_fd(),
            Stream::Passed(stream) => stream.as_fd(),
        };
        poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(0)
    }
}

macro_rules! delegate {
    ($this:ident.$method:ident($($argument:expr),*)) => {
        match $this.get_mut() {
            Stream::Socket(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Passed(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Other(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Link(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        delegate!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // An app may refuse an upload and close without reading it. The error is hidden so that the
        // response can still be read, and reading shows that the connection has ended.
        match ready!(delegate!(self.poll_write(cx, bytes))) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                Poll::Ready(Ok(bytes.len()))
            }
            written => Poll::Ready(written),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_shutdown(cx))
    }
}
