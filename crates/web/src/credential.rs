use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use identity::{Credential, is_token};
use monitor::{Denied, Monitor};

use crate::{Place, Problem, cookies, is_foreign};

/// Session cookies that are looked up for one request.
const MAX_COOKIES: usize = 8;

/// A credential, and whether a browser may have sent it unbidden.
pub struct Shown {
    pub credential: Credential,
    pub ambient: bool,
}

/// What a request shows to prove who sent it. It may yet prove nothing.
pub async fn credential(
    monitor: &Monitor,
    request: &Parts,
    place: &Place,
) -> Result<Option<Shown>, Problem> {
    let mut headers = request.headers.get_all(AUTHORIZATION).iter();
    let shown = match headers.find_map(|header| Some((header, token_in(header)?))) {
        // A browser remembers Basic credentials, and sends them as it does a cookie.
        Some((header, token)) => {
            let ambient = header.as_bytes()[..5].eq_ignore_ascii_case(b"basic");
            Some(Shown { credential: Credential::token(&token), ambient })
        }
        None => cookie(monitor, request, place)
            .await?
            .map(|credential| Shown { credential, ambient: true }),
    };
    if shown.as_ref().is_some_and(|shown| shown.ambient) && is_foreign(request, place) {
        return Err(Problem::foreign());
    }
    Ok(shown)
}

/// A token of ppce's, as a bearer token or as the password of Basic credentials, which is all that
/// many WebDAV clients can send.
pub fn token_in(header: &HeaderValue) -> Option<Cow<'_, [u8]>> {
    let bytes = header.as_bytes();
    let (scheme, rest) = bytes.split_at(bytes.iter().position(u8::is_ascii_whitespace)?);
    let token = if scheme.eq_ignore_ascii_case(b"bearer") {
        Cow::Borrowed(rest.trim_ascii())
    } else if scheme.eq_ignore_ascii_case(b"basic") {
        let pair = STANDARD.decode(rest.trim_ascii()).ok()?;
        Cow::Owned(pair.rsplit(|byte| *byte == b':').next()?.to_vec())
    } else {
        return None;
    };
    is_token(&token).then_some(token)
}

/// Script on a sibling host can plant cookies, so there may be several. Junk is passed over, but two
/// users are not chosen between.
async fn cookie(
    monitor: &Monitor,
    request: &Parts,
    place: &Place,
) -> Result<Option<Credential>, Problem> {
    let values = cookies::values(&request.headers, cookies::SESSION).take(MAX_COOKIES + 1);
    let mut all: Vec<Credential> =
        values.map(|value| Credential::cookie(value, &place.host)).collect();
    if all.len() < 2 {
        return Ok(all.pop());
    }
    let ambiguous = || {
        let text = "This browser holds conflicting sign-ins. Clear its cookies for this site, and sign in again.";
        Problem::new(StatusCode::BAD_REQUEST, text)
    };
    let (mut chosen, mut user) = (0, None);
    for (index, credential) in all.iter().enumerate() {
        match monitor.identify(credential).await {
            _ if index == MAX_COOKIES => return Err(ambiguous()),
            Ok(identity)
                if user.replace(identity.user.id).is_some_and(|it| it != identity.user.id) =>
            {
                return Err(ambiguous());
            }
            Ok(_) => chosen = index,
            Err(Denied::BadCredential) => {}
            Err(denied) => return Err(denied.into()),
        }
    }
    Ok(Some(all.swap_remove(chosen)))
}
