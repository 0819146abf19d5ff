//! A person's trail, and emergency access.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use audit::{Event, Row};
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::{Extension, Json};
use http::StatusCode;
use identity::Identity;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use web::Problem;

use super::{Fault, FaultBody, Shared, finish};

const PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;

/// Something that was done with the caller's data, or tried. It holds no text that an app chose.
#[derive(Serialize, ToSchema)]
pub(super) struct TrailEntry {
    /// Its place in the audit log.
    seq: u64,
    /// RFC 3339.
    time: String,
    /// Such as `read`, `write`, `refused`, `release` or `emergency`.
    event: String,
    /// What kind of read, write or change it was.
    action: String,
    /// Null for an operator, a schedule, or a class's instance as a whole.
    user: Option<String>,
    /// Whether it was done at the command line.
    operator: bool,
    app: Option<String>,
    /// Those of its tags that are not about somebody else.
    tags: Vec<String>,
    purpose: Option<String>,
    /// Whether only an emergency allowed it.
    emergency: bool,
    /// What the user gave as her reason for an emergency.
    reason: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// Only entries with a lower `seq`.
    before: Option<u64>,
    /// From 1 to 10,000. The default is 1,000.
    limit: Option<usize>,
}

/// An emergency to declare.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewEmergency {
    person: String,
    /// The person will see it.
    reason: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Emergency {
    person: String,
    /// RFC 3339.
    expires: String,
}

/// List who has read the caller's data
#[utoipa::path(
    get, path = "/api/v1/me/trail", operation_id = "show_trail", params(Page),
    responses(
        (status = OK, description = "Newest first", body = [TrailEntry]),
        (status = BAD_REQUEST, description = "A parameter is wrong", body = FaultBody),
    ),
)]
pub(super) async fn trail(
    State(monitor): Shared,
    Extension(identity): Extension<Arc<Identity>>,
    page: Result<Query<Page>, QueryRejection>,
) -> Result<Json<Vec<TrailEntry>>, Fault> {
    let wrong = || {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "`before` is a number, and `limit` one from 1 to 10000.",
        )
    };
    let Query(Page { before, limit }) = page.map_err(|_| wrong())?;
    let limit =
        Some(limit.unwrap_or(PAGE)).filter(|it| (1..=MAX_PAGE).contains(it)).ok_or_else(wrong)?;
    let hers =
        |tag: &String| tag.split_once(':').is_none_or(|(_, name)| name == identity.user.name);
    let show = |Row { seq, entry }| TrailEntry {
        seq,
        time: entry.time,
        event: entry.event.name(),
        action: entry.action,
        user: entry.user,
        operator: entry.operator.is_some(),
        app: entry.app,
        tags: entry.tags.into_iter().filter(hers).collect(),
        purpose: entry.purpose,
        emergency: entry.emergency,
        reason: entry.reason.filter(|_| entry.event == Event::Emergency),
    };
    Ok(Json(monitor.trail(identity.user.id, before, limit).await?.into_iter().map(show).collect()))
}

/// Open one person's data to the caller for a short time
#[utoipa::path(
    post, path = "/api/v1/me/emergencies", operation_id = "open_emergency", request_body = NewEmergency,
    responses(
        (status = CREATED, description = "It is open, and flagged in the person's trail", body = Emergency),
        (status = BAD_REQUEST, description = "There is no reason", body = FaultBody),
        (status = FORBIDDEN, description = "The policy does not allow it, or there is no such person", body = FaultBody),
    ),
)]
pub(super) async fn emergency(
    State(monitor): Shared,
    Extension(identity): Extension<Arc<Identity>>,
    new: Result<Json<NewEmergency>, JsonRejection>,
) -> Result<(StatusCode, Json<Emergency>), Fault> {
    let Json(NewEmergency { person, reason }) = new?;
    let name = person.clone();
    let until =
        finish(async move { monitor.open_emergency(&identity.user, &name, &reason).await }).await?;
    let expires = humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_millis(until.unsigned_abs()),
    );
    Ok((StatusCode::CREATED, Json(Emergency { person, expires: expires.to_string() })))
}
