//! `ppce ps`, `ppce start`, `ppce stop` and `ppce restart`.

use std::collections::BTreeSet;

use config::Config;
use errors::Error;
use http::Method;
use portal::api::{AppUsage, InstanceRow, NewInstance, Restarted};

use crate::control::{ControlClient, path_segment};
use crate::print;

const INSTANCES: &str = "/api/v1/instances";

pub async fn list(config: &Config, by_app: bool, json: bool) -> Result<(), Error> {
    let rows: Vec<InstanceRow> =
        ControlClient::connect(config).await?.call(Method::GET, INSTANCES, &()).await?;
    let seconds = |seconds: f64| format!("{seconds:.2} s");
    if by_app {
        let apps: BTreeSet<&str> = rows.iter().map(|row| &*row.app).collect();
        let sums: Vec<AppUsage> = apps.into_iter().map(|app| AppUsage::of(app, &rows)).collect();
        return print::list(&sums, json, ["APP", "INSTANCES", "MEMORY", "CPU", "DISK"], |sum| {
            [
                sum.app.clone(),
                sum.instances.to_string(),
                print::size(sum.memory),
                seconds(sum.cpu_seconds),
                print::size(sum.disk),
            ]
        });
    }
    let cells = |row: &InstanceRow| {
        [
            row.id.clone(),
            row.app.clone(),
            row.state.clone(),
            row.user.clone().unwrap_or_default(),
            row.label.join(", "),
            row.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            row.memory.map(print::size).unwrap_or_default(),
            row.cpu_seconds.map(seconds).unwrap_or_default(),
            row.disk.map(print::size).unwrap_or_default(),
        ]
    };
    if config.cluster.is_none() {
        return print::list(
            &rows,
            json,
            ["ID", "APP", "STATE", "USER", "LABEL", "PID", "MEMORY", "CPU", "DISK"],
            cells,
        );
    }
    print::list(
        &rows,
        json,
        ["ID", "APP", "STATE", "USER", "LABEL", "PID", "MEMORY", "CPU", "DISK", "NODE"],
        |row| {
            let [id, app, state, user, label, pid, memory, cpu, disk] = cells(row);
            [id, app, state, user, label, pid, memory, cpu, disk, row.node.clone()]
        },
    )
}

pub async fn start(config: &Config, app: String, user: Option<String>) -> Result<(), Error> {
    let control = ControlClient::connect(config).await?;
    let row: InstanceRow =
        control.call(Method::POST, INSTANCES, &NewInstance { app, user }).await?;
    outln!("{}", row.id)
}

pub async fn stop(config: &Config, id: &str, drain: bool) -> Result<(), Error> {
    let path = format!("{INSTANCES}/{}?drain={drain}", path_segment(id));
    ControlClient::connect(config).await?.send(Method::DELETE, &path, &()).await.map(drop)
}

pub async fn restart(config: &Config, app: &str, wait: &str, force: bool) -> Result<(), Error> {
    let path = format!(
        "/api/v1/apps/{}/restart?wait={}&force={force}",
        path_segment(app),
        path_segment(wait)
    );
    let Restarted { replaced, remaining, was_tried } =
        ControlClient::connect(config).await?.call(Method::POST, &path, &()).await?;
    errln!("restarted {app}; old instances that have ended: {replaced}");
    if !was_tried {
        print::warn_with_help(
            format_args!(
                "the new code has not been tried, because it needs a user in order to start"
            ),
            "try it with `ppce start APP --user NAME`",
        );
    }
    if !remaining.is_empty() {
        print::warn_with_help(
            format_args!(
                "these instances are busy, and still run the old code: {}",
                remaining.join(", ")
            ),
            "each ends when it no longer is; `ppce restart --force` or `ppce stop` ends it now",
        );
    }
    Ok(())
}
