//! The admin page that shows the running apps, instances, nodes and backends, and refreshes itself.

use askama::Template;
use axum::Extension;
use charts::{Chart, Mark, Series};
use http::StatusCode;
use serde::Deserialize;
use web::TextResponse;

use super::context::redirect_to;
use super::format::{seconds, size};
use crate::api::activity::{AppFilter, Interval};
use crate::api::apps::{AppRow, Reloaded, RestartOptions};
use crate::api::backends::Backend;
use crate::api::instances::{AppUsage, InstanceRow, NewInstance, StopOptions};
use crate::api::nodes::{DrainOptions, NodeRow};
use crate::api::{activity, apps, backends, instances, nodes};
use crate::error::ApiError;
use crate::input::{FormBody, JsonBody, PathParams, QueryParams};
use crate::pages::context::{PAGE_ROWS, PageContext};

/// The page refreshes itself, and so reaches all instances in time.
const MEASURING_TIME: std::time::Duration = std::time::Duration::from_millis(30);

#[derive(Template)]
#[template(path = "live.html")]
struct LivePage {
    /// The one app to show, if the page is filtered.
    only: Option<String>,
    /// Each app, with the numbers of its instances that are starting, spare, serving and idle, and
    /// what they use together.
    apps: Vec<(AppRow, [usize; 4], AppUsage)>,
    instances: Vec<InstanceRow>,
    left_out: usize,
    /// Each node, with its number of instances. Empty without a cluster.
    nodes: Vec<(NodeRow, usize)>,
    /// Each backend, with the name of its app.
    backends: Vec<(String, Backend)>,
    charts: [Chart; 4],
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum Action {
    Start { target: String },
    Restart { target: String },
    Stop { target: String },
    Drain { target: String },
    DrainBackend { app: String, target: String },
    DrainNode { target: String },
    ResumeNode { target: String },
    Reload,
}

pub(super) async fn show(
    context: PageContext,
    QueryParams(AppFilter { app: only }): QueryParams<AppFilter>,
) -> Result<TextResponse, ApiError> {
    let intervals =
        activity::list(context.state(), QueryParams(AppFilter { app: only.clone() })).await?.0;
    let is_shown = |app: &str| only.as_ref().is_none_or(|only| only == app);
    let mut instances = instances::rows(&context.caller.portal, MEASURING_TIME).await;
    let mut apps = Vec::new();
    let mut all_backends = Vec::new();
    instances.retain(|instance| is_shown(&instance.app));
    for app in apps::list(context.state()).await.0.into_iter().filter(|app| is_shown(&app.name)) {
        if app.kind == "backends" {
            let own = backends::list(context.state(), PathParams(app.name.clone())).await?.0;
            all_backends.extend(own.into_iter().map(|backend| (app.name.clone(), backend)));
        }
        let count = |state| {
            instances
                .iter()
                .filter(|instance| instance.app == app.name && instance.state == state)
                .count()
        };
        let counts = ["starting", "spare", "serving", "idle"].map(count);
        let usage = AppUsage::of(&app.name, &instances);
        apps.push((app, counts, usage));
    }
    let counted = |node: NodeRow| {
        let count = instances.iter().filter(|instance| instance.node == node.name).count();
        (node, count)
    };
    let nodes = nodes::list(context.state())
        .await
        .into_iter()
        .flat_map(|nodes| nodes.0)
        .map(counted)
        .collect();
    let left_out = instances.drain(..instances.len().saturating_sub(PAGE_ROWS)).count();
    let title = only.as_ref().map_or("Live".to_owned(), |app| format!("Live: {app}"));
    let live = LivePage {
        only,
        apps,
        instances,
        left_out,
        nodes,
        backends: all_backends,
        charts: charts(&intervals),
    };
    Ok(context.live_page(&title, &live))
}

pub(super) async fn submit(
    context: PageContext,
    QueryParams(only): QueryParams<AppFilter>,
    FormBody(action): FormBody<Action>,
) -> Result<TextResponse, ApiError> {
    let state = context.state();
    let actor = Extension(context.caller.actor());

    let done = match action {
        Action::Start { target } => {
            instances::start(state, actor, JsonBody(NewInstance { app: target, user: None }))
                .await
                .map(|_| "started")
        }
        Action::Stop { target } => instances::stop(
            state,
            actor,
            PathParams(target),
            QueryParams(StopOptions { drain: Some(false) }),
        )
        .await
        .map(|_| "stopped"),
        Action::Drain { target } => instances::stop(
            state,
            actor,
            PathParams(target),
            QueryParams(StopOptions { drain: Some(true) }),
        )
        .await
        .map(|_| "drained"),
        Action::Restart { target } => {
            let options = RestartOptions { wait: Some("1ms".to_owned()), force: None };
            apps::restart(state, actor, PathParams(target), QueryParams(options))
                .await
                .map(|_| "restarted")
        }
        Action::DrainBackend { app, target } => {
            backends::drain(state, actor, PathParams((app, target))).await.map(|_| "drained")
        }
        Action::DrainNode { target } => {
            nodes::drain(state, actor, PathParams(target), QueryParams(DrainOptions { wait: None }))
                .await
                .map(|_| "drained")
        }
        Action::ResumeNode { target } => {
            nodes::resume(state, actor, PathParams(target)).await.map(|_| "resumed")
        }
        Action::Reload => match apps::reload(state, actor).await.map(|json| json.0) {
            Ok(Reloaded { errors, .. }) if !errors.is_empty() => {
                let text = format!(
                    "The configuration file is in force, but not every app works:\n{}",
                    errors.join("\n")
                );
                Err(ApiError::new(StatusCode::BAD_GATEWAY, text))
            }
            Ok(Reloaded { warnings, .. }) if !warnings.is_empty() => {
                let text = format!(
                    "The configuration file is in force, with warnings:\n{}",
                    warnings.join("\n")
                );
                return show(context.with_notice(text), QueryParams(only)).await;
            }
            reloaded => reloaded.map(|_| "reloaded"),
        },
    };
    match done {
        Ok(done) => Ok(redirect_to(
            "/admin",
            [("app", only.app.as_deref().unwrap_or_default()), ("done", done)],
        )),
        Err(error) => show(context.with_error(error), QueryParams(only)).await,
    }
}

fn charts(intervals: &[Interval]) -> [Chart; 4] {
    let series = |name, mark, hue, value: fn(&Interval) -> Option<f64>| {
        let ages = intervals.iter().rev().zip(0..);
        Series::new(
            name,
            mark,
            hue,
            ages.filter_map(|(interval, age)| {
                Some((-((age * interval.seconds) as f64) / 60.0, value(interval)?))
            }),
        )
    };
    let chart =
        |title, series| Chart::new(title, "minutes from now", series).with_x_including(-1.0);
    [
        chart(
            "Starts a second",
            vec![series("", Mark::Line, 0, |interval| {
                Some(interval.starts as f64 / interval.seconds as f64)
            })],
        ),
        chart(
            "Mean latency, in ms",
            vec![
                series("a request", Mark::Dots, 0, |interval| interval.latency_ms),
                series("a start", Mark::Dots, 1, |interval| interval.start_ms),
            ],
        ),
        chart(
            "Requests a second",
            vec![
                series("all", Mark::Line, 0, |interval| {
                    Some(interval.requests as f64 / interval.seconds as f64)
                }),
                series("failed", Mark::Dashes, 1, |interval| {
                    Some(interval.failures as f64 / interval.seconds as f64)
                }),
            ],
        ),
        chart(
            "Memory of instances, in MiB",
            vec![series("", Mark::Line, 0, |interval| {
                Some(interval.memory as f64 / f64::from(1 << 20))
            })],
        ),
    ]
}
