//! What the parts that speak HTTP have in common: cookies, origins, pages, charts and forwarded headers.

#![forbid(unsafe_code)]

pub mod chart;
pub mod cookies;
mod credential;
pub mod forward;
mod origin;
mod page;
mod place;
mod problem;

pub use credential::{Registrar, Shown, credential, credential_in};
pub use origin::{is_foreign, is_navigation, shows_pages};
pub use page::{Answer, Document, page, redirect, rendered, starting, text};
pub use place::Place;
pub use problem::Problem;

/// Where, on an app's host, a pass from the portal becomes a cookie.
pub const ENTER: &str = "/.ppce/enter";
/// Where, on any host, a link leads to the portal.
pub const HOME: &str = "/.ppce/home";
/// The longest address that a sign-in returns to, so that its redirects stay within limits.
pub const MAX_NEXT: usize = 8 << 10;
