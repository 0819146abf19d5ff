//! Extracts the credential from a request's `Authorization` header or session cookie.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dispatcher::{Denied, GatewayConfig, ProxyHandle};
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use identity::{Credential, is_token};
use policy::UserId;

use crate::cookies::{CookieJar, SESSION};
use crate::endpoints::Endpoints;
use crate::origin::{is_foreign, is_from_listed};
use crate::problem::Problem;

/// The most session cookies that are looked up for one request.
const MAX_COOKIES: usize = 8;

/// A credential that came with a request, and has yet to be verified.
pub struct PresentedCredential {
    pub credential: Credential,
    /// Whether a browser attaches the credential by itself, so that another site could make it do
    /// so.
    pub ambient: bool,
}

/// One of ppce's own tokens, or an access token from the identity provider.
struct PresentedToken<'a> {
    token: Cow<'a, [u8]>,
    ambient: bool,
}

/// Verifies credentials with the monitor, which may be in another process.
pub trait Authenticator: Sync {
    fn user_of(
        &self,
        credential: &Credential,
    ) -> impl Future<Output = Result<UserId, Denied>> + Send;
}

impl Authenticator for ProxyHandle {
    async fn user_of(&self, credential: &Credential) -> Result<UserId, Denied> {
        self.identify(credential).await.map(|identity| identity.user.id)
    }
}

/// Returns the request's credential, which may still be invalid. Fails if another origin's page has made the
/// browser send it, unless that is one of `origins`.
pub async fn presented_credential(
    authenticator: &impl Authenticator,
    config: &GatewayConfig,
    request: &Parts,
    endpoints: &Endpoints,
    origins: &[String],
) -> Result<Option<PresentedCredential>, Problem> {
    let mut headers = request.headers.get_all(AUTHORIZATION).iter();
    let presented = match headers.find_map(|header| credential_in(header, config)) {
        Some(presented) => Some(presented),
        None => session_cookie(authenticator, request, endpoints)
            .await?
            .map(|credential| PresentedCredential { credential, ambient: true }),
    };
    if presented.as_ref().is_some_and(|presented| presented.ambient)
        && is_foreign(request, endpoints)
        && !is_from_listed(request, origins)
    {
        return Err(Problem::foreign());
    }
    Ok(presented)
}

/// Whether an `Authorization` header has a token that is meant for ppce.
pub fn is_our_authorization(header: &HeaderValue, config: &GatewayConfig) -> bool {
    token_in(header, config).is_some()
}

fn credential_in(header: &HeaderValue, config: &GatewayConfig) -> Option<PresentedCredential> {
    let PresentedToken { token, ambient } = token_in(header, config)?;
    let credential = if is_token(&token) {
        Credential::token(&token)
    } else {
        Credential::Access(String::from_utf8_lossy(&token).into_owned())
    };
    Some(PresentedCredential { credential, ambient })
}

/// Extracts a token that is meant for ppce from an `Authorization` header. It is either a bearer
/// token or the password of Basic credentials, which is all that many WebDAV clients can send.
fn token_in<'a>(header: &'a HeaderValue, config: &GatewayConfig) -> Option<PresentedToken<'a>> {
    let bytes = header.as_bytes();
    let (scheme, rest) = bytes.split_at(bytes.iter().position(u8::is_ascii_whitespace)?);
    let (token, ambient) = if scheme.eq_ignore_ascii_case(b"bearer") {
        (Cow::Borrowed(rest.trim_ascii()), false)
    } else if scheme.eq_ignore_ascii_case(b"basic") {
        let user_and_password = STANDARD.decode(rest.trim_ascii()).ok()?;
        // A browser remembers Basic credentials, and sends them as it does a cookie.
        (Cow::Owned(user_and_password.rsplit(|byte| *byte == b':').next()?.to_vec()), true)
    } else {
        return None;
    };
    let is_ours = is_token(&token) || config.audience.as_ref()?.is_named_in(&token);
    is_ours.then_some(PresentedToken { token, ambient })
}

/// Picks the session cookie. A script on a sibling host can plant cookies, so there may be several.
/// Invalid cookies are ignored, but valid cookies of two different users are an error.
async fn session_cookie(
    authenticator: &impl Authenticator,
    request: &Parts,
    endpoints: &Endpoints,
) -> Result<Option<Credential>, Problem> {
    let values = CookieJar::of(&request.headers, endpoints).values(SESSION).take(MAX_COOKIES + 1);
    let mut candidates: Vec<Credential> =
        values.map(|value| Credential::cookie(value, &endpoints.host)).collect();
    if candidates.len() < 2 {
        return Ok(candidates.pop());
    }
    let ambiguous = || {
        let text = "This browser holds conflicting sign-ins. Clear its cookies for this site, and sign in again.";
        Problem::new(StatusCode::BAD_REQUEST, text)
    };
    let mut chosen = 0;
    let mut user = None;
    for (index, credential) in candidates.iter().enumerate() {
        match authenticator.user_of(credential).await {
            _ if index == MAX_COOKIES => return Err(ambiguous()),
            Ok(id) if user.replace(id).is_some_and(|other| other != id) => return Err(ambiguous()),
            Ok(_) => chosen = index,
            Err(Denied::BadCredential) => {}
            Err(denied) => return Err(denied.into()),
        }
    }
    Ok(Some(candidates.swap_remove(chosen)))
}
