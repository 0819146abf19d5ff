//! Carries a connection to the PostgreSQL endpoint from a template to its copies.
//!
//! While the app is stopped, its socket is used to ask the endpoint for the session's state. A copy
//! connects anew and sends that state first, so the app finds its settings and prepared statements.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use privsep::{Context, Error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, connect, recv, send};

/// The tag of the request for a session's state, and of the reply.
pub const FREEZE_TAG: u8 = 0xf0;
/// The most bytes in that state. A new socket takes this much without waiting for its peer to read.
pub const MAX_SAVED: usize = 1 << 20;
const REPLY_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// Returns the packet that continues the session. Nothing may be waiting to be read on `socket`.
pub(crate) fn save(socket: BorrowedFd<'_>) -> Result<Vec<u8>, Error> {
    let packet = ask(socket).context("ask for its database session")?;
    packet.filter(|packet| !packet.is_empty()).ok_or_else(|| {
        Error::new(
            "it is a database connection in the middle of a statement, a transaction or a cursor",
        )
        .help("have the app commit or roll back before it goes idle")
    })
}

pub(crate) fn resume(socket: &OwnedFd, endpoint: &SocketAddr, packet: &[u8]) -> io::Result<()> {
    connect(socket, endpoint)?;
    let is_whole = send(socket, packet, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)? == packet.len();
    is_whole
        .then_some(())
        .ok_or_else(|| io::Error::other("a database session has too many prepared statements"))
}

/// Returns None if the app has a statement under way. Its response then comes before the reply, so it is
/// handed back to the endpoint, which sends it again for the app to read.
fn ask(socket: BorrowedFd<'_>) -> io::Result<Option<Vec<u8>>> {
    request(socket, &[])?;
    let mut taken = Vec::new();
    while taken.len() < MAX_SAVED {
        let mut header = [0; 5];
        receive(socket, &mut header)?;
        let [tag, length @ ..] = header;
        let mut body =
            vec![0; (u32::from_be_bytes(length) as usize).saturating_sub(4).min(MAX_SAVED)];
        receive(socket, &mut body)?;
        match tag {
            FREEZE_TAG if taken.is_empty() => return Ok(Some(body)),
            FREEZE_TAG => return request(socket, &taken).map(|()| None),
            _ => taken.extend(header.into_iter().chain(body)),
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

fn request(socket: BorrowedFd<'_>, body: &[u8]) -> io::Result<()> {
    let message = [&[FREEZE_TAG][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
    Ok(send(socket, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)?)
}

fn receive(socket: BorrowedFd<'_>, mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&REPLY_TIMEOUT))?;
        match recv(socket, &mut *buffer, RecvFlags::DONTWAIT)? {
            (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            (count, _) => buffer = &mut buffer[count..],
        }
    }
    Ok(())
}
