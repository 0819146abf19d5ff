//! HTTP/1.1, WebSockets and plain TCP between clients and instances, and the DNS that leads to them.
//! The gateway has no authority of its own: it shows each request's credential to the monitor, and
//! relays on the stream that it is given.

#![forbid(unsafe_code)]

mod body;
mod client;
mod connection;
mod dns;
mod enter;
mod inbound;
mod outbound;
mod path;
mod relay;
mod route;
mod tcp;
mod threads;
mod tunnel;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use monitor::{Monitor, log};
use rustix::io::Errno;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub use body::Upload;
pub use dns::NameServer;
use threads::Threads;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type PortalBody = UnsyncBoxBody<Bytes, BoxError>;
/// Answers the requests for the portal's host. Each has a [`web::Place`] among its extensions.
pub type Portal = Box<
    dyn Fn(Request<Upload>) -> Pin<Box<dyn Future<Output = Response<PortalBody>> + Send>>
        + Send
        + Sync,
>;

/// How long requests in flight may take to finish when the gateway stops.
const DRAIN: Duration = Duration::from_secs(10);

pub struct Gateway {
    monitor: Arc<Monitor>,
    portal: Portal,
    stopping: watch::Sender<bool>,
    threads: Threads,
}

impl Gateway {
    pub fn new(monitor: Arc<Monitor>, portal: Portal) -> std::io::Result<Arc<Gateway>> {
        let (stopping, threads) = (watch::Sender::new(false), Threads::start()?);
        Ok(Arc::new(Gateway { monitor, portal, stopping, threads }))
    }

    /// Serves until `stop`, and then lets the requests in flight finish.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let most = monitor::max_connections();
        let room = Arc::new(Semaphore::new(most as usize));
        let ports = tokio::spawn(self.clone().serve_ports(room.clone()));
        let (gateway, monitor, places) = (self.clone(), self.monitor.clone(), room.clone());
        let accepting =
            tokio::spawn(accept(monitor, listener, places, move |socket, peer, place| {
                let shared = gateway.clone();
                gateway.threads.serve(socket, move |it| connection::serve(shared, it, peer, place));
            }));
        stop.await;
        accepting.abort();
        ports.abort();
        self.stopping.send_replace(true);
        let _ = tokio::time::timeout(DRAIN, room.acquire_many(most)).await;
    }
}

/// Hands on each connection with a place in `room`, and waits while there is none.
async fn accept(
    monitor: Arc<Monitor>,
    listener: TcpListener,
    room: Arc<Semaphore>,
    serve: impl Fn(TcpStream, SocketAddr, OwnedSemaphorePermit),
) {
    let mut failing = false;
    loop {
        match listener.accept().await {
            // The place is taken afterwards, so that a quiet listener keeps none from a busy one.
            Ok((socket, peer)) => {
                failing = false;
                let Ok(place) = room.clone().acquire_owned().await else { return };
                serve(socket, peer, place);
            }
            // Its app is gone.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => return,
            Err(error) => {
                if let Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) =
                    Errno::from_io_error(&error)
                {
                    monitor.note_shortage();
                }
                if !std::mem::replace(&mut failing, true) {
                    log(format_args!("error: cannot accept a connection: {error}"));
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}
