use std::error::Error;

use bytes::Bytes;
use http::Request;
use http::header::{CONNECTION, HOST, USER_AGENT};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;

use crate::Machine;

/// Asks a spare for `path` as nobody, and reads the answer to its end. Any status will do.
pub(crate) async fn request(
    machine: &Machine,
    host: &str,
    path: &str,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let stream = TokioIo::new(machine.connect().await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let request = Request::get(path)
        .header(HOST, host)
        .header(USER_AGENT, "ppce-warm")
        .header(CONNECTION, "close");
    let request = request.body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let mut body = sender.send_request(request).await?.into_body();
        while body.frame().await.transpose()?.is_some() {}
        Ok(())
    };
    tokio::join!(exchange, connection).0
}
