//! What an app receives: the client's request, less ppce's secrets, plus what ppce vouches for.

use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRAILER,
    TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Uri, Version};
use monitor::Permit;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use web::{Place, cookies};

const ENCODED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'@');
/// Prefixes of the headers that an app may take for a proxy's word.
const VOUCHED: [&str; 6] =
    ["x-ppce-", "x-forwarded-", "forwarded", "x-real-ip", "x-original-url", "x-rewrite-url"];

pub(crate) fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && tokens(headers, CONNECTION).any(|token| token.eq_ignore_ascii_case("upgrade"))
}

/// The items of a header that is a list.
pub(crate) fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}

/// Removes the headers that concern one connection only, and those that `also` picks.
pub(crate) fn strip(headers: &mut HeaderMap, websocket: bool, also: impl Fn(&str) -> bool) {
    let hop =
        |name: &str| matches!(name, "connection" | "keep-alive" | "proxy-connection" | "upgrade");
    let mut doomed: Vec<HeaderName> =
        headers.keys().filter(|it| hop(it.as_str()) || also(it.as_str())).cloned().collect();
    let named = tokens(headers, CONNECTION).filter_map(|token| HeaderName::try_from(token).ok());
    doomed
        .extend(named.filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING, TE].contains(name)));
    for name in doomed {
        headers.remove(name);
    }
    // Two ways to find the end of a body are how requests get smuggled.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

pub(crate) fn rewrite(
    head: &mut Parts,
    path: &str,
    place: &Place,
    permit: &Permit,
    websocket: bool,
) -> Result<(), http::Error> {
    if let Some(authority) = head.uri.authority() {
        head.headers.insert(HOST, authority.as_str().try_into()?);
    }
    if path != head.uri.path() || head.uri.authority().is_some() {
        let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        head.uri = Uri::builder().path_and_query(format!("{path}{query}")).build()?;
    }
    head.version = Version::HTTP_11;

    let (app, headers) = (permit.app(), &mut head.headers);
    strip(headers, websocket, |name| {
        // ppce has answered `Expect` itself. `Proxy` would become an app's HTTP_PROXY.
        name == EXPECT
            || name == TRAILER
            || name == "proxy"
            || VOUCHED.iter().any(|prefix| starts_alike(name, prefix))
            || app
                .user_header
                .as_ref()
                .is_some_and(|it| name.len() == it.len() && starts_alike(name, it))
    });
    remove_secrets(headers)?;

    headers.reserve(8);
    let mut set = |name, value: HeaderValue| headers.insert(name, value);
    set(
        const { HeaderName::from_static("x-forwarded-for") },
        place.peer.ip().to_canonical().to_string().try_into()?,
    );
    set(const { HeaderName::from_static("x-forwarded-proto") }, HeaderValue::from_static("http"));
    if !app.route.path.is_empty() && app.route.strip_path {
        set(
            const { HeaderName::from_static("x-forwarded-prefix") },
            app.route.path.as_str().try_into()?,
        );
    }
    set(const { HeaderName::from_static("x-ppce-level") }, encode([permit.level()]).try_into()?);
    if let Some(user) = permit.identity().map(|identity| &identity.user) {
        let name = HeaderValue::try_from(encode([&*user.name]))?;
        set(const { HeaderName::from_static("x-ppce-user") }, name.clone());
        set(
            const { HeaderName::from_static("x-ppce-roles") },
            encode(user.roles.iter().map(String::as_str)).try_into()?,
        );
        if let Some(header) = &app.user_header {
            headers.insert(HeaderName::try_from(header)?, name);
        }
    }
    if let Some(host) = headers.get(HOST).cloned() {
        headers.insert(const { HeaderName::from_static("x-forwarded-host") }, host);
    }
    Ok(())
}

/// CGI, WSGI and PHP read `X_Ppce_User` and `X.Ppce.User` as `X-Ppce-User`.
fn starts_alike(name: &str, prefix: &str) -> bool {
    let same =
        |(a, b): (u8, u8)| a == b || !(a.is_ascii_alphanumeric() || b.is_ascii_alphanumeric());
    name.len() >= prefix.len() && name.bytes().zip(prefix.bytes()).all(same)
}

/// An app's own cookies and credentials stay.
fn remove_secrets(headers: &mut HeaderMap) -> Result<(), http::Error> {
    if let http::header::Entry::Occupied(entry) = headers.entry(AUTHORIZATION) {
        let is_ours = |value: &HeaderValue| web::token_in(value).is_some();
        let kept: Vec<HeaderValue> =
            entry.remove_entry_mult().1.filter(|it| !is_ours(it)).collect();
        headers.extend(kept.into_iter().map(|value| (AUTHORIZATION, value)));
    }
    if cookies::pairs(headers).any(cookies::is_ours) {
        let kept: Vec<&[u8]> =
            cookies::pairs(headers).filter(|pair| !cookies::is_ours(pair)).collect();
        match kept.join(&b"; "[..]) {
            none if none.is_empty() => headers.remove(COOKIE),
            some => headers.insert(COOKIE, some.try_into()?),
        };
    }
    Ok(())
}

fn encode<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    let mut text = String::new();
    for item in items {
        text.extend((!text.is_empty()).then_some(","));
        text.extend(utf8_percent_encode(item, ENCODED));
    }
    text
}
