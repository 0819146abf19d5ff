//! Responds to a request under `static` from the cache.

use dispatcher::{AssetKey, CachedAsset};
use http::header::{
    ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED, RANGE,
    UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use web::forward::tokens;

use crate::response_body::{BodySource, BoxError};

/// Returns `None` for a request that only an instance can serve.
pub(crate) fn key(request: &Parts, path: &str) -> Option<AssetKey> {
    let headers = &request.headers;
    let is_plain = matches!(request.method, Method::GET | Method::HEAD)
        && !headers.contains_key(RANGE)
        && !headers.contains_key(UPGRADE);
    let accepts_gzip = tokens(headers, ACCEPT_ENCODING).any(|coding| coding == "gzip");
    is_plain.then(|| AssetKey { path: path.to_owned(), accepts_gzip })
}

/// Returns the response as the app would have given it.
pub(crate) fn respond(request: &Parts, cached: &CachedAsset) -> Option<Response<BodySource>> {
    let CachedAsset { asset, .. } = cached;
    let mut response = Response::builder();
    for (name, value) in &asset.headers {
        response = response.header(name, &value[..]);
    }
    let headers = response.headers_mut()?;
    headers.insert(CONTENT_LENGTH, asset.body.len().into());
    let is_unchanged = is_unchanged(&request.headers, headers);
    if is_unchanged {
        response = response.status(StatusCode::NOT_MODIFIED);
    }
    let has_body = request.method == Method::GET && !is_unchanged;
    let body = Full::new(if has_body { asset.body.clone() } else { Default::default() });
    response.body(BodySource::Internal(body.map_err(BoxError::from).boxed_unsync())).ok()
}

/// Whether the client has this very version already.
fn is_unchanged(request: &HeaderMap, response: &HeaderMap) -> bool {
    if request.contains_key(IF_NONE_MATCH) {
        let own = response.get(ETAG);
        return tokens(request, IF_NONE_MATCH).any(|tag| own.is_some_and(|own| own == tag));
    }
    request.get(IF_MODIFIED_SINCE).is_some_and(|time| response.get(LAST_MODIFIED) == Some(time))
}
