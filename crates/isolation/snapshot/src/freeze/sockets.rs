//! Describes the app's sockets. A socket can be copied if it is not connected, if it is one end
//! of a pair within the app, or if it is an idle connection to the PostgreSQL endpoint.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::{IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use privsep::procfs::Fields;
use privsep::syscall::check;
use privsep::{Context, Error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, getpeername, getsockname, recv, send,
};

use crate::format::{Address, EndpointPair, Socket};
use crate::sql_session;

/// The most bytes that may wait to be read at one end of a socket pair.
const MAX_UNREAD: usize = 64 << 10;

/// The socket options that a copy inherits, if they are set.
const OPTIONS: [(i32, i32); 11] = [
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_REUSEPORT),
    (SOL_SOCKET, libc::SO_KEEPALIVE),
    (SOL_SOCKET, libc::SO_BROADCAST),
    (SOL_SOCKET, libc::SO_PASSCRED),
    (IPPROTO_IPV6, libc::IPV6_V6ONLY),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_DEFER_ACCEPT),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
];

/// Describes a socket that is not connected, or is connected to one of `databases`. Returns `None` for a
/// connected Unix socket, and fails for any other connection.
pub(super) fn single(
    socket: BorrowedFd<'_>,
    databases: &[SocketAddr],
) -> Result<Option<Socket>, Error> {
    let mut session = None;
    let setting = |name| option(socket, SOL_SOCKET, name).context("look at its socket");
    let family = setting(libc::SO_DOMAIN)?;
    let kind = setting(libc::SO_TYPE)?;
    let listens = setting(libc::SO_ACCEPTCONN)? != 0;
    let name = getsockname(socket).context("look at its socket")?;
    let peer = getpeername(socket).ok().flatten().filter(|_| !listens);
    let address = match (family, peer) {
        (libc::AF_UNIX, Some(_)) => return Ok(None),
        (libc::AF_UNIX, None) => {
            let name = SocketAddrUnix::try_from(name).context("look at its socket")?;
            let path = name.path_bytes().map(|path| Address::Path(path.to_vec()));
            path.or_else(|| name.abstract_name().map(|name| Address::Abstract(name.to_vec())))
        }
        (libc::AF_INET | libc::AF_INET6, None) => SocketAddr::try_from(name)
            .ok()
            .filter(|address| address.port() != 0)
            .map(Address::Internet),
        (libc::AF_INET | libc::AF_INET6, Some(peer)) => {
            let peer = SocketAddr::try_from(peer).context("look at its socket")?;
            // Java connects to an IPv4 address from an IPv6 socket.
            if !databases.contains(&SocketAddr::new(peer.ip().to_canonical(), peer.port())) {
                return Err(Error::new(format!("it is a connection to {peer}")).help(
                    "copies cannot share a connection: have the app connect when a request needs it",
                ));
            }
            if events(socket)?.is_empty() {
                session = Some((peer, sql_session::save(socket)?));
            }
            None
        }
        _ => return Err(Error::new("it is a netlink socket")),
    };
    // A stream socket that was never connected polls as hung up, but one whose connection has
    // broken polls as readable.
    if events(socket)?.contains(PollFlags::IN) {
        return Err(Error::new(
            "it is a socket with something left to read, or a broken connection",
        )
        .help("have the app close it, and connect when a request needs it"));
    }
    let set = |(level, name)| {
        Some((level, name, option(socket, level, name).ok().filter(|value| *value != 0)?))
    };
    let options = OPTIONS.into_iter().filter_map(set).collect();
    Ok(Some(Socket { family, kind, options, address, listens, session }))
}

/// Describes the pair that a connected Unix socket is end 0 of. Also returns the device and inode of its peer, unless the peer is closed.
///
/// It finds the peer by sending a byte, and seeing which of `others` receives it.
pub(super) fn pair(
    socket: BorrowedFd<'_>,
    others: &[OwnedFd],
) -> Result<(EndpointPair, Option<(u64, u64)>), Error> {
    let kind = option(socket, SOL_SOCKET, libc::SO_TYPE).context("look at its socket")?;
    let no_peer =
        || Error::new("it is a Unix socket that is half closed, or has no peer in the app");
    let own = unread(socket)?;
    match events(socket)? {
        now if now.contains(PollFlags::HUP) => {
            return Ok((EndpointPair::Sockets { kind, unread: [own, Vec::new()] }, None));
        }
        now if now.contains(PollFlags::RDHUP) => return Err(no_peer()),
        _ => {}
    }
    // A datagram socket can be connected to a peer that is not connected back.
    let is_connected = |other: &&OwnedFd| {
        getpeername(other)
            .is_ok_and(|name| name.is_none_or(|name| name.address_family() == AddressFamily::UNIX))
    };
    let others =
        others.iter().filter(is_connected).map(|other| Ok((other, unread(other.as_fd())?)));
    let others = others.collect::<Result<Vec<_>, Error>>()?;
    let send = |message: &[u8]| send(socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    send(&[0]).map_err(|_| no_peer())?;
    let has_grown =
        |(other, before): &(&OwnedFd, _)| unread(other.as_fd()).ok().as_ref() != Some(before);
    let (peer, theirs) = others.into_iter().find(has_grown).ok_or_else(no_peer)?;
    // The byte is at the end of the peer's queue, so the whole queue is taken out and the rest is sent again.
    let mut buffer = vec![0; MAX_UNREAD + 1];
    while recv(peer, &mut buffer[..], RecvFlags::DONTWAIT).is_ok() {}
    theirs.iter().try_for_each(|message| send(message).map(drop)).context("look at its peer")?;
    let found = rustix::fs::fstat(peer).context("look at its peer")?;
    Ok((EndpointPair::Sockets { kind, unread: [own, theirs] }, Some((found.st_dev, found.st_ino))))
}

/// Returns the messages that wait at a connected Unix socket, and leaves them there. A stream has at most one.
fn unread(socket: BorrowedFd<'_>) -> Result<Vec<Vec<u8>>, Error> {
    let now = events(socket)?;
    if !now.contains(PollFlags::IN) {
        return Ok(Vec::new());
    }
    let peek = || {
        let has_files = Fields::read("self", format_args!("fdinfo/{}", socket.as_raw_fd()))?
            .number("scm_fds", 10)?
            > 0;
        let is_stream = option(socket, SOL_SOCKET, libc::SO_TYPE)? == libc::SOCK_STREAM;
        let old_offset = option(socket, SOL_SOCKET, libc::SO_PEEK_OFF)?;
        set_option(socket, SOL_SOCKET, libc::SO_PEEK_OFF, 0)?;
        let mut buffer = vec![0; MAX_UNREAD + 1];
        let mut messages = Vec::new();
        let mut bytes = 0;
        while !has_files
            && bytes <= MAX_UNREAD
            && let Ok((len, _)) =
                recv(socket, &mut buffer[..], RecvFlags::DONTWAIT | RecvFlags::PEEK)
        {
            if len == 0 && now.contains(PollFlags::RDHUP) {
                break;
            }
            messages.push(buffer[..len].to_vec());
            bytes += len.max(1);
        }
        set_option(socket, SOL_SOCKET, libc::SO_PEEK_OFF, old_offset)?;
        let messages =
            if is_stream && !messages.is_empty() { vec![messages.concat()] } else { messages };
        io::Result::Ok((!has_files && bytes <= MAX_UNREAD).then_some(messages))
    };
    peek().context("look at its socket")?.ok_or_else(|| {
        Error::new("a Unix socket has descriptors, or more than 64 KiB, waiting to be read")
    })
}

fn events(socket: impl std::os::fd::AsFd) -> Result<PollFlags, Error> {
    let mut fds = [PollFd::new(&socket, PollFlags::IN | PollFlags::RDHUP)];
    poll(&mut fds, Some(&Timespec::default())).context("look at its socket")?;
    Ok(fds[0].revents())
}

pub(crate) fn set_option(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: i32,
) -> io::Result<()> {
    // SAFETY: the kernel reads one int.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4)
    })
    .map(drop)
}

fn option(socket: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<i32> {
    let mut value = 0i32;
    let mut len = 4;
    // SAFETY: the kernel writes at most `len` bytes.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len)
    })
    .map(|_| value)
}
