//! Tells where a browser's request comes from. Apps under one domain are one site to a browser, so
//! SameSite cookies do not keep them apart, and this does.

use http::Method;
use http::header::{ACCEPT, ORIGIN, REFERER, UPGRADE};
use http::request::Parts;

use crate::Place;

/// Whether a person is opening a page in a tab.
pub fn is_navigation(request: &Parts) -> bool {
    let header = |name: &str| request.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let opens_page = match header("sec-fetch-mode") {
        Some(mode) => {
            mode == "navigate" && header("sec-fetch-dest").is_none_or(|it| it == "document")
        }
        None => header(ACCEPT.as_str()).is_some_and(|accept| accept.contains("text/html")),
    };
    opens_page
        && matches!(request.method, Method::GET | Method::HEAD)
        && !request.headers.contains_key(UPGRADE)
}

/// Whether another origin's page made the request, and it is more than a plain navigation.
pub fn is_foreign(request: &Parts, place: &Place) -> bool {
    let header = |name: &str| request.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let site = header("sec-fetch-site");
    match header(ORIGIN.as_str()) {
        // A page's own referrer policy can hide its origin from its own server.
        Some("null") if site == Some("same-origin") => {}
        Some(origin) if place.within(origin) != Some("") => return true,
        _ => {}
    }
    let elsewhere = match site {
        Some(site) => !matches!(site, "same-origin" | "none"),
        None => header(REFERER.as_str()).is_some_and(|referer| place.within(referer).is_none()),
    };
    elsewhere && !is_navigation(request)
}
