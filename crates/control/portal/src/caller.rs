//! The authenticated user of a request to the portal.

use std::any::Any;

use admin::{Authenticated, Editor, Enforcer, PortalHandle};
use askama::Template;
use audit::Actor;
use axum::extract::FromRequestParts;
use dispatcher::Denied;
use http::StatusCode;
use http::request::Parts;
use identity::{Credential, Secret};
use policy::User;
use web::{Endpoints, Problem, TextResponse};

use crate::error::ApiError;

/// The field or parameter that holds [`Caller::session_key`].
pub(crate) const SESSION: &str = "session";

/// A user who has presented a valid credential.
#[derive(Clone)]
pub(crate) struct Caller {
    pub portal: PortalHandle,
    pub identity: Authenticated,
    pub credential: Credential,
    pub endpoints: Endpoints,
}

/// Authenticates a request. Returns `None` if it has no valid credential.
pub(crate) async fn caller(
    portal: &PortalHandle,
    head: &Parts,
    endpoints: &Endpoints,
) -> Result<Option<Caller>, Problem> {
    let Some(presented) = web::presented_credential(
        &portal.dispatcher().proxy_handle(),
        &portal.snapshot().gateway,
        head,
        endpoints,
        &[],
    )
    .await?
    else {
        return Ok(None);
    };
    match portal.identify(&presented.credential).await {
        Ok(identity) => Ok(Some(Caller {
            portal: portal.clone(),
            identity,
            credential: presented.credential,
            endpoints: endpoints.clone(),
        })),
        Err(Denied::BadCredential) => Ok(None),
        Err(denied) => Err(denied.into()),
    }
}

impl Caller {
    pub fn user(&self) -> &User {
        &self.identity.user
    }

    pub fn actor(&self) -> Actor {
        Actor::User(self.user().clone())
    }

    /// Makes changes in the caller's name.
    pub fn editor(&self) -> Editor<impl Enforcer + use<>> {
        self.portal.editor(self.actor())
    }

    /// Identifies the caller's session in the forms and download links of a page. It is empty for a
    /// token.
    pub fn session_key(&self) -> String {
        match &self.credential {
            Credential::Cookie { digest, .. } => Secret::fingerprint(digest),
            Credential::Token(_) | Credential::Access(_) => String::new(),
        }
    }

    /// Renders a template whose forms are bound to the caller's session.
    pub fn rendered(
        &self,
        template: &impl Template,
        respond: impl FnOnce(String) -> TextResponse,
    ) -> TextResponse {
        web::rendered_with(template, &(SESSION, &self.session_key() as &dyn Any), respond)
    }

    /// Fails if the caller's daily share of the audit log is used up. Call this before an action
    /// that adds to the log.
    pub fn check_log_share(&self) -> Result<(), ApiError> {
        Ok(self.portal.check_log_share(self.user().id).map_err(Problem::from)?)
    }

    /// Stores the caller in the request, where the handlers' extractors find it.
    pub fn attach(self, head: &mut Parts) {
        head.extensions.insert(self.actor());
        head.extensions.insert(self);
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Caller, ApiError> {
        head.extensions.get().cloned().ok_or_else(|| Problem::from(Denied::SignInNeeded).into())
    }
}

/// Redirects a browser that has used the server's IP address to the portal's host name, for which
/// its cookie is set.
pub(crate) fn redirect_to_domain(
    portal: &PortalHandle,
    head: &Parts,
    endpoints: &Endpoints,
) -> Option<TextResponse> {
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    (endpoints.is_address() && web::is_navigation(head)).then(|| {
        web::redirect(
            StatusCode::SEE_OTHER,
            &endpoints.url(&portal.snapshot().config.domain, target),
        )
    })
}
