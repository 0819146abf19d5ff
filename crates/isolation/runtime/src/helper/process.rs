//! The main loop of an instance helper. The instance API is supplied by the caller.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use privsep::channel::Channel;
use privsep::rpc;
use solo5::Link;
use tokio::io::{AsyncWriteExt, split};
use tokio::net::UnixStream;
use tokio::time::Instant;

use super::protocol::{HelperRequest, HelperResponse};
use crate::Stream;
use crate::connection::{ServiceListener, loopback};
use crate::relay::{self, CopyError};
use crate::traffic::Traffic;

/// For this long after a reset, a response that is delimited by the end of its connection counts as
/// truncated. A client has the same time to read the end of a response.
const RESET_WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
struct HelperState {
    link: Option<Link>,
    last_reset: Mutex<Option<Instant>>,
    traffic: Traffic,
}

/// Serves the server's requests until `channel` closes.
///
/// `make_handler` gets the channel to the instance monitor. The handler that it returns serves each
/// connection that the instance makes, and gets the service's listener, or `None` for the instance API.
pub async fn serve<D>(channel: Channel, make_handler: impl FnOnce(Channel) -> D) -> Option<()>
where
    D: Fn(Option<&Arc<ServiceListener>>, Stream) + Send + Sync + 'static,
{
    let channel = Arc::new(channel);
    let (_, (HelperRequest::Begin { services, tracks_traffic }, fds)) =
        rpc::receive(&channel).await?
    else {
        return None;
    };
    let mut fds = fds.into_iter();
    let handler = make_handler(Channel::new(fds.next()?).ok()?);
    let link = fds.next().map(|end| Link::new(end, &services.guest_ports())).transpose().ok()?;
    let accept = Arc::new(move |address, stream| handler(services.at(address), stream));
    if let Some(link) = link.clone() {
        let accept = accept.clone();
        let channel = channel.clone();
        tokio::spawn(async move {
            link.drive(|port, stream| accept(loopback(port), Stream::Link(stream))).await;
            rpc::notify(&channel, &HelperResponse::Closed, &[])
        });
    }
    let state = Arc::new(HelperState { link, ..HelperState::default() });
    rpc::serve(&channel, |(request, mut fds): (HelperRequest, Vec<OwnedFd>)| {
        let state = state.clone();
        let accept = accept.clone();
        async move {
            let stream = fds.pop().and_then(|socket| {
                if tracks_traffic { state.traffic.track(socket) } else { Stream::passed(socket) }
                    .ok()
            });
            let response = match (request, stream) {
                (HelperRequest::IsQuiet(since), _) if state.traffic.is_quiet(since) => {
                    HelperResponse::Done
                }
                (HelperRequest::Connect(port), Some(Stream::Passed(socket))) => {
                    state.connect(port, socket).await
                }
                (HelperRequest::InstanceConnection(address), Some(stream)) => {
                    accept(address, stream);
                    HelperResponse::Done
                }
                (HelperRequest::CheckReset, _) => match *state.last_reset.lock() {
                    Some(when) if when.elapsed() < RESET_WINDOW => HelperResponse::Reset,
                    _ => HelperResponse::Done,
                },
                _ => HelperResponse::Full,
            };
            (response, Vec::new())
        }
    })
    .await;
    Some(())
}

impl HelperState {
    async fn connect(self: Arc<Self>, port: u16, socket: UnixStream) -> HelperResponse {
        let Some(link) = &self.link else { return HelperResponse::Closed };
        let connected = tokio::select! {
            biased;
            connected = link.connect(port) => connected,
            // The server writes nothing before the response, so it must have given up.
            _ = socket.readable() => return HelperResponse::Refused,
        };
        match connected.map_err(|error| error.kind()) {
            Ok(guest) => {
                tokio::spawn(async move { self.relay(guest, socket).await });
                HelperResponse::Done
            }
            Err(ErrorKind::ConnectionRefused) => HelperResponse::Refused,
            Err(ErrorKind::QuotaExceeded) => HelperResponse::Full,
            Err(_) => HelperResponse::Closed,
        }
    }

    /// Copies bytes both ways between the guest and the server, and records a reset by the guest.
    async fn relay(&self, guest: solo5::Stream, mut socket: UnixStream) {
        let (mut from_guest, mut to_guest) = split(guest);
        let (mut from, mut to) = socket.split();
        let up = relay::copy_request(&mut from, &mut to_guest);
        let down = async {
            let copied = relay::copy(&mut from_guest, &mut to).await;
            if matches!(copied, Err(CopyError::Reader(_))) {
                *self.last_reset.lock() = Some(Instant::now());
            }
            copied?;
            to.shutdown().await
        };
        let _ = tokio::try_join!(up, down);
    }
}
