//! The API's routes, and the middleware that authenticates their callers.

use ::policy::{PortalRole, UserId};
use admin::{OperatorHandle, PortalHandle};
use audit::Actor;
use axum::extract::{Path, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router, middleware};
use dispatcher::Denied;
use http::header::{AUTHORIZATION, CACHE_CONTROL};
use http::{HeaderValue, StatusCode};
use utoipa::OpenApi;
use web::{Endpoints, Problem};

use super::{
    activity, apps, backends, credentials, instances, log, me, nodes, policy, releases, rights,
    trail, unknown_input, users,
};
use crate::api::openapi::ApiDoc;
use crate::caller::caller;
use crate::error::ApiError;
use crate::input::{PortalState, SessionBinding};
use crate::require_role::require_role;

/// On the control socket, this header names the system account that runs the command.
pub const OPERATOR: &str = "x-ppce-operator";

/// The routes that users reach over HTTP.
pub(crate) fn for_users(portal: &PortalHandle) -> Router<PortalHandle> {
    let admin_routes = management()
        .route("/api/v1/apps/{name}/backends", get(backends::list))
        .route(
            "/api/v1/apps/{name}/backends/{address}",
            put(backends::register).delete(backends::drain),
        )
        .route("/api/v1/activity", get(activity::list))
        .route("/api/v1/users", get(users::list).post(users::add))
        .route("/api/v1/users/{name}", get(users::show).patch(users::change).delete(users::remove))
        .route("/api/v1/users/{name}/relations", get(users::relations))
        .route(
            "/api/v1/users/{name}/relations/{relation}/{person}",
            put(users::relate).delete(users::unrelate),
        )
        .route("/api/v1/policy", get(policy::show))
        .route("/api/v1/explain", get(policy::explain))
        .route("/api/v1/releases", get(releases::list));
    let auditor_routes = Router::new()
        .route("/api/v1/audit", get(log::search))
        .route("/api/v1/audit/export", get(log::export))
        .route("/api/v1/audit/head", get(log::head))
        .route("/api/v1/audit/verify", post(log::verify));
    Router::new()
        .route("/api/v1/me", get(me::show))
        .route("/api/v1/me/apps", get(me::apps))
        .route("/api/v1/me/instances", get(me::instances))
        .route("/api/v1/me/instances/{id}", delete(me::stop))
        .route("/api/v1/me/endings", get(me::endings))
        .route("/api/v1/me/sessions", get(credentials::sessions))
        .route("/api/v1/me/sessions/{id}", delete(credentials::end_session))
        .route("/api/v1/me/tokens", get(credentials::tokens).post(credentials::post_token))
        .route("/api/v1/me/tokens/{id}", delete(credentials::revoke_token))
        .route("/api/v1/me/password", put(credentials::change_password))
        .route("/api/v1/me/trail", get(trail::list))
        .route("/api/v1/me/trail/export", get(trail::export))
        .route("/api/v1/me/access", get(rights::access))
        .route("/api/v1/me/data", get(rights::data))
        .route("/api/v1/me/consents", get(rights::consents))
        .route("/api/v1/me/consents/{purpose}", put(rights::give).delete(rights::withdraw))
        .route("/api/v1/me/emergencies", get(rights::emergencies).post(rights::emergency))
        .merge(require_role(PortalRole::Admin, admin_routes))
        .merge(require_role(PortalRole::Auditor, auditor_routes))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "This route does not take that method.")
        })
        .route_layer(middleware::from_fn(unknown_input::refuse))
        .route_layer(middleware::from_fn_with_state(portal.clone(), identify))
        .route("/api/v1/openapi.json", get(async || Json(ApiDoc::openapi())))
}

/// The routes of the control socket. Those under `/control` are private to the command line and the
/// server of one version.
pub(crate) fn for_operator(operator: OperatorHandle) -> Router<PortalHandle> {
    let sync = async |State(portal): PortalState| {
        portal.dispatcher().sync().await.map(Json).map_err(ApiError::from)
    };
    // An instance's output carries its label, and the role admin gives no clearance, so only the
    // operator has this route.
    let logs = move |Extension(actor): Extension<Actor>, Json(query)| async move {
        operator.logs(query, &actor).await.map(Json).map_err(ApiError::from)
    };
    let forget = async |State(portal): PortalState, Path(id): Path<i64>| {
        portal.dispatcher().forget_person(UserId(id)).await.map_err(ApiError::from)
    };
    let settle = async |State(portal): PortalState| {
        portal.dispatcher().sync_and_wait().await.map_err(ApiError::from)
    };
    let held = async |State(portal): PortalState, Path(id): Path<i64>| {
        Json(portal.dispatcher().held_labels(UserId(id)).await)
    };
    let name_operator = async |mut request: Request| {
        let name = request
            .headers()
            .get(OPERATOR)
            .and_then(|value| value.to_str().ok())
            .unwrap_or("unknown");
        let actor = Actor::Operator(name.to_owned());
        request.extensions_mut().insert(actor);
        request
    };
    management()
        .route("/control/sync", post(sync))
        .route("/control/logs", post(logs))
        .route("/control/forget/{person}", post(forget))
        .route("/control/held/{user}", get(held))
        .route("/control/settle", post(settle))
        .layer(middleware::map_request(name_operator))
}

/// The routes that both admins and the operator have.
fn management() -> Router<PortalHandle> {
    Router::new()
        .route("/api/v1/apps", get(apps::list).post(apps::add))
        .route("/api/v1/apps/{name}", get(apps::show).delete(apps::remove))
        .route("/api/v1/apps/{name}/restart", post(apps::restart))
        .route("/api/v1/reload", post(apps::reload))
        .route("/api/v1/instances", get(instances::list).post(instances::start))
        .route("/api/v1/instances/{id}", get(instances::show).delete(instances::stop))
        .route("/api/v1/nodes", get(nodes::list))
        .route("/api/v1/nodes/{name}/drain", put(nodes::drain).delete(nodes::resume))
}

/// Middleware that authenticates the caller, and forbids caching of the response.
async fn identify(
    State(portal): PortalState,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let unauthenticated = || {
        let problem = Problem::from(Denied::SignInNeeded);
        if head.headers.contains_key(AUTHORIZATION) {
            problem.with_code("bad_credential")
        } else {
            problem
        }
    };
    let endpoints: &Endpoints = head.extensions.get().ok_or_else(unauthenticated)?;
    let caller = caller(&portal, &head, endpoints).await?.ok_or_else(unauthenticated)?;
    // A download link on a page names the session that the page was rendered for.
    let link = SessionBinding::of(head.uri.query().unwrap_or_default().as_bytes());
    if let Err(problem) = link.check_if_given(&caller) {
        return Ok(problem.to_response(&head).into_response());
    }
    caller.attach(&mut head);
    let mut response = next.run(Request::from_parts(head, body)).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}
