//! ppce's own cookies. Each is for one host, hidden from script, and never shown to an app.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use identity::{Secret, SignedIn};
use labels::UserId;

use crate::Answer;

/// Stands for a session on this host.
pub const SESSION: &str = "ppce_session";
/// Ties a sign-in to the browser that began it.
pub const BROWSER: &str = "ppce_browser";
/// Marks whose things this host's storage holds. It outlasts her session.
const LAST: &str = "ppce_last";
/// The longest life that browsers allow.
const LAST_SECONDS: u32 = 400 * 86_400;
/// A browser keeps no more than this for one site.
const MAX_COOKIES: usize = 200;

/// Who last signed in on this host, in this browser.
#[derive(PartialEq)]
pub enum Last {
    Same,
    Other,
    Unknown,
}

/// Each `name=value` that the request carries.
pub fn pairs(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let pairs =
        headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty())
}

pub fn values<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    pairs(headers).filter_map(move |pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// Whether a `name=value` is named as ppce's are. A browser sends a cookie that has no name as its
/// value alone, so `=ppce_session=x` is one of them too.
pub fn is_ours(pair: &[u8]) -> bool {
    let pair = pair.trim_ascii_start();
    let pair = pair.strip_prefix(b"=").unwrap_or(pair).trim_ascii_start();
    let starts =
        |prefix: &[u8]| pair.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix));
    starts(b"ppce_") || starts(b"__host-ppce_")
}

pub fn last(headers: &HeaderMap, user: UserId) -> Last {
    let mark = mark(user);
    match values(headers, LAST).map(|value| value == mark.as_bytes()).reduce(|a, b| a || b) {
        Some(true) => Last::Same,
        Some(false) => Last::Other,
        None => Last::Unknown,
    }
}

pub fn set(answer: &mut Answer, name: &str, value: &str, seconds: Option<u32>) {
    let life = seconds.map(|seconds| format!("; Max-Age={seconds}")).unwrap_or_default();
    if let Ok(cookie) =
        HeaderValue::try_from(format!("{name}={value}; Path=/; HttpOnly; SameSite=Lax{life}"))
    {
        answer.headers_mut().append(SET_COOKIE, cookie);
    }
}

pub fn expire(answer: &mut Answer, name: &str) {
    set(answer, name, "", Some(0));
}

pub fn sign_in(answer: &mut Answer, signed_in: &SignedIn) {
    set(answer, SESSION, signed_in.cookie.expose(), None);
    set(answer, LAST, &mark(signed_in.user), Some(LAST_SECONDS));
}

/// Has the browser drop this origin's storage and cache, and the app's cookies that it has sent.
pub fn clear_origin(answer: &mut Answer, request: &HeaderMap) {
    answer
        .headers_mut()
        .insert("clear-site-data", HeaderValue::from_static(r#""cache", "storage""#));
    for pair in pairs(request).filter(|pair| !is_ours(pair)).take(MAX_COOKIES) {
        let name = pair.split(|byte| *byte == b'=').next().unwrap_or_default();
        expire(answer, &String::from_utf8_lossy(name));
    }
}

/// For a change of user. It also has the browser drop the whole site's cookies, which is the only
/// way to reach those set for other paths. That includes any that this answer sets.
pub fn clear_site(answer: &mut Answer, request: &HeaderMap) {
    clear_origin(answer, request);
    answer
        .headers_mut()
        .insert("clear-site-data", HeaderValue::from_static(r#""cache", "cookies", "storage""#));
    [SESSION, LAST].into_iter().for_each(|name| expire(answer, name));
}

fn mark(user: UserId) -> String {
    Secret::fingerprint(&user.0.to_le_bytes())
}
