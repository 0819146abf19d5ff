//! The task that serves one client's connection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Gateway;
use crate::client::{Client, Socket};

/// The most that the head of a request or an answer may take. It also bounds each buffer.
pub(crate) const MAX_HEAD: usize = 64 << 10;
const TICK: Duration = Duration::from_millis(500);
/// An idle connection to an app is closed before the app's own timeout, often two seconds, can race
/// with the next request.
const UPSTREAM_TICKS: u32 = 2;
const CLOSE_TICKS: u32 = 4;

pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    stream: TcpStream,
    peer: SocketAddr,
    place: OwnedSemaphorePermit,
) {
    let client = Arc::new(Client::default());
    client.head.begin();
    let service = service_fn(|request| {
        let (gateway, client) = (gateway.clone(), client.clone());
        async move { Ok::<_, Infallible>(gateway.answer(request, client, peer).await) }
    });
    let socket = TokioIo::new(Socket { stream, client: client.clone() });
    let mut builder = http1::Builder::new();
    builder
        .max_buf_size(MAX_HEAD)
        .preserve_header_case(true)
        .title_case_headers(true)
        .header_read_timeout(None);

    let talk = async {
        let mut http = pin!(builder.serve_connection(socket, service).with_upgrades());
        let mut stopping = gateway.stopping.subscribe();
        tokio::select! {
            biased;
            _ = &mut http => {}
            _ = async { stopping.wait_for(|stopping| *stopping).await.is_ok() } => {
                http.as_mut().graceful_shutdown();
                let _ = http.await;
            }
        }
        let tunnel = client.tunnel.lock().take();
        if let Some(tunnel) = tunnel {
            client.is_tunnel.store(true, Relaxed);
            client.head.end();
            // A WebSocket has no end to wait for.
            tokio::select! {
                () = tunnel.run() => {}
                _ = stopping.wait_for(|stopping| *stopping) => {}
            }
        }
    };
    tokio::select! {
        biased;
        () = client.cut.notified() => {}
        () = talk => {}
        () = too_slow(&client, place.semaphore(), gateway.monitor.site().config.client_timeout) => {}
    }
    // Each holds a permit or a body that refers back to the client.
    client.tunnel.lock().take();
    client.upstream.lock().take();
}

async fn too_slow(client: &Client, room: &Semaphore, timeout: Duration) {
    let limit = timeout.div_duration_f64(TICK).ceil() as u32;
    loop {
        tokio::time::sleep(TICK).await;
        let head = client.head.tick();
        if head >= UPSTREAM_TICKS {
            client.upstream.lock().take();
            // One who says nothing gives way to those who cannot get in.
            if room.available_permits() == 0 {
                return;
            }
        }
        if client.write.tick() >= limit {
            return client.reset.store(true, Relaxed);
        }
        if head >= limit || client.body.tick() >= limit || client.close.tick() >= CLOSE_TICKS {
            return;
        }
    }
}
