//! Validates the settings that say who may use an app, and what its instances may reach.

use std::collections::{BTreeMap, BTreeSet};

use policy::{Allow, Per};

use crate::context::Context;
use crate::error::Invalid;
use crate::names;
use crate::policy_tables::{self, Guarded};
use crate::spec::{AboutList, AppSpec};

pub(crate) fn access(spec: &AppSpec, context: &Context<'_>) -> Result<policy::App, Invalid> {
    let policy = context.policy;
    let services = policy.services.keys().map(|name| (name.clone(), false));
    let databases = context.databases.names().into_iter().map(|name| (name.to_owned(), true));
    let is_database: BTreeMap<String, bool> = services.chain(databases).collect();
    let what =
        if is_database.values().any(|is_so| *is_so) { "service or database" } else { "service" };
    let used = all_declared("uses", what, &spec.uses, &is_database)?;
    let (databases, uses) = used.into_iter().partition(|name| is_database[name]);
    let known = [Per::User, Per::Request, Per::Person, Per::Class];
    let text = spec.backends.as_ref().map(|_| "class").or(spec.per.as_deref());
    let per = names::one_of("per", text, known, Per::as_str)?;
    let patterns = spec.about.iter().flat_map(AboutList::all);
    let about: BTreeSet<String> = patterns.map(|pattern| pattern.category.clone()).collect();
    for category in &about {
        names::declared("about", "category", category, &policy.categories)?;
    }
    if let Some(purpose) = &spec.purpose {
        names::tag("purpose", purpose)?;
    }
    let app = policy::App {
        per,
        allow: policy_tables::allow(
            spec.allow.as_deref(),
            Guarded::personal_if(!about.is_empty()),
        )?,
        label: policy_tables::label(policy, spec.label.as_deref().unwrap_or_default())?,
        purpose: spec.purpose.clone(),
        about,
        has_backends: spec.backends.is_some(),
        reads: all_declared("reads", "collection", &spec.reads, &policy.collections)?,
        writes: all_declared("writes", "collection", &spec.writes, &policy.collections)?,
        uses,
        databases,
        mixes_people: spec.mixes_people.unwrap_or(false),
        calls: spec.calls.iter().flatten().cloned().collect(),
    };
    if app.allow == Allow::Anyone && !app.label.is_empty() {
        return Err(Invalid::new("allow", "visitors are not cleared for the app's `label`")
            .help("remove \"anyone\" or the label"));
    }
    if per == Per::Person && app.about.is_empty() {
        return Err(Invalid::new(
            "per",
            "the person comes from the path, and the app has no `about`",
        )
        .help("add about = { path = \"/people/{person}\", category = \"NAME\" }"));
    }
    if per == Per::Class && !app.writes.is_empty() {
        return Err(Invalid::new("writes", "a class's instance has no one user to write as")
            .help("choose another `per`, or remove `writes`"));
    }
    Ok(app)
}

fn all_declared<T>(
    key: &str,
    what: &str,
    list: &Option<Vec<String>>,
    table: &BTreeMap<String, T>,
) -> Result<BTreeSet<String>, Invalid> {
    let check = |name: &String| names::declared(key, what, name, table).map(|_| name.clone());
    list.iter().flatten().map(check).collect()
}
