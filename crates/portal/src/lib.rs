//! The portal: the pages for signing in and out, and the management API.

#![forbid(unsafe_code)]

pub mod api;
mod caller;
mod home;
mod sign_in;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::response::IntoResponse;
use axum::routing::get;
use http::StatusCode;
use http::request::Parts;
use monitor::Monitor;
use web::Problem;

/// The largest form or JSON body.
const MAX_BODY: usize = 256 << 10;

/// The routes of the portal's host. Each request must have a [`web::Place`] among its extensions.
pub fn public(monitor: Arc<Monitor>) -> Router {
    let missing = async |head: Parts| {
        let problem = Problem::new(StatusCode::NOT_FOUND, "There is nothing at this address.");
        if head.uri.path().starts_with("/api/") {
            api::Fault(problem).into_response()
        } else {
            problem.answer(&head).into_response()
        }
    };
    Router::new()
        .route("/", get(home::home))
        .route("/login", get(sign_in::show).post(sign_in::submit))
        .route("/logout", get(home::confirm).post(sign_in::sign_out))
        .route("/healthz", get("ok\n"))
        .merge(api::for_users(&monitor))
        .fallback(missing)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(monitor)
}

/// The routes of the control socket. Whoever can open that is the operator.
pub fn control(monitor: Arc<Monitor>) -> Router {
    api::for_operator().with_state(monitor)
}
