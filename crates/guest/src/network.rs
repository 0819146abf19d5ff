//! The guest's TCP stack, with the connections that come in and those that go out.

use alloc::vec::Vec;
use core::cell::RefCell;
use core::hint::black_box;
use core::net::Ipv4Addr;
use core::time::Duration;

use smoltcp::iface::{
    Config, Interface, PollIngressSingleResult, PollResult, SocketHandle, SocketSet,
};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::IpCidr;

use crate::connection::Connection;
use crate::net::Net;
use crate::parse::Parsed;
use crate::{Response, heap, monotonic, solo5};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const PORT: u16 = 80;
const FIRST_PORT: u16 = 49_152;
/// In each direction, for each connection. With 256 MiB or more there is room for 1,100 connections.
const BUFFER: usize = 28 << 10;
/// ppce never waits for a lone acknowledgement, and a timer for each would wake the guest for nothing.
const ACK_DELAY: smoltcp::time::Duration = smoltcp::time::Duration::from_millis(100);
/// Frames taken in before the connections get a turn.
const BATCH: usize = 64;

pub(crate) struct Network {
    net: Net,
    interface: Interface,
    pub sockets: SocketSet<'static>,
    connections: Vec<(SocketHandle, Connection)>,
    /// Sockets for going out that are not in use.
    unused: Vec<SocketHandle>,
    next_port: u16,
    timer: Option<Instant>,
    /// Frames have come in that the connections may not have seen.
    has_news: bool,
}

/// State of the whole guest.
pub(crate) struct Global<T>(pub RefCell<Option<T>>);

// SAFETY: it is only used after `solo5::assert_guest`. A guest has one thread and gets no signals.
unsafe impl<T> Sync for Global<T> {}

static NETWORK: Global<Network> = Global(RefCell::new(None));

pub(crate) fn with<T>(work: impl FnOnce(&mut Network) -> T) -> T {
    solo5::assert_guest();
    work(NETWORK.0.borrow_mut().get_or_insert_with(Network::new))
}

impl Network {
    #[inline(never)]
    fn new() -> Network {
        let mut net = Net::new();
        let mut config = Config::new(net.mac.into());
        config.random_seed = crate::random();
        let mut interface = Interface::new(config, &mut net, now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));
        let (sockets, (connections, unused)) = (SocketSet::new(Vec::new()), Default::default());
        Network {
            net,
            interface,
            sockets,
            connections,
            unused,
            next_port: FIRST_PORT,
            timer: None,
            has_news: false,
        }
    }

    pub fn receive(&mut self) {
        let time = now();
        for _ in 0..BATCH {
            // smoltcp has no backlog: each SYN takes the one listening socket.
            self.listen();
            if self.interface.poll_ingress_single(time, &mut self.net, &mut self.sockets)
                == PollIngressSingleResult::None
            {
                break;
            }
        }
    }

    /// Advances the connections from `index` on, up to one that has a whole request.
    pub fn next_request(&mut self, index: &mut usize) -> Option<Parsed> {
        while let Some((handle, connection)) = self.connections.get_mut(*index) {
            if let Some(parsed) = connection.advance(self.sockets.get_mut(*handle)) {
                return Some(parsed);
            }
            *index += 1;
        }
        None
    }

    pub fn respond(&mut self, index: usize, to: &Parsed, response: &Response) {
        self.connections[index].1.respond(to, response);
    }

    pub fn send_and_wait(&mut self) {
        self.send();
        if !core::mem::take(&mut self.has_news) {
            self.wait();
        }
    }

    /// Starts a connection to a port of ppce's. None if there is no memory for it.
    pub fn connect(&mut self, port: u16) -> Option<SocketHandle> {
        let handle = self.unused.pop().or_else(|| self.add_socket())?;
        self.next_port = self.next_port.checked_add(1).unwrap_or(FIRST_PORT);
        let socket: &mut Socket<'_> = self.sockets.get_mut(handle);
        // If it fails, the socket stays closed, which its user sees.
        let _ = socket.connect(self.interface.context(), (HOST, port), self.next_port);
        Some(handle)
    }

    pub fn disconnect(&mut self, handle: SocketHandle) {
        self.sockets.get_mut::<Socket<'_>>(handle).abort();
        self.send();
        self.unused.push(handle);
    }

    /// Moves frames until `attempt` gives something.
    pub fn until<T>(
        &mut self,
        handle: SocketHandle,
        mut attempt: impl FnMut(&mut Socket<'static>) -> Option<T>,
    ) -> T {
        loop {
            if let Some(result) = attempt(self.sockets.get_mut(handle)) {
                return result;
            }
            self.send();
            self.wait();
            self.receive();
            self.has_news = true;
        }
    }

    pub fn send(&mut self) {
        let time = now();
        while self.interface.poll_egress(time, &mut self.net, &mut self.sockets) != PollResult::None
        {
        }
    }

    fn wait(&mut self) {
        let time = now();
        // There is no event for room on the link, so a stuck frame is tried again shortly.
        let soon = time + smoltcp::time::Duration::from_micros(100);
        let deadline = if self.net.is_stuck() {
            Some(soon)
        } else {
            self.interface.poll_at(time, &self.sockets)
        };
        // Setting a timer is dear in a virtual machine, so one that is merely early is left to run.
        let stale = self.timer.is_some_and(|timer| timer <= time);
        if stale || deadline.is_some_and(|deadline| self.timer.is_none_or(|timer| deadline < timer))
        {
            self.timer = deadline;
            solo5::set_timer(
                deadline.map(|it| Duration::from_micros(it.total_micros().cast_unsigned())),
            );
        }
        solo5::wait();
    }

    /// Keeps one socket listening: a finished one, a new one, or else an idle one.
    fn listen(&mut self) {
        if self.find(|socket, _| socket.is_listening()).is_some() {
            return;
        }
        let add = |own: &mut Network| {
            let handle = own.add_socket()?;
            own.connections.push((handle, Connection::default()));
            Some(own.connections.len() - 1)
        };
        let free = (self.find(|socket, _| !socket.is_open()).or_else(|| add(self))).or_else(|| {
            self.find(|socket, it| socket.state() != State::SynReceived && it.is_idle(socket))
        });
        if let Some((handle, connection)) = free.map(|index| &mut self.connections[index]) {
            *connection = Connection::default();
            let socket: &mut Socket<'_> = self.sockets.get_mut(*handle);
            socket.abort();
            let _ = socket.listen(PORT);
        }
    }

    /// One whose request is being handled is passed over, or its answer could go to another client.
    fn find(&self, wanted: impl Fn(&Socket<'_>, &Connection) -> bool) -> Option<usize> {
        self.connections
            .iter()
            .position(|(handle, it)| !it.is_handled && wanted(self.sockets.get(*handle), it))
    }

    fn add_socket(&mut self) -> Option<SocketHandle> {
        let (input, output) = heap::take_untouched(2 * BUFFER)?.split_at_mut(BUFFER);
        // Takes their first page faults now, which in a spare is before anybody waits.
        (input[0], output[0]) = black_box((0, 0));
        let mut socket = Socket::new(SocketBuffer::new(input), SocketBuffer::new(output));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(Some(ACK_DELAY));
        Some(self.sockets.add(socket))
    }
}

fn now() -> Instant {
    Instant::from_micros(monotonic().as_micros() as i64)
}
