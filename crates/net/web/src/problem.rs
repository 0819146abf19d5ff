//! Error responses. Their text says what to do next, and reveals nothing that the reader may not
//! know.

use std::time::Duration;

use askama::Template;
use dispatcher::{Denied, FailureKind, SignOnError};
use errors::Kind;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use telemetry::RequestId;

use crate::browser::is_navigation;
use crate::page::{TextResponse, page, text};

/// How a [`Problem`] is sent: as a page for a person, or as a line of text for a program.
#[derive(Clone, Copy)]
pub enum ProblemFormat {
    Page,
    Text,
}

impl ProblemFormat {
    /// Chooses a page if the request is a navigation.
    pub fn of(request: &Parts) -> ProblemFormat {
        if is_navigation(request) { ProblemFormat::Page } else { ProblemFormat::Text }
    }
}

/// A refusal or a failure, with a message for the user.
#[derive(Clone, Debug, Template)]
#[template(path = "problem.html")]
pub struct Problem {
    pub status: StatusCode,
    pub text: String,
    /// A stable name for the problem, which programs can match on.
    pub code: &'static str,
    retry_after: Option<Duration>,
    /// Whether the page links to the portal. On a host that ppce does not know, that link would not
    /// work.
    links_to_portal: bool,
}

impl Problem {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Problem {
        let at_limit =
            matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        Problem {
            status,
            text: text.into(),
            code: default_code(status),
            retry_after: at_limit.then_some(Duration::from_secs(1)),
            links_to_portal: true,
        }
    }

    #[must_use]
    pub fn with_code(self, code: &'static str) -> Problem {
        Problem { code, ..self }
    }

    /// Logs an internal error, and returns a problem that hides its details from the client.
    fn internal(error: &dyn std::fmt::Display) -> Problem {
        tracing::error!("{error}");
        let text = "ppce has a fault. The server's log tells its operator what.";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, text).with_code("internal")
    }

    /// The page for a server error shows the request id, so that the user can quote it to the
    /// operator.
    fn request_id(&self) -> Option<RequestId> {
        RequestId::current().filter(|_| self.status.is_server_error())
    }

    pub fn needs_cookies() -> Problem {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "Signing in needs cookies. Allow them, and open the app again.",
        )
    }

    pub fn foreign() -> Problem {
        Problem::new(
            StatusCode::FORBIDDEN,
            "This request came from another origin's page, which may not act for you here.",
        )
        .with_code("foreign_origin")
    }

    fn log_share_used() -> Problem {
        let text = "You have filled your share of the audit log for today, so nothing more can be recorded for you. \
             Try again tomorrow, or tell the operator.";
        Problem::new(StatusCode::TOO_MANY_REQUESTS, text)
            .with_retry_after(Duration::from_secs(3600))
            .with_code("audit_share_used")
    }

    pub fn title(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "You are not signed in",
            403 => "You may not open this",
            404 => "There is nothing here",
            421 | 429 | 503 => "Not just now",
            504 => "The app is taking too long",
            500.. => "Something has failed",
            _ => "That cannot be done",
        }
    }

    pub fn to_response_as(&self, format: ProblemFormat) -> TextResponse {
        let mut response = match format {
            ProblemFormat::Page => page(self.status, self.title(), self),
            ProblemFormat::Text => text(self.status, &self.text),
        };
        self.add_headers(&mut response);
        response
    }

    /// Builds the response in the format that suits the request.
    pub fn to_response(&self, request: &Parts) -> TextResponse {
        let mut response = self.to_response_as(ProblemFormat::of(request));
        // WebDAV clients wait for this challenge, but a browser would show a password dialog.
        let agent =
            request.headers.get("user-agent").map(HeaderValue::as_bytes).unwrap_or_default();
        let in_browser = agent.starts_with(b"Mozilla/")
            && !agent.windows(11).any(|window| window == b"Thunderbird");
        if self.status == StatusCode::UNAUTHORIZED && !in_browser {
            response
                .headers_mut()
                .append(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Basic realm="ppce""#));
        }
        response
    }

    /// Adds the headers that go with this status: `Retry-After` or `WWW-Authenticate`.
    pub fn add_headers<B>(&self, response: &mut Response<B>) {
        if let Some(wait) = self.retry_after {
            response
                .headers_mut()
                .insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static(r#"Bearer realm="ppce""#));
        }
    }

    /// Logs the cause if this is a failure and not a refusal. `cause` must name no user.
    fn logged(self, cause: &str) -> Problem {
        if self.status.is_server_error() && tasks::may_log(self.code) {
            tracing::warn!(
                status = self.status.as_u16(),
                reason = self.code,
                "portal request failed: {cause}"
            );
        }
        self
    }

    fn with_retry_after(self, wait: Duration) -> Problem {
        Problem { retry_after: Some(wait), ..self }
    }
}

fn default_code(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 => "unauthenticated",
        403 => "forbidden",
        404 => "not_found",
        405 => "method_not_allowed",
        409 => "conflict",
        413 => "too_large",
        415 => "unsupported_media_type",
        421 => "misdirected",
        429 => "rate_limited",
        502 => "upstream_failed",
        503 => "unavailable",
        504 => "timeout",
        500.. => "internal",
        _ => "invalid_request",
    }
}

impl From<Denied> for Problem {
    fn from(denied: Denied) -> Problem {
        let status =
            StatusCode::from_u16(denied.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let problem = |text: &str| Problem::new(status, text);
        let busy = "The app cannot take your request just now. Try again shortly.";
        match denied {
            Denied::BadCredential => problem("Your session or token is not valid. Sign in again.")
                .with_code("bad_credential"),
            Denied::SignInNeeded => {
                problem("Sign in, or send a token as \"Authorization: Bearer TOKEN\".")
            }
            Denied::NotAllowed => problem(
                "You may not use this app, or see what this address is about. Ask its operator if you need to.",
            ),
            Denied::Ambiguous => {
                problem("This address could be about more than one person. Write it plainly.")
            }
            Denied::Unrecorded => problem(
                "The audit log cannot be written just now, so nothing can be shown. Tell the operator.",
            ),
            Denied::NoSuchApp => {
                Problem { links_to_portal: false, ..problem("There is no app at this address.") }
            }
            Denied::Misdirected => {
                problem("This connection has served another user. Try again, on a new one.")
            }
            Denied::NoProvider => problem(
                "The identity provider cannot be asked just now. The server's log tells its operator why.",
            ),
            Denied::UserFull => problem("You have too many requests under way. Try again shortly."),
            Denied::LogShareUsed => Problem::log_share_used(),
            Denied::NoBackend => problem(
                "No server for your level is answering just now. Try again shortly, or tell the app's operator.",
            ),
            Denied::Unavailable(wait) => problem(busy).with_retry_after(wait.value),
            Denied::Starting => problem(busy),
            Denied::StartRefused(why) => {
                problem(&format!("The app did not start, after {why}. Tell its operator."))
                    .with_code("start_refused")
            }
            Denied::Start(kind) => problem(match kind.value {
                FailureKind::Exhausted => busy,
                FailureKind::OutOfMemory => {
                    "The app ran out of memory, and was stopped. Try again with less data, or ask its operator to raise its `memory`."
                }
                FailureKind::Failed => {
                    "The app did not start. Try again, and if it fails once more, tell its operator. \
                     The server's log says why."
                }
                FailureKind::TimedOut => {
                    "The app did not start in time. Try again, and if it fails once more, tell its operator. \
                     The server's log says more."
                }
            }),
        }
    }
}

impl From<errors::Error> for Problem {
    fn from(error: errors::Error) -> Problem {
        if let Some(cause) = std::error::Error::source(&error)
            .and_then(|source| source.downcast_ref::<identity::Error>())
        {
            return cause.into();
        }
        let status = match error.kind() {
            Kind::Internal => return Problem::internal(&error),
            Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Conflict => StatusCode::CONFLICT,
            Kind::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Upstream => StatusCode::BAD_GATEWAY,
            Kind::Timeout => StatusCode::GATEWAY_TIMEOUT,
        };
        let problem = Problem::new(status, error.to_string())
            .with_code(error.code().unwrap_or(default_code(status)));
        // The lines after the first may hold an instance's output.
        problem.logged(error.message().lines().next().unwrap_or_default())
    }
}

impl From<identity::Error> for Problem {
    fn from(error: identity::Error) -> Problem {
        Problem::from(&error)
    }
}

impl From<&identity::Error> for Problem {
    fn from(error: &identity::Error) -> Problem {
        use identity::Error;
        let verbatim = |status, code| Problem::new(status, error.to_string()).with_code(code);
        match error {
            Error::Wrong => Problem::new(StatusCode::UNAUTHORIZED, "Wrong name or password."),
            Error::SignInRefused(why) => Problem::new(
                StatusCode::FORBIDDEN,
                format!("Your identity provider knows you, but you get no account here: {why}."),
            ),
            Error::Throttled(wait) => {
                let text =
                    format!("Too many attempts. Try again in {} seconds.", wait.as_secs() + 1);
                Problem::new(StatusCode::TOO_MANY_REQUESTS, text).with_retry_after(*wait)
            }
            Error::Busy => Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "Many people are signing in. Try again shortly.",
            )
            .logged(&error.to_string()),
            Error::Invalid(_) => verbatim(StatusCode::BAD_REQUEST, "invalid_request"),
            Error::LogShareUsed => Problem::log_share_used(),
            Error::Taken(_) => verbatim(StatusCode::CONFLICT, "user_exists"),
            Error::NameOfRemoved => verbatim(StatusCode::CONFLICT, "name_of_removed_user"),
            Error::Disabled(_) => verbatim(StatusCode::CONFLICT, "user_disabled"),
            Error::NoUser(_) => verbatim(StatusCode::NOT_FOUND, "no_such_user"),
            Error::NoToken => verbatim(StatusCode::NOT_FOUND, "no_such_token"),
            Error::Store(_) | Error::System(_) => Problem::internal(error),
        }
    }
}

impl From<SignOnError> for Problem {
    fn from(error: SignOnError) -> Problem {
        let (status, text) = match error {
            SignOnError::Identity(error) => return error.into(),
            SignOnError::Provider(oidc::Error::Ended) => {
                return Problem::new(
                    StatusCode::BAD_REQUEST,
                    "This sign-in has been used or has expired. Open the app again.",
                );
            }
            SignOnError::Provider(oidc::Error::Unavailable(_)) => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The identity provider does not answer. Try again shortly.",
            ),
            SignOnError::Provider(oidc::Error::Protocol(_)) => (
                StatusCode::BAD_GATEWAY,
                "The identity provider's answer cannot be accepted. The server's log tells its operator why.",
            ),
        };
        tracing::error!("{error}");
        Problem::new(status, text)
    }
}
