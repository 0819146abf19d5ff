//! Carries one connection between an instance and a service.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use monitor::{Guard, Line, Stream, log};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER: usize = 32 << 10;

/// A refusal closes the connection. Its reason is in the audit log.
pub(crate) async fn relay(guard: Arc<Guard>, name: String, instance: Stream) {
    let Ok(line) = guard.connect(&name).await else { return };
    let relay = async {
        let connected =
            tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(line.address())).await;
        let mut service =
            connected.unwrap_or_else(|late| Err(late.into())).inspect_err(|error| {
                log(format_args!(
                    "error: cannot reach service {name:?} at {}: {error}",
                    line.address()
                ));
            })?;
        service.set_nodelay(true)?;
        let ((from_service, to_service), (from_instance, to_instance)) =
            (service.split(), tokio::io::split(instance));
        tokio::try_join!(
            copy(from_instance, to_service, &line),
            copy(from_service, to_instance, &line)
        )
    };
    tokio::select! {
        biased;
        () = line.until_cut() => {}
        _ = relay => {}
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    line: &Line,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        buffer.clear();
        from.read_buf(&mut buffer).await?;
        if line.is_cut() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        if buffer.is_empty() {
            return to.shutdown().await;
        }
        to.write_all(&buffer).await?;
    }
}
