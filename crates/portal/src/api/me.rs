use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use identity::Identity;
use serde::Serialize;
use utoipa::ToSchema;

use super::Shared;

/// The caller.
#[derive(Serialize, ToSchema)]
pub(super) struct Me {
    name: String,
    level: String,
    roles: Vec<String>,
    /// The apps that she may use.
    apps: Vec<String>,
}

/// Show who the caller is
#[utoipa::path(get, path = "/api/v1/me", operation_id = "show_me", responses((status = OK, description = "The caller", body = Me)))]
pub(super) async fn show(
    State(monitor): Shared,
    Extension(identity): Extension<Arc<Identity>>,
) -> Json<Me> {
    let (site, user) = (monitor.site(), &identity.user);
    let apps = site.apps().filter(|(app, _)| monitor.admits(app, user));
    Json(Me {
        name: user.name.clone(),
        level: site.config.policy.effective_level(user.level.as_deref()).to_owned(),
        roles: user.roles.iter().cloned().collect(),
        apps: apps.map(|(app, _)| app.name.clone()).collect(),
    })
}
