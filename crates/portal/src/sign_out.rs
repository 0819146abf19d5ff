//! Signing out, here and at the identity provider.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::State;
use http::StatusCode;
use http::request::Parts;
use monitor::{Monitor, log};
use web::cookies::Jar;
use web::{Answer, Place, Problem, page, redirect};

use crate::caller::{caller, to_domain};

/// `/login` would send her straight back to the provider.
pub(crate) const DONE: &str = "/logout/done";

#[derive(Template)]
#[template(path = "signed_out.html")]
struct SignedOut<'a> {
    problem: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "logout.html")]
struct SignOut<'a> {
    user: &'a str,
}

/// Signing out takes a POST, so that a link cannot do it.
pub(crate) async fn confirm(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    match caller(&monitor, &head, &place).await {
        Ok(Some(caller)) => {
            page(StatusCode::OK, "Sign out", &SignOut { user: &caller.user().name })
        }
        Ok(None) => to_domain(&monitor, &head, &place)
            .unwrap_or_else(|| redirect(StatusCode::SEE_OTHER, "/login")),
        Err(problem) => problem.answer(&head),
    }
}

pub(crate) async fn submit(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    let leave = async {
        let session = caller(&monitor, &head, &place).await?.and_then(|it| it.identity.session);
        let site = monitor.site();
        let here = if site.provider.is_some() { DONE } else { "/login" };
        let Some(session) = session else { return Ok(redirect(StatusCode::SEE_OTHER, here)) };
        let elsewhere = monitor.sign_off(session, &place.url(&site.config.domain, DONE)).await;
        // Her session here ends first, whatever the provider does.
        end(&monitor, session).await?;
        Ok(match elsewhere.await {
            Ok(url) => redirect(StatusCode::SEE_OTHER, url.as_deref().unwrap_or(here)),
            Err(error) => {
                log(format_args!("error: {error}"));
                signed_out(Some(
                    "You may still be signed in at your identity provider, which does not answer. Close the browser.",
                ))
            }
        })
    };
    let result: Result<Answer, Problem> = leave.await;
    let clear = |mut answer| {
        Jar::of(&head.headers, &place).sign_out(&mut answer);
        answer
    };
    result.map_or_else(|problem| problem.answer(&head), clear)
}

pub(crate) async fn done() -> Answer {
    signed_out(None)
}

/// Ends the session that the request's cookie stands for, with all its streams.
pub(crate) async fn end_session(
    monitor: &Arc<Monitor>,
    head: &Parts,
    place: &Place,
) -> Result<(), Problem> {
    match caller(monitor, head, place).await?.and_then(|it| it.identity.session) {
        Some(session) => end(monitor, session).await,
        None => Ok(()),
    }
}

pub(crate) async fn end(monitor: &Monitor, session: i64) -> Result<(), Problem> {
    monitor.sessions().sign_out(session, "sign out").await?;
    monitor.enforce().await.map_err(|error| crate::api::Fault::from(error).0)
}

fn signed_out(problem: Option<&str>) -> Answer {
    page(StatusCode::OK, "Signed out", &SignedOut { problem })
}
