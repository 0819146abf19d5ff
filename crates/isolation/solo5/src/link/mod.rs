//! A guest's network: one end of a socketpair, with a TCP stack in user space at the other.
//!
//! Every guest is 10.0.0.2 on a link of its own, so no packet can reach anybody else.

mod ethernet;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod stack;
mod state;
mod stream;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use privsep::channel;
use rustix::net::{SocketType, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::Attachment;
use crate::manifest::DeviceProperties;
use stack::{Stack, Wakeup};
use state::LinkState;

pub use stream::Stream;

/// A guest's write to a full socket fails, so the link asks for the largest buffer that the kernel
/// gives.
const SOCKET_BUFFER: usize = 4 << 20;

/// ppce's end of a link. One task, the driver, must run [`Link::drive`].
#[derive(Clone)]
pub struct Link(Arc<LinkState>);

impl Link {
    /// Creates the two ends of a link: one for [`Link::new`], and one for a guest's network device.
    pub fn socket_pair() -> io::Result<(OwnedFd, Attachment)> {
        let (ours, theirs) = channel::pair(SocketType::SEQPACKET)?;
        rustix::io::ioctl_fionbio(&theirs, true)?;
        sockopt::set_socket_send_buffer_size(&theirs, SOCKET_BUFFER)?;
        let properties =
            DeviceProperties::Net { mac: ethernet::GUEST_MAC.0, mtu: ethernet::MTU as u16 };
        Ok((ours, Attachment { fd: theirs, properties }))
    }

    /// Starts a TCP stack on `end`. The guest may connect only to `forwarded_ports`.
    pub fn new(end: OwnedFd, forwarded_ports: &[u16]) -> io::Result<Link> {
        Ok(Link::on(Arc::new(channel::watch(end)?), forwarded_ports))
    }

    /// Like [`Link::new`], for an end that [`Link::close`] has returned.
    pub fn on(fd: Arc<AsyncFd<OwnedFd>>, forwarded_ports: &[u16]) -> Link {
        let stack = Mutex::new(Stack::new(fd.get_ref(), forwarded_ports));
        Link(Arc::new(LinkState { fd, stack, wake_driver: Notify::new() }))
    }

    /// Breaks all connections, and returns the link's end, on which it sends nothing more. The driver
    /// must have been dropped.
    pub fn close(&self) -> Arc<AsyncFd<OwnedFd>> {
        self.0.stack.lock().close();
        self.0.fd.clone()
    }

    /// Connects to a port of the guest. If the guest is still booting, the SYN waits in the socket.
    pub async fn connect(&self, port: u16) -> io::Result<Stream> {
        let stream = Stream::open(self.0.clone(), port)?;
        stream.established().await.map(|()| stream)
    }

    /// Moves frames and runs timers, until the guest has closed its end. `accept` gets each
    /// connection that the guest makes, with its port.
    pub async fn drive(&self, accept: impl Fn(u16, Stream)) {
        let LinkState { fd, stack, wake_driver } = &*self.0;
        loop {
            let Wakeup { deadline, blocked } = stack.lock().plan();
            let timer = async {
                match deadline {
                    Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
                    None => std::future::pending().await,
                }
            };
            let writable = async { Box::pin(channel::wait_writable(fd.get_ref())).await };
            let ready = tokio::select! {
                biased;
                ready = fd.readable() => ready.ok(),
                () = writable, if blocked => None,
                () = wake_driver.notified() => continue,
                () = timer => None,
            };
            let Some(drained) = stack.lock().exchange(fd.get_ref()) else { return };
            let accepted = std::mem::take(&mut stack.lock().accepted);
            for (port, handle) in accepted {
                accept(port, Stream::new(self.0.clone(), handle));
            }
            match ready {
                Some(mut ready) if drained => ready.clear_ready(),
                // Yield, so that a guest that floods its link cannot starve other tasks.
                _ => tokio::task::yield_now().await,
            }
        }
    }
}
