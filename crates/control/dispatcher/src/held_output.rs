//! Holds back what an instance sends until its deferred reads and writes are durable.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use monitor::{InstanceError, InstanceMonitor};
use parking_lot::Mutex;
use runtime::{Duplex, InstanceConnection, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The error inside the `io::Error` of a read whose bytes could not be passed on.
#[derive(Debug, thiserror::Error)]
#[error("the instance's reads or writes could not be made durable")]
pub struct OutputWithheld;

struct HeldStream {
    stream: Box<dyn Duplex>,
    monitor: Arc<InstanceMonitor>,
    /// The mutex only makes the stream `Sync`.
    settling: Mutex<Option<BoxFuture<'static, Result<(), InstanceError>>>>,
    /// The result of a read that has not been passed on. No bytes mean the end of the stream.
    held: Option<io::Result<Bytes>>,
}

/// Every stream to an instance from outside it must go through this.
pub(crate) fn hold(monitor: &Arc<InstanceMonitor>, stream: Stream) -> Stream {
    if !monitor.is_output_held() {
        return stream;
    }
    let (stream, monitor) = (stream.into_raw(), monitor.clone());
    Stream::Other(Box::new(HeldStream { stream, monitor, settling: Mutex::default(), held: None }))
}

/// Does the same for a connection that the instance has made.
pub(crate) fn hold_connection(
    monitor: &Arc<InstanceMonitor>,
    connection: InstanceConnection,
) -> InstanceConnection {
    match connection {
        InstanceConnection::Api(stream) => InstanceConnection::Api(hold(monitor, stream)),
        InstanceConnection::Service(listener, stream) => {
            InstanceConnection::Service(listener, hold(monitor, stream))
        }
        // Each request on the first settles what it must, and an instance with the second defers nothing.
        InstanceConnection::Files(..) | InstanceConnection::Helper(_) => connection,
    }
}

impl AsyncRead for HeldStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let HeldStream { stream, monitor, settling, held } = self.get_mut();
        let settling = settling.get_mut();
        if held.is_none() {
            let before = buffer.filled().len();
            let result = ready!(Pin::new(stream).poll_read(cx, buffer));
            // The check must follow the read, to cover all that these bytes can depend on.
            if monitor.is_settled() {
                return Poll::Ready(result);
            }
            *held = Some(result.map(|()| Bytes::copy_from_slice(&buffer.filled()[before..])));
            buffer.set_filled(before);
            let monitor = monitor.clone();
            *settling = Some(Box::pin(async move { monitor.settle().await }));
        }
        if let Some(future) = settling {
            let settled = ready!(future.as_mut().poll(cx));
            *settling = None;
            if settled.is_err() {
                *held = Some(Err(io::Error::other(OutputWithheld)));
            }
        }
        let mut bytes = held.take().transpose()?.unwrap_or_default();
        buffer.put_slice(&bytes.split_to(bytes.len().min(buffer.remaining())));
        *held = bytes.has_remaining().then_some(Ok(bytes));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HeldStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
