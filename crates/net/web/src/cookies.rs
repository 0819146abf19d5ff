//! Reads and sets ppce's own cookies.
//!
//! Each cookie is limited to one host, hidden from scripts, and never forwarded to an app. Over TLS
//! its name has the prefix `__Host-`, so that neither another host nor a page without TLS can set
//! it.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use identity::{Secret, SignedIn};
use policy::UserId;

use crate::endpoints::Endpoints;
use crate::page::TextResponse;

/// Identifies a session on this host.
pub const SESSION: &str = "ppce_session";
/// Holds a random id that binds a sign-in to the browser that began it.
const BROWSER_ID: &str = "ppce_browser";
/// Identifies the user whose data the browser stores for this host. It outlives the session.
const LAST_USER: &str = "ppce_last";
/// On the portal's host: lists the app hosts at which this browser has been signed in.
pub const HOSTS: &str = "ppce_hosts";
/// On the portal's host: says where to go once all of the [`HOSTS`] have been cleared.
pub const RETURN_TO: &str = "ppce_onward";
/// The longest cookie lifetime that browsers allow.
const LAST_USER_SECONDS: u32 = 400 * 86_400;
/// A browser stores no more cookies than this for one site.
const MAX_COOKIES: usize = 200;

/// Reads the cookies of one request, and sets cookies on its response.
#[derive(Clone, Copy)]
pub struct CookieJar<'a> {
    request: &'a HeaderMap,
    secure: bool,
    /// Whether the pages of another site need the session cookie for their requests to this host.
    is_cross_site: bool,
}

/// Who last signed in on this host, in this browser.
#[derive(PartialEq)]
pub enum LastUser {
    Same,
    Other,
    Unknown,
}

/// Returns each `name=value` pair of the request's cookies.
pub fn pairs(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let pairs = headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b';'));
    pairs.map(<[u8]>::trim_ascii).filter(|pair| !pair.is_empty())
}

/// Whether a `name=value` pair has a name that is reserved for ppce. A browser sends a nameless
/// cookie as its value alone, so `=ppce_session=x` counts as reserved too.
pub fn is_ours(pair: &[u8]) -> bool {
    let pair = pair.trim_ascii_start();
    let pair = pair.strip_prefix(b"=").unwrap_or(pair).trim_ascii_start();
    let starts_with = |prefix: &[u8]| {
        pair.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    starts_with(b"ppce_") || starts_with(b"__host-ppce_")
}

impl<'a> CookieJar<'a> {
    pub fn of(request: &'a HeaderMap, endpoints: &Endpoints) -> CookieJar<'a> {
        CookieJar { request, secure: endpoints.secure, is_cross_site: false }
    }

    /// Has the browser send the session cookie from other sites too. That takes TLS, or a host under
    /// `localhost`, which browsers treat as secure. The origin of each request is checked all the same.
    #[must_use]
    pub fn for_other_sites(self, endpoints: &Endpoints) -> CookieJar<'a> {
        CookieJar { is_cross_site: self.secure || endpoints.host.ends_with(".localhost"), ..self }
    }

    pub fn values(self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        pairs(self.request).filter_map(move |pair| {
            pair.strip_prefix(self.prefix().as_bytes())?
                .strip_prefix(name.as_bytes())?
                .strip_prefix(b"=")
        })
    }

    /// Compares `user` with the user who last signed in on this host in this browser.
    pub fn last_user(self, user: UserId) -> LastUser {
        let expected = fingerprint(user);
        match self.values(LAST_USER).map(|value| value == expected.as_bytes()).reduce(|a, b| a || b)
        {
            Some(true) => LastUser::Same,
            Some(false) => LastUser::Other,
            None => LastUser::Unknown,
        }
    }

    /// Returns the browser's id, or a new id if it has none. Tabs that sign in at the same time
    /// thus share one id.
    pub fn browser_id(self) -> Result<String, identity::Error> {
        let existing = self.values(BROWSER_ID).last().filter(|browser_id| browser_id.len() == 64);
        match existing.and_then(|browser_id| str::from_utf8(browser_id).ok()) {
            Some(browser_id) => Ok(browser_id.to_owned()),
            None => Ok(Secret::new()?.expose().to_owned()),
        }
    }

    /// Whether the browser has the id with this fingerprint. Returns `None` if it has no id at all.
    pub fn has_browser_id(self, fingerprint: &str) -> Option<bool> {
        self.values(BROWSER_ID)
            .map(|browser_id| Secret::fingerprint(browser_id) == fingerprint)
            .reduce(|a, b| a || b)
    }

    pub fn set_browser_id(self, response: &mut TextResponse, browser_id: &str) {
        self.append(response, self.prefix(), BROWSER_ID, browser_id, None);
    }

    /// Returns the last value of a cookie that was set with [`CookieJar::set`].
    pub fn get(self, name: &'a str) -> Option<&'a str> {
        str::from_utf8(self.values(name).last()?).ok().filter(|value| !value.is_empty())
    }

    /// Sets a cookie that lasts until the browser closes. An empty value removes the cookie.
    pub fn set(self, response: &mut TextResponse, name: &str, value: &str) {
        self.append(response, self.prefix(), name, value, value.is_empty().then_some(0));
    }

    /// Sets the session cookie. The user's id also goes into the response's extensions, so that the
    /// relay broker can tell whose cookie the response carries.
    pub fn sign_in(self, response: &mut TextResponse, signed_in: &SignedIn) {
        self.append(response, self.prefix(), SESSION, signed_in.cookie.expose(), None);
        self.append(
            response,
            self.prefix(),
            LAST_USER,
            &fingerprint(signed_in.user),
            Some(LAST_USER_SECONDS),
        );
        response.extensions_mut().insert(signed_in.user);
    }

    pub fn sign_out(self, response: &mut TextResponse) {
        self.append(response, self.prefix(), SESSION, "", Some(0));
    }

    /// Tells the browser to clear this origin's cache, including the back/forward cache.
    pub fn clear_cache(self, response: &mut TextResponse) {
        response.headers_mut().insert("clear-site-data", HeaderValue::from_static(r#""cache""#));
    }

    /// Tells the browser to clear this origin's storage and cache, and the app cookies that came
    /// with the request.
    pub fn clear_origin(self, response: &mut TextResponse) {
        response
            .headers_mut()
            .insert("clear-site-data", HeaderValue::from_static(r#""cache", "storage""#));
        for pair in pairs(self.request).filter(|pair| !is_ours(pair)).take(MAX_COOKIES) {
            let name = pair.split(|byte| *byte == b'=').next().unwrap_or_default();
            self.append(response, "", &String::from_utf8_lossy(name), "", Some(0));
        }
    }

    /// Like [`CookieJar::clear_origin`], for a change of user. It also clears the cookies of the
    /// whole site, which is the only way to remove those set for other paths. Cookies that this
    /// response sets are cleared too.
    pub fn clear_site(self, response: &mut TextResponse) {
        self.clear_origin(response);
        response.headers_mut().insert(
            "clear-site-data",
            HeaderValue::from_static(r#""cache", "cookies", "storage""#),
        );
        for name in [SESSION, LAST_USER, HOSTS, RETURN_TO] {
            self.append(response, self.prefix(), name, "", Some(0));
        }
    }

    fn prefix(self) -> &'static str {
        if self.secure { "__Host-" } else { "" }
    }

    fn append(
        self,
        response: &mut TextResponse,
        prefix: &str,
        name: &str,
        value: &str,
        seconds: Option<u32>,
    ) {
        let max_age = seconds.map(|seconds| format!("; Max-Age={seconds}")).unwrap_or_default();
        let scope = match self.secure {
            _ if self.is_cross_site && name == SESSION => "SameSite=None; Secure",
            true => "SameSite=Lax; Secure",
            false => "SameSite=Lax",
        };
        let cookie = format!("{prefix}{name}={value}; Path=/; HttpOnly; {scope}{max_age}");
        if let Ok(cookie) = HeaderValue::try_from(cookie) {
            response.headers_mut().append(SET_COOKIE, cookie);
        }
    }
}

fn fingerprint(user: UserId) -> String {
    Secret::fingerprint(&user.0.to_le_bytes())
}
