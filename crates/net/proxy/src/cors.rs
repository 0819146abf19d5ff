//! `origins`: lets the pages of the listed origins call an app and frame it.

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, CONTENT_SECURITY_POLICY, ORIGIN,
    SET_COOKIE, VARY, X_FRAME_OPTIONS,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use web::TextResponse;

use crate::outbound::edit_values;

/// How long a browser may rely on a preflight, in seconds. Each request is checked all the same.
const MAX_AGE: u32 = 600;

pub(crate) fn is_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS
        && request.headers.contains_key(ORIGIN)
        && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// The request's `Origin`, if it is one of `origins`.
pub(crate) fn listed_origin(request: &Parts, origins: &[String]) -> Option<HeaderValue> {
    request
        .headers
        .get(ORIGIN)
        .filter(|origin| origins.iter().any(|listed| listed == *origin))
        .cloned()
}

/// Allows whatever a listed origin asks for. A preflight has no credential, so the app is not involved.
pub(crate) fn preflight(request: &Parts) -> TextResponse {
    let mut response = TextResponse::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    for (asked, allowed) in [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        headers.extend(
            request.headers.get_all(asked).iter().map(|value| (allowed.clone(), value.clone())),
        );
    }
    headers.insert(ACCESS_CONTROL_MAX_AGE, MAX_AGE.into());
    response
}

/// Has the setting alone decide who may read and frame a response, whatever the app has said.
pub(crate) fn apply(headers: &mut HeaderMap, origins: &[String], caller: Option<HeaderValue>) {
    for name in [ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_ALLOW_CREDENTIALS, X_FRAME_OPTIONS] {
        headers.remove(name);
    }
    if let Some(origin) = caller {
        // With credentials, `*` would only name a header that is called so.
        let names: Vec<&str> =
            headers.keys().filter(|name| **name != SET_COOKIE).map(|name| name.as_str()).collect();
        if let Ok(names) = HeaderValue::try_from(names.join(", ")) {
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, names);
        }
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    headers.append(VARY, HeaderValue::from_static("Origin"));
    let _ = edit_values(headers, CONTENT_SECURITY_POLICY, |policy| {
        let directives = policy.split_inclusive(|byte| b";,".contains(byte));
        let is_kept = |directive: &&[u8]| {
            !directive.trim_ascii().to_ascii_lowercase().starts_with(b"frame-ancestors")
        };
        Some(directives.filter(is_kept).flatten().copied().collect())
    });
    if let Ok(policy) =
        HeaderValue::try_from(format!("frame-ancestors 'self' {}", origins.join(" ")))
    {
        headers.append(CONTENT_SECURITY_POLICY, policy);
    }
}
