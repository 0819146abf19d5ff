//! Shows the policy as data, and explains its decision for one user and address.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::State;
use policy::{Allow, Basis, Label, Rule};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::error::{ApiError, ErrorBody};
use crate::input::{PortalState, QueryParams};

/// The policy, with each item under its name. A label lists each level that it includes, and its
/// compartments.
#[derive(Serialize, ToSchema)]
pub(crate) struct Policy {
    /// The levels, lowest first.
    pub levels: Vec<String>,
    /// The `read` rules of each compartment.
    pub compartments: BTreeMap<String, Vec<String>>,
    pub categories: BTreeMap<String, Category>,
    pub collections: BTreeMap<String, Collection>,
    pub apps: BTreeMap<String, AppPolicy>,
    pub services: BTreeMap<String, Service>,
    pub releases: BTreeMap<String, ReleasePath>,
    pub emergency: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Category {
    pub read: Vec<String>,
    /// The basis of each allowed purpose: `always` or `consent`. Null allows any purpose.
    pub purposes: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Collection {
    pub label: Vec<String>,
    pub categories: BTreeSet<String>,
    pub write: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct AppPolicy {
    pub per: &'static str,
    /// The rules that admit a user. Null admits anyone who is signed in.
    pub allow: Option<Vec<String>>,
    pub label: Vec<String>,
    pub purpose: Option<String>,
    /// The first of `about_categories`.
    pub about: Option<String>,
    /// The categories of data about the person that a request's path may name.
    pub about_categories: BTreeSet<String>,
    pub reads: BTreeSet<String>,
    pub writes: BTreeSet<String>,
    pub uses: BTreeSet<String>,
    pub calls: BTreeSet<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Service {
    pub label: Vec<String>,
    pub holds: BTreeSet<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ReleasePath {
    pub from: String,
    pub to: String,
}

#[derive(Clone, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
pub(crate) struct ExplainQuery {
    #[param(required = true)]
    pub user: String,
    /// `collection/person/key` or `collection/key`, where the key may be left out.
    #[param(required = true)]
    pub address: String,
    /// Explains access through this app, and so for the app's purpose.
    pub app: Option<String>,
    /// With `true`, explains a write instead of a read.
    pub write: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Explanation {
    pub allowed: bool,
    /// The decision, in words.
    pub verdict: String,
    /// The reasons for the decision, in words.
    pub reasons: Vec<String>,
}

/// Show the policy
#[utoipa::path(get, path = "/api/v1/policy", operation_id = "show_policy", responses((status = OK, description = "The policy in force", body = Policy)))]
pub(crate) async fn show(State(portal): PortalState) -> Json<Policy> {
    let config = &portal.snapshot().config;
    let policy = &config.policy;
    let basis =
        |basis: &Basis| if *basis == Basis::Always { "always" } else { "consent" }.to_owned();
    Json(Policy {
        levels: policy.levels.clone(),
        compartments: map_values(&policy.compartments, |read| rules(read)),
        categories: map_values(&policy.categories, |category| Category {
            read: rules(&category.read),
            purposes: category.purposes.as_ref().map(|all| map_values(all, basis)),
        }),
        collections: map_values(&policy.collections, |collection| Collection {
            label: names(&collection.label),
            categories: collection.categories.clone(),
            write: rules(&collection.write),
        }),
        apps: map_values(&config.apps, |app| {
            let policy::App {
                per, allow, label, purpose, about, reads, writes, uses, calls, ..
            } = app.policy.clone();
            let allow = match allow {
                Allow::Anyone => Some(vec!["anyone".to_owned()]),
                Allow::SignedIn => None,
                Allow::Rules(all) => Some(rules(&all)),
            };
            AppPolicy {
                per: per.as_str(),
                allow,
                label: names(&label),
                purpose,
                about: about.first().cloned(),
                about_categories: about,
                reads,
                writes,
                uses,
                calls,
            }
        }),
        services: map_values(&policy.services, |service| Service {
            label: names(&service.label),
            holds: service.holds.iter().cloned().chain(names(&service.receives)).collect(),
        }),
        releases: map_values(&config.releases, |release| ReleasePath {
            from: release.policy.from.clone(),
            to: release.to.clone(),
        }),
        emergency: rules(&policy.emergency),
    })
}

/// Show which rule lets a user reach an address, or which tag the user lacks
#[utoipa::path(
    get, path = "/api/v1/explain", params(ExplainQuery),
    responses(
        (status = OK, description = "The verdict, whether positive or negative", body = Explanation),
        (status = BAD_REQUEST, description = "The address is wrong", body = ErrorBody),
        (status = NOT_FOUND, description = "There is no such user, person or app", body = ErrorBody),
    ),
)]
pub(crate) async fn explain(
    State(portal): PortalState,
    QueryParams(question): QueryParams<ExplainQuery>,
) -> Result<Json<Explanation>, ApiError> {
    let ExplainQuery { user, address, app, write } = &question;
    if user.is_empty() || address.is_empty() {
        return Err(ApiError::bad_request("Give a `user` and an `address`."));
    }
    let query = admin::Explain {
        user,
        address: address.trim(),
        app: app.as_deref(),
        write: *write == Some(true),
    };
    let admin::Explanation { allowed, verdict, reasons } = portal.explain(&query).await?;
    Ok(Json(Explanation { allowed, verdict, reasons }))
}

pub(super) fn rules(rules: &[Rule]) -> Vec<String> {
    rules.iter().map(Rule::to_string).collect()
}

fn names(label: &Label) -> Vec<String> {
    label.names(|_| String::new())
}

fn map_values<T, U>(all: &BTreeMap<String, T>, show: impl Fn(&T) -> U) -> BTreeMap<String, U> {
    all.iter().map(|(name, value)| (name.clone(), show(value))).collect()
}
