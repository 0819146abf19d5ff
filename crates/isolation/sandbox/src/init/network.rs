//! Creates a sandbox's network namespace, and sockets on its loopback interface.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use privsep::syscall::LISTEN_BACKLOG;
use rustix::ioctl::{Opcode, Setter, ioctl};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Moves this process into a new network namespace with its loopback up, and returns a socket in
/// it.
pub(super) fn make() -> rustix::io::Result<OwnedFd> {
    // SAFETY: the flag leaves the descriptor table alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let socket = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let mut request = interface_request("lo");
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as i16;
    // SAFETY: this request only reads an `ifreq`.
    unsafe { ioctl(&socket, Setter::<{ libc::SIOCSIFFLAGS as Opcode }, _>::new(request)) }?;
    Ok(socket)
}

/// Lets the app listen on `port` even if it is below 1024. The sysctl belongs to the sandbox's
/// network namespace, so the host is not affected.
pub(super) fn allow_port(port: u16) -> io::Result<()> {
    if port >= 1024 {
        return Ok(());
    }
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

/// Has closed TCP connections vanish at once, instead of staying in TIME-WAIT with the ports that the app
/// chose for them.
pub(super) fn forget_closed_connections() -> io::Result<()> {
    std::fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")
}

/// Listens on an address whose connections are passed to the server. If it is a service's real IP address,
/// the loopback interface gets that address too. `alias` must differ for each.
pub(super) fn listen_for_server(address: SocketAddr, alias: usize) -> rustix::io::Result<OwnedFd> {
    let socket = tcp_socket(address)?;
    if !address.ip().is_loopback() {
        match add_address(&socket, address.ip(), alias) {
            Err(rustix::io::Errno::EXIST) => {}
            result => result?,
        }
        // A new IPv6 address takes a moment to become usable.
        if address.is_ipv6() {
            sockopt::set_ipv6_freebind(&socket, true)?;
        }
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, LISTEN_BACKLOG).map(|()| socket)
}

fn add_address(socket: &OwnedFd, ip: IpAddr, alias: usize) -> rustix::io::Result<()> {
    const LOOPBACK_INDEX: i32 = 1;
    const SET_ADDRESS: Opcode = libc::SIOCSIFADDR as Opcode;
    let with_address = |ip: Ipv4Addr| {
        let mut request = interface_request(&format!("lo:{alias}"));
        let mut sa_data = [0; 14];
        sa_data[2..6].copy_from_slice(&ip.octets().map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data };
        request
    };
    // SAFETY: each request only reads the struct that it is given, which is the one for the socket's family.
    unsafe {
        match ip {
            IpAddr::V4(ip) => {
                ioctl(socket, Setter::<SET_ADDRESS, _>::new(with_address(ip)))?;
                // On loopback, all addresses under the mask would be the sandbox's own.
                let mask = with_address(Ipv4Addr::BROADCAST);
                ioctl(socket, Setter::<{ libc::SIOCSIFNETMASK as Opcode }, _>::new(mask))
            }
            IpAddr::V6(ip) => {
                let ifr6_addr = libc::in6_addr { s6_addr: ip.octets() };
                let request = libc::in6_ifreq {
                    ifr6_addr,
                    ifr6_prefixlen: 128,
                    ifr6_ifindex: LOOPBACK_INDEX,
                };
                ioctl(socket, Setter::<SET_ADDRESS, _>::new(request))
            }
        }
    }
}

fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: all-zero is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    request
}

fn tcp_socket(address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_tcp_nodelay(&socket, true).map(|()| socket)
}

/// Starts a connection to the app, without waiting for the handshake.
pub(super) fn connect(mut address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let socket = tcp_socket(address)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}
