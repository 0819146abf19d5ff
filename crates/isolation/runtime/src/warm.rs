//! The HTTP requests that ppce itself sends to apps: warm-up requests, hooks and health checks.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ETAG, HOST, USER_AGENT};
use http::request::Builder;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;

use crate::Stream;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
/// How many bytes of a response are kept.
const MAX_TEXT: usize = 1 << 20;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

pub(crate) struct AppResponse {
    pub status: StatusCode,
    /// The header values and the start of the body.
    pub text: String,
}

impl AppResponse {
    /// A redirect counts, because many apps send a request without a user to a sign-in page.
    pub fn is_success(&self) -> bool {
        self.status.is_success() || self.status.is_redirection()
    }
}

/// Whether a server accepts a connection and, if there is a `path`, responds to it without an
/// error.
pub async fn is_healthy(
    connect: impl Future<Output = io::Result<Stream>>,
    host: &str,
    path: Option<&str>,
) -> bool {
    let check = async {
        let Some(path) = path else { return connect.await.is_ok() };
        let response = request(connect, "ppce-health", host, path).await;
        response.is_ok_and(|response| response.is_success())
    };
    tokio::time::timeout(HEALTH_TIMEOUT, check).await.unwrap_or(false)
}

/// Requests `path` without a user, and has `read` take the response.
pub(crate) async fn exchange<T>(
    connect: impl Future<Output = io::Result<Stream>>,
    request: Builder,
    host: &str,
    read: impl AsyncFnOnce(Response<Incoming>) -> Result<T, BoxError>,
) -> Result<T, BoxError> {
    let stream = TokioIo::new(connect.await?);
    // The request looks like the gateway's, so that the same code is warmed. Dropping the sender
    // closes the connection.
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(stream).await?;
    let request = request
        .header(HOST, host)
        .header("x-forwarded-for", "127.0.0.1")
        .header("x-forwarded-proto", "http")
        .header("x-forwarded-host", host);
    let request = request.body(Empty::<Bytes>::new())?;
    let exchange = async move { read(sender.send_request(request).await?).await };
    tokio::join!(exchange, connection).0
}

/// Requests `path` without a user, and reads the response to its end.
pub(crate) async fn request(
    connect: impl Future<Output = io::Result<Stream>>,
    agent: &str,
    host: &str,
    path: &str,
) -> Result<AppResponse, BoxError> {
    let read = async |response: Response<Incoming>| {
        let (head, mut body) = response.into_parts();
        // Hashes of the body are left out: they look random, but repeat whenever the body does.
        let values = head
            .headers
            .iter()
            .filter(|(name, _)| *name != ETAG && !name.as_str().ends_with("digest"));
        let mut bytes =
            values.flat_map(|(_, value)| [value.as_bytes(), b"\n"]).collect::<Vec<_>>().concat();
        while let Some(frame) = body.frame().await.transpose()? {
            if let Some(data) = frame.data_ref()
                && bytes.len() < MAX_TEXT
            {
                bytes.extend_from_slice(data);
            }
        }
        Ok(AppResponse { status: head.status, text: String::from_utf8_lossy(&bytes).into_owned() })
    };
    exchange(connect, Request::get(path).header(USER_AGENT, agent), host, read).await
}
