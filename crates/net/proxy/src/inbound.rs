//! Rewrites a request for its app: removes ppce's credentials, and adds the headers that the app
//! can trust.

use config::Route;
use dispatcher::GatewayConfig;
use http::header::{AUTHORIZATION, CONNECTION, COOKIE, HOST, UPGRADE};
use http::header::{ORIGIN, REFERER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Uri, Version};
use web::forward::{add_request_id, set_websocket_upgrade, strip_request, tokens};
use web::{Endpoints, cookies};

use crate::permit::RequestPermit;

pub(crate) fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && tokens(headers, CONNECTION).any(|token| token.eq_ignore_ascii_case("upgrade"))
}

pub(crate) fn rewrite(
    head: &mut Parts,
    path: &str,
    endpoints: &Endpoints,
    config: &GatewayConfig,
    permit: &RequestPermit,
    is_websocket: bool,
) -> Result<(), http::Error> {
    if let Some(authority) = head.uri.authority() {
        head.headers.insert(HOST, authority.as_str().try_into()?);
    }
    if path != head.uri.path() || head.uri.authority().is_some() {
        let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        head.uri = Uri::builder().path_and_query(format!("{path}{query}")).build()?;
    }
    head.version = Version::HTTP_11;

    let route = permit.route();
    let headers = &mut head.headers;
    strip_request(headers, route);
    if is_websocket {
        set_websocket_upgrade(headers);
    }
    remove_secrets(headers, config)?;

    headers.reserve(9);
    let mut set = |name, value: HeaderValue| headers.insert(name, value);
    set(
        const { HeaderName::from_static("x-forwarded-for") },
        endpoints.peer.to_string().try_into()?,
    );
    set(
        const { HeaderName::from_static("x-forwarded-proto") },
        HeaderValue::from_static(endpoints.scheme()),
    );
    if !route.path.is_empty() && route.strip_path {
        set(
            const { HeaderName::from_static("x-forwarded-prefix") },
            route.path.as_str().try_into()?,
        );
    }
    permit.set_identity(headers)?;
    add_request_id(headers);
    if let Some(host) = headers.get(HOST).cloned() {
        headers.insert(const { HeaderName::from_static("x-forwarded-host") }, host);
    }
    route
        .local_host
        .as_ref()
        .map_or(Ok(()), |host| present_as_local(headers, host, route, endpoints))
}

/// `local_host`: has the request seem to come from the app's own machine. A page that ppce does not accept
/// keeps its origin, so that the app's own checks still refuse it.
fn present_as_local(
    headers: &mut HeaderMap,
    host: &str,
    route: &Route,
    endpoints: &Endpoints,
) -> Result<(), http::Error> {
    headers.insert(HOST, host.try_into()?);
    for name in [ORIGIN, REFERER] {
        let Some(url) = headers.get(&name).and_then(|value| value.to_str().ok()) else { continue };
        let listed = || {
            route.origins.iter().find_map(|origin| {
                url.strip_prefix(&**origin).filter(|_| web::is_at_listed(url, &route.origins))
            })
        };
        let is_forged = endpoints.secure && url.starts_with("http:");
        if let Some(rest) = endpoints.strip_origin(url).filter(|_| !is_forged).or_else(listed) {
            let local = format!("http://{host}{rest}");
            headers.insert(name, local.try_into()?);
        }
    }
    Ok(())
}

/// Removes ppce's tokens and cookies. The app's own cookies and credentials stay.
fn remove_secrets(headers: &mut HeaderMap, config: &GatewayConfig) -> Result<(), http::Error> {
    if let http::header::Entry::Occupied(entry) = headers.entry(AUTHORIZATION) {
        let is_ours = |value: &HeaderValue| web::is_our_authorization(value, config);
        let kept: Vec<HeaderValue> =
            entry.remove_entry_mult().1.filter(|value| !is_ours(value)).collect();
        headers.extend(kept.into_iter().map(|value| (AUTHORIZATION, value)));
    }
    // HTTP/2 may send a header for each cookie, but HTTP/1.1 needs them all in one.
    if cookies::pairs(headers).any(cookies::is_ours)
        || headers.get_all(COOKIE).iter().nth(1).is_some()
    {
        let kept: Vec<&[u8]> =
            cookies::pairs(headers).filter(|pair| !cookies::is_ours(pair)).collect();
        let joined = kept.join(&b"; "[..]);
        if joined.is_empty() {
            headers.remove(COOKIE);
        } else {
            headers.insert(COOKIE, joined.try_into()?);
        }
    }
    Ok(())
}
