//! The paths under `/.ppce/` on an app's host, by which a browser signs in and out there.
//!
//! A browser that is signed in at the portal gets a cookie for an app's host in three steps:
//!
//! 1. The app's host gives the browser an id in a cookie, and redirects it to the portal.
//! 2. The portal redirects it back with a single-use code for that host and that browser id.
//! 3. The app's host exchanges the code for its own session cookie.
//!
//! A page cannot take those steps for the hosts that it calls. So the browser then takes them at each host
//! that has this one in its `origins`, and returns.

use dispatcher::{Denied, GatewayConfig, ProxyHandle, Routes};
use http::StatusCode;
use http::header::LOCATION;
use http::request::Parts;
use identity::Secret;
use web::cookies::{CookieJar, LastUser};
use web::{
    ENTER_PATH, Endpoints, HOME_PATH, LEAVE_NEXT_PATH, LEAVE_PATH, MAX_NEXT, Problem, TextResponse,
    redirect,
};

use crate::path;

/// Redirects to a page of one of the host's `origins`.
const RETURN_PATH: &str = "/.ppce/return";
/// Signs the browser in at the next host that this one's pages may call.
const CALLED_PATH: &str = "/.ppce/called";

/// Handles a path under `/.ppce/`. No app ever sees these requests.
pub(crate) async fn respond(
    proxy_handle: &ProxyHandle,
    head: &Parts,
    endpoints: &Endpoints,
    config: &GatewayConfig,
) -> TextResponse {
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let field =
        |name| form_urlencoded::parse(query).find(|(key, _)| key == name).map(|pair| pair.1);
    let result = match &*path::normalize(head.uri.path()) {
        ENTER_PATH => {
            enter(proxy_handle, head, endpoints, &field("code").unwrap_or_default()).await
        }
        LEAVE_PATH => leave(proxy_handle, head, endpoints, config, field("code").as_deref()).await,
        "/.ppce/login" => {
            let next = field("next").unwrap_or("/".into());
            let is_listed = web::is_at_listed(&next, &own_origins(proxy_handle, endpoints));
            let next =
                if is_listed { with_query(RETURN_PATH, &[("to", &next)]).into() } else { next };
            Ok(to_portal(head, endpoints, config, &next))
        }
        RETURN_PATH => {
            let to = field("to")
                .filter(|to| web::is_at_listed(to, &own_origins(proxy_handle, endpoints)));
            Ok(redirect(StatusCode::SEE_OTHER, to.as_deref().unwrap_or("/")))
        }
        CALLED_PATH => {
            let next = field("next").filter(|next| next.starts_with('/')).unwrap_or("/".into());
            Ok(
                match next_called_host(
                    proxy_handle,
                    endpoints,
                    &field("after").unwrap_or_default(),
                    &next,
                ) {
                    Some(url) => web::refresh("Signing in", &url),
                    None => redirect(StatusCode::SEE_OTHER, &endpoints.url(&endpoints.host, &next)),
                },
            )
        }
        HOME_PATH => Ok(redirect(StatusCode::SEE_OTHER, &endpoints.url(&config.domain, "/"))),
        "/.ppce/logout" => {
            Ok(redirect(StatusCode::SEE_OTHER, &endpoints.url(&config.domain, "/logout")))
        }
        _ => Err(Problem::new(StatusCode::NOT_FOUND, "There is nothing at this address.")),
    };
    result.unwrap_or_else(|problem| problem.to_response(head))
}

/// Clears what the browser stores for this host, which only a response from this host can do.
/// The portal redirects here after a sign-out or a change of user.
async fn leave(
    proxy_handle: &ProxyHandle,
    head: &Parts,
    endpoints: &Endpoints,
    config: &GatewayConfig,
    code: Option<&str>,
) -> Result<TextResponse, Problem> {
    let mut response = web::refresh("Signing out", &endpoints.url(&config.domain, LEAVE_NEXT_PATH));
    let jar = CookieJar::of(&head.headers, endpoints);
    let Some(presented) =
        web::presented_credential(proxy_handle, config, head, endpoints, &[]).await?
    else {
        // Any page can link here, so a visitor's storage is cleared only with a code from the
        // portal.
        match code {
            Some(code) if proxy_handle.redeem(code, &endpoints.host).await?.is_some() => {
                jar.clear_origin(&mut response)
            }
            _ => jar.clear_cache(&mut response),
        }
        return Ok(response);
    };
    if matches!(proxy_handle.identify(&presented.credential).await, Err(Denied::BadCredential)) {
        jar.clear_origin(&mut response);
        jar.sign_out(&mut response);
    }
    Ok(response)
}

/// Step 3: exchanges the portal's code for a session cookie.
async fn enter(
    proxy_handle: &ProxyHandle,
    head: &Parts,
    endpoints: &Endpoints,
    code: &str,
) -> Result<TextResponse, Problem> {
    let bad_request = |text| Problem::new(StatusCode::BAD_REQUEST, text);

    let pass = proxy_handle.redeem(code, &endpoints.host).await?;
    let pass = pass.ok_or_else(|| {
        bad_request("This sign-in has been used or has expired. Open the app again.")
    })?;
    let jar = CookieJar::of(&head.headers, endpoints);
    let is_same_browser = jar.has_browser_id(&pass.browser).ok_or_else(Problem::needs_cookies)?;
    // If this response sets no session cookie, the next request starts the three steps again.
    let mut response = redirect(StatusCode::SEE_OTHER, &endpoints.url(&endpoints.host, &pass.next));
    if !is_same_browser {
        return Ok(response);
    }
    match jar.last_user(pass.user) {
        LastUser::Same => {}
        LastUser::Unknown => jar.clear_origin(&mut response),
        LastUser::Other => {
            let mut restart = redirect(
                StatusCode::SEE_OTHER,
                &with_query("/.ppce/login", &[("next", &pass.next)]),
            );
            jar.clear_site(&mut restart);
            return Ok(restart);
        }
    }
    if !pass.next.starts_with(RETURN_PATH)
        && let Some(url) = next_called_host(proxy_handle, endpoints, "", &pass.next)
        && let Ok(url) = url.try_into()
    {
        response.headers_mut().insert(LOCATION, url);
    }
    // Browsers take the hosts under a top-level name, such as `localhost`, for different sites.
    let domain = &proxy_handle.snapshot().config.domain;
    let is_within = |host: &str| domain.contains('.') && config::Dns::is_within(host, domain);
    let is_same_site = |origin: &String| {
        let authority = origin.split_once("://").and_then(|(_, rest)| web::split_authority(rest));
        is_within(&endpoints.host) && authority.is_some_and(|(host, _)| is_within(host))
    };
    let jar = if own_origins(proxy_handle, endpoints).iter().all(is_same_site) {
        jar
    } else {
        jar.for_other_sites(endpoints)
    };
    jar.sign_in(&mut response, &proxy_handle.enter(&pass).await?);
    Ok(response)
}

/// The `origins` of all apps on a host.
pub(crate) fn origins_of(apps: Option<&Routes>) -> Vec<String> {
    apps.iter().flat_map(|apps| apps.iter()).flat_map(|app| app.route.origins.clone()).collect()
}

fn own_origins(proxy_handle: &ProxyHandle, endpoints: &Endpoints) -> Vec<String> {
    origins_of(proxy_handle.snapshot().routes(&endpoints.host))
}

/// The URL that signs the browser in at the first host after `after` that lists this one's origin. The
/// browser then comes back for the next such host, and in the end goes to the path `next`.
fn next_called_host(
    proxy_handle: &ProxyHandle,
    endpoints: &Endpoints,
    after: &str,
    next: &str,
) -> Option<String> {
    let own = endpoints.url(&endpoints.host, "");
    let snapshot = proxy_handle.snapshot();
    let routes = snapshot.config.apps.values().map(|app| &app.route);
    let called =
        routes.filter(|route| route.origins.contains(&own) && route.host != endpoints.host);
    let host = called.map(|route| &*route.host).filter(|host| *host > after).min()?;
    let back = own + &with_query(CALLED_PATH, &[("after", host), ("next", next)]);
    let fits = with_query(RETURN_PATH, &[("to", &back)]).len() <= MAX_NEXT;
    fits.then(|| endpoints.url(host, &with_query("/.ppce/login", &[("next", &back)])))
}

fn with_query(path: &str, fields: &[(&str, &str)]) -> String {
    format!(
        "{path}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
    )
}

/// Step 1: gives the browser an id, and redirects it to the portal to sign in.
pub(crate) fn to_portal(
    head: &Parts,
    endpoints: &Endpoints,
    config: &GatewayConfig,
    next: &str,
) -> TextResponse {
    let jar = CookieJar::of(&head.headers, endpoints);
    let browser_id = match jar.browser_id() {
        Ok(browser_id) => browser_id,
        Err(error) => return Problem::from(error).to_response(head),
    };
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair("app", &endpoints.host)
        .append_pair("next", if next.len() <= MAX_NEXT { next } else { "/" })
        .append_pair("browser", &Secret::fingerprint(browser_id.as_bytes()))
        .finish();
    let mut response =
        redirect(StatusCode::SEE_OTHER, &endpoints.url(&config.domain, &format!("/login?{query}")));
    jar.set_browser_id(&mut response, &browser_id);
    response
}

/// Clears a session that has ended and reloads the page, at an app that admits anonymous visitors.
pub(crate) fn continue_as_visitor(head: &Parts, endpoints: &Endpoints, next: &str) -> TextResponse {
    let mut response = redirect(StatusCode::SEE_OTHER, &endpoints.url(&endpoints.host, next));
    let jar = CookieJar::of(&head.headers, endpoints);
    jar.clear_origin(&mut response);
    jar.sign_out(&mut response);
    response
}
