//! The parts of a request, with errors in the API's own form.

use axum::Json;
use axum::extract::{Form, FromRequest, FromRequestParts, Path, Query, Request};
use http::StatusCode;
use http::request::Parts;
use serde::de::DeserializeOwned;

use super::Fault;

const PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;

/// A body in JSON.
pub(crate) struct Body<T>(pub T);
/// A body from a form.
pub(crate) struct Posted<T>(pub T);
/// A query. A parameter that is empty, as a form leaves it, counts as missing.
pub(crate) struct Params<T>(pub T);
/// The variable parts of a path.
pub(crate) struct At<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Fault;

    async fn from_request(request: Request, state: &S) -> Result<Self, Fault> {
        let read = Json::from_request(request, state).await;
        read.map(|it| Body(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Posted<T> {
    type Rejection = Fault;

    async fn from_request(request: Request, state: &S) -> Result<Self, Fault> {
        let read = Form::from_request(request, state).await;
        read.map(|it| Posted(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Fault;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Fault> {
        let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let uri = link("/", pairs).parse().map_err(Fault::wrong)?;
        Query::try_from_uri(&uri)
            .map(|it| Params(it.0))
            .map_err(|it| rejected(it.status(), it.body_text()))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for At<T> {
    type Rejection = Fault;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Fault> {
        let read = Path::from_request_parts(head, state).await;
        read.map(|it| At(it.0)).map_err(|it| rejected(it.status(), it.body_text()))
    }
}

/// A path with a query of those pairs that have a value.
pub(crate) fn link(
    path: &str,
    pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> String {
    let pairs = pairs.into_iter().filter(|(_, value)| !value.as_ref().is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

/// The length of a page of results.
pub(super) fn limit(asked: Option<usize>) -> Result<usize, Fault> {
    let limit = Some(asked.unwrap_or(PAGE)).filter(|it| (1..=MAX_PAGE).contains(it));
    limit.ok_or_else(|| Fault::wrong(format!("`limit` is a number from 1 to {MAX_PAGE}.")))
}

fn rejected(status: StatusCode, text: String) -> Fault {
    if status == StatusCode::UNPROCESSABLE_ENTITY {
        Fault::wrong(text)
    } else {
        Fault::new(status, text)
    }
}
