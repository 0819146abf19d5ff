//! Manages users and their relations. In a path, a name is escaped as in the address of a record.

use std::collections::BTreeSet;

use audit::Actor;
use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use identity::{Fields, UserDirectory, fold, unescape};
use policy::{Policy, User};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::rights::NamePage;
use crate::caller::Caller;
use crate::error::{ApiError, ErrorBody};
use crate::input::{JsonBody, PathParams, PortalState, QueryParams, limit};

#[derive(Serialize, ToSchema)]
#[schema(as = User)]
pub(crate) struct UserRow {
    pub name: String,
    pub level: String,
    pub roles: Vec<String>,
    /// Further names by which the paths of apps name this person.
    pub aliases: Vec<String>,
    /// Whether the user is locked out of the portal, the API and all apps.
    pub disabled: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewUser {
    pub name: String,
    /// The default is the lowest level.
    pub level: Option<String>,
    pub roles: Option<BTreeSet<String>>,
    pub password: Option<String>,
}

/// A change to a user. A field that is left out stays as it is.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UserChange {
    pub level: Option<String>,
    /// Replaces all of the user's roles.
    pub roles: Option<BTreeSet<String>>,
    /// A new password, which ends the user's sessions and tokens.
    pub password: Option<String>,
    /// With `true`, the user's sessions, tokens and instances end, and the user cannot sign in. The
    /// user's data stays.
    pub disabled: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct UserFilter {
    /// Only users who have this in their name, or as a role.
    pub like: Option<String>,
}

/// A relation: `user` is, for example, the trainer of `person`.
#[derive(Serialize, ToSchema)]
pub(crate) struct Relation {
    pub user: String,
    pub relation: String,
    pub person: String,
}

impl UserRow {
    fn new(user: &User, people: &UserDirectory, policy: &Policy) -> UserRow {
        let level = policy.effective_level(user.level.as_deref()).to_owned();
        UserRow {
            name: user.name.clone(),
            level,
            roles: user.roles.iter().cloned().collect(),
            aliases: people
                .person(user.id)
                .iter()
                .flat_map(|person| person.aliases.clone())
                .collect(),
            disabled: user.disabled,
        }
    }
}

/// List the users
#[utoipa::path(get, path = "/api/v1/users", operation_id = "list_users", params(NamePage, UserFilter), responses((status = OK, description = "By name", body = [UserRow])))]
pub(crate) async fn list(
    State(portal): PortalState,
    QueryParams(page): QueryParams<NamePage>,
    QueryParams(UserFilter { like }): QueryParams<UserFilter>,
) -> Result<Json<Vec<UserRow>>, ApiError> {
    let limit = limit(page.limit)?;
    let like = like.unwrap_or_default();
    let part = fold(&like);
    Ok(Json(portal.view(|config, people| {
        let found = people.people(page.after.as_deref()).filter(|person| {
            person.folded.contains(&part) || person.user.roles.contains(like.trim())
        });
        found.take(limit).map(|person| UserRow::new(&person.user, people, &config.policy)).collect()
    })))
}

/// Show one user
#[utoipa::path(
    get, path = "/api/v1/users/{name}", operation_id = "show_user", params(("name" = String, Path)),
    responses((status = OK, description = "The user", body = UserRow), (status = NOT_FOUND, description = "There is no such user", body = ErrorBody)),
)]
pub(crate) async fn show(
    State(portal): PortalState,
    PathParams(name): PathParams<String>,
) -> Result<Json<UserRow>, ApiError> {
    portal.view(|config, people| {
        Ok(Json(UserRow::new(people.find(&unescape(&name))?, people, &config.policy)))
    })
}

/// Add a user, which shows in the trail of each person whose data that user can read
#[utoipa::path(
    post, path = "/api/v1/users", operation_id = "add_user", request_body = NewUser,
    responses(
        (status = CREATED, description = "The user", body = UserRow),
        (status = BAD_REQUEST, description = "A field is wrong", body = ErrorBody),
        (status = CONFLICT, description = "The name is taken", body = ErrorBody),
    ),
)]
pub(crate) async fn add(
    caller: Caller,
    JsonBody(NewUser { name, level, roles, password }): JsonBody<NewUser>,
) -> Result<(StatusCode, Json<UserRow>), ApiError> {
    let fields = fields(&caller, UserChange { level, roles, password, disabled: None })?;
    caller.editor().add_user(name.clone(), fields).await?;
    Ok((
        StatusCode::CREATED,
        show(State(caller.portal), PathParams(identity::escape(&name))).await?,
    ))
}

/// Change a user, which shows in the trail of each person whose data the change exposes
#[utoipa::path(
    patch, path = "/api/v1/users/{name}", operation_id = "change_user", params(("name" = String, Path)), request_body = UserChange,
    responses(
        (status = OK, description = "The change is in force", body = UserRow),
        (status = BAD_REQUEST, description = "A field is wrong", body = ErrorBody),
        (status = NOT_FOUND, description = "There is no such user", body = ErrorBody),
    ),
)]
pub(crate) async fn change(
    caller: Caller,
    PathParams(name): PathParams<String>,
    JsonBody(change): JsonBody<UserChange>,
) -> Result<Json<UserRow>, ApiError> {
    caller.editor().set_user(unescape(&name), fields(&caller, change)?).await?;
    show(State(caller.portal), PathParams(name)).await
}

/// Remove a user, with all sessions and tokens; the user's records stay
#[utoipa::path(
    delete, path = "/api/v1/users/{name}", operation_id = "remove_user", params(("name" = String, Path)),
    responses((status = NO_CONTENT, description = "The user is removed"), (status = NOT_FOUND, description = "There is no such user", body = ErrorBody)),
)]
pub(crate) async fn remove(
    State(portal): PortalState,
    Extension(actor): Extension<Actor>,
    PathParams(name): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    portal.editor(actor).remove_user(unescape(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a user's relations to others, and theirs to the user
#[utoipa::path(
    get, path = "/api/v1/users/{name}/relations", operation_id = "list_relations", params(("name" = String, Path)),
    responses((status = OK, description = "By user", body = [Relation]), (status = NOT_FOUND, description = "There is no such user", body = ErrorBody)),
)]
pub(crate) async fn relations(
    State(portal): PortalState,
    PathParams(name): PathParams<String>,
) -> Result<Json<Vec<Relation>>, ApiError> {
    let id = portal.view(|_, people| people.find(&unescape(&name)).map(|user| user.id))?;
    let people = portal.people_around(id).await?;
    let own = people.relations().filter(|(user, _, person)| user.id == id || person.id == id);
    let row = |(user, relation, person): (&User, &str, &User)| Relation {
        user: user.name.clone(),
        relation: relation.to_owned(),
        person: person.name.clone(),
    };
    Ok(Json(own.map(row).collect()))
}

/// Add a relation, such as trainer, from a user to a person, which shows in that person's trail
#[utoipa::path(
    put, path = "/api/v1/users/{name}/relations/{relation}/{person}", operation_id = "add_relation",
    params(("name" = String, Path), ("relation" = String, Path), ("person" = String, Path)),
    responses((status = NO_CONTENT, description = "The relation is in force"), (status = NOT_FOUND, description = "There is no such user", body = ErrorBody)),
)]
pub(crate) async fn relate(
    caller: Caller,
    PathParams(names): PathParams<[String; 3]>,
) -> Result<StatusCode, ApiError> {
    let [user, relation, person] = names.map(|name| unescape(&name));
    caller.editor().set_relation(user, relation, person, true).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a relation, which ends the instances that depend on it
#[utoipa::path(
    delete, path = "/api/v1/users/{name}/relations/{relation}/{person}", operation_id = "remove_relation",
    params(("name" = String, Path), ("relation" = String, Path), ("person" = String, Path)),
    responses((status = NO_CONTENT, description = "The relation is removed"), (status = NOT_FOUND, description = "There is no such relation", body = ErrorBody)),
)]
pub(crate) async fn unrelate(
    caller: Caller,
    PathParams(names): PathParams<[String; 3]>,
) -> Result<StatusCode, ApiError> {
    let [user, relation, person] = names.map(|name| unescape(&name));
    if !caller.editor().set_relation(user, relation, person, false).await? {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "There is no such relation."));
    }
    Ok(StatusCode::NO_CONTENT)
}

fn fields(
    caller: &Caller,
    UserChange { level, roles, password, disabled }: UserChange,
) -> Result<Fields, ApiError> {
    if password.is_some() {
        caller.endpoints.require_secure_transport()?;
    }
    Ok(Fields { level, roles, password, disabled, subject: None, aliases: None })
}
