//! Rewrites the headers of a request on its way to an app, from a client or from a calling
//! instance.

use config::Route;
use http::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use telemetry::RequestId;

/// Names the instance on each response from an app.
pub const INSTANCE: HeaderName = HeaderName::from_static("x-ppce-instance");

/// Carries the request id on each response, and on each request to an app.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-ppce-request-id");

const ENCODED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'@');
/// An app stores the name in its `user_header` as it is, so only what a header cannot carry is encoded.
const ENCODED_IN_USER_HEADER: &AsciiSet = &CONTROLS.add(b'%');

/// Prefixes of the headers that an app may trust because it expects only a proxy to set them.
const RESERVED_PREFIXES: [&str; 10] = [
    "x-ppce-",
    "x-forwarded-",
    "forwarded",
    "x-real-ip",
    // These make an app route by a different path from the one that ppce has checked.
    "x-original-ur",
    "x-rewrite-url",
    "x-script-name",
    "script-name",
    "path-info",
    "request-uri",
];

/// Returns the items of a comma-separated header.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}

/// Removes the hop-by-hop headers, and those for which `also_remove` returns true.
pub fn strip(headers: &mut HeaderMap, also_remove: impl Fn(&str) -> bool) {
    let is_hop_by_hop =
        |name: &str| matches!(name, "connection" | "keep-alive" | "proxy-connection" | "upgrade");
    let mut to_remove: Vec<HeaderName> = headers
        .keys()
        .filter(|name| is_hop_by_hop(name.as_str()) || also_remove(name.as_str()))
        .cloned()
        .collect();
    let named = tokens(headers, CONNECTION).filter_map(|token| HeaderName::try_from(token).ok());
    to_remove
        .extend(named.filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING, TE].contains(name)));
    for name in to_remove {
        headers.remove(name);
    }
    // A message with two ways to find the end of its body allows request smuggling.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
}

/// Restores the hop-by-hop headers of a WebSocket handshake, which [`strip`] removes.
pub fn set_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Like [`strip`], and also removes each header that the app could mistake for one that ppce has
/// set.
pub fn strip_request(headers: &mut HeaderMap, route: &Route) {
    strip_untrusted(headers, |name| {
        route.user_header.as_ref().is_some_and(|header| is_same_header(name, header))
    });
}

/// Like [`strip`], and also removes each header that a server expects only a proxy to set.
pub fn strip_untrusted(headers: &mut HeaderMap, also_remove: impl Fn(&str) -> bool) {
    strip(headers, |name| {
        // ppce has handled `Expect` itself. `Proxy` would become a CGI app's HTTP_PROXY.
        name == EXPECT
            || name == TRAILER
            || name == "proxy"
            || RESERVED_PREFIXES.iter().any(|prefix| has_cgi_prefix(name, prefix))
            || also_remove(name)
    });
}

/// Whether a server could take two header names, both in lower case, for the same.
pub fn is_same_header(name: &str, other: &str) -> bool {
    name.len() == other.len() && has_cgi_prefix(name, other)
}

/// Sets the headers that identify the user: the level and, except for an anonymous visitor, the
/// name and roles.
pub fn set_identity<'a>(
    headers: &mut HeaderMap,
    route: &Route,
    level: &str,
    user: Option<(&str, impl Iterator<Item = &'a str>)>,
) -> Result<(), http::Error> {
    headers.insert(const { HeaderName::from_static("x-ppce-level") }, encode([level]).try_into()?);
    let Some((name, roles)) = user else { return Ok(()) };
    headers.insert(const { HeaderName::from_static("x-ppce-user") }, encode([name]).try_into()?);
    headers.insert(const { HeaderName::from_static("x-ppce-roles") }, encode(roles).try_into()?);
    if let Some(header) = &route.user_header {
        // A server strips the spaces around a value, and would so give two users one name.
        let set = if name.trim() == name { ENCODED_IN_USER_HEADER } else { ENCODED };
        headers.insert(
            HeaderName::try_from(header)?,
            utf8_percent_encode(name, set).to_string().try_into()?,
        );
    }
    Ok(())
}

/// Sets the header with the id of the request that the calling task is serving.
pub fn add_request_id(headers: &mut HeaderMap) {
    if let Some(value) =
        RequestId::current().and_then(|id| HeaderValue::from_bytes(&id.to_hex()).ok())
    {
        headers.insert(REQUEST_ID, value);
    }
}

/// Percent-encodes each item, and joins them with commas.
pub fn encode<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    let mut text = String::new();
    for item in items {
        if !text.is_empty() {
            text.push(',');
        }
        text.extend(utf8_percent_encode(item, ENCODED));
    }
    text
}

/// Whether `name` starts with `prefix`, treating all punctuation as equal. CGI, WSGI and PHP read
/// `X_Ppce_User` and `X.Ppce.User` as `X-Ppce-User`.
fn has_cgi_prefix(name: &str, prefix: &str) -> bool {
    let same =
        |(a, b): (u8, u8)| a == b || !(a.is_ascii_alphanumeric() || b.is_ascii_alphanumeric());
    name.len() >= prefix.len() && name.bytes().zip(prefix.bytes()).all(same)
}
