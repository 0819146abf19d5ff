//! Signing out, here and at the identity provider.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::State;
use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use labels::UserId;
use monitor::{Monitor, log};
use web::cookies::Jar;
use web::{Answer, Document, Place, Problem, page, redirect};

use crate::api::input::Bound;
use crate::caller::{caller, to_domain};
use crate::leave::Hosts;

/// `/login` would send her straight back to the provider.
pub(crate) const DONE: &str = "/logout/done";
/// Its query when the provider could not be told.
const STILL_AT_PROVIDER: &str = "provider=unreachable";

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
        Ok(Some(caller)) => caller.rendered(&SignOut { user: &caller.user().name }, |content| {
            Document { title: "Sign out", banner: None, content, is_live: false }
                .answer(StatusCode::OK)
        }),
        Ok(None) => to_domain(&monitor, &head, &place)
            .unwrap_or_else(|| redirect(StatusCode::SEE_OTHER, "/login")),
        Err(problem) => problem.answer(&head),
    }
}

pub(crate) async fn submit(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
    form: Bytes,
) -> Answer {
    let leave = async {
        let (caller, site) = (caller(&monitor, &head, &place).await?, monitor.site());
        let mut to = if site.provider.is_some() { DONE } else { "/login" }.to_owned();
        let user = caller.as_ref().map_or(UserId::UNKNOWN, |it| it.user().id);
        if let Some((caller, session)) =
            caller.as_ref().and_then(|it| Some((it, it.identity.session?)))
        {
            Bound::of(&form).check_if_given(caller)?;
            let elsewhere = monitor.sign_off(session, &place.url(&site.config.domain, DONE)).await;
            // Her session here ends first, whatever the provider does.
            end(&monitor, session).await?;
            match elsewhere.await {
                Ok(url) => to = url.unwrap_or(to),
                Err(error) => {
                    log(format_args!("error: {error}"));
                    to = format!("{DONE}?{STILL_AT_PROVIDER}");
                }
            }
        }
        Ok(Hosts::of(Jar::of(&head.headers, &place))
            .leave(&monitor, (&head, &place), user, &to)
            .await)
    };
    let result: Result<Answer, Problem> = leave.await;
    let clear = |mut answer| {
        Jar::of(&head.headers, &place).sign_out(&mut answer);
        answer
    };
    result.map_or_else(|problem| problem.answer_as(web::is_browser(&head)), clear)
}

pub(crate) async fn done(head: Parts) -> Answer {
    let text = "You may still be signed in at your identity provider, which does not answer. Close the browser.";
    let problem = (head.uri.query() == Some(STILL_AT_PROVIDER)).then_some(text);
    page(StatusCode::OK, "Signed out", &SignedOut { problem })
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
