use std::error::Error;

use bytes::Bytes;
use http::header::{HOST, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;

use crate::Machine;

/// Asks an instance for `path` as nobody, and reads the answer to its end.
pub(crate) async fn request(
    machine: &Machine,
    host: &str,
    path: &str,
) -> Result<StatusCode, Box<dyn Error + Send + Sync>> {
    let stream = TokioIo::new(machine.connect().await?);
    // Like the gateway's requests, so that the same code is warmed. Dropping the sender closes it.
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(stream).await?;
    let request = Request::get(path)
        .header(HOST, host)
        .header(USER_AGENT, "ppce-warm")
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
