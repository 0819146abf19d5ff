use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{Socket, State};

use crate::{Error, network};

/// A TCP connection to one of the services in the app's `uses`. Each call waits until it is done.
///
/// ppce closes the connection if it refuses it, and when the instance's label outgrows the service.
#[derive(Debug)]
pub struct Service(SocketHandle);

impl Service {
    /// Connects to the service that has this port inside the instance.
    pub fn connect(port: u16) -> Result<Service, Error> {
        let handle = network::with(|network| network.connect(port));
        let service =
            Service(handle.ok_or_else(|| Error::broken("there is no memory for a connection"))?);
        let connected =
            service.until(|socket| (socket.state() != State::SynSent).then(|| socket.may_send()));
        if connected { Ok(service) } else { Err(Error::broken("no service has that port")) }
    }

    /// Sends all of `bytes`.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        let queued = self.until(|socket| match socket.send_slice(bytes) {
            Ok(sent) => {
                bytes = &bytes[sent..];
                bytes.is_empty().then_some(Ok(()))
            }
            Err(_) => Some(Err(Error::broken("the connection has been closed"))),
        });
        network::with(|network| network.send());
        queued
    }

    /// Waits for bytes, and says how many it has put in `buffer`. It is 0 once the connection has ended.
    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        self.read_with(|bytes| {
            let length = bytes.len().min(buffer.len());
            buffer[..length].copy_from_slice(&bytes[..length]);
            length
        })
    }

    /// `take` gets what has come, and says how much of it it has used.
    pub(crate) fn read_with(&mut self, mut take: impl FnMut(&[u8]) -> usize) -> usize {
        self.until(|socket| match socket.can_recv() {
            true => socket.recv(|bytes| [take(bytes); 2].into()).ok(),
            false => (!socket.may_recv()).then_some(0),
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.until(|socket| Some(socket.state() == State::Established))
    }

    fn until<T>(&self, attempt: impl FnMut(&mut Socket<'static>) -> Option<T>) -> T {
        network::with(|network| network.until(self.0, attempt))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // What was written gets there first.
        self.until(|socket| (socket.send_queue() == 0 || !socket.may_send()).then_some(()));
        network::with(|network| network.disconnect(self.0));
    }
}
