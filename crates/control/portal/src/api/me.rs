//! The caller's own profile, apps and instances.

use axum::Json;
use dispatcher::RefusalInfo;
use http::StatusCode;
use policy::Per;
use serde::Serialize;
use utoipa::ToSchema;

use super::instances::state_name;
use crate::caller::Caller;
use crate::error::{ApiError, ErrorBody};
use crate::input::PathParams;

const MAX_ENDINGS: usize = 20;

/// The caller.
#[derive(Serialize, ToSchema)]
pub(crate) struct Me {
    pub name: String,
    pub level: String,
    pub roles: Vec<String>,
    /// The apps that the caller may use.
    pub apps: Vec<String>,
}

/// An app that the caller may open.
#[derive(Serialize, ToSchema)]
pub(crate) struct MyApp {
    pub name: String,
    pub url: String,
    /// `command`, `image`, `unikernel` or `backends`.
    pub kind: &'static str,
    pub per: &'static str,
    /// A description of who shares the app's instances with the caller, and of what confines them.
    pub isolation: String,
    pub purpose: Option<String>,
    /// Whether the app cannot be started at present. An admin can see why.
    pub failing: bool,
}

/// An instance that serves the caller and nobody else.
#[derive(Serialize, ToSchema)]
pub(crate) struct MyInstance {
    pub id: String,
    pub app: String,
    /// `starting`, `serving` or `idle`.
    pub state: &'static str,
    pub label: Vec<String>,
    /// Whether the instance's home has exceeded the app's `home_quota`, so that files there cannot
    /// grow.
    pub over_quota: bool,
    /// How many of its processes have been killed for exceeding the app's `memory`.
    pub oom_kills: u64,
    /// What it has lately been refused, newest first.
    pub refusals: Vec<RecentRefusal>,
}

/// Something that the policy has not let an instance do.
#[derive(Serialize, ToSchema)]
pub(crate) struct RecentRefusal {
    /// In RFC 3339.
    pub time: String,
    /// The action as the audit log has it, such as `connect` or `put`.
    pub action: String,
    /// The service, the app or the address.
    pub target: Option<String>,
    /// The cause, with the tag at fault if there is one.
    pub reason: String,
}

/// One of the caller's instances that has ended.
#[derive(Serialize, ToSchema)]
pub(crate) struct Ending {
    pub id: String,
    pub app: String,
    /// When the instance ended, in RFC 3339.
    pub time: String,
    pub reason: String,
}

/// Show who the caller is
#[utoipa::path(get, path = "/api/v1/me", operation_id = "show_me", responses((status = OK, description = "The caller", body = Me)))]
pub(crate) async fn show(caller: Caller) -> Json<Me> {
    let snapshot = caller.portal.snapshot();
    let user = caller.user();
    let apps = snapshot.apps().filter(|(app, _)| caller.portal.admits(app, user));
    Json(Me {
        name: user.name.clone(),
        level: snapshot.config.policy.effective_level(user.level.as_deref()).to_owned(),
        roles: user.roles.iter().cloned().collect(),
        apps: apps.map(|(app, _)| app.name.clone()).collect(),
    })
}

/// List the apps that the caller may open, and how each is isolated
#[utoipa::path(get, path = "/api/v1/me/apps", operation_id = "list_my_apps", responses((status = OK, description = "By name", body = [MyApp])))]
pub(crate) async fn apps(caller: Caller) -> Json<Vec<MyApp>> {
    let snapshot = caller.portal.snapshot();
    let may_open = |(app, _): &(&config::App, _)| {
        app.route.tcp.is_none() && caller.portal.admits(app, caller.user())
    };
    let row = |(app, error): (&config::App, Option<String>)| {
        let shared = match app.policy.per {
            Per::Request => "A new instance for each request",
            Per::User => "An instance of your own",
            Per::Person => "An instance of your own for each person",
            Per::Class => "Shared with all who have the same rights as you",
        };
        let isolation = match app.kind() {
            "backends" => {
                "Shared with all of your level, on a server that ppce does not confine".to_owned()
            }
            _ if snapshot.is_vm(&app.name) => format!("{shared}, in a virtual machine"),
            "unikernel" => format!("{shared}, in a confined unikernel"),
            _ => format!("{shared}, in a sandbox"),
        };
        MyApp {
            name: app.name.clone(),
            url: caller.endpoints.url(&app.route.host, &format!("{}/", app.route.path)),
            kind: app.kind(),
            per: app.policy.per.as_str(),
            isolation,
            purpose: app.policy.purpose.clone(),
            failing: error.is_some(),
        }
    };
    Json(snapshot.apps().filter(may_open).map(row).collect())
}

/// List the caller's own instances
#[utoipa::path(get, path = "/api/v1/me/instances", operation_id = "list_my_instances", responses((status = OK, description = "The instances, except those that a class shares", body = [MyInstance])))]
pub(crate) async fn instances(caller: Caller) -> Json<Vec<MyInstance>> {
    let own = caller.portal.dispatcher().instances(Some(caller.user().id)).await.into_iter();
    Json(
        own.map(|instance| MyInstance {
            id: instance.id.to_string(),
            app: instance.app,
            state: state_name(instance.state),
            label: instance.label,
            over_quota: instance.is_over_quota,
            oom_kills: instance.oom_kills,
            refusals: instance
                .refusals
                .into_iter()
                .map(|RefusalInfo { time, action, target, reason }| RecentRefusal {
                    time,
                    action,
                    target,
                    reason,
                })
                .collect(),
        })
        .collect(),
    )
}

/// List the caller's last 20 instances that have ended, and why each did
#[utoipa::path(get, path = "/api/v1/me/endings", operation_id = "list_my_endings", responses((status = OK, description = "Newest first", body = [Ending])))]
pub(crate) async fn endings(caller: Caller) -> Result<Json<Vec<Ending>>, ApiError> {
    let all = caller.portal.ended_instances(caller.user().id, MAX_ENDINGS).await?.into_iter();
    Ok(Json(
        all.map(|admin::EndedInstance { id, app, time, reason }| Ending { id, app, time, reason })
            .collect(),
    ))
}

/// Stop one of the caller's own instances
#[utoipa::path(
    delete, path = "/api/v1/me/instances/{id}", operation_id = "stop_my_instance", params(("id" = String, Path)),
    responses(
        (status = NO_CONTENT, description = "The instance is gone"),
        (status = NOT_FOUND, description = "The caller has no such instance", body = ErrorBody),
    ),
)]
pub(crate) async fn stop(
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    if !instances(caller.clone()).await.iter().any(|instance| instance.id == id) {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "You have no such instance. It may have ended by itself.",
        ));
    }
    caller.portal.dispatcher().stop_instance(&id, false, &caller.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}
