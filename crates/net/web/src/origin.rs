//! Detects cross-origin requests. To a browser all apps under one domain are one site, so SameSite
//! cookies do not isolate them from each other. This check does.

use http::HeaderName;
use http::header::{ORIGIN, REFERER};
use http::request::Parts;

use crate::browser::{header_text, is_navigation};
use crate::endpoints::Endpoints;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// Whether a page of one of `origins` made the request. A frame or an image is loaded without `Origin`.
pub fn is_from_listed(request: &Parts, origins: &[String]) -> bool {
    let page = header_text(request, ORIGIN).or_else(|| header_text(request, REFERER));
    page.is_some_and(|page| is_at_listed(page, origins))
}

/// Whether a URL has one of `origins`.
pub fn is_at_listed(url: &str, origins: &[String]) -> bool {
    let mut rests = origins.iter().filter_map(|origin| url.strip_prefix(&**origin));
    rests.any(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether a page of another origin made the request. A plain navigation does not count.
pub fn is_foreign(request: &Parts, endpoints: &Endpoints) -> bool {
    let header = |name| header_text(request, name);
    let fetch_site = header(FETCH_SITE);
    match header(ORIGIN) {
        // A page's own referrer policy can hide its origin from its own server.
        Some("null") if fetch_site == Some("same-origin") => {}
        // An attacker on the network can forge the pages that the same host serves without TLS.
        Some(origin) if endpoints.secure && origin.starts_with("http:") => return true,
        Some(origin) if endpoints.strip_origin(origin) != Some("") => return true,
        _ => {}
    }
    let is_cross_origin = match fetch_site {
        Some(fetch_site) => !matches!(fetch_site, "same-origin" | "none"),
        None => header(REFERER).is_some_and(|referer| endpoints.strip_origin(referer).is_none()),
    };
    is_cross_origin && !is_navigation(request)
}
