//! Lists, starts and stops instances.

use std::time::Duration;

use admin::PortalHandle;
use audit::Actor;
use axum::extract::State;
use axum::{Extension, Json};
use dispatcher::InstanceInfo;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::error::{ApiError, ErrorBody};
use crate::input::{JsonBody, PathParams, PortalState, QueryParams};

/// Another node gets a second to respond, so this is less.
const MEASURING_TIME: Duration = Duration::from_millis(800);

/// An instance.
#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = Instance)]
pub struct InstanceRow {
    pub id: String,
    pub app: String,
    /// `starting`, `spare`, `serving` or `idle`.
    pub state: String,
    /// The user that the instance serves. Null for a spare, a class's instance or a visitor's
    /// instance.
    pub user: Option<String>,
    /// The tags of the instance's label, sorted.
    pub label: Vec<String>,
    /// The host's pid for the instance's first process. Null until there is one.
    pub pid: Option<u32>,
    /// The name of the node that the instance runs on or, without a cluster, of the machine.
    pub node: String,
    /// The instance that has called this instance, and whose label it shares.
    pub caller: Option<String>,
    /// The apps that this instance has called.
    pub calls: Vec<Calls>,
    /// Its memory in bytes, with each shared page divided among those who share it. Like the next two
    /// figures, it is null until the instance has been measured.
    pub memory: Option<u64>,
    /// The CPU time that it has used so far.
    pub cpu_seconds: Option<f64>,
    /// The bytes in its scratch directories and in its persistent home.
    pub disk: Option<u64>,
    /// How many of its processes have been killed for exceeding the app's `memory`.
    pub oom_kills: u64,
}

/// The calls of an instance to one app.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct Calls {
    pub app: String,
    pub calls: u64,
    /// The bytes in the bodies of requests.
    pub bytes_sent: u64,
    /// The bytes in the bodies of responses.
    pub bytes_received: u64,
}

/// What the running instances of one app use together.
#[derive(Default, Serialize)]
pub struct AppUsage {
    pub app: String,
    pub instances: usize,
    pub memory: u64,
    pub cpu_seconds: f64,
    pub disk: u64,
}

/// An instance to start.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewInstance {
    pub app: String,
    /// Starts the instance that this user would get. Without it, a spare is started.
    pub user: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct StopOptions {
    /// With `true`, the instance gets no further requests, and first finishes those in flight.
    pub drain: Option<bool>,
}

impl AppUsage {
    pub fn of(app: &str, instances: &[InstanceRow]) -> AppUsage {
        let mut usage = AppUsage { app: app.to_owned(), ..AppUsage::default() };
        for row in instances.iter().filter(|row| row.app == app) {
            usage.instances += 1;
            usage.memory += row.memory.unwrap_or(0);
            usage.cpu_seconds += row.cpu_seconds.unwrap_or(0.0);
            usage.disk += row.disk.unwrap_or(0);
        }
        usage
    }
}

impl From<InstanceInfo> for InstanceRow {
    fn from(
        InstanceInfo {
            id,
            node,
            app,
            state,
            user,
            label,
            pid,
            caller,
            calls,
            resources,
            oom_kills,
            ..
        }: InstanceInfo,
    ) -> InstanceRow {
        let row = |totals: dispatcher::CallTotals| Calls {
            app: totals.app,
            calls: totals.calls,
            bytes_sent: totals.sent,
            bytes_received: totals.received,
        };
        let caller = caller.map(|id| id.to_string());
        let calls = calls.into_iter().map(row).collect();
        InstanceRow {
            id: id.to_string(),
            app,
            state: state_name(state).to_owned(),
            user,
            label,
            pid,
            node,
            caller,
            calls,
            memory: resources.map(|used| used.memory),
            cpu_seconds: resources.map(|used| used.cpu_time.as_secs_f64()),
            disk: resources.map(|used| used.disk),
            oom_kills,
        }
    }
}

/// List the instances
#[utoipa::path(
    get, path = "/api/v1/instances", operation_id = "list_instances",
    responses((status = OK, description = "The instances that are not being stopped", body = [InstanceRow])),
)]
pub(crate) async fn list(State(portal): PortalState) -> Json<Vec<InstanceRow>> {
    Json(rows(&portal, MEASURING_TIME).await)
}

/// Lists the instances, after measuring as many of them as `budget` allows.
pub(crate) async fn rows(portal: &PortalHandle, budget: Duration) -> Vec<InstanceRow> {
    portal.dispatcher().measure_instances(budget).await;
    portal.dispatcher().instances(None).await.into_iter().map(InstanceRow::from).collect()
}

/// Show one instance
#[utoipa::path(
    get, path = "/api/v1/instances/{id}", operation_id = "show_instance", params(("id" = String, Path)),
    responses(
        (status = OK, description = "The instance", body = InstanceRow),
        (status = NOT_FOUND, description = "There is no such instance", body = ErrorBody),
    ),
)]
pub(super) async fn show(
    State(portal): PortalState,
    PathParams(id): PathParams<String>,
) -> Result<Json<InstanceRow>, ApiError> {
    Ok(Json(portal.dispatcher().instance(&id).await?.into()))
}

/// Start an instance, and wait until it is ready
#[utoipa::path(
    post, path = "/api/v1/instances", operation_id = "start_instance", request_body = NewInstance,
    responses(
        (status = CREATED, description = "The instance is ready", body = InstanceRow),
        (status = BAD_REQUEST, description = "The app has no such instances", body = ErrorBody),
        (status = FORBIDDEN, description = "The user may not use the app", body = ErrorBody),
        (status = NOT_FOUND, description = "There is no such app or user", body = ErrorBody),
        (status = BAD_GATEWAY, description = "The instance failed to start", body = ErrorBody),
        (status = SERVICE_UNAVAILABLE, description = "A limit is reached", body = ErrorBody),
        (status = GATEWAY_TIMEOUT, description = "The instance did not start in time", body = ErrorBody),
    ),
)]
pub(crate) async fn start(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    JsonBody(NewInstance { app, user }): JsonBody<NewInstance>,
) -> Result<(StatusCode, Json<InstanceRow>), ApiError> {
    Ok((
        StatusCode::CREATED,
        Json(portal.dispatcher().start_instance(&app, user.as_deref(), &actor).await?.into()),
    ))
}

/// Stop an instance, and wait until it is gone
#[utoipa::path(
    delete, path = "/api/v1/instances/{id}", operation_id = "stop_instance", params(("id" = String, Path), StopOptions),
    responses(
        (status = NO_CONTENT, description = "The instance is gone"),
        (status = NOT_FOUND, description = "There is no such instance", body = ErrorBody),
    ),
)]
pub(crate) async fn stop(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    PathParams(id): PathParams<String>,
    QueryParams(StopOptions { drain }): QueryParams<StopOptions>,
) -> Result<StatusCode, ApiError> {
    portal.dispatcher().stop_instance(&id, drain == Some(true), &actor).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) fn state_name(state: dispatcher::InstanceState) -> &'static str {
    match state {
        dispatcher::InstanceState::Starting => "starting",
        dispatcher::InstanceState::Spare => "spare",
        dispatcher::InstanceState::Serving => "serving",
        // Only an instance that ends the moment it has started is ever shown as ending.
        dispatcher::InstanceState::Idle | dispatcher::InstanceState::Ending => "idle",
    }
}
