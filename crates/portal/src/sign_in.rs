//! Signing in and out.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Form, Query, State};
use http::StatusCode;
use http::request::Parts;
use identity::{Pass, SignedIn};
use monitor::Monitor;
use serde::Deserialize;
use web::cookies::{self, Last, SESSION};
use web::{Answer, ENTER, MAX_NEXT, Place, Problem, page, redirect};

use crate::caller::{caller, to_domain};

/// Where to go after signing in.
#[derive(Deserialize)]
pub(crate) struct Onward {
    /// An app's host.
    app: Option<String>,
    next: Option<String>,
    browser: Option<String>,
    /// The secret of a trial's sign-in link.
    link: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Fields {
    name: String,
    password: String,
}

#[derive(Template)]
#[template(path = "login.html")]
struct Login<'a> {
    action: &'a str,
    app: Option<&'a str>,
    name: &'a str,
    problem: Option<&'a str>,
}

/// One request to `/login`.
struct Visit {
    monitor: Arc<Monitor>,
    place: Place,
    head: Parts,
    onward: Onward,
}

pub(crate) async fn show(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    Query(onward): Query<Onward>,
    head: Parts,
) -> Answer {
    let visit = Visit::new(monitor, place, head, onward);
    visit.show().await.unwrap_or_else(|problem| problem.answer(&visit.head))
}

pub(crate) async fn submit(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    Query(onward): Query<Onward>,
    head: Parts,
    Form(fields): Form<Fields>,
) -> Answer {
    let visit = Visit::new(monitor, place, head, onward);
    visit.submit(&fields).await.unwrap_or_else(|problem| visit.form(&fields.name, Some(&problem)))
}

pub(crate) async fn sign_out(
    State(monitor): State<Arc<Monitor>>,
    Extension(place): Extension<Place>,
    head: Parts,
) -> Answer {
    if let Err(problem) = end_session(&monitor, &head, &place).await {
        return problem.answer(&head);
    }
    let mut answer = redirect(StatusCode::SEE_OTHER, "/login");
    cookies::expire(&mut answer, SESSION);
    answer
}

impl Visit {
    fn new(monitor: Arc<Monitor>, place: Place, head: Parts, mut onward: Onward) -> Visit {
        // Only ever on to an app, and only to a path on its host.
        onward.app.take_if(|host| monitor.site().on_host(host).is_empty());
        onward.next.take_if(|next| !next.starts_with('/') || next.contains(char::is_control));
        Visit { monitor, place, head, onward }
    }

    async fn show(&self) -> Result<Answer, Problem> {
        let Visit { monitor, place, head, onward } = self;
        if let Some(answer) = to_domain(monitor, head, place) {
            return Ok(answer);
        }
        if let Some(link) = &onward.link {
            let signed_in = monitor
                .sessions()
                .follow_link(link, &place.host, monitor.site().config.session)
                .await;
            return self
                .welcome(&signed_in.map_err(|error| match error {
                    identity::Error::Wrong => Problem::new(
                        StatusCode::UNAUTHORIZED,
                        "This link is from a trial that has ended.",
                    ),
                    other => other.into(),
                })?)
                .await;
        }
        let identity = caller(monitor, head, place).await?;
        let Some((user, session)) = identity.and_then(|it| Some((it.user.id, it.session?.id)))
        else {
            return Ok(self.form("", None));
        };
        let next = onward.next.clone().unwrap_or("/".into());
        let to = match (onward.app.clone(), onward.browser.clone()) {
            (Some(host), Some(browser)) if browser.len() <= 64 && next.len() <= MAX_NEXT => {
                let code = monitor.sessions().issue(Pass {
                    user,
                    session,
                    host: host.clone(),
                    browser,
                    next,
                })?;
                place.url(&host, &format!("{ENTER}?code={}", code.expose()))
            }
            (Some(host), _) => place.url(&host, &next),
            (None, _) => "/".to_owned(),
        };
        Ok(redirect(StatusCode::SEE_OTHER, &to))
    }

    async fn submit(&self, fields: &Fields) -> Result<Answer, Problem> {
        let Visit { monitor, place, head, .. } = self;
        // Another page could otherwise sign this browser in as somebody else.
        if web::is_foreign(head, place) {
            return Err(Problem::foreign());
        }
        let (given, life) = ((&*fields.name, &*fields.password), monitor.site().config.session);
        self.welcome(&monitor.sessions().sign_in(given, place.peer.ip(), &place.host, life).await?)
            .await
    }

    async fn welcome(&self, signed_in: &SignedIn) -> Result<Answer, Problem> {
        let Visit { monitor, place, head, onward } = self;
        end_session(monitor, head, place).await?;
        if cookies::last(&head.headers, signed_in.user) == Last::Other {
            // Clearing would take the new cookie with it, so the browser repeats its request. It may
            // lose the app's mark too, and gets a new one when it comes to the app.
            monitor.sessions().sign_out(signed_in.user, signed_in.session).await?;
            let to = self.login_with("link", onward.link.as_ref());
            let mut again = redirect(StatusCode::TEMPORARY_REDIRECT, &to);
            cookies::clear_site(&mut again, &head.headers);
            return Ok(again);
        }
        let to = match onward.app {
            Some(_) => self.login_with("browser", onward.browser.as_ref()),
            None => "/".to_owned(),
        };
        let mut answer = redirect(StatusCode::SEE_OTHER, &to);
        cookies::sign_in(&mut answer, signed_in);
        Ok(answer)
    }

    fn form(&self, name: &str, problem: Option<&Problem>) -> Answer {
        let action = &self.login_with("browser", self.onward.browser.as_ref());
        let app = self.onward.app.as_deref();
        let form = Login { action, app, name, problem: problem.map(|it| &*it.text) };
        let mut answer = page(problem.map_or(StatusCode::OK, |it| it.status), "Sign in", &form);
        problem.inspect(|problem| problem.add_headers(&mut answer));
        answer
    }

    /// The address of this page, with where to go next and one more parameter.
    fn login_with(&self, key: &str, value: Option<&String>) -> String {
        let pairs =
            [("app", self.onward.app.as_ref()), ("next", self.onward.next.as_ref()), (key, value)];
        let pairs = pairs.into_iter().filter_map(|(key, value)| Some((key, value?)));
        format!(
            "/login?{}",
            form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
        )
    }
}

/// Ends the session that the request's cookie stands for, with all its streams.
async fn end_session(monitor: &Monitor, head: &Parts, place: &Place) -> Result<(), Problem> {
    if let Some((user, session)) =
        caller(monitor, head, place).await?.and_then(|it| Some((it.user.id, it.session?)))
    {
        monitor.sessions().sign_out(user, session.id).await?;
        monitor.revoke().await.map_err(|error| crate::api::Fault::from(error).0)?;
    }
    Ok(())
}
