//! Fetches a file under `static` from an instance that has no user.

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, DATE, SET_COOKIE, TRANSFER_ENCODING, USER_AGENT};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};

use crate::Machine;
use crate::warm::{self, BoxError};

/// A longer response is not kept.
pub const MAX_ASSET: usize = 8 << 20;

/// A response with status 200 that is the same for all users.
#[derive(Serialize, Deserialize)]
pub struct Asset {
    pub headers: Vec<(String, Bytes)>,
    pub body: Bytes,
}

impl Machine {
    /// Returns `None` if the app does not respond to `path` with something that all users can be given.
    pub async fn fetch_asset(&self, path: &str, gzip: bool) -> Result<Option<Asset>, BoxError> {
        let request = Request::get(path)
            .header(USER_AGENT, "ppce-static")
            .header(ACCEPT_ENCODING, if gzip { "gzip" } else { "identity" });
        let asset = warm::exchange(self.connect(), request, &self.spec.authority, read).await?;
        // A crash ends a body that has no stated length as if it were complete.
        if self.has_crashed().await { Err("the app crashed".into()) } else { Ok(asset) }
    }
}

async fn read(response: Response<Incoming>) -> Result<Option<Asset>, BoxError> {
    let (head, body) = response.into_parts();
    if head.status.is_server_error() {
        return Err(format!("its status is {}", head.status).into());
    } else if head.status != StatusCode::OK {
        return Ok(None);
    }
    let body = match Limited::new(body, MAX_ASSET).collect().await {
        Err(error) if error.is::<LengthLimitError>() => return Ok(None),
        collected => collected?.to_bytes(),
    };
    // All users would share the session that a cookie begins.
    let kept = head
        .headers
        .iter()
        .filter(|(name, _)| ![DATE, SET_COOKIE, TRANSFER_ENCODING].contains(name));
    let headers =
        kept.map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes())));
    // The copy frees the connection's buffer, of which the body may be a small part.
    Ok(Some(Asset { headers: headers.collect(), body: Bytes::copy_from_slice(&body) }))
}
