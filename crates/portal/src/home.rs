//! The pages of a user who is signed in.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::State;
use http::StatusCode;
use http::request::Parts;
use identity::Identity;
use labels::Per;
use monitor::Monitor;
use web::{Answer, Place, page, redirect};

use crate::caller::{caller, to_domain};

#[derive(Template)]
#[template(path = "home.html")]
struct Home<'a> {
    user: &'a str,
    apps: Vec<Link<'a>>,
}

struct Link<'a> {
    name: &'a str,
    url: String,
    isolation: &'static str,
}

#[derive(Template)]
#[template(path = "logout.html")]
struct SignOut<'a> {
    user: &'a str,
}

pub(crate) async fn home(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    signed_in(&monitor, &head, &place, |Identity { user, .. }| {
        let site = monitor.site();
        let opens = |app: &config::App| app.route.tcp.is_none() && monitor.admits(app, user);
        let apps = site.apps().filter(|(app, _)| opens(app)).map(|(app, _)| Link {
            name: &app.name,
            url: place.url(&app.route.host, &format!("{}/", app.route.path)),
            isolation: match app.policy.per {
                Per::Request => "A new instance for each request",
                Per::User => "An instance of your own",
                Per::Person => "An instance of your own for each person",
                Per::Class => "One instance for all who have the same rights as you",
            },
        });
        page(StatusCode::OK, "Your apps", &Home { user: &user.name, apps: apps.collect() })
    })
    .await
}

/// Signing out takes a POST, so that a link cannot do it.
pub(crate) async fn confirm(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    let ask = |it: &Identity| page(StatusCode::OK, "Sign out", &SignOut { user: &it.user.name });
    signed_in(&monitor, &head, &place, ask).await
}

async fn signed_in(
    monitor: &Monitor,
    head: &Parts,
    place: &Place,
    show: impl FnOnce(&Identity) -> Answer,
) -> Answer {
    match caller(monitor, head, place).await {
        Ok(Some(identity)) => show(&identity),
        Ok(None) => to_domain(monitor, head, place)
            .unwrap_or_else(|| redirect(StatusCode::SEE_OTHER, "/login")),
        Err(problem) => problem.answer(head),
    }
}
