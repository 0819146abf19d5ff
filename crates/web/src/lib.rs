//! What the parts that speak HTTP have in common: cookies, origins, pages and forwarded headers.

#![forbid(unsafe_code)]

pub mod cookies;
mod credential;
pub mod forward;
mod origin;
mod page;
mod place;

pub use credential::{Shown, credential, token_in};
pub use origin::{is_foreign, is_navigation};
pub use page::{Answer, Problem, page, redirect};
pub use place::Place;

/// Where, on an app's host, a pass from the portal becomes a cookie.
pub const ENTER: &str = "/.ppce/enter";
/// The longest address that a sign-in returns to, so that its redirects stay within limits.
pub const MAX_NEXT: usize = 8 << 10;
