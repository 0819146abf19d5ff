//! The requests that ppce makes itself.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;

use crate::Stream;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a server takes a connection and, with a `path`, answers that without an error.
pub async fn is_well(
    connect: impl Future<Output = io::Result<Stream>>,
    host: &str,
    path: Option<&str>,
) -> bool {
    let check = async {
        let Some(path) = path else { return connect.await.is_ok() };
        let status = request(connect, "ppce-health", host, path).await;
        status.is_ok_and(|status| status.is_success() || status.is_redirection())
    };
    tokio::time::timeout(HEALTH_TIMEOUT, check).await.unwrap_or(false)
}

/// Asks for `path` as nobody, and reads the answer to its end.
pub(crate) async fn request(
    connect: impl Future<Output = io::Result<Stream>>,
    agent: &str,
    host: &str,
    path: &str,
) -> Result<StatusCode, Box<dyn Error + Send + Sync>> {
    let stream = TokioIo::new(connect.await?);
    // Like the gateway's requests, so that the same code is warmed. Dropping the sender closes it.
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(stream).await?;
    let request = Request::get(path)
        .header(HOST, host)
        .header(USER_AGENT, agent)
        .header("x-forwarded-for", "127.0.0.1")
        .header("x-forwarded-proto", "http")
        .header("x-forwarded-host", host);
    let request = request.body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let (head, mut body) = sender.send_request(request).await?.into_parts();
        while body.frame().await.transpose()?.is_some() {}
        Ok(head.status)
    };
    tokio::join!(exchange, connection).0
}
