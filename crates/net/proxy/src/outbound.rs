//! Rewrites an app's response for the client, so that it cannot affect another app or reach another
//! user.

use config::Route;
use http::header::REFRESH;
use http::header::{CACHE_CONTROL, Entry, LOCATION, SET_COOKIE, VARY};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version};
use telemetry::InstanceId;
use web::forward::{INSTANCE, set_websocket_upgrade, strip};
use web::{Endpoints, cookies};

use crate::inner_address::InnerAddress;
use crate::path;

const CLEAR_SITE_DATA: HeaderName = HeaderName::from_static("clear-site-data");

/// What a browser's cache may do with a response. The next user of that browser shares the cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BrowserCache {
    /// The request came from an anonymous visitor, or from a program with a token.
    Unrestricted,
    /// A script, a style sheet or a font. It may be cached for requests of the same kind with the
    /// same cookies.
    StaticAsset,
    /// Anything else. Back and Forward show a stored response without revalidating it, so it must
    /// not be stored.
    NoStore,
}

pub(crate) fn rewrite(
    head: &mut Parts,
    inner: &InnerAddress<'_>,
    route: &Route,
    instance: InstanceId,
    cache: BrowserCache,
) -> Result<(), http::Error> {
    let endpoints = inner.endpoints;
    head.version = Version::HTTP_11;
    let headers = &mut head.headers;
    strip(headers, |name| {
        // Proxies and CDNs obey these before Cache-Control.
        name.starts_with("x-ppce-")
            || name.starts_with("x-accel-")
            || name.ends_with("-cache-control")
            || matches!(name, "surrogate-control" | "edge-control")
    });
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        set_websocket_upgrade(headers);
    }
    headers.reserve(3);
    keep_private(headers, cache)?;
    edit_values(headers, SET_COOKIE, |cookie| confine_cookie(cookie, route))?;
    // Clearing cookies would reach every app under the domain.
    edit_values(headers, CLEAR_SITE_DATA, |value| {
        let is_origin_scoped =
            |kind: &&[u8]| ![&b"\"cookies\""[..], b"\"*\""].contains(&kind.trim_ascii());
        Some(
            value
                .split(|byte| *byte == b',')
                .filter(is_origin_scoped)
                .collect::<Vec<_>>()
                .join(&b','),
        )
        .filter(|kinds| !kinds.is_empty())
    })?;
    let public = |to: &[u8]| {
        let to = str::from_utf8(to)
            .ok()
            .and_then(|to| inner.to_public(to))
            .map_or(to.to_vec(), Vec::from);
        let has_prefix = route.strip_path && !route.path.is_empty();
        has_prefix.then(|| relocate(&to, endpoints, &route.path)).flatten().unwrap_or(to)
    };
    edit_values(headers, LOCATION, |to| Some(public(to)))?;
    edit_values(headers, REFRESH, |value| {
        let start = value.windows(4).position(|word| word.eq_ignore_ascii_case(b"url="));
        let (delay, to) = value.split_at(start.map_or(value.len(), |start| start + 4));
        Some([delay, &public(to)].concat())
    })?;
    headers.insert(INSTANCE, HeaderValue::from_bytes(&instance.to_hex())?);
    Ok(())
}

/// Forbids shared caches to store the response, and keeps the app's other cache directives.
fn keep_private(headers: &mut HeaderMap, cache: BrowserCache) -> Result<(), http::Error> {
    let required = if cache == BrowserCache::NoStore { "private, no-store" } else { "private" };
    let mut value = HeaderValue::from_static(required);
    if headers.contains_key(CACHE_CONTROL) {
        let mut directives = vec![required];
        let all = headers.get_all(CACHE_CONTROL).iter().filter_map(|value| value.to_str().ok());
        for directive in all.flat_map(split_directives) {
            let name = directive.split('=').next().unwrap_or_default().trim();
            let is_dropped = required
                .split(", ")
                .chain(["public", "s-maxage", ""])
                .any(|dropped| name.eq_ignore_ascii_case(dropped));
            if !is_dropped {
                directives.push(directive);
            }
        }
        value = directives.join(", ").try_into()?;
    }
    headers.insert(CACHE_CONTROL, value);
    if cache == BrowserCache::StaticAsset {
        headers.append(VARY, HeaderValue::from_static("Sec-Fetch-Dest, Cookie, Authorization"));
    }
    Ok(())
}

/// Splits at each comma that is not between quotes.
fn split_directives(value: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let separates = move |c: char| {
        quoted ^= c == '"';
        c == ',' && !quoted
    };
    value.split(separates).map(str::trim)
}

/// Drops a cookie whose name is reserved for ppce, and limits any other cookie to the app's own
/// host and path.
fn confine_cookie(cookie: &[u8], route: &Route) -> Option<Vec<u8>> {
    let mut parts = cookie.split(|byte| *byte == b';');
    let mut kept = parts.next().filter(|pair| !cookies::is_ours(pair))?.to_vec();
    // Browsers accept a `__Host-` cookie only with the path `/`.
    let whole_host = kept.starts_with(b"__Host-");
    for attribute in parts {
        let mut halves = attribute.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
        let name = halves.next().unwrap_or_default();
        let value = halves.next().unwrap_or_default();
        let value = String::from_utf8_lossy(value);
        let outside = value.starts_with('/') && path::strip_prefix(&value, &route.path).is_none();
        if name.eq_ignore_ascii_case(b"path") && outside && !whole_host {
            let rest = if route.strip_path { &*value } else { "/" };
            kept.extend(format!("; Path={}{rest}", route.path).bytes());
        } else if !name.eq_ignore_ascii_case(b"domain") {
            kept.extend([b";", attribute].concat());
        }
    }
    Some(kept)
}

/// Adds the app's path prefix to a redirect within its own host that lacks the prefix.
fn relocate(to: &[u8], endpoints: &Endpoints, prefix: &str) -> Option<Vec<u8>> {
    let to = str::from_utf8(to).ok()?;
    let rooted = (to.starts_with('/') && !to.starts_with("//")).then_some(to);
    let path = rooted
        .or_else(|| endpoints.strip_origin(to))
        .filter(|path| path::strip_prefix(path, prefix).is_none())?;
    let origin = &to[..to.len() - path.len()];
    (!path.starts_with("/.ppce/")).then(|| [origin, prefix, path].concat().into())
}

/// Changes or drops each value of a header.
pub(crate) fn edit_values(
    headers: &mut HeaderMap,
    name: HeaderName,
    change: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Result<(), http::Error> {
    let Entry::Occupied(entry) = headers.entry(name) else { return Ok(()) };
    let (name, values) = entry.remove_entry_mult();
    for value in values.filter_map(|value| change(value.as_bytes())).collect::<Vec<_>>() {
        headers.append(name.clone(), value.try_into()?);
    }
    Ok(())
}
