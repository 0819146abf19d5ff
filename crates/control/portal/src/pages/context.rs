//! The frame around each page: who is signed in, the menus, and the outcome of the user's last
//! action.

use askama::Template;
use axum::extract::{FromRequestParts, State};
use http::StatusCode;
use http::request::Parts;
use policy::PortalRole;
use web::{Document, Problem, TextResponse, redirect, rendered};

use crate::api::rights;
use crate::caller::Caller;
use crate::error::ApiError;
use crate::input::{PortalState, link};
use crate::paths::TOUR_PATH;
use crate::tour::Tour;

/// The number of rows on one page of a long list.
pub(super) const PAGE_ROWS: usize = 100;
/// The notices that a page can show after an action. The `done` parameter selects one by name, so
/// that a link cannot put text of its own on the page.
const NOTICES: [(&str, &str); 19] = [
    (
        "restarted",
        "New requests go to the app's current code. Each old instance ends when it is no longer busy.",
    ),
    ("stopped", "The instance is stopped."),
    ("started", "A spare is ready."),
    ("resumed", "The node takes users again."),
    ("drained", "It has finished its requests, and gets no more."),
    ("reloaded", "The configuration file is in force."),
    ("given", "Your consent is given, and is in force."),
    ("withdrawn", "Your consent is withdrawn. Whatever rested on it has been stopped."),
    ("ended", "The session has ended."),
    ("revoked", "The token is revoked."),
    ("opened", "The data is open to you, and the person can see that it is."),
    ("added", "The user is added."),
    ("saved", "The change is in force."),
    ("password", "The password is set, and the user's sessions and tokens have ended."),
    (
        "disabled",
        "The user is disabled. Their sessions, tokens and instances have ended, and their data stays.",
    ),
    ("enabled", "The user can sign in again."),
    ("removed", "The user is removed. Their records stay until the operator erases them."),
    ("related", "The relation is in force."),
    ("unrelated", "The relation is removed."),
];

/// An extractor with what every page needs: the caller, and the notice or error to show.
pub(crate) struct PageContext {
    pub caller: Caller,
    path: String,
    has_tour: bool,
    done: Option<String>,
    problem: Option<Problem>,
}

#[derive(Template)]
#[template(path = "banner.html")]
struct Banner<'a> {
    user: &'a str,
    current_path: &'a str,
    menus: Vec<(&'static str, Vec<(&'static str, &'static str)>)>,
}

#[derive(Template)]
#[template(path = "notice.html")]
struct Notice<'a> {
    context: &'a PageContext,
    content: String,
}

/// Whether a page reloads its content by itself.
enum Refresh {
    Never,
    Live,
}

impl Banner<'_> {
    fn is_current(&self, path: &str) -> bool {
        self.current_path == path
    }
}

impl PageContext {
    pub fn new(caller: Caller, head: &Parts) -> PageContext {
        let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let done = query.find_map(|(key, value)| {
            NOTICES.iter().find(|(name, _)| key == "done" && *name == value)
        });
        PageContext {
            caller,
            path: head.uri.path().to_owned(),
            has_tour: Tour::of(head).is_some(),
            done: done.map(|(_, text)| (*text).to_owned()),
            problem: None,
        }
    }

    /// The state to pass to the handlers of the API.
    pub fn state(&self) -> PortalState {
        State(self.caller.portal.clone())
    }

    /// Makes the page show that an action has failed.
    pub fn with_error(self, ApiError(problem): ApiError) -> PageContext {
        PageContext { problem: Some(problem), done: None, ..self }
    }

    /// Makes the page show a notice that is not among the fixed [`NOTICES`].
    pub fn with_notice(self, text: String) -> PageContext {
        PageContext { done: Some(text), ..self }
    }

    /// Redirects back to the page after an action, so that a reload does not repeat the action.
    pub fn redirect_back(&self, done: &str) -> TextResponse {
        redirect_to(&self.path, [("done", done)])
    }

    pub fn page(&self, title: &str, content: &impl Template) -> TextResponse {
        self.document(title, content, Refresh::Never)
    }

    /// Renders a page that reloads its content every few seconds.
    pub fn live_page(&self, title: &str, content: &impl Template) -> TextResponse {
        self.document(title, content, Refresh::Live)
    }

    /// Renders a problem as the whole content of a page.
    pub fn error_page(&self, problem: &Problem) -> TextResponse {
        let mut response = self.page(problem.title(), problem);
        *response.status_mut() = problem.status;
        problem.add_headers(&mut response);
        response
    }

    fn document(&self, title: &str, content: &impl Template, refresh: Refresh) -> TextResponse {
        let is_live = matches!(refresh, Refresh::Live);
        let status = self.problem.as_ref().map_or(StatusCode::OK, |problem| problem.status);
        let framed = |content| {
            self.caller.rendered(&self.banner(), |banner| {
                Document { title, banner: Some(banner), content, is_live }.to_response(status)
            })
        };
        let mut response = self
            .caller
            .rendered(content, |content| rendered(&Notice { context: self, content }, framed));
        if let Some(problem) = &self.problem {
            problem.add_headers(&mut response);
        }
        response
    }

    fn banner(&self) -> Banner<'_> {
        let caller = &self.caller;
        let own = [
            (self.has_tour, TOUR_PATH, "Tour"),
            (true, "/", "Apps"),
            (true, "/trail", "Who read your data"),
            (true, "/access", "Who could read it"),
            (rights::has_emergency_rights(caller), "/emergency", "Emergency"),
            (true, "/account", "Account"),
        ];
        let admin = caller.user().has_portal_role(PortalRole::Admin);
        let auditor = caller.user().has_portal_role(PortalRole::Auditor);
        let oversight = [
            (admin, "/admin", "Live"),
            (admin, "/admin/users", "Users"),
            (admin, "/admin/policy", "Policy"),
            (admin, "/admin/explain", "Explain"),
            (admin, "/admin/releases", "Releases"),
            (auditor, "/audit", "Audit log"),
            (auditor, "/audit/verify", "Verify"),
        ];
        let visible = |all: &[(bool, &'static str, &'static str)]| {
            all.iter()
                .filter(|(is_visible, ..)| *is_visible)
                .map(|(_, path, title)| (*path, *title))
                .collect()
        };
        Banner {
            user: &caller.user().name,
            current_path: &self.path,
            menus: vec![("Your own", visible(&own)), ("Oversight", visible(&oversight))],
        }
    }
}

impl<S: Sync> FromRequestParts<S> for PageContext {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<PageContext, ApiError> {
        Ok(PageContext::new(Caller::from_request_parts(head, state).await?, head))
    }
}

pub(super) fn redirect_to<const N: usize>(path: &str, query: [(&str, &str); N]) -> TextResponse {
    redirect(StatusCode::SEE_OTHER, &link(path, query))
}
