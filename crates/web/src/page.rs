//! The answers that ppce gives itself.

use std::time::Duration;

use askama::Template;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, LOCATION, REFERRER_POLICY, RETRY_AFTER,
    WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use monitor::{Denied, FailureKind};

use crate::is_navigation;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'";

pub type Answer = Response<String>;

/// A refusal or a failure, in words for the person who met it.
#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub text: String,
    retry_after: Option<Duration>,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    title: &'a str,
    content: String,
}

#[derive(Template)]
#[template(source = "<p>{{ text }}</p>", ext = "html")]
struct Paragraph<'a> {
    text: &'a str,
}

pub fn page(status: StatusCode, title: &str, content: &impl Template) -> Answer {
    match content.render().and_then(|content| Page { title, content }.render()) {
        Ok(html) => answer(status, "text/html; charset=utf-8", html),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

pub fn redirect(status: StatusCode, to: &str) -> Answer {
    let Ok(location) = HeaderValue::try_from(to) else {
        return text(StatusCode::BAD_REQUEST, "The address to go on to is malformed.");
    };
    let mut answer = text(status, status.canonical_reason().unwrap_or_default());
    answer.headers_mut().insert(LOCATION, location);
    answer
}

impl Problem {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Problem {
        let at_limit =
            matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        Problem {
            status,
            text: text.into(),
            retry_after: at_limit.then_some(Duration::from_secs(1)),
        }
    }

    pub fn foreign() -> Problem {
        Problem::new(
            StatusCode::FORBIDDEN,
            "This request came from another origin's page, which may not act for you here.",
        )
    }

    /// As a page for a person who navigates, and as a line of text for a program.
    pub fn answer_as(&self, navigation: bool) -> Answer {
        let mut answer = if navigation {
            page(
                self.status,
                self.status.canonical_reason().unwrap_or("Error"),
                &Paragraph { text: &self.text },
            )
        } else {
            text(self.status, &self.text)
        };
        self.add_headers(&mut answer);
        answer
    }

    pub fn answer(&self, request: &Parts) -> Answer {
        let mut answer = self.answer_as(is_navigation(request));
        // WebDAV clients wait for this challenge, and a browser would answer it with a dialog.
        let agent =
            request.headers.get("user-agent").map(HeaderValue::as_bytes).unwrap_or_default();
        let in_browser =
            agent.starts_with(b"Mozilla/") && !agent.windows(11).any(|it| it == b"Thunderbird");
        if self.status == StatusCode::UNAUTHORIZED && !in_browser {
            answer
                .headers_mut()
                .append(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Basic realm="ppce""#));
        }
        answer
    }

    /// Adds what HTTP wants beside this status.
    pub fn add_headers<B>(&self, answer: &mut Response<B>) {
        if let Some(wait) = self.retry_after {
            answer
                .headers_mut()
                .insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            answer
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Bearer realm="ppce""#));
        }
    }

    fn after(self, wait: Duration) -> Problem {
        Problem { retry_after: Some(wait), ..self }
    }
}

impl From<Denied> for Problem {
    fn from(denied: Denied) -> Problem {
        let busy = Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "The app cannot take your request just now. Try again shortly.",
        );
        let (status, text) = match denied {
            Denied::BadCredential => {
                (StatusCode::UNAUTHORIZED, "Your session or token is not valid. Sign in again.")
            }
            Denied::SignInNeeded => (
                StatusCode::UNAUTHORIZED,
                "Sign in, or send a token as \"Authorization: Bearer TOKEN\".",
            ),
            Denied::NotAllowed => (
                StatusCode::FORBIDDEN,
                "You may not use this app, or see what this address is about. Ask its operator if you need to.",
            ),
            Denied::Ambiguous => (
                StatusCode::BAD_REQUEST,
                "This address could be about more than one person. Write it plainly.",
            ),
            Denied::Unrecorded => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The audit log cannot be written just now, so nothing can be shown. Tell the operator.",
            ),
            Denied::NoSuchApp => (StatusCode::NOT_FOUND, "There is no app at this address."),
            Denied::UserFull => (
                StatusCode::TOO_MANY_REQUESTS,
                "You have too many requests under way. Try again shortly.",
            ),
            Denied::Unavailable(wait) => return busy.after(wait),
            Denied::Start(FailureKind::Exhausted) => return busy,
            Denied::Start(FailureKind::Failed) => (
                StatusCode::BAD_GATEWAY,
                "The app did not start. The server's log tells its operator why.",
            ),
            Denied::Start(FailureKind::TimedOut) => (
                StatusCode::GATEWAY_TIMEOUT,
                "The app did not start in time. The server's log tells its operator more.",
            ),
        };
        Problem::new(status, text)
    }
}

impl From<identity::Error> for Problem {
    fn from(error: identity::Error) -> Problem {
        use identity::Error::{
            Busy, Invalid, NoToken, NoUser, Store, System, Taken, Throttled, Wrong,
        };
        match error {
            Wrong => Problem::new(StatusCode::UNAUTHORIZED, "Wrong name or password."),
            Throttled(wait) => {
                let text =
                    format!("Too many attempts. Try again in {} seconds.", wait.as_secs() + 1);
                Problem::new(StatusCode::TOO_MANY_REQUESTS, text).after(wait)
            }
            Busy => Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "Many people are signing in. Try again shortly.",
            ),
            Invalid(_) => Problem::new(StatusCode::BAD_REQUEST, error.to_string()),
            Taken(_) => Problem::new(StatusCode::CONFLICT, error.to_string()),
            NoUser(_) | NoToken => Problem::new(StatusCode::NOT_FOUND, error.to_string()),
            Store(_) | System(_) => {
                monitor::log(format_args!("error: {error}"));
                Problem::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "ppce has a fault. The server's log tells its operator what.",
                )
            }
        }
    }
}

fn text(status: StatusCode, text: &str) -> Answer {
    answer(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

fn answer(status: StatusCode, content_type: &'static str, body: String) -> Answer {
    let mut answer = Response::new(body);
    *answer.status_mut() = status;
    for (name, value) in [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
    ] {
        answer.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    answer
}
