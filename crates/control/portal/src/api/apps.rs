//! Lists, registers and removes apps, and reloads the configuration.

use admin::PortalHandle;
use audit::Actor;
use axum::extract::State;
use axum::{Extension, Json};
use config::{App, AppSpec};
use dispatcher::ConfigSnapshot;
use errors::Error;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::uncancellable::uncancellable;
use crate::error::{ApiError, ErrorBody};
use crate::input::{JsonBody, PathParams, PortalState, QueryParams};

/// An app.
#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = App)]
pub struct AppRow {
    pub name: String,
    /// `command`, `image`, `unikernel` or `backends`.
    pub kind: String,
    pub per: String,
    pub host: String,
    pub path: String,
    /// The address and port of an app that does not speak HTTP.
    pub tcp: Option<String>,
    /// True if the app was added at run time, and false if it is in the configuration file.
    pub registered: bool,
    /// Why the app cannot be started. Null if it can.
    pub error: Option<String>,
}

/// An app to register.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApp {
    pub name: String,
    #[schema(value_type = AppSpec)]
    pub settings: serde_json::Value,
}

/// The outcome of a reload.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct Reloaded {
    pub warnings: Vec<String>,
    /// An error for each app that cannot be started or cloned. The other apps are served.
    pub errors: Vec<String>,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RestartOptions {
    /// How long to wait for the old instances to finish their work, such as `90s`. The default is 30 seconds.
    pub wait: Option<String>,
    /// With `true`, the instances that are busy even then are stopped.
    pub force: Option<bool>,
}

/// The outcome of a restart.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct Restarted {
    /// The number of old instances that have ended.
    pub replaced: usize,
    /// The ids of the old instances that are still busy. Each ends when it no longer is.
    pub remaining: Vec<String>,
    /// False if the new code could not be tried first, because it needs a user in order to start.
    pub was_tried: bool,
}

impl AppRow {
    pub fn new(app: &App, error: Option<String>) -> AppRow {
        AppRow {
            name: app.name.clone(),
            kind: app.kind().to_owned(),
            per: app.policy.per.as_str().to_owned(),
            host: app.route.host.clone(),
            path: format!("{}/", app.route.path),
            tcp: app.route.tcp.map(|address| address.to_string()),
            registered: app.registered,
            error,
        }
    }

    /// Like [`AppRow::new`], with the TCP address that the app has actually been bound to.
    fn served(snapshot: &ConfigSnapshot, app: &App, error: Option<String>) -> AppRow {
        let row = AppRow::new(app, error);
        AppRow {
            tcp: snapshot.address_of(&app.name).map(|address| address.to_string()).or(row.tcp),
            ..row
        }
    }
}

/// List the apps
#[utoipa::path(get, path = "/api/v1/apps", operation_id = "list_apps", responses((status = OK, description = "All apps, by name", body = [AppRow])))]
pub(crate) async fn list(State(portal): PortalState) -> Json<Vec<AppRow>> {
    let snapshot = portal.snapshot();
    Json(snapshot.apps().map(|(app, error)| AppRow::served(&snapshot, app, error)).collect())
}

/// Show one app
#[utoipa::path(
    get, path = "/api/v1/apps/{name}", operation_id = "show_app", params(("name" = String, Path)),
    responses(
        (status = OK, description = "The app", body = AppRow),
        (status = NOT_FOUND, description = "There is no such app", body = ErrorBody),
    ),
)]
pub(super) async fn show(
    State(portal): PortalState,
    PathParams(name): PathParams<String>,
) -> Result<Json<AppRow>, ApiError> {
    row(&portal, &name)
}

/// Register an app, which is kept across restarts
#[utoipa::path(
    post, path = "/api/v1/apps", operation_id = "add_app", request_body = NewApp,
    responses(
        (status = CREATED, description = "The app is registered, and is being served unless it has an `error`", body = AppRow),
        (status = BAD_REQUEST, description = "The app's settings are wrong", body = ErrorBody),
        (status = CONFLICT, description = "The name is taken", body = ErrorBody),
    ),
)]
pub(super) async fn add(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    JsonBody(NewApp { name, settings }): JsonBody<NewApp>,
) -> Result<(StatusCode, Json<AppRow>), ApiError> {
    let spec =
        AppSpec::from_json(settings).map_err(|error| Error::from(error.within("apps", &name)))?;
    let task_portal = portal.clone();
    let task_name = name.clone();
    uncancellable(async move { task_portal.dispatcher().add_app(&task_name, spec, &actor).await })
        .await?;
    Ok((StatusCode::CREATED, row(&portal, &name)?))
}

/// Remove a registered app, and end its instances
#[utoipa::path(
    delete, path = "/api/v1/apps/{name}", operation_id = "remove_app", params(("name" = String, Path)),
    responses(
        (status = NO_CONTENT, description = "The app is removed"),
        (status = NOT_FOUND, description = "There is no such app", body = ErrorBody),
        (status = CONFLICT, description = "The app is in the configuration file", body = ErrorBody),
    ),
)]
pub(super) async fn remove(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    PathParams(name): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    uncancellable(async move { portal.dispatcher().remove_app(&name, &actor).await })
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Replace an app's instances, spares and template with ones that run its current code
#[utoipa::path(
    post, path = "/api/v1/apps/{name}/restart", operation_id = "restart_app", params(("name" = String, Path), RestartOptions),
    responses(
        (status = OK, description = "New requests go to the new code", body = Restarted),
        (status = BAD_REQUEST, description = "The app cannot be loaded, and nothing was replaced", body = ErrorBody),
        (status = NOT_FOUND, description = "There is no such app", body = ErrorBody),
        (status = BAD_GATEWAY, description = "The new code does not start, and nothing was replaced", body = ErrorBody),
    ),
)]
pub(crate) async fn restart(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    PathParams(name): PathParams<String>,
    QueryParams(RestartOptions { wait, force }): QueryParams<RestartOptions>,
) -> Result<Json<Restarted>, ApiError> {
    let wait =
        config::parse_duration("wait", wait.as_deref().unwrap_or("30s")).map_err(Error::from)?;
    let options = dispatcher::RestartOptions { wait, force: force == Some(true) };
    let dispatcher::Restarted { replaced, remaining, was_tried } =
        uncancellable(async move { portal.dispatcher().restart(&name, options, &actor).await })
            .await?;
    Ok(Json(Restarted {
        replaced,
        was_tried,
        remaining: remaining.iter().map(ToString::to_string).collect(),
    }))
}

/// Read the configuration file again
#[utoipa::path(
    post, path = "/api/v1/reload",
    responses(
        (status = OK, description = "The new file is in force", body = Reloaded),
        (status = BAD_REQUEST, description = "The file is invalid, and the old configuration stays in force", body = ErrorBody),
    ),
)]
pub(crate) async fn reload(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
) -> Result<Json<Reloaded>, ApiError> {
    let dispatcher::Reloaded { warnings, errors } =
        uncancellable(async move { portal.dispatcher().reload(&actor).await }).await?;
    Ok(Json(Reloaded { warnings, errors }))
}

pub(super) fn row(portal: &PortalHandle, name: &str) -> Result<Json<AppRow>, ApiError> {
    let snapshot = portal.snapshot();
    let found = snapshot.apps().find(|(app, _)| app.name == name);
    let (app, error) = found.ok_or_else(|| snapshot.config.no_such_app(name))?;
    Ok(Json(AppRow::served(&snapshot, app, error)))
}
