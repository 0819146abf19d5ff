//! Carries one connection between an instance and a service.

use std::io;
use std::time::Duration;

use monitor::{Line, Stream, log};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpStream;

use crate::warden::Warden;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER: usize = 32 << 10;

/// A refusal closes the connection. Its reason is in the audit log.
pub(crate) async fn relay(warden: Warden, name: String, instance: Stream) -> Option<()> {
    match warden {
        Warden::Here(guard) => {
            let line = guard.connect(&name).await.ok()?;
            let relay = async { join(instance, dial(&name, &line).await?, || line.is_cut()).await };
            tokio::select! {
                biased;
                () = line.until_cut() => None,
                relayed = relay => relayed.ok(),
            }
        }
        // The monitor shuts the socket down itself.
        Warden::Apart(remote) => {
            let (_held, service) = remote.connect(name).await.ok()?;
            join(instance, service, || false).await.ok()
        }
    }
}

pub(crate) async fn dial(name: &str, line: &Line) -> io::Result<TcpStream> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(line.address())).await;
    let service = connected.unwrap_or_else(|late| Err(late.into())).inspect_err(|error| {
        log(format_args!("error: cannot reach service {name:?} at {}: {error}", line.address()));
    })?;
    service.set_nodelay(true).map(|()| service)
}

async fn join(
    instance: Stream,
    service: impl AsyncRead + AsyncWrite,
    is_cut: impl Fn() -> bool,
) -> io::Result<()> {
    let ((from_service, to_service), (from_instance, to_instance)) =
        (split(service), split(instance));
    tokio::try_join!(
        copy(from_instance, to_service, &is_cut),
        copy(from_service, to_instance, &is_cut)
    )
    .map(drop)
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    is_cut: impl Fn() -> bool,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        buffer.clear();
        from.read_buf(&mut buffer).await?;
        if is_cut() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        if buffer.is_empty() {
            return to.shutdown().await;
        }
        to.write_all(&buffer).await?;
    }
}
