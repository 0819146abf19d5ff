//! The page that shows the user's trail as a timeline, in plain words.

use askama::Template;
use identity::{GRANTED, GRANTED_EMERGENCY, PASSWORD_SET};
use web::TextResponse;

use crate::api::search::{Page, Search};
use crate::api::trail::TrailEntry;
use crate::api::{rights, trail};
use crate::input::{QueryParams, link};
use crate::pages::context::{PAGE_ROWS, PageContext};

#[derive(Template)]
#[template(path = "trail.html")]
struct TrailPage {
    search: Search,
    items: Vec<TimelineItem>,
    is_first: bool,
    newest: String,
    older: Option<String>,
    download: String,
    unaudited_apps: Vec<String>,
}

/// Consecutive entries that have the same description and fall within the same minute.
struct TimelineItem {
    time: String,
    count: u64,
    starts_day: bool,
    description: Description,
}

/// The parts of the sentence that describes an entry.
#[derive(PartialEq)]
struct Description {
    subject: Subject,
    verb: &'static str,
    grantee: Option<String>,
    object: String,
    app: Option<String>,
    purpose: Option<String>,
    reason: Option<String>,
    is_emergency: bool,
    is_refusal: bool,
    is_about_data: bool,
}

/// Who acted. The two cases are styled differently, so that no user's name can pass for "An operator".
#[derive(PartialEq)]
enum Subject {
    User(String),
    Other(&'static str),
}

pub(super) async fn show(
    context: PageContext,
    QueryParams(Page { before, .. }): QueryParams<Page>,
    QueryParams(search): QueryParams<Search>,
) -> TextResponse {
    let page = QueryParams(Page { before, limit: Some(PAGE_ROWS + 1) });
    let found = trail::list(context.caller.clone(), page, QueryParams(search.clone())).await;
    let (context, mut entries) = match found {
        Ok(entries) => (context, entries.0),
        Err(error) => (context.with_error(error), Vec::new()),
    };
    let search_link =
        |path, key, value: String| link(path, search.pairs().into_iter().chain([(key, value)]));
    let older = (entries.len() > PAGE_ROWS)
        .then(|| search_link("/trail", "before", entries[PAGE_ROWS - 1].seq.to_string()));
    entries.truncate(PAGE_ROWS);
    let timeline = TrailPage {
        items: items(entries, &context.caller.user().name),
        is_first: before.is_none(),
        newest: link("/trail", search.pairs()),
        download: search_link("/api/v1/me/trail/export", "format", "csv".to_owned()),
        unaudited_apps: rights::unaudited_apps(&context.caller.portal.snapshot().config),
        older,
        search,
    };
    context.page("Who read your data", &timeline)
}

fn items(entries: Vec<TrailEntry>, me: &str) -> Vec<TimelineItem> {
    let mut items: Vec<TimelineItem> = Vec::new();
    for entry in entries {
        let time = entry.time.clone();
        let count = entry.count;
        let description = describe(entry, me);
        match items.last_mut() {
            Some(last)
                if last.description == description && last.time.get(..16) == time.get(..16) =>
            {
                last.count += count
            }
            last => {
                let starts_day = last.is_none_or(|last| last.time.get(..10) != time.get(..10));
                items.push(TimelineItem { time, count, starts_day, description });
            }
        }
    }
    items
}

fn describe(entry: TrailEntry, me: &str) -> Description {
    let categories: Vec<&str> =
        entry.tags.iter().filter_map(|tag| Some(tag.split_once(':')?.0)).collect();
    let categories = categories.join(" and ");
    let data = if categories.is_empty() {
        "your data".to_owned()
    } else {
        format!("your {categories} data")
    };
    let (verb, object) = match (&*entry.event, &*entry.action) {
        ("read", "download" | "data export") => ("took a copy of", data),
        ("read", "logs") => ("read the output of an instance that held", data),
        ("read", "served") => ("used a shared instance that held", data),
        ("read", "open rows") => ("opened", data),
        ("read", "search rows") => ("ran a search that included", data),
        ("read", _) => ("read", data),
        ("write", "delete rows") => ("deleted some of", data),
        ("write", "data erase") => ("erased", data),
        ("write", _) => ("changed", data),
        ("refused", _) => ("tried in vain to reach", data),
        ("release", _) => ("ran a release over", data),
        ("emergency", _) => ("declared an emergency, and opened", data),
        ("connect", _) => ("reached an outside service that is trusted with", data),
        (_, GRANTED) => ("gave", format!("access to {data}")),
        (_, GRANTED_EMERGENCY) => ("gave", format!("the right to open {data} in an emergency")),
        (_, PASSWORD_SET) => ("set the password of", format!("who can reach {data}")),
        (_, "consent give") => ("gave", "consent".to_owned()),
        (_, "consent withdraw") => ("withdrew", "consent".to_owned()),
        (_, "relation add") => ("added", "somebody's relation to you".to_owned()),
        (_, "relation remove") => ("removed", "somebody's relation to you".to_owned()),
        (_, "emergency end") => ("ended", "an emergency".to_owned()),
        (_, "exec") => ("ran", "a command with your rights".to_owned()),
        (_, "job") => ("ran", "a scheduled job with your rights".to_owned()),
        (_, "user add") => ("made", "your account".to_owned()),
        (_, "user set") => ("changed", "your account".to_owned()),
        (_, "token create") => ("made", "a token for you".to_owned()),
        (_, "token revoke") => ("revoked", "a token of yours".to_owned()),
        (_, "audit search" | "audit export") => ("looked you up in", "the audit log".to_owned()),
        (_, action) => ("did this:", action.to_owned()),
    };
    let subject = match entry.user {
        // A command or a job acts with a user's rights, and that user has done nothing.
        _ if entry.operator => Subject::Other("An operator"),
        Some(name) if name == me => Subject::Other("You"),
        Some(name) => Subject::User(name),

        None if entry.app.is_some() => Subject::Other("A shared instance"),
        None => Subject::Other("ppce"),
    };
    Description {
        subject,
        verb,
        object,
        grantee: entry.grantee,
        app: entry.app,
        purpose: entry.purpose,
        reason: entry.reason,
        is_emergency: entry.emergency,
        is_refusal: entry.event == "refused",
        is_about_data: entry.event != "manage",
    }
}
