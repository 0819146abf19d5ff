//! `/api/v1`: the same routes for an admin over HTTP, and for the operator over the control socket.

mod apps;
mod fault;
mod instances;
mod me;
mod rights;

use std::sync::Arc;

use audit::Actor;
use axum::extract::{Path, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use identity::Identity;
use monitor::{Denied, Monitor};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{Modify, OpenApi};
use web::{Place, Problem};

pub use apps::{AppRow, NewApp, Reloaded};
pub(crate) use fault::Fault;
pub use fault::FaultBody;
pub use instances::{InstanceRow, NewInstance};

use crate::caller::caller;

/// On the control socket, it says whose account a command runs under.
pub const OPERATOR: &str = "x-ppce-operator";

type Shared = State<Arc<Monitor>>;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "ppce",
        version = "1",
        description = "Manages apps and instances. All that is not under /api/v1/me needs the role admin. \
                       Each route answers 401 without a valid credential, and 403 without the role.",
        license(name = "Apache-2.0", identifier = "Apache-2.0"),
    ),
    paths(
        me::show, rights::trail, rights::emergency,
        apps::list, apps::add, apps::show, apps::remove, apps::reload,
        instances::list, instances::start, instances::show, instances::stop,
    ),
    modifiers(&Bearer),
    security(("token" = [])),
)]
struct Document;

struct Bearer;

impl Modify for Bearer {
    fn modify(&self, document: &mut utoipa::openapi::OpenApi) {
        let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", scheme);
    }
}

pub(crate) fn for_users(monitor: &Arc<Monitor>) -> Router<Arc<Monitor>> {
    management()
        .route_layer(middleware::from_fn(admins_only))
        .route("/api/v1/me", get(me::show))
        .route("/api/v1/me/trail", get(rights::trail))
        .route("/api/v1/me/emergencies", post(rights::emergency))
        .route_layer(middleware::from_fn_with_state(monitor.clone(), identify))
        .route("/api/v1/openapi.json", get(async || Json(Document::openapi())))
}

/// The routes under `/control` are between one version's command line and its server only.
pub(crate) fn for_operator() -> Router<Arc<Monitor>> {
    let sync = async |State(monitor): Shared| monitor.sync().await.map_err(Fault::from);
    // Output carries its instance's label, and the role admin gives no clearance.
    let output =
        async |State(monitor): Shared, Extension(by): Extension<Actor>, Path(id): Path<String>| {
            monitor.output(&id, &by).await.map_err(Fault::from)
        };
    let forget = async |State(monitor): Shared, Path(id): Path<i64>| {
        monitor.forget(labels::UserId(id)).await
    };
    let name_operator = async |mut request: Request| {
        let name =
            request.headers().get(OPERATOR).and_then(|it| it.to_str().ok()).unwrap_or("unknown");
        let by = Actor::Operator(name.to_owned());
        request.extensions_mut().insert(by);
        request
    };
    management()
        .route("/control/sync", post(sync))
        .route("/control/output/{id}", get(output))
        .route("/control/forget/{person}", post(forget))
        .layer(middleware::map_request(name_operator))
}

fn management() -> Router<Arc<Monitor>> {
    Router::new()
        .route("/api/v1/apps", get(apps::list).post(apps::add))
        .route("/api/v1/apps/{name}", get(apps::show).delete(apps::remove))
        .route("/api/v1/reload", post(apps::reload))
        .route("/api/v1/instances", get(instances::list).post(instances::start))
        .route("/api/v1/instances/{id}", get(instances::show).delete(instances::stop))
        .method_not_allowed_fallback(async || {
            Fault(Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "This route does not take that method.",
            ))
        })
}

async fn identify(State(monitor): Shared, request: Request, next: Next) -> Result<Response, Fault> {
    let (mut head, body) = request.into_parts();
    let unknown = || Problem::from(Denied::SignInNeeded);
    let place: &Place = head.extensions.get().ok_or_else(unknown)?;
    let identity = caller(&monitor, &head, place).await?.ok_or_else(unknown)?;
    head.extensions.insert(Actor::User(identity.user.clone()));
    head.extensions.insert(identity);
    let mut response = next.run(Request::from_parts(head, body)).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

async fn admins_only(request: Request, next: Next) -> Result<Response, Fault> {
    let identity = request.extensions().get::<Arc<Identity>>();
    if !identity.is_some_and(|identity| identity.user.roles.contains("admin")) {
        return Err(
            Problem::new(StatusCode::FORBIDDEN, "Managing needs the role \"admin\".").into()
        );
    }
    Ok(next.run(request).await)
}

/// Carries a change through even if its caller hangs up meanwhile.
async fn finish<T: Send + 'static>(
    change: impl Future<Output = Result<T, monitor::Error>> + Send + 'static,
) -> Result<T, Fault> {
    let joined = tokio::spawn(change).await;
    Ok(joined
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))??)
}
