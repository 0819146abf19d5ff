//! HTTP code that the proxy, the portal and the instance API share: cookies, credentials, origin
//! checks, pages and forwarded headers.

#![forbid(unsafe_code)]

mod browser;
pub mod cookies;
mod credential;
mod endpoints;
pub mod forward;
mod origin;
mod page;
mod paths;
mod problem;

pub use browser::{is_browser, is_browser_navigation, is_navigation, is_static_asset};
pub use credential::{
    Authenticator, PresentedCredential, is_our_authorization, presented_credential,
};
pub use endpoints::{Endpoints, split_authority};
pub use origin::{is_at_listed, is_foreign};
pub use page::{
    Document, TextResponse, page, redirect, refresh, rendered, rendered_with, starting, text,
};
pub use paths::{ENTER_PATH, HOME_PATH, LEAVE_NEXT_PATH, LEAVE_PATH, MAX_NEXT};
pub use problem::{Problem, ProblemFormat};
