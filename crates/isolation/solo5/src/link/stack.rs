//! The TCP stack at ppce's end of one link.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::{AnySocket, tcp};
use smoltcp::wire::{HardwareAddress, IpCidr, IpProtocol, Ipv4Packet, TcpPacket};

use super::ethernet::{Backlog, EthernetDevice, FRAME, GUEST, HOST};

const MAX_CONNECTIONS: usize = 1024;
/// How many connections the guest may have begun and not completed.
const MAX_HALF_OPEN: usize = 16;
/// The buffer size for each direction of each connection.
const BUFFER: usize = 48 << 10;
/// How long an ACK is delayed. That is long enough for the next request or response to carry it, so
/// the guest is not woken for the ACK alone. A guest that waits for the ACK is delayed a quarter as
/// long as Linux would delay it.
const ACK_DELAY: smoltcp::time::Duration = smoltcp::time::Duration::from_millis(10);
const FIRST_PORT: u16 = 32_768;
/// The most frames that one call to `exchange` reads.
const BATCH: usize = 64;

/// What the link's driver task waits for besides frames.
#[derive(Clone, Copy, Default)]
pub(super) struct Wakeup {
    /// When the next TCP timer is due.
    pub deadline: Option<Instant>,
    /// Whether frames are waiting for buffer space in the socket.
    pub blocked: bool,
}

pub(super) struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    backlog: Backlog,
    started: Instant,
    next_port: u16,
    /// The ports that the guest may connect to.
    forwarded_ports: Vec<u16>,
    half_open: Vec<(u16, SocketHandle)>,
    /// The guest's connections that the driver has not yet passed on, with their ports.
    pub accepted: Vec<(u16, SocketHandle)>,
    /// What the driver is currently waiting for.
    planned: Wakeup,
    closed: bool,
}

impl Stack {
    pub fn new(fd: &OwnedFd, forwarded_ports: &[u16]) -> Stack {
        let mut backlog = Backlog::new();
        let mut device = EthernetDevice { fd, backlog: &mut backlog, received: None };
        device.send_arp_reply();
        let zero = smoltcp::time::Instant::ZERO;
        let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut device, zero);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(HOST.into(), 24)]));
        Stack {
            interface,
            sockets: SocketSet::new(Vec::new()),
            backlog,
            started: Instant::now(),
            next_port: FIRST_PORT,
            forwarded_ports: forwarded_ports.to_vec(),
            half_open: Vec::new(),
            accepted: Vec::new(),
            planned: Wakeup::default(),
            closed: false,
        }
    }

    pub fn open(&mut self, port: u16) -> io::Result<SocketHandle> {
        if self.closed {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let open = self.sockets.iter().filter_map(|(_, socket)| tcp::Socket::downcast(socket));
        let taken: Vec<u16> =
            open.map(|socket| socket.local_endpoint().map_or(0, |end| end.port)).collect();
        if taken.len() >= MAX_CONNECTIONS {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "it has 1,024 connections open",
            ));
        }
        loop {
            self.next_port = self.next_port.checked_add(1).unwrap_or(FIRST_PORT);
            if !taken.contains(&self.next_port) && !self.forwarded_ports.contains(&self.next_port) {
                break;
            }
        }
        let mut socket = new_socket();
        socket
            .connect(self.interface.context(), (GUEST, port), self.next_port)
            .map_err(io::Error::other)?;
        Ok(self.sockets.add(socket))
    }

    pub fn socket(&mut self, handle: SocketHandle) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(handle)
    }

    pub fn remove(&mut self, handle: SocketHandle) {
        self.sockets.remove(handle);
    }

    /// Moves the stack's clock forward.
    #[cfg(feature = "fuzz")]
    pub fn advance_clock(&mut self, by: Duration) {
        self.started = self.started.checked_sub(by).unwrap_or(self.started);
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Processes the frames that the guest has sent, and sends what is due. Returns whether the
    /// socket has been drained, or `None` once the guest has exited.
    pub fn exchange(&mut self, fd: &OwnedFd) -> Option<bool> {
        let now = self.now();
        let mut frame = [0; FRAME];
        let mut drained = false;
        for _ in 0..BATCH {
            match rustix::io::read(fd, &mut frame) {
                Err(Errno::AGAIN) => {
                    drained = true;
                    break;
                }
                // `ECONNRESET` only means that the guest left frames unread. Its last frames can
                // still be read.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Ok(0) | Err(_) => {
                    self.close();
                    return None;
                }
                Ok(len) => self.receive_frame(fd, now, &frame[..len]),
            }
        }
        self.keep_unread();
        self.flush(fd);
        Some(drained)
    }

    /// Aborts sockets in TIME-WAIT that still have unread data, to keep that data. smoltcp clears a
    /// socket's buffer when TIME-WAIT ends, but not when the socket is aborted.
    fn keep_unread(&mut self) {
        let sockets =
            self.sockets.iter_mut().filter_map(|(_, socket)| tcp::Socket::downcast_mut(socket));
        let finished =
            sockets.filter(|socket| socket.state() == tcp::State::TimeWait && socket.can_recv());
        finished.for_each(tcp::Socket::abort);
    }

    /// Sends the frames that are due. Returns true if the driver must now wake sooner than it
    /// planned.
    pub fn flush(&mut self, fd: &OwnedFd) -> bool {
        if self.closed {
            return false;
        }
        let now = self.now();
        let mut device = EthernetDevice { fd, backlog: &mut self.backlog, received: None };
        device.drain_backlog();
        while self.interface.poll_egress(now, &mut device, &mut self.sockets) != PollResult::None {}
        let Wakeup { deadline, blocked } = self.next_wakeup();
        let Wakeup { deadline: planned, blocked: was_blocked } = self.planned;
        blocked && !was_blocked
            || deadline.is_some_and(|deadline| planned.is_none_or(|planned| deadline < planned))
    }

    /// Returns and records what the driver should wait for next.
    pub fn plan(&mut self) -> Wakeup {
        // An earlier deadline that is still in the future is kept, which avoids waking the driver
        // for each request.
        let kept = self.planned.deadline.filter(|deadline| *deadline > Instant::now());
        let Wakeup { deadline, blocked } = self.next_wakeup();
        self.planned = Wakeup { deadline: deadline.into_iter().chain(kept).min(), blocked };
        self.planned
    }

    /// Passes one frame to the stack. A listening socket is created only for the SYN that needs it,
    /// so an idle link has no sockets.
    fn receive_frame(&mut self, fd: &OwnedFd, now: smoltcp::time::Instant, frame: &[u8]) {
        let mut device = EthernetDevice { fd, backlog: &mut self.backlog, received: None };
        device.accept(frame);
        let requested_port =
            device.received.and_then(syn_port).filter(|port| self.forwarded_ports.contains(port));
        let has_capacity = || {
            self.half_open.len() < MAX_HALF_OPEN && self.sockets.iter().count() < MAX_CONNECTIONS
        };
        if let Some(port) = requested_port.filter(|_| has_capacity()) {
            let mut socket = new_socket();
            if socket.listen(port).is_ok() {
                self.half_open.push((port, self.sockets.add(socket)));
            }
        }
        self.interface.poll_ingress_single(now, &mut device, &mut self.sockets);
        self.half_open.retain(|&(port, handle)| {
            match self.sockets.get::<tcp::Socket<'_>>(handle).state() {
                tcp::State::SynReceived => return true,
                tcp::State::Listen | tcp::State::Closed => _ = self.sockets.remove(handle),
                _ => self.accepted.push((port, handle)),
            }
            false
        });
    }

    fn next_wakeup(&mut self) -> Wakeup {
        if !self.backlog.is_empty() {
            return Wakeup { deadline: None, blocked: true };
        }
        let at = self.interface.poll_at(self.now(), &self.sockets);
        let since_start =
            |at: smoltcp::time::Instant| Duration::from_micros(at.total_micros().max(0) as u64);
        Wakeup { deadline: at.map(|at| self.started + since_start(at)), blocked: false }
    }

    /// Aborts all connections. Data that has already arrived can still be read.
    pub fn close(&mut self) {
        self.closed = true;
        let sockets =
            self.sockets.iter_mut().filter_map(|(_, socket)| tcp::Socket::downcast_mut(socket));
        sockets.for_each(tcp::Socket::abort);
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::from_micros(self.started.elapsed().as_micros() as i64)
    }
}

fn new_socket() -> tcp::Socket<'static> {
    let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(Some(ACK_DELAY));
    socket
}

/// If an IP packet is a TCP SYN, returns its destination port.
fn syn_port(packet: &[u8]) -> Option<u16> {
    let packet = Ipv4Packet::new_checked(packet)
        .ok()
        .filter(|packet| packet.next_header() == IpProtocol::Tcp)?;
    let segment = TcpPacket::new_checked(packet.payload()).ok()?;
    (segment.syn() && !segment.ack()).then(|| segment.dst_port())
}
