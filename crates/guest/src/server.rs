//! The loop that accepts connections and serves them.

use alloc::vec::Vec;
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
use crate::{Request, Response, heap, monotonic, spt};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const PORT: u16 = 80;
/// In each direction, for each connection. With 256 MiB or more there is room for 1,100 connections.
const BUFFER: usize = 28 << 10;
/// Frames taken in before the connections get a turn.
const BATCH: usize = 64;

struct Server {
    sockets: SocketSet<'static>,
    connections: Vec<(SocketHandle, Connection)>,
}

/// Serves until the instance is ended.
pub fn serve(mut handler: impl FnMut(&Request) -> Response) -> ! {
    let mut net = Net::new();
    let mut config = Config::new(net.mac.into());
    config.random_seed = crate::random();
    let mut interface = Interface::new(config, &mut net, now());
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));
    let mut server = Server { sockets: SocketSet::new(Vec::new()), connections: Vec::new() };
    let mut timer = None;
    touch_memory();
    loop {
        let time = now();
        for _ in 0..BATCH {
            // smoltcp has no backlog: each SYN takes the one listening socket.
            server.listen();
            if interface.poll_ingress_single(time, &mut net, &mut server.sockets)
                == PollIngressSingleResult::None
            {
                break;
            }
        }
        for (handle, connection) in &mut server.connections {
            connection.advance(server.sockets.get_mut(*handle), &mut handler);
        }
        let time = now();
        while interface.poll_egress(time, &mut net, &mut server.sockets) != PollResult::None {}

        // There is no event for room on the link, so a stuck frame is tried again shortly.
        let soon = time + smoltcp::time::Duration::from_micros(100);
        let deadline =
            if net.is_stuck() { Some(soon) } else { interface.poll_at(time, &server.sockets) };
        // Setting a timer is dear in a virtual machine, so one that is merely early is left to run.
        let stale = timer.is_some_and(|timer| timer <= time);
        if stale || deadline.is_some_and(|deadline| timer.is_none_or(|timer| deadline < timer)) {
            timer = deadline;
            spt::set_timer(
                deadline.map(|it| Duration::from_micros(it.total_micros().cast_unsigned())),
            );
        }
        spt::wait();
    }
}

impl Server {
    /// Keeps one socket listening: a finished one, a new one, or else an idle one.
    fn listen(&mut self) {
        if self.find(|socket, _| socket.is_listening()).is_some() {
            return;
        }
        let free =
            (self.find(|socket, _| !socket.is_open()).or_else(|| self.add())).or_else(|| {
                self.find(|socket, it| socket.state() != State::SynReceived && it.is_idle(socket))
            });
        if let Some((handle, connection)) = free.map(|index| &mut self.connections[index]) {
            *connection = Connection::default();
            let socket: &mut Socket<'_> = self.sockets.get_mut(*handle);
            socket.abort();
            socket.set_nagle_enabled(false);
            let _ = socket.listen(PORT);
        }
    }

    fn find(&self, wanted: impl Fn(&Socket<'_>, &Connection) -> bool) -> Option<usize> {
        self.connections.iter().position(|(handle, it)| wanted(self.sockets.get(*handle), it))
    }

    fn add(&mut self) -> Option<usize> {
        let (input, output) = heap::take_untouched(2 * BUFFER)?.split_at_mut(BUFFER);
        // As in `touch_memory`.
        (input[0], output[0]) = black_box((0, 0));
        let handle =
            self.sockets.add(Socket::new(SocketBuffer::new(input), SocketBuffer::new(output)));
        self.connections.push((handle, Connection::default()));
        Some(self.connections.len() - 1)
    }
}

/// Takes the page faults of a first request at boot, which in a spare is before anybody waits.
#[inline(never)]
fn touch_memory() {
    black_box((&mut [1u8; 8 << 10], alloc::vec![1u8; 4 << 10]));
}

fn now() -> Instant {
    Instant::from_micros(monotonic().as_micros() as i64)
}
