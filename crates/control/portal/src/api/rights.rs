//! A person's rights over their data: who can read it, consent and export. Also emergency access to
//! another person's data.

use axum::Json;
use axum::response::Response;
use http::StatusCode;
use policy::{Ceiling, Evaluator, Rule, Scope};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::uncancellable::uncancellable;
use crate::api::download::Download;
use crate::caller::Caller;
use crate::error::{ApiError, ErrorBody};
use crate::input::{JsonBody, PathParams, QueryParams, limit};

/// Who could read the caller's data at present. This follows from the rules, whether or not such
/// data exists.
#[derive(Serialize, ToSchema)]
pub(crate) struct Access {
    /// The readers, sorted by name.
    pub readers: Vec<Reader>,
    /// The `after` parameter for the next page. Null at the end.
    pub after: Option<String>,
    /// The rules by which somebody could open the caller's data in an emergency.
    pub emergency: Vec<String>,
    /// The releases that would use the caller's records.
    pub releases: Vec<String>,
    /// The services outside ppce that are trusted with personal data.
    pub services: Vec<String>,
    /// The apps that can show data that ppce does not store. Reads of that data are not in the
    /// caller's trail.
    pub unaudited_apps: Vec<String>,
}

/// One user's access to one category of data.
#[derive(Serialize, ToSchema)]
pub(crate) struct Reader {
    pub user: String,
    pub category: String,
    pub rule: String,
    /// Whether the access comes from an emergency that this user has declared.
    pub emergency: bool,
    /// Null if the category is open to any purpose.
    pub purposes: Option<Vec<String>>,
    pub collections: Vec<String>,
    pub apps: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct NamePage {
    /// Only users whose names come after this.
    pub after: Option<String>,
    /// The number of users, from 1 to 10,000. The default is 1,000.
    pub limit: Option<usize>,
}

/// A purpose that needs the caller's consent.
#[derive(Serialize, ToSchema)]
pub(crate) struct Consent {
    pub purpose: String,
    pub given: bool,
    /// The categories of data that the consent opens.
    pub categories: Vec<String>,
}

/// An emergency to declare.
#[derive(Clone, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewEmergency {
    pub person: String,
    /// The reason for the emergency, which the person will see.
    pub reason: String,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Emergency {
    pub person: String,
    /// When the emergency access ends, in RFC 3339.
    pub expires: String,
}

/// List who could read the caller's data now, and by which rule
#[utoipa::path(get, path = "/api/v1/me/access", operation_id = "show_access", params(NamePage), responses((status = OK, description = "The readers", body = Access)))]
pub(crate) async fn access(
    caller: Caller,
    QueryParams(page): QueryParams<NamePage>,
) -> Result<Json<Access>, ApiError> {
    let (readers, after) =
        caller.portal.readers(caller.user().id, page.after, limit(page.limit)?).await;
    let reader =
        |admin::Reader { user, category, rule, emergency, purposes, collections, apps }| Reader {
            user,
            category,
            rule,
            emergency,
            purposes,
            collections,
            apps,
        };
    Ok(Json(caller.portal.view(|config, facts| {
        let evaluator = Evaluator { policy: &config.policy, facts };
        let releases = config
            .releases
            .values()
            .filter(|release| evaluator.covers(&release.policy, caller.user()));
        let services =
            config.policy.services.iter().filter(|(_, service)| !service.holds.is_empty());
        Access {
            readers: readers.into_iter().map(reader).collect(),
            after,
            emergency: config.policy.emergency.iter().map(Rule::to_string).collect(),
            releases: releases.map(|release| release.name.clone()).collect(),
            services: services.map(|(name, _)| name.clone()).collect(),
            unaudited_apps: unaudited_apps(config),
        }
    })))
}

/// List the purposes that need the caller's consent
#[utoipa::path(get, path = "/api/v1/me/consents", operation_id = "list_consents", responses((status = OK, description = "By purpose", body = [Consent])))]
pub(crate) async fn consents(caller: Caller) -> Json<Vec<Consent>> {
    Json(caller.portal.view(|config, people| {
        let given = people
            .person(caller.user().id)
            .map(|person| person.consents.clone())
            .unwrap_or_default();
        // A consent that was given under an earlier policy can still be withdrawn.
        let mut purposes = config.policy.purposes_by_consent();
        purposes.extend(given.iter().map(String::as_str));
        let consent = |purpose: &str| {
            let needs_consent = |category: &policy::Category| {
                category.purposes.as_ref().and_then(|all| all.get(purpose))
                    == Some(&policy::Basis::Consent)
            };
            let categories = config
                .policy
                .categories
                .iter()
                .filter(|(_, category)| needs_consent(category))
                .map(|(name, _)| name.clone());
            Consent {
                purpose: purpose.to_owned(),
                given: given.contains(purpose),
                categories: categories.collect(),
            }
        };
        purposes.into_iter().map(consent).collect()
    }))
}

/// Give consent for a purpose
#[utoipa::path(
    put, path = "/api/v1/me/consents/{purpose}", operation_id = "give_consent", params(("purpose" = String, Path)),
    responses(
        (status = NO_CONTENT, description = "The consent is in force"),
        (status = NOT_FOUND, description = "Nothing needs consent for this purpose", body = ErrorBody),
    ),
)]
pub(crate) async fn give(
    caller: Caller,
    PathParams(purpose): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    caller.check_log_share()?;
    set_consent(caller, purpose, true).await
}

/// Withdraw consent, which ends the instances that depend on it
#[utoipa::path(
    delete, path = "/api/v1/me/consents/{purpose}", operation_id = "withdraw_consent", params(("purpose" = String, Path)),
    responses(
        (status = NO_CONTENT, description = "The consent is withdrawn"),
        (status = NOT_FOUND, description = "Nothing needs consent for this purpose", body = ErrorBody),
    ),
)]
pub(crate) async fn withdraw(
    caller: Caller,
    PathParams(purpose): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    set_consent(caller, purpose, false).await
}

/// Download those of the caller's own records and rows that the caller is cleared to read
#[utoipa::path(
    get, path = "/api/v1/me/data", operation_id = "export_data",
    responses((status = OK, description = "A record or a row on each line", content_type = "application/jsonl", body = String)),
)]
pub(super) async fn data(caller: Caller) -> Result<Response, ApiError> {
    caller.check_log_share()?;
    Download::begin(&caller)?.send("data.jsonl", caller.portal.download(&caller.identity).await?)
}

/// List the emergencies that the caller has open
#[utoipa::path(get, path = "/api/v1/me/emergencies", operation_id = "list_emergencies", responses((status = OK, description = "The emergencies that have not expired", body = [Emergency])))]
pub(crate) async fn emergencies(caller: Caller) -> Json<Vec<Emergency>> {
    Json(caller.portal.view(|_, people| {
        let all =
            people.person(caller.user().id).into_iter().flat_map(|person| &person.emergencies);
        let open = all.filter(|(_, until)| **until > clock::now_ms());
        open.map(|(person, until)| Emergency {
            person: people.name_of(*person),
            expires: clock::rfc3339(until / 1000),
        })
        .collect()
    }))
}

/// Open one person's data to the caller for a short time
#[utoipa::path(
    post, path = "/api/v1/me/emergencies", operation_id = "open_emergency", request_body = NewEmergency,
    responses(
        (status = CREATED, description = "The access is open, and flagged in the person's trail", body = Emergency),
        (status = BAD_REQUEST, description = "There is no reason", body = ErrorBody),
        (status = FORBIDDEN, description = "The policy does not allow it, or there is no such person", body = ErrorBody),
    ),
)]
pub(crate) async fn emergency(
    caller: Caller,
    JsonBody(NewEmergency { person, reason }): JsonBody<NewEmergency>,
) -> Result<(StatusCode, Json<Emergency>), ApiError> {
    let name = person.clone();
    let until = uncancellable(async move {
        caller.portal.open_emergency(&caller.identity, &name, reason).await
    })
    .await?;
    Ok((StatusCode::CREATED, Json(Emergency { person, expires: clock::rfc3339(until / 1000) })))
}

pub(crate) fn unaudited_apps(config: &config::Config) -> Vec<String> {
    config.unaudited_apps().into_iter().map(str::to_owned).collect()
}

/// Whether there is anybody whose data the caller could open in an emergency.
pub(crate) fn has_emergency_rights(caller: &Caller) -> bool {
    caller.portal.view(|config, facts| {
        let own = Ceiling {
            evaluator: Evaluator { policy: &config.policy, facts },
            scope: Scope::User(caller.user()),
            purpose: None,
        };
        let related =
            facts.person(caller.user().id).into_iter().flat_map(|person| person.relations.keys());
        related.chain([&caller.user().id]).any(|person| own.may_declare_emergency(*person))
    })
}

async fn set_consent(caller: Caller, purpose: String, given: bool) -> Result<StatusCode, ApiError> {
    if !caller.editor().set_consent(caller.user().clone(), purpose.clone(), given).await? {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            format!("Nothing needs your consent for {purpose:?}."),
        ));
    }
    Ok(StatusCode::NO_CONTENT)
}
